"""Finds what is inside a loop or a conditional: whatever depends on the layers that enter it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from glassrt.trt.layers.base import require
from glassrt.trt.layers.control import Construct, Entry, Exit, ILoop
from glassrt.trt.layers.tensors import ITensor


class Bodies:
    def __init__(self, constructs: Iterable[Construct]) -> None:
        self._outside: dict[Construct, list[ITensor] | None] = {}
        for construct in constructs:  # in this order, a chain of them needs no recursion
            self.read_from_outside(construct)

    def read_from_outside(self, construct: Construct) -> list[ITensor]:
        """The tensors that have to be computed before it starts."""
        if construct not in self._outside:
            self._outside[construct] = None
            self._outside[construct] = self._find_outside(construct)
        found = self._outside[construct]
        require(found is not None, f'"{construct.name}" depends on its own output')
        return found or []

    def loops_around(self, tensor: ITensor) -> set[Construct]:
        layers = (x._layer for x in self._readers([tensor], None))
        return {
            x._construct for x in layers if isinstance(x, Entry) and isinstance(x._construct, ILoop)
        }

    def _find_outside(self, construct: Construct) -> list[ITensor]:
        roots = [x for layer in construct._layers for x in layer._inputs if x]
        readers = self._readers(roots, construct)
        entries = {x for layer in construct._all(Entry) for x in layer._outputs if x}
        inside, pending = set(entries), list(entries)
        while pending:
            new = set(readers.get(pending.pop(), ())) - inside
            inside |= new
            pending += new
        read = [x for x, those in readers.items() if not inside.isdisjoint(those)]
        return [x for x in dict.fromkeys([*roots, *read]) if x not in inside]

    def _readers(
        self, roots: Sequence[ITensor], construct: Construct | None
    ) -> dict[ITensor, list[ITensor]]:
        """For each tensor that the roots depend on, those of them that are made from it."""
        readers: dict[ITensor, list[ITensor]] = defaultdict(list, {root: [] for root in roots})
        pending = list(readers)
        while pending:
            tensor = pending.pop()
            for source in filter(None, self._sources(tensor, construct)):
                if source not in readers:
                    pending.append(source)
                readers[source].append(tensor)
        return readers

    def _sources(self, tensor: ITensor, construct: Construct | None) -> Sequence[ITensor | None]:
        """Another construct counts as one layer, unless it surrounds this one."""
        layer = tensor._layer
        if isinstance(layer, Entry | Exit) and layer._construct is construct:
            return ()
        if isinstance(layer, Exit):
            return self.read_from_outside(layer._construct)
        if isinstance(layer, Entry) and isinstance(layer._construct, ILoop):
            return ()
        return layer._operands if layer else ()
