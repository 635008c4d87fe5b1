"""Pooling, as reductions over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last, padding
from glassrt.compiler.frontend.registry import Site, dims_of, onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


class Pooling:
    """Where the windows lie. Its methods take and give channels-last values."""

    def __init__(
        self,
        x: Value,
        *,
        kernel_shape: list[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
        strides: list[int] | None = None,
    ) -> None:
        self.space, self.kernel, self.rank = x.shape[2:], kernel_shape, len(kernel_shape)
        if min(kernel_shape, default=0) < 1:
            raise ShapeError(f"kernel_shape must be positive numbers, not {kernel_shape}")
        self.strides, self.gaps = strides or [1] * self.rank, dilations or [1] * self.rank
        self.before, self.after = padding(
            self.space, self.kernel, self.strides, self.gaps, pads, auto_pad
        )
        self.tap_axes = range(1 + self.rank, 1 + 2 * self.rank)
        self.counts: list[Dim] = []
        self.overhang: list[Dim] = []  # how far the last window may pass the input's end
        for i, stride in enumerate(self.strides):
            end, after = self.before[i] + self.space[i], self.after[i]
            extent = (self.kernel[i] - 1) * self.gaps[i] + 1
            if ceil_mode:  # adds a partial window, unless it would start in the padding
                after = sym.maximum(after, sym.minimum(after + stride, extent) - 1)
                slack = sym.modulo(end + self.after[i] - extent, stride)
                after = self.after[i] if slack == 0 else after
            self.overhang.append(after)
            self.counts.append(sym.floordiv(end + after - extent, stride) + 1)
            fewest = sym.minimum(self.space[i], 1)
            ops.require_le(fewest, self.counts[-1], "the kernel is larger than the padded input")

    def windows(self, x: Value, fill: Any = 0) -> Value:
        padded = ops.pad_space(x, self.before, self.overhang, fill)
        return ops.windows(padded, self.kernel, self.strides, self.gaps)

    def reduce(self, kind: str, windows: Value) -> Value:
        return ops.reduce(kind, windows, self.tap_axes, keep=False)

    def starts(self, i: int, rank: int) -> Value:
        return ops.iota(self.counts[i], 1 + i, rank) * self.strides[i] - self.before[i]

    def taps_inside(self, include_pads: bool) -> Value:
        """For each window, how many of its taps count."""
        total = ops.constant(1, dtypes.INT64)
        for i, (width, gap) in enumerate(zip(self.kernel, self.gaps)):
            low, extra = (-self.before[i], self.after[i]) if include_pads else (0, 0)
            if (low, extra) == (-self.before[i], self.overhang[i]):
                total *= width
                continue
            start = self.starts(i, 2 + self.rank)
            skipped = (ops.maximum(low - start, 0) + (gap - 1)) / gap
            reached = (self.space[i] + extra + (gap - 1) - start) / gap
            total *= ops.maximum(ops.minimum(reached, width) - skipped, 0)
        return total


@onnx_op("MaxPool", attributes_of=Pooling)
def max_pool(
    x: Value, *, storage_order: int = 0, site: Site, **window: Any
) -> Value | tuple[Value, Value]:
    pooling = Pooling(x, **window)
    windows = pooling.windows(channels_last(x), dtypes.lowest(x.dtype))
    peaks = pooling.reduce("max", windows)
    if not any(site.node.output[1:]):
        return channels_first(peaks)
    indices = _peak_indices(pooling, windows, peaks, column_major=bool(storage_order))
    return channels_first(peaks), channels_first(indices)


def _peak_indices(pooling: Pooling, windows: Value, peaks: Value, column_major: bool) -> Value:
    """The flat position, in the channels-first input, of each window's first largest element."""
    space, area = pooling.space, sym.product(pooling.space)
    chosen = ~(windows < ops.unsqueeze(peaks, *pooling.tap_axes))
    flat = ops.constant(0, dtypes.INT64)
    for i, axis in enumerate(pooling.tap_axes):
        tap = ops.iota(pooling.kernel[i], axis, windows.rank)
        position = pooling.starts(i, windows.rank) + tap * pooling.gaps[i]
        chosen &= (position >= 0) & (position < space[i])
        flat = flat * space[i] + position
    first = pooling.reduce("min", ops.where(chosen, flat, area))  # type: ignore[arg-type]
    if column_major:
        rest, first = first, ops.constant(0, dtypes.INT64)
        for size in space[::-1]:
            rest, first = rest / size, first * size + rest % size
    batch, channels = peaks.shape[0], peaks.shape[-1]
    plane = ops.iota(batch, 0, peaks.rank) * channels + ops.iota(channels, -1, peaks.rank)
    return first + plane * area


@onnx_op("AveragePool", attributes_of=Pooling)
def average_pool(x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    pooling = Pooling(x, **window)
    wide = ops.cast(channels_last(x), dtypes.compute_type(x.dtype))
    count = pooling.taps_inside(include_pads=bool(count_include_pad))
    if count.scalar == math.prod(pooling.kernel):
        mean = pooling.reduce("mean", pooling.windows(wide))
    else:
        total = pooling.reduce("sum", pooling.windows(wide))
        mean = total / ops.cast(ops.maximum(count, 1), wide.dtype)
    return channels_first(ops.cast(mean, x.dtype))


@onnx_op("LpPool", attributes_of=Pooling)
def lp_pool(x: Value, *, p: float = 2, **window: Any) -> Value:
    pooling = Pooling(x, **window)
    norms = _lp_norm(channels_last(x), p, lambda y: pooling.reduce("sum", pooling.windows(y)))
    return channels_first(norms)


def _lp_norm(x: Value, p: float, add_up: Callable[[Value], Value]) -> Value:
    if p <= 0:
        raise ShapeError(f"p must be positive, not {p}")
    powers = ops.pointwise("pow", abs(ops.cast(x, dtypes.compute_type(x.dtype))), p)
    return ops.cast(ops.pointwise("pow", add_up(powers), 1 / p), x.dtype)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.reduce("mean", x, range(2, x.rank))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce("max", x, range(2, x.rank))


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return _lp_norm(x, p, lambda powers: ops.reduce("sum", powers, range(2, x.rank)))


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """The indices are flat positions in the output, as MaxPool gives them for its input."""
    ones = [1] * len(kernel_shape)
    before, after = padding(x.shape[2:], kernel_shape, strides or ones, ones, pads, "NOTSET")
    shape: Sequence[Dim]
    if output_shape is None:
        axes = zip(x.shape[2:], strides or ones, kernel_shape, before, after)
        shape = [*x.shape[:2], *((n - 1) * s + width - a - b for n, s, width, a, b in axes)]
    else:
        shape = dims_of(output_shape)
    for size in shape:
        ops.require_le(0, size, "a size is negative")
    indices = ops.relabel(indices, x.shape, "one index for each element")
    zeros = ops.full([sym.product(shape)], 0, x.dtype)
    return ops.reshape(ops.scatter(zeros, x, indices), shape)
