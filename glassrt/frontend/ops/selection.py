"""Operators whose result has a size that the data decides."""

from __future__ import annotations

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.frontend.registry import onnx_op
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
