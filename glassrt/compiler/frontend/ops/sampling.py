"""Reading an image at positions that data gives: GridSample, AffineGrid and DeformConv."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last, padding
from glassrt.compiler.frontend.ops.interpolation import column, real_type
from glassrt.compiler.frontend.registry import dims_of, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.views import window_counts
from glassrt.ir.taps import Interpolation
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError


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
    require_known("mode", mode, ("nearest", "linear", "bilinear", "cubic", "bicubic"))
    require_known("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    space = x.shape[2:]
    if grid.rank != x.rank or not space:
        raise ShapeError(f"the grid {grid} does not fit the image {x}")
    grid = ops.relabel(grid, (x.shape[0], *grid.shape[1:-1], len(space)), "the grid does not fit")
    batch, channels, places = *x.shape[:2], grid.shape[1:-1]
    coordinates = ops.reshape(grid, (batch, sym.product(places), 1, 1, len(space)))
    units = "centres" if align_corners else "edges"
    method = Interpolation(mode.removeprefix("bi"), padding_mode, units)
    found = _sampled(x, coordinates, None, method)
    return channels_first(ops.reshape(found, (batch, *places, channels)))


def _sampled(x: Value, coordinates: Value, weights: Value | None, method: Interpolation) -> Value:
    """One point of x[N, C, *space] for each query and group of channels; see Sample."""
    (batch, channels, *space), groups = x.shape, coordinates.shape[2]
    as_it_is = method.mode == "nearest" or dtypes.is_float(x.dtype)
    source = x if as_it_is else ops.cast(x, real_type(x.dtype))
    dtype = dtypes.compute_type(source.dtype)
    pixels = (batch, sym.product(space), groups, sym.floordiv(channels, groups))
    image = ops.reshape(channels_last(source), pixels)
    weights = ops.constant(1, dtype) if weights is None else ops.cast(weights, dtype)
    found = apply(
        Sample(method, (1,), (tuple(space),)),
        ops.cast(coordinates, real_type(coordinates.dtype)),
        ops.broadcast_to(weights, coordinates.shape[:-1]),
        image,
    )
    return ops.cast(found, x.dtype)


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

    shifts, axes = per_tap(offset, rank, "offset"), 2 + 2 * rank
    positions = []
    for i in range(rank):
        start = ops.iota(counts[i], 1 + i, axes) * strides[i] - before[i]
        regular = start + ops.iota(kernel[i], 1 + rank + i, axes) * dilations[i]
        positions.append(column(shifts, i) + ops.cast(regular, wide))
    points = (batch, sym.product(counts) * tap_count, offset_group, 1)
    coordinates = ops.reshape(ops.stack(positions[::-1], -1), (*points, rank))
    weights = None if mask is None else ops.reshape(per_tap(mask, 1, "mask"), points)
    seen = _sampled(x, coordinates, weights, Interpolation(units="pixels"))

    # With the taps as a last spatial axis, this is an ordinary grouped convolution.
    pixels = (batch, sym.product(counts), tap_count, channels)
    filters = ops.reshape(channels_last(w), (w.shape[0], 1, tap_count, w.shape[1]))
    seen = ops.reshape(seen, pixels)
    result = ops.conv(seen, filters, (1, 1), (1, 1), (0, 0), (0, 0), group)
    result = ops.reshape(result, (batch, *counts, w.shape[0]))
    return channels_first(result if bias is None else result + bias)
