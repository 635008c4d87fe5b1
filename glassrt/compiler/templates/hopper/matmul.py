"""Hopper's matmul, and convolution through TMA's im2col mode. The kernel is matmul.cu."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen import tensor_maps
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.descriptors import Matrix, operand_matrix
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.tensor_maps import ROW_BYTES
from glassrt.compiler.codegen.writer import Scratch, State
from glassrt.compiler.fusion.demand import own_cost
from glassrt.compiler.templates.contraction import ContractionTemplate, Segment
from glassrt.compiler.templates.hopper import instructions
from glassrt.compiler.templates.hopper.epilogue import (
    CHUNK,
    Accumulator,
    Epilogue,
    can_write,
    most_sums,
)
from glassrt.compiler.templates.hopper.matmul_tactics import (
    HopperMatmulTactic,
    HopperProblem,
    ranked_tactics,
)
from glassrt.compiler.templates.hopper.moments import EpilogueWithMoments
from glassrt.ir.ops.linear import Conv, NormedMatMul, is_finite
from glassrt.ir.ops.moments import PartialMoments
from glassrt.plan.plan import COUNTER_SLOTS, Im2col
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import unravel

# Below this many multiply-adds, a kernel that takes a whole multiprocessor starts too slowly.
_LEAST_WORK = 1 << 27
_LARGE_WORK = 1 << 31
_HEAVY_EPILOGUE = 10  # in the unit of FUNCTIONS
_LONGEST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # that im2col has for padding and taps, by the image's rank


class HopperMatmul:
    """A source of candidates for the group of a contraction's template."""

    tactic_type: ClassVar[type[Tactic]] = HopperMatmulTactic

    def __init__(self, template: ContractionTemplate) -> None:
        self.template, self.group, self.sizes = template, template.group, template.sizes
        self.op, self.a, self.b = template.op, template.a, template.b
        self.itemsize = template.dtype.itemsize
        self.depth = ROW_BYTES // self.itemsize  # of one step
        self.moments = next(
            (x for x in self.group.stores if isinstance(x.op, PartialMoments)), None
        )
        batches = self.sizes.batch
        self._batch = 0 if batches == 1 else sym.index("batch", batches)

    def tactics(self, sizes: Sizes) -> list[HopperMatmulTactic]:
        if self._work(sizes) < _LEAST_WORK or size_at(self.sizes.m, sizes) < 64 or not self.applies:
            return []
        return ranked_tactics(self.problem(sizes), self.template.hardware)

    def leads(self, sizes: Sizes) -> bool:
        return self._work(sizes) >= _LARGE_WORK and sym.hint(self.sizes.k) >= 256

    def _work(self, sizes: Sizes) -> int:
        return size_at(self.sizes.multiply_adds, sizes)

    def problem(self, sizes: Sizes) -> HopperProblem:
        p, group = self.sizes, self.group
        cost = sum(own_cost(value.node) for value in group.members)
        return HopperProblem(
            batch=size_at(p.batch, sizes),
            m=size_at(p.m, sizes),
            n=size_at(p.n, sizes),
            steps=self._total_steps,
            promotes=self.template.dtype == dtypes.FLOAT8,
            pair_distance=group.pair_distance,
            head_width=group.head_width,
            heavy_epilogue=cost > _HEAVY_EPILOGUE or self.moments is not None,
            most_sums=most_sums(group),
            gathers_pixels=self._im2col is not None,
            moments_over=0
            if self.moments is None
            else size_at(sym.product(group.shape[1:-1]), sizes),
        )

    @cached_property
    def applies(self) -> bool:
        template, op, p = self.template, self.op, self.sizes
        if template.dtype not in instructions.OPERAND_TYPES or isinstance(op, NormedMatMul):
            return False
        if not isinstance(p.k, int):
            return False
        if isinstance(op, Conv) and (op.groups != 1 or op.has_filler):
            return False
        # A step that runs past its channels multiplies zeros by the weights that follow.
        overhangs = any(sym.modulo(part.run, self.depth) != 0 for part in template.segments)
        if overhangs and template.segments[0].run != p.k and not is_finite(self.b):
            return False
        return can_write(self.group) and all([*self._lefts, self._right])

    def _module(self, file: str, kernel: CudaWriter, columns: int, cluster: int) -> CudaModule:
        template = self.template
        definitions = [
            source_file(__package__, "hopper.cuh"),
            instructions.mma("mma", columns, template.dtype),
            instructions.cluster_dims(cluster),
            f"using Sum = {kernel.renderer.type_name(template.sum_type)};",
        ]
        return CudaModule(template.name, source_file(__package__, file), definitions)

    def candidate(self, tactic: HopperMatmulTactic, state: State) -> Candidate:
        template, p, (down, across) = self.template, self.sizes, tactic.cluster
        kernel = CudaWriter(self.group, template.precision, state)
        row_tiles = sym.ceildiv(p.m, tactic.m * down) * down
        column_tiles = sym.ceildiv(p.n, tactic.n * across) * across
        pairs_apart = tactic.holds_pairs_apart(self.group.pair_distance)

        module = self._module("matmul.cu", kernel, tactic.n, cluster=down * across)
        module.constants = {
            "GROUPS": tactic.groups,
            "BLOCKS": tactic.blocks,
            "TILE_N": tactic.n,
            "PINGPONG": tactic.pingpong,
            "CLUSTER_M": down,
            "CLUSTER_N": across,
            "SPLITS": tactic.splits,
            "STAGES": tactic.stages,
            "PROMOTE": template.dtype == dtypes.FLOAT8,
            "VECTORS_FROM_TMA": self._interleaves,
        }
        steps = self._total_steps // tactic.splits
        module.sizes = {"batches": p.batch, "rows": p.m, "columns": p.n, "steps": steps}

        def place() -> tuple[Dim, Dim, Dim]:
            batch = 0 if p.batch == 1 else kernel.variable("batch", p.batch)
            row_tile = kernel.variable("row_tile", row_tiles)
            return batch, row_tile, kernel.variable("column_tile", column_tiles)

        if self.group.backwards:
            kernel.holes["direction"] = ["tile = tiles / SPLITS - 1 - tile;"]
        with kernel.hole("loads"):
            self._write_loads(kernel, module, tactic, pairs_apart, *place()[1:])
        tiles = p.batch * row_tiles * column_tiles
        if tactic.splits > 1:
            with kernel.hole("splits"):
                self._write_splits(kernel, tactic, tiles)
        with kernel.hole("epilogue"):
            batch, row_tile, column_tile = place()
            tile = Accumulator(
                "total[block]",
                template.sum_type,
                tactic.blocks,
                tactic.n,
                pairs_apart,
                row_tile * tactic.m
                + kernel.variable("thread_row", tactic.m - 64 * tactic.blocks + 56),
                column_tile,
                p.m,
                sym.floordiv(p.n, self.group.sides),
                lambda row, column: self.op.result_index(self.a, self.b, (batch, row, column)),
            )
            if self.moments is None:
                Epilogue(kernel, tile).write(self.group.stores)
            else:
                module.definitions.append(source_file(__package__, "moments.cuh"))
                epilogue = EpilogueWithMoments(kernel, tile, tactic, row_tile, self.moments)
                epilogue.write(self.group.stores)

        for matrix in filter(None, [*self._lefts, self._right]):
            kernel.guard += matrix.limits
            kernel.extents.add(matrix.value.size)
        resident = max(2, template.hardware.multiprocessors // 2 * 2)
        blocks = sym.minimum(tiles * tactic.splits, resident)
        return module.candidate(
            kernel, tactic, blocks, tactic.shared_bytes(self.moments is not None)
        )

    def _write_splits(self, kernel: CudaWriter, tactic: HopperMatmulTactic, tiles: Dim) -> None:
        most = COUNTER_SLOTS // (4 * tactic.groups)  # each warp has a counter
        count = sym.minimum(tiles, most) * tactic.splits * tactic.m * tactic.n
        workspace = kernel.pointer(Scratch("workspace", self.template.sum_type, count))
        counters = kernel.pointer(Scratch("counters", dtypes.INT32))
        kernel.guard.append(most - tiles)
        kernel.line("const u32 part = (tile / SPLITS * CLUSTER + rank) * 4 * GROUPS + warp;")
        arguments = f"total, {workspace}, {counters}, part, tile % SPLITS, lane"
        kernel.line(f"if (!add_up_splits<SPLITS>({arguments})) continue;")

    def _write_loads(
        self,
        kernel: CudaWriter,
        module: CudaModule,
        tactic: HopperMatmulTactic,
        pairs_apart: bool,
        row_tile: Dim,
        column_tile: Dim,
    ) -> None:
        down, across = tactic.cluster
        rank, right = kernel.variable("rank", down * across), self._right
        assert right is not None
        # Each block of a cluster loads one half of the operand that both need.
        rows, left_half = tactic.m // across, rank if across > 1 else 0
        halves = [rank] if down > 1 else [0, 1] if pairs_apart else [0]
        columns = tactic.n // 2 if down > 1 or pairs_apart else tactic.n

        boxes = (
            tensor_maps.boxes_of_interleaved_rows
            if self._interleaves
            else tensor_maps.boxes_of_rows
        )
        module.maps["right"] = boxes(right, self.itemsize, columns)
        for number, matrix in enumerate(self._lefts):
            assert matrix is not None
            module.maps[f"left{number}"] = (
                tensor_maps.boxes_of_pixels(matrix, self.a.shape[:-1], self.itemsize, rows, im2col)
                if (im2col := self._im2col)
                else tensor_maps.boxes_of_rows(matrix, self.itemsize, rows)
            )
        left_rank, right_rank = (len(module.maps[name].sizes) for name in ("left0", "right"))
        module.definitions += [
            instructions.tma_load("load_left", left_rank, across > 1, bool(self._im2col)),
            instructions.tma_load("load_right", right_rank, down > 1),
        ]

        def load(side: str, name: str, first_row: Dim, coordinates: list[Dim]) -> None:
            target = f"{side}_tile + {kernel.format(first_row * ROW_BYTES).text}"
            where = ", ".join(kernel.format(dim).text for dim in coordinates)
            kernel.line(f"load_{side}({target}, {name}, ring.full(), {where});")

        for number, segment, tap, channel in self._each_segment(kernel):
            matrix = self._lefts[number]
            assert matrix is not None
            row = row_tile * tactic.m + left_half * rows
            at = self._left_coordinates(matrix, row, segment, tap)
            load("left", f"left{number}", left_half * rows, [channel, *at])
            k = tap * segment.period + segment.first + channel
            for half in halves:
                column = column_tile * tactic.n + half * columns
                if pairs_apart:
                    column = (
                        self.group.column_at(column_tile * columns)
                        + half * self.group.pair_distance
                    )
                at = [column, tensor_maps.slab_of(right, self.itemsize)]
                if self._interleaves:
                    at = [0, 0, 0, sym.floordiv(column, CHUNK)]
                load("right", "right", half * columns, [k, *at])

    def _each_segment(self, kernel: CudaWriter) -> Iterator[tuple[int, Segment, Dim, Dim]]:
        """In a branch that holds for its steps, with the step's tap and first channel."""
        first, segments = 0, self._segments
        for number, segment in enumerate(segments):
            count = self._steps(segment)
            branch = kernel.block(f"if (step >= {first} && step < {first + count})")
            with branch if len(segments) > 1 else contextlib.nullcontext():
                kernel.line(f"const int own_step = step - {first};")
                per_tap = ceil_div(sym.hint(segment.run), self.depth)
                tap, part = sym.divide(kernel.variable("own_step", count), per_tap)
                yield number, segment, tap, part * self.depth
            first += count

    def _left_coordinates(self, matrix: Matrix, row: Dim, part: Segment, tap: Dim) -> list[Dim]:
        """All but the first, the innermost first. For im2col, the tap's offsets follow them."""
        op = self.op
        if not (self._im2col and isinstance(op, Conv)):
            return [row, tensor_maps.slab_of(matrix, self.itemsize)]
        image, *pixel = unravel(row, (2, *self.group.root.output.shape[1:-1]))
        corner = [at * stride - pad for at, stride, pad in zip(pixel, op.strides, op.before)]
        offsets = [at * gap for at, gap in zip(unravel(tap, op.kernel(self.b)), op.dilations)]
        return [*reversed(corner), image, *reversed(op.before if part.is_shortcut else offsets)]

    def _steps(self, segment: Segment) -> int:
        length, run = sym.fixed((segment.length, segment.run))
        return length // run * ceil_div(run, self.depth)

    @property
    def _segments(self) -> list[Segment]:
        return self.template.segments

    @cached_property
    def _total_steps(self) -> int:
        return sum(map(self._steps, self._segments))

    @cached_property
    def _im2col(self) -> Im2col | None:
        """How TMA walks a convolution's image, unless that is a plain matrix or beyond it."""
        op = self.op
        if not isinstance(op, Conv) or all(self.template.left_matrices.values()):
            return None
        if sym.symbols_in(*op.before, *op.after, *self.b.shape) or len(op.strides) > 3:
            return None
        reach = [(n - 1) * gap for n, gap in zip(sym.fixed(op.kernel(self.b)), op.dilations)]
        lower = tuple(-pad for pad in sym.fixed(op.before))
        upper = tuple(pad - n for pad, n in zip(sym.fixed(op.after), reach))
        half = 1 << _CORNER_BITS[len(op.strides)] - 1
        fits = all(-half <= corner < half for corner in lower + upper) and max(reach) < 2 * half
        return (
            Im2col(lower, upper, op.strides)
            if fits and max(op.strides) <= _LONGEST_STRIDE
            else None
        )

    @cached_property
    def _lefts(self) -> list[Matrix | None]:
        """For each segment. With im2col, a row is a pixel of the input."""
        pixels = self.a.shape[:-1]

        def matrix(part: Segment) -> Matrix | None:
            if self._im2col:
                return self._matrix(
                    lambda reader, row, k: reader.read(
                        self.a, (*unravel(row, pixels), part.channel + k)
                    ),
                    sym.product(pixels),
                    part.run,
                )
            return (
                self._matrix(
                    lambda reader, row, k: self.op.left(
                        reader, self.a, self.b, (self._batch, row, part.place(k))
                    ),
                    self.sizes.m,
                    part.length,
                )
                if part.run == part.length
                else None
            )

        return list(map(matrix, self.template.segments))

    @cached_property
    def _right(self) -> Matrix | None:
        return self._matrix(
            lambda reader, row, k: self.op.right(reader, self.a, self.b, (self._batch, row, k)),
            self.sizes.n,
            self.sizes.k,
        )

    @property
    def _interleaves(self) -> bool:
        """Otherwise threads trade their sums afterwards, which is slower."""
        assert self._right is not None
        return sym.modulo(self.sizes.n, CHUNK) == 0 and not tensor_maps.is_batched(self._right)

    def _matrix(
        self, read: Callable[[Any, Dim, Dim], object], rows: Dim, columns: Dim
    ) -> Matrix | None:
        return operand_matrix(self.group, self.template.precision, read, rows, columns)
