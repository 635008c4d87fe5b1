"""Activation functions."""

from __future__ import annotations

from glassrt.compiler.frontend.registry import Site, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.support import dtypes


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@onnx_op("PRelu")
def parametric_relu(x: Value, slope: Value, *, site: Site) -> Value:
    if site.opset < 7 and slope.rank == 1:  # one for each channel, not for each column
        slope = ops.unsqueeze(slope, *range(1, x.rank - 1))
    return ops.where(x < 0, x * ops.broadcast_to(slope, x.shape), x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.pointwise("expm1", x) * alpha, x)


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.pointwise("expm1", x / alpha) * alpha, x)


@onnx_op("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return elu(x, alpha=alpha) * gamma


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.minimum(ops.maximum(x * alpha + beta, 0), 1)


@onnx_op("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Softplus")
def softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.pointwise("log1p", ops.pointwise("exp", -abs(x)))


@onnx_op("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@onnx_op("Mish")
def mish(x: Value) -> Value:
    return x * ops.pointwise("tanh", softplus(x))


@onnx_op("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * ops.pointwise("sigmoid", x * alpha)


@onnx_op("SwiGLU")
def swiglu(gate: Value, linear: Value, *, alpha: float = 1.0) -> Value:
    return swish(gate, alpha=alpha) * ops.relabel(linear, gate.shape, "the inputs differ in shape")


@onnx_op("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)
    result = ops.where(real < -lambd, real + bias, ops.where(real > lambd, real - bias, 0))
    return ops.cast(result, x.dtype)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    require_known("approximation", approximate, ("none", "tanh"))
    return ops.pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)
