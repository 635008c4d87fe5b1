"""ONNX Runtime's own attention operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.errors import ModelError, ShapeError, UnsupportedError
from glassrt.frontend.ops.attention import (
    attend,
    merge_heads,
    penalty,
    rotary_embedding,
    split_heads,
    with_past,
)
from glassrt.frontend.ops.interpolation import column
from glassrt.frontend.ops.microsoft import DOMAIN
from glassrt.frontend.ops.normalization import widened
from glassrt.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.symbolic import Dim

_SHARED_BUFFER = "a cache that past and present share is not supported"


@onnx_op("Attention", domain=DOMAIN)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    site: Site,
) -> tuple[Value, ...]:
    if past_present_share_buffer:
        raise UnsupportedError(_SHARED_BUFFER)
    if do_rotary:
        raise UnsupportedError("do_rotary is not supported")
    projected = ops.matmul(x, weights)
    projected = projected if bias is None else projected + bias
    thirds = [sym.floordiv(weights.shape[-1], 3)] * 3
    q, k, v = (
        split_heads(part, num_heads) for part in _parts(projected, qkv_hidden_sizes or thirds)
    )
    if past is not None:
        past = ops.relabel(past, (2, *past.shape[1:]), "past must hold keys and values")
        k, v = with_past(column(past, 0, 0), k), with_past(column(past, 1, 0), v)
    biases = _biases(q, k.shape[2], mask_index, attention_bias, unidirectional, mask_filter_value)
    result = merge_heads(attend(q, k, v, scale or None, biases)[0])
    return (result, ops.stack([k, v], 0)) if any(site.node.output[1:]) else (result,)


@onnx_op("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    site: Site,
) -> tuple[Value, ...]:
    if past_sequence_length is not None or cache_indirection is not None:
        raise UnsupportedError(_SHARED_BUFFER)
    if query.rank == 5:
        operands = _unpacked(query, 3)
    elif key is not None and key.rank == 5:
        operands = [query, *_unpacked(key, 2)]
    elif key is not None and value is not None:
        operands = [query, key, value]
    else:
        raise ModelError("it needs keys and values, on their own or packed")
    if bias is not None:
        parts = _parts(bias, [x.shape[-1] * (num_heads if x.rank == 4 else 1) for x in operands])
        # Keys and values that come in heads are a cache, and have had their bias.
        operands = [x if x.rank == 4 else x + part for x, part in zip(operands, parts)]
    heads = [x if x.rank == 4 else split_heads(x, num_heads) for x in operands]
    q, k, v = heads[0], with_past(past_key, heads[1]), with_past(past_value, heads[2])
    biases = _biases(
        q, k.shape[2], key_padding_mask, attention_bias, unidirectional, mask_filter_value
    )
    wants_scores = any(site.node.output[3:])
    result, stages = attend(q, k, v, scale or None, biases, wants_scores=wants_scores)
    return merge_heads(result), k, v, *stages[2:3]


@onnx_op("RotaryEmbedding", domain=DOMAIN)
def rotary(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if is_packed_batching or scale != 1:
        raise UnsupportedError("is_packed_batching and scale are not supported")
    if position_ids.rank < 2:  # the first position only
        position_ids = ops.reshape(position_ids, (1, 1)) + ops.iota(x.shape[-2])
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or sym.floordiv(x.shape[-1], 2 * cos_cache.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _parts(x: Value, widths: Sequence[Dim]) -> list[Value]:
    ops.require_equal(sum(widths), x.shape[-1], "queries, keys and values do not add up")
    return [ops.slice_axis(x, -1, sum(widths[:i]), width) for i, width in enumerate(widths)]


def _unpacked(x: Value, count: int) -> list[Value]:
    x = ops.relabel(x, ops.with_dim(x.shape, 3, count), f"{count} tensors must be packed")
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(column(x, i, 3), shape) for i in range(count)]


def _biases(
    q: Value, keys: Dim, mask: Value | None, extra: Value | None, causal: int, filtered: float
) -> list[Value]:
    biases = [] if extra is None else [widened(extra)]
    queries = q.shape[2]
    if mask is not None:
        biases.append(penalty(_allowed(mask, q.shape[0], queries, keys), filtered, q))
    if causal:
        seen = ops.iota(keys, 3, 4) <= ops.iota(queries, 2, 4) + (keys - queries)
        biases.append(penalty(seen, float(np.finfo(np.float32).min), q))
    return biases


def _allowed(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    if mask.rank == 1:  # where each row's keys end, and perhaps then where they start
        mask, key = ops.cast(mask, dtypes.INT64), ops.iota(keys, 3, 4)
        ends, starts = ops.iota(batch, 0, 4), ops.iota(batch, 0, 4) + batch
        if mask.size == batch:
            return key < ops.reshape(mask, ends.shape)
        known = sym.maximum(sym.equal(mask.size, batch), sym.equal(mask.size, 2 * batch))
        ops.require_equal(known, 1, "mask_index must hold one or two numbers for each row")
        return (key < ops.gather(mask, ends)) & (key >= ops.gather(mask, starts, strict=False))
    if mask.rank == 2:
        return ops.unsqueeze(mask, 1, 2) > 0
    if mask.rank == 3:
        return ops.unsqueeze(mask, 1) > 0
    if mask.rank != 4:
        raise ShapeError(f"a mask cannot be {mask}")
    ops.require_le(keys, sym.minimum(*mask.shape[2:]), "the mask is shorter than the keys")
    return ops.slice_axis(ops.slice_axis(mask, 2, keys - queries, queries), 3, 0, keys) > 0
