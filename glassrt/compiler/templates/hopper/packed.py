"""Hopper's matmul of a few rows, for weights that it unpacks in registers."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.cuda.module import source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Sizes
from glassrt.compiler.templates.hopper.epilogue import VECTOR
from glassrt.compiler.templates.hopper.few_rows import MANY_WEIGHTS, HopperFewRows, Shapes
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.compiler.templates.packed_tiles import (
    SIGN,
    folded_zero,
    integer_field,
    times_gains,
    work_type,
)
from glassrt.ir.codes import WORD_BITS, is_whole
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, project


class HopperPackedRows(HopperFewRows):
    STAGED_SHAPES: ClassVar[Shapes] = [
        *((1, 8, 4, 3), (1, 8, 4, 0), (1, 8, 7, 2), (1, 16, 2, 2)),
        *((1, 16, 7, 0), (1, 8, 2, 4)),
    ]
    SHAPES: ClassVar[Shapes] = [(2, 8, 2, 0), (2, 16, 2, 0), (4, 8, 2, 0), (4, 8, 1, 0)]

    def __init__(
        self, template: PackedMatmulTemplate, norm: NormedOperandTemplate | None = None
    ) -> None:
        super().__init__(template, norm)
        self.unpack, self.packed, self.fields = (
            template.unpack,
            template.packed,
            template.unpack.fields,
        )
        self.spans = sym.hint(self.packed.words.shape[-1]) // VECTOR

    @property
    def takes_weights(self) -> bool:
        template, op, packed = self.template, self.unpack, self.packed
        one_scale = op.block % (VECTOR * op.fields) == 0 or op.block >= op.length  # for a span
        halves = work_type(template.precision, template.dtype, packed.zeros, packed.scales)
        plain = op.run == VECTOR and packed.column_gains.scalar == 1
        return plain and one_scale and halves == dtypes.FLOAT16

    def leads(self, sizes: Sizes) -> bool:
        return sym.hint(self.template.b.size) >= MANY_WEIGHTS

    def write_unpacking(self, kernel: CudaWriter) -> str:
        zero = folded_zero(self.unpack, self.packed)
        lines = [
            f"if (field == {n}) pair = {self._steps(n, zero or 0)};" for n in range(self.fields)
        ]
        if zero is None:
            lines.append("pair = subtract(pair, twice(span.zero));")
        if self.packed.scales.scalar != 1:
            lines.append("pair = multiply(pair, twice(span.scale));")
        kernel.holes["unpack"] = lines
        return source_file(__package__, "packed.cuh") + "using Word = u16;"

    def write_span(self, kernel: CudaWriter, slot: int, column: Dim, span: Dim) -> None:
        op, packed, row = self.unpack, self.packed, self._row_of(column)
        with kernel.vector(f"word{slot}", span, VECTOR, self.spans * VECTOR) as word:
            code = kernel.read(packed.words, (*row, word), Within(span, 0, self.spans)).code
            kernel.line(f"words[{slot}][e] = {code};")
        block = sym.floordiv(span * VECTOR * op.fields, op.block)
        for name, table in (("zero", packed.zeros), ("scale", packed.scales)):
            entry = kernel.read(table, project((*row, block), table.shape))
            entry = kernel.call("convert", dtypes.FLOAT16, entry)
            kernel.line(f"weights[c][t][{slot}].{name} = {entry.code};")

    def total(self, kernel: CudaWriter, sums: Element, column: Dim) -> Element:
        return times_gains(kernel, sums, self.packed.row_gains, (*self._row_of(column), 0))

    def _row_of(self, column: Dim) -> Index:
        return (*[0] * (self.template.b.rank - 2), column)

    def _steps(self, field: int, zero: int) -> str:
        """The codes' numbers, less a zero point."""
        op, bits = self.unpack, self.unpack.bits
        if is_whole(op.kind):
            right, mask, base, offset = integer_field(op, field)
            moved = f"move_bits(pair, {right}, {mask:#x}, {base * 0x10001:#x})"
            return f"subtract({moved}, {_twice(offset + zero)})"
        shift, factor = op.as_float16()
        sign = f"move_bits(pair, {(field + 1) * bits - WORD_BITS}, {SIGN:#x}, 0)"
        mask = ((1 << bits - 1) - 1) << shift
        moved = f"move_bits(pair, {field * bits - shift}, {mask:#x}, {sign})"
        return f"multiply({moved}, {_twice(factor)})"


def _twice(number: float) -> str:
    return hex(int(np.float16(number).view(np.uint16)) * 0x10001)
