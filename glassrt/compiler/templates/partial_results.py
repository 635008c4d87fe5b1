"""Lets several programs share one tile's work, with no floating-point atomics.

Each hands in its part, and the last to arrive combines them all. It does so in a fixed order, so
results repeat bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import Scratch
from glassrt.plan.plan import COUNTER_SLOTS
from glassrt.support import dtypes


class PartialResults:
    def __init__(
        self,
        kernel: TritonWriter,
        count: int,
        shapes: Mapping[str, tuple[int, ...]],
        dtype: dtypes.DType = dtypes.FLOAT32,
    ) -> None:
        """`count` neighbouring programs share a tile. `shapes` names their variables."""
        self.count = count
        self._kernel = kernel
        self._shapes = shapes
        self._dtype = dtype
        self._area = sum(map(math.prod, shapes.values()))

    @contextmanager
    def as_last_to_arrive(self) -> Iterator[None]:
        kernel, count, area = self._kernel, self.count, self._area
        workspace = kernel.pointer(Scratch("workspace", self._dtype, kernel.grid * area))
        counters = kernel.pointer(Scratch("counters", dtypes.INT32))
        kernel.guard.append(COUNTER_SLOTS * count - kernel.grid)
        kernel.extents.add(kernel.grid * area)
        kernel.line(f"tile = program // {count}")
        start = 0
        for name, shape in self._shapes.items():
            first = f"tile * {count * area}" + (f" + {start}" if start else "")
            kernel.line(f"{name}_slots = {workspace} + ({first} + {_lanes(*shape)})")
            kernel.line(f"tl.store({name}_slots + program % {count} * {area}, {name})")
            start += math.prod(shape)
        kernel.line("tl.debug_barrier()")
        kernel.line(f"arrivals = {counters} + tile")
        with kernel.block(f'if tl.atomic_add(arrivals, 1, sem="acq_rel") == {count - 1}:'):
            kernel.line("tl.store(arrivals, 0)")
            yield

    def load(self, name: str, part: int) -> str:
        return f'tl.load({name}_slots + {part * self._area}, cache_modifier=".cg")'

    def load_stacked(self, name: str, first: int, count: int, missing: str = "0.0") -> str:
        """A power of two of parts, along a new first axis. Those past the last are `missing`."""
        spread = ", None" * len(self._shapes[name])
        part = f"tl.arange({first}, {first + count})[:{spread}]"
        slots = f"tl.expand_dims({name}_slots, 0) + {part} * {self._area}"
        mask = f", mask={part} < {self.count}, other={missing}" * (first + count > self.count)
        return f'tl.load({slots}{mask}, cache_modifier=".cg")'


def _lanes(rows: int, columns: int | None = None) -> str:
    if columns is None:
        return f"tl.arange(0, {rows})"
    return f"tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]"
