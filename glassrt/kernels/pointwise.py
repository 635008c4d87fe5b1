"""The template for groups in which every element is computed on its own."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.ir.ops.reductions import UnrolledReduce
from glassrt.ir.ops.views import Transpose
from glassrt.kernels.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.kernels.writer import KernelWriter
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

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        shape = [size_at(dim, sizes) for dim in self.group.shape]
        total = size_at(self.work(), sizes)
        # Enough programs to fill the GPU come first; then each thread takes up to 16 bytes.
        share = power_of_two_above(total // (4 * self.hardware.multiprocessors))
        ops = [node.op for node in self.group.nodes]
        most = 512 if any(isinstance(op, UnrolledReduce) for op in ops) else 1024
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
        if not any(isinstance(op, Transpose) and op.perm[-1] != len(op.perm) - 1 for op in ops):
            return flat
        # Square tiles let both the read and the write of a transpose use whole sectors.
        split = max(axis for axis, size in enumerate(shape) if size > 1)
        columns = min(power_of_two_above(shape[split]), 64)
        tiles = [
            (max(1, size // columns), min(columns, size)) for size in (2 * best, 4 * best, best)
        ]
        square = [PointwiseTactic(c, rows, split) for rows, c in tiles if split]
        return square[:2] + flat[:2] + square[2:] + flat[2:]

    def write(self, kernel: KernelWriter, tactic: PointwiseTactic) -> None:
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
