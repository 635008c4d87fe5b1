"""Depthwise and grouped convolution, pooling, and pixel shuffles."""

import importlib
import math

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.windows import StripTactic, WindowTemplate
from tests.support.marks import thorough
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles

PADDED = "pads=[1,1,1,1]"
# The input's shape, the operator, and the shape of its weights.
LAYERS = {
    "3x3": ((2, 12, 5, 11), f"Conv<group=12, {PADDED}>(x, w)", (12, 1, 3, 3)),
    "7x7": ((1, 8, 7, 9), "Conv<group=8, pads=[3,3,3,3]>(x, w)", (8, 1, 7, 7)),
    "unpadded": ((1, 5, 6, 13), "Conv<group=5, dilations=[1,2]>(x, w)", (5, 1, 2, 3)),
    "multiplied": (
        (1, 6, 7, 18),
        "Conv<group=6, strides=[2,2], pads=[0,2,1,0]>(x, w)",
        (18, 1, 3, 3),
    ),
    "upright": ((2, 4, 6, 9), "Conv<group=4, pads=[2,0,2,0]>(x, w)", (4, 1, 5, 1)),
    "1d": ((3, 10, 21), "Conv<group=10, pads=[8,0]>(x, w)", (10, 1, 9)),
    "3d": ((1, 4, 3, 4, 10), "Conv<group=4, pads=[1,1,1,1,1,1]>(x, w)", (4, 1, 3, 2, 3)),
    "max": (
        (2, 7, 6, 19),
        f"MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, {PADDED}>(x)",
        (),
    ),
    "mean": ((2, 7, 6, 10), f"AveragePool<kernel_shape=[3,3], {PADDED}>(x)", ()),
}


def layer(name, fixed=True):
    shape, operator, weights = LAYERS[name]
    dims = shape if fixed else ("n", shape[1], *"def"[: len(shape) - 2])
    text = f"(float[{','.join(map(str, dims))}] x) => (y) {{ c = {operator}  y = Tanh(c) }}"
    return model(text, w=normal(*weights, scale=0.3)), {"x": normal(*shape)}


def tactics_of(engine):
    steps = engine.describe()["steps"]
    return [variant["tactic"] for step in steps for variant in step["variants"]]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("strip", "precision", "fixed", "wide"),
    [(4, "fp32", True, False), thorough(2, "fp16", False, True), thorough(7, "fp16", False, False)],
)
def test_strips(name, strip, precision, fixed, wide, kernel_target, tactic_order):
    tactic_order(lambda tactics: [StripTactic(8, 64, strip)])
    options = {"precision": precision, "force_64bit_indices": wide}
    engine = check(*layer(name, fixed), target=kernel_target, **options)
    assert any(f"strips of {strip}" in tactic for tactic in tactics_of(engine))


@pytest.mark.parametrize("name", ["7x7", "max", thorough("3d"), thorough("mean")])
def test_a_loop_over_the_lines(name, kernel_target, tactic_order):
    tactic_order(lambda tactics: [StripTactic(8, 64, 4, looped=True)])
    engine = check(*layer(name), target=kernel_target)
    assert any(tactic.endswith("looped") for tactic in tactics_of(engine))


def test_an_image_that_is_narrower_than_a_strip(kernel_target, tactic_order):
    tactic_order(lambda tactics: [StripTactic(8, 64, 4)])
    proto, _ = layer("3x3", fixed=False)
    feeds = [{"x": normal(1, 12, 3, width)} for width in (1, 3, 4, 5)]
    engine = check(proto, *feeds, target=kernel_target)
    assert "strips of 4" in tactics_of(engine)[0]


def test_windows_of_two_sizes_share_a_kernel_and_an_epilogue(kernel_target, tactic_order):
    tactic_order(lambda tactics: [StripTactic(8, 64, 4)])
    proto = model(
        f"""(float[1,8,5,10] x) => (y, z) {{
            a = Conv<group=8, {PADDED}>(x, small)  b = Conv<group=8, pads=[2,2,2,2]>(x, large)
            z = Add(a, b)  y = Mul(z, x) }}""",
        small=normal(8, 1, 3, 3),
        large=normal(8, 1, 5, 5),
    )
    engine = check(proto, {"x": normal(1, 8, 5, 10)}, target=kernel_target)
    assert tactics_of(engine) == [str(StripTactic(8, 64, 4))]


