"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import onnx_op, static_ints
from glassrt.ir import Value, ops
from glassrt.ir.graph import on_device
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes

Reducer = Callable[[Value, list[int]], Value]
_LOW_HALF = (1 << 32) - 1


def reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Register a function that reduces over given axes and keeps them. It may widen the type."""

    def register(reducer: Reducer) -> Reducer:
        @onnx_op(name)
        def convert(
            x: Value,
            axes: Value | Sequence[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            chosen = [] if axes is None else static_ints(axes)
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(x.rank))
            chosen = [ops.positive_axis(axis, x.rank) for axis in chosen]
            result = ops.cast(reducer(x, sorted(set(chosen))), x.dtype)
            return result if keepdims else ops.squeeze(result, *chosen)

        return reducer

    return register


reduction("ReduceSum")(lambda x, axes: ops.reduce("sum", x, axes))
reduction("ReduceProd")(lambda x, axes: ops.reduce("prod", x, axes))
reduction("ReduceMax")(lambda x, axes: ops.reduce("max", x, axes))
reduction("ReduceMin")(lambda x, axes: ops.reduce("min", x, axes))


@reduction("ReduceMean")
def mean(x: Value, axes: list[int]) -> Value:
    if dtypes.is_float(x.dtype):
        return ops.reduce("mean", x, axes)
    count = sym.maximum(sym.product(x.shape[axis] for axis in axes), 1)
    return (
        ops.reduce("sum", x if x.dtype.itemsize == 8 else ops.cast(x, dtypes.INT64), axes) / count
    )


def _real(x: Value) -> Value:
    """In a float type with room for squares and sums."""
    return ops.cast(x, dtypes.compute_type(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64)


@reduction("ReduceL1")
def l1_norm(x: Value, axes: list[int]) -> Value:
    return ops.reduce("sum", abs(x), axes)


@reduction("ReduceSumSquare")
def sum_of_squares(x: Value, axes: list[int]) -> Value:
    x = ops.cast(x, dtypes.compute_type(x.dtype))
    return ops.reduce("sum", x * x, axes)


@reduction("ReduceL2")
def l2_norm(x: Value, axes: list[int]) -> Value:
    return ops.pointwise("sqrt", sum_of_squares(_real(x), axes))


@reduction("ReduceLogSum")
def log_sum(x: Value, axes: list[int]) -> Value:
    return ops.pointwise("log", ops.reduce("sum", _real(x), axes))


@reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: list[int]) -> Value:
    x = _real(x)
    peak = ops.reduce("max", x, axes)
    shift = ops.where(abs(peak) < math.inf, peak, 0)
    return log_sum(ops.pointwise("exp", x - shift), axes) + shift


def position_of_extreme(kind: str, x: Value, axis: int, last: bool = False) -> Value:
    """Where the "max" or "min" is along an axis, which is kept. A NaN beats any number."""
    size = x.shape[axis]
    positions = ops.iota(size, axis, x.rank)
    if x.dtype.itemsize == 8 or _LOW_HALF < sym.span(size)[1] < math.inf:
        found = ops.equal(x, ops.reduce(kind, x, [axis]))
        if dtypes.is_float(x.dtype):
            found = found | ops.pointwise("is_nan", x)
        return ops.reduce(
            "max" if last else "min", ops.where(found, positions, 0 if last else size - 1), [axis]
        )
    # One pass: an int64 holds the element's rank above its position.
    if sym.span(size)[1] == math.inf and not on_device(size):
        ops.require_le(size, _LOW_HALF, "the axis is too long")
    flip = 0 if last else _LOW_HALF
    keys = (_ranks(x, descending=kind == "min") << 32) | (positions ^ flip)
    return (ops.reduce("max", keys, [axis]) & _LOW_HALF) ^ flip


def _ranks(x: Value, descending: bool) -> Value:
    """Integers in int32's range, as int64, that sort as the elements do. NaN is always last."""
    if not dtypes.is_float(x.dtype):
        ranks = ops.cast(x, dtypes.INT64) - (1 << 31) * (x.dtype.kind == "u")
        return ~ranks if descending else ranks
    x = ops.cast(x, dtypes.FLOAT32)
    magnitude = bitcast(abs(x), dtypes.INT32)
    ranks = ops.where(x > 0 if descending else x < 0, -magnitude, magnitude)
    return ops.cast(ops.where(ops.pointwise("is_nan", x), (1 << 31) - 1, ranks), dtypes.INT64)


def _register_search(name: str, kind: str) -> None:
    @onnx_op(name)
    def search(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = ops.positive_axis(axis, x.rank)
        others = sym.product(ops.with_dim(x.shape, axis, 1))
        ops.require_le(sym.minimum(others, 1), x.shape[axis], "the axis is empty")
        result = position_of_extreme(kind, x, axis, bool(select_last_index))
        return result if keepdims else ops.squeeze(result, axis)


def _register_scan(name: str, kind: str, identity: int) -> None:
    @onnx_op(name)
    def scan(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = ops.positive_axis(static_ints(axis)[0], x.rank)
        size = x.shape[along]
        if reverse:
            x = ops.slice_axis(x, along, size - 1, size, -1)
        if exclusive:
            zeros = (0,) * x.rank
            x = ops.pad(x, ops.with_dim(zeros, along, 1), ops.with_dim(zeros, along, -1), identity)
        x = ops.scan(kind, x, along)
        return ops.slice_axis(x, along, size - 1, size, -1) if reverse else x


_register_search("ArgMax", "max")
_register_search("ArgMin", "min")
_register_scan("CumSum", "sum", 0)
_register_scan("CumProd", "prod", 1)
