"""An infinity or a NaN reaches the outputs that read it, and no others."""

import importlib

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.plane_tactics import PlaneTactic
from tests.support.marks import thorough
from tests.support.models import check, model, normal, step_titles
from tests.support.single_node import at_run_time, check_node


def spoiled(array, seed=0, count=3):
    array, places = array.copy(), np.random.default_rng(seed).choice(array.size, count, False)
    array.flat[places] = np.resize([np.inf, np.nan, -np.inf], count)
    return array


@pytest.fixture(autouse=True)
def small_images_get_every_rewrite(monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("glassrt.compiler.passes.legalize"), "_LARGE_IMAGE", 0
    )


def check_convolution(op, x, w, target, bad="x", constant=True, precision="fp32", **attributes):
    x, w = normal(*x), normal(*w, seed=1)
    x, w = spoiled(x) if "x" in bad else x, spoiled(w, count=2) if "w" in bad else w
    operands = [at_run_time(x), w if constant else at_run_time(w)]
    return check_node(op, operands, [{}], target, precision, **attributes)


FORMS = {
    "narrow groups": ("Conv", (1, 32, 4, 5), (32, 4, 1, 1), {"group": 8}),
    "stem": ("Conv", (1, 3, 9, 12), (8, 3, 3, 7), {"strides": [2, 2], "pads": [1, 3, 1, 3]}),
    "skipped pixels": ("Conv", (1, 3, 6, 6), (8, 3, 1, 1), {"strides": [2, 2]}),
    "groups of a stem": ("Conv", (2, 6, 13), (9, 2, 2), {"group": 3, "strides": [3]}),
    "phases": ("ConvTranspose", (1, 8, 4, 4), (8, 4, 3, 3), {"strides": [2, 2]}),
    "whole phases": ("ConvTranspose", (1, 8, 3, 3), (8, 4, 4, 4), {"strides": [2, 2]}),
    "empty phases": ("ConvTranspose", (1, 8, 3, 3), (8, 4, 1, 2), {"strides": [2, 3]}),
    "dilated phases": ("ConvTranspose", (1, 3, 7), (3, 2, 3), {"strides": [2], "dilations": [3]}),
    "grouped phases": ("ConvTranspose", (1, 4, 7), (4, 3, 3), {"strides": [2], "group": 2}),
    "depthwise": ("ConvTranspose", (1, 4, 4, 4), (4, 1, 3, 3), {"strides": [2, 2], "group": 4}),
    "one pixel": ("ConvTranspose", (1, 8, 1), (8, 4, 3), {"strides": [2]}),
}


@pytest.mark.parametrize("bad", ["x", "w"])
@pytest.mark.parametrize("form", FORMS)
def test_zeros_that_fill_a_convolution_are_no_part_of_its_sums(form, bad, target):
    op, x, w, attributes = FORMS[form]
    check_convolution(op, x, w, target, bad, **attributes)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("form", ["narrow groups", "stem", "phases"])
def test_every_precision_leaves_the_zeros_out_and_keeps_its_tensor_cores(form, precision, target):
    op, x, w, attributes = FORMS[form]
    engine = check_convolution(op, x, w, target, precision=precision, **attributes)
    assert any("conv" in title for title in step_titles(engine))


