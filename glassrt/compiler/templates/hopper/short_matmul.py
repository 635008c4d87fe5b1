"""Hopper's matmul and convolution for steps so short that their start and end take most time.

The kernel is short_matmul.cu. It takes the operands that matmul.cu does, or computes its rows.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen import tensor_maps
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.early_writer import EarlyWriter
from glassrt.compiler.codegen.cuda.module import CudaModule
from glassrt.compiler.codegen.template import Sizes, Tactic, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.contraction import Segment
from glassrt.compiler.templates.hopper import instructions
from glassrt.compiler.templates.hopper.epilogue import VECTOR, can_write
from glassrt.compiler.templates.hopper.matmul import HopperMatmul
from glassrt.compiler.templates.hopper.short_tactics import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    LEAST_MULTIPROCESSORS,
    THREADS,
    VECTORS_IN_STEP,
    ShortProblem,
    ShortTactic,
    ranked_tactics,
)
from glassrt.compiler.templates.prefetching import LARGEST_PREFETCH
from glassrt.compiler.templates.windowed_operand import WindowedOperandTemplate
from glassrt.ir.graph import on_device
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, unravel

_MOST_WORK = 1 << 30  # multiply-adds
_LEAST_ROWS = 5


class ShortMatmul(HopperMatmul):
    tactic_type: ClassVar[type[Tactic]] = ShortTactic

    def tactics(self, sizes: Sizes) -> list[Any]:
        few = size_at(self.sizes.m, sizes) < _LEAST_ROWS
        if self.template.hardware.multiprocessors < LEAST_MULTIPROCESSORS:
            return []
        if few or self._work(sizes) > _MOST_WORK or not self.serves:
            return []
        whole = self.problem(sizes)
        vectors = self._vectors if self.computes_rows else 0
        problem = ShortProblem(
            whole.m, whole.n, self._total_steps, vectors, whole.heavy_epilogue, whole.most_sums
        )
        return ranked_tactics(problem, self.template.hardware)

    def leads(self, sizes: Sizes) -> bool:
        return False

    @cached_property
    def serves(self) -> bool:
        """Only constant weights, and plain epilogues."""
        group, p = self.group, self.sizes
        if group.takes_slices or group.head_width or self.moments is not None:
            return False
        if on_device(*(symbol.expr for node in group.nodes for symbol in node.symbols)):
            return False
        if self.template.dtype == dtypes.FLOAT8 or p.batch != 1 or sym.symbols_in(p.n, p.k):
            return False
        if not (self.applies or self.computes_rows):
            return False
        return self._right is not None and self._right.value.array is not None

    @cached_property
    def computes_rows(self) -> bool:
        """It was measured to pay only where that saves a launch."""
        template = self.template
        if not isinstance(template, WindowedOperandTemplate) or template.op.has_filler:
            return False
        whole = template.dtype in dtypes.HALVES and sym.modulo(self.sizes.k, VECTOR) == 0
        return whole and can_write(self.group)

    def candidate(self, tactic: Any, state: State) -> Candidate:
        template, p = self.template, self.sizes
        kernel = EarlyWriter(self.group, template.precision, state)
        module = self._module("short_matmul.cu", kernel, tactic.n, cluster=tactic.splits)
        module.constants = {
            "TILE_M": tactic.m,
            "TILE_N": tactic.n,
            "SPLITS": tactic.splits,
            "STAGES": tactic.stages,
            "STEPS": self._total_steps,
            "PASSES": tactic.passes,
            "COMPUTES": self.computes_rows,
            "COORDINATES": 1,
        }
        counts = sym.ceildiv(p.m, tactic.m), sym.ceildiv(p.n, tactic.n)
        blocks = sym.product(counts) * tactic.splits
        spreads = tactic.spreads(self._total_steps)
        leaves_half = sym.provably_le(2 * blocks, template.hardware.multiprocessors)
        module.constants["LEAVES_ROOM"] = spreads and leaves_half
        row_tile, column_tile = unravel(kernel.outermost("tile", sym.product(counts)), counts)
        self._write_weights(kernel, module, tactic, column_tile * tactic.n)
        if self.computes_rows:
            self._write_computed_rows(kernel, tactic, row_tile)
        else:
            self._write_loaded_rows(kernel, module, tactic, row_tile * tactic.m)
        maps = ", ".join(f"prefetch({name})" for name in module.maps)
        kernel.holes["prefetch_maps"] = [f"if (threadIdx.x == 32) {maps};"]
        with kernel.hole("epilogue"):
            self._write_epilogue(kernel, tactic, row_tile * tactic.m, column_tile * tactic.n)

        kernel.extents.add(blocks)
        for matrix in filter(None, [self._right, *([] if self.computes_rows else self._lefts)]):
            kernel.guard += matrix.limits
            kernel.extents.add(matrix.value.size)
        candidate = module.candidate(kernel, tactic, blocks, tactic.shared_bytes)
        candidate.kernels[0].spreads = spreads
        candidate.kernels[0].prefers_shared_memory = True
        return candidate

    @property
    def _vectors(self) -> int:
        """In a row that is computed."""
        return sym.hint(self.sizes.k) // VECTOR

    @property
    def _segments(self) -> list[Segment]:
        k = self.sizes.k
        return [Segment(k, k, 0, k)] if self.computes_rows else self.template.segments

    @property
    def _width(self) -> int:
        """A thread's consecutive columns. TMA interleaves the weights of whole fragments."""
        return 2 if sym.hint(self.sizes.n) % FRAGMENT_COLUMNS else 4

    def _write_weights(
        self, kernel: EarlyWriter, module: CudaModule, tactic: ShortTactic, first_column: Dim
    ) -> None:
        right = self._right
        assert right is not None
        module.maps["right"] = tensor_maps.boxes_of_rows(right, self.itemsize, tactic.n)
        place = [first_column, 0]
        if self._width == 4:
            boxes = tensor_maps.boxes_of_interleaved_rows(right, self.itemsize, tactic.n, 4)
            module.maps["right"] = boxes
            place = [0, 0, 0, sym.floordiv(first_column, FRAGMENT_COLUMNS)]
        module.definitions.append(instructions.tma_load("load_right", 1 + len(place)))
        with kernel.hole("weights"):
            for _, segment, tap, channel in self._each_segment(kernel):
                at = _listed(kernel, tap * segment.period + segment.first + channel, *place)
                kernel.line(f"load_right(stage.data() + LEFT_BYTES, right, stage.full(), {at});")
        if self._total_steps > tactic.stages * tactic.splits:
            nbytes = min(sym.hint(right.value.size) * self.itemsize, LARGEST_PREFETCH) // 16 * 16
            prefetch = f"prefetch_share({kernel.pointer(right.value)}, {nbytes})"
            kernel.holes["prefetch_weights"] = [f"if (lane == 0) {prefetch};"]

    def _write_loaded_rows(
        self, kernel: EarlyWriter, module: CudaModule, tactic: ShortTactic, first_row: Dim
    ) -> None:
        pixels, im2col = self.a.shape[:-1], self._im2col
        with kernel.hole("box_of_rows"):
            for number, segment, tap, channel in self._each_segment(kernel):
                matrix, name = self._lefts[number], f"left{number}"
                assert matrix is not None
                module.maps[name] = (
                    tensor_maps.boxes_of_pixels(matrix, pixels, self.itemsize, tactic.m, im2col)
                    if im2col
                    else tensor_maps.boxes_of_rows(matrix, self.itemsize, tactic.m)
                )
                at = [channel, *self._left_coordinates(matrix, first_row, segment, tap)]
                kernel.line(f"return {{&{name}, {{{_listed(kernel, *at)}}}}};")
        module.constants["COORDINATES"] = len(at)
        box = ", ".join(f"box.at[{i}]" for i in range(len(at)))
        kernel.holes["load_rows"] = [f"load_left(stage.data(), *box.map, stage.full(), {box});"]
        rank = len(module.maps["left0"].sizes)
        module.definitions.append(instructions.tma_load("load_left", rank, im2col=bool(im2col)))

    def _write_computed_rows(self, kernel: EarlyWriter, tactic: ShortTactic, row_tile: Dim) -> None:
        """A thread has the same vector of consecutive rows, which share weights and neighbours."""
        p, strips = self.sizes, tactic.m // tactic.strip
        across = min(VECTORS_IN_STEP * tactic.stages, self._vectors)
        strip, vector = sym.divide(kernel.outermost("thread", THREADS), across)
        first = kernel.outermost("first_step", self._total_steps) if tactic.splits > 1 else 0
        number = row_tile * strips + strip
        if (count := sym.exact_quotient(p.m, tactic.strip)) is not None:
            number = kernel.inside("strip", number, count)
        half = kernel.renderer.type_name(self.template.dtype)
        busy = f"if (thread < {strips * across})"
        with kernel.hole("compute_rows"), kernel.block(busy):
            kernel.line(f"float values[{VECTOR}];")
            for position in range(tactic.strip):
                row = number * tactic.strip + position
                row = kernel.inside("row", row, p.m) if count is None else row
                place = VECTORS_IN_STEP * first + vector
                with kernel.vector("k", place, VECTOR, p.k) as k:
                    element = self.op.left(kernel, self.a, self.b, (0, row, k))
                    value = kernel.call("convert", dtypes.FLOAT32, element).code
                    if inside := kernel.all_of(kernel.bounds_of(k)):
                        value = f"{inside.text} ? {value} : 0"
                    kernel.line(f"values[e] = {value};")
                at = _listed(kernel, strip * tactic.strip + position, vector)
                kernel.line(f"store_vector(place_in_tile<{half}>(shared, {at}), values, true);")

    def _write_epilogue(
        self, kernel: EarlyWriter, tactic: ShortTactic, top: Dim, left: Dim
    ) -> None:
        warps, width, p = tactic.multiplying_warps, self._width, self.sizes
        warp, rank = kernel.outermost("warp", warps), kernel.outermost("rank", tactic.splits)
        lane_row, quad = kernel.outermost("lane_row", FRAGMENT_ROWS), kernel.outermost("quad", 4)
        for number in range(tactic.passes):
            rest: Dim = number
            source_warp, exists = warp, []
            if tactic.splits > 1:
                fragment = (warp + warps * number) * tactic.splits + rank
                rest, source_warp = sym.divide(fragment, tactic.live_warps)
                exists.append(Within(fragment, 0, tactic.fragments))
            strip, half = sym.divide(rest, 2)
            own_row = (2 * source_warp + half) * FRAGMENT_ROWS + lane_row
            row = kernel.inside("row", top + own_row, p.m)
            holds = kernel.holds(*exists, Within(own_row, 0, tactic.m))
            for part in range(4 // width):
                vector = sym.floordiv(left + strip * FRAGMENT_COLUMNS, width) + 4 * part + quad
                with (
                    kernel.block(f"if ({holds.code if holds else 'true'})"),
                    kernel.vector("column", vector, width, p.n) as column,
                ):
                    kernel.move_to(self.op.result_index(self.a, self.b, (0, row, column)))
                    code = f"sums[{number}][{part * width} + e]"
                    kernel.provide(Element(code, self.template.sum_type))
                    kernel.store_members(self.group.stores, row, column)


def _listed(kernel: EarlyWriter, *coordinates: Dim) -> str:
    return ", ".join(kernel.format(dim).text for dim in coordinates)
