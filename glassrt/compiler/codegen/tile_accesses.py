"""Notes which elements each tile of a kernel touches, so that it can run on a slab at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from glassrt import symbolic as sym
from glassrt.ir import Value
from glassrt.plan.plan import Access, Slicing
from glassrt.symbolic import Dim, Source, Symbol
from glassrt.symbolic.expr import terms_of


class TileAccesses:
    """A program computes one tile, or several if it is persistent."""

    def __init__(self) -> None:
        self.index: Dim = 0
        self.count: Dim = 1
        self.argument = 0
        self._touched: list[tuple[Value, Dim, dict[Symbol, Dim], bool]] = []

    def record(
        self, value: Value, offset: Dim, definitions: Mapping[Symbol, Dim], repeated: bool
    ) -> None:
        self._touched.append((value, offset, dict(definitions), repeated))

    def slicing(self, buffer_of: Callable[[Value], int]) -> Slicing:
        offsets: dict[Value, list[Dim]] = {}
        for value, offset, definitions, _ in self._touched:
            while not sym.symbols_in(offset).isdisjoint(definitions):
                offset = sym.substitute(offset, definitions)
            offsets.setdefault(value, []).append(_with_lasting_names(offset))
        repeated = {value for value, _, _, many_times in self._touched if many_times}
        accesses = (Access(buffer_of(x), _extremes(o), x in repeated) for x, o in offsets.items())
        return Slicing(_with_lasting_names(self.index), self.count, self.argument, tuple(accesses))


def _with_lasting_names(dim: Dim) -> Dim:
    """A plan tells symbols apart by name, and kernels use one name for indices of any extent."""
    indices = (s for s in sym.symbols_in(dim) if s.source is Source.INDEX)
    return sym.substitute(
        dim, {s: sym.symbol(f"{s.name}<={s.high}", Source.INDEX, 0, s.high) for s in indices}
    )


def _extremes(offsets: list[Dim]) -> tuple[Dim, ...]:
    """Of offsets that differ by a constant, only the lowest and the highest matter."""
    constants: dict[Dim, list[int]] = {}
    for offset in offsets:
        constant = terms_of(offset).get((), 0)
        constants.setdefault(offset - constant, []).append(constant)
    ends = (rest + end(found) for rest, found in constants.items() for end in (min, max))
    return tuple(dict.fromkeys(ends))
