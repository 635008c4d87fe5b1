"""The past keys and values of ONNX Runtime's attention operators."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


@dataclass(frozen=True)
class Cache:
    """It grows with every run, unless it is `fixed`: then only its first `length` tokens count."""

    tensors: tuple[Value, ...] = ()  # each is [batch, heads, tokens, width]
    length: Dim = 0
    fixed: bool = False

    @classmethod
    def of(cls, keys: Value, values: Value, length: Value | None, added: Dim) -> Cache:
        if not keys.rank == values.rank == 4:
            raise ShapeError(f"the past {keys} and {values} must be [batch, heads, tokens, width]")
        if length is None:
            return cls((keys, values), keys.shape[2])
        ops.require_equal(keys.shape[2], values.shape[2], "past keys and values differ in length")
        return cls((keys, values), _filled_length(keys, length, added), fixed=True)

    def joined(self, k: Value, v: Value, indirection: Value | None = None) -> list[Value]:
        """All that the queries attend to."""
        if not self.fixed:
            return self.present(k, v)
        if indirection is None:
            return [ops.slice_axis(x, 2, 0, self.length + k.shape[2]) for x in self.present(k, v)]
        past = [ops.slice_axis(x, 2, 0, self.length) for x in self.present(k, v)]
        past = [_of_own_beams(x, indirection, k.shape[2]) for x in past]
        return [ops.concat(pair, 2) for pair in zip(past, (k, v))]

    def present(self, k: Value, v: Value) -> list[Value]:
        if self.fixed:
            start = ops.dims_tensor([self.length])
            return [ops.insert(past, x, start, 2) for past, x in zip(self.tensors, (k, v))]
        return [ops.concat(pair, 2) for pair in zip(self.tensors, (k, v))] or [k, v]


def _filled_length(buffer: Value, past_sequence_length: Value, added: Dim) -> Dim:
    length, room = ops.reshape(past_sequence_length, ()), buffer.shape[-2] - added
    ops.require_le(0, room, "the cache is shorter than the new keys")
    problem = "past_sequence_length does not fit the cache"
    if length.symbolic is None:
        ops.check((length >= 0) & (length <= room), problem)
    filled = ops.as_dim(ops.cast(length, dtypes.INT64), room)
    # A kernel's check would come too late for a size that the host reads.
    ops.require_le(0, filled, problem)
    ops.require_le(filled, room, problem)
    return filled


def _of_own_beams(cache: Value, indirection: Value, added: Dim) -> Value:
    """Each token comes from the beam that `indirection` [batch, beams, tokens] names."""
    if indirection.rank != 3:
        raise ShapeError(f"cache_indirection must be [batch, beams, length], not {indirection}")
    (rows, heads, length, _), (batch, beams, most) = cache.shape, indirection.shape
    ops.require_equal(batch * beams, rows, "cache_indirection does not fit the batch")
    ops.require_le(length, most, "cache_indirection is shorter than the cache")
    beam = ops.slice_axis(ops.reshape(indirection, (rows, 1, most)), 2, 0, length)
    own = ops.iota(rows, 0, 3)
    decoding = ops.dims_tensor([sym.equal(added, 1)], ()) > 0  # a prompt's beams are still equal
    beam = ops.where(decoding, ops.cast(beam, dtypes.INT64), own % beams)
    ops.check((beam >= 0) & (beam < beams), "cache_indirection names a beam that does not exist")
    row = own / beams * beams + beam
    return ops.gather(cache, row, ops.iota(heads, 1, 3), ops.iota(length, 2, 3), strict=False)
