"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.errors import ShapeError, UnsupportedError
from glassrt.frontend.registry import dims_of, onnx_op, static_ints
from glassrt.ir import Value, ops
from glassrt.ir.ops.bits import bitcast
from glassrt.symbolic import Dim

_DEEPEST_CROP = -(1 << 31) + 1


@onnx_op("Pad")
def pad(
    x: Value,
    pads: Value | Sequence[int],
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"unknown mode {mode!r}")
    chosen = range(x.rank) if axes is None else static_ints(axes)
    amounts = dims_of(pads, low=_DEEPEST_CROP)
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
            x = ops.gather(x, _sources(x.shape[axis], a, b, mode), axis=axis, strict=False)
    return x


def _fill_around(
    x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Value | float | None
) -> Value:
    if isinstance(fill, Value) and fill.size == 0:  # how some exporters omit it
        fill = None
    if dtypes.is_narrow(x.dtype):
        byte = bitcast(fill, dtypes.UINT8) if isinstance(fill, Value) else None
        return bitcast(_fill_around(bitcast(x, dtypes.UINT8), before, after, byte), x.dtype)
    if not isinstance(fill, Value):
        return ops.pad(x, before, after, fill or 0)
    if fill.scalar is not None:
        return ops.pad(x, before, after, fill.scalar)
    inside = ops.pad(ops.full(x.shape, True, dtypes.BOOL), before, after)
    return ops.where(inside, ops.pad(x, before, after), ops.reshape(fill, ()))


def _sources(size: Dim, before: Dim, after: Dim, mode: str) -> Value:
    """The position that each element of a padded axis copies. Cropping comes first."""
    start, length = sym.maximum(-before, 0), before + size + after
    kept = size - start - sym.maximum(-after, 0)
    ops.require_le(sym.minimum(length, 1), kept, "there are no elements to pad with")
    positions = ops.iota(length) - sym.maximum(before, 0)
    if mode == "edge":
        return ops.minimum(ops.maximum(positions, 0), kept - 1) + start
    if mode == "wrap":
        return positions % sym.maximum(kept, 1) + start
    period = sym.maximum(2 * kept - 2, 1)
    phase = abs(positions) % period
    return ops.minimum(phase, -phase + period) + start


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, size in zip(range(x.rank) if axes is None else axes, dims_of(shape), strict=True):
        ops.require_le(0, size, "a size is negative")
        growth = size - x.shape[axis]
        # An odd element is added, or taken, at the end.
        before[axis] = sym.floordiv(growth + sym.less(growth, 0), 2)
        after[axis] = growth - before[axis]
    return ops.pad(x, before, after)
