"""Convolution, pooling and the other layers over images, against PyTorch."""

import math

import numpy as np
import pytest

from glassrt import trt, trt8
from tests.support.models import normal
from tests.trt.layers.support import check, constant, out, with_inputs

pytestmark = pytest.mark.usefixtures("each_target")
torch = pytest.importorskip("torch")
F, T, Mode = torch.nn.functional, torch.from_numpy, trt.PaddingMode
IMAGES = normal(2, 4, 7, 8), normal(1, 4, 10, 5)
KERNEL, BIAS = normal(6, 4, 3, 2, seed=1), normal(6, seed=2)


def same_padded(x, window, strides, upper):
    amounts = []
    for size, width, step in zip(x.shape[2:], window, strides):
        total = max((math.ceil(size / step) - 1) * step + width - size, 0)
        amounts = [total // 2, total - total // 2][:: 1 if upper else -1] + amounts
    return F.pad(T(x), amounts)


def rounded_up(x):
    """Windows of 3x2 at strides of 3, with zeros for what the last one overhangs."""
    rows, columns = (math.ceil((n - k) / 3) * 3 + k - n for n, k in zip(x.shape[2:], (3, 2)))
    return F.pad(T(x), (0, columns, 0, rows))


@pytest.mark.parametrize(
    ("attributes", "padded", "keywords"),
    [
        ({}, T, {}),
        ({"padding_nd": (2, 1), "dilation_nd": (2, 1)}, T, {"padding": (2, 1), "dilation": (2, 1)}),
        ({"pre_padding": (1, 0), "post_padding": (0, 2)}, lambda x: F.pad(T(x), (0, 2, 1, 0)), {}),
        ({"stride_nd": (3, 3), "padding_mode": Mode.EXPLICIT_ROUND_UP}, rounded_up, {"stride": 3}),
        *(
            (
                {"stride_nd": (2, 2), "padding_nd": (5, 5), "padding_mode": mode},
                lambda x, mode=mode: same_padded(x, (3, 2), (2, 2), mode == Mode.SAME_UPPER),
                {"stride": 2},
            )
            for mode in (Mode.SAME_UPPER, Mode.SAME_LOWER)
        ),
    ],
)
def test_convolution(attributes, padded, keywords):
    shapes = check(
        lambda n, x: out(n.add_convolution_nd(x, 6, (3, 2), KERNEL.ravel(), BIAS), **attributes),
        lambda x: F.conv2d(padded(x), T(KERNEL), T(BIAS), **keywords),
        *IMAGES,
    )
    assert shapes == [(-1, 6, -1, -1)]


def test_convolution_in_groups_and_other_ranks():
    kernel = normal(6, 2, 2, 2, 3)
    check(
        lambda n, x: out(
            n.add_convolution_nd(x, 6, (2, 2, 3), kernel, trt.Weights()), num_groups=2
        ),
        lambda x: F.conv3d(T(x), T(kernel), groups=2),
        normal(1, 4, 3, 4, 5),
    )
    check(
        lambda n, x: out(n.add_convolution_nd(x, 6, (3, 2), KERNEL.astype(np.float16))),
        lambda x: torch.stack([F.conv2d(part, T(KERNEL).half().float()) for part in T(x)]),
        normal(2, 3, 4, 5, 5),
        normal(1, 2, 4, 5, 5),
    )


def test_convolution_takes_its_weights_as_inputs():
    check(
        lambda n, x, k, b: out(
            with_inputs(n.add_convolution_nd(x, 6, (3, 2), trt.Weights()), i1=k, i2=b)
        ),
        lambda *arrays: F.conv2d(*map(T, arrays)),
        (IMAGES[0], KERNEL, BIAS),
    )


@pytest.mark.parametrize(
    ("attributes", "keywords", "crop"),
    [
        ({"padding_nd": (1, 0)}, {"padding": (1, 0)}, np.s_[:]),
        ({"dilation_nd": (2, 1)}, {"dilation": (2, 1)}, np.s_[:]),
        ({"post_padding": (-1, 0)}, {"output_padding": (1, 0)}, np.s_[:]),
        ({"padding_mode": Mode.SAME_UPPER}, {}, np.s_[..., :-1, :]),  # the columns stay short
        ({"padding_mode": Mode.SAME_LOWER}, {}, np.s_[..., 1:, :]),
    ],
)
def test_deconvolution(attributes, keywords, crop):
    kernel = normal(4, 3, 3, 2)
    attributes = attributes | {"stride_nd": (2, 3), "num_groups": 2}
    check(
        lambda n, x: out(n.add_deconvolution_nd(x, 6, (3, 2), kernel, BIAS), **attributes),
        lambda x: F.conv_transpose2d(T(x), T(kernel), T(BIAS), (2, 3), groups=2, **keywords)[crop],
        *IMAGES,
    )


@pytest.mark.parametrize(
    ("kind", "attributes", "reference"),
    [
        ("MAX", {}, lambda x: F.max_pool2d(x, 3, 1)),
        ("AVERAGE", {"padding_nd": (1, 1)}, lambda x: F.avg_pool2d(x, 3, 1, 1, False, False)),
        (
            "AVERAGE",
            {"padding_nd": (1, 1), "average_count_excludes_padding": False},
            lambda x: F.avg_pool2d(x, 3, 1, 1),
        ),
        (
            "MAX",
            {"stride_nd": (2, 2), "padding_mode": Mode.EXPLICIT_ROUND_UP},
            lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        ),
        ("MAX", {"padding_mode": Mode.SAME_UPPER}, lambda x: F.max_pool2d(x, 3, 1, 1)),
        (
            "MAX_AVERAGE_BLEND",
            {"blend_factor": 0.25},
            lambda x: 0.75 * F.max_pool2d(x, 3, 1) + 0.25 * F.avg_pool2d(x, 3, 1),
        ),
    ],
)
def test_pooling(kind, attributes, reference):
    check(
        lambda n, x: out(n.add_pooling_nd(x, trt.PoolingType[kind], (3, 3)), **attributes),
        lambda x: reference(T(x)),
        *IMAGES,
    )


def test_padding_and_lrn():
    check(
        lambda n, x: (
            out(n.add_padding_nd(x, (1, -1), (0, 2))),
            out(n.add_lrn(x, 3, 0.5, 0.75, 2)),
        ),
        lambda x: (F.pad(T(x), (-1, 2, 1, 0)), F.local_response_norm(T(x), 3, 0.5, 0.75, 2)),
        *IMAGES,
    )


def test_release_8_has_fully_connected_and_attributes_without_nd():
    matrix = normal(5, 6 * 2 * 3)

    def layers(n, x):
        x = out(n.add_padding(x, (0, 0), (0, 0)), post_padding=(1, 0))
        x = out(n.add_convolution(x, 6, (3, 2), KERNEL), stride=(2, 2), padding=(0, 1))
        x = out(n.add_pooling(x, trt8.PoolingType.MAX, trt8.DimsHW(2, 1)), stride=(1, 2))
        return out(n.add_fully_connected(x, 5, matrix, BIAS[:5]))

    def reference(x):
        x = F.conv2d(F.pad(T(x), (0, 0, 0, 1)), T(KERNEL), None, 2, (0, 1))
        x = F.max_pool2d(x, (2, 1), (1, 2)).flatten(1)
        return F.linear(x, T(matrix), T(BIAS[:5]))[..., None, None]

    assert check(layers, reference, IMAGES[0], normal(3, 4, 7, 8), release=trt8) == [(-1, 5, 1, 1)]


@pytest.mark.parametrize(
    ("mode", "transform", "keywords"),
    [
        ("NEAREST", None, {"mode": "nearest"}),
        ("LINEAR", "HALF_PIXEL", {"mode": "bilinear"}),
        ("LINEAR", "ALIGN_CORNERS", {"mode": "bilinear", "align_corners": True}),
        ("CUBIC", "HALF_PIXEL", {"mode": "bicubic"}),
    ],
)
def test_resize_takes_coordinates_from_the_sizes(mode, transform, keywords):
    attributes = {"shape": (1, 1, 1, 1), "scales": [1, 1, 1.5, 0.75]}
    if transform:
        attributes["resize_mode"] = trt.InterpolationMode[mode]
        attributes["coordinate_transformation"] = trt.ResizeCoordinateTransformation[transform]
    check(
        lambda n, x: out(n.add_resize(x), **attributes),
        lambda x: F.interpolate(T(x), (x.shape[2] * 3 // 2, x.shape[3] * 3 // 4), **keywords),
        *IMAGES,
        tolerance=1e-4,
    )


def test_resize_to_a_shape():
    def layers(n, x):
        doubled = n.add_elementwise(
            out(n.add_shape(x)), constant(n, [1, 1, 2, 2]), trt.ElementWiseOperation.PROD
        )
        return out(with_inputs(n.add_resize(x), i1=out(doubled)))

    check(layers, lambda x: x.repeat(2, 2).repeat(2, 3), *IMAGES)
    centered = {"coordinate_transformation": trt.ResizeCoordinateTransformation.HALF_PIXEL}
    for attributes, place in [
        ({}, 1),
        ({"nearest_rounding": trt.ResizeRoundMode.HALF_UP}, 2),
        ({"selector_for_single_pixel": trt.ResizeSelector.UPPER}, 0),
    ]:
        check(
            lambda n, x, a=attributes: out(n.add_resize(x), shape=(2, 1), **centered, **a),
            lambda x, place=place: x[:, [place]],
            normal(2, 4),
        )


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ({}, ("bilinear", "zeros", False)),
        (
            {"sample_mode": trt.SampleMode.CLAMP, "align_corners": True},
            ("bilinear", "border", True),
        ),
        (
            {
                "sample_mode": trt.SampleMode.REFLECT,
                "interpolation_mode": trt.InterpolationMode.NEAREST,
            },
            ("nearest", "reflection", False),
        ),
    ],
)
def test_grid_sample(attributes, arguments):
    check(
        lambda n, x, grid: out(n.add_grid_sample(x, grid), **attributes),
        lambda x, grid: F.grid_sample(T(x), T(grid), *arguments),
        *((x, normal(len(x), 3, 2, 2)) for x in IMAGES),
    )
