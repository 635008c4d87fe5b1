"""The QOrdered operators, which ONNX Runtime's optimizer makes from symmetric int8 QDQ models."""

from __future__ import annotations

import math

from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.ops.attention import merge_heads, split_heads
from glassrt.compiler.frontend.ops.microsoft import DOMAIN
from glassrt.compiler.frontend.ops.microsoft_attention import score_biases
from glassrt.compiler.frontend.ops.microsoft_dynamic import matmul_to_float
from glassrt.compiler.frontend.ops.microsoft_qlinear import dequantized, quantized_to
from glassrt.compiler.frontend.ops.normalization import layer_normalization
from glassrt.compiler.frontend.registry import onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import UnsupportedError

_BY_COLUMN, _BY_ROW = 0, 1  # cuBLASLt's numbers


def _read(x: Value, order: int) -> Value:
    """A matrix's shape is always [rows, columns], whatever the order of its elements."""
    if order == _BY_COLUMN:
        return ops.move_axis(ops.reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-2])), -1, -2)
    _require_rows(order)
    return x


def _require_rows(*orders: int) -> None:
    for order in set(orders) - {_BY_ROW}:
        raise UnsupportedError(f"order {order} is not supported here; use 1, which is by row")


def _to_int8(x: Value, scale: Value) -> Value:
    return quantized_to(dtypes.INT8, ops.cast(x, dtypes.FLOAT32), scale, None)


@onnx_op("QuantizeWithOrder", domain=DOMAIN)
def quantize(x: Value, scale: Value, *, order_input: int, order_output: int) -> Value:
    _require_rows(order_output)
    return _to_int8(_read(x, order_input), scale)


@onnx_op("DequantizeWithOrder", domain=DOMAIN)
def dequantize(x: Value, scale: Value, *, order_input: int, order_output: int, to: int) -> Value:
    _require_rows(order_output)
    return ops.cast(dequantized(_read(x, order_input), scale, None), numpy_dtype(to))


@onnx_op("QOrderedGelu", domain=DOMAIN)
def gelu(x: Value, x_scale: Value, y_scale: Value, *, order_X: int = 1, order_Y: int = 1) -> Value:
    if order_X != order_Y:
        raise UnsupportedError("order_X and order_Y must be equal")
    return _to_int8(ops.pointwise("gelu_tanh", dequantized(x, x_scale, None)), y_scale)


@onnx_op("QOrderedLayerNormalization", domain=DOMAIN)
def normalize(
    x: Value,
    x_scale: Value,
    gamma: Value,
    beta: Value | None,
    y_scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = 1,
    order_Y: int = 1,
) -> Value:
    _require_rows(order_X, order_Y)
    real, gamma = dequantized(x, x_scale, None), ops.cast(gamma, dtypes.FLOAT32)
    return _to_int8(layer_normalization(real, gamma, beta, axis=axis, epsilon=epsilon)[0], y_scale)


@onnx_op("QOrderedMatMul", domain=DOMAIN)
def matmul(
    a: Value,
    a_scale: Value,
    b: Value,
    b_scale: Value,
    y_scale: Value,
    bias: Value | None = None,
    c: Value | None = None,
    c_scale: Value | None = None,
    *,
    order_A: int = _BY_ROW,
    order_B: int = _BY_COLUMN,
    order_Y: int = _BY_ROW,
) -> Value:
    _require_rows(order_A, order_Y)
    result = matmul_to_float(a, _read(b, order_B), a_scale, b_scale, bias=bias)
    if c is not None:
        result += dequantized(c, c_scale, None)  # type: ignore[arg-type]
    return _to_int8(result, y_scale)


@onnx_op("QOrderedAttention", domain=DOMAIN)
def attention(
    x: Value,
    x_scale: Value,
    q_scale: Value,
    k_scale: Value,
    v_scale: Value,
    q_weights: Value,
    k_weights: Value,
    v_weights: Value,
    q_weight_scale: Value,
    k_weight_scale: Value,
    v_weight_scale: Value,
    q_bias: Value,
    k_bias: Value,
    v_bias: Value,
    score_scale: Value,
    share_scale: Value,
    y_scale: Value,
    mask_index: Value | None = None,
    *,
    num_heads: int,
    order_input: int,
    order_output: int,
    order_weight: int,
    qkv_hidden_sizes: list[int] | None = None,
    unidirectional: int = 0,
) -> Value:
    """Each stage is rounded to 8 bits, so it is not one kernel. The weights give the sizes."""
    _require_rows(order_input, order_output)

    def heads(weights: Value, weight_scale: Value, bias: Value, scale: Value) -> Value:
        projected = matmul(x, x_scale, weights, weight_scale, scale, bias, order_B=order_weight)
        return split_heads(projected, num_heads)

    q = heads(q_weights, q_weight_scale, q_bias, q_scale)
    k = heads(k_weights, k_weight_scale, k_bias, k_scale)
    v = heads(v_weights, v_weight_scale, v_bias, v_scale)
    steps = matmul(q, q_scale, ops.move_axis(k, -1, -2), k_scale, score_scale, order_B=_BY_ROW)
    scores = dequantized(steps, score_scale, None) / math.sqrt(static_size(q.shape[3]))
    for bias in score_biases(scores, k.shape[2], 0, mask_index, None, unidirectional, -10000.0):
        scores += bias
    shares = _to_int8(ops.softmax(scores, [-1]), share_scale)
    return merge_heads(matmul(shares, share_scale, v, v_scale, y_scale, order_B=_BY_ROW))
