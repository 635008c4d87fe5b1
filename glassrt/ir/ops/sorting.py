"""Stable sorting, as a few rounds that each merge many sorted runs. NaN is the largest key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import cast, copy
from glassrt.support import dtypes
from glassrt.symbolic import Dim

_FIRST_SPAN = 256  # each key is compared with this many others
_WAYS = 16  # runs merged in each later round
# Rows with no bound get the rounds for this length. Longer ones make the last round slower.
_UNBOUNDED_LENGTH = 1 << 20


@dataclass(frozen=True)
class MergeRuns(Op):
    """Sorts each `span` of keys [rows, n], and keeps the first `keep` of it, `length` in all.

    Every `run` keys are sorted already. With no span, the whole row is one. The results are the
    keys and their positions, which a second operand carries over from an earlier round.
    """

    role = Role.OPAQUE
    name = "sort"
    run: int
    span: int | None
    keep: Dim
    length: Dim
    descending: bool

    def infer(self, keys: Value, *positions: Value) -> list[TensorType]:
        shape = (keys.shape[0], self.length)
        return [TensorType(keys.dtype, shape), TensorType(dtypes.INT64, shape)]

    def evaluate(self, keys: np.ndarray, *positions: np.ndarray) -> list[np.ndarray]:
        rows, count = keys.shape
        span = self.span or count + 1
        spans, whole = count // span, count // span * span
        order = self._first_in_order(keys[:, :whole].reshape(rows, spans, span))
        order = order + np.arange(0, whole, span)[:, None]
        rest = self._first_in_order(keys[:, whole:]) + whole
        order = np.concatenate([order.reshape(rows, spans * order.shape[-1]), rest], 1)
        moved = [np.take_along_axis(x, order, 1) for x in (keys, *positions)]
        return moved if positions else [*moved, order]

    def _first_in_order(self, keys: np.ndarray) -> np.ndarray:
        keep: Any = self.keep
        if not self.descending:
            return np.argsort(keys, kind="stable")[..., :keep]
        backwards = np.argsort(keys[..., ::-1], kind="stable")
        return keys.shape[-1] - 1 - backwards[..., ::-1][..., :keep]


def sort(
    x: Value, axis: int = -1, descending: bool = False, count: Dim | None = None
) -> tuple[Value, Value]:
    """The first `count` elements in order, and their positions. Ties go to the lower position.

    The caller sees to it that there are that many.
    """
    moved = views.move_axis(x, axis, -1)
    *outer, length = moved.shape
    count = length if count is None else count
    if x.size == 0 or count == 0 or length == 1:
        shape = (*outer, count)
        results = [views.slice_axis(moved, -1, 0, count), views.full(shape, 0, dtypes.INT64)]
    else:
        keys = views.reshape(moved, (sym.product(outer), length))
        keys = cast(keys, dtypes.UINT8) if x.dtype == dtypes.BOOL else keys
        results = [views.reshape(v, (*outer, count)) for v in _sort_rows(keys, count, descending)]
    values, positions = (views.move_axis(value, -1, axis) for value in results)
    return cast(values, x.dtype), positions


def _sort_rows(keys: Value, count: Dim, descending: bool) -> list[Value]:
    length = keys.shape[1]
    longest = min(sym.span(length)[1], max(_UNBOUNDED_LENGTH, sym.hint(length)))
    # Each key is read many times, and must compare the same way every time.
    operands: tuple[Value, ...] = (keys if keys.array is not None else copy(keys),)
    run, span, covered = 1, _FIRST_SPAN, _FIRST_SPAN
    while covered < longest:
        keep = min(count, span) if isinstance(count, int) else span
        if keep < span:
            spans, rest = sym.divide(length, span)
            length = spans * keep + sym.minimum(rest, keep)
        operands = apply_many(MergeRuns(run, span, keep, length, descending), *operands)
        run, span, covered = keep, keep * _WAYS, covered * _WAYS
    return list(apply_many(MergeRuns(run, None, count, count, descending), *operands))
