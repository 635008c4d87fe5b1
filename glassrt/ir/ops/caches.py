"""Writing new rows into a cache, at a position that each sequence of a batch has for itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import cast
from glassrt.ir.ops.views import with_dim
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, project


@dataclass(frozen=True)
class Insert(Op):
    """The cache, filled up to `length` with zeros, with row i of `rows` at offsets[b] + i.

    The offsets are int64, and have size 1 on all axes but the first. Rows outside are dropped.
    """

    role = Role.PULL
    axis: int
    length: Dim
    wraps: bool = False  # whether positions are taken modulo the length
    clears: bool = False  # whether the rows after the new ones are zeros, since nothing reads them

    def infer(self, cache: Value, rows: Value, offsets: Value) -> TensorType:
        if cache.dtype != rows.dtype:
            raise ShapeError(f"cannot write {rows} into {cache}")
        return TensorType(cache.dtype, with_dim(cache.shape, self.axis, self.length))

    def evaluate(self, cache: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        result = np.zeros(sym.fixed(with_dim(cache.shape, self.axis, self.length)), cache.dtype)
        result[tuple(map(slice, cache.shape))] = cache
        if self.clears:
            shape = with_dim((1,) * cache.ndim, self.axis, -1)
            places = np.arange(result.shape[self.axis]).reshape(sym.fixed(shape))
            np.copyto(result, np.zeros((), cache.dtype), where=places >= offsets)
        write_rows(result, rows, offsets, self.axis, self.wraps)
        return result

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        (cache, rows, offsets), dtype, axis = node.inputs, node.output.dtype, self.axis
        first = reader.read(offsets, project(index, offsets.shape))
        row = reader.call("sub", dtypes.INT64, reader.integer(index[axis]), first)
        if self.wraps:
            row = reader.call("mod", dtypes.INT64, row, reader.integer(self.length))
        new, old = reader.as_index(row, rows.shape[axis]), Within(index[axis], 0, cache.shape[axis])
        result, zero = reader.read(cache, index, old), reader.literal(0, dtype)
        if kept := reader.holds(old):
            result = reader.call("where", dtype, kept, result, zero)
        if self.clears:
            before = reader.call("less", dtypes.BOOL, row, reader.literal(0, dtypes.INT64))
            result = reader.call("where", dtype, before, result, zero)
        fresh = reader.read(rows, with_dim(index, axis, new.position), new)
        is_new = reader.holds(new)
        return reader.call("where", dtype, is_new, fresh, result) if is_new else fresh


def write_rows(
    cache: np.ndarray, rows: np.ndarray, offsets: np.ndarray, axis: int, wraps: bool
) -> None:
    target, source = np.moveaxis(cache, axis, 1), np.moveaxis(rows, axis, 1)
    length = target.shape[1]
    for sequence, first in enumerate(np.broadcast_to(offsets.ravel(), len(cache))):
        places = first + np.arange(source.shape[1])
        places = places % max(length, 1) if wraps else places
        inside = (places >= 0) & (places < length)
        target[sequence, places[inside]] = source[sequence, inside]


def insert(
    cache: Value,
    rows: Value,
    offsets: Value,
    axis: int,
    length: Dim | None = None,
    wraps: bool = False,
    clears: bool = False,
) -> Value:
    """`offsets` has one integer, or one for each sequence. The caller checks that the rows fit."""
    problem = "the update does not fit the cache"
    rows = views.relabel(rows, with_dim(cache.shape, axis, rows.shape[axis]), problem)
    count = 1 if offsets.size == 1 else cache.shape[0]
    offsets = views.reshape(cast(offsets, dtypes.INT64), with_dim((1,) * cache.rank, 0, count))
    op = Insert(axis, cache.shape[axis] if length is None else length, wraps, clears)
    return apply(op, cache, rows, offsets)
