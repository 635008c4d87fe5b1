"""Operators that make tensors from attributes and sizes."""

from __future__ import annotations

import math

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.registry import Site, onnx_op, sizes_of
from glassrt.ir import Value, ops
from glassrt.ir.number_limits import is_data
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError, UnsupportedError


@onnx_op("Constant")
def constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Value:
    if value_string is not None or value_strings is not None:
        raise UnsupportedError("string tensors are not supported")
    for tensor in (value, sparse_value):
        if tensor is not None:
            return tensor
    for data in (value_float, value_floats):
        if data is not None:
            return ops.constant(data, dtypes.FLOAT32)
    if value_int is None and value_ints is None:
        raise ModelError("it has no value")
    return ops.constant(value_ints if value_int is None else value_int, dtypes.INT64)


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = ops.constant(0, dtypes.FLOAT32) if value is None else ops.reshape(value, ())
    return ops.broadcast_to(fill, sizes_of(shape))


@onnx_op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.dims_tensor(x.shape[start:end])


@onnx_op("Size")
def size_of(x: Value) -> Value:
    return ops.dims_tensor([x.size], ())


@onnx_op("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ShapeError("the input must be a matrix")
    ones = ops.equal(ops.iota(x.shape[0], 0, 2) + k, ops.iota(x.shape[1], 1, 2))
    return ops.cast(ones, x.dtype if dtype is None else numpy_dtype(dtype))


def length_of(count: Value) -> sym.Dim:
    """A tensor of one element, as a size."""
    (size,) = sizes_of(ops.cast(ops.reshape(count, [1]), dtypes.INT64))
    return sym.maximum(size, 0)


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, site: Site) -> Value:
    classes = length_of(depth)
    hot = ops.unsqueeze(ops.cast(indices, dtypes.INT64), axis)
    if site.opset >= 11:
        hot = ops.where(hot < 0, hot + classes, hot)
    off, on = (ops.slice_axis(ops.reshape(values, [2]), 0, i, 1) for i in range(2))
    return ops.where(ops.equal(hot, ops.iota(classes, axis, hot.rank)), on, off)


@onnx_op("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1, site: Site) -> Value:
    start, limit, delta = (ops.reshape(value, ()) for value in (start, limit, delta))
    dtype = start.dtype
    if dtype in dtypes.HALVES and stash_type == 1:
        start, limit, delta = (ops.cast(v, dtypes.FLOAT32) for v in (start, limit, delta))
    steps = ops.cast(ops.iota(_range_length(start, limit, delta, site)), start.dtype)
    return ops.cast(steps * delta + start, dtype)


def _range_length(start: Value, limit: Value, delta: Value, site: Site) -> sym.Dim:
    if dtypes.is_float(start.dtype):
        # As ONNX Runtime counts: in float32, 0.3 / 0.1 rounds to 3 although it is a little more.
        start, limit, delta = (ops.cast(value, dtypes.FLOAT64) for value in (start, limit, delta))
        steps = (limit - start) / delta
        if steps.symbolic is None:
            ops.check(abs(steps) < math.inf, "its length is not finite")
        count = ops.cast(ops.pointwise("ceil", steps), dtypes.INT64)
        return ops.as_dim(ops.maximum(count, 0))
    start, limit, delta = (ops.cast(value, dtypes.INT64) for value in (start, limit, delta))
    limit = _without_int32_wrap(start, limit, site)
    if delta.symbolic is None:
        ops.check(~ops.equal(delta, 0), "delta is 0")
    else:
        ops.require_equal(sym.equal(delta.symbolic.item(), 0), 0, "delta is 0")
    distance = ops.where(delta < 0, start - limit, limit - start)
    stride = ops.maximum(abs(delta), 1)
    if stride.array is not None or stride.symbolic is None:  # rounding up must not overflow
        stride = ops.minimum(stride, 1 << 62)
    return ops.as_dim((ops.maximum(distance, 0) + (stride - 1)) / stride)


def _without_int32_wrap(start: Value, limit: Value, site: Site) -> Value:
    """Positions from past to past + n, in int32, keep a length that does not depend on data."""
    if start.symbolic is None or limit.symbolic is None:
        return limit
    first, end = start.symbolic.item(), limit.symbolic.item()
    length = sym.unwrapped(end - first, 32)
    if is_data(length) or not is_data(end - first) or end != sym.wrap(sym.unwrapped(end, 32), 32):
        return limit
    if site.is_refuted(guess := "a Range's limit overflows int32"):
        return limit
    ops.require_equal(end - first, length, guess)
    return start + length
