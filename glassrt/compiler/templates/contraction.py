"""The template for matmul, and for convolution as an implicit one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Matrix, can_describe, matrix_at, matrix_read
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.source import BEFORE_WAIT, Code
from glassrt.compiler.codegen.template import Sizes, Template, size_at
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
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
from glassrt.compiler.templates.tensor_cores import (
    SHORT_SUM,
    added_product,
    operand_tile,
    sums_in_two_stages,
)
from glassrt.ir import Value
from glassrt.ir.ops.linear import SUM_TYPES, Contraction, NormedMatMul
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

_LARGEST_PREFETCH = 24 << 20  # about half of L2
# With at most this many results, a thread has registers to load the epilogue's operands first.
_EARLY_LOADS_PER_THREAD = 16
_COPIED_RESULTS = (*dtypes.HALVES, *SUM_TYPES)


class Accumulator(NamedTuple):
    """Some of a tile's columns, with a variable of their own."""

    total: str
    at: Index  # the batch, the rows and the columns
    position: Index  # the same, in the result
    first_row: Dim
    first_column: Dim
    width: int


class Segment(NamedTuple):
    """A part of the sum: of every `period` positions along k, the `run` from `first` on."""

    length: Dim
    run: Dim
    first: Dim
    period: Dim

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
        self.name += {dtypes.INT8: "_int8", dtypes.FLOAT8: "_fp8"}.get(self.dtype, "")

    @cached_property
    def matrices(self) -> tuple[Matrix | None, Matrix | None]:
        """Each operand, if TMA can load it."""
        p = self.sizes
        if self.hardware.architecture != 90 or p.batch != 1 or self.dtype.itemsize > 2:
            return None, None

        def plain(read: Callable[..., Element], rows: Dim) -> Matrix | None:
            def access(reader: Any, row: Dim, k: Dim) -> Element:
                return read(reader, self.a, self.b, (0, row, k))

            matrix = matrix_read(self.group, access, rows, p.k) if isinstance(p.k, int) else None
            fits = matrix and self.precision.storage(matrix.value) == self.dtype
            return matrix if matrix and fits and can_describe(matrix, self.dtype) else None

        return plain(self.op.left, p.m), plain(self.op.right, p.n)

    def _result_matrix(self, value: Value) -> Matrix | None:
        def locate(m: Dim, n: Dim) -> tuple[Value, Index]:
            return value, self.group.index_of(
                value, self.op.result_index(self.a, self.b, (0, m, n))
            )

        dtype = self.precision.storage(value)
        matrix = matrix_at(locate, self.sizes.m, self.sizes.n) if dtype in _COPIED_RESULTS else None
        return matrix if matrix and can_describe(matrix, dtype) else None

    def _epilogue_reads_tile(self) -> bool:
        size, members = self.group.root.output.size, self.group.members
        later = (value for value in members if value.node is not self.group.root)
        return any(x.size == size and x not in members for value in later for x in value.inputs)

    @cached_property
    def segments(self) -> list[Segment]:
        return [Segment(self.sizes.k, self.sizes.k, 0, self.sizes.k)]

    def problem(self, sizes: Sizes) -> Problem:
        p = self.sizes
        exact = self.dtype == dtypes.FLOAT32 and self.precision.mode_of(self.group.root) == "fp32"
        batch, m, n, k = (size_at(dim, sizes) for dim in (p.batch, p.m, p.n, p.k))
        return Problem(
            batch,
            m,
            n,
            k,
            run=size_at(self.a.shape[-1], sizes),
            itemsize=self.dtype.itemsize,
            passes=3 if exact else 1,
            can_split=isinstance(p.k, int),
            plain_operands=sum(matrix is not None for matrix in self.matrices),
            reads_tile=self._epilogue_reads_tile(),
            two_stages=sums_in_two_stages(self.dtype, self.hardware),
        )

    def tactics(self, sizes: Sizes) -> list[ContractionTactic | VectorTactic]:
        problem = self.problem(sizes)
        few = problem.m <= MOST_VECTORS and self.dtype not in SUM_TYPES
        few &= not problem.gathers_moments
        vectors = vector_tactics(problem.n, problem.k, self.hardware) if few else []
        if isinstance(self.op, NormedMatMul):
            return [*vectors]
        tiles = ranked_tactics(problem, self.hardware)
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
        if tactic.tma:
            kernel.guard.append((1 << 31) - 1 - tactic.m - sym.maximum(p.m, p.n))
        first_column = column_block * tactic.n
        strips = []
        for number, width in enumerate(tactic.widths):
            at = batch, m, kernel.span(f"n{number or ''}", first_column, width, p.n, axis=1)
            total = self.new_total(kernel, number, tactic.m, width)
            index = self.op.result_index(self.a, self.b, at)
            strips.append(Accumulator(total, at, index, first_row, first_column, width))
            first_column += width
        self._prefetch_weights(kernel)

        kernel.load_early = False
        for segment in self.segments:
            trips = sym.ceildiv(segment.length, tactic.k * tactic.splits)
            with kernel.loop("step", trips) as step, kernel.loading_operands():
                block = split * trips + step
                left = self._operand(kernel, tactic, 0, strips[0], segment, block)
                rights = [self._operand(kernel, tactic, 1, s, segment, block) for s in strips]
                for strip, right in zip(strips, rights):
                    self.add_product(kernel, strip.total, left, right, tactic.k)

        kernel.load_early = tactic.m * tactic.n <= _EARLY_LOADS_PER_THREAD * 32 * tactic.warps
        kernel.load_vectors_early = tactic.n <= 4 * _EARLY_LOADS_PER_THREAD  # a thread has n/4
        with contextlib.ExitStack() as blocks:
            if tactic.splits > 1:
                parts = PartialResults(
                    kernel, tactic.splits, {"total": (tactic.m, tactic.n)}, self.sum_type
                )
                blocks.enter_context(parts.as_last_to_arrive())
                for part in range(tactic.splits):
                    kernel.line(f"total {'+=' if part else '='} {parts.load('total', part)}")
            yield self._halves(kernel, tactic, *strips) if tactic.halves else strips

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
        kernel.providers[self.group.root.output] = lambda: Element(strip.total, self.sum_type, 0b11)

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
            matrix = self._result_matrix(value) if tactic.tma > 1 else None
            if matrix is None:
                kernel.store_members([value], *at)
                continue
            data = kernel.call("convert", self.precision.storage(value), kernel.member(value))
            target, place = kernel.descriptor(matrix, corner, tactic.m, strip.width)
            tile = kernel.filled(data, tactic.m, strip.width)
            with kernel.storing(value, kernel.member(value), *at):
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
        matrix = self.matrices[side] if tactic.tma else None
        whole_tiles = sym.modulo(segment.run, tactic.k) == 0
        whole_tiles &= sym.modulo(segment.length, tactic.k * tactic.splits) == 0
        if matrix is not None and (whole_tiles or len(self.segments) == 1):
            corner = first, segment.place(block * tactic.k)
            source, place = kernel.descriptor(matrix, corner, width, tactic.k)
            load = f"{source}.load({place}){('.T' if side else '')}"
            return kernel.assign("v", Code(load, 0b11, kernel.depth)).text
        k, inside = self.positions_along_k(kernel, block, tactic, segment.length, 1 - side)
        at = batch, free, segment.place(k)
        element = read(kernel, self.a, self.b, at, Within(free, 0, extent), inside)
        shape = (tactic.k, width) if side else (width, tactic.k)
        return operand_tile(kernel, element, self.dtype, shape, inside)

    def _prefetch_weights(self, kernel: TritonWriter) -> None:
        """Start the weights on their way from memory while the previous kernel still runs."""
        if self.b.array is None or self.b.size == 1 or not self.hardware.dependent_launch:
            return
        itemsize = self.precision.storage(self.b).itemsize
        total = min(self.b.array.size * itemsize, _LARGEST_PREFETCH) // 16 * 16
        first_wave = sym.minimum(kernel.grid, self.hardware.multiprocessors)
        share = kernel.as_tensor(sym.ceildiv(total // 16, first_wave) * 16).text
        start = f"tl.minimum(program, {self.hardware.multiprocessors}) * {share}"
        kernel.line(f"first_byte = ({start}).to(tl.int32)", BEFORE_WAIT)
        nbytes = f"tl.minimum({share}, {total} - first_byte).to(tl.int32)"
        kernel.line(
            f"prefetch({kernel.pointer(self.b)} + first_byte // {itemsize}, {nbytes})", BEFORE_WAIT
        )
