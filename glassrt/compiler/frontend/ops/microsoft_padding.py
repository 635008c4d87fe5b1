"""ONNX Runtime's packing mode, in which a batch's tokens lie in one list, without their padding.

`token_offset` holds the place in the padded batch of each real token, and then of each pad.
"""

from __future__ import annotations

import math

from glassrt.compiler.frontend.ops.microsoft import DOMAIN
from glassrt.compiler.frontend.ops.microsoft_attention import attend_projected, multi_head_attention
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


@onnx_op("RemovePadding", domain=DOMAIN)
def remove_padding(x: Value, lengths: Value) -> tuple[Value, ...]:
    if x.rank != 3:
        raise ShapeError(f"{x} must be [batch, sequence, hidden]")
    batch, longest, _ = x.shape
    lengths = ops.cast(ops.reshape(lengths, (batch, 1)), dtypes.INT64)
    ops.check((lengths >= 0) & (lengths <= longest), "a sequence length is out of range")
    lengths = ops.minimum(ops.maximum(lengths, 0), longest)
    ends, total = ops.scan("sum", lengths, 0), ops.reduce("sum", lengths, [0, 1], keep=False)
    position = ops.iota(longest, 1, 2)
    place = ops.iota(batch, 0, 2) * longest + position
    turn = ops.where(position < lengths, ends - lengths + position, total + place - ends)
    blank = ops.full((batch * longest,), 0, dtypes.INT32)
    offsets = ops.scatter(blank, ops.cast(place, dtypes.INT32), turn, strict=False)
    offsets = ops.reshape(offsets, (batch, longest))
    bounds = ops.pad(ops.reshape(ends, (batch,)), (1,), (0,))
    most = ops.reduce("max", lengths, [0], keep=False)
    tokens = _packed(x, offsets, ops.as_dim(total, batch * longest))
    return tokens, offsets, ops.cast(bounds, dtypes.INT32), ops.cast(most, dtypes.INT32)


def _places(offsets: Value, count: Dim) -> Value:
    ops.require_le(count, offsets.size, "there are more tokens than offsets")
    return ops.slice_axis(ops.reshape(offsets, (offsets.size,)), 0, 0, count)


def _packed(x: Value, offsets: Value, count: Dim) -> Value:
    return ops.gather(ops.reshape(x, (offsets.size, *x.shape[2:])), _places(offsets, count))


@onnx_op("RestorePadding", domain=DOMAIN)
def restore_padding(tokens: Value, offsets: Value) -> Value:
    if offsets.rank != 2:
        raise ShapeError(f"token_offset must be [batch, sequence], not {offsets}")
    zeros = ops.full((offsets.size, *tokens.shape[1:]), 0, tokens.dtype)
    padded = ops.scatter(zeros, tokens, _places(offsets, tokens.shape[0]))
    return ops.reshape(padded, offsets.shape + tokens.shape[1:])


def _lengths(bounds: Value, offsets: Value) -> Value:
    batch = offsets.shape[0]
    bounds = ops.relabel(bounds, (batch + 1,), "there must be one more bound than sequences")
    return ops.slice_axis(bounds, 0, 1, batch) - ops.slice_axis(bounds, 0, 0, batch)


@onnx_op("PackedAttention", domain=DOMAIN)
def packed_attention(
    x: Value,
    weights: Value,
    bias: Value,
    offsets: Value,
    bounds: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    site: Site,
) -> Value:
    (result,) = attend_projected(
        restore_padding(ops.matmul(x, weights) + bias, offsets),
        _lengths(bounds, offsets),
        attention_bias=attention_bias,
        num_heads=num_heads,
        mask_filter_value=-math.inf,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
        site=site,
    )
    return _packed(result, offsets, x.shape[0])


@onnx_op("PackedMultiHeadAttention", domain=DOMAIN)
def packed_multi_head_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    offsets: Value,
    bounds: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    site: Site,
) -> Value:
    """There is no padding for `mask_filter_value` to weigh."""
    k, v = (None if x is None else restore_padding(x, offsets) for x in (key, value))
    result, *_ = multi_head_attention(
        restore_padding(query, offsets),
        k,
        v,
        bias,
        _lengths(bounds, offsets),
        attention_bias,
        num_heads=num_heads,
        mask_filter_value=-math.inf,
        scale=scale,
        site=site,
    )
    return _packed(result, offsets, query.shape[0])
