"""Gathers a convolution's moments in the epilogue of Hopper's kernel. See moments.cuh."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from glassrt import symbolic as sym
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.fusion.placement import Placement
from glassrt.compiler.templates.hopper.epilogue import Accumulator, Epilogue
from glassrt.compiler.templates.hopper.matmul_tactics import HopperMatmulTactic
from glassrt.ir import Value
from glassrt.ir.ops.moments import PIXELS_PER_SLOT
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim


class EpilogueWithMoments(Epilogue):
    """Each warp leaves notes in shared memory, behind the ring. A thread then totals a column."""

    def __init__(
        self,
        kernel: CudaWriter,
        tile: Accumulator,
        tactic: HopperMatmulTactic,
        row_tile: Dim,
        moments: Value,
    ) -> None:
        super().__init__(kernel, tile)
        self.tactic, self.row_tile, self.moments = tactic, row_tile, moments

    def write(self, stores: list[Value]) -> None:
        kernel, tactic = self.kernel, self.tactic
        pixels = sym.product(self.group.shape[1:-1])
        kernel.guard.append(-sym.modulo(pixels, tactic.m))  # no tile may span two images
        warps = 4 if tactic.pingpong else 4 * tactic.groups
        kernel.line("float2* const notes = (float2*)(shared + Operands::BYTES);")
        kernel.line(f"const int team = warp / {warps};")
        super().write([value for value in stores if value is not self.moments])

        kernel.line(f"sync_tile<{warps}>(team);")
        threads = 32 * warps
        with kernel.block(f"for (int at = threadIdx.x % {threads}; at < TILE_N; at += {threads})"):
            total = f"total_moments<{warps}, {16 * tactic.blocks}, TILE_N>"
            kernel.line(f"const double2 both = {total}(notes + team * {warps} * TILE_N + at);")
            column = self.tile.column_tile * tactic.n + kernel.variable("at", tactic.n)
            channel = kernel.inside("channel", column, self.tile.width)
            images, slots = self.moments.shape[:2]
            for spare in range(tactic.m // PIXELS_PER_SLOT):
                place = self.row_tile * (tactic.m // PIXELS_PER_SLOT) + spare
                slot = kernel.inside(kernel.fresh("slot"), place, images * slots)
                for which, code in enumerate(("0.0", "0.0") if spare else ("both.x", "both.y")):
                    index = (*sym.divide(slot, slots), which, channel)
                    kernel.store(self.moments, index, Element(code, dtypes.FLOAT64), slot, channel)
        kernel.line(f"sync_tile<{warps}>(team);")

    @contextlib.contextmanager
    def _parts(self, count: int) -> Iterator[Dim]:
        with super()._parts(count) as part:
            self.kernel.line("float observed[2 * BLOCKS][8];")
            yield part
            self.kernel.line("note_moments(notes + warp * TILE_N + 32 * part, observed, lane);")

    def _store(self, stores: dict[Value, list[Placement]], row: Dim, column: Dim) -> None:
        super()._store(stores, row, column)
        element = self.kernel.member(self.moments.inputs[0])
        observed = self.kernel.call("convert", dtypes.FLOAT32, element)
        self.kernel.line(f"observed[2 * block + r][e] = {observed.code};")
