"""GroupQueryAttention's caches: how full they are, how they slide, and how they are quantized."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.registry import require_known
from glassrt.ir import Value, ops
from glassrt.ir.ops import quantized
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim

_TYPES_BY_BITS = {8: (dtypes.INT8, dtypes.FLOAT8), 4: (dtypes.UINT8,)}
_NIBBLE_ZERO = 8


@dataclass(frozen=True)
class Lengths:
    """Counts of tokens. The tensors are int64, of [batch, 1, 1, 1]."""

    total: Value  # after this run
    valid: Value | None  # among the queries, if the others are padding
    queries: Dim
    added: Dim  # rows that go into the cache, padding included

    @classmethod
    def of(cls, last: Value, valid: Value | None, batch: Dim, queries: Dim, added: Dim) -> Lengths:
        shared, key = current_scope().shared, (_per_sequence, last, valid, batch, queries, added)
        if key not in shared:
            total = _per_sequence(last, batch, "seqlens_k") + 1
            if valid is not None:
                valid = _per_sequence(valid, batch, "query_seqlens")
                fits = (valid >= 0) & (valid <= ops.minimum(total, _tensor(queries)))
                ops.check(
                    fits, "query_seqlens is negative, or exceeds the queries or seqlens_k + 1"
                )
            shared[key] = cls(total, valid, queries, added)
        lengths: Lengths = shared[key]
        return lengths

    def before(self, tokens: Dim) -> Value:
        """The position of the first of that many new tokens. A short prompt is padded after it."""
        return ops.maximum(self.total - (_tensor(tokens) if self.valid is None else self.valid), 0)

    @property
    def cached(self) -> Value:
        return self.before(self.added)

    def without_padding(self, x: Value) -> Value:
        """Zeros for the padding among [batch, heads, tokens, width]."""
        return x if self.valid is None else ops.where(ops.iota(x.shape[2], 2, 4) < self.valid, x, 0)

    def check_fits(self, past: Dim, present: Dim) -> None:
        def fits() -> Value:
            room = sym.minimum(past, present - self.added)
            return (self.total > 0) & (self.cached <= _tensor(room))

        problem = "seqlens_k is negative, or counts more tokens than the past or the present holds"
        self.check((past, present), fits, problem)

    def check_at_most(self, limit: Dim, problem: str) -> None:
        self.check(limit, lambda: self.total <= _tensor(limit), problem)

    def check(self, sizes: Hashable, holds: Callable[[], Value], problem: str) -> None:
        """Only the first layer that asks gets a kernel for it."""
        shared = current_scope().shared
        if (self, sizes, problem) not in shared:
            shared[self, sizes, problem] = None
            ops.check(holds(), problem)


class SlidingCache:
    """It keeps the latest tokens from row 0 on. When full, it drops all before the window."""

    def __init__(self, lengths: Lengths, capacity: Dim, window: int) -> None:
        if window < 1:
            raise ModelError("sliding_window_cache needs a positive local_window_size")
        ops.require_le(window, capacity, "the cache is shorter than local_window_size")
        lengths.check((), lambda: lengths.total > 0, "seqlens_k is negative")
        self._lengths, self._capacity, self._window = lengths, capacity, window
        self.evicted_before = self._evicted(lengths.cached)

    def extended(self, past: Value, rows: Value) -> Value:
        """With room for all new rows, since early queries see what later ones evict."""
        resident = self._lengths.cached - self.evicted_before
        return ops.insert(past, rows, resident, 2, self._capacity + rows.shape[2], clears=True)

    def trimmed(self, extended: Value) -> Value:
        dropped = self._evicted(self._lengths.total) - self.evicted_before
        batch, heads = (ops.iota(extended.shape[axis], axis, 3) for axis in range(2))
        row = ops.iota(self._capacity, 2, 3) + ops.squeeze(dropped, 3)
        return ops.gather(extended, batch, heads, row, strict=False)

    def _evicted(self, tokens: Value) -> Value:
        at_once = _tensor(self._capacity - self._window + 1)
        return ops.maximum(tokens - self._window, 0) / at_once * at_once


@dataclass(frozen=True)
class CacheFormat:
    dtype: DType  # of the attention
    stored: DType  # uint8 holds two numbers of 4 bits, the first in its low half
    scale: Value | None

    @classmethod
    def of(
        cls, name: str, rows: Value, past: Value | None, mode: str, scale: Value | None, bits: int
    ) -> CacheFormat:
        require_known(f"{name}_quant_type", mode, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
        if mode == "NONE":
            return cls(rows.dtype, rows.dtype, None)
        if scale is None or bits not in _TYPES_BY_BITS:
            raise ModelError(
                f"{name}_quant_type needs {name}_scale and a kv_cache_bit_width of 4 or 8"
            )
        stored = _TYPES_BY_BITS[bits][0] if past is None else past.dtype
        if stored not in _TYPES_BY_BITS[bits]:
            raise ShapeError(f"a cache of {bits} bits cannot be {stored}")
        shape = (1, rows.shape[1], 1, rows.shape[3]) if mode == "PER_CHANNEL" else ()
        ops.require_equal(scale.size, sym.product(shape), f"{name}_scale is not {mode}")
        return cls(rows.dtype, stored, ops.reshape(ops.cast(scale, dtypes.FLOAT32), shape))

    def encoded(self, rows: Value) -> Value:
        if self.scale is None:
            return rows
        wide = ops.cast(rows, dtypes.FLOAT32)
        if self.stored != dtypes.UINT8:
            return quantized.scaled(quantized.Quantize(self.stored), wide, self.scale)
        zero = ops.constant(_NIBBLE_ZERO, dtypes.FLOAT32)
        codes = quantized.scaled(quantized.Quantize(self.stored), wide, self.scale, zero)
        pairs = (*rows.shape[:3], sym.floordiv(rows.shape[3], 2), 2)
        codes = ops.reshape(ops.minimum(codes, 15), pairs)
        return column(codes, 0, 4) + column(codes, 1, 4) * 16

    def decoded(self, cache: Value) -> Value:
        if self.scale is None:
            return cache
        if self.stored == dtypes.UINT8:
            codes = ops.cast(ops.stack([cache % 16, cache / 16], 4), dtypes.INT8) - _NIBBLE_ZERO
            cache = ops.reshape(codes, (*cache.shape[:3], 2 * cache.shape[3]))
        return quantized.scaled(quantized.DequantizeInLoads(self.dtype), cache, self.scale)


def _per_sequence(counts: Value, batch: Dim, name: str) -> Value:
    if not dtypes.is_integer(counts.dtype):
        raise ShapeError(f"{name} must hold integers, not {counts.dtype}")
    ops.require_equal(counts.size, batch, f"{name} needs one number for each sequence")
    return ops.cast(ops.reshape(counts, (batch, 1, 1, 1)), dtypes.INT64)


def _tensor(dim: Dim) -> Value:
    return ops.dims_tensor([dim], ())
