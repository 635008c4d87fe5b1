"""Transposed convolution, pooling, sampling and normalization against ONNX Runtime."""

import numpy as np
import pytest

import glassrt
from tests.support.models import check, model, normal, oracle, relative_error, step_titles
from tests.support.single_node import Given, at_run_time, check_node, integers, node_model

IMAGE = "n 4 h w"
VOLUME = "n 4 3 h w"
SIZES = [{"n": 2, "h": 7, "w": 6, "r": 5}, {"n": 1, "h": 4, "w": 9, "r": 1}]


@pytest.mark.parametrize(
    ("x", "kernel", "settings"),
    [
        (IMAGE, (2, 2), {"strides": [2, 2]}),
        (IMAGE, (4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (IMAGE, (3, 3), {"strides": [2, 3], "pads": [1, 0, 1, 4], "output_padding": [1, 2]}),
        (IMAGE, (3, 2), {"strides": [1, 2], "dilations": [2, 3], "group": 2, "pads": [5, 3, 0, 1]}),
        (IMAGE, (1, 4), {"strides": [3, 2], "group": 4}),
        (IMAGE, (3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        (IMAGE, (3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ("n 4 w", (8,), {"strides": [4], "pads": [2, 2]}),
        ("n 4 5 4", (3, 3), {"strides": [2, 2], "output_shape": [10, 8]}),
        (VOLUME, (1, 2, 3), {"strides": [1, 2, 2], "pads": [0, 0, 1, 0, 0, 0]}),
    ],
)
def test_conv_transpose(x, kernel, settings, target):
    operands = [x, normal(4, 3, *kernel), normal(3 * settings.get("group", 1))]
    check_node("ConvTranspose", operands, SIZES, target, **settings)


def test_conv_transpose_with_weights_and_padding_known_late(target):
    settings = {"strides": [2, 2], "output_shape": [8, 11]}
    check_node("ConvTranspose", [IMAGE, "4 2 3 3"], SIZES, target, **settings)


def test_conv_transpose_whose_kernel_is_its_stride_is_one_matmul(target):
    proto = model(
        """(float[n, 8, h, w] x) => (float[n, 8, ?, ?] y) {
            a = Conv(x, k)
            b = ConvTranspose <strides = [2, 2]> (a, up, bias)
            c = Relu(b)
            y = Conv(c, k)
        }""",
        k=normal(8, 8, 1, 1),
        up=normal(8, 8, 2, 2),
        bias=normal(8),
    )
    engine = check(proto, {"x": normal(2, 8, 3, 5)}, target=target, precision="fp16")
    assert len(step_titles(engine)) <= 4  # the first turns the input channels last


WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 2, 0, 1], "strides": [1, 2]},
    {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
        ("MaxPool", {"outputs": ["y", "where"]}),
    ],
)
def test_pooling(op, settings, window, target):
    check_node(op, [IMAGE], SIZES, target, **window, **settings)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_takes_the_first_of_equal_peaks_and_never_the_padding(order, target):
    settings = {"kernel_shape": [2, 2, 3], "pads": [1] * 6, "storage_order": order}
    x = integers(VOLUME, -2, 1, np.float32)
    check_node("MaxPool", [x], SIZES, target, outputs=["y", "where"], **settings)


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(op, target):
    check_node(op, [VOLUME], SIZES, target, opset=18)


def test_max_unpool_undoes_max_pool_at_odd_sizes(target):
    proto = model(
        """(float[n, 3, h, w] x) => (float[n, 3, h, w] y, float[n, 3, ?, ?] z) {
            peaks, places = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            size = Shape(x)
            y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (peaks, places, size)
            z = MaxUnpool <kernel_shape = [3, 3], strides = [2, 2]> (peaks, places)
        }"""
    )
    check(proto, {"x": normal(2, 3, 5, 7)}, {"x": normal(1, 3, 4, 4)}, target=target)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(corners, mode, padding, target):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    check_node("GridSample", [IMAGE, "n r 5 2"], SIZES, target, computed=corners, **settings)


@pytest.mark.parametrize(("mode", "padding"), [("nearest", "reflection"), ("linear", "zeros")])
def test_grid_sample_in_a_volume(mode, padding, target):
    settings = {"mode": mode, "padding_mode": padding, "computed": True}
    check_node("GridSample", [VOLUME, "n r 2 3 3"], SIZES, target, **settings)


def test_grid_sample_far_outside(target):
    grid = Given("n r 5 2", lambda shape, seed: normal(*shape) ** 9 * np.float32(1e4))
    check_node("GridSample", [IMAGE, grid], SIZES, target, opset=16, mode="bilinear")


@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(corners, target):
    size = at_run_time(np.int64([2, 3, 4, 5, 6]))
    check_node("AffineGrid", ["2 3 4", size], [{}], target, opset=20, align_corners=corners)


def boxes(width):
    def make(shape, seed):
        rng = np.random.default_rng(seed)
        starts = rng.uniform(-4, 10, (shape[0], 2))
        corners = [starts, starts + rng.uniform(0, 25, starts.shape)]
        return np.float32(np.hstack([rng.integers(0, 2, (shape[0], width - 4)), *corners]))

    return Given(f"r {width}", make)


@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "samples"), [("avg", 0), ("avg", 2), ("max", 0)])
def test_roi_align(mode, samples, transform, target):
    settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "opset": 16}
    settings |= {"sampling_ratio": samples, "coordinate_transformation_mode": transform}
    sizes = [*SIZES, SIZES[0] | {"r": 0}]
    operands = ["2 4 h w", boxes(4), integers("r", 0, 2)]
    check_node("RoiAlign", operands, sizes, target, mode=mode, **settings)


