"""The template for sliding windows: depthwise convolution and pooling.

Neighbouring windows overlap. So a lane takes a strip of pixels along the last axis of space, and
loads and widens each element, and each weight, once for the whole strip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.templates.pointwise import PointwiseTactic, PointwiseTemplate
from glassrt.ir import Value
from glassrt.ir.graph import on_device
from glassrt.ir.ops.reductions import COMBINERS, UnrolledReduce, identity_of
from glassrt.ir.ops.views import Windows
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic.indexing import Index, unravel

_THREADS = 128
# With as many columns as threads, Triton sends the weights through shared memory.
_COLUMNS = 64
# With fewer results for a multiprocessor, it pays more to load all weights before the wait.
_LEAST_SHARE = 4096
# Triton's time grows faster than the square of a kernel's loads. Looping over the lines of a larger
# window compiles seven times as fast, and runs up to 30% slower.
_MOST_TAPS_WRITTEN_OUT = 25


@dataclass(frozen=True)
class StripTactic(Tactic):
    """Tiles of rows x columns. A row is a line of pixels; columns cover its strips' channels."""

    rows: int
    columns: int
    strip: int
    looped: bool = False  # over the window's lines

    @property
    def family(self) -> Hashable:
        return self.strip

    def __str__(self) -> str:
        tile = f"tile {self.rows}x{self.columns}, strips of {self.strip}, {self.warps} warps"
        return f"{tile}, looped" if self.looped else tile


def slides_windows(group: Group) -> bool:
    op = group.root.op
    if not isinstance(op, UnrolledReduce) or on_device(*group.shape):
        return False
    (x,) = group.root.inputs
    return any(
        isinstance(node.op, Windows)
        and op.axes[0] == node.inputs[0].rank - 1
        and node.output.shape[:-1] == x.shape[: node.output.rank - 1]
        for node in group.nodes
    )


class WindowTemplate(PointwiseTemplate):
    name = "windows"

    @property
    def along(self) -> int:
        """The axis that strips lie along. The window's own axes follow it."""
        assert isinstance(self.group.root.op, UnrolledReduce)
        return self.group.root.op.axes[0] - 1

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic | StripTactic]:
        shape, along = [size_at(dim, sizes) for dim in self.group.shape], self.along
        width, lines = shape[along], power_of_two_above(math.prod(shape[:along]))
        long = 7 if width % 7 == 0 else 8
        choices = [(long, 4), (4, 4), (long, 2), (2, 4), (2, 2)]  # pixels, and channels, of a lane
        # With several filters for a channel, lanes cannot load vectors.
        multiplied = sum(size > 1 for size in shape[along + 1 :]) > 1
        if multiplied:
            choices = [(long, 2), (4, 2), (2, 2), (long, 1), (4, 1)]
        strips = []
        for strip, channels in choices:
            rows = min(_THREADS * channels // _COLUMNS, lines)
            if strip <= width:
                strips.append(StripTactic(rows, _THREADS * channels // rows, strip))
        op, (x,) = self.group.root.op, self.group.root.inputs
        assert isinstance(op, UnrolledReduce)
        if sym.hint(op.row_length(x)) > _MOST_TAPS_WRITTEN_OUT:  # only the first is worth the wait
            strips[1:] = [replace(tactic, looped=True) for tactic in strips[1:]]
        plain = super().tactics(sizes)
        if multiplied or math.prod(shape) >= _LEAST_SHARE * self.hardware.multiprocessors:
            return [*strips[:3], *plain[:1], *strips[3:], *plain[1:]]
        return [*plain, *strips]

    def sample_of(self, tactics: list[PointwiseTactic | StripTactic]) -> PointwiseTactic:
        """Strips take several times as long to write."""
        return next(tactic for tactic in tactics if isinstance(tactic, PointwiseTactic))

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic | StripTactic) -> None:
        if isinstance(tactic, PointwiseTactic):
            super().write(kernel, tactic)
            return
        shape, along = self.group.shape, self.along
        outer, width = shape[:along], shape[along]
        inner = (sym.ceildiv(width, tactic.strip), *shape[along + 1 :])
        lines, items = sym.product(outer), sym.product(inner)
        blocks = kernel.programs(
            sym.ceildiv(lines, tactic.rows), sym.ceildiv(items, tactic.columns)
        )
        row = kernel.tile("row", blocks[0], tactic.rows, lines, axis=0)
        column = kernel.tile("column", blocks[1], tactic.columns, items, axis=1)
        strip, *channel = unravel(column, inner)
        first = strip * tactic.strip
        if sym.modulo(width, tactic.strip) != 0:
            # The last strip overlaps the one before it, so that none has loads to mask.
            kernel.guard.append(width - tactic.strip)
            start = sym.minimum(first, width - tactic.strip)
            first = kernel.bounded("first", start, width - tactic.strip + 1, only_where=column)
        pixels = [(*unravel(row, outer), first + i, *channel) for i in range(tactic.strip)]

        kernel.load_early = kernel.load_vectors_early = False
        folds = [value for value in self.group.members if value.op == self.group.root.op]
        totals = {value: _fold(kernel, tactic, value, pixels) for value in folds}
        overlap = strip * tactic.strip - first
        for number, pixel in enumerate(pixels):
            kernel.move_to(pixel)
            for value in folds:
                kernel.providers[value] = partial(totals[value].__getitem__, number)
            # Two strips may round a pixel differently, so only one of them stores it.
            own = (
                kernel.bounded(kernel.fresh("overlap"), overlap, number + 1) if overlap != 0 else 0
            )
            kernel.store_members(self.group.stores, row, column, own)


def _fold(
    kernel: TritonWriter, tactic: StripTactic, value: Value, pixels: list[Index]
) -> list[Element]:
    """The value at each pixel. Taking the windows line by line keeps few loads in registers."""
    op, (x,) = value.op, value.inputs
    assert isinstance(op, UnrolledReduce)
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    *lines, taps = (sym.hint(x.shape[axis]) for axis in axes)
    dtype = dtypes.compute_type(x.dtype)
    totals: dict[Index, Element] = {}

    def add(line: Index) -> None:
        for pixel, tap in itertools.product(pixels, range(taps)):
            places = dict(zip(axes, (*line, tap)))
            item = kernel.read(x, tuple(places.get(axis, at) for axis, at in enumerate(pixel)))
            known = totals.get(pixel)
            totals[pixel] = kernel.call(COMBINERS[op.kind], dtype, known, item) if known else item

    if not (tactic.looped and lines and dtypes.is_float(dtype)):
        for line in itertools.product(*map(range, lines)):
            add(line)
    else:
        start = kernel.filled(
            kernel.literal(identity_of(op.kind, dtype), dtype), tactic.rows, tactic.columns
        )
        carried = {pixel: Element(kernel.fresh("total"), dtype, 0b11) for pixel in pixels}
        for total in carried.values():
            kernel.line(f"{total.code} = {start}")
        totals.update(carried)
        with kernel.loop(kernel.fresh("line"), math.prod(lines)) as number:
            add(unravel(number, lines))
            for pixel, total in carried.items():
                kernel.line(f"{total.code} = {totals[pixel].code}")
        totals = carried
    return [op.finished(kernel, x, totals[pixel]) for pixel in pixels]
