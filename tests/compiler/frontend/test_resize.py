"""Resize and Upsample against ONNX Runtime."""

import numpy as np
import pytest

import glassrt
from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.resize_sizes import from_scales
from glassrt.ir import ops
from tests.support.models import check, model, normal, step_titles
from tests.support.single_node import Given, at_run_time, check_node, integers, node_model

IMAGE = "n 3 h w"
SIZES = [{"n": 2, "h": 10, "w": 7}, {"n": 1, "h": 5, "w": 12}]
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def scales(*factors):
    return np.float32([1, 1, *factors])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_modes_and_transforms(mode, transform, target):
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    check_node("Resize", [IMAGE, None, scales(0.7, 1.9)], SIZES, target, computed=True, **settings)


@pytest.mark.parametrize("transform", [*TRANSFORMS, "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_breaks_ties_alike(rounding, transform):
    settings = {"nearest_mode": rounding, "coordinate_transformation_mode": transform}
    sizes = [{"n": 1, "h": h, "w": 41 - h} for h in range(2, 40)]
    check_node("Resize", [IMAGE, None, scales(2, 3)], sizes, "cpu", **settings)
    check_node("Resize", [IMAGE, None, scales(0.5, 1.5)], sizes, "cpu", **settings)
    check_node(
        "Resize", [IMAGE, None, None, np.int64([6, 50])], sizes, "cpu", axes=[2, 3], **settings
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude", [0, 1])
def test_antialias(mode, exclude, target):
    settings = {"mode": mode, "antialias": 1, "exclude_outside": exclude}
    check_node("Resize", [IMAGE, None, scales(0.45, 1.5)], SIZES, target, **settings)
    operands = [IMAGE, None, None, np.int64([3, 9])]
    check_node("Resize", operands, SIZES, target, axes=[2, 3], **settings)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy, target):
    operands = [IMAGE, None, None, at_run_time(np.int64([9, 8]))]
    settings = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    check_node("Resize", operands, SIZES, target, **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize(mode, target):
    roi = at_run_time(np.float32([0, 0, -0.2, 0.3, 1, 1, 0.9, 1.2]))
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check_node("Resize", [IMAGE, roi, scales(1.5, 0.8)], SIZES, target, mode=mode, **settings)


def test_scales_may_change_from_run_to_run(target):
    proto = model(
        """(float[n, 2, h, w] x, float[4] s) => (float[n, 2, ?, ?] y)
        { y = Resize <mode = "linear"> (x, , s) }"""
    )
    feeds = [{"x": normal(1, 2, 5, 10), "s": scales(*s)} for s in ((2, 0.7), (0.5, 4.5), (1, 1))]
    shapes = {"x": [(1, 2, 1, 1), (1, 2, 5, 10), (2, 2, 16, 16)]}
    engine = check(proto, *feeds, target=target, shapes=shapes)
    with pytest.raises(glassrt.GlassError, match="scales must be positive"):
        engine.run({**feeds[0], "s": scales(-1, 2)})


def test_scales_computed_from_shapes(target):
    proto = model(
        """(float[1, 2, h, w] x, float[1, 2, a, b] like) => (float[1, 2, ?, ?] y) {
            old = Shape(x)
            new = Shape(like)
            from = Cast <to = 1> (old)
            goal = Cast <to = 1> (new)
            s = Div(goal, from)
            y = Upsample(x, s)
        }""",
        opset=9,
    )
    pairs = [((3, 7), (5, 22)), ((11, 13), (13, 15))]
    feeds = [{"x": normal(1, 2, *old), "like": normal(1, 2, *new)} for old, new in pairs]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize("scale", [0.7, 0.9, 1 / 3, 2 / 3, 1.1, 1.3, 0.35, 1 / 320, 2.6, 1.0001, 3])
def test_symbolic_sizes_round_as_float32_does(scale):
    (stretch,) = from_scales([sym.symbol("n")], ops.constant([scale], np.float32))
    sizes = [*range(700), *range(710, 400_000, 1930)]
    expected = (np.float32(sizes) * np.float32(scale)).astype(int)
    assert [sym.evaluate(stretch.new, {"n": n}) for n in sizes] == list(expected)


def test_constant_scales_give_shapes_before_the_run():
    proto, _ = node_model("Resize", [IMAGE, None, scales(0.7, 1.3)], SIZES)
    context = glassrt.build(proto, target="cpu").context()
    assert context.output_shapes({"x0": (2, 3, 10, 30)}) == {"y": (2, 3, 7, 39)}


def test_whole_factors_of_nearest_cost_no_step(target):
    proto = model(
        """(float[n, 8, h, w] x) => (float[n, 8, ?, ?] y) {
            large = Resize(x, , s)
            y = Conv <pads = [1, 1, 1, 1]> (large, k)
        }""",
        s=scales(2, 3),
        k=normal(8, 8, 3, 3),
    )
    engine = check(proto, {"x": normal(2, 8, 3, 4)}, target=target)
    assert not any("gather" in title for title in step_titles(engine))
    assert len(step_titles(engine)) <= 2


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode, target):
    check_node("Upsample", [IMAGE], SIZES, target, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    check_node("Resize", [IMAGE, scales(0.6, 2.5)], SIZES, target, opset=10, mode=mode)


def test_other_ranks_layouts_and_types(target):
    linear = {"mode": "linear", "computed": True}
    check_node("Resize", ["n 2 3 h w", None, scales(2, 0.5, 1.5)], SIZES, target, **linear)
    check_node("Resize", ["n h w 3", None, np.float32([1, 2, 1.5, 1])], SIZES, target, **linear)
    check_node("Resize", ["n 2 w", None, scales(2.5)], SIZES, target, **linear)
    pixels = integers(IMAGE, 0, 256, np.uint8)
    check_node("Resize", [pixels, None, scales(2, 2)], SIZES, target, mode="linear")
    check_node("Resize", [pixels, None, scales(0.6, 1.4)], SIZES, target)


def test_long_axes_keep_their_positions_in_fp16(target):
    operands = [Given("1 2 w"), None, scales(1.7)]
    check_node("Resize", operands, [{"w": 5000}], target, "fp16", mode="linear")


def test_an_empty_batch(target):
    proto, (feed,) = node_model("Resize", [IMAGE, None, scales(2, 1.5)], [SIZES[0] | {"n": 0}])
    assert glassrt.build(proto, target=target, opt_level=0).run(feed)["y"].shape == (0, 3, 20, 10)


@pytest.mark.parametrize(
    ("operands", "settings", "message"),
    [
        ([scales(0, 1)], {}, "scales must be positive"),
        ([scales(2)], {}, "one scale for each axis"),
        ([scales(2, 2), np.int64([1, 3, 4, 4])], {}, "only one of scales and sizes"),
        ([scales(2, 2)], {"mode": "area"}, "unknown mode 'area'"),
        ([], {}, "needs scales or sizes"),
    ],
)
def test_refusals(operands, settings, message):
    proto, _ = node_model("Resize", [IMAGE, None, *operands], SIZES, **settings)
    with pytest.raises(glassrt.GlassError, match=message):
        glassrt.build(proto, target="cpu")