def random_convolution(seed):
    random = np.random.default_rng(seed)

    def choose(*choices, each=None):
        return random.choice(choices, each).tolist()

    rank, transposed = choose(1, 2, 2, 3), choose(False, True)
    groups, channels, filters = choose(1, 1, 2, 3, 4), choose(1, 2, 3, 4, 8), choose(1, 2, 5)
    kernel = choose(*range(1, 7 - rank - (rank > 1)), each=rank)
    gaps = choose(1, 1, 1, 2, 3, each=rank)
    strides = choose(1, 2, 2, 3, each=rank)
    attributes = {"group": groups, "strides": strides, "dilations": gaps}
    attributes["pads"] = [choose(*range((width + 1) // 2)) for width in kernel * 2]
    space = choose(*range(3, 8 - rank), each=rank)
    if transposed:
        attributes["output_padding"] = [choose(*range(stride)) for stride in strides]
        w = (groups * channels, filters, *kernel)
    else:
        space = [size + (width - 1) * gap for size, width, gap in zip(space, kernel, gaps)]
        w = (groups * filters, channels, *kernel)
    x = (choose(1, 2), groups * channels, *space)
    attributes["bad"] = choose("x", "x", "w", "xw") if np.prod(w) > 1 else "x"
    attributes["constant"] = choose(True, True, False)
    return "ConvTranspose" if transposed else "Conv", x, w, attributes


@pytest.mark.parametrize("seed", range(10))
def test_random_convolutions_on_the_cpu(seed):
    for number in range(20 * seed, 20 * seed + 20):
        op, x, w, attributes = random_convolution(number)
        check_convolution(op, x, w, "cpu", **attributes)


@pytest.mark.parametrize("seed", [thorough(seed, unless=seed < 12) for seed in range(60)])
def test_random_convolutions_in_kernels(seed, kernel_target):
    op, x, w, attributes = random_convolution(seed)
    check_convolution(op, x, w, kernel_target, **attributes)


@pytest.mark.parametrize(
    "tactic",
    [
        ContractionTactic(64, 16, 16, splits=2),
        ContractionTactic(64, 48, 16),
        PlaneTactic(64, 32, 16, planes=2, stages=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("bad", ["x", "w"])
def test_every_kind_of_tile_leaves_the_zeros_out(tactic, bad, convolving_with, kernel_target):
    convolving_with(tactic)
    shapes = (1, 8, 3, 4), (8, 12, 3, 3)
    check_convolution("ConvTranspose", *shapes, kernel_target, bad, True, "fp16", strides=[2, 2])


@pytest.mark.parametrize("bad", ["x", "w"])
def test_a_stack_of_planes_keeps_each_plane_to_its_own_taps(bad, convolving_with, kernel_target):
    convolving_with(PlaneTactic(64, 16, 16, planes=3, stages=2))
    shapes = (1, 8, 9, 6), (4, 8, 3, 3)
    check_convolution("Conv", *shapes, kernel_target, bad, True, "fp16", pads=[0, 1, 0, 1])


def test_a_transposed_convolution_whose_weights_have_dynamic_dims(target):
    text = "(float[1, c, h] x, float[c, f, k] w) => (y) { y = ConvTranspose<strides=[2]>(x, w) }"
    feeds = [
        {"x": spoiled(normal(1, 3, 7)), "w": spoiled(normal(3, 4, width), count=1)}
        for width in (1, 3, 4)
    ]
    check(model(text), *feeds, target=target)


def test_padding_that_the_model_adds_does_meet_the_weights(target):
    text = """(float[1, 8, 4] x) => (y) {
        wide = Pad(x, pads)  y = ConvTranspose<strides=[2]>(wide, w) }"""
    proto = model(text, pads=np.array([0, 0, 1, 0, 0, 2]), w=spoiled(normal(8, 4, 3)))
    check(proto, {"x": normal(1, 8, 4)}, target=target)


def test_a_pixel_shuffle_after_a_transposed_convolution(target):
    text = """(float[1, 8, 3, 3] x) => (y) {
        wide = ConvTranspose<strides=[2, 2], output_padding=[1, 1]>(x, w)
        y = DepthToSpace<blocksize=2, mode="CRD">(wide) }"""
    check(model(text, w=normal(8, 8, 3, 3)), {"x": spoiled(normal(1, 8, 3, 3))}, target=target)


def test_fp8_leaves_the_zeros_out(target):
    text = "(float[1, 32, 4, 4] x) => (y) { y = Conv<group=2>(x, w) }"
    x = normal(1, 32, 4, 4)
    proto = model(text, w=normal(32, 16, 1, 1))
    engine = glassrt.build(proto, "fp8", samples=[{"x": x}], target=target, opt_level=0)
    x[0, 3, 1, 2] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[0, :16, 1, 2] = True
    np.testing.assert_array_equal(np.isnan(engine.run({"x": x})["y"]), expected)


def image_with_infinities():
    x = normal(1, 2, 6, 8)
    x[0, 0, 2, 3] = x[0, 1, 5, 7] = x[0, 1, 1, 1] = np.inf
    return at_run_time(x)


@pytest.mark.parametrize("sizes", [(11, 15), (2, 3)])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners"])
@pytest.mark.parametrize(
    ("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 0), ("cubic", 1)]
)
def test_resize_reads_only_the_pixels_under_its_filter(mode, antialias, transform, sizes, target):
    operands = [image_with_infinities(), None, None, np.int64([1, 2, *sizes])]
    settings = {"mode": mode, "antialias": antialias, "coordinate_transformation_mode": transform}
    check_node("Resize", operands, [{}], target, opset=19, **settings)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_beyond_the_edges(padding, aligned, target):
    operands = [image_with_infinities(), at_run_time(normal(1, 12, 12, 2))]
    check_node("GridSample", operands, [{}], target, padding_mode=padding, align_corners=aligned)


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_leaves_out_the_samples_that_a_region_does_not_take(ratio, target):
    regions = np.float32([[0, 0, 7, 5], [0.6, 0.6, 2.2, 1.7], [-6, -6, 14, 14], [4, 3, 6.1, 4.3]])
    operands = [image_with_infinities(), at_run_time(regions), np.zeros(4, np.int64)]
    settings = {"output_height": 2, "output_width": 2, "sampling_ratio": ratio}
    check_node("RoiAlign", operands, [{}], target, opset=16, **settings)


def test_a_convolution_over_images_that_the_data_counts(target):
    text = """(float[3, 8, 3] x, bool[3] keep) => (y) {
        kept = Compress<axis=0>(x, keep)  y = ConvTranspose<strides=[2]>(kept, w) }"""
    feed = {"x": spoiled(normal(3, 8, 3), count=6), "keep": np.array([True, False, True])}
    check(model(text, w=normal(8, 4, 3)), feed, target=target)
