"""Rewrites that leave work out: rows that a slice drops, and taps that read the same pixel."""

import numpy as np
import pytest

import glassrt
from tests.support.marks import thorough
from tests.support.models import check, model, normal

MLP = """h = LayerNormalization(x, gain)  u = MatMul(h, up)  a = Relu(u)  d = MatMul(a, down)
    r = Add(x, d)"""
NUMBERS = {"gain": normal(16), "up": normal(16, 48), "down": normal(48, 16)} | {
    "zero": np.int64(0),
    "one": np.array([1]),
    "back": np.array([-1]),
    "three": np.array([3]),
    "end": np.array([1 << 40]),
}
CUTS = {
    "last": ("y = Slice(r, back, end, one)", 1),
    "first": ("y = Gather<axis=1>(r, zero)", 1),
    "strided": ("y = Slice(r, one, end, one, three)", 4),
    "transposed": ("t = Transpose<perm=[1,0,2]>(r)  y = Gather(t, zero)", 1),
}


def multiply_adds(engine):
    return sum(step["multiply_adds"] for step in engine.describe()["steps"])


def mlp(body, target, outputs="y"):
    proto = model(f"(float[2,n,16] x) => ({outputs}) {{ {MLP} {body} }}", **NUMBERS)
    feeds = ({"x": normal(2, n, 16)} for n in (12, 2, 31))
    return check(proto, *feeds, target=target, shapes={"x": [(2, n, 16) for n in (2, 12, 31)]})


@pytest.mark.parametrize("cut", [thorough(name, unless=name == "last") for name in CUTS])
def test_only_the_rows_that_are_kept_are_computed(cut, target):
    text, rows = CUTS[cut]
    assert multiply_adds(mlp(text, target)) == 2 * rows * 2 * 16 * 48


def test_rows_are_left_out_in_front_of_a_split_of_the_columns(target):
    gated = "g, v = Split<axis=2, num_outputs=2>(u)  m = Mul(g, v)  y = Slice(m, back, end, one)"
    assert multiply_adds(mlp(gated, target)) == 2 * 16 * 48


def test_rows_that_something_else_reads_are_still_computed():
    engine = mlp(CUTS["last"][0], "cpu", outputs="y, a")
    assert multiply_adds(engine) == 2 * (12 + 1) * 16 * 48
    engine = mlp("s = Softmax<axis=1>(r)  y = Slice(s, back, end, one)", "cpu")
    assert multiply_adds(engine) == 2 * 12 * 2 * 16 * 48


def upsampled(scales, kernel, pads):
    space = ", ".join(f"d{axis}" for axis in range(len(scales)))
    return model(
        f"""(float[n, 16, {space}] x) => (y) {{
            big = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                         nearest_mode="floor">(x, "", scales)
            y = Conv<pads={pads}>(big, w, b) }}""",
        scales=np.float32([1, 1, *scales]),
        w=normal(24, 16, *kernel),
        b=normal(24),
    )


@pytest.mark.parametrize(
    ("scales", "kernel", "pads", "taps"),
    [
        ((2, 2), (3, 3), [1, 1, 1, 1], 4),
        thorough((2, 2), (5, 3), [2, 0, 3, 1], 6),
        thorough((1, 2), (2, 3), [1, 2, 0, 0], 4),
        thorough((2,), (7,), [3, 3], 4),
        thorough((2, 2, 2), (3, 3, 3), [1] * 6, 8),
        thorough((2, 2), (4, 4), [1, 1, 2, 2], 16),
        thorough((3, 3), (3, 3), [1, 1, 1, 1], 9),
    ],
)
def test_a_convolution_runs_before_its_upsampling(scales, kernel, pads, taps, target):
    feeds = [
        {"x": normal(n, 16, *size[: len(scales)])} for n, *size in ((1, 9, 8, 7), (2, 2, 3, 1))
    ]
    engine = check(upsampled(scales, kernel, pads), *feeds, target=target)
    weights = max(
        t["shape"]
        for t in engine.describe()["tensors"]
        if len(t["shape"]) > 2 and t["place"] == "weight"
    )
    assert np.prod(weights[1:-1]) == taps


def test_the_bias_after_an_upsampling_is_added_before_any_rounding(target):
    """The bias cancels all but a part of the sum that FP16 could not hold beside it."""
    w = np.zeros((16, 16, 3, 3), np.float16)
    w[:, :2, 1, 1] = 1024, 0.25
    proto = model(
        """(float16[1, 16, 4, 5] x) => (y) {
            big = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                         nearest_mode="floor">(x, "", scales)
            y = Conv<pads=[1, 1, 1, 1]>(big, w, b) }""",
        scales=np.float32([1, 1, 2, 2]),
        w=w,
        b=np.full(16, -1024, np.float16),
    )
    engine = glassrt.build(proto, "fp16", target=target, opt_level=0)
    assert (engine.run({"x": np.ones((1, 16, 4, 5), np.float16)})["y"] == 0.25).all()
