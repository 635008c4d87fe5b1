"""Proves that an index computed from positions, such as row*length + column, stays in its row."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

from glassrt import symbolic as sym
from glassrt.ir import Value
from glassrt.ir.apply import Dims
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import Cast, Copy, Elementwise
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Expr, Source, Symbol
from glassrt.symbolic.indexing import Index, project

_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "less": sym.less,
    "where": sym.select,
}
_EXACT_TYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL)
_MOST_STEPS = 200  # exporters' index arithmetic takes about ten


class _NoFormula(Exception):
    pass


def stays_in_its_row(index: Value, axis: int, batch: Expr, stride: Dim) -> bool:
    """Whether each element is stride*r + k, where r is its row along `axis`, and k lies below
    `stride` and depends on neither r nor the batch's size."""
    inner = sym.exact_quotient(index.shape[axis], batch)
    if inner is None:
        return False
    row = _position("row", batch)
    at = [_position(f"axis{number}", size) for number, size in enumerate(index.shape)]
    at[axis] = row * inner + _position("inner", inner)
    moving = sym.symbols_in(row, batch)
    try:
        offset = _Formulas(moving).element(index, tuple(at)) - row * stride
    except _NoFormula:
        return False
    free = sym.symbols_in(offset).isdisjoint(moving)
    return free and sym.provably_le(0, offset) and sym.provably_le(offset + 1, stride)


def _position(name: str, size: Dim) -> Dim:
    return 0 if size == 1 else sym.symbol(name, Source.INDEX, 0, size - 1)


class _Formulas:
    def __init__(self, moving: frozenset[Symbol]) -> None:
        self._moving = moving  # a constant that is read at these is no longer one for all rows
        self._steps = itertools.count()

    def element(self, value: Value, at: Index) -> Dim:
        op, step = value.op, next(self._steps)
        if step > _MOST_STEPS or value.dtype not in _EXACT_TYPES:
            raise _NoFormula
        if value.array is not None and value.array.size:
            low, high = int(value.array.min()), int(value.array.max())
            if low == high:
                return low
            if sym.symbols_in(*at).isdisjoint(self._moving):
                return sym.symbol(f"constant{step}", Source.INDEX, low, high)
        elif isinstance(op, views.Iota):
            return at[0]
        elif isinstance(op, Dims) and len(op.items) == 1:
            return op.items[0]
        elif isinstance(op, views.View):
            return self.element(value.inputs[0], op.source_index(value.inputs[0], at))
        elif isinstance(op, Copy | Cast) and value.dtype != dtypes.BOOL:
            return self.element(value.inputs[0], at)
        elif isinstance(op, Elementwise) and op.function in _FUNCTIONS:
            operands = [self.element(x, project(at, x.shape)) for x in value.inputs]
            return _FUNCTIONS[op.function](*operands)
        raise _NoFormula
