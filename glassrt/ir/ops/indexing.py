"""Reading and writing at computed positions. A position out of range never touches memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.requirements import require_le
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.errors import InputError, ShapeError
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

OUT_OF_RANGE = "an index is out of range"


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's x[:, ..., i, j, ...], with the index tensors, of one shape, starting at `axis`.

    If strict, negative indices count from the end and one out of range fails the run.
    Otherwise anything outside gives 0.
    """

    role = Role.PULL
    axis: int
    strict: bool = True

    def infer(self, x: Value, *indices: Value) -> TensorType:
        if self.axis + len(indices) > x.rank:
            raise ShapeError(f"{len(indices)} indices from axis {self.axis} are too many for {x}")
        if not all(dtypes.is_integer(index.dtype) for index in indices):
            raise ShapeError(f"indices must be integers, not {list(indices)}")
        after = x.shape[self.axis + len(indices) :]
        return TensorType(x.dtype, x.shape[: self.axis] + indices[0].shape + after)

    def evaluate(self, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        inside = valid_positions(indices, x.shape[self.axis :], self.strict)
        lead = (slice(None),) * self.axis
        if inside.all():
            return x[lead + indices]
        after = x.shape[self.axis + len(indices) :]
        result = np.zeros(x.shape[: self.axis] + inside.shape + after, x.dtype)
        result[(*lead, inside)] = x[lead + tuple(index[inside] for index in indices)]
        return result

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        x, *indices = node.inputs
        end = self.axis + indices[0].rank
        sizes = x.shape[self.axis :]
        found = read_positions(reader, node, indices, index[self.axis : end], sizes, self.strict)
        source = (*index[: self.axis], *(inside.position for inside in found), *index[end:])
        result = reader.read(x, source, *found)
        here = reader.holds(*found)
        if result.zero_outside or self.strict or here is None:
            return result
        return reader.call("where", x.dtype, here, result, reader.literal(0, x.dtype))

    def symbolic(self, x: Value, *indices: Value) -> np.ndarray | None:
        arrays = [index.array for index in indices if index.array is not None]
        if len(arrays) < len(indices) or not self.strict:
            return None
        return np.asarray(self.evaluate(np.asarray(x.symbolic), *arrays), object)

    def simplify(self, x: Value, *indices: Value) -> Value | None:
        """Evenly spaced constant positions are a slice."""
        positions = indices[0].array
        if len(indices) > 1 or positions is None or x.array is not None or not self.strict:
            return None
        flat = positions.astype(np.int64).ravel()
        step = int(flat[1] - flat[0]) if flat.size > 1 else 1
        if flat.size == 0 or step == 0 or (np.diff(flat) != step).any():
            return None
        size, first, last = x.shape[self.axis], int(flat[0]), int(flat[-1])
        if (first < 0) != (last < 0):
            return None
        reach = max(first + 1, last + 1, -first, -last)
        require_le(reach, size, OUT_OF_RANGE)
        start = first + size if first < 0 else first
        part = views.slice_axis(x, self.axis, start, flat.size, step)
        return views.reshape(part, self.infer(x, *indices).shape)


def valid_positions(indices: Sequence[np.ndarray], sizes: Sequence[int], strict: bool) -> Any:
    """Where all indices are in range. If strict, raises unless that is everywhere."""
    wide = (index.astype(np.int64, copy=False) for index in indices)
    each = (
        (index >= (-size if strict else 0)) & (index < size) for index, size in zip(wide, sizes)
    )
    inside = functools.reduce(np.logical_and, each)
    if strict and not inside.all():
        raise InputError(OUT_OF_RANGE)
    return np.asarray(inside)


def read_positions(
    reader: Reader,
    node: Node,
    indices: Sequence[Value],
    index: Index,
    sizes: Sequence[Dim],
    strict: bool,
) -> list[Within]:
    """Read one element of each index tensor, as positions under the condition of being valid."""
    found = []
    for tensor, size in zip(indices, sizes):
        position = reader.call("cast", dtypes.INT64, reader.read(tensor, index))
        if strict:
            position = reader.call("count_from_end", dtypes.INT64, position, reader.integer(size))
        found.append(reader.as_index(position, size))
    here = reader.holds(*found)
    if strict and here:
        reader.report(reader.call("not", dtypes.BOOL, here), index, node, OUT_OF_RANGE)
    return found


def gather(x: Value, *indices: Value, axis: int = 0, strict: bool = True) -> Value:
    op = Gather(views.positive_axis(axis, x.rank), strict)
    return apply(op, x, *views.broadcast_together(*indices))


def take_along_axis(x: Value, index: Value, axis: int, strict: bool = True) -> Value:
    """ONNX's GatherElements."""
    axis = views.positive_axis(axis, x.rank)
    along = [views.iota(size, other, index.rank) for other, size in enumerate(index.shape)]
    return gather(x, *along[:axis], index, *along[axis + 1 :], strict=strict)
