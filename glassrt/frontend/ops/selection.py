"""Operators that pick elements by their values."""

from __future__ import annotations

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.frontend.registry import dims_of, onnx_op
from glassrt.ir import Value, ops


def true_positions(mask: Value) -> Value:
    """The positions at which a bool vector is true, in order."""
    ones = ops.cast(mask, dtypes.INT64)
    count = ops.as_dim(ops.reduce("sum", ones, [0]), high=mask.size)
    slots = ops.where(mask, ops.scan("sum", ones, 0) - 1, -1)
    empty = ops.full([count], 0, dtypes.INT64)
    return ops.scatter(empty, ops.iota(mask.size), slots, strict=False)


@onnx_op("NonZero")
def non_zero(x: Value) -> Value:
    flat = true_positions(ops.cast(ops.reshape(x, [x.size]), dtypes.BOOL))
    if x.rank == 0:
        return ops.full([0, flat.size], 0, dtypes.INT64)
    strides = [sym.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    return ops.stack([flat / stride % size for stride, size in zip(strides, x.shape)], 0)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    size = x.shape[ops.positive_axis(axis, x.rank)]
    mask = ops.reshape(condition, [condition.size])
    mask = ops.slice_axis(mask, 0, 0, sym.minimum(mask.size, size))
    return ops.gather(x, true_positions(mask), axis=axis, strict=False)


@onnx_op("TopK")
def top_k(
    x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    size = x.shape[ops.positive_axis(axis, x.rank)]
    problem = "K is negative, or larger than the axis"
    if isinstance(k, Value) and k.symbolic is None:
        ops.check((k >= 0) & (k <= size), problem)
        count = ops.as_dim(ops.minimum(ops.maximum(k, 0), size), high=size)
    else:
        (count,) = dims_of(k) if isinstance(k, Value) else [k]
        ops.require_le(0, count, problem)
        ops.require_le(count, size, problem)
    return ops.sort(x, axis, descending=bool(largest), count=count)
