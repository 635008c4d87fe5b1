"""Reading an image at positions that data gives: GridSample, AffineGrid and DeformConv."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.errors import ShapeError, UnsupportedError
from glassrt.frontend.ops import interpolation
from glassrt.frontend.ops.convolution import channels_first, channels_last, padding
from glassrt.frontend.ops.interpolation import Tap, as_index, clamp, column, real_type
from glassrt.frontend.registry import dims_of, onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops.views import window_counts
from glassrt.symbolic import Dim


@onnx_op("GridSample")
@onnx_op("GridSample", domain="com.microsoft")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    if mode not in ("nearest", "linear", "bilinear", "cubic", "bicubic"):
        raise UnsupportedError(f"unknown mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise UnsupportedError(f"unknown padding_mode {padding_mode!r}")
    space = x.shape[2:]
    if grid.rank != x.rank or not space:
        raise ShapeError(f"the grid {grid} does not fit the image {x}")
    grid = ops.relabel(grid, (x.shape[0], *grid.shape[1:-1], len(space)), "the grid does not fit")
    grid = ops.cast(grid, real_type(grid.dtype))

    taps = _grid_taps(grid, space, mode.removeprefix("bi"), padding_mode, bool(align_corners))
    images = ops.iota(x.shape[0], 0, x.rank - 1)
    source = x if mode == "nearest" else ops.cast(x, real_type(x.dtype))
    if interpolation.is_model_input(x):
        planes = _weighted_sum(ops.move_axis(source, 1, 0), images, taps, axis=1)
        return ops.move_axis(ops.cast(planes, x.dtype), 0, 1)
    return channels_first(ops.cast(_weighted_sum(channels_last(source), images, taps), x.dtype))


def _grid_taps(
    grid: Value, space: Sequence[Dim], mode: str, padding_mode: str, align_corners: bool
) -> list[list[Tap]]:
    """The taps along each axis. All axes are worked out together, which takes one kernel."""
    sizes = ops.cast(ops.dims_tensor(space[::-1]), grid.dtype)

    def fold(place: Value) -> Value:
        if padding_mode == "reflection":
            place = _reflected(place, sizes, align_corners)
        return place if padding_mode == "zeros" else clamp(place, 0, sizes - 1)

    def by_axis(x: Value) -> list[Value]:
        return [column(x, i) for i in reversed(range(len(space)))]

    unit = grid + 1
    position = unit * 0.5 * (sizes - 1) if align_corners else (unit * sizes - 1) * 0.5
    if mode == "nearest":
        places = by_axis(fold(ops.pointwise("round", position)))
        return [[(place, ops.constant(1, grid.dtype))] for place in places]
    if mode == "linear":
        low, fraction = interpolation.whole_and_fraction(fold(position))
        return [interpolation.linear_taps(*pair) for pair in zip(by_axis(low), by_axis(fraction))]
    around = interpolation.cubic_taps(position, -0.75)
    per_tap = [zip(by_axis(fold(place)), by_axis(weight)) for place, weight in around]
    return [list(taps) for taps in zip(*per_tap)]


def _reflected(position: Value, sizes: Value, align_corners: bool) -> Value:
    """Mirror at the centres of the outermost pixels, or at their outer edges."""
    margin = 0.0 if align_corners else 0.5
    width = ops.maximum(sizes - int(align_corners), 1)
    return width - abs(ops.pointwise("fmod", abs(position + margin), width * 2) - width) - margin


def _weighted_sum(x: Value, image: Value, taps: Sequence[list[Tap]], axis: int = 0) -> Value:
    """Sum over each choice of one tap per axis. x is [N, *space, C], or with axis 1 [C, N, *space].

    Pixels outside are 0.
    """
    indexed = [[(as_index(place), weight) for place, weight in around] for around in taps]
    terms = []
    for corner in itertools.product(*indexed):
        indices, weights = zip(*corner)
        pixels = ops.gather(x, image, *indices, axis=axis, strict=False)
        weight = ops.cast(functools.reduce(operator.mul, weights), x.dtype)
        if weight.scalar != 1:
            pixels *= weight if axis else ops.unsqueeze(weight, -1)
        terms.append(pixels)
    return functools.reduce(operator.add, terms)


@onnx_op("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Spelled without a matrix product, whose operands lower precisions would round."""
    batch, _, *space = dims_of(size)
    rank, wide = len(space), real_type(theta.dtype)
    matrices = ops.relabel(theta, (batch, rank, rank + 1), "theta does not fit the size")
    matrices = ops.reshape(ops.cast(matrices, wide), (batch, *[1] * rank, rank, rank + 1))
    grid = column(matrices, rank)
    for axis, count in enumerate(space):
        ops.require_le(0, count, "a size is negative")
        doubled = ops.cast(ops.iota(count, 1 + axis, rank + 2), wide) * 2
        unit = doubled / sym.maximum(count - 1, 1) if align_corners else (doubled + 1) / count
        grid += column(matrices, rank - 1 - axis) * (unit - 1)
    return ops.cast(grid, theta.dtype)


@onnx_op("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Sample what each tap sees, then multiply by the filters on tensor cores."""
    if kernel_shape:
        w = ops.relabel(w, (*w.shape[:2], *kernel_shape), "kernel_shape is not the weight's")
    if min(group, offset_group) < 1:
        raise ShapeError("group and offset_group must be positive")
    (batch, channels, *space), kernel = x.shape, w.shape[2:]
    rank, wide, tap_count = len(space), dtypes.compute_type(x.dtype), sym.product(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = padding(space, kernel, strides, dilations, pads, "NOTSET")
    padded = [a + size + b for a, size, b in zip(before, space, after)]
    counts = window_counts(padded, kernel, strides, dilations)

    def per_tap(data: Value, width: int, name: str) -> Value:
        """As [N, *counts, *kernel, offset_group, width]."""
        shape = (batch, offset_group * tap_count * width, *counts)
        data = channels_last(ops.relabel(ops.cast(data, wide), shape, f"the {name} does not fit"))
        data = ops.reshape(data, (batch, *counts, offset_group, *kernel, width))
        return ops.move_axis(data, 1 + rank, -2)

    whole, fraction = interpolation.whole_and_fraction(per_tap(offset, rank, "offset"))
    axes = 2 + 2 * rank
    taps = []
    for i in range(rank):
        start = ops.iota(counts[i], 1 + i, axes) * strides[i] - before[i]
        regular = start + ops.iota(kernel[i], 1 + rank + i, axes) * dilations[i]
        start = column(whole, i) + ops.cast(regular, wide)
        taps.append(interpolation.linear_taps(start, column(fraction, i)))
    part = ops.iota(offset_group, -1, axes)
    taps.append([(part, ops.constant(1, wide))])
    parts = (batch, *space, offset_group, sym.floordiv(channels, offset_group))
    image = ops.reshape(channels_last(ops.cast(x, wide)), parts)
    seen = _weighted_sum(image, ops.iota(batch, 0, axes), taps)
    if mask is not None:
        seen *= per_tap(mask, 1, "mask")

    # With the taps as a last spatial axis, this is an ordinary grouped convolution.
    pixels = (batch, sym.product(counts), tap_count, channels)
    filters = ops.reshape(channels_last(w), (w.shape[0], 1, tap_count, w.shape[1]))
    seen = ops.reshape(ops.cast(seen, x.dtype), pixels)
    result = ops.conv(seen, filters, (1, 1), (1, 1), (0, 0), (0, 0), group)
    result = ops.reshape(result, (batch, *counts, w.shape[0]))
    return channels_first(result if bias is None else result + bias)
