"""What ONNX Runtime's static quantizer writes in its QOperator form: 8 bits in, and 8 bits out.

Scales are combined as its kernels combine them, so that ties mostly round the same way.
"""

from __future__ import annotations

import math
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops import convolution
from glassrt.compiler.frontend.ops.activations import leaky_relu
from glassrt.compiler.frontend.ops.microsoft import DOMAIN
from glassrt.compiler.frontend.ops.pooling import Pooling
from glassrt.compiler.frontend.ops.quantization import matmul_integer, quantized_conv
from glassrt.compiler.frontend.ops.softmax import softmax_axes
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops import quantized
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, ShapeError


def single(parameter: Value) -> Value:
    """A scale or a zero point for a whole tensor, as a float."""
    ops.require_equal(parameter.size, 1, "a scale or a zero point must be a single number")
    return ops.cast(ops.reshape(parameter, ()), dtypes.FLOAT32)


def _zero_point(zero: Value | None, dtype: DType) -> Value:
    if dtype not in (dtypes.INT8, dtypes.UINT8):
        raise ShapeError(f"quantized tensors must be int8 or uint8, not {dtype}")
    if zero is not None and zero.dtype != dtype:
        raise ShapeError(f"a zero point is {zero.dtype}, but its tensor is {dtype}")
    return ops.constant(0, dtypes.FLOAT32) if zero is None else single(zero)


def dequantized(x: Value, scale: Value, zero: Value | None) -> Value:
    return quantized.dequantize(x, single(scale), _zero_point(zero, x.dtype))


def quantized_to(dtype: DType, x: Value, scale: Value, zero: Value | None) -> Value:
    return quantized.scaled(quantized.Quantize(dtype), x, single(scale), _zero_point(zero, dtype))


def _rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    return quantized_to(dtype, steps, ops.constant(1, dtypes.FLOAT32), zero)


def _shifted_and_rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """With an odd zero point, ties go the other way than if it were added last."""
    return _rounded(steps + _zero_point(zero, dtype), None, dtype)


@onnx_op("QLinearAdd", domain=DOMAIN)
def add(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    steps = dequantized(a, a_scale / y_scale, a_zero) + dequantized(b, b_scale / y_scale, b_zero)
    return _shifted_and_rounded(steps, y_zero, a.dtype)


@onnx_op("QLinearMul", domain=DOMAIN)
def multiply(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    one = ops.constant(1, dtypes.FLOAT32)
    product = dequantized(a, one, a_zero) * dequantized(b, one, b_zero)
    return _shifted_and_rounded(product * single(a_scale * b_scale / y_scale), y_zero, a.dtype)


@onnx_op("QLinearSigmoid", domain=DOMAIN)
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None
) -> Value:
    result = ops.pointwise("sigmoid", dequantized(x, x_scale, x_zero))
    return quantized_to(x.dtype, result, y_scale, y_zero)


@onnx_op("QLinearLeakyRelu", domain=DOMAIN)
def quantized_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    result = leaky_relu(dequantized(x, x_scale, x_zero), alpha=alpha)
    return quantized_to(x.dtype, result, y_scale, y_zero)


@onnx_op("QLinearSoftmax", domain=DOMAIN)
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    shares = ops.softmax(dequantized(x, x_scale, x_zero), softmax_axes(x, axis, opset))
    return _rounded(shares * ops.pointwise("floor", 1 / single(y_scale)), y_zero, x.dtype)


def _rescaled(x: Value, scale: Value, zero: Value, y_scale: Value, y_zero: Value) -> Value:
    given, wanted = ([single(p).scalar for p in ps] for ps in ((scale, zero), (y_scale, y_zero)))
    if None not in given and given == wanted and x.dtype == y_zero.dtype:
        return x
    return quantized_to(y_zero.dtype, dequantized(x, scale, zero), y_scale, y_zero)


@onnx_op("QLinearConcat", domain=DOMAIN)
def concat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ModelError("each piece must be a tensor, its scale and its zero point")
    pieces = zip(operands[::3], operands[1::3], operands[2::3])
    return ops.concat([_rescaled(*piece, y_scale, y_zero) for piece in pieces], axis)


@onnx_op("QLinearWhere", domain=DOMAIN)
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    a = _rescaled(a, a_scale, a_zero, y_scale, y_zero)
    return ops.where(condition, a, _rescaled(b, b_scale, b_zero, y_scale, y_zero))


@onnx_op("QLinearAveragePool", domain=DOMAIN, attributes_of=Pooling)
def quantized_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Value:
    """Unlike in AveragePool, `count_include_pad` also counts what `ceil_mode` adds."""
    pooling = Pooling(convolution.channels_first(x) if channels_last else x, **window)
    pixels = x if channels_last else convolution.channels_last(x)
    fill = _zero_point(x_zero, x.dtype).scalar
    if fill is None:
        windows = pooling.windows(dequantized(pixels, x_scale, x_zero))
    else:  # the image is then stored in 8 bits
        windows = dequantized(pooling.windows(pixels, int(fill)), x_scale, x_zero)
    total = pooling.reduce("sum", windows)
    if count_include_pad:
        mean = total / math.prod(pooling.kernel)
    else:
        mean = total / ops.cast(ops.maximum(pooling.taps_inside(False), 1), total.dtype)
    result = _shifted_and_rounded(mean / single(y_scale), y_zero, x.dtype)
    return result if channels_last else convolution.channels_first(result)


@onnx_op("QLinearReduceMean", domain=DOMAIN)
def reduce_mean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
) -> Value:
    axes = sorted({ops.positive_axis(axis, x.rank) for axis in axes or range(x.rank)})
    count = ops.dims_tensor([sym.product(x.shape[axis] for axis in axes)], ())
    sums = ops.reduce("sum", ops.cast(x, dtypes.INT32), axes, keep=bool(keepdims))
    sums -= ops.cast(_zero_point(x_zero, x.dtype), dtypes.INT32) * ops.cast(count, dtypes.INT32)
    factor = single(x_scale) / (single(y_scale) * ops.cast(count, dtypes.FLOAT32))
    return _rounded(quantized.dequantize(sums, factor), y_zero, x.dtype)


@onnx_op("QLinearGlobalAveragePool", domain=DOMAIN)
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
) -> Value:
    if x.rank < 3:
        raise ShapeError(f"{x} has no spatial axes")
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return reduce_mean(x, x_scale, x_zero, y_scale, y_zero, axes=list(axes))


@onnx_op("QLinearConv", domain=DOMAIN, attributes_of=convolution.geometry)
def conv(x: Value, *operands: Value, channels_last: int = 0, **window: Any) -> Value:
    """The weights are channels first in either layout."""
    if not channels_last:
        return quantized_conv(x, *operands, **window)
    result = quantized_conv(convolution.channels_first(x), *operands, **window)
    return convolution.channels_last(result)


@onnx_op("QGemm", domain=DOMAIN)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """C is in the units of the sums, so alpha scales it too. Without y_scale, Y is float."""
    if not a.rank == b.rank == 2:
        raise ShapeError("A and B must be matrices")
    a, b = (ops.transpose(x, (1, 0)) if flip else x for x, flip in ((a, transA), (b, transB)))
    sums = matmul_integer(a, b, a_zero, b_zero)
    if c is not None:
        sums += ops.broadcast_to(c, sums.shape)
    scale = single(a_scale) * alpha * b_scale
    if y_scale is None:
        return quantized.dequantize(sums, scale)
    steps = quantized.dequantize(sums, scale / single(y_scale))
    return _rounded(steps, y_zero, (a if y_zero is None else y_zero).dtype)
