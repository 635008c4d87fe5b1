"""Counting n-grams of integer tokens."""

from __future__ import annotations

import functools
import operator

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import onnx_op, require_known, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError, UnsupportedError


@onnx_op("TfIdfVectorizer")
def tf_idf(
    tokens: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
) -> Value:
    if pool_strings or pool_int64s is None:
        raise UnsupportedError("only pools of integers are supported")
    require_known("mode", mode, ("TF", "IDF", "TFIDF"))
    if tokens.rank not in (1, 2):
        raise ShapeError("the input must be a vector or a matrix")
    pools = np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:]
    grams = [pool.reshape(-1, n) for n, pool in enumerate(pools, 1)]
    if sum(map(len, grams)) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError("ngram_indexes must give each n-gram of the pool a place")
    places = np.split(np.array(ngram_indexes), np.cumsum([len(pool) for pool in grams]))

    tokens = ops.cast(tokens, dtypes.INT64)
    width = max(ngram_indexes) + 1
    counts = ops.full((*tokens.shape[:-1], width), 0, dtypes.INT32)
    for n, (pool, place) in enumerate(zip(grams, places), 1):
        if len(pool) and min_gram_length <= n <= max_gram_length:
            gaps = range(1, 2 + static_size(max_skip_count * (n > 1)))
            found = functools.reduce(operator.add, (_count(tokens, pool, gap) for gap in gaps))
            counts = _add_at(counts, found, place, width)
    result = ops.cast(ops.minimum(counts, 1) if mode == "IDF" else counts, dtypes.FLOAT32)
    if mode == "TF" or not weights:
        return result
    by_place = np.ones(width)
    by_place[ngram_indexes] = weights
    return result * by_place


def _count(tokens: Value, pool: np.ndarray, gap: int) -> Value:
    """How often each row of the pool occurs, with its tokens `gap` apart."""
    starts = sym.maximum(tokens.shape[-1] - (pool.shape[1] - 1) * gap, 0)
    matches = (
        ops.equal(ops.unsqueeze(ops.slice_axis(tokens, -1, i * gap, starts), -1), column)
        for i, column in enumerate(pool.T)
    )
    found = ops.cast(functools.reduce(operator.and_, matches), dtypes.INT32)
    return ops.reduce("sum", found, [-2], keep=False)


def _add_at(counts: Value, found: Value, places: np.ndarray, width: int) -> Value:
    """One gather for each time that a place is used; nearly always that is once."""
    pending = np.arange(len(places))
    while pending.size:
        sources = np.full(width, -1)
        sources[places[pending]] = pending
        counts = counts + ops.gather(found, ops.constant(sources), axis=-1, strict=False)
        pending = np.setdiff1d(pending, sources)
    return counts