def test_roi_align_refuses_a_batch_index_out_of_range(target):
    proto, feeds = node_model("RoiAlign", [IMAGE, boxes(4), integers("r", 2, 3)], SIZES)
    with pytest.raises(glassrt.GlassError, match="batch index is out of range"):
        glassrt.build(proto, target=target, opt_level=0).run(feeds[0])


def test_max_roi_pool(target):
    settings = {"pooled_shape": [2, 3], "spatial_scale": 0.5, "opset": 18}
    check_node("MaxRoiPool", ["2 4 h w", boxes(5)], SIZES, target, **settings)


def test_deform_conv(target):
    operands = [IMAGE, normal(6, 2, 3, 2), "n 24 h w", normal(6), "n 12 h w"]
    settings = {"group": 2, "offset_group": 2, "pads": [1, 2, 1, 0], "dilations": [1, 2]}
    check_node("DeformConv", operands, SIZES, target, **settings)


def test_col2im(target):
    operands = ["n 12 12", at_run_time(np.int64([6, 7])), np.int64([3, 2])]
    settings = {"strides": [2, 2], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    check_node("Col2Im", operands, SIZES, target, **settings)


GAIN, SHIFT = normal(4), normal(4, seed=1)
STATISTICS = [GAIN, SHIFT, normal(4, seed=2), abs(normal(4, seed=3))]


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        ("InstanceNormalization", [VOLUME, GAIN, SHIFT], {}),
        ("GroupNormalization", [IMAGE, GAIN, SHIFT], {"num_groups": 2}),
        ("GroupNormalization", ["n 4 3 70 80", GAIN, SHIFT], {"num_groups": 2}),
        ("BatchNormalization", ["n 4", *STATISTICS], {"opset": 9}),
        ("BatchNormalization", ["n 4 3", *[abs(normal(4, 3))] * 4], {"opset": 7, "spatial": 0}),
        (
            "BatchNormalization",
            [IMAGE, *STATISTICS],
            {"training_mode": 1, "outputs": ["y", "mean", "variance"]},
        ),
        ("LayerNormalization", ["n h 4", GAIN, SHIFT], {"opset": 12, "outputs": ["y", "m", "d"]}),
        ("RMSNormalization", ["n h 4", GAIN], {"opset": 23, "axis": 1}),
        ("SimplifiedLayerNormalization", ["n h 4", GAIN], {"opset": 14}),
        ("MeanVarianceNormalization", [IMAGE], {"axes": [1, 3]}),
        ("LpNormalization", [IMAGE], {"axis": 1, "p": 1}),
        ("LpNormalization", [IMAGE], {}),
        ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
    ],
)
def test_normalization(op, operands, settings, target):
    check_node(op, operands, SIZES, target, **settings)


@pytest.mark.parametrize(
    ("op", "operands", "settings", "shape"),
    [
        ("ConvTranspose", [IMAGE, normal(4, 2, 3, 3)], {"strides": [2, 2]}, (0, 2, 15, 13)),
        ("AveragePool", [IMAGE], WINDOWS[0], (0, 4, 3, 3)),
        ("GridSample", [IMAGE, "n r 5 2"], {}, (0, 4, 5, 5)),
        ("GroupNormalization", [IMAGE, GAIN, SHIFT], {"num_groups": 2}, (0, 4, 7, 6)),
    ],
)
def test_an_empty_batch(op, operands, settings, shape, target):
    proto, (feed,) = node_model(op, operands, [SIZES[0] | {"n": 0}], **settings)
    assert glassrt.build(proto, target=target, opt_level=0).run(feed)["y"].shape == shape


def test_a_window_larger_than_its_input_is_refused(target):
    proto, feeds = node_model("MaxPool", [IMAGE], SIZES, kernel_shape=[5, 5], strides=[2, 2])
    engine = glassrt.build(proto, target=target, opt_level=0)
    with pytest.raises(glassrt.GlassError, match="kernel is larger than the padded input"):
        engine.run(feeds[1])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        ("ConvTranspose", [normal(4, 2, 3, 3), normal(2)], {"strides": [2, 2]}),
        ("AveragePool", [], WINDOWS[1]),
        ("GridSample", [normal(2, 3, 3, 2)], {}),
        ("InstanceNormalization", [GAIN, SHIFT], {}),
    ],
)
def test_other_float_types(op, operands, settings, dtype, target):
    arrays = [array.astype(dtype) for array in (normal(2, 4, 5, 3), *operands)]

    def model_in(kind):
        x, *weights = (array.astype(kind) for array in arrays)
        return node_model(op, [at_run_time(x), *weights], [{}], **settings)

    (proto, (feed,)), (single, (single_feed,)) = model_in(dtype), model_in(np.float32)
    got = glassrt.build(proto, target=target, opt_level=0).run(feed)["y"]
    assert got.dtype == dtype
    tolerance = 2e-3 if dtype == np.float16 else 1e-5
    assert relative_error(got, oracle(single)(single_feed)["y"]) < tolerance
