"""The kernel after a library's call. It reads the sums in FP32, and does the rest of the group."""

from __future__ import annotations

from functools import partial

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Tactic, Template, power_of_two_above
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import Scratch
from glassrt.compiler.templates.product_tiles import sum_over_runs
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic.algebra import recombine
from glassrt.symbolic.indexing import ravel, unravel

SUMS = Scratch("workspace", dtypes.FLOAT32)
_TILE, _MOST_COLUMNS, _LEAST_COLUMNS = 2048, 256, 64


class FinishingTemplate(Template):
    name = "epilogue"

    def write(self, kernel: TritonWriter, tactic: Tactic) -> None:
        group, root = self.group, self.group.root.output
        height, width = sym.product(group.shape[:-1]), group.shape[-1]
        per_head, typical = group.head_width // group.sides, sym.hint(width)
        columns = max(typical & -typical, min(_LEAST_COLUMNS, power_of_two_above(typical)))
        columns = max(min(columns, _MOST_COLUMNS), per_head)
        rows = _TILE // columns
        blocks = kernel.programs(sym.ceildiv(height, rows), sym.ceildiv(width, columns))
        row = kernel.tile("row", blocks[0], rows, height, axis=0)
        column = kernel.tile("column", blocks[1], columns, width, axis=1)
        kernel.position = (*unravel(row, group.shape[:-1]), column)
        kernel.extents.add(root.size)
        inside = kernel.all_of(kernel.bounds_of(row, column))
        mask = f", mask={inside.text}, other=0" if inside else ""
        sums = []
        for side, placement in enumerate(group.members[root]):
            offset = recombine(ravel(group.index_at(placement, kernel.position), root.shape))
            address = f"{kernel.pointer(SUMS)} + ({kernel.format(offset).text})"
            kernel.line(f"sums{side} = tl.load({address}{mask})")
            sums.append(Element(f"sums{side}", dtypes.FLOAT32, 0b11))
        kernel.provide(*sums)
        kernel.sum_over_head = partial(sum_over_runs, kernel, rows, columns, per_head)
        kernel.store_members(group.stores, row, column)


class DutyTemplate(Template):
    """For a group that the library finishes, in a step that has a Duty."""

    name = "status"

    def write(self, kernel: TritonWriter, tactic: Tactic) -> None:
        kernel.programs(1)
