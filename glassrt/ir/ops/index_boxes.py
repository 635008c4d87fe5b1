"""Recognizes index tensors that only count through a box, as exporters write x[:, a:b:c] = y."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import Value
from glassrt.ir.number_limits import is_data
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.views import Iota, View
from glassrt.ir.small_tensors import INTEGER_RULES
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Source
from glassrt.symbolic.indexing import Index, project

_DEEPEST = 10  # ops between an index tensor and the ranges that it is made from
_LARGEST_SEARCHED = 1 << 22  # elements of a constant


class Box(NamedTuple):
    starts: list[Dim]
    lengths: list[Dim]
    steps: list[int]


def box_of(indices: Sequence[Value], shape: Sequence[Dim]) -> Box | None:
    """The box inside `shape` that indices of one shape go through in row-major order, if any."""
    own = indices[0].shape
    position = tuple(
        0 if size == 1 else sym.symbol(f"axis{axis}", Source.INDEX, 0, size - 1)
        for axis, size in enumerate(own)
    )
    unused = [(at, size) for at, size in zip(position, own) if size != 1]
    box = Box([], [], [])
    for index, size in zip(indices, shape):
        start = _formula(index, position, _DEEPEST)
        length: Dim = 1
        step: Dim = 1
        if start is not None and _moves(start) and unused:
            at, length = unused.pop(0)
            step = sym.substitute(start, dict.fromkeys(sym.symbols_in(at), at + 1)) - start
            start -= step * at
        if start is None or _moves(start) or not isinstance(step, int) or step < 1:
            return None
        reach = step * (length - 1) + 1
        if sym.provably_le(start + reach, 0) and start != 0:
            start += size
        if not (sym.provably_le(0, start) and sym.provably_le(start + reach, size)):
            return None
        box.starts.append(start)
        box.lengths.append(length)
        box.steps.append(step)
    return None if unused else box


def _moves(dim: Dim) -> bool:
    return any(symbol.source is Source.INDEX for symbol in sym.symbols_in(dim))


def _formula(x: Value, index: Index, depth: int) -> Dim | None:
    if x.array is not None:
        return _progression(x.array, index)
    if isinstance(x.op, Iota):
        return index[0]
    if depth == 0 or x.dtype != dtypes.INT64:
        return None
    if x.symbolic is not None and x.size == 1:
        return None if is_data(x.symbolic.item()) else x.symbolic.item()
    if isinstance(x.op, View):
        return _formula(x.inputs[0], x.op.source_index(x.inputs[0], index), depth - 1)
    if is_function(x, "add", "sub", "mul"):
        a, b = (_formula(y, project(index, y.shape), depth - 1) for y in x.inputs)
        return None if a is None or b is None else INTEGER_RULES[x.op.name](a, b)
    return None


def _progression(array: np.ndarray, index: Index) -> Dim | None:
    """For a constant that is the same everywhere, or counts in even steps along one axis."""
    if not 0 < array.size <= _LARGEST_SEARCHED:
        return None
    array = np.asarray(array)
    first = int(array.flat[0])
    offsets = array.astype(np.int64) - first
    if not offsets.any():
        return first
    for counts, at in zip(np.ix_(*map(range, array.shape)), index):
        step = int(offsets.flat[-1]) // max(1, counts.size - 1)
        if (offsets == step * counts).all():
            return first + step * at
    return None
