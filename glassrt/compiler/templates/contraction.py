"""The template for matmul, and for convolution as an implicit one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Matrix, can_describe, matrix_at, operand_matrix
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.template import Sizes, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.demand import pieces_of
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.templates.contraction_sections import SectionWriter
from glassrt.compiler.templates.contraction_tactics import (
    ContractionTactic,
    Problem,
    ranked_tactics,
)
from glassrt.compiler.templates.matrix_vector import (
    MOST_VECTORS,
    VectorTactic,
    vector_tactics,
    write_matrix_vector,
)
from glassrt.compiler.templates.partial_results import PartialResults
from glassrt.compiler.templates.prefetching import prefetch
from glassrt.compiler.templates.product_tiles import Accumulator, split_pairs, sum_over_runs
from glassrt.compiler.templates.tensor_cores import (
    EIGHT_BIT_SUFFIXES,
    SHORT_SUM,
    added_product,
    operand_tile,
    sums_in_two_stages,
)
from glassrt.ir import Value
from glassrt.ir.ops.linear import SUM_TYPES, Contraction, Conv, NormedMatMul
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

# With at most this many results, a thread has registers to load the epilogue's operands first.
_EARLY_LOADS_PER_THREAD = 16
_COPIED_RESULTS = (*dtypes.HALVES, *SUM_TYPES)


class Segment(NamedTuple):
    """A part of the sum: of every `period` positions along k, the `run` from `first` on."""

    length: Dim
    run: Dim
    first: Dim
    period: Dim
    channel: Dim = 0  # the left operand's first
    is_shortcut: bool = False  # it reads the result's own pixel, where others read a window

    def place(self, position: Dim) -> Dim:
        if self.run == self.period:
            return position
        tap, channel = sym.divide(position, self.run)
        return tap * self.period + self.first + channel


class ContractionTemplate(Template):
    name = "matmul"
    can_be_sliced = True

    def __init__(self, group: Group, precision: Precision, hardware: Hardware) -> None:
        super().__init__(group, precision, hardware)
        assert isinstance(group.root.op, Contraction)
        self.op = group.root.op
        self.a, self.b = group.root.inputs
        self.sizes = self.op.product(self.a, self.b)
        self.dtype = precision.operand_type(group.root)
        self.sum_type = SUM_TYPES.get(self.dtype, dtypes.FLOAT32)
        self.name += EIGHT_BIT_SUFFIXES.get(self.dtype, "")

    @cached_property
    def segments(self) -> list[Segment]:
        """One for each piece of a concat, so that every load has a single source."""
        channels, pieces = self.b.shape[-1], pieces_of(self.a, self.group.reads)
        whole = len(pieces) == 1 or self.a.shape[-1] != channels
        widths = [channels] if whole else [piece.shape[-1] for piece in pieces]
        taps = sym.product(self.op.kernel(self.b)) if isinstance(self.op, Conv) else 1
        starts = itertools.accumulate(widths, initial=0)
        return [Segment(taps * n, n, at, channels, at) for n, at in zip(widths, starts)]

    @cached_property
    def left_matrices(self) -> dict[Segment, Matrix | None]:
        """Each segment's part of the left operand, if TMA can load it."""
        return {part: self._matrix(self.op.left, self.sizes.m, part) for part in self.segments}

    @cached_property
    def right_matrix(self) -> Matrix | None:
        """The whole right operand, likewise."""
        k = self.sizes.k
        return self._matrix(self.op.right, self.sizes.n, Segment(k, k, 0, k))

    def _matrix(self, read: Callable[..., Element], rows: Dim, segment: Segment) -> Matrix | None:
        copies = self.hardware.architecture == 90 and self.dtype.itemsize <= 2
        if not copies or self.sizes.batch != 1 or not isinstance(segment.length, int):
            return None

        def access(reader: Any, row: Dim, k: Dim) -> Element:
            return read(reader, self.a, self.b, (0, row, segment.place(k)))

        return operand_matrix(self.group, self.precision, access, rows, segment.length)

    def result_matrix(
        self, value: Value, index: Callable[[Index, Dim], Index], columns: Dim
    ) -> Matrix | None:
        """If TMA can store it. `index` takes the product's row axes and a column."""

        def locate(m: Dim, n: Dim) -> tuple[Value, Index]:
            return value, index(self.op.result_index(self.a, self.b, (0, m, n))[:-1], n)

        dtype = self.precision.storage(value)
        matrix = matrix_at(locate, self.sizes.m, columns) if dtype in _COPIED_RESULTS else None
        return matrix if matrix and can_describe(matrix, dtype) else None

    def _epilogue_reads_tile(self) -> bool:
        size, members = self.group.root.output.size, self.group.members
        later = (value for value in members if value.node is not self.group.root)
        return any(x.size == size and x not in members for value in later for x in value.inputs)

    def problem(self, sizes: Sizes) -> Problem:
        p = self.sizes
        exact = self.dtype == dtypes.FLOAT32 and self.precision.mode_of(self.group.root) == "fp32"
        batch, m, n, k = (size_at(dim, sizes) for dim in (p.batch, p.m, p.n, p.k))
        run = size_at(self.a.shape[-1], sizes)
        if len(self.segments) > 1:  # a short piece with one tap takes shorter steps
            runs = (part.run for part in self.segments if part.run != part.length)
            run = math.gcd(*(size_at(each, sizes) for each in runs))
        return Problem(
            batch,
            m,
            n,
            k,
            run=run,
            itemsize=self.dtype.itemsize,
            passes=3 if exact else 1,
            can_split=isinstance(p.k, int),
            plain_operands=all(self.left_matrices.values()) + bool(self.right_matrix),
            one_loop=len(self.segments) == 1,
            reads_tile=self._epilogue_reads_tile(),
            two_stages=sums_in_two_stages(self.dtype, self.hardware),
            pair_distance=self.group.pair_distance,
            head_width=self.group.head_width,
        )

    def tactics(self, sizes: Sizes) -> list[ContractionTactic | VectorTactic]:
        problem = self.problem(sizes)
        few = problem.m <= MOST_VECTORS and self.dtype not in SUM_TYPES
        few &= not (problem.gathers_moments or problem.head_width)
        vectors = vector_tactics(problem.n, problem.k, self.hardware) if few else []
        if isinstance(self.op, NormedMatMul):
            return [*vectors]
        tiles = ranked_tactics(problem, self.hardware)
        if self.group.takes_slices and len(self.group.sections()) > 1:
            # Triton 3.6 cannot flatten a persistent loop around the sections' branches.
            tiles = [tactic for tactic in tiles if not tactic.resident]
        # Without timings, only a single vector times weights is sure to gain.
        lead = 0 if problem.m == 1 and self.b.array is not None else 2
        return [*tiles[:lead], *vectors[:2], *tiles[lead:4], *vectors[2:], *tiles[4:]]

    def write(self, kernel: TritonWriter, tactic: ContractionTactic | VectorTactic) -> None:
        if isinstance(tactic, VectorTactic):
            write_matrix_vector(kernel, self.group, tactic, self.dtype)
            return
        p = self.sizes
        counts = p.batch, sym.ceildiv(p.m, tactic.m), sym.ceildiv(p.n, tactic.n), tactic.splits
        if tactic.resident:
            resident = tactic.resident * self.hardware.multiprocessors
            with kernel.persistent_programs(resident, *counts) as blocks:
                self._write_tile(kernel, tactic, *blocks)
        else:
            self._write_tile(kernel, tactic, *kernel.programs(*counts))

    def _write_tile(
        self, kernel: TritonWriter, tactic: ContractionTactic, batch: Dim, block: Dim, *rest: Dim
    ) -> None:
        p = self.sizes
        batch = kernel.bounded("batch", batch, p.batch) if p.batch != 1 else 0
        m = kernel.tile("m", block, tactic.m, p.m, axis=0)
        with self.product_tile(kernel, tactic, batch, m, block * tactic.m, *rest) as strips:
            for strip in strips:
                self.epilogue(kernel, tactic, strip, self.group.stores)

    def new_total(self, kernel: TritonWriter, number: int, rows: int, columns: int) -> str:
        name = f"total{number or ''}"
        kernel.line(f"{name} = tl.zeros([{rows}, {columns}], {register_type(self.sum_type)})")
        return name

    def add_product(
        self, kernel: TritonWriter, total: str, left: str, right: str, depth: int = SHORT_SUM
    ) -> None:
        mode = self.precision.mode_of(self.group.root)
        code = added_product(total, left, right, depth, mode, self.dtype, self.hardware)
        kernel.line(f"{total} = {code}")

    @contextlib.contextmanager
    def product_tile(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        batch: Dim,
        m: Dim,
        first_row: Dim,
        column_block: Dim,
        split: Dim,
    ) -> Iterator[list[Accumulator]]:
        """The block is where the sums are whole."""
        p = self.sizes
        if tactic.tma and kernel.wide:  # TMA counts in 32 bits, as other kernels do anyway
            kernel.guard.append((1 << 31) - 1 - tactic.m - sym.maximum(p.m, p.n))
        apart = tactic.holds_pairs_apart(self.group.pair_distance)
        strips = []
        if apart:
            width = tactic.n // 2
            first = column_block * width
            pair = kernel.span("pair", first, width, self.group.shape[-1], axis=1)
            for side in range(2):
                at = batch, m, self.group.column_at(pair, side)
                total = self.new_total(kernel, side, tactic.m, width)
                column = self.group.column_at(first, side)
                strips.append(Accumulator(total, at, (), first_row, column, width))
        else:
            first = column_block * tactic.n
            for number, width in enumerate(tactic.widths):
                at = batch, m, kernel.span(f"n{number or ''}", first, width, p.n, axis=1)
                total = self.new_total(kernel, number, tactic.m, width)
                index = self.op.result_index(self.a, self.b, at)
                strips.append(Accumulator(total, at, index, first_row, first, width))
                first += width
        self.add_up(kernel, tactic, strips, column_block, split)

        kernel.load_early = tactic.m * tactic.n <= _EARLY_LOADS_PER_THREAD * 32 * tactic.warps
        kernel.load_vectors_early = tactic.n <= 4 * _EARLY_LOADS_PER_THREAD  # a thread has n/4
        with contextlib.ExitStack() as blocks:
            if tactic.splits > 1:
                shapes = {strip.total: (tactic.m, strip.width) for strip in strips}
                parts = PartialResults(kernel, tactic.splits, shapes, self.sum_type)
                blocks.enter_context(parts.as_last_to_arrive())
                for total, part in itertools.product(shapes, range(tactic.splits)):
                    kernel.line(f"{total} {'+=' if part else '='} {parts.load(total, part)}")
            if apart:
                position = self.op.result_index(self.a, self.b, at := (batch, m, pair))
                totals = [strip.total for strip in strips]
                yield [Accumulator(totals[0], at, position, first_row, first, width, totals[1])]
                return
            strips = self._halves(kernel, tactic, *strips) if tactic.halves else strips
            paired = self.group.pair_distance
            yield [self._as_pairs(kernel, tactic, strip) for strip in strips] if paired else strips

    def add_up(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        strips: Sequence[Accumulator],
        column_block: Dim,
        split: Dim,
    ) -> None:
        """The loops along k."""
        prefetch(kernel, self.b, self.hardware)
        kernel.load_early = False
        for segment in self.segments:
            steps = self._for_segment(tactic, segment)
            trips = sym.ceildiv(segment.length, steps.k * steps.splits)
            with kernel.loop("step", trips) as step, kernel.loading_operands():
                block = split * trips + step
                left = self._operand(kernel, steps, 0, strips[0], segment, block)
                rights = [self._operand(kernel, steps, 1, s, segment, block) for s in strips]
                for strip, right in zip(strips, rights):
                    self.add_product(kernel, strip.total, left, right, steps.k)

    def _for_segment(self, tactic: ContractionTactic, segment: Segment) -> ContractionTactic:
        if len(self.segments) == 1:
            return tactic
        depth = max(32, power_of_two_above(sym.hint(segment.length)))
        return dataclasses.replace(tactic, k=min(tactic.k, depth))

    def _as_pairs(
        self, kernel: TritonWriter, tactic: ContractionTactic, strip: Accumulator
    ) -> Accumulator:
        """For a strip of whole blocks."""
        sides = split_pairs(kernel, strip.total, tactic.m, strip.width, self.group.pair_distance)
        first, width = sym.floordiv(strip.first_column, 2), strip.width // 2
        pair = kernel.span(kernel.fresh("pair"), first, width, self.group.shape[-1], axis=1)
        position = self.op.result_index(self.a, self.b, at := (*strip.at[:2], pair))
        return Accumulator(sides[0], at, position, strip.first_row, first, width, sides[1])

    def _halves(
        self, kernel: TritonWriter, tactic: ContractionTactic, whole: Accumulator
    ) -> list[Accumulator]:
        width = whole.width // 2
        pairs = f"tl.reshape({whole.total}, [{tactic.m}, 2, {width}])"
        kernel.line(f"half0, half1 = tl.split(tl.permute({pairs}, [0, 2, 1]))")
        halves = []
        for number in range(2):
            first = whole.first_column + number * width
            at = *whole.at[:2], kernel.span(f"half_n{number}", first, width, self.sizes.n, axis=1)
            position = self.op.result_index(self.a, self.b, at)
            halves.append(Accumulator(f"half{number}", at, position, whole.first_row, first, width))
        return halves

    def epilogue(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        strip: Accumulator,
        stores: Sequence[Value],
    ) -> None:
        at, corner = strip.at, (strip.first_row, strip.first_column)
        kernel.move_to(strip.position)
        totals = filter(None, (strip.total, strip.partner))
        kernel.provide(*(Element(total, self.sum_type, 0b11) for total in totals))
        per_head = self.group.head_width // self.group.sides
        kernel.sum_over_head = partial(sum_over_runs, kernel, tactic.m, strip.width, per_head)
        if self.group.takes_slices:
            for section, placements in self.group.sections().items():
                SectionWriter(self, kernel, tactic, strip, section).write(placements)
            return

        def copy_tile(value: Value, offset: Dim) -> str | None:
            rows, columns, dtype = self.sizes.m, self.sizes.n, self.precision.storage(value)
            matrix = Matrix(value, 0, rows, columns, columns)
            plain = offset == at[1] * columns + at[2] and value.size == rows * columns
            if not (plain and dtype in _COPIED_RESULTS and can_describe(matrix, dtype)):
                return None
            source, place = kernel.descriptor(matrix, corner, tactic.m, strip.width)
            return f"{source}.load({place})"

        if tactic.tma > 2:
            kernel.copy_tile = copy_tile
        for value in stores:
            index, matrix = partial(self._index_of, value), None
            if tactic.tma > 1:
                matrix = self.result_matrix(value, index, self.sizes.n)
            if matrix is None:
                kernel.store_members([value], *at)
            else:
                shape = tactic.m, strip.width
                self.copy_out(kernel, kernel.member(value), matrix, corner, shape, at)

    def _index_of(self, member: Value, rows: Index, column: Dim) -> Index:
        return self.group.index_of(member, (*rows, column))

    def copy_out(
        self,
        kernel: TritonWriter,
        element: Element,
        matrix: Matrix,
        corner: tuple[Dim, Dim],
        shape: tuple[int, int],
        lanes: Index,
    ) -> None:
        """Has TMA store a tile."""
        data = kernel.call("convert", self.precision.storage(matrix.value), element)
        target, place = kernel.descriptor(matrix, corner, *shape)
        tile = kernel.filled(data, *shape)
        with kernel.storing(matrix.value, element, *lanes):
            kernel.line(f"{target}.store({place}, {tile})")

    def positions_along_k(
        self, kernel: TritonWriter, block: Dim, tactic: ContractionTactic, length: Dim, axis: int
    ) -> tuple[Dim, Within]:
        name = kernel.fresh("k")
        if sym.modulo(length, tactic.k * tactic.splits) == 0:
            # Left as block*size + lane, k splits into a tap that all lanes share and a channel.
            k = block * tactic.k + kernel.lanes(name, tactic.k, axis)
        else:
            k = kernel.tile(name, block, tactic.k, length, axis)
        return k, Within(k, 0, length)

    def _operand(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        side: int,
        strip: Accumulator,
        segment: Segment,
        block: Dim,
    ) -> str:
        """The left or the right tile of one product, at that block of the segment."""
        p, batch, free = self.sizes, strip.at[0], strip.at[1 + side]
        read, extent, first, width = (
            (self.op.left, p.m, strip.first_row, tactic.m),
            (self.op.right, p.n, strip.first_column, strip.width),
        )[side]
        matrix = self.right_matrix if side else self.left_matrices[segment]
        whole_tiles = sym.modulo(segment.run, tactic.k) == 0
        whole_tiles &= sym.modulo(segment.length, tactic.k * tactic.splits) == 0
        stays_inside = whole_tiles or len(self.segments) == 1
        if side and not (stays_inside and self._columns_are_consecutive(tactic)):
            matrix = None
        if matrix is not None and tactic.tma:
            corner = first, segment.place(block * tactic.k) if side else block * tactic.k
            source, place = kernel.descriptor(matrix, corner, width, tactic.k)
            load = f"{source}.load({place}){('.T' if side else '')}"
            return kernel.assign("v", Code(load, 0b11, kernel.depth)).text
        k, inside = self.positions_along_k(kernel, block, tactic, segment.length, 1 - side)
        at = batch, free, segment.place(k)
        element = read(kernel, self.a, self.b, at, Within(free, 0, extent), inside)
        shape = (tactic.k, width) if side else (width, tactic.k)
        return operand_tile(kernel, element, self.dtype, shape, inside)

    def _columns_are_consecutive(self, tactic: ContractionTactic) -> bool:
        """Those of each accumulator. With pairs held apart, it may reach into the next block."""
        distance = self.group.pair_distance
        if not tactic.holds_pairs_apart(distance):
            return True
        return distance % (tactic.n // 2) == 0 or self.sizes.n == 2 * distance
