"""Finds the accesses that TMA can do: whole tiles of a plain matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Value
from glassrt.ir.graph import on_device
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.ops.state import buffer_of
from glassrt.ir.ops.views import View, with_dim
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Source
from glassrt.symbolic.indexing import Index, Within, ravel

_ALIGNMENT = 16
_MOST_ELEMENTS = (1 << 31) - 1  # from one row to the next


@dataclass(frozen=True)
class Matrix:
    """Rows of consecutive elements inside a stored value."""

    value: Value
    offset: Dim
    rows: Dim
    columns: Dim
    stride: Dim

    @property
    def limits(self) -> list[Dim]:
        """The driver describes the matrix only if each is at least 0. Rows may not overlap."""
        return [self.stride - self.columns, _MOST_ELEMENTS - self.stride]


@dataclass(frozen=True)
class Descriptor:
    matrix: Matrix
    tile: tuple[int, int]
    element: str  # as a kernel's signature spells it


class _NotPlain(Exception):
    pass


class _Locator:
    """A Reader that follows views to the one load behind them, and accepts nothing else."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.found: tuple[Value, Index]

    def read(self, value: Value, index: Index, *conditions: Within) -> Element:
        if conditions:
            raise _NotPlain
        while value not in self.group.reads:
            value, index = _behind(value, index)
        self.found = value, index
        return Element("", value.dtype, zero_outside=True)


def _behind(value: Value, index: Index) -> tuple[Value, Index]:
    op = value.op
    if isinstance(op, View):
        return value.inputs[0], op.source_index(value.inputs[0], index)
    if _widens(value):
        return value.inputs[0], index
    if isinstance(op, Concat):
        position = index[op.axis]
        for piece in value.inputs:
            size = piece.shape[op.axis]
            if sym.provably_le(0, position) and sym.provably_le(position + 1, size):
                return piece, with_dim(index, op.axis, position)
            position -= size
    raise _NotPlain


def _widens(value: Value) -> bool:
    from_half = isinstance(value.op, Cast) and value.inputs[0].dtype in dtypes.HALVES
    return from_half and value.dtype == dtypes.FLOAT32


def located(group: Group, read: Callable[[Any], object]) -> tuple[Value, Index] | None:
    """The one load that `read` comes to, which takes a Reader."""
    locator = _Locator(group)
    try:
        read(locator)
    except _NotPlain:
        return None
    return locator.found


def operand_matrix(
    group: Group,
    precision: Precision,
    read: Callable[[Any, Dim, Dim], object],
    rows: Dim,
    columns: Dim,
    dtype: DType | None = None,
) -> Matrix | None:
    """An operand of the group's product, if TMA can load it as tensor cores take it.

    `read` takes a Reader, a row and a column.
    """

    def locate(row: Dim, column: Dim) -> tuple[Value, Index]:
        locator = _Locator(group)
        read(locator, row, column)
        return locator.found

    try:
        matrix = matrix_at(locate, rows, columns)
    except _NotPlain:
        return None
    dtype = dtype or precision.operand_type(group.root)
    fits = matrix and precision.storage(matrix.value) == dtype and can_describe(matrix, dtype)
    return matrix if fits else None


def matrix_at(
    locate: Callable[[Dim, Dim], tuple[Value, Index]], rows: Dim, columns: Dim
) -> Matrix | None:
    row, column = (
        sym.Symbol(name, Source.INDEX, 0, size - 1, 0)
        for name, size in (("row", rows), ("column", columns))
    )
    value, index = locate(row.expr, column.expr)
    if buffer_of(value) is not value:  # only the writer knows where new state goes
        return None
    offset = ravel(index, value.shape)
    start = sym.substitute(offset, {row: 0, column: 0})
    stride = sym.exact_quotient(offset - start - column.expr, row.expr)
    if stride is None or any(s.source is Source.INDEX for s in sym.symbols_in(stride)):
        return None
    return Matrix(value, start, rows, columns, stride)


def can_describe(matrix: Matrix, dtype: DType) -> bool:
    """Limits that only the shapes of a run can settle are left to the kernel's guard."""
    sizes = (matrix.offset, matrix.stride, matrix.columns)
    if on_device(matrix.rows, *sizes) or 0 in (matrix.rows, matrix.columns):
        return False
    if not sym.provably_le(0, matrix.stride) or any(sym.span(x)[1] < 0 for x in matrix.limits):
        return False
    return all(sym.modulo(size * dtype.itemsize, _ALIGNMENT) == 0 for size in sizes)
