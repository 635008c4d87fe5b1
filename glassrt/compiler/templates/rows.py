"""The template for groups with reductions, scans, softmax or normalization along their rows.

A row that fits in one tile is read once. A longer one takes a loop for each statistic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion.group import LONGEST_RESIDENT_ROW
from glassrt.compiler.templates.decoding import past_symbols, with_decoding
from glassrt.ir import Role, Value
from glassrt.ir.ops.reductions import COMBINERS, Normalize, Reduce, Scan, Softmax, identity_of
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, unravel

_TINY = 64  # elements
_LEAST_LOOPED_TILE = 256
_MULTIPLY = "def multiply(a, b):\n    return a * b"


@dataclass(frozen=True)
class RowTactic(Tactic):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}, {self.warps} warps"


class RowTemplate(Template):
    name = "rows"
    can_be_sliced = True

    def extents(self) -> tuple[list[Dim], list[Dim]]:
        """The dims that count rows, and those along a row."""
        shape, axes = self.group.shape, self.group.axes
        return [d for a, d in enumerate(shape) if a not in axes], [shape[a] for a in axes]

    def tuning_points(self, points: Mapping[str, Sizes]) -> Mapping[str, Sizes]:
        shape = self.group.shape
        over_keys = len(shape) > 1 and self.group.axes == (len(shape) - 1,)
        return with_decoding(points, shape[-2], past_symbols(*shape[-2:])) if over_keys else points

    def tactics(self, sizes: Sizes) -> list[RowTactic]:
        count, length = (size_at(sym.product(dims), sizes) for dims in self.extents())
        longest = sym.span(sym.product(self.extents()[1]))[1]
        columns = power_of_two_above(length)
        if count * length <= _TINY:  # this variant also gets longer rows, and a loop would be slow
            columns = power_of_two_above(int(min(longest, _LEAST_LOOPED_TILE)))
        if longest <= min(2 * columns, LONGEST_RESIDENT_ROW):
            columns = power_of_two_above(int(longest))
        elif columns > LONGEST_RESIDENT_ROW or longest > columns:
            columns = min(columns, 4096)
        # When rows are the innermost axis, a tile needs several of them to read whole sectors.
        inner = size_at(
            sym.product(self.group.shape[max(self.group.axes, default=-1) + 1 :]), sizes
        )
        least = min(power_of_two_above(inner), 16)
        columns = min(columns, LONGEST_RESIDENT_ROW // least)
        share = power_of_two_above(count // (8 * self.hardware.multiprocessors))
        rows = max(least, min(share, 2048 // columns))

        half = max(1, rows // 2)
        if inner == 1 and longest <= columns:
            # Measured: a warp to each row is fastest, as its reductions need no shared memory.
            choices = [(h, n) for n in (32, 16, 8, 4) for h in (rows, 2 * rows, 4 * rows, half)]
        else:
            choices = [(h, n) for h in (rows, 2 * rows, half, 4 * rows) for n in (8, 16, 32, 4)]
        found = []
        for height, per_thread in choices:
            area = height * columns
            warps = min(max(area // (32 * per_thread), 1), 16)
            if area <= 2 * LONGEST_RESIDENT_ROW and height <= power_of_two_above(count):
                found.append(RowTactic(height, columns, warps=warps))
        return list(dict.fromkeys(found)) or [RowTactic(1, columns)]

    def write(self, kernel: TritonWriter, tactic: RowTactic) -> None:
        _RowWriter(self, kernel, tactic).write()


class _RowWriter:
    def __init__(self, template: RowTemplate, kernel: TritonWriter, tactic: RowTactic) -> None:
        self.group, self.kernel, self.tactic = template.group, kernel, tactic
        self.across, self.along = template.extents()
        self.length = sym.product(self.along)
        self.resident = sym.span(self.length)[1] <= tactic.columns
        count = sym.product(self.across)
        (block,) = kernel.programs(sym.ceildiv(count, tactic.rows))
        self.row = kernel.tile("row", block, tactic.rows, count, axis=0)
        self.column: Dim = 0
        if self.resident:
            self.column = kernel.tile("column", 0, tactic.columns, self.length, axis=1)
        self._move()

    def write(self) -> None:
        group, kernel = self.group, self.kernel
        if group.takes_slices:
            kernel.sum_over_head = lambda x: self._reduce("sum", lambda: x, x.dtype)
            kernel.store_members(group.stores, self.row, self.column)
            return
        for node in group.nodes:
            if node.op.role is Role.ROW:
                kernel.providers[node.output] = self._provider(node.output)
        kernel.store_members([v for v in group.stores if group.is_per_row(v)], self.row)
        whole = [value for value in group.stores if not group.is_per_row(value)]
        if whole:
            with self._sweep():
                kernel.store_members(whole, self.row, self.column)

    def _move(self) -> None:
        across, along = iter(unravel(self.row, self.across)), iter(unravel(self.column, self.along))
        axes = range(len(self.group.shape))
        self.kernel.position = tuple(next(along if a in self.group.axes else across) for a in axes)

    @contextmanager
    def _sweep(self) -> Iterator[None]:
        """Visit every column."""
        if self.resident:
            yield
            return
        with self.kernel.loop("part", sym.ceildiv(self.length, self.tactic.columns)) as part:
            self.column = self.kernel.tile("column", part, self.tactic.columns, self.length, axis=1)
            self._move()
            yield
        self.column = 0
        self._move()

    def _provider(self, value: Value) -> Callable[[], Element]:
        """Compute an op's statistics now, and return what gives its elements from them."""
        kernel, op, dtype = self.kernel, value.op, dtypes.compute_type(value.dtype)

        def operand() -> Element:
            return kernel.call("convert", dtype, kernel.read(value.inputs[0], kernel.position))

        if isinstance(op, Reduce):
            total = self._reduce(op.kind, operand, dtype, keep_nan=True)
            return lambda: total
        if isinstance(op, Scan):
            return partial(self._scan, op.kind, operand)
        if isinstance(op, Softmax):
            peak = self._reduce("max", operand, dtype)

            def weight() -> Element:
                return kernel.compute("tl.exp({0} - {1})", dtype, operand(), peak)

            inverse = kernel.compute("1 / {0}", dtype, self._reduce("sum", weight, dtype))
            return lambda: kernel.call("mul", dtype, weight(), inverse)

        assert isinstance(op, Normalize)
        mean = self._reduce("mean", operand, dtype) if op.center else None

        def centered() -> Element:
            return kernel.call("sub", dtype, operand(), mean) if mean else operand()

        variance = self._reduce(
            "mean", lambda: kernel.compute("{0} * {0}", dtype, centered()), dtype
        )
        root = "1 / tl.sqrt({0} + {1})" if dtype == dtypes.FLOAT64 else "tl.rsqrt({0} + {1})"
        gain = kernel.compute(root, dtype, variance, kernel.literal(op.epsilon, dtype))
        return lambda: kernel.call("mul", dtype, centered(), gain)

    def _tile_of(self, kind: str, element: Element) -> Element:
        """The whole tile, with columns past the row's end made neutral."""
        neutral = identity_of(kind, element.dtype)
        inside = self.kernel.holds(Within(self.column, 0, self.length))
        if inside is not None:
            fill = self.kernel.literal(neutral, element.dtype)
            element = self.kernel.call("where", element.dtype, inside, element, fill)
        code = self.kernel.filled(element, self.tactic.rows, self.tactic.columns)
        return Element(code, element.dtype, 0b11)

    def _reduce(
        self, kind: str, produce: Callable[[], Element], dtype: dtypes.DType, keep_nan: bool = False
    ) -> Element:
        kernel, shape = self.kernel, [self.tactic.rows, self.tactic.columns]
        if self.resident:
            tile = self._tile_of(kind, produce())
        else:
            tile = Element(kernel.fresh("partial"), dtype, 0b11)
            start = kernel.literal(identity_of(kind, dtype), dtype)
            kernel.line(f"{tile.code} = tl.broadcast_to({start.code}, {shape})")
            with self._sweep():
                folded = kernel.call(COMBINERS[kind], dtype, tile, self._tile_of(kind, produce()))
                kernel.line(f"{tile.code} = {folded.code}")

        source = tile.code + (".to(tl.int32)" if dtype.itemsize < 4 else "")
        if kind == "prod":
            kernel.helpers[_MULTIPLY] = None
            code = f"tl.reduce({source}, 1, multiply)[:, None]"
        else:
            code = f"tl.{'sum' if kind == 'mean' else kind}({source}, 1)[:, None]"
        if keep_nan and kind in ("max", "min") and dtypes.is_float(dtype):  # tl.max skips NaN
            code += f" + tl.sum(tl.where({source} != {source}, {source}, 0), 1)[:, None]"
        wide = dtypes.INT32 if dtype.itemsize < 4 else dtype
        total = kernel.call("convert", dtype, kernel.compute(code, wide, Element("", wide, 0b01)))
        if kind != "mean":
            return total
        # Not times the reciprocal, with which the mean of 41 ones falls short of 1.
        count = kernel.call("cast", dtype, kernel.integer(self.length))
        return kernel.call("div", dtype, total, count)

    def _scan(self, kind: str, operand: Callable[[], Element]) -> Element:
        kernel = self.kernel
        tile = self._tile_of(kind, operand())
        dtype, name = tile.dtype, register_type(tile.dtype)
        running = kernel.compute(f"tl.cum{kind}({{0}}, 1).to({name})", dtype, tile)
        if self.resident:
            return running
        carry = Element(kernel.fresh("carry"), dtype, 0b01)
        start = f"tl.full([{self.tactic.rows}, 1], {identity_of(kind, dtype)}, {name})"
        kernel.line(f"{carry.code} = {start}", kernel.depth - 1)
        running = kernel.call(COMBINERS[kind], dtype, carry, running)
        last = f"tl.arange(0, {self.tactic.columns})[None, :] == {self.tactic.columns - 1}"
        kernel.line(
            f"{carry.code} = tl.sum(tl.where({last}, {running.code}, 0), 1)[:, None].to({name})"
        )
        return running
