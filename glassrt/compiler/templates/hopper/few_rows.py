"""Hopper's matmul of a few rows with constant weights. The kernel is few_rows.cu."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.hopper.epilogue import VECTOR, has_known_sizes
from glassrt.compiler.templates.hopper.warp_mma import start_kernel
from glassrt.compiler.templates.matrix_vector import MOST_VECTORS
from glassrt.compiler.templates.normed_operand import NORMED_LABEL, NormedOperandTemplate
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.reader import Element
from glassrt.plan.plan import KernelLaunch
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within

_MOST_ROWS = 16
_LONGEST_STAGED_ROW = 1 << 14
_FEWEST_WEIGHTS, MANY_WEIGHTS = 1 << 20, 1 << 22  # fewer take no longer than a launch
_STREAMED_WEIGHTS = 1 << 24  # from here on, whole rows at a time come from memory a little faster

Shapes = list[tuple[int, int, int, int]]  # tiles of 16 columns, warps, chunks, and resident blocks


@dataclass(frozen=True)
class FewRowsTactic(Tactic):
    portable = False
    rows: int  # up to MOST_VECTORS are staged in shared memory
    columns: int
    chunks: int  # of 64 bytes for each column, which a warp loads together
    resident: int = 0  # persistent blocks for each multiprocessor, or else one block for each tile
    normed: bool = False

    @property
    def takes_norms(self) -> bool:
        return self.rows <= MOST_VECTORS

    def __str__(self) -> str:
        text = f"Hopper few rows, tile {self.rows}x{self.columns}, {self.warps} warps"
        text += f", {self.chunks} loads ahead"
        text += f", persistent x{self.resident}" if self.resident else ""
        return text + NORMED_LABEL if self.normed else text


class HopperFewRows:
    """A source of candidates for a matmul's group, perhaps with the norm before it."""

    tactic_type: ClassVar[type[Tactic]] = FewRowsTactic
    STAGED_SHAPES: ClassVar[Shapes] = [
        *((1, 8, 8, 0), (1, 8, 8, 2), (1, 16, 8, 0), (1, 16, 4, 0)),
        *((1, 8, 8, 1), (1, 8, 4, 3)),
    ]
    # Each block reads all of the rows again, so it takes more columns.
    SHAPES: ClassVar[Shapes] = [(2, 8, 4, 0), (2, 16, 2, 0), (4, 8, 2, 0), (1, 8, 8, 0)]

    def __init__(
        self, template: ContractionTemplate, norm: NormedOperandTemplate | None = None
    ) -> None:
        self.template, self.group, self.sizes = template, template.group, template.sizes
        self.norm, self.length = norm, sym.hint(self.sizes.k)
        self.positions = sym.hint(self.sizes.n) // self.group.sides
        self.fields = 1  # weights in a word of 16 bits
        self.spans = ceil_div(self.length, VECTOR)  # of 8 words

    @property
    def applies(self) -> bool:
        template = self.template
        if type(template.op) is not MatMul or self.sizes.batch != 1 or self.group.head_width:
            return False
        fixed = not sym.symbols_in(self.sizes.n, self.sizes.k)
        return fixed and self.takes_weights and has_known_sizes(self.group)

    @property
    def takes_weights(self) -> bool:
        return self.template.b.array is not None and self.template.dtype in dtypes.HALVES

    def tactics(self, sizes: Sizes) -> list[FewRowsTactic]:
        rows = size_at(self.sizes.m, sizes)
        if rows > _MOST_ROWS or not self.applies or self._weights < _FEWEST_WEIGHTS:
            return []
        staged = rows <= MOST_VECTORS and self.length <= _LONGEST_STAGED_ROW
        if self.norm and not staged:
            return []
        found = []
        for tiles, warps, chunks, resident in self.STAGED_SHAPES if staged else self.SHAPES:
            warps = min(warps, ceil_div(self.spans, 4))
            each = ceil_div(self.spans, 4 * warps)
            tactic = FewRowsTactic(
                MOST_VECTORS if staged else 8 * ceil_div(rows, 8),
                16 * tiles,
                ceil_div(each, ceil_div(each, chunks)),
                resident,
                self.norm is not None,
                warps=warps,
            )
            repeats = self._blocks(tactic) < self._column_tiles(tactic)
            found.append(tactic if repeats else replace(tactic, resident=0))
        return list(dict.fromkeys(found))

    def leads(self, sizes: Sizes) -> bool:
        short = MANY_WEIGHTS <= self._weights < _STREAMED_WEIGHTS
        return short and size_at(self.sizes.m, sizes) <= MOST_VECTORS

    def candidate(self, tactic: FewRowsTactic, state: State) -> Candidate:
        kernel, module = start_kernel("few_rows.cu", self.template, self.template.dtype, state)
        staged, per_trip = tactic.takes_norms, 4 * tactic.chunks * tactic.warps
        spans = ceil_div(self.spans, per_trip) * per_trip

        module.definitions.append(self.write_unpacking(kernel))
        module.constants = {
            "FIELDS": self.fields,
            "WARPS": tactic.warps,
            "CHUNKS": tactic.chunks,
            "TRIPS": spans // per_trip,
            "TILES": tactic.columns // 16,
            "ROW_TILES": ceil_div(tactic.rows, 8),
            "SIDES": self.group.sides,
            "COLUMN_TILES": self._column_tiles(tactic),
            "BLOCKS": self._blocks(tactic),
            "STAGED": staged,
        }
        module.sizes = {"rows": self.sizes.m}
        with kernel.hole("weights"):
            self._write_weights(kernel, tactic, spans)
        if staged:
            self._write_staging(kernel, 32 * tactic.warps, spans * self.fields)
        else:
            self._write_rows(kernel, tactic, spans)
        with kernel.hole("epilogue"):
            self._write_epilogue(kernel, tactic)

        blocks = self._blocks(tactic) * sym.ceildiv(self.sizes.m, tactic.rows)
        kernel.extents.add(blocks)
        sums = 8 * tactic.warps * tactic.rows * (tactic.columns + 4) + 128
        row_bytes = 16 * (spans * self.fields + 2) if staged else 0
        candidate = module.candidate(kernel, tactic, blocks, sums + tactic.rows * row_bytes)
        # Shared memory is taken from L1, which holds the loads that are under way.
        (launch,) = candidate.launches
        assert isinstance(launch, KernelLaunch)
        launch.shared_bytes = sums + self.sizes.m * row_bytes
        return candidate

    def write_unpacking(self, kernel: CudaWriter) -> str:
        """Fills $unpack, and returns the definitions that the weights need."""
        return "using Word = Operand;"

    def write_span(self, kernel: CudaWriter, slot: int, column: Dim, span: Dim) -> None:
        template = self.template
        with kernel.vector(f"k{slot}", span, VECTOR, self.length) as k:
            inside = Within(k, 0, self.length), Within(span, 0, self.spans)
            weight = template.op.right(kernel, template.a, template.b, (0, column, k), *inside)
            kernel.line(f"words[{slot}][e] = {self._operand(kernel, weight, *inside)};")

    def total(self, kernel: CudaWriter, sums: Element, column: Dim) -> Element:
        return sums

    @property
    def _weights(self) -> int:
        return sym.hint(self.template.b.size)

    def _column_tiles(self, tactic: FewRowsTactic) -> int:
        return ceil_div(self.positions * self.group.sides, tactic.columns)

    def _blocks(self, tactic: FewRowsTactic) -> int:
        """Persistent ones all take about as many tiles."""
        tiles = self._column_tiles(tactic)
        most = tactic.resident * self.template.hardware.multiprocessors or tiles
        return ceil_div(tiles, ceil_div(tiles, most))

    def _operand(self, kernel: CudaWriter, element: Element, *inside: Within) -> str:
        return kernel.call("convert", self.template.dtype, kernel.masked(element, 0, *inside)).code

    def _left(self, kernel: CudaWriter, m: Dim, k: Dim) -> str:
        template, inside = self.template, (Within(m, 0, self.sizes.m), Within(k, 0, self.length))
        x = template.op.left(kernel, template.a, template.b, (0, m, k), *inside)
        return self._operand(kernel, x, *inside)

    def _write_weights(self, kernel: CudaWriter, tactic: FewRowsTactic, spans: int) -> None:
        """A thread has two columns: the sides of a pair, or else two that are 8 apart."""
        sides, tiles = self.group.sides, tactic.columns // 16
        tile = kernel.variable("column_tile", self._column_tiles(tactic)) * tiles
        first = (tile + kernel.variable("t", tiles)) * (16 // sides) + kernel.variable("g", 8)
        span = kernel.inside("stored_span", kernel.variable("span", spans), self.spans)
        for slot in range(2):
            position, side = (first, slot) if sides == 2 else (first + 8 * slot, 0)
            position = kernel.inside(f"position{slot}", position, self.positions)
            self.write_span(kernel, slot, self.group.column_at(position, side), span)

    def _write_rows(self, kernel: CudaWriter, tactic: FewRowsTactic, spans: int) -> None:
        with kernel.hole("rows"):
            first = kernel.variable("first_row", self.sizes.m) + kernel.variable("g", 8)
            span = kernel.variable("span", spans)
            with (
                kernel.unrolled("r", tactic.rows // 8) as r,
                kernel.unrolled("f", self.fields) as f,
            ):
                m = kernel.inside("m", first + 8 * r, self.sizes.m)
                with kernel.vector("k", span * self.fields + f, VECTOR, self.length) as k:
                    kernel.line(f"x[r][f][e] = {self._left(kernel, m, k)};")

    def _write_staging(self, kernel: CudaWriter, threads: int, vectors: int) -> None:
        statistics = iter(range(2))

        @contextlib.contextmanager
        def each_vector() -> Iterator[Dim]:
            with kernel.unrolled("part", ceil_div(vectors, threads)) as part:
                yield part * threads + kernel.variable("thread", threads)

        def mean_of(term: Callable[[Dim], Element]) -> Element:
            total = kernel.fresh("sum")
            kernel.line(f"float {total} = 0;")
            with each_vector() as number, kernel.vector("k", number, VECTOR, self.length) as k:
                kernel.line(f"{total} += {term(k).code};")
            room = f"shared.statistics[{next(statistics)}]"
            return kernel.compute(
                f"sum_over_block({total}, {room}) / {self.length}", dtypes.FLOAT32
            )

        kernel.guard.append(MOST_VECTORS - self.sizes.m)
        with kernel.hole("stage"):
            row = kernel.variable("row", self.sizes.m)
            if self.norm:
                self.norm.inline_norm(kernel, row, mean_of, "rsqrtf")
            with each_vector() as number:
                kernel.line("Operand staged[8];")
                with kernel.vector("k", number, VECTOR, self.length) as k:
                    kernel.line(f"staged[e] = {self._left(kernel, row, k)};")
                at = kernel.format(number).text
                kernel.line(f"stage(shared.rows[row] + ({at}), staged, {at} < {vectors});")
        # Such as a norm's gain, which would otherwise come from memory while all warps wait.
        constants = (x for x in self.group.reads if x.array is not None and x in kernel.pointers)
        kernel.holes["prefetch"] = [
            f"prefetch({kernel.pointer(x)}, {self.length * kernel.precision.storage(x).itemsize});"
            for x in constants
            if x.size == self.length
        ]

    def _write_epilogue(self, kernel: CudaWriter, tactic: FewRowsTactic) -> None:
        template, group, m = self.template, self.group, kernel.variable("row", self.sizes.m)
        positions = self._column_tiles(tactic) * tactic.columns // group.sides
        n = kernel.inside("n", kernel.variable("position", positions), self.positions)
        totals = [
            self.total(kernel, Element(f"total[{side}]", dtypes.FLOAT32), group.column_at(n, side))
            for side in range(group.sides)
        ]
        kernel.move_to(template.op.result_index(template.a, template.b, (0, m, n)))
        kernel.provide(*totals)
        kernel.store_members(group.stores, m, n)
