"""ONNX Runtime's own attention operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.attention import (
    attend,
    merge_heads,
    penalty,
    rotary_embedding,
    rotate,
    split_heads,
)
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.ops.microsoft import DOMAIN, looked_up
from glassrt.compiler.frontend.ops.microsoft_cache import Cache
from glassrt.compiler.frontend.ops.normalization import widened
from glassrt.compiler.frontend.registry import Site, onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim

_LOWEST = float(np.finfo(np.float32).min)
_ROTARY_BASE = 10000.0


def attend_projected(
    projected: Value,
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
    """Self-attention, on queries, keys and values that lie side by side."""
    thirds = [sym.floordiv(projected.shape[-1], 3)] * 3
    q, k, v = (
        split_heads(part, num_heads) for part in _parts(projected, qkv_hidden_sizes or thirds)
    )
    cache = Cache()
    if past is not None:
        if past_present_share_buffer and past_sequence_length is None:
            raise ModelError("past_present_share_buffer needs past_sequence_length")
        past = ops.relabel(past, (2, *past.shape[1:]), "past must hold keys and values")
        length = past_sequence_length if past_present_share_buffer else None
        cache = Cache.of(column(past, 0, 0), column(past, 1, 0), length, k.shape[2])
    if do_rotary == 1:
        q, k = (_turned(x, cache.length, rotary_embedding_dim or x.shape[3]) for x in (q, k))
    (k, v), present = cache.joined(k, v), cache.present(k, v)
    biases = score_biases(
        q, k.shape[2], cache.length, mask_index, attention_bias, unidirectional, mask_filter_value
    )
    result = merge_heads(attend(q, k, v, scale or None, biases, zero_masked_rows=False)[0])
    return (result, ops.stack(present, 0)) if any(site.node.output[1:]) else (result,)


@onnx_op("Attention", domain=DOMAIN, attributes_of=attend_projected)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    projected = ops.matmul(x, weights)
    projected = projected if bias is None else projected + bias
    operands = mask_index, past, attention_bias, past_sequence_length
    return attend_projected(projected, *operands, **attributes)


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
    q, k, v = heads
    cache = Cache()
    if past_key is not None and past_value is not None:
        cache = Cache.of(past_key, past_value, past_sequence_length, k.shape[2])
    elif past_key is not None or past_value is not None:
        raise ModelError("past_key and past_value must be given together")
    (k, v), present = cache.joined(k, v, cache_indirection), cache.present(k, v)
    masks = key_padding_mask, attention_bias
    biases = score_biases(q, k.shape[2], cache.length, *masks, unidirectional, mask_filter_value)
    wants_scores = any(site.node.output[3:])
    result, stages = attend(
        q, k, v, scale or None, biases, wants_scores=wants_scores, zero_masked_rows=False
    )
    return merge_heads(result), *present, *stages[2:3]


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
    """In ONNX Runtime `scale` has no effect, and `is_packed_batching` only lifts a check."""
    if x.rank not in (3, 4) or not cos_cache.rank == sin_cache.rank == 2:
        raise ShapeError(f"{x} must have 3 or 4 axes, and the tables {cos_cache}, {sin_cache} 2")
    if position_ids.rank < 2:  # the first position only
        position_ids = ops.reshape(position_ids, (1, 1)) + ops.iota(x.shape[-2])
    heads = num_heads or sym.floordiv(x.shape[-1], 2 * cos_cache.shape[1])
    head = x.shape[-1] if x.rank == 4 else sym.floordiv(x.shape[-1], heads)
    half = sym.floordiv(rotary_embedding_dim or head, 2)

    def rows_of(table: Value) -> Value:
        """A table may be declared as wide as half a head, with shorter rows packed at its start."""
        rows, width = table.shape
        fits = sym.maximum(sym.equal(width, half), sym.equal(2 * width, head))
        ops.require_equal(fits, 1, "the tables need one entry for each pair of channels")
        packed = ops.slice_axis(ops.reshape(table, (table.size,)), 0, 0, rows * half)
        return looked_up(
            table if width == half else ops.reshape(packed, (rows, half)), position_ids
        )

    ops.require_le(rotary_embedding_dim, head, "more channels are to be rotated than a head has")
    return rotary_embedding(
        x,
        rows_of(cos_cache),
        rows_of(sin_cache),
        interleaved=int(interleaved == 1),
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _parts(x: Value, widths: Sequence[Dim]) -> list[Value]:
    ops.require_equal(sum(widths), x.shape[-1], "queries, keys and values do not add up")
    return [ops.slice_axis(x, -1, sum(widths[:i]), width) for i, width in enumerate(widths)]


def _unpacked(x: Value, count: int) -> list[Value]:
    x = ops.relabel(x, ops.with_dim(x.shape, 3, count), f"{count} tensors must be packed")
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(column(x, i, 3), shape) for i in range(count)]


def _turned(x: Value, first: Dim, turning: Dim) -> Value:
    """GPT-NeoX's rotary embedding, whose angles are not given as tables."""
    half = static_size(sym.floordiv(turning, 2))
    speeds = ops.constant(_ROTARY_BASE ** -(np.arange(half) / half), dtypes.FLOAT32)
    angles = ops.cast(ops.iota(x.shape[2], 0, 2) + first, dtypes.FLOAT32) * speeds
    return rotate(x, ops.pointwise("cos", angles), ops.pointwise("sin", angles), turning, False)


def score_biases(
    q: Value,
    keys: Dim,
    past: Dim,
    mask: Value | None,
    extra: Value | None,
    unidirectional: int,
    filtered: float,
) -> list[Value]:
    queries, bias = q.shape[2], None
    if mask is not None and mask.shape[1:] != (1,):  # one number for all of a row's keys is void
        bias = penalty(_allowed(mask, q.shape[0], queries, keys), filtered, q)
    if unidirectional == 1:
        query = ops.iota(queries, 2, 4)
        seen = ops.iota(keys, 3, 4) <= query + past
        if not sym.provably_le(keys, past + queries):  # ONNX Runtime hides no key from the last
            seen |= ops.equal(query, queries - 1)
        bias = penalty(seen, _LOWEST, q) if bias is None else ops.where(seen, bias, _LOWEST)
    return [widened(x) for x in (extra, bias) if x is not None]


def _allowed(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    if mask.rank == 1:  # where each row's keys end, and perhaps then where they start
        mask, key = ops.cast(mask, dtypes.INT64), ops.iota(keys, 3, 4)
        ends, starts = ops.iota(batch, 0, 4), ops.iota(batch, 0, 4) + batch
        if mask.size == batch:
            return key < ops.reshape(mask, ends.shape)
        # The longest form ends with where each row lies in a packed batch, which hides nothing.
        forms = [sym.equal(mask.size, size) for size in (batch, 2 * batch, 3 * batch + 2)]
        known = sym.minimum(sum(forms), 1)
        ops.require_equal(known, 1, "the mask must hold batch, 2 * batch or 3 * batch + 2 numbers")
        first = ops.gather(mask, starts, strict=False) * forms[1]
        return (key < ops.gather(mask, ends)) & (key >= first)
    if mask.rank == 2:
        return ops.unsqueeze(mask, 1, 2) > 0
    if mask.rank == 3:
        return ops.unsqueeze(mask, 1) > 0
    if mask.rank != 4:
        raise ShapeError(f"a mask cannot be {mask}")
    ops.require_le(keys, sym.minimum(*mask.shape[2:]), "the mask is shorter than the keys")
    return ops.slice_axis(ops.slice_axis(mask, 2, keys - queries, queries), 3, 0, keys) > 0
