"""Quantizing, dequantizing, and exact products of quantized tensors."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.dtypes import DType
from glassrt.errors import ShapeError
from glassrt.frontend.model_file import numpy_dtype
from glassrt.frontend.narrow_types import convert, is_whole
from glassrt.frontend.ops.convolution import conv
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops

# Float32 holds every integer up to this, so tensor cores add such sums exactly. Their operands,
# at most 255 in size, are exact in every precision down to bfloat16.
_EXACT_SUM = 1 << 24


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
    quotient = top / _spread(bottom, x, axis, block_size)
    steps = ops.cast(ops.cast(quotient, divide_in), wide)  # rounds as a half division would
    offset = None if zero is None else _spread(convert(zero, wide), x, axis, block_size)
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
    steps = convert(x, dtypes.FLOAT32)
    if zero is not None:
        steps = steps - _spread(convert(zero, dtypes.FLOAT32), x, axis, block_size)
    return convert(steps * _spread(convert(scale, dtypes.FLOAT32), x, axis, block_size), dtype)


@onnx_op("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    low = ops.minimum(ops.reduce("min", x, range(x.rank), keep=False), 0)
    high = ops.maximum(ops.reduce("max", x, range(x.rank), keep=False), 0)
    scale = ops.where(high > low, (high - low) / 255, 1)
    zero = _saturated(-low / scale, None, dtypes.UINT8)
    return quantize(x, scale, zero), scale, zero


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against x."""
    if parameter.size == 1 and (parameter.rank <= 1 or block_size):
        return ops.reshape(parameter, ())
    axis = ops.positive_axis(axis, x.rank)
    size = x.shape[axis]
    if not block_size:
        if parameter.rank != 1:
            raise ShapeError(f"without a block size, {parameter} must be a scalar or a vector")
        vector = ops.broadcast_to(parameter, [size])
        return ops.reshape(vector, ops.with_dim((1,) * x.rank, axis, size))
    blocks = sym.ceildiv(size, block_size)
    problem = f"it needs one scale for each block of {block_size}"
    parameter = ops.relabel(parameter, ops.with_dim(x.shape, axis, blocks), problem)
    return ops.gather(parameter, ops.iota(size) / block_size, axis=axis, strict=False)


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
    if not is_whole(a.dtype) or not is_whole(b.dtype):
        raise ShapeError("the operands must be integers")
    chunk = _exact_terms(a, a_zero, b, b_zero)
    a, b = _centered(a, None if a_zero is None else _per_row(a_zero)), _centered(b, b_zero)
    dropped = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    a, b = ops.unsqueeze(a, 0) if a.rank == 1 else a, ops.unsqueeze(b, 1) if b.rank == 1 else b
    inner = ops.require_equal(a.shape[-1], b.shape[-2], "the inner dims differ")
    if sym.provably_le(inner, chunk):
        return ops.squeeze(ops.cast(ops.matmul(a, b), dtypes.INT32), *dropped)
    parts = sym.ceildiv(inner, chunk)
    if isinstance(parts, int) and isinstance(inner, int) and inner % parts == 0:
        chunk = inner // parts
    shape = (*ops.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if b.rank == 2:  # one tall product, so that the weights are not read once for each batch
        a = ops.reshape(a, (sym.product(a.shape[:-1]), a.shape[-1]))
    left = ops.move_axis(_chunked(a, a.rank - 1, parts, chunk), -2, -3)
    partial = ops.cast(ops.matmul(left, _chunked(b, b.rank - 2, parts, chunk)), dtypes.INT32)
    return ops.squeeze(ops.reshape(ops.reduce("sum", partial, [-3]), shape), *dropped)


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


@onnx_op("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    def convolve(x: Value, w: Value, groups: int) -> Value:
        geometry: Any = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
        sums = conv(x, w, auto_pad=auto_pad, pads=pads, group=groups, **geometry)
        return ops.cast(sums, dtypes.INT32)

    terms = _exact_terms(x, x_zero, w, w_zero)
    x = _centered(x, None if x_zero is None else ops.reshape(x_zero, ()))
    w = _centered(w, None if w_zero is None else _spread(w_zero, w, 0, 0))
    filters, channels, *kernel = map(sym.hint, w.shape)
    if sym.symbols_in(*w.shape) or not 0 < math.prod(kernel) <= terms or not channels:
        return convolve(ops.cast(x, dtypes.INT32), ops.cast(w, dtypes.INT32), group)
    # Each group becomes several, of few enough channels for their sums to be exact.
    chunk = max(n for n in range(1, terms // math.prod(kernel) + 1) if channels % n == 0)
    parts, each = channels // chunk, filters // group
    split = ops.move_axis(ops.reshape(w, (group, each, parts, chunk, *kernel)), 2, 1)
    partial = convolve(x, ops.reshape(split, (filters * parts, chunk, *kernel)), group * parts)
    batch, _, *space = partial.shape
    sums = ops.reduce("sum", ops.reshape(partial, (batch, group, parts, each, *space)), [2])
    return ops.reshape(sums, (batch, filters, *space))


@onnx_op("QLinearConv")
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
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    geometry: Any = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    sums = conv_integer(x, w, x_zero, w_zero, auto_pad=auto_pad, pads=pads, group=group, **geometry)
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


def _exact_terms(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> int:
    """How many products of centered elements float32 can add without rounding."""

    def reach(x: Value, zero: Value | None) -> int:
        if x.dtype.itemsize != 1:
            raise ShapeError(f"{x} is not an 8-bit tensor")
        symmetric = zero is None or (zero.array is not None and not zero.array.any())
        return 128 if symmetric and x.dtype.kind == "i" else 256

    return _EXACT_SUM // (reach(a, a_zero) * reach(b, b_zero))


def _chunked(x: Value, axis: int, parts: sym.Dim, chunk: int) -> Value:
    zeros = (0,) * x.rank
    padded = ops.pad(x, zeros, ops.with_dim(zeros, axis, parts * chunk - x.shape[axis]))
    return ops.reshape(padded, (*x.shape[:axis], parts, chunk, *x.shape[axis + 1 :]))
