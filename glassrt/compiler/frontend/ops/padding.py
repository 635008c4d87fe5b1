"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.registry import (
    dims_of,
    only_on_device,
    onnx_op,
    require_known,
    sizes_of,
    static_ints,
)
from glassrt.ir import Value, ops
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim

_NOTHING_LEFT = "there are no elements to pad with"


@onnx_op("Pad")
def pad(
    x: Value,
    pads: Value | Sequence[int],
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    require_known("mode", mode, ("constant", "edge", "reflect", "wrap"))
    chosen = range(x.rank) if axes is None else static_ints(axes)
    if isinstance(value, Value) and value.size == 0:  # how some exporters omit it
        value = None
    if dtypes.is_narrow(x.dtype):
        byte = bitcast(value, dtypes.UINT8) if isinstance(value, Value) else None
        return bitcast(pad(bitcast(x, dtypes.UINT8), pads, byte, axes, mode=mode), x.dtype)
    if only_on_device(pads):
        return _pad_by_data(x, chosen, ops.reshape(pads, (2, len(chosen))), value, mode)
    amounts = dims_of(pads)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"pads must be {2 * len(chosen)} numbers, not {len(amounts)}")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, a, b in zip(chosen, amounts, amounts[len(chosen) :]):
        ops.require_le(0, a + x.shape[axis] + b, "more is cropped than there is")
        before[axis], after[axis] = a, b
    if mode == "constant":
        return _fill_around(x, before, after, value)
    for axis, (a, b) in enumerate(zip(before, after)):
        if (a, b) != (0, 0):
            length = a + x.shape[axis] + b
            start, kept = sym.maximum(-a, 0), length - sym.maximum(a, 0) - sym.maximum(b, 0)
            ops.require_le(sym.minimum(length, 1), kept, _NOTHING_LEFT)
            positions = ops.iota(length) - sym.maximum(a, 0)
            sources = _folded(positions, ops.dims_tensor([kept]), mode) + start
            x = ops.gather(x, sources, axis=axis, strict=False)
    return x


def _pad_by_data(
    x: Value, axes: Sequence[int], pads: Value, fill: Value | float | None, mode: str
) -> Value:
    """Only the new lengths become dims: amounts of either sign would leave buffers unbounded."""
    before, after = column(pads, 0, 0), column(pads, 1, 0)
    lengths = before + after + ops.dims_tensor([x.shape[axis] for axis in axes])
    kept = lengths - ops.maximum(before, 0) - ops.maximum(after, 0)
    if mode != "constant":
        ops.check((kept > 0) | (lengths <= 0), _NOTHING_LEFT)
    inside = ops.constant(True)
    for i, (axis, length) in enumerate(zip(axes, dims_of(lengths))):
        a, count = (ops.slice_axis(vector, 0, i, 1) for vector in (before, kept))
        positions = ops.iota(length) - ops.maximum(a, 0)
        if mode == "constant":
            shape = ops.with_dim((1,) * x.rank, axis % x.rank, length)
            inside = inside & ops.reshape((positions >= 0) & (positions < count), shape)
        else:
            positions = _folded(positions, count, mode)
        x = ops.gather(x, positions + ops.maximum(-a, 0), axis=axis, strict=False)
    return ops.where(inside, x, ops.reshape(fill, ()) if isinstance(fill, Value) else fill or 0)


def _fill_around(
    x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Value | float | None
) -> Value:
    if not isinstance(fill, Value):
        return ops.pad(x, before, after, fill or 0)
    if fill.scalar is not None:
        return ops.pad(x, before, after, fill.scalar)
    inside = ops.pad(ops.full(x.shape, True, dtypes.BOOL), before, after)
    return ops.where(inside, ops.pad(x, before, after), ops.reshape(fill, ()))


def _folded(positions: Value, size: Value, mode: str) -> Value:
    """The element that each position copies, of the `size` that cropping leaves."""
    if mode == "edge":
        return ops.minimum(ops.maximum(positions, 0), size - 1)
    if mode == "wrap":
        return positions % ops.maximum(size, 1)
    period = ops.maximum(2 * size - 2, 1)
    phase = abs(positions) % period
    return ops.minimum(phase, period - phase)


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, size in zip(range(x.rank) if axes is None else axes, sizes_of(shape), strict=True):
        growth = size - x.shape[axis]
        # An odd element is added, or taken, at the end.
        before[axis] = sym.floordiv(growth + sym.less(growth, 0), 2)
        after[axis] = growth - before[axis]
    return ops.pad(x, before, after)
