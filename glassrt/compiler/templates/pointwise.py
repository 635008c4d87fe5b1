"""The template for groups in which every element is computed on its own."""

from __future__ import annotations

import math
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir.ops.reductions import UnrolledReduce
from glassrt.ir.ops.views import Transpose
from glassrt.symbolic.indexing import unravel


@dataclass(frozen=True)
class PointwiseTactic(Tactic):
    """Tiles of rows x columns, where rows cover the axes before `split`."""

    columns: int
    rows: int = 1
    split: int = 0

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns} at axis {self.split}" if self.split else self.columns
        return f"tile {tile}, {self.warps} warps"


class PointwiseTemplate(Template):
    name = "pointwise"
    can_be_sliced = True

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        shape = [size_at(dim, sizes) for dim in self.group.shape]
        total = size_at(self.work(), sizes)
        # Enough programs to fill the GPU come first; then each thread takes up to 16 bytes.
        share = power_of_two_above(total // (4 * self.hardware.multiprocessors))
        ops = [node.op for node in self.group.nodes]
        windowed = any(isinstance(op, UnrolledReduce) for op in ops)
        most = 512 if windowed else 1024
        best = min(max(share, 128), most)
        choices = [
            (best, 4),
            (2 * best, 4),
            (best, 2),
            (best // 2, 2),
            (2 * best, 8),
            (4 * best, 8),
        ]
        flat = [PointwiseTactic(columns, warps=warps) for columns, warps in choices]
        if total <= 128:
            return flat[:1]
        split = max(axis for axis, size in enumerate(shape) if size > 1)
        if any(isinstance(op, Transpose) and op.perm[-1] != len(op.perm) - 1 for op in ops):
            # Square tiles let both the read and the write of a transpose use whole sectors.
            columns = min(power_of_two_above(shape[split]), 64)
            areas = [(2 * best, 4), (4 * best, 4), (best, 4)]
        elif windowed and shape[split] % 8 == 0:
            # A thread that takes several pixels of the same channels loads their weights once.
            columns = min(shape[split] & -shape[split], 64)
            areas = [(2 * best, 4), (4 * best, 4), (2 * best, 2), (8 * best, 4), (best, 4)]
        else:
            return flat
        tiled = [
            PointwiseTactic(columns, max(1, area // columns), split, warps=warps)
            for area, warps in areas
            if math.prod(shape[:split]) > 1
        ]
        return tiled[:1] + flat[:1] + tiled[1:] + flat[1:]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        outer, inner = self.group.shape[: tactic.split], self.group.shape[tactic.split :]
        height, width = sym.product(outer), sym.product(inner)
        if tactic.split:
            blocks = kernel.programs(
                sym.ceildiv(height, tactic.rows), sym.ceildiv(width, tactic.columns)
            )
            row = kernel.tile("row", blocks[0], tactic.rows, height, axis=0)
            column = kernel.tile("column", blocks[1], tactic.columns, width, axis=1)
        else:
            (block,) = kernel.programs(sym.ceildiv(width, tactic.columns))
            row, column = 0, kernel.tile("item", block, tactic.columns, width, axis=0, rank=1)
        kernel.position = unravel(row, outer) + unravel(column, inner)
        kernel.store_members(self.group.stores, row, column)
