"""Quantizing, dequantizing, and exact products of quantized tensors."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from glassrt import symbolic as sym
from glassrt.compiler.frontend.blocks import dequantize_blocks, spread
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.narrow_types import convert, is_whole
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last, geometry
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops import quantized
from glassrt.ir.ops.bits import bitcast
from glassrt.ir.ops.linear import fitted_to_conv
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Shape

_BYTE_TYPES = (dtypes.INT8, dtypes.UINT8)


@onnx_op("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = numpy_dtype(output_dtype) if output_dtype else dtypes.UINT8
    if zero is not None:
        if output_dtype and zero.dtype != dtype:
            raise ShapeError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
        dtype = zero.dtype
    divide_in = numpy_dtype(precision) if precision else scale.dtype
    if not dtypes.is_float(divide_in):
        divide_in = dtypes.FLOAT64 if is_whole(divide_in) else dtypes.FLOAT32
    wide = dtypes.compute_type(divide_in)
    top, bottom = (ops.cast(convert(value, divide_in), wide) for value in (x, scale))
    bottom = _spread(bottom, x, axis, block_size)
    offset = None if zero is None else _spread(convert(zero, wide), x, axis, block_size)
    if dtype in _BYTE_TYPES and divide_in == dtypes.FLOAT32:
        return quantized.scaled(quantized.Quantize(dtype), top, bottom, offset)
    steps = ops.cast(ops.cast(top / bottom, divide_in), wide)  # rounds as a half division would
    return _saturated(steps, offset, dtype, bool(saturate))


@onnx_op("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    zero = ops.constant(0, dtypes.FLOAT32) if zero is None else zero
    in_8_bits = x.dtype in (*_BYTE_TYPES, dtypes.FLOAT8)
    if x.array is not None and x.dtype.itemsize == 1 and (block_size or not in_8_bits):
        (scale, blocks), (zero, _) = (_by_block(p, x, axis, block_size) for p in (scale, zero))
        if scale.size != 1 or zero.size == 1:
            codes = bitcast(x, dtypes.UINT8)
            return convert(dequantize_blocks(codes, x.dtype.name, scale, zero, blocks), dtype)
    scale, zero = (_spread(convert(p, dtypes.FLOAT32), x, axis, block_size) for p in (scale, zero))
    if not in_8_bits:
        return convert((convert(x, dtypes.FLOAT32) - zero) * scale, dtype)
    weights = x.rank > 1 and all(value.array is not None for value in (x, scale, zero))
    op = quantized.DequantizeWeights() if weights else quantized.Dequantize()
    return convert(quantized.scaled(op, x, scale, zero), dtype)


@onnx_op("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    low = ops.minimum(ops.reduce("min", x, range(x.rank), keep=False), 0)
    high = ops.maximum(ops.reduce("max", x, range(x.rank), keep=False), 0)
    scale = ops.where(high > low, (high - low) / 255, 1)
    zero = _saturated(-low / scale, None, dtypes.UINT8)
    return quantize(x, scale, zero), scale, zero


@onnx_op("QuantizeLinear", domain="com.microsoft")
def quantize_by_axis(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return quantize(x, scale, zero, axis=axis)


@onnx_op("DequantizeLinear", domain="com.microsoft")
def dequantize_by_axis(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return dequantize(x, scale, zero, axis=axis)


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against x."""
    table, blocks = _by_block(parameter, x, axis, block_size)
    return ops.reshape(table, ()) if table.size == 1 else spread(table, x, blocks)


def _by_block(parameter: Value, x: Value, axis: int, block_size: int) -> tuple[Value, Shape]:
    """A scale or a zero point with the rank of x, and how many elements share one on each axis."""
    ones = (1,) * x.rank
    if block_size < 0:
        raise ShapeError(f"the block size is {block_size}")
    if parameter.size == 1 and (parameter.rank <= 1 or block_size):
        return ops.reshape(parameter, ones), x.shape
    axis = ops.positive_axis(axis, x.rank)
    size = x.shape[axis]
    if not block_size:
        if parameter.rank != 1:
            raise ShapeError(f"without a block size, {parameter} must be a scalar or a vector")
        vector = ops.broadcast_to(parameter, [size])
        return ops.reshape(vector, ops.with_dim(ones, axis, size)), ops.with_dim(x.shape, axis, 1)
    shape = ops.with_dim(x.shape, axis, sym.ceildiv(size, block_size))
    table = ops.relabel(parameter, shape, f"it needs one scale for each block of {block_size}")
    return table, ops.with_dim(ones, axis, block_size)


def _saturated(steps: Value, zero: Value | None, dtype: DType, saturate: bool = True) -> Value:
    if not is_whole(dtype):
        return convert(steps if zero is None else steps + zero, dtype, saturate)
    rounded = ops.pointwise("round", steps)
    shifted = rounded if zero is None else rounded + ops.cast(zero, steps.dtype)
    limits = ml_dtypes.iinfo(dtype)
    # Written so that a NaN, which has no integer, gives the lowest on every target.
    raised = ops.where(shifted > int(limits.min), shifted, int(limits.min))
    return convert(ops.minimum(raised, int(limits.max)), dtype)


@onnx_op("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = _per_row(_zero_point(a, a_zero)), _zero_point(b, b_zero)
    dropped = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    a, b = ops.unsqueeze(a, 0) if a.rank == 1 else a, ops.unsqueeze(b, 1) if b.rank == 1 else b
    return ops.squeeze(quantized.integer_matmul(a, a_zero, b, b_zero), *dropped)


@onnx_op("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    if is_whole(a.dtype) and is_whole(b.dtype):
        sums = matmul_integer(a, b, a_zero, b_zero)
    else:
        sums = ops.matmul(_centered(a, _per_row(a_zero)), _centered(b, b_zero))
    scales = (_per_row(a_scale), b_scale, _per_row(y_scale))
    return _requantized(sums, *scales, _per_row(y_zero))


@onnx_op("ConvInteger", attributes_of=geometry)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any
) -> Value:
    op, w = geometry(x, w, **window)
    x_zero = ops.reshape(_zero_point(x, x_zero), ())
    w_zero = ops.reshape(_zero_point(w, w_zero), [-1])
    x = fitted_to_conv(op, channels_last(x), w)
    return channels_first(quantized.integer_conv(op, x, x_zero, w, w_zero))


@onnx_op("QLinearConv", attributes_of=geometry)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = conv_integer(x, w, x_zero, w_zero, **window)
    if bias is not None:
        sums = sums + _spread(bias, sums, 1, 0)
    return _requantized(
        sums, *(_spread(p, sums, 1, 0) for p in (x_scale, w_scale, y_scale, y_zero))
    )


def _requantized(sums: Value, left: Value, right: Value, scale: Value, zero: Value) -> Value:
    left, right, scale = (ops.cast(value, dtypes.FLOAT32) for value in (left, right, scale))
    steps = ops.cast(sums, dtypes.FLOAT32) * (left * right / scale)
    return _saturated(steps, convert(zero, dtypes.FLOAT32), zero.dtype)


def _per_row(parameter: Value) -> Value:
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    return ops.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def _centered(x: Value, zero: Value | None) -> Value:
    wide = convert(x, dtypes.FLOAT32)
    return wide if zero is None else wide - ops.broadcast_to(convert(zero, wide.dtype), x.shape)


def _zero_point(x: Value, zero: Value | None) -> Value:
    if x.dtype not in _BYTE_TYPES:
        raise ShapeError(f"{x} is not a tensor of 8-bit integers")
    return ops.constant(0, x.dtype) if zero is None else zero
