"""Hopper's attention for a short sequence at a small batch. The kernel is short_attention.cu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.hopper.decoding import MOST_ROWS, HopperDecoding
from glassrt.compiler.templates.hopper.short_tactics import LEAST_MULTIPROCESSORS
from glassrt.compiler.templates.hopper.warp_mma import start_kernel
from glassrt.ir.ops.attention import NO_LIMITS

_TILE_ROWS, _CHUNK_KEYS = 16, 16
_MOST_KEYS = 512
_MOST_BLOCKS = 2  # for each multiprocessor


@dataclass(frozen=True)
class ShortAttentionTactic(Tactic):
    portable = False
    tiles: int  # of 16 rows, in a block
    chunks: int  # of 16 keys, which a warp loads together

    def __str__(self) -> str:
        keys = _CHUNK_KEYS * self.chunks
        return f"short tile of {_TILE_ROWS * self.tiles} rows, {self.warps} warps of {keys} keys"


class ShortAttention(HopperDecoding):
    tactic_type: ClassVar[type[Tactic]] = ShortAttentionTactic

    def tactics(self, sizes: Sizes) -> list[Any]:
        rows, keys = size_at(self.rows, sizes), size_at(self.keys, sizes)
        if rows <= MOST_ROWS or keys > _MOST_KEYS or not self.applies:
            return []
        multiprocessors = self.template.hardware.multiprocessors
        if multiprocessors < LEAST_MULTIPROCESSORS:
            return []
        # Tiles and chunks together fill a thread's registers.
        most = 6 // ceil_div(max(self.width, self.value_width), 64)
        found = []
        # Other counts of warps time as well alone, but were measured to slow the next kernel.
        for tiles, most_warps in ((1, 4), (2, 8)):
            chunks = min(ceil_div(keys, _CHUNK_KEYS * most_warps), most - tiles, 4 // tiles)
            warps = min(most_warps, ceil_div(keys, _CHUNK_KEYS * chunks))
            if size_at(self._blocks(tiles), sizes) <= _MOST_BLOCKS * multiprocessors:
                found.append(ShortAttentionTactic(tiles, chunks, warps=warps))
        return found

    def leads(self, sizes: Sizes) -> bool:
        return False

    def candidate(self, tactic: Any, state: State) -> Candidate:
        kernel, module = start_kernel("short_attention.cu", self.template, self.dtype, state)
        op = self.op
        trip = _CHUNK_KEYS * tactic.chunks * tactic.warps
        module.constants = {
            "TILES": tactic.tiles,
            "WARPS": tactic.warps,
            "CHUNKS": tactic.chunks,
            "WIDTH": self.width,
            "VALUE_WIDTH": self.value_width,
            "ZERO_MASKED_ROWS": op.zero_masked_rows,
            "HAS_SPANS": op.has_spans,
            "ONLY_ADDS": op.has_bias and not op.has_keep and op.limits == NO_LIMITS,
            "ONE_TRIP": sym.provably_le(self.keys, trip),
        }
        module.sizes = {"rows": self.rows, "keys": self.keys}
        self._write_operands(kernel)
        self._write_scores(kernel)
        self._write_results(kernel)
        kernel.guard.append(self.keys - 1)
        blocks, rows = self._blocks(tactic.tiles), _TILE_ROWS * tactic.tiles
        kernel.extents.update([self.keys + trip, self.rows + rows, blocks])
        part_bytes = 256 * ceil_div(self.value_width, 64) + 64
        candidate = module.candidate(kernel, tactic, blocks, rows * tactic.warps * part_bytes)
        candidate.kernels[0].spreads = candidate.kernels[0].prefers_shared_memory = True
        return candidate

    def _blocks(self, tiles: int) -> sym.Dim:
        return self.key_heads * sym.ceildiv(self.rows, _TILE_ROWS * tiles)
