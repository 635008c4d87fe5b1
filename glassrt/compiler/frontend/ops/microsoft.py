"""The fused operators that ONNX Runtime's optimizers leave in a model, attention apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops import activations, arithmetic
from glassrt.compiler.frontend.ops.convolution import conv, geometry
from glassrt.compiler.frontend.ops.matrices import batched_gemm, gemm
from glassrt.compiler.frontend.ops.normalization import affine, inverse_root, moments, widened
from glassrt.compiler.frontend.ops.random import dropout
from glassrt.compiler.frontend.registry import Site, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError

DOMAIN = "com.microsoft"


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return ops.pointwise("tanh", x * beta) * alpha


def _parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return activations.softplus(x * beta) * alpha


# Each with the names of its settings, in the order in which FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "Celu": (activations.celu, ("alpha",)),
    "Clip": (lambda x, low=None, high=None: arithmetic.clip(x, low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "Identity": (lambda x: x, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (_parametric_softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (_scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (partial(ops.pointwise, "sigmoid"), ()),
    "Silu": (activations.swish, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (partial(ops.pointwise, "tanh"), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def looked_up(table: Value, ids: Value, axis: int = 0) -> Value:
    """Unlike in Gather, a negative number is out of range."""
    positions = ops.where(ids < 0, table.shape[axis], ids)  # type: ignore[arg-type]
    return ops.gather(table, positions, axis=axis)


def biased(x: Value, bias: Value | None) -> Value:
    return widened(x) if bias is None else widened(x) + widened(bias)


@onnx_op("MemcpyFromHost", "MemcpyToHost")
def moved(x: Value) -> Value:
    """A session on a GPU saves these around the nodes that it runs on the CPU."""
    return x


@onnx_op("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.pointwise("gelu", biased(x, bias)), x.dtype)


@onnx_op("FastGelu", domain=DOMAIN)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.pointwise("gelu_tanh", biased(x, bias)), x.dtype)


@onnx_op("GemmFastGelu", domain=DOMAIN)
def matmul_fast_gelu(x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(ops.matmul(x, w), bias)


@onnx_op("BiasSoftmax", domain=DOMAIN)
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """The bias has fewer rows than x. Either each of them repeats, or all of them do."""
    axis = ops.positive_axis(axis, x.rank)
    rows, width = sym.product(x.shape[:axis]), sym.product(x.shape[axis:])
    bias = ops.reshape(bias, (1,) * (x.rank - bias.rank) + bias.shape)
    given = sym.product(bias.shape[:axis])
    repeats = sym.floordiv(rows, sym.maximum(given, 1))
    ops.require_equal(given * repeats, rows, "the bias does not fit the rows")
    outer = (given, repeats) if is_inner_broadcast else (repeats, given)
    bias = ops.unsqueeze(ops.reshape(bias, (given, width)), 1 if is_inner_broadcast else 0)
    shares = ops.softmax(biased(ops.reshape(x, (*outer, width)), bias), [2])
    return ops.reshape(ops.cast(shares, x.dtype), x.shape)


@onnx_op("BiasDropout", domain=DOMAIN)
def bias_dropout(
    x: Value,
    bias: Value,
    residual: Value | None = None,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
    site: Site,
) -> tuple[Value, Value]:
    kept, mask = dropout(biased(x, bias), ratio, training_mode, seed=seed, site=site)
    return ops.cast(biased(kept, residual), x.dtype), ops.cast(mask, dtypes.BOOL)


def squared_distances(a: Value, b: Value) -> Value:
    """Between all rows. Differences come first, as a product would cancel for near points."""
    if not a.rank == b.rank == 2:
        raise ShapeError(f"{a} and {b} must be matrices")
    a = ops.relabel(a, (a.shape[0], b.shape[1]), "the numbers of features differ")
    gaps = ops.unsqueeze(a, 1) - ops.unsqueeze(b, 0)
    return ops.reduce("sum", gaps * gaps, [2], keep=False)


@onnx_op("CDist", domain=DOMAIN)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    require_known("metric", metric, ("euclidean", "sqeuclidean"))
    squares = squared_distances(a, b)
    return ops.pointwise("sqrt", squares) if metric == "euclidean" else squares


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


@onnx_op("FusedGemm", domain=DOMAIN, attributes_of=batched_gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    product = gemm(a, b, c, **attributes)
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    function, names = _activation(activation)
    return function(product, **{n: settings[n] for n in names if settings.get(n) is not None})


@onnx_op("FusedConv", domain=DOMAIN, attributes_of=geometry)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    result = conv(x, w, bias, **window)
    function, names = _activation(activation)
    result = result if residual is None else result + residual
    return function(result, **dict(zip(names, activation_params)))


def _activation(name: str) -> tuple[Callable[..., Value], tuple[str, ...]]:
    """As in ONNX Runtime, settings that it has no use for are ignored."""
    require_known("activation", name, tuple(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def _with_skip(x: Value, skip: Value, bias: Value | None, site: Site) -> tuple[Value, Value]:
    """The sum for the norm, and as an output. If both are needed, one stored copy serves them."""
    total = biased(x, bias) + ops.broadcast_to(widened(skip), x.shape)
    rounded = ops.cast(total, x.dtype)
    return widened(rounded) if any(site.node.output[3:]) else total, rounded


@onnx_op("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    site: Site,
) -> tuple[Value, ...]:
    total, given = _with_skip(x, skip, bias, site)
    result = ops.cast(affine(ops.normalize(total, [-1], epsilon), gamma, beta), x.dtype)
    mean, variance = moments(ops.cast(total, dtypes.FLOAT32), [-1])
    return result, mean, inverse_root(variance + epsilon), given


@onnx_op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    site: Site,
) -> tuple[Value, ...]:
    total, given = _with_skip(x, skip, bias, site)
    result = ops.cast(
        affine(ops.normalize(total, [-1], epsilon, center=False), gamma, None), x.dtype
    )
    power = ops.cast(ops.reduce("mean", total * total, [-1]), dtypes.FLOAT32)
    mean = ops.full(power.shape, 0, dtypes.FLOAT32)
    return result, mean, inverse_root(power + epsilon), given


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
    if segment_ids is not None and segment_embedding is None:
        raise ModelError("segment_ids need a segment_embedding")
    batch, length = input_ids.shape
    if position_ids is None:
        ops.require_le(length, position_embedding.shape[0], "the sequence has too many positions")
        positions = ops.slice_axis(position_embedding, 0, 0, length)
    else:
        positions = looked_up(position_embedding, position_ids)
    total = widened(looked_up(word_embedding, input_ids)) + widened(positions)
    if segment_ids is not None and segment_embedding is not None:
        total += widened(looked_up(segment_embedding, segment_ids))
    elif segment_embedding is not None:  # every token is of the first segment
        total += widened(looked_up(segment_embedding, ops.constant(0, dtypes.INT64)))
    result = affine(ops.normalize(total, [-1], epsilon), gamma, beta)
    lengths = ops.full([batch], 0, dtypes.INT32)
    if mask is not None:
        lengths = ops.reduce("sum", ops.cast(ops.equal(mask, 1), dtypes.INT32), [1], keep=False)
    return ops.cast(result, gamma.dtype), lengths, ops.cast(total, gamma.dtype)
