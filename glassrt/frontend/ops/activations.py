"""Activation functions."""

from __future__ import annotations

from glassrt.errors import UnsupportedError
from glassrt.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise UnsupportedError(f"unknown approximation {approximate!r}")
    return ops.pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


def softmax_axes(x: Value, axis: int | None, opset: int) -> list[int]:
    """Before opset 13, the input is flattened from the axis on."""
    if opset >= 13:
        return [-1 if axis is None else axis]
    return list(range(ops.positive_axis(1 if axis is None else axis, x.rank), x.rank))


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    return ops.softmax(x, softmax_axes(x, axis, site.opset))


@onnx_op("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    axes = softmax_axes(x, axis, site.opset)
    shifted = x - ops.reduce("max", x, axes)
    return shifted - ops.pointwise("log", ops.reduce("sum", ops.pointwise("exp", shifted), axes))
