"""The fused operators that ONNX Runtime's optimizers leave in a model, attention apart."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from glassrt import dtypes
from glassrt.errors import ModelError, ShapeError, UnsupportedError
from glassrt.frontend.ops.convolution import conv
from glassrt.frontend.ops.matrices import gemm
from glassrt.frontend.ops.normalization import affine, inverse_root, moments, widened
from glassrt.frontend.registry import find_converter, onnx_op
from glassrt.ir import Value, ops

DOMAIN = "com.microsoft"
_ACTIVATIONS = {"Identity", "Relu", "LeakyRelu", "ThresholdedRelu", "Clip", "Elu", "Selu"}
_ACTIVATIONS |= {"Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Softsign"}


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


@onnx_op("FusedGemm", domain=DOMAIN)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(product, activation, {k: v for k, v in settings.items() if v is not None})


@onnx_op("FusedConv", domain=DOMAIN)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    result = conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    result = result if residual is None else result + residual
    return _activated(result, activation, dict(zip(names, activation_params)))


def _activated(x: Value, name: str, settings: dict[str, float]) -> Value:
    converter = find_converter("", name, onnx.defs.onnx_opset_version())
    if name not in _ACTIVATIONS or converter is None:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    if not settings.keys() <= converter.signature.parameters.keys():
        raise ModelError(f"{name} does not take {list(settings)}")
    activated: Value = converter.function(x, **settings)
    return activated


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