def test_a_maximum_of_bytes(kernel_target, tactic_order):
    tactic_order(lambda tactics: [StripTactic(8, 64, 4)])
    proto = model(f"(int8[1,4,5,9] x) => (y) {{ y = MaxPool<kernel_shape=[3,3], {PADDED}>(x) }}")
    check(proto, {"x": normal(1, 4, 5, 9, scale=40).astype(np.int8)}, target=kernel_target)


@pytest.mark.parametrize("batch", [1, 32])
def test_strips_come_first_for_large_images_and_compile(batch):
    proto, _ = layer("3x3", fixed=False)
    engine = glassrt.build(proto, "fp16", {"x": (batch, 12, 56, 56)}, target="sm_90")
    (step,) = engine.describe()["steps"]
    assert step["tactic"].startswith(WindowTemplate.name)
    assert ("strips of 7" in step["tactic"]) == (batch == 32)


@pytest.mark.parametrize(
    ("groups", "weights"),
    [(16, (64, 4, 3, 3)), (6, (12, 8, 1, 3)), (9, (45, 5, 3, 3)), (4, (4, 1, 9, 9))],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_narrow_groups_are_merged(groups, weights, precision, target, tmp_path, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("glassrt.compiler.passes.legalize"), "_LARGE_IMAGE", 0
    )
    shape = (1, groups * weights[1], 9, 10)
    proto = model(
        f"(float{list(shape)} x) => (y) {{ y = Conv<group={groups}, {PADDED}>(x, w) }}",
        w=normal(*weights, scale=0.2),
    )
    feed = {"x": normal(*shape)}
    engine = check(proto, feed, target=target, precision=precision)
    if target != "cpu":  # the zeros take room
        assert engine.describe()["weight_bytes"] >= 4 * math.prod(weights)
    engine.save(tmp_path / "merged.engine")
    again = glassrt.load(tmp_path / "merged.engine", target)
    np.testing.assert_array_equal(again.run(feed)["y"], engine.run(feed)["y"])


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
@pytest.mark.parametrize("outputs", ["y", "y, a"])
def test_a_pixel_shuffle_between_convolutions(mode, outputs, target):
    proto = model(
        f"""(float[n,8,h,w] x) => ({outputs}) {{
            c = Conv<{PADDED}>(x, first, bias)  a = Relu(c)
            d = DepthToSpace<blocksize=3, mode="{mode}">(a)  y = Conv<{PADDED}>(d, second) }}""",
        first=normal(72, 8, 3, 3, scale=0.2),
        bias=normal(72),
        second=normal(5, 8, 3, 3, scale=0.2),
    )
    engine = check(proto, {"x": normal(2, 8, 3, 4)}, target=target)
    if outputs == "y" and target != "cpu":
        assert step_titles(engine) == ["copy", "conv+add+maximum", "conv"]
        assert engine.describe()["steps"][1]["outputs"][0]["shape"][-1] == 8


def test_reordered_filters_can_be_refitted(target, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("glassrt.compiler.passes.legalize"), "_LARGE_IMAGE", 0
    )

    def shuffling(seed):
        return model(
            """(float[1,16,3,3] x) => (y) {
                g = Conv<group=4>(x, grouped)  c = Conv(g, w)
                y = DepthToSpace<blocksize=2, mode="CRD">(c) }""",
            grouped=normal(16, 4, 1, 1, seed=seed),
            w=normal(32, 16, 1, 1, seed=seed),
        )

    engine, feed = (
        glassrt.build(shuffling(0), target=target, opt_level=0),
        {"x": normal(1, 16, 3, 3)},
    )
    engine.refit(shuffling(1))
    assert_matches(engine.run(feed), oracle(shuffling(1))(feed))
