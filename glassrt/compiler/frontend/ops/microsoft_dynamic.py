"""What ONNX Runtime's dynamic quantizer writes: products in 8 bits, whose results are floats."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from glassrt.compiler.frontend.ops.microsoft import DOMAIN, embed_layer_normalization
from glassrt.compiler.frontend.ops.microsoft_attention import attend_projected
from glassrt.compiler.frontend.ops.microsoft_qlinear import dequantized
from glassrt.compiler.frontend.ops.quantization import matmul_integer, quantize_dynamically
from glassrt.compiler.frontend.ops.recurrent import run_layer, run_lstm
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops import quantized
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError


@onnx_op("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    left, right = (ops.cast(scale, dtypes.FLOAT32) for scale in (a_scale, b_scale))
    scale = left * right
    sums = matmul_integer(a, b, a_zero, b_zero)
    result = quantized.dequantize(sums, ops.reshape(scale, ()) if scale.size == 1 else scale)
    if bias is not None:
        result += ops.cast(bias, dtypes.FLOAT32)
    return ops.cast(result, a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = quantize_dynamically(a)
    return matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@onnx_op("QAttention", domain=DOMAIN, attributes_of=attend_projected)
def attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_projected(projected, mask_index, past, **attributes)


@onnx_op("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embedding(
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """The parameters are the five tensors' scales, and then their zero points."""
    if len(parameters) != 10:
        raise ShapeError("it needs five scales and five zero points")
    tensors = zip((words, positions, segments, gamma, beta), parameters[:5], parameters[5:])
    real: list[Any] = [None if x is None else dequantized(x, s, zero) for x, s, zero in tensors]
    words, positions, segments, gamma, beta = real
    return embed_layer_normalization(
        input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]


def _product(x: Value, axes: Iterable[int], w: Value, w_scale: Value, w_zero: Value) -> Value:
    """x @ w in 8 bits, with a range of x that is measured over `axes`."""
    axes = list(axes)
    low = ops.minimum(ops.reduce("min", x, axes), 0)
    high = ops.maximum(ops.reduce("max", x, axes), 0)
    scale = ops.where(high > low, (high - low) / 255, 1)
    to_bytes = quantized.Quantize(dtypes.UINT8)
    zero = quantized.scaled(to_bytes, -low, scale)
    steps = quantized.scaled(to_bytes, x, scale, ops.cast(zero, dtypes.FLOAT32))
    return quantized.dequantize(quantized.integer_matmul(steps, zero, w, w_zero), scale * w_scale)


@onnx_op("DynamicQuantizeLSTM", domain=DOMAIN, attributes_of=run_layer)
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    """The sequence is quantized once, and each direction's state at every step."""
    if not w.rank == r.rank == 3:
        raise ShapeError("the weights must be [directions, inputs, 4 * hidden_size]")
    directions, _, columns = w.shape

    def by_column(parameter: Value) -> Value:
        rows = ops.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter
        return ops.broadcast_to(rows, (directions, columns))

    def project(x: Value, matrix: Value) -> Value:
        scale, zero = (ops.reshape(by_column(p), matrix.shape[1:]) for p in (w_scale, w_zero))
        return _product(x, range(3), matrix, scale, zero)

    def recur(h: Value, matrices: Value) -> Value:
        scale, zero = (ops.unsqueeze(by_column(p), 1) for p in (r_scale, r_zero))
        return _product(h, (1, 2), matrices, scale, zero)

    tensors = x, ops.move_axis(w, 1, 2), ops.move_axis(r, 1, 2), bias, lengths
    initial = [initial_h, initial_c]
    return run_lstm(tensors, initial, peepholes, input_forget, (project, recur), **options)
