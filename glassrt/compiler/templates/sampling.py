"""The template for sampling: a tile is some queries of one head, by some channels.

Coordinates and weights are vectors along the queries, so all channels share them. A query's points
can be spread over several rows of the tile, which are added up at the end. Neighbouring threads
then read neighbouring coordinates, and more loads are in flight when queries are few.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import (
    Sizes,
    Tactic,
    Template,
    ceil_div,
    power_of_two_above,
    size_at,
)
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir.ops.sampling import Sample, behind_views, lies_in_planes
from glassrt.ir.ops.views import Transpose
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, unravel

_VECTOR_BYTES = 16
_LINE_BYTES = 128
_MOST_PLANAR_SAMPLES = 8  # they are unrolled


@dataclass(frozen=True)
class SampleTactic(Tactic):
    queries: int
    channels: int
    points: int = 1  # rows for each query
    planar: bool = False  # a thread takes one query, and its channels one after another

    def __str__(self) -> str:
        details = (" in planes" if self.planar else "") + (
            f", {self.points} points at once" if self.points > 1 else ""
        )
        return f"tile {self.queries}x{self.channels}{details}, {self.warps} warps"


class SampleTemplate(Template):
    name = "sample"

    @property
    def op(self) -> Sample:
        assert isinstance(self.group.root.op, Sample)
        return self.group.root.op

    def tactics(self, sizes: Sizes) -> list[SampleTactic]:
        batch, queries, _, channels = (size_at(dim, sizes) for dim in self.group.shape)
        image = self.group.root.inputs[2]
        if lies_in_planes(image):
            width = min(channels, max(1, _MOST_PLANAR_SAMPLES // sum(self.op.counts)))
            shapes = [(width, 4), (width, 8), (width, 2), (ceil_div(width, 2), 4), (1, 4)]
            found = [SampleTactic(32 * n, columns, planar=True, warps=n) for columns, n in shapes]
            return list(dict.fromkeys(found))

        most_queries = power_of_two_above(batch * queries)
        itemsize = self.precision.storage(behind_views(image, (0,) * 4)[0]).itemsize
        line = min(power_of_two_above(channels), _LINE_BYTES // itemsize)
        spread = math.gcd(4, *self.op.counts)
        # Channels, rows for each query, 16-byte vectors for each thread, and warps.
        choices = [(line, spread, vectors, 4) for vectors in (1, 2)]
        if spread > 1:
            choices += [(line, 1, 1, 4), (line, spread, 2, 8), (line, spread, 1, 2)]
            choices += [(line, spread // 2, 1, 4), (line, spread, 4, 4)]
        else:
            wide = min(power_of_two_above(channels), 2 * line)
            choices += [(line, 1, 4, 4), (line, 1, 2, 8), (wide, 1, 2, 4), (wide, 1, 4, 8)]
            choices += [(max(1, line // 2), 1, 2, 4)]
            if self._stores_planes():  # a row of the result should fill whole sectors
                choices = choices[2:] + choices[:2]
        found = []
        for columns, points, vectors, warps in choices:
            threads_in_row = max(1, columns * itemsize // _VECTOR_BYTES)
            rows = min(max(1, 32 * warps * vectors // (threads_in_row * points)), most_queries)
            found.append(SampleTactic(rows, columns, points, warps=warps))
        return list(dict.fromkeys(found))

    def write(self, kernel: TritonWriter, tactic: SampleTactic) -> None:
        batch, queries, heads, channels = self.group.shape
        count = batch * queries
        block, head, part = kernel.programs(
            sym.ceildiv(count, tactic.queries), heads, sym.ceildiv(channels, tactic.channels)
        )
        if not isinstance(head, int):
            head = kernel.bounded("head", head, heads)
        query = kernel.tile("query", block, tactic.queries, count, axis=0)
        if tactic.planar:
            for offset in range(tactic.channels):
                number = part * tactic.channels + offset
                if not isinstance(number, int):
                    number = kernel.bounded(kernel.fresh("channel"), number, channels)
                kernel.move_to((*unravel(query, (batch, queries)), head, number))
                self._store(
                    kernel, self._sum_over_points(kernel, tactic, kernel.position, 0), query
                )
            return
        channel = kernel.tile("channel", part, tactic.channels, channels, axis=1)
        kernel.position = (*unravel(query, (batch, queries)), head, channel)

        if tactic.points == 1:
            total = self._sum_over_points(kernel, tactic, kernel.position, 0)
        else:
            lane = kernel.lanes("lane", tactic.queries * tactic.points, axis=0)
            within, point = sym.divide(lane, tactic.points)
            row = kernel.bounded("row", block * tactic.queries + within, count)
            index = (*unravel(row, (batch, queries)), head, channel)
            partial = self._sum_over_points(kernel, tactic, index, point)
            tile = kernel.filled(partial, tactic.queries * tactic.points, tactic.channels)
            shape = [tactic.queries, tactic.points, tactic.channels]
            total = kernel.compute(
                f"tl.sum(tl.reshape({tile}, {shape}), 1)", partial.dtype, partial
            )
            total = Element(total.code, total.dtype, 0b11)
        self._store(kernel, total, query)

    def _store(self, kernel: TritonWriter, total: Element, query: Dim) -> None:
        kernel.providers[self.group.root.output] = lambda: total
        kernel.store_members(self.group.stores, query, *kernel.position[2:])

    def _sum_over_points(
        self, kernel: TritonWriter, tactic: SampleTactic, index: Index, own_point: Dim
    ) -> Element:
        node, total, first = self.group.root, None, 0
        dtype = dtypes.compute_type(node.output.dtype)
        integer = dtypes.INT64 if kernel.wide else dtypes.INT32
        shape = [tactic.queries * tactic.points, 1 if tactic.planar else tactic.channels]
        for level, count in enumerate(self.op.counts):
            if count == tactic.points:
                total = self.op.accumulate(
                    kernel, node, index, level, first + own_point, total, integer
                )
            else:
                carried = Element(kernel.fresh("total"), dtype, 0b01 if tactic.planar else 0b11)
                zeros = f"tl.zeros({shape}, {register_type(dtype)})"
                kernel.line(f"{carried.code} = {zeros}{f' + {total.code}' if total else ''}")
                with kernel.loop(kernel.fresh("step"), count // tactic.points) as step:
                    point = first + step * tactic.points + own_point
                    more = self.op.accumulate(kernel, node, index, level, point, carried, integer)
                    kernel.line(f"{carried.code} = {more.code}")
                total = carried
            first += count
        assert total is not None
        return total

    def _stores_planes(self) -> bool:
        ops = [node.op for node in self.group.nodes if node.output in self.group.members]
        return any(isinstance(op, Transpose) and op.perm[-1] != len(op.perm) - 1 for op in ops)
