"""A CUDA writer that loads an epilogue's residuals into registers, ahead of a tile's products."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.reader import Element
from glassrt.plan.precisions import Narrowing
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within


class FetchingWriter(CudaWriter):
    """The epilogue is written twice. Of the first, only those loads have an effect."""

    def __init__(self, group: Group, precision: Precision, state: State) -> None:
        super().__init__(group, precision, state)
        self._wanted: set[Value] | None = None  # during the first
        self._loops: Mapping[str, int] = {}
        self._fetched: dict[Hashable, str] = {}

    @contextlib.contextmanager
    def fetching(self, residuals: Collection[Value], loops: Mapping[str, int]) -> Iterator[None]:
        """Fills the hole $fetch. `loops` are the epilogue's, around each of a thread's vectors."""
        self._wanted, self._loops = set(residuals), loops
        with self.hole("fetch"), self.block(""):
            yield
        self._wanted = None

    def store(
        self, value: Value, index: Index, element: Element, *lanes: Dim, when: Sequence[Within] = ()
    ) -> None:
        if self._wanted is None:
            super().store(value, index, element, *lanes, when=when)

    def report(self, failed: Element, index: Index, node: Node, message: str) -> None:
        if self._wanted is None:
            super().report(failed, index, node, message)

    def _watching(
        self, value: Value, among: Mapping[Value, Narrowing], element: Element, mask: Code | None
    ) -> contextlib.AbstractContextManager[None]:
        return super()._watching(value, among if self._wanted is None else {}, element, mask)

    def _load(self, value: Value, index: Index) -> Element:
        if self._wanted is None or value in self._wanted:
            return super()._load(value, index)
        # The compiler would keep even an unused load's result for the second epilogue.
        dtype = self.precision.storage(value)
        return Element(self.assign("v", Code(f"{self.renderer.type_name(dtype)}{{}}")).text, dtype)

    def _vector_load(self, value: Value, first: Dim, size: int, mask: Code | None) -> str:
        load, key = super()._vector_load(value, first, size, mask), (value, first, self._conditions)
        if self._wanted is None:
            return self._fetched.get(key, load)
        self._wanted.remove(value)
        name, kind = self.fresh("fetched"), self.renderer.type_name(self.precision.storage(value))
        shape = "".join(f"[{count}]" for count in self._loops.values())
        self.line(f"Vector<{kind}, {size}> {name}{shape};", self._hole_depth)
        self._fetched[key] = name + "".join(f"[{loop}]" for loop in self._loops)
        return f"{self._fetched[key]} = {load}"
