"""Ops on the tensors that a context keeps between runs. Each is an input of the graph.

A run that fails leaves them as they were. Rows are appended beyond the length, which moves only
at the end, and all other new values wait for that end too.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.caches import write_rows
from glassrt.ir.ops.elementwise import Copy
from glassrt.ir.ops.views import View, with_dim
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Shape, Symbol
from glassrt.symbolic.indexing import Index, project


@dataclass(frozen=True)
class OpenState(Op):
    """Gives each length's symbol the value of an operand, and fails the run unless `holds`.

    The gate's symbol then says whether the run goes on. Unlike the status, it cannot change later.
    """

    role = Role.OPAQUE
    foldable = False
    lengths: tuple[Symbol, ...]
    gate: Symbol
    holds: tuple[Dim, ...] = ()

    @property
    def name(self) -> str:
        return "open_state"

    @property
    def defined(self) -> tuple[Symbol, ...]:
        return *self.lengths, self.gate

    def infer(self, *lengths: Value) -> list[TensorType]:
        return [TensorType(dtypes.INT64, ())] * len(self.defined)


@dataclass(frozen=True)
class Commit(Op):
    """Takes new values and then as many kept tensors, and copies each into the other's corner."""

    role = Role.OPAQUE
    foldable = False

    def infer(self, *operands: Value) -> list[TensorType]:
        return [new.type for new in operands[: len(operands) // 2]]

    @staticmethod
    def pairs(node: Node) -> list[tuple[Value, Value]]:
        return list(zip(node.inputs, node.inputs[len(node.outputs) :]))


@dataclass(frozen=True)
class WriteRows(Copy):
    """A copy whose buffer is a part of its second operand, a kept tensor, from `starts` on.

    A third operand moves each sequence on along `axis`, as Insert's offsets do.
    """

    moves_elements = True
    starts: Shape
    axis: int
    wraps: bool = False

    @property
    def name(self) -> str:
        return "write_rows"

    def infer(self, rows: Value, kept: Value, *offsets: Value) -> TensorType:
        return rows.type

    def evaluate(self, rows: np.ndarray, kept: np.ndarray, *offsets: np.ndarray) -> np.ndarray:
        if offsets:
            write_rows(kept, rows, offsets[0], self.axis, self.wraps)
        else:
            kept[tuple(slice(at, at + n) for at, n in zip(self.starts, rows.shape))] = rows
        return rows

    def destination(self, reader: Reader, node: Node, index: Index) -> Index:
        _, kept, *offsets = node.inputs
        if not offsets:
            return tuple(at + start for at, start in zip(index, self.starts))
        room = kept.shape[self.axis]
        first = reader.read(offsets[0], project(index, offsets[0].shape))
        row = reader.call("add", dtypes.INT64, first, reader.integer(index[self.axis]))
        if self.wraps:
            row = reader.call("mod", dtypes.INT64, row, reader.integer(room))
        return with_dim(index, self.axis, reader.as_index(row, room).position)


@dataclass(frozen=True)
class ReadState(View):
    """The corner of a kept tensor, once the WriteRows among its other operands are done."""

    shape: Shape

    @property
    def name(self) -> str:
        return "read_state"

    def infer(self, kept: Value, *written: Value) -> TensorType:
        return TensorType(kept.dtype, self.shape)

    def evaluate(self, kept: np.ndarray, *written: np.ndarray) -> np.ndarray:
        return kept[tuple(map(slice, sym.fixed(self.shape)))]

    def source_index(self, x: Value, index: Index) -> Index:
        return index

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        return reader.read(node.inputs[0], index)


def buffer_of(value: Value) -> Value:
    """The value in whose buffer it is stored: a kept tensor, or else itself."""
    if isinstance(value.op, Commit):
        return Commit.pairs(value.node)[value.node.outputs.index(value)][1]
    return value.inputs[1] if isinstance(value.op, WriteRows) else value
