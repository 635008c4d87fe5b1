"""The kernels and fusions for large images and volumes."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.fusion import demand
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.plane_tactics import PlaneTactic
from glassrt.runtime.commands import Region, Window
from glassrt.runtime.program import RunSettings
from tests.support.marks import thorough
from tests.support.models import check, model, normal, oracle, relative_error, step_titles
from tests.support.volume_models import conv_then_norm, filters, image, same, unet


@pytest.mark.parametrize(
    ("shape", "precision"), [((2, 1, 46, 50), "fp32"), thorough((1, 1, 12, 14, 14), "fp16")]
)
def test_a_unet_copies_no_concat_and_reads_nothing_for_its_statistics(
    shape, precision, target, monkeypatch
):
    monkeypatch.setattr(demand, "LARGE_OPERAND", 1000)
    engine = check(unet(len(shape) - 2), {"x": normal(*shape)}, target=target, precision=precision)
    titles = step_titles(engine)
    assert [title for title in titles if "moments" in title or "concat" in title] == [
        "conv+add+moments",
        "concat+conv+add+moments",
    ]
    assert titles[-1] == "sub+mul+add+less+where+conv"  # the last norm is applied in its loads


@pytest.mark.parametrize(
    ("attributes", "size", "planes", "wide"),
    [
        (None, 3, 4, False),
        ("pads=[0,2,0,0,2,0], strides=[1,1,2], dilations=[1,2,1]", 3, 2, True),
        thorough("pads=[2,0,1,0,1,0]", 2, 8, False),
    ],
)
def test_stacks_of_planes(attributes, size, planes, wide, kernel_target, convolving_with):
    convolving_with(PlaneTactic(256, 32, 32, planes=planes, stages=2))
    engine = check(
        conv_then_norm(3, attributes, size=size),
        {"x": normal(2, 16, 5, 12, 25)},
        target=kernel_target,
        precision="fp16",
        force_64bit_indices=wide,
    )
    assert f"{planes} planes" in _tactic_at(engine, (2, 16, 5, 12, 25))


def _tactic_at(engine, shape):
    plan = engine._programs.general.plan
    sizes = plan.signature.solve({"x": shape}, None)
    return next(s for s in plan.steps if "conv" in s.name).variant_for(sizes).tactic


@pytest.mark.parametrize(
    "tactic",
    [
        ContractionTactic(256, 32, 16, warps=8, stages=3),
        ContractionTactic(128, 16, 16, 3, stages=3),
        ContractionTactic(128, 48, 32, tma=1, stages=3),
    ],
    ids=str,
)
def test_moments_in_flat_tiles(tactic, kernel_target, convolving_with):
    convolving_with(tactic)
    feed = {"x": normal(2, 16, 19, 23)}
    engine = check(conv_then_norm(2), feed, target=kernel_target, precision="fp16")
    assert _tactic_at(engine, feed["x"].shape) == str(tactic)


@pytest.mark.parametrize(
    "tactic",
    [
        ContractionTactic(64, 32, 32, stages=3),
        ContractionTactic(64, 32, 16, 3, tma=1, stages=3),
        ContractionTactic(64, 32, 16, 2, tma=1, stages=3),
        PlaneTactic(64, 32, 32, planes=2, stages=2),
    ],
    ids=str,
)
def test_a_convolution_reads_the_pieces_of_a_concat(tactic, kernel_target, convolving_with):
    convolving_with(tactic)
    proto = model(
        f"""({image(16, 2)} a, {image(48, 2)} b) => (y) {{
            r = Relu(b)  c = Concat<axis=1>(a, r, a)  y = Conv<{same(2)}>(c, w) }}""",
        w=filters(24, 80, 2),
    )
    feed = {"a": normal(1, 16, 5, 9), "b": normal(1, 48, 5, 9)}
    layouts = {"a": "channels_last", "b": "channels_last"}
    engine = check(proto, feed, target=kernel_target, precision="fp16", io_layouts=layouts)
    assert step_titles(engine) == ["maximum", "concat+conv"]


def test_statistics_survive_a_large_offset(target):
    """E[x²] - E[x]² in float32 would have no correct digit here."""
    proto, x = conv_then_norm(2, "strides=[1,1]", size=1, offset=3000.0), normal(1, 16, 50, 60)
    weights = {w.name: np.frombuffer(w.raw_data, np.float32) for w in proto.graph.initializer}
    c = weights["w"].reshape(24, 16).astype(np.float64) @ x.reshape(16, -1)
    c = (c - c.mean(1, keepdims=True)) / np.sqrt(c.var(1, keepdims=True) + 1e-5)
    expected = c * weights["gain"][:, None] + weights["bias"][:, None]
    engine = glassrt.build(proto, target=target, opt_level=0)
    assert "conv+add+moments" in step_titles(engine)
    assert relative_error(engine.run({"x": x})["y"].reshape(24, -1), expected) < 5e-4


@pytest.mark.parametrize("after", ["Conv(x, w)", "MaxPool<kernel_shape=[2,2]>(x)"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_group_norms_of_large_images(after, precision, target):
    proto = model(
        f"""({image(12, 2)} x) => (y) {{
            c = {after}  y = GroupNormalization<num_groups=3>(c, gain, bias) }}""",
        opset=21,
        w=filters(12, 12, 2, 1),
        gain=normal(12),
        bias=normal(12, seed=1),
    )
    feed = {"x": normal(2, 12, 17, 15) + 2}
    titles = step_titles(check(proto, feed, target=target, precision=precision))
    assert any(title.endswith("moments") for title in titles)
    assert ("conv+moments" in titles) == after.startswith("Conv")


@pytest.mark.parametrize(
    ("channels", "rank", "attributes"),
    [(1, 3, same(3)), (2, 2, "pads=[0,2,1,1], dilations=[1,2], strides=[2,1]")],
)
def test_few_channels_share_a_vector_with_their_neighbours(channels, rank, attributes, target):
    proto = model(
        f"({image(channels, rank)} x) => (y) {{ y = Conv<{attributes}>(x, w) }}",
        w=filters(8, channels, rank),
    )
    engine = check(proto, {"x": normal(2, channels, *[5, 6, 7][-rank:])}, target=target)
    assert engine.describe()["weight_bytes"] == 4 * 8 * 8 * 3 ** (rank - 1)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("where", [0.5, 1])
def test_offsets_past_32_bits_on_the_emulator(planes, where, convolving_with):
    """One program of a convolution over 2^32 elements, given only the memory that it may touch."""
    side, shape = 64, (1, 32, 1 << 15, 64, 64)
    convolving_with(
        PlaneTactic(128, 32, 32, planes=4) if planes else ContractionTactic(128, 32, 32)
    )
    text = f"(float[1,32,d,{side},{side}] x) => (y) {{ y = Conv<{same(3)}>(x, w) }}"
    proto = model(text, w=filters(32, 32, 3))
    options = {"io_layouts": dict.fromkeys("xy", "channels_last"), "shapes": {"x": shape}}
    program = glassrt.build(proto, "fp16", target="emulator", **options)._programs.general
    (variant,), executor = program.plan.steps[0].variants, program.executor(RunSettings())
    tile = min(int(variant.slicing.tiles * where), variant.slicing.tiles - 1)

    plane = side * side * 32
    first = tile // 32 * (4 if planes else 1) - 1
    x = normal(6, side, side, 32)[: shape[2] - first]
    y = np.full_like(x, np.nan)
    launch = executor.commands({}, [1 << 50, 1 << 51])[-1]
    for position, argument in enumerate(launch.arguments):
        if array := {1 << 50: [x], 1 << 51: [y]}.get(getattr(argument, "address", None)):
            part = Region(array[0].ctypes.data, array[0].nbytes)
            launch.arguments[position] = Window(part.address - 4 * first * plane, part)
    launch.grid, launch.arguments[variant.slicing.argument] = (1, 1, 1), tile
    executor.device.execute([launch])

    expected = oracle(proto)({"x": np.moveaxis(x, -1, 0)[None]})["y"][0].transpose(1, 2, 3, 0)
    written = ~np.isnan(y)
    assert (first + 1) * plane >= 1 << 31 and written.sum() == 128 * 32 * (4 if planes else 1)
    assert relative_error(y[written], expected[written]) < 2e-3
