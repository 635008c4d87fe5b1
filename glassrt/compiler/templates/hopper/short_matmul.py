"""Hopper's matmul and convolution for steps so short that their start and end take most time.

The kernel is short_matmul.cu. It takes the same operands as matmul.cu.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen import tensor_maps
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.early_writer import EarlyWriter
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.contraction import Segment
from glassrt.compiler.templates.hopper import instructions
from glassrt.compiler.templates.hopper.matmul import HopperMatmul
from glassrt.compiler.templates.hopper.short_tactics import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    ShortTactic,
    ranked_tactics,
)
from glassrt.ir.graph import on_device
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import unravel

_MOST_WORK = 1 << 30  # multiply-adds
_LEAST_ROWS = 5
_LARGEST_PREFETCH = 24 << 20  # about half of L2
_VECTOR = 4  # a thread's consecutive columns


class ShortMatmul(HopperMatmul):
    tactic_type: ClassVar[type[Tactic]] = ShortTactic

    def tactics(self, sizes: Sizes) -> list[Any]:
        few = size_at(self.sizes.m, sizes) < _LEAST_ROWS
        if few or self._work(sizes) > _MOST_WORK or not self.serves:
            return []
        return ranked_tactics(self.problem(sizes), self.template.hardware)

    def leads(self, sizes: Sizes) -> bool:
        return True

    @cached_property
    def serves(self) -> bool:
        """Only plain epilogues, and weights in whole fragments."""
        group, p = self.group, self.sizes
        if group.takes_slices or group.pair_distance or group.head_width or self.moments:
            return False
        if on_device(*(symbol.expr for node in group.nodes for symbol in node.symbols)):
            return False
        if self.template.dtype == dtypes.FLOAT8 or p.batch != 1 or not self.applies:
            return False
        assert self._right is not None
        whole = isinstance(p.n, int) and p.n % FRAGMENT_COLUMNS == 0
        return whole and self._right.value.array is not None

    def candidate(self, tactic: Any, state: State) -> Candidate:
        template, p = self.template, self.sizes
        kernel = EarlyWriter(self.group, template.precision, state)
        passes = ceil_div(tactic.fragments, 4 * tactic.groups * tactic.splits)
        cluster = f"__cluster_dims__({tactic.splits}, 1, 1)" if tactic.splits > 1 else ""
        module = CudaModule(template.name, source_file(__package__, "short_matmul.cu"))
        module.definitions = [
            source_file(__package__, "hopper.cuh"),
            instructions.mma("mma", tactic.n, template.dtype),
            f"#define CLUSTER_DIMS {cluster}\n"
            f"using Sum = {kernel.renderer.type_name(template.sum_type)};",
        ]
        module.constants = {
            "GROUPS": tactic.groups,
            "TILE_N": tactic.n,
            "SPLITS": tactic.splits,
            "STAGES": tactic.stages,
            "STEPS": self._total_steps,
            "PASSES": passes,
        }
        counts = sym.ceildiv(p.m, tactic.m), sym.ceildiv(p.n, tactic.n)
        blocks = sym.product(counts) * tactic.splits
        row_tile, column_tile = unravel(kernel.outermost("tile", sym.product(counts)), counts)
        corner = row_tile * tactic.m, column_tile * tactic.n
        self._write_weights(kernel, module, tactic, corner[1])
        self._write_rows(kernel, module, tactic, corner[0])
        with kernel.hole("epilogue"):
            self._write_epilogue(kernel, tactic, passes, *corner)

        kernel.extents.add(blocks)
        for matrix in filter(None, [*self._lefts, self._right]):
            kernel.guard += matrix.limits
            kernel.extents.add(matrix.value.size)
        return module.candidate(kernel, tactic, blocks, tactic.shared_bytes)

    def _write_weights(
        self, kernel: EarlyWriter, module: CudaModule, tactic: ShortTactic, first_column: Dim
    ) -> None:
        right = self._right
        assert right is not None
        module.maps["right"] = tensor_maps.boxes_of_interleaved_rows(
            right, self.itemsize, tactic.n, _VECTOR
        )
        module.definitions.append(instructions.tma_load("load_right", 5))
        with kernel.hole("weights"):
            for _, segment, tap, channel in self._each_segment(kernel):
                k = tap * segment.period + segment.first + channel
                at = _listed(kernel, k, 0, 0, 0, sym.floordiv(first_column, FRAGMENT_COLUMNS))
                kernel.line(f"load_right(stage.data() + LEFT_BYTES, right, stage.full(), {at});")
        if self._total_steps > tactic.stages * tactic.splits:
            nbytes = min(sym.hint(right.value.size) * self.itemsize, _LARGEST_PREFETCH) // 16 * 16
            prefetch = f"prefetch_share({kernel.pointer(right.value)}, {nbytes})"
            kernel.holes["prefetch"] = [f"if (lane == 0) {prefetch};"]

    def _write_rows(
        self, kernel: EarlyWriter, module: CudaModule, tactic: ShortTactic, first_row: Dim
    ) -> None:
        pixels, im2col = self.a.shape[:-1], self._im2col
        with kernel.hole("rows"):
            for number, _, tap, channel in self._each_segment(kernel):
                matrix, name = self._lefts[number], f"left{number}"
                assert matrix is not None
                module.maps[name] = (
                    tensor_maps.boxes_of_pixels(matrix, pixels, self.itemsize, tactic.m, im2col)
                    if im2col
                    else tensor_maps.boxes_of_rows(matrix, self.itemsize, tactic.m)
                )
                at = [channel, *self._left_coordinates(matrix, first_row, tap)]
                kernel.line(f"return {{&{name}, {{{_listed(kernel, *at)}}}}};")
        module.constants["COORDINATES"] = len(at)
        box = ", ".join(f"box.at[{i}]" for i in range(len(at)))
        kernel.holes["load_rows"] = [f"load_left(stage.data(), *box.map, stage.full(), {box});"]
        rank = len(module.maps["left0"].sizes)
        module.definitions.append(instructions.tma_load("load_left", rank, im2col=bool(im2col)))

    def _each_segment(self, kernel: EarlyWriter) -> Iterator[tuple[int, Segment, Dim, Dim]]:
        """In a branch that holds for its steps, with the step's tap and first channel."""
        first, segments = 0, self.template.segments
        for number, segment in enumerate(segments):
            count = self._steps(segment)
            branch = kernel.block(f"if (step >= {first} && step < {first + count})")
            with branch if len(segments) > 1 else contextlib.nullcontext():
                kernel.line(f"const int own_step = step - {first};")
                per_tap = ceil_div(sym.hint(segment.run), self.depth)
                tap, part = sym.divide(kernel.variable("own_step", count), per_tap)
                yield number, segment, tap, part * self.depth
            first += count

    def _write_epilogue(
        self, kernel: EarlyWriter, tactic: ShortTactic, passes: int, top: Dim, left: Dim
    ) -> None:
        warps, p = 4 * tactic.groups, self.sizes
        warp, rank = kernel.outermost("warp", warps), kernel.outermost("rank", tactic.splits)
        lane_row, quad = kernel.outermost("lane_row", FRAGMENT_ROWS), kernel.outermost("quad", 4)
        for number in range(passes):
            fragment = warp + warps * number
            if tactic.splits > 1:
                fragment = fragment * tactic.splits + rank
            rest, source_warp = sym.divide(fragment, warps)
            strip, half = sym.divide(rest, 2)
            row = kernel.inside(
                "row", top + (2 * source_warp + half) * FRAGMENT_ROWS + lane_row, p.m
            )
            vector = sym.floordiv(left + strip * FRAGMENT_COLUMNS, _VECTOR) + quad
            with (
                kernel.block(f"if ({kernel.format(fragment).text} < FRAGMENTS)"),
                kernel.vector("column", vector, _VECTOR, p.n) as column,
            ):
                kernel.move_to(self.op.result_index(self.a, self.b, (0, row, column)))
                kernel.provide(Element(f"sums[{number}][e]", self.template.sum_type))
                kernel.store_members(self.group.stores, row, column)


def _listed(kernel: EarlyWriter, *coordinates: Dim) -> str:
    return ", ".join(kernel.format(dim).text for dim in coordinates)
