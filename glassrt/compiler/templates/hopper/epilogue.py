"""Writes a group's members and stores for a tile that warpgroups hold in registers.

Of every chunk of 32 columns, a thread has 8 consecutive ones, in two rows of each block of 64.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from glassrt import symbolic as sym
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.demand import own_cost
from glassrt.compiler.fusion.placement import Placement
from glassrt.ir import Value
from glassrt.ir.graph import counted, on_device
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

CHUNK = 32
VECTOR = 8
# A thread's code for a tile is unrolled. With more long functions it takes minutes to compile.
_MOST_LONG_FUNCTIONS = 192
_LONG = 4  # in the unit of FUNCTIONS
_STRAIGHT = ("exp", "sigmoid", "gelu", "gelu_tanh")  # costly, but with no branch


@dataclass(frozen=True)
class Accumulator:
    """A tile's sums, and where they lie in the result."""

    array: str  # the C++ array of one block of 64 rows, which `block` counts
    dtype: DType
    blocks: int
    columns: int
    pairs_apart: bool  # the tile's first half has one side of its pairs, and the second the other
    first_row: Dim  # the thread's
    column_tile: Dim
    rows: Dim
    width: Dim  # of the result, counted in pairs if the group has them
    position: Callable[[Dim, Dim], Index]  # of a row and a column


def has_known_sizes(group: Group) -> bool:
    """Whether the host knows its shape, and it needs no count from the device but the state's."""
    symbols = (s.expr for node in group.nodes for s in node.symbols)
    return not (on_device(*group.shape) or counted(*symbols))


