"""Layers that multiply matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, member, text
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import MatrixOperation

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer


class IMatrixMultiplyLayer(ILayer):
    _kind = LayerType.MATRIX_MULTIPLY
    op0 = Attribute(member(MatrixOperation))
    op1 = Attribute(member(MatrixOperation))

    def _write(self, w: Writer, a: Operand, b: Operand) -> Operand:
        matrices, vector_axes = [], []
        for x, op, outer in zip(w.same_type(a, b), (self.op0, self.op1), (-2, -1)):
            is_vector = op == MatrixOperation.VECTOR
            require(x.rank - w.batch >= 2 - is_vector, f"{x} has too few axes for {op}")
            if is_vector:
                x = x.unsqueeze(outer)
                vector_axes.append(outer)
            matrices.append(x.move(-1, -2) if op == MatrixOperation.TRANSPOSE else x)
        left, right = matrices
        require(left.rank == right.rank, f"{a} and {b} differ in their number of batch axes")
        return w.op("MatMul", left, right).squeeze(*vector_axes)


class IEinsumLayer(ILayer):
    _kind = LayerType.EINSUM
    _needs_explicit_batch = True
    equation = Attribute(text)

    def _write(self, w: Writer, *inputs: Operand) -> Operand:
        return w.op("Einsum", *w.same_type(*inputs), equation=self.equation)
