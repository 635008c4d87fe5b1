"""A CUDA writer for kernels with one tile, whose epilogue loads its operands before the product."""

from __future__ import annotations

from glassrt.compiler.codegen.cuda.writer import OVERHANG, CudaWriter, holds_code
from glassrt.compiler.codegen.source import BEFORE_WAIT, Code
from glassrt.ir import Value
from glassrt.ir.reader import Element
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, ravel


class EarlyWriter(CudaWriter):
    """Such loads fill the holes $constants, before the kernel's wait, and $operands, after it."""

    # The compiler may move a load through a restricted pointer anywhere, even before the wait.
    restricts_pointers = False

    def outermost(self, name: str, extent: Dim) -> Dim:
        """A variable that the hand-written code has in scope from $sizes on."""
        self.extents.add(extent)
        return self.declare(name, Code(name), extent)

    def inside(self, name: str, position: Dim, extent: Dim) -> Dim:
        self.extents.add(extent + OVERHANG)
        known = self.blocks[self.format(position).depth].known
        if (position, extent) not in known:  # under one name, its loads are shared
            known[position, extent] = self.bounded(self.fresh(name), position, extent)
        return known[position, extent]

    def _load(self, value: Value, index: Index) -> Element:
        offset = ravel(index, value.shape)
        mask = self.all_of(self._active_tests(offset))
        window = self._vector_access(value, offset, mask)
        first = window.first if window else offset
        if max(self.format(first).depth, mask.depth if mask else 0) > BEFORE_WAIT:
            return super()._load(value, index)
        function = f"load_vector<{window.size}>" if window else "load"
        load = f"{function}({self._address(value, first)}, {holds_code(mask)})"
        known = self.blocks[BEFORE_WAIT].known
        if load not in known:
            known[load] = self.fresh("early")
            hole = self.holes.setdefault("operands" if value.array is None else "constants", [])
            hole.append(self.renderer.assignment(known[load], load))
        code = known[load] + (f"[{self.format(window.slot).text}]" if window else "")
        name = self.assign("v", Code(code, 0, self.depth)).text
        return Element(name, self.precision.storage(value), zero_outside=True)
