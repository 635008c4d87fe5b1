"""A node that code from outside computes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.elementwise import Pointwise
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.symbolic.indexing import Index


@dataclass(frozen=True, eq=False)
class ExternalCall(Op):
    """That code reads its operands' buffers as they are, so precision must not narrow them."""

    role = Role.OPAQUE
    foldable = False
    types: tuple[TensorType, ...]

    def infer(self, *inputs: Value) -> list[TensorType]:
        return list(self.types)


@dataclass(frozen=True)
class Watch(Pointwise):
    """Passes its operand on. If that is not finite, an FP16 result of the source overflowed."""

    source: str  # a node's name

    def infer(self, x: Value) -> TensorType:
        return x.type

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        x = reader.read(node.inputs[0], index)
        size, infinity = reader.call("abs", x.dtype, x), reader.literal(np.inf, dtypes.FLOAT32)
        finite = reader.call("less", dtypes.BOOL, size, infinity)
        reader.report(reader.call("not", dtypes.BOOL, finite), index, node, "")
        return x
