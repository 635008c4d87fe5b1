"""The stores of a matmul whose members are slices, so that its columns go different ways."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion.placement import Placement
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.product_tiles import Accumulator, join_pairs, split_pairs
from glassrt.ir import Value
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.algebra import recombine
from glassrt.symbolic.indexing import Index, Within, ravel

if TYPE_CHECKING:
    from glassrt.compiler.templates.contraction import ContractionTemplate


class SectionWriter:
    """For one section of `Group.sections`. Tiles that lie outside it skip its work."""

    def __init__(
        self,
        template: ContractionTemplate,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        strip: Accumulator,
        section: range,
    ) -> None:
        self.template, self.group, self.kernel = template, template.group, kernel
        self.tactic, self.strip, self.section = tactic, strip, section
        self.start = strip.first_column - section.start  # of the tile, within the section
        self.aligned = sym.modulo(self.start, strip.width) == 0
        self._loaded: dict[tuple[Value, Dim], tuple[str, str]] = {}

    def write(self, stores: dict[Value, list[Placement]]) -> None:
        kernel, strip = self.kernel, self.strip
        kernel.move_to(strip.position)  # what another section computed holds only on its lanes
        with self._where_reached():
            lane = self._lanes(1)
            kernel.position = (*strip.position[:-1], self.section.start + lane)
            if self.group.pair_distance == 1:
                kernel.copy_tile = partial(self._load_with_neighbour, lane)
            for value, placements in stores.items():
                if self._lie_as_columns(value, placements):
                    self._store_joined(value, *placements)
                    continue
                for placement in placements:
                    element = kernel.member(value, placement)
                    index = partial(self._index, placement)
                    self._store(value, element, index, lane, 1, placement)

    @contextlib.contextmanager
    def _where_reached(self) -> Iterator[None]:
        first, end = self.section.start - self.strip.width + 1, self.section.stop
        reached = self.kernel.holds(Within(self.strip.first_column, first, end))
        with self.kernel.block(f"if {reached.code}:") if reached else contextlib.nullcontext():
            yield

    def _lanes(self, scale: int) -> Dim:
        """The tile's positions within the section. What uses them stays inside the branch."""
        kernel, name, width = self.kernel, self.kernel.fresh("part"), self.strip.width
        extent = len(self.section) * scale
        lanes = kernel.lanes(f"{name}_lane", width * scale, axis=1)
        code = kernel.format(self.start * scale + lanes)._replace(depth=kernel.depth)
        tests = [] if self.aligned else [f"({name} >= 0)"]
        if not self.aligned or len(self.section) % width:
            tests.append(f"({name} < {extent})")
        bound = Code(" & ".join(tests), code.axes, code.depth) if tests else None
        return kernel.declare(name, code, extent, bound)

    def _load_with_neighbour(self, lane: Dim, value: Value, offset: Dim) -> str | None:
        """Every other element of a table's row comes from one load of all of it, in vectors."""
        (symbol,) = sym.symbols_in(lane)
        side = sym.modulo(offset, 2)
        step = sym.substitute(offset, {symbol: 1}) - sym.substitute(offset, {symbol: 0})
        by_row = not sym.symbols_in(offset).isdisjoint(sym.symbols_in(self.strip.at[1]))
        if not (step == 2 and by_row and isinstance(side, int) and sym.modulo(value.size, 2) == 0):
            return None
        kernel, key = self.kernel, (value, offset - side)
        if key not in self._loaded:
            pair, inner = sym.divide(self._lanes(2), 2)
            both = recombine(sym.substitute(offset - side, {symbol: pair}) + inner)
            shape = self.tactic.m, 2 * self.strip.width
            tile = kernel.filled(kernel.read(value, (*(0,) * (value.rank - 1), both)), *shape)
            self._loaded[key] = split_pairs(kernel, tile, *shape, 1)
        return self._loaded[key][side]

    def _index(self, placement: Placement, rows: Index, lane: Dim) -> Index:
        return self.group.index_at(placement, (*rows, self.section.start + lane))

    def _lie_as_columns(self, value: Value, placements: Sequence[Placement]) -> bool:
        """Whether these are the two sides of pairs, as far apart in memory as in the product."""
        distance, section = self.group.pair_distance, self.section
        if len(placements) != 2 or not distance or self.strip.width % distance:
            return False
        if section.start % distance or section.stop % distance:
            return False
        apart = [b - a for a, b in zip(*(placement.index for placement in placements))]
        gaps = any(placement.has_gaps for placement in placements)
        return not gaps and not sym.symbols_in(*apart) and ravel(apart, value.shape) == distance

    def _store_joined(self, value: Value, first: Placement, second: Placement) -> None:
        """One store of consecutive columns, in place of two that leave holes for each other."""
        kernel, distance = self.kernel, self.group.pair_distance
        dtype = dtypes.compute_type(value.dtype)
        a, b = (kernel.call("convert", dtype, kernel.member(value, p)) for p in (first, second))
        element = join_pairs(kernel, a, b, self.tactic.m, self.strip.width, distance)

        def index(rows: Index, column: Dim) -> Index:
            lane = sym.floordiv(column, 2 * distance) * distance + sym.modulo(column, distance)
            side = sym.modulo(sym.floordiv(column, distance), 2)
            parts = zip(self._index(first, rows, lane), first.index, second.index)
            return tuple(recombine(at + side * (b - a)) for at, a, b in parts)

        self._store(value, element, index, self._lanes(2), 2, first)

    def _store(
        self,
        value: Value,
        element: Element,
        index: Callable[[Index, Dim], Index],
        lane: Dim,
        scale: int,
        placement: Placement,
    ) -> None:
        """`lane` counts `scale` columns for each position of the section."""
        kernel, strip = self.kernel, self.strip
        lanes, matrix = (*strip.at[:2], lane), None
        if self.tactic.tma > 1 and self.aligned and not placement.has_gaps:
            matrix = self.template.result_matrix(value, index, len(self.section) * scale)
        if matrix is None:
            at, when = index(strip.position[:-1], lane), placement.conditions(kernel.position)
            kernel.store(value, at, element, *lanes, when=when)
        else:
            corner, shape = (
                (strip.first_row, self.start * scale),
                (self.tactic.m, strip.width * scale),
            )
            self.template.copy_out(kernel, element, matrix, corner, shape, lanes)