def can_write(group: Group) -> bool:
    """Whether a thread can hold both sides of each pair, and no slice cuts through its vectors."""
    if not has_known_sizes(group):
        return False
    if group.pair_distance % (CHUNK // 2) and VECTOR % (2 * group.pair_distance):
        return False
    ends = [end for part in group.sections() for end in (part.start, part.stop)]
    return not group.takes_slices or all(end % _vector_width(group) == 0 for end in ends)


def trades_pairs(distance: int) -> bool:
    """Whether the sides of a pair are summed in different threads."""
    return distance % CHUNK == CHUNK // 2


def most_sums(group: Group) -> int:
    """How many sums a thread may finish, for the length of its code."""
    long = (node for node in group.nodes if own_cost(node) >= _LONG)
    count = sum(not is_function(node.output, *_STRAIGHT) for node in long)
    return _MOST_LONG_FUNCTIONS // max(1, count)


def _vector_width(group: Group) -> int:
    return VECTOR // 2 if 0 < group.pair_distance < VECTOR else VECTOR


class Epilogue:
    def __init__(self, kernel: CudaWriter, tile: Accumulator) -> None:
        self.kernel, self.tile, self.group = kernel, tile, kernel.group
        self.width = _vector_width(self.group)
        self.vectors = tile.columns // self.group.sides // self.width  # in a row of the tile
        self.quad = kernel.variable("quad", 4)

    def write(self, stores: list[Value]) -> None:
        kernel, group = self.kernel, self.group
        if not group.takes_slices:
            self._section(0, self.tile.width, {x: list(group.members[x]) for x in stores})
            return
        if trades_pairs(group.pair_distance):
            with kernel.unrolled("block", self.tile.blocks):
                kernel.line(f"gather_pairs<{group.pair_distance}>({self.tile.array}, quad);")
        span = self.vectors * self.width
        for section, placements in group.sections().items():
            ends = section.start - span + 1, section.stop
            reached = kernel.holds(Within(self.tile.column_tile * span, *ends))
            with kernel.block(f"if ({reached.code if reached else 'true'})"):
                self._section(section.start, len(section), placements)

    def _section(self, start: int, length: Dim, stores: dict[Value, list[Placement]]) -> None:
        """Its positions are those from `start` on, along the last axis of the group."""
        kernel, tile, group = self.kernel, self.tile, self.group
        norms = _norms_behind(stores)
        # A norm needs all the chunks of a head before it can finish any.
        together = group.head_width // group.sides // (4 * self.width) if norms else 1
        with (
            self._parts(self.vectors // 4 // together) as part,
            kernel.unrolled("block", tile.blocks) as block,
            kernel.unrolled("r", 2) as r,
        ):
            row = kernel.inside("row", tile.first_row + 64 * block + 8 * r, tile.rows)
            each = partial(self._each_position, row, part * together, together, start, length)
            for norm in norms:
                self._provide_norm(norm, each)
            with each() as column:
                self._store(stores, row, column)

    def _parts(self, count: int) -> contextlib.AbstractContextManager[Dim]:
        """The outermost loop: over the tile's chunks, or over its heads if they have norms."""
        return self.kernel.unrolled("part", count)

    def _store(self, stores: dict[Value, list[Placement]], row: Dim, column: Dim) -> None:
        kernel = self.kernel
        for value, placements in stores.items():
            for placement in placements:
                index = self.group.index_at(placement, kernel.position)
                when = placement.conditions(kernel.position)
                kernel.store(value, index, kernel.member(value, placement), row, column, when=when)

    @contextlib.contextmanager
    def _each_position(
        self, row: Dim, first_chunk: Dim, chunks: int, start: int, length: Dim
    ) -> Iterator[Dim]:
        kernel, tile = self.kernel, self.tile
        with kernel.unrolled("piece", chunks) as piece:
            chunk = first_chunk + piece
            number = tile.column_tile * self.vectors + 4 * chunk + self.quad - start // self.width
            with kernel.vector("column", number, self.width, length) as column:
                kernel.move_to(tile.position(row, start + column))
                sums = (self._sum(chunk, side) for side in range(self.group.sides))
                kernel.provide(*(Element(code, tile.dtype) for code in sums))
                yield column

    def _sum(self, chunk: Dim, side: int) -> str:
        """The register that holds the position `e` of this chunk of positions."""
        e, group = self.kernel.trip, self.group
        if self.width < VECTOR:
            e = group.column_at(e, side)
        elif self.tile.pairs_apart:
            chunk += side * self.tile.columns // (2 * CHUNK)
        elif trades_pairs(group.pair_distance):
            chunk = 2 * chunk + side
        else:
            chunk = sym.floordiv(group.column_at(chunk * CHUNK, side), CHUNK)
        register = self.kernel.format(16 * chunk + 4 * sym.floordiv(e, 2) + sym.modulo(e, 2)).text
        return f"{self.tile.array}[{register} + 2 * r]"

    def _provide_norm(
        self, norm: Value, each: Callable[[], contextlib.AbstractContextManager[Dim]]
    ) -> None:
        """Takes the statistics of the row's head, from the four threads that share it."""
        kernel, op, (x,), real = self.kernel, norm.op, norm.inputs, dtypes.FLOAT32
        assert isinstance(op, Normalize)
        placements, center = self.group.members[norm], None

        def centered(placement: Placement) -> Element:
            element = kernel.call("convert", real, kernel.member(x, placement.operands[x]))
            return element if center is None else kernel.call("sub", real, element, center)

        def mean(term: str) -> Element:
            total = kernel.fresh("sum")
            kernel.line(f"float {total} = 0;")
            with each():
                for placement in placements:
                    kernel.line(f"{total} += {term.format(centered(placement).code)};")
            return kernel.compute(f"sum_over_quad({total}) / {self.group.head_width}", real)

        if op.center:
            center = mean("{0}")
        epsilon = kernel.literal(op.epsilon, real)
        gain = kernel.compute("rsqrtf({0} + {1})", real, mean("{0} * {0}"), epsilon)

        def normalized(placement: Placement) -> Element:
            return kernel.call("mul", real, centered(placement), gain)

        kernel.providers.update({each: partial(normalized, each) for each in placements})


def _norms_behind(stores: dict[Value, list[Placement]]) -> list[Value]:
    """The members that normalize on the way to these stores, in the order of the graph."""
    seen = {placement: value for value, own in stores.items() for placement in own}
    pending = list(seen)
    while pending:
        for value, placement in pending.pop().operands.items():
            if placement not in seen:
                seen[placement] = value
                pending.append(placement)
    norms = {value for value in seen.values() if isinstance(value.op, Normalize)}
    return sorted(norms, key=lambda value: value.node.serial)
