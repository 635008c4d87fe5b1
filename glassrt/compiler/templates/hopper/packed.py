"""Hopper's matmul of a few rows with packed weights. The kernel is packed.cu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.hopper.epilogue import VECTOR, has_known_sizes
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.compiler.templates.packed_tiles import (
    SIGN,
    folded_zero,
    integer_field,
    times_gains,
    work_type,
)
from glassrt.ir.codes import WORD_BITS, is_whole
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, project

_MOST_ROWS = 16
_MANY_WEIGHTS = 1 << 22  # fewer take no longer than a launch, in any kernel


@dataclass(frozen=True)
class FewRowsTactic(Tactic):
    portable = False
    rows: int
    columns: int
    chunks: int  # of four spans, which a warp loads together

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns}"
        return f"Hopper few rows, tile {tile}, {self.warps} warps, {self.chunks} loads ahead"


class HopperPackedMatmul:
    """A source of candidates for a packed matmul's group."""

    tactic_type: ClassVar[type[Tactic]] = FewRowsTactic

    def __init__(self, template: PackedMatmulTemplate) -> None:
        self.template, self.group, self.sizes = template, template.group, template.sizes
        self.unpack, self.packed = template.unpack, template.packed
        self.spans = sym.hint(self.packed.words.shape[-1]) // VECTOR
        self.positions = sym.hint(self.sizes.n) // self.group.sides
        self._batch = (0,) * (template.b.rank - 2)

    @property
    def applies(self) -> bool:
        template, op, packed = self.template, self.unpack, self.packed
        if type(template.op) is not MatMul or self.sizes.batch != 1 or self.group.head_width:
            return False
        one_scale = op.block % (VECTOR * op.fields) == 0 or op.block >= op.length  # for a span
        halves = work_type(template.precision, template.dtype, packed.zeros, packed.scales)
        plain = op.run == VECTOR and packed.column_gains.scalar == 1
        return plain and one_scale and halves == dtypes.FLOAT16 and has_known_sizes(self.group)

    def tactics(self, sizes: Sizes) -> list[FewRowsTactic]:
        rows = size_at(self.sizes.m, sizes)
        if rows > _MOST_ROWS or not self.applies:
            return []
        # Each block reads all of the rows, so more rows call for wider blocks.
        shapes = [(1, 8, 4), (1, 4, 4), (2, 8, 2), (1, 8, 2), (1, 16, 4), (2, 4, 2), (1, 8, 8)]
        if rows > 4:
            shapes = [(2, 8, 2), (2, 16, 2), (4, 8, 1), (4, 4, 1), (1, 8, 4), (4, 8, 2), (2, 8, 4)]
        found = []
        for tiles, warps, chunks in shapes:
            warps = min(warps, ceil_div(self.spans, 4))
            each = ceil_div(self.spans, 4 * warps)
            chunks = ceil_div(each, ceil_div(each, chunks))
            found.append(FewRowsTactic(8 * ceil_div(rows, 8), 16 * tiles, chunks, warps=warps))
        return list(dict.fromkeys(found))

    def leads(self, sizes: Sizes) -> bool:
        return sym.hint(self.template.b.size) >= _MANY_WEIGHTS

    def candidate(self, tactic: FewRowsTactic, state: State) -> Candidate:
        kernel = CudaWriter(self.group, self.template.precision, state)
        kernel.restricts_pointers = False  # no load may move above the wait
        column_blocks = ceil_div(self.positions, tactic.columns // self.group.sides)
        trips = ceil_div(self.spans, 4 * tactic.chunks * tactic.warps)
        spans = trips * 4 * tactic.chunks * tactic.warps
        zero = folded_zero(self.unpack, self.packed)

        module = CudaModule(self.template.name, source_file(__package__, "packed.cu"))
        module.definitions = [source_file(__package__, x) for x in ("hopper.cuh", "warp_mma.cuh")]
        module.constants = {
            "BITS": self.unpack.bits,
            "WARPS": tactic.warps,
            "CHUNKS": tactic.chunks,
            "TRIPS": trips,
            "TILES": tactic.columns // 16,
            "ROW_TILES": tactic.rows // 8,
            "SIDES": self.group.sides,
            "COLUMN_BLOCKS": column_blocks,
            "HAS_ZEROS": zero is None,
            "HAS_SCALES": self.packed.scales.scalar != 1,
        }
        module.sizes = {"rows": self.sizes.m}
        fields = range(self.unpack.fields)
        kernel.holes["unpack"] = [
            f"if (field == {n}) steps = {self._steps(n, zero or 0)};" for n in fields
        ]
        positions = column_blocks * tactic.columns // self.group.sides
        with kernel.hole("weights"):
            self._write_weights(kernel, tactic, spans, positions)
        with kernel.hole("rows"):
            self._write_rows(kernel, tactic, spans)
        with kernel.hole("epilogue"):
            self._write_epilogue(kernel, positions)
        blocks = column_blocks * sym.ceildiv(self.sizes.m, tactic.rows)
        kernel.extents.add(blocks)
        shared_bytes = 4 * tactic.warps * tactic.rows * (tactic.columns + 4)
        return module.candidate(kernel, tactic, blocks, shared_bytes)

    def _steps(self, field: int, zero: int) -> str:
        """As in packed_tiles.py."""
        op, bits = self.unpack, self.unpack.bits
        if is_whole(op.kind):
            right, mask, base, offset = integer_field(op, field)
            moved = f"move_bits(words, {right}, {mask:#x}, {base * 0x10001:#x})"
            return f"subtract({moved}, {_twice(offset + zero)})"
        shift, factor = op.as_float16()
        sign = f"move_bits(words, {(field + 1) * bits - WORD_BITS}, {SIGN:#x}, 0)"
        mask = ((1 << bits - 1) - 1) << shift
        moved = f"move_bits(words, {field * bits - shift}, {mask:#x}, {sign})"
        return f"multiply({moved}, {_twice(factor)})"

    def _row_of_weights(self, position: Dim, side: int) -> Index:
        return (*self._batch, self.group.column_at(position, side))

    def _write_weights(
        self, kernel: CudaWriter, tactic: FewRowsTactic, spans: int, positions: int
    ) -> None:
        op, packed, sides = self.unpack, self.packed, self.group.sides
        first = kernel.variable("first_position", positions - tactic.columns // sides + 1)
        first += kernel.variable("t", tactic.columns // 16) * (16 // sides) + kernel.variable(
            "g", 8
        )
        span = kernel.inside("stored_span", kernel.variable("span", spans), self.spans)
        block = sym.floordiv(span * VECTOR * op.fields, op.block)
        for lower in range(2):
            position = first if sides == 2 else first + 8 * lower
            position = kernel.inside(f"position{lower}", position, self.positions)
            row = self._row_of_weights(position, lower if sides == 2 else 0)
            with kernel.vector(f"word{lower}", span, VECTOR, self.spans * VECTOR) as word:
                code = kernel.read(packed.words, (*row, word), Within(span, 0, self.spans)).code
                kernel.line(f"words[{lower}][e] = {code};")
            for name, table in (("zero", packed.zeros), ("scale", packed.scales)):
                entry = kernel.read(table, project((*row, block), table.shape))
                entry = kernel.call("convert", dtypes.FLOAT16, entry)
                kernel.line(f"weights[c][t][{lower}].{name} = {entry.code};")

    def _write_rows(self, kernel: CudaWriter, tactic: FewRowsTactic, spans: int) -> None:
        template, fields, length = self.template, self.unpack.fields, self.unpack.length
        first = kernel.variable("first_row", self.sizes.m) + kernel.variable("g", 8)
        span = kernel.variable("span", spans)
        with kernel.unrolled("r", tactic.rows // 8) as r, kernel.unrolled("f", fields) as field:
            m = kernel.inside("m", first + 8 * r, self.sizes.m)
            with kernel.vector("k", span * fields + field, VECTOR, length) as k:
                inside = Within(m, 0, self.sizes.m), Within(k, 0, length)
                x = template.op.left(kernel, template.a, template.b, (0, m, k), *inside)
                x = kernel.call("convert", dtypes.FLOAT16, kernel.masked(x, 0, *inside))
                kernel.line(f"x[r][f][e] = {x.code};")

    def _write_epilogue(self, kernel: CudaWriter, positions: int) -> None:
        template, m = self.template, kernel.variable("row", self.sizes.m)
        n = kernel.inside("n", kernel.variable("position", positions), self.positions)
        totals = [
            times_gains(
                kernel,
                Element(f"total[{side}]", dtypes.FLOAT32),
                self.packed.row_gains,
                (*self._row_of_weights(n, side), 0),
            )
            for side in range(self.group.sides)
        ]
        kernel.move_to(template.op.result_index(template.a, template.b, (0, m, n)))
        kernel.provide(*totals)
        kernel.store_members(self.group.stores, m, n)


def _twice(number: float) -> str:
    return hex(int(np.float16(number).view(np.uint16)) * 0x10001)
