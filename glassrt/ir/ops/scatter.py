"""Writing at computed positions. Updates that meet are applied in order, so results repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.assemble import concat, pad
from glassrt.ir.ops.compaction import selection_behind
from glassrt.ir.ops.effects import check
from glassrt.ir.ops.elementwise import cast, equal, pointwise, where
from glassrt.ir.ops.index_boxes import box_of
from glassrt.ir.ops.indexing import OUT_OF_RANGE, gather, valid_positions
from glassrt.ir.ops.sorting import sort
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


@dataclass(frozen=True)
class InPlace(Op):
    role = Role.OPAQUE
    in_place = True

    def infer(self, x: Value, updates: Value, *indices: Value) -> TensorType:
        if x.dtype != updates.dtype:
            raise ShapeError(f"cannot update {x} with {updates}")
        return x.type

    def simplify(self, x: Value, updates: Value, *indices: Value) -> Value | None:
        return x if updates.size == 0 else None


@dataclass(frozen=True)
class Scatter(InPlace):
    """A copy of x after x[i, j, ...] = updates. The index tensors have one shape.

    Strictness is as for Gather; otherwise updates that fall outside are dropped. Positions must
    be distinct, unless each keeps the `largest` of its int32 or int64 values.
    """

    strict: bool = True
    largest: bool = False

    def evaluate(self, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        inside = valid_positions(indices, x.shape, self.strict)
        result, positions = x.copy(), tuple(index[inside] for index in indices)
        if self.largest:
            np.maximum.at(result, positions, updates[inside])
        else:
            result[positions] = updates[inside]
        return result


@dataclass(frozen=True)
class ScatterFold(InPlace):
    """For each k in turn, x[rows[k]] = function(x[rows[k]], updates[order[k]]).

    x and updates are matrices, and `rows` is sorted. Rows outside x are dropped.
    """

    function: str

    @property
    def name(self) -> str:
        return f"scatter_{self.function}"

    def evaluate(
        self, x: np.ndarray, updates: np.ndarray, rows: np.ndarray, order: np.ndarray
    ) -> np.ndarray:
        inside = valid_positions([rows], x.shape, strict=False)
        result, fold = x.copy(), FUNCTIONS[self.function].numpy
        assert isinstance(fold, np.ufunc)
        fold.at(result, rows[inside], updates[order[inside]])
        return result


def scatter(x: Value, updates: Value, *indices: Value, strict: bool = True) -> Value:
    """For positions that are known to be distinct."""
    positions = views.broadcast_together(*indices)
    updates = views.broadcast_to(updates, positions[0].shape + x.shape[len(indices) :])
    return apply(Scatter(strict), x, updates, *positions)


def scatter_in_order(
    x: Value, updates: Value, *indices: Value, function: str | None = None
) -> Value:
    """For positions that may repeat: the last update wins, or `function` folds them all in.

    It is add, mul, minimum or maximum. Negative indices count from the end, and one out of range
    fails the run.
    """
    if len(indices) > x.rank or not all(dtypes.is_integer(index.dtype) for index in indices):
        raise ShapeError(f"{list(indices)} cannot index {x}")
    sizes, inner = x.shape[: len(indices)], x.shape[len(indices) :]
    if not function and (pulled := _without_scatter(x, updates, indices)) is not None:
        return pulled
    rows = _flat_positions(indices, sizes)
    count, width = rows.size, sym.product(inner)
    updates = views.reshape(views.broadcast_to(updates, rows.shape + inner), (count, width))
    matrix, rows = views.reshape(x, (sym.product(sizes), width)), views.reshape(rows, (count,))

    if count == 1 or (rows.array is not None and np.unique(rows.array).size == count):
        if function:
            updates = pointwise(function, gather(matrix, rows, strict=False), updates)
        result = scatter(matrix, updates, rows, strict=False)
    elif function:
        result = apply(ScatterFold(function), matrix, updates, *sort(rows))
    else:
        result = scatter(matrix, updates, _last_only(rows, matrix.shape[0]), strict=False)
    return views.reshape(result, x.shape)


def _without_scatter(x: Value, updates: Value, indices: Sequence[Value]) -> Value | None:
    """Where each element of the result can find its own update, so that the work fuses."""
    if x.dtype != updates.dtype or dtypes.is_narrow(x.dtype):
        return None
    sizes, inner = x.shape[: len(indices)], x.shape[len(indices) :]
    indices = views.broadcast_together(*indices)
    updates = views.broadcast_to(updates, indices[0].shape + inner)
    if (flat := selection_behind(indices, sizes)) is not None:
        slots = views.reshape(flat.inputs[0], sizes)
        chosen = views.reshape(slots, sizes + (1,) * len(inner)) >= 0
        return where(chosen, gather(updates, slots, strict=False), x)
    if (box := box_of(indices, sizes)) is None:
        return None
    shape, before = (*box.lengths, *inner), (*box.starts, *[0] * len(inner))
    updates = views.reshape(updates, shape)
    for axis, (start, step) in enumerate(zip(box.starts, box.steps)):
        if step > 1:
            is_phase = views.with_dim(shape, axis, step * shape[axis]) == x.shape
            return _with_phase(x, updates, axis, start, step) if is_phase else None
    after = [whole - start - part for whole, start, part in zip(x.shape, before, shape)]
    narrow = [1 if part == whole else part for part, whole in zip(shape, x.shape)]
    inside = pad(views.full(narrow, True, dtypes.BOOL), before, after, False)
    return where(inside, pad(updates, before, after), x)


def _with_phase(x: Value, updates: Value, axis: int, start: Dim, step: int) -> Value:
    """x[start::step] = updates along an axis. Once all phases are written, that is their stack."""
    if isinstance(turn := updates.op, views.Transpose):  # an exporter's, to bring the axis first
        back = views.transpose(x, views.inverse(turn.perm))
        result = _with_phase(back, updates.inputs[0], turn.perm[axis], start, step)
        return views.transpose(result, turn.perm)
    updates = views.unsqueeze(updates, axis + 1)
    phases = views.reshape(x, views.with_dim(updates.shape, axis + 1, step))
    before = views.slice_axis(phases, axis + 1, 0, start)
    after = views.slice_axis(phases, axis + 1, start + 1, step - start - 1)
    return views.reshape(concat([before, updates, after], axis + 1), x.shape)


def _flat_positions(indices: Sequence[Value], sizes: Sequence[Dim]) -> Value:
    flat, valid = views.full((), 0, dtypes.INT64), views.full((), True, dtypes.BOOL)
    for index, size in zip(indices, sizes):
        index = cast(index, dtypes.INT64)
        valid = valid & (index >= -size) & (index < size)
        flat = flat * size + where(index < 0, index + size, index)
    check(valid, OUT_OF_RANGE)
    return flat


def _last_only(rows: Value, size: Dim) -> Value:
    """`rows`, with -1 for each that comes again later."""
    dtype = dtypes.INT32 if sym.span(rows.size)[1] < 1 << 31 else dtypes.INT64
    order = cast(views.iota(rows.size), dtype)
    last = apply(Scatter(strict=False, largest=True), views.full([size], 0, dtype), order, rows)
    return where(equal(gather(last, rows, strict=False), order), rows, -1)
