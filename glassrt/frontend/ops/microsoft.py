"""The fused operators that ONNX Runtime's optimizers leave in a model, attention apart."""

from __future__ import annotations

from glassrt import dtypes
from glassrt.errors import ModelError, ShapeError
from glassrt.frontend.ops.normalization import affine, inverse_root, moments, widened
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops

DOMAIN = "com.microsoft"


def _biased(x: Value, bias: Value | None) -> Value:
    return widened(x) if bias is None else widened(x) + widened(bias)


@onnx_op("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.pointwise("gelu", _biased(x, bias)), x.dtype)


@onnx_op("FastGelu", domain=DOMAIN)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.pointwise("gelu_tanh", _biased(x, bias)), x.dtype)


@onnx_op("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    wide = widened(x)
    return ops.cast(wide * ops.pointwise("sigmoid", wide * alpha), x.dtype)


@onnx_op("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, flip: int, batch_inside: int) -> Value:
        if x.rank < 2:
            return x
        x = ops.move_axis(x, 0, -2) if batch_inside else x
        return ops.move_axis(x, -1, -2) if flip else x

    return ops.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


@onnx_op("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _biased(x, bias) + ops.broadcast_to(widened(skip), x.shape)
    result = ops.cast(affine(ops.normalize(total, [-1], epsilon), gamma, beta), x.dtype)
    mean, variance = moments(ops.cast(total, dtypes.FLOAT32), [-1])
    return result, mean, inverse_root(variance + epsilon), ops.cast(total, x.dtype)


@onnx_op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _biased(x, bias) + ops.broadcast_to(widened(skip), x.shape)
    result = ops.cast(
        affine(ops.normalize(total, [-1], epsilon, center=False), gamma, None), x.dtype
    )
    power = ops.cast(ops.reduce("mean", total * total, [-1]), dtypes.FLOAT32)
    mean = ops.full(power.shape, 0, dtypes.FLOAT32)
    return result, mean, inverse_root(power + epsilon), ops.cast(total, x.dtype)


@onnx_op("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """`mask_index_type` only says whether anything reads the second output."""
    if input_ids.rank != 2:
        raise ShapeError(f"input_ids must be [batch, sequence], not {input_ids}")
    if (segment_ids is None) != (segment_embedding is None):
        raise ModelError("segment_ids and segment_embedding must be given together")
    batch, length = input_ids.shape
    if position_ids is None:
        ops.require_le(length, position_embedding.shape[0], "the sequence has too many positions")
        positions = ops.slice_axis(position_embedding, 0, 0, length)
    else:
        positions = ops.gather(position_embedding, position_ids)
    total = widened(ops.gather(word_embedding, input_ids)) + widened(positions)
    if segment_ids is not None and segment_embedding is not None:
        total += widened(ops.gather(segment_embedding, segment_ids))
    result = affine(ops.normalize(total, [-1], epsilon), gamma, beta)
    lengths = ops.full([batch], 0, dtypes.INT32)
    if mask is not None:
        lengths = ops.reduce("sum", ops.cast(ops.equal(mask, 1), dtypes.INT32), [1], keep=False)
    return ops.cast(result, gamma.dtype), lengths, ops.cast(total, gamma.dtype)
