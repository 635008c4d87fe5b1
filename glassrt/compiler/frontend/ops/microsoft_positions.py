"""The biases by relative position that ONNX Runtime's optimizer writes for T5 and its kin."""

from __future__ import annotations

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.attention import split_heads
from glassrt.compiler.frontend.ops.microsoft import DOMAIN
from glassrt.compiler.frontend.ops.microsoft_padding import restore_padding
from glassrt.compiler.frontend.registry import onnx_op, sizes_of, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError


@onnx_op("RelativePositionBias", domain=DOMAIN)
def relative_position_bias(
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> Value:
    """The table is declared as [buckets, heads], but its elements lie head by head."""
    buckets, heads = table.shape
    (queries,), (keys,) = sizes_of(query_length), sizes_of(key_length)
    each_way = static_size(buckets) // (2 if is_bidirectional else 1)
    reach = static_size(max_distance)
    offsets = np.arange(-reach, reach + 1)
    if is_bidirectional:
        chosen = _buckets(abs(offsets), each_way, reach) + each_way * (offsets > 0)
    else:
        chosen = _buckets(np.maximum(-offsets, 0), each_way, reach)
    by_offset = ops.gather(ops.reshape(table, (heads, buckets)), ops.constant(chosen), axis=1)
    offset = ops.iota(keys, 1, 2) - ops.iota(queries, 0, 2)
    position = ops.minimum(ops.maximum(offset, -reach), reach) + reach
    return ops.unsqueeze(ops.gather(by_offset, position, axis=1, strict=False), 0)


def _buckets(distances: np.ndarray, count: int, reach: int) -> np.ndarray:
    """Half of the buckets hold one distance each. The rest widen geometrically up to `reach`."""
    exact = count // 2
    if not 0 < exact < reach:
        raise ModelError(f"{count} buckets do not fit a max_distance of {reach}")
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    shares = np.log(ratios) / np.float32(np.log(reach / exact))
    far = np.minimum(exact + (shares * (count - exact)).astype(np.int64), count - 1)
    return np.where(distances < exact, distances, far)


@onnx_op("GatedRelativePositionBias", domain=DOMAIN)
def gated_relative_position_bias(
    query: Value,
    query_bias: Value,
    position_bias: Value,
    weights: Value,
    bias: Value,
    gain: Value,
    token_offset: Value | None = None,
    *,
    num_heads: int,
) -> Value:
    if token_offset is not None:
        query = restore_padding(query, token_offset)
    projected = ops.matmul(split_heads(query + query_bias, num_heads), weights) + bias
    halves = (*projected.shape[:-1], 2, sym.floordiv(projected.shape[-1], 2))
    sums = ops.reduce("sum", ops.cast(ops.reshape(projected, halves), dtypes.FLOAT32), [-1], False)
    update, reset = (ops.pointwise("sigmoid", ops.slice_axis(sums, -1, i, 1)) for i in (0, 1))
    gate = update * (reset * ops.cast(gain, dtypes.FLOAT32) - 1) + 2
    return ops.cast(gate, query.dtype) * position_bias
