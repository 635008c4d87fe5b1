"""ONNX Runtime's GroupQueryAttention, in which each sequence of a batch has its own length.

Positions and masks follow from `seqlens_k` alone. `total_sequence_length` only sizes results, so
a cache that is updated in place can ignore it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.attention import attend, merge_heads, rotate, split_heads
from glassrt.compiler.frontend.ops.group_query_cache import CacheFormat, Lengths, SlidingCache
from glassrt.compiler.frontend.ops.microsoft import DOMAIN, looked_up
from glassrt.compiler.frontend.ops.normalization import affine, widened
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim


@onnx_op("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    site: Site,
) -> tuple[Value, ...]:
    _require_both(key=key, value=value)
    _require_both(past_key=past_key, past_value=past_value)
    _require_both(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if causal != 1 and (causal != 0 or local_window_size != -1 or query_seqlens is not None):
        raise ModelError("causal must be 1, or else 0 with no local_window_size or query_seqlens")
    if past_key is None and (sliding_window_cache or query_seqlens is not None):
        raise ModelError("sliding_window_cache and query_seqlens need past_key and past_value")
    wants_scores = any(site.node.output[3:])
    if qk_output not in ((1, 2) if wants_scores else (0,)):
        raise ModelError("qk_output must be 1 or 2 if there is a fourth output, and otherwise 0")

    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    if past_key is None or k.shape[2] != 0:  # with no keys, it reads another layer's cache
        problem = "queries and new keys differ in length"
        k, v = (ops.relabel(x, ops.with_dim(x.shape, 2, q.shape[2]), problem) for x in (k, v))
    lengths = Lengths.of(seqlens_k, query_seqlens, q.shape[0], q.shape[2], k.shape[2])
    if q_norm_weight is not None and k_norm_weight is not None:
        q = _normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary == 1:
        q, k = _rotated(q, k, cos_cache, sin_cache, position_ids, lengths, rotary_interleaved == 1)

    formats = (
        CacheFormat.of("k", k, past_key, k_quant_type, k_scale, kv_cache_bit_width),
        CacheFormat.of("v", v, past_value, v_quant_type, v_scale, kv_cache_bit_width),
    )
    rows = [form.encoded(lengths.without_padding(x)) for form, x in zip(formats, (k, v))]
    evicted: Value | None = None
    if past_key is None or past_value is None:
        lengths.check_fits(0, k.shape[2])
        caches = presents = rows
    elif sliding_window_cache == 1:
        sliding = SlidingCache(lengths, _room(past_key, past_value), local_window_size)
        caches = [sliding.extended(*pair) for pair in zip((past_key, past_value), rows)]
        presents, evicted = [sliding.trimmed(x) for x in caches], sliding.evicted_before
    else:
        past = _room(past_key, past_value)
        length = sym.maximum(past, _total(total_sequence_length))
        lengths.check_fits(past, length)
        caches = presents = [
            ops.insert(old, new, lengths.cached, 2, length=length, clears=True)
            for old, new in zip((past_key, past_value), rows)
        ]

    k, v = (form.decoded(x) for form, x in zip(formats, caches))
    keys = _Keys(k.shape[2], evicted)
    first, end = _visible(lengths, causal == 1, local_window_size)
    result, stages = attend(
        q,
        k,
        v,
        scale or None,
        [] if attention_bias is None else [keys.columns_of(attention_bias, lengths)],
        softcap,
        wants_scores,
        zero_masked_rows=local_window_size >= 0 or attention_bias is not None,
        visible=(keys.row_of(first), keys.row_of(end)),
        sinks=_sinks(head_sink, smooth_softmax, num_heads),
    )
    if not wants_scores:
        return merge_heads(result), *presents
    position = ops.iota(_total(total_sequence_length), 3, 4)
    scores = ops.broadcast_to(keys.row_of(position), (*q.shape[:3], position.shape[3]))
    scores = ops.take_along_axis(stages[qk_output + 1], scores, 3, strict=False)
    return (
        merge_heads(result),
        *presents,
        ops.where((position >= first) & (position < end), scores, 0),
    )


@dataclass(frozen=True)
class _Keys:
    """Where the positions of a sequence lie among the keys that the attention reads."""

    count: Dim
    evicted: Value | None  # how many positions come before the first key, if any can

    def row_of(self, position: Value) -> Value:
        return position if self.evicted is None else position - self.evicted

    def columns_of(self, bias: Value, lengths: Lengths) -> Value:
        if bias.rank != 4:
            raise ShapeError(f"attention_bias must be [batch, heads, queries, keys], not {bias}")
        width = bias.shape[3]
        lengths.check_at_most(width, "attention_bias is shorter than seqlens_k + 1")
        if self.evicted is None:
            bias = ops.slice_axis(widened(bias), 3, 0, sym.minimum(width, self.count))
            return ops.pad(bias, (0,) * 4, (0, 0, 0, self.count - bias.shape[3]), -math.inf)
        shape = (self.evicted.shape[0], *bias.shape[1:3])
        position = ops.broadcast_to(ops.iota(self.count, 3, 4) + self.evicted, (*shape, self.count))
        bias = ops.broadcast_to(widened(bias), (*shape, width))
        return ops.take_along_axis(bias, position, 3, strict=False)


def _require_both(**pair: Value | None) -> None:
    if len({x is None for x in pair.values()}) > 1:
        raise ModelError(f"{' and '.join(pair)} must be given together")


def _heads(
    query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int
) -> list[Value]:
    if min(heads, key_heads) < 1 or heads % key_heads:
        raise ModelError(f"num_heads {heads} is not a multiple of kv_num_heads {key_heads}")
    if query.rank != 3:
        raise ShapeError(f"query must be [batch, tokens, channels], not {query}")
    counts = heads, key_heads, key_heads
    if key is None or value is None:
        width = sym.floordiv(query.shape[2], sum(counts))
        problem = "the heads do not divide the packed queries, keys and values"
        ops.require_equal(width * sum(counts), query.shape[2], problem)
        query, key, value = (
            ops.slice_axis(query, 2, sum(counts[:i]) * width, count * width)
            for i, count in enumerate(counts)
        )
    return [split_heads(x, count) for x, count in zip((query, key, value), counts)]


def _normalized(x: Value, weight: Value, epsilon: float) -> Value:
    normal = ops.normalize(widened(x), [3], epsilon, center=False)
    return ops.cast(affine(normal, weight, None), x.dtype)


def _rotated(
    q: Value,
    k: Value,
    cos: Value | None,
    sin: Value | None,
    position_ids: Value | None,
    lengths: Lengths,
    interleaved: bool,
) -> tuple[Value, Value]:
    if cos is None or sin is None or not cos.rank == sin.rank == 2:
        raise ModelError("do_rotary needs cos_cache and sin_cache, as [positions, pairs]")

    # Stored once for all layers, whose epilogues then need not wait for a position first.
    shared, key = current_scope().shared, (_rotated, cos, sin, position_ids, lengths)
    if key not in shared:
        positions = ops.squeeze(lengths.without_padding(_positions(lengths, position_ids)), 3)
        shared[key] = [ops.copy(widened(looked_up(table, positions))) for table in (cos, sin)]
    cos_rows, sin_rows = shared[key]
    turning = 2 * cos.shape[1]
    q, k = (
        rotate(x, cos_rows, sin_rows, turning, interleaved) if x.size != 0 else x for x in (q, k)
    )
    return q, k


def _positions(lengths: Lengths, given: Value | None) -> Value:
    """As [batch, 1, tokens, 1]."""
    tokens = lengths.queries
    step = ops.iota(tokens, 2, 4)
    if given is None:
        return lengths.before(tokens) + step
    if given.rank != 2:
        raise ShapeError(f"position_ids must be [batch, tokens], not {given}")
    shape = (lengths.total.shape[0], 1, tokens, 1)
    ops.require_equal(given.shape[0], shape[0], "position_ids does not fit the batch")
    ops.require_le(tokens, given.shape[1], "position_ids is shorter than the queries")
    # ONNX Runtime reads the rows as if they were no longer than it needs.
    flat = ops.reshape(ops.cast(given, dtypes.INT64), (given.size,))
    each = ops.reshape(ops.slice_axis(flat, 0, 0, sym.product(shape)), shape)
    if lengths.valid is not None:
        return each
    is_first_prompt = ops.reduce("max", lengths.before(tokens), [0]) <= 0
    return ops.where(is_first_prompt, ops.slice_axis(flat, 0, 0, 1) + step, each)


def _room(past_key: Value, past_value: Value) -> Dim:
    if not past_key.rank == past_value.rank == 4:
        raise ShapeError(f"{past_key} and {past_value} must be [batch, heads, tokens, width]")
    problem = "past keys and values differ in length"
    return ops.require_equal(past_key.shape[2], past_value.shape[2], problem)


def _total(total: Value) -> Dim:
    """Layers share it, since one that only the device knows takes a kernel to define."""
    shared = current_scope().shared
    if (_total, total) not in shared:
        shared[_total, total] = ops.as_dim(ops.maximum(ops.reshape(total, ()), 0))
    dim: Dim = shared[_total, total]
    return dim


def _visible(lengths: Lengths, causal: bool, window: int) -> tuple[Value, Value]:
    """The first position that each query sees, and the one after its last."""
    following = lengths.before(lengths.queries) + ops.iota(lengths.queries, 2, 4) + 1
    first = ops.maximum(following - window, 0) if window >= 0 else ops.constant(0, dtypes.INT64)
    return first, ops.minimum(following, lengths.total) if causal else lengths.total


def _sinks(head_sink: Value | None, smooth_softmax: int, heads: int) -> Value | None:
    if head_sink is None:
        return ops.constant(0, dtypes.FLOAT32) if smooth_softmax == 1 else None
    sinks = ops.relabel(widened(head_sink), (heads,), "head_sink needs one number for each head")
    return ops.reshape(sinks, (heads, 1, 1))
