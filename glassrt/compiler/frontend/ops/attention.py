"""Attention and rotary position embedding. Heads lie as [batch, heads, length, width]."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.ops.interpolation import column, real
from glassrt.compiler.frontend.ops.normalization import inverse_root, widened
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.attention import Spans, why_too_wide
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES
from glassrt.ir.ops.reductions import Softmax
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError, UnsupportedError
from glassrt.symbolic import Dim


def split_heads(x: Value, heads: Dim | None) -> Value:
    if x.rank != 3 or heads is None or sym.provably_le(heads, 0):
        raise ShapeError(f"{x} cannot be split into {heads or 'an unstated number of'} heads")
    split = ops.reshape(x, (*x.shape[:2], heads, sym.floordiv(x.shape[2], heads)))
    return ops.move_axis(split, 2, 1)


def merge_heads(x: Value) -> Value:
    batch, heads, length, width = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, length, heads * width))


def with_past(past: Value | None, x: Value) -> Value:
    return x if past is None else ops.concat([past, x], 2)


def penalty(allowed: Value, amount: float, like: Value) -> Value:
    """A mask as a bias for the scores of the queries `like`."""
    return ops.where(allowed, ops.constant(0, dtypes.compute_type(like.dtype)), amount)


def attend(
    q: Value,
    k: Value,
    v: Value,
    scale: float | None,
    biases: Sequence[Value] = (),
    softcap: float = 0.0,
    wants_scores: bool = False,
    zero_masked_rows: bool = True,
    visible: tuple[Value, Value] | None = None,
    sinks: Value | None = None,
) -> tuple[Value, list[Value]]:
    """The result, and if wanted the scores: scaled, capped, biased, and after the softmax.

    Consecutive query heads share a key head. A query that may see nothing gives zeros, or NaN.
    `visible` is each query's first key and the one after its last. A sink is a further score,
    whose value is zero. These broadcast to [batch, heads, queries, 1].
    """
    if not q.rank == k.rank == v.rank == 4:
        raise ShapeError(f"{q}, {k} and {v} do not all have heads")
    batch, heads, queries, width = q.shape
    scores_shape = (batch, heads, queries, k.shape[2])
    sharing = 1 if heads == k.shape[1] else sym.floordiv(heads, k.shape[1])
    ops.require_equal(sharing * k.shape[1], heads, "the key heads do not divide the query heads")
    k = ops.relabel(k, (batch, *k.shape[1:3], width), "the keys do not fit the queries")
    v = ops.relabel(v, (*k.shape[:3], v.shape[3]), "the values do not fit the keys")
    result_shape, dtype = (batch, heads, queries, v.shape[3]), q.dtype
    grouped = (batch, k.shape[1], sharing, queries) if sharing != 1 else scores_shape[:3]

    def in_groups(x: Value, columns: Dim) -> Value:
        return ops.reshape(ops.broadcast_to(x, (*scores_shape[:3], columns)), (*grouped, columns))

    unfused = _why_unfused(q, v, wants_scores)
    if visible and (biases or unfused):  # spans may stand alone, but never add to a bias
        key = ops.iota(k.shape[2], 3, 4)
        biases = [*biases, penalty((key >= visible[0]) & (key < visible[1]), -math.inf, q)]
    bias = in_groups(functools.reduce(operator.add, biases), k.shape[2]) if biases else None
    sinks = None if sinks is None else in_groups(sinks, 1)
    zero_masked_rows &= bias is not None or visible is not None
    if sharing != 1:
        q, k, v = in_groups(q, width), ops.unsqueeze(k, 2), ops.unsqueeze(v, 2)
    if scale is None and isinstance(width, int):
        scale = max(width, 1) ** -0.5

    if unfused is None and scale is not None:
        spans = None
        if visible:
            first, end = (in_groups(ops.cast(x, dtypes.INT32), 1) for x in visible)
            spans = Spans(first, end, ops.constant(bias is None))
        result = ops.fused_attention(
            q, k, v, scale, bias, None, zero_masked_rows, max(softcap, 0), sinks=sinks, spans=spans
        )
        return ops.reshape(result, result_shape), []

    q = widened(q)
    k, v = ops.cast(k, q.dtype), ops.cast(v, q.dtype)
    factor = inverse_root(real(width, q.dtype)) if scale is None else scale
    scaled = ops.matmul(q, ops.move_axis(k, -1, -2)) * factor
    capped = ops.pointwise("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    biased = capped if bias is None else capped + bias
    reason = f"{current_scope().label} {unfused}"
    with_sinks = biased if sinks is None else ops.concat([biased, ops.cast(sinks, q.dtype)], -1)
    weights = apply(Softmax((biased.rank - 1,), reason), with_sinks)
    weights = ops.slice_axis(weights, -1, 0, scores_shape[3])
    if zero_masked_rows:
        weights = ops.where(ops.equal(ops.reduce("max", biased, [-1]), -math.inf), 0, weights)
    stages = [
        ops.cast(ops.reshape(s, scores_shape), dtype) for s in (scaled, capped, biased, weights)
    ]
    return ops.cast(ops.reshape(ops.matmul(weights, v), result_shape), dtype), stages


def _why_unfused(q: Value, v: Value, wants_scores: bool) -> str | None:
    if wants_scores:
        return "has its scores as an output"
    if q.dtype not in TENSOR_CORE_TYPES or v.dtype != q.dtype:
        return f"has queries of {q.dtype} and values of {v.dtype}"
    return why_too_wide(q.shape[-1], v.shape[-1])


@onnx_op("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    site: Site,
) -> tuple[Value, ...]:
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise ModelError("nonpad_kv_seqlen cannot be combined with past_key")
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise UnsupportedError("qk_matmul_output_mode or a window size is out of range")
    packed, dtype = q.rank == 3, q.dtype
    if packed:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = with_past(past_key, k), with_past(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    key, position = ops.iota(keys, 3, 4), ops.iota(queries, 2, 4)

    allowed = []
    if nonpad_kv_seqlen is not None:
        lengths = ops.reshape(nonpad_kv_seqlen, (q.shape[0], 1, 1, 1))
        allowed.append(key < lengths)
        position += lengths - queries
    elif past_key is not None:
        position += past_key.shape[2]
    if is_causal or right_window_size >= 0:
        allowed.append(key <= position + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(key >= position - left_window_size)

    # Softmax never runs in less than float32, so only a request for float64 changes anything.
    operands = [q, k, v]
    if numpy_dtype(softmax_precision) == dtypes.FLOAT64:
        operands = [ops.cast(x, dtypes.FLOAT64) for x in operands]
    q = operands[0]
    biases = []
    if attn_mask is not None and attn_mask.rank > 0 and site.opset < 24:
        if attn_mask.shape[-1] == 1:  # it broadcasts here, and is padded from opset 24 on
            attn_mask = ops.broadcast_to(attn_mask, (*attn_mask.shape[:-1], keys))
        elif isinstance(attn_mask.shape[-1], sym.Expr) and attn_mask.shape[-1] != keys:
            problem = "the mask was assumed not to broadcast over the keys"
            ops.require_le(sym.minimum(keys, 2), attn_mask.shape[-1], problem)
    if attn_mask is not None and attn_mask.dtype == dtypes.BOOL:
        allowed.append(_covering(attn_mask, keys, False))
    elif attn_mask is not None:
        biases.append(_covering(ops.cast(attn_mask, widened(q).dtype), keys, -math.inf))
    if allowed:
        biases.append(penalty(functools.reduce(operator.and_, allowed), -math.inf, q))
    wants_scores = any(site.node.output[3:])
    result, stages = attend(q, operands[1], operands[2], scale, biases, softcap, wants_scores)
    result = ops.cast(merge_heads(result) if packed else result, dtype)
    if not wants_scores:
        return result, k, v
    return result, k, v, ops.cast(stages[qk_matmul_output_mode], dtype)


def _covering(mask: Value, keys: Dim, hidden: float) -> Value:
    """Keys beyond the end of a short mask are hidden."""
    if mask.rank == 0:
        return mask
    ops.require_le(mask.shape[-1], keys, "the mask is longer than the keys")
    zeros = (0,) * mask.rank
    return ops.pad(mask, zeros, (*zeros[1:], keys - mask.shape[-1]), hidden)


@onnx_op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: Dim | None = None,
    rotary_embedding_dim: Dim = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    if position_ids is not None:
        cos_cache, sin_cache = (ops.gather(table, position_ids) for table in (cos_cache, sin_cache))
    cos, sin = (ops.unsqueeze(table, -3) for table in (cos_cache, sin_cache))
    turning = heads.shape[3] if rotary_embedding_dim == 0 else rotary_embedding_dim
    turned = rotate(heads, cos, sin, turning, bool(interleaved))
    return turned if x.rank == 4 else merge_heads(turned)


def rotate(x: Value, cos: Value, sin: Value, turning: Dim, interleaved: bool) -> Value:
    """Turn the pairs among each head's first `turning` channels. The tables have one per pair."""
    *lead, width = x.shape
    half, pair_axis = sym.floordiv(turning, 2), -1 if interleaved else -2
    ops.require_le(turning, width, "more channels are to be rotated than a head has")
    part = ops.slice_axis(widened(x), -1, 0, turning)
    pairs = ops.reshape(part, (*lead, half, 2) if interleaved else (*lead, 2, half))
    problem = "the tables need one entry for each pair of channels"
    cos, sin = (
        ops.broadcast_to(
            ops.relabel(ops.cast(t, part.dtype), (*t.shape[:-1], half), problem), (*lead, half)
        )
        for t in (cos, sin)
    )
    a, b = column(pairs, 0, pair_axis), column(pairs, 1, pair_axis)
    turned = ops.reshape(ops.stack([a * cos - b * sin, a * sin + b * cos], pair_axis), part.shape)
    rest = ops.slice_axis(x, -1, turning, width - turning)
    return ops.concat([ops.cast(turned, x.dtype), rest], -1)
