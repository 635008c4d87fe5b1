"""One round of a sort. Each key counts those that come before it, and so finds its own place."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir.ops.sorting import MergeRuns
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within

_AREA = 4096  # of the largest tile of keys by runs


@dataclass(frozen=True)
class SortTactic(Tactic):
    keys: int
    runs: int  # searched side by side

    def __str__(self) -> str:
        return f"{self.keys} keys against {self.runs} runs, {self.warps} warps"


class SortTemplate(Template):
    name = "sort"

    @property
    def op(self) -> MergeRuns:
        assert isinstance(self.group.root.op, MergeRuns)
        return self.group.root.op

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[0].size)

    def _runs(self) -> Dim:
        """How many runs are merged into one."""
        length = self.group.root.inputs[0].shape[1]
        return sym.ceildiv(sym.minimum(self.op.span or length, length), self.op.run)

    def tactics(self, sizes: Sizes) -> list[SortTactic]:
        length = self.group.root.inputs[0].shape[1]
        most = min(sym.span(self._runs())[1], 32 if self.op.run == 1 else 16)
        runs = max(power_of_two_above(int(most)), 2)
        share = size_at(self.work(), sizes) // (4 * self.hardware.multiprocessors)
        keys = max(64, power_of_two_above(min(share, size_at(length, sizes), _AREA // runs)))
        return [SortTactic(keys, runs, warps=8 if keys * runs > 1024 else 4)]

    def write(self, kernel: TritonWriter, tactic: SortTactic) -> None:
        node, op = self.group.root, self.op
        keys, *positions = node.inputs
        rows, length = keys.shape
        row, block = kernel.programs(rows, sym.ceildiv(length, tactic.keys))
        row = kernel.bounded("row", row, rows)
        item = kernel.tile("item", block, tactic.keys, length, axis=0)
        key = kernel.read(keys, (row, item))
        span: Dim = 0
        if op.span:
            span = sym.floordiv(item if op.span % tactic.keys else block * tactic.keys, op.span)
        first = span * (op.span or 0)
        runs = self._runs()

        kernel.line(f"earlier = tl.zeros([{tactic.keys}, {tactic.runs}], tl.int64)")
        with kernel.loop("part", sym.ceildiv(runs, tactic.runs)) as part:
            run = kernel.tile("run", part, tactic.runs, runs, axis=1)
            start = first + run * op.run
            count = self._count_earlier(kernel, key, row, item, start, Within(run, 0, runs))
            kernel.line(f"earlier += {count.code}")

        rank = kernel.compute("tl.sum({0}, 1)[:, None]", dtypes.INT64, _column("earlier"))
        place = kernel.compute(
            "tl.where({0} < {1}, {0} + {2}, -1)",
            dtypes.INT64,
            rank,
            kernel.integer(op.keep),
            kernel.integer(span * op.keep),
        )
        at = kernel.as_index(place, op.length).position
        origin = kernel.read(positions[0], (row, item)) if positions else kernel.integer(item)
        for result, element in zip(node.outputs, (key, origin)):
            kernel.store(result, (row, at), element, row, item, at)

    def _count_earlier(
        self, kernel: TritonWriter, key: Element, row: Dim, item: Dim, start: Dim, real: Within
    ) -> Element:
        """How many keys of the run from `start` come before `key`, by binary search."""
        keys = self.group.root.inputs[0]
        length = keys.shape[1]

        def earlier(position: Element, at: Within) -> Element:
            other = kernel.read(keys, (row, at.position), at, real)
            a, b = ("{1}", "{0}") if self.op.descending else ("{0}", "{1}")
            less, at_most = f"{a} < {b}", f"{a} <= {b}"
            if dtypes.is_float(keys.dtype):
                less = f"({less}) | (({a} == {a}) & ({b} != {b}))"
                at_most = f"({at_most}) | ({b} != {b})"
            code = f"tl.where({{2}} < {{3}}, {at_most}, {less})"
            found = kernel.compute(code, dtypes.BOOL, other, key, position, kernel.integer(item))
            inside = kernel.holds(at, real)
            return kernel.call("and", dtypes.BOOL, found, inside) if inside else found

        if self.op.run == 1:
            found = earlier(kernel.integer(start), Within(start, 0, length))
            return kernel.call("cast", dtypes.INT64, found)
        count, step = Element("count", dtypes.INT64, 0b11), Element("step", dtypes.INT64)
        kernel.line("count = earlier * 0")
        kernel.line(f"step = tl.full([], {1 << (self.op.run.bit_length() - 1)}, tl.int64)")
        with kernel.block(f"while step > {kernel.integer(length).code}:"):
            kernel.line("step = step >> 1")
        with kernel.block("while step > 0:"):
            more = kernel.call("add", dtypes.INT64, count, step)
            code = f"tl.where({{0}} <= {self.op.run}, {{1}} + {{0}} - 1, -1)"
            probe = kernel.compute(code, dtypes.INT64, more, kernel.integer(start))
            found = earlier(probe, kernel.as_index(probe, length))
            kernel.line(f"count = tl.where({found.code}, {more.code}, count)")
            kernel.line("step = step >> 1")
        return count


def _column(code: str) -> Element:
    return Element(code, dtypes.INT64, 0b01)
