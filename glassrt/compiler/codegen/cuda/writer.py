"""Writes scalar CUDA C++ for the holes of a hand-written kernel, with accesses in vectors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from glassrt import symbolic as sym
from glassrt.compiler.codegen.cuda.renderer import CudaRenderer
from glassrt.compiler.codegen.source import AFTER_WAIT, Block, Code
from glassrt.compiler.codegen.template import power_of_two_above
from glassrt.compiler.codegen.writer import STATE, KernelWriter, State
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.graph import Length
from glassrt.ir.ops.state import buffer_of
from glassrt.ir.reader import Element
from glassrt.plan.precisions import Narrowing
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Symbol
from glassrt.symbolic.expr import from_terms, terms_of
from glassrt.symbolic.indexing import Index, Within, ravel
from glassrt.symbolic.memo import remembered

_WIDEST_VECTOR = 16  # elements
OVERHANG = 1024  # more than any tile reaches past its tensor


@dataclass(frozen=True)
class _Window:
    """An aligned run of elements, of which each trip of a vector's loop touches one."""

    first: Dim
    size: int
    slot: Dim = field(compare=False)  # in terms of the trip
    slots: frozenset[int] = field(compare=False)


class CudaWriter(KernelWriter):
    renderer = CudaRenderer()
    restricts_pointers = True

    def __init__(self, group: Group, precision: Precision, state: State) -> None:
        super().__init__(group, precision, state, wide=False)
        self.holes: dict[str, list[str]] = {}
        self._hole_depth = 0
        self._after_hole: list[str] = []
        self.trip: Dim = 0  # of the vector's loop
        # For each window and its mask: the array that gathers it, and the slots that are filled.
        self._stores: dict[tuple[Value, _Window, str], tuple[str, set[int]]] = {}

    @contextmanager
    def hole(self, name: str) -> Iterator[None]:
        """What is written meanwhile takes the place of `$name` in the kernel."""
        self.blocks.append(Block())
        self._hole_depth, self._after_hole = self.depth, []
        yield
        self.holes[name] = self.blocks.pop().lines + self._after_hole

    def variable(self, name: str, extent: Dim) -> Dim:
        """One that the hand-written code has in scope at this hole."""
        self.extents.add(extent + OVERHANG)
        return self.declare(name, Code(name, 0, self.depth), extent)

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Dim]:
        with self.block(f"UNROLL for (int {name} = 0; {name} < {count}; {name}++)"):
            yield self.declare(name, Code(name, 0, self.depth), count)

    def inside(self, name: str, position: Dim, extent: Dim) -> Dim:
        """Names a position that may lie before 0 or past its extent."""
        self.extents.add(extent + OVERHANG)
        code = self.format(position)._replace(depth=self.depth)
        sure = sym.provably_le(0, position) and sym.provably_le(position + 1, extent)
        test = Code(f"u32({name}) < u32({self.format(extent).text})", 0, self.depth)
        return self.declare(name, code, extent, None if sure else test)

    @contextmanager
    def vector(self, name: str, number: Dim, width: int, extent: Dim) -> Iterator[Dim]:
        """Loops over the positions of vector `number`, with `e` counting them."""
        count = sym.exact_quotient(extent, width)
        first = None if count is None else self.inside(f"{name}_vector", number, count) * width
        with self.unrolled("e", width) as self.trip:
            if first is None:
                yield self.inside(name, number * width + self.trip, extent)
            else:
                yield first + self.trip
        self.trip = 0
        for (value, window, inside), (array, slots) in self._stores.items():
            address = self._address(value, window.first)
            if len(slots) == window.size:
                self.line(f"store_vector({address}, {array}, {inside});")
            else:
                for slot in sorted(slots):
                    self.line(f"store({address} + {slot}, {array}[{slot}], {inside});")
        self._stores.clear()

    def tests_for(self, condition: Within) -> list[Code]:
        window = self._window(condition.position)
        ends = condition.low, condition.high
        if window and all(sym.modulo(end, window.size) == 0 for end in ends):
            condition = Within(window.first, *ends)  # the same for the whole vector
        # A vector's positions are taken to be inside, so its own test has to say if they are.
        tests = [*super().tests_for(condition), *self.bounds_of(condition.position)]
        return list(dict.fromkeys(tests))

    def store(
        self, value: Value, index: Index, element: Element, *lanes: Dim, when: Sequence[Within] = ()
    ) -> None:
        dtype, offset = self.precision.storage(value), self._offset_to_store(value, index)
        tests = [test for condition in when for test in self.tests_for(condition)]
        mask = self.all_of(self.bounds_of(offset, *lanes) + tests)
        window = self._vector_access(value, offset, mask)
        with self._watching(value, self._narrowings.stores, element, mask):
            if window is None:
                data = self.call("convert", dtype, element).code
                self.line(f"store({self._address(value, offset)}, {data}, {holds_code(mask)});")
                return
            # Halves wait as floats, so that two are rounded in one instruction.
            held = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype
            key = value, window, holds_code(mask)
            if key not in self._stores:
                self._stores[key] = self.fresh("stored"), set()
                declaration = f"{self._stores[key][0]}[{window.size}]"
                self.line(f"{self.renderer.type_name(held)} {declaration};", self.depth - 1)
            array, slots = self._stores[key]
            slots |= window.slots
            data = self.call("convert", held, element).code
            self.line(f"{array}[{self.format(window.slot).text}] = {data};")

    def report(self, failed: Element, index: Index, node: Node, message: str) -> None:
        mask = self.all_of([Code(failed.code, 0, self.depth), *self._active_tests(*index)])
        flag = self.fresh("failed")
        self.line(f"bool {flag} = false;", self._hole_depth)
        self.line(f"{flag} |= {holds_code(mask)};")
        self._report_after_hole(flag, self.state.fault_number(node, message))

    def device_dim(self, symbol: Symbol) -> Code:
        """Only a length of the state. Its gate ends the kernel, as the status could not: that may
        change while a block reads it, and a block that left would hang its cluster.
        """
        assert isinstance(symbol, Length)
        state, words = self.pointer(STATE), self.state.word_of
        if not self.blocks[AFTER_WAIT].lines:
            self.line("wait_for_earlier_kernels();", AFTER_WAIT)
            # No length is negative. Asking keeps its load beside the gate's, and not behind it.
            closed = f"!{state}[{words(symbol.gate)}] | (i32({state}[{words(symbol)}]) < 0)"
            self.line(f"if ({closed}) return;", AFTER_WAIT)
        self.extents.add(symbol.expr)
        return self.assign("count", Code(f"i32({state}[{words(symbol)}])", 0, AFTER_WAIT))

    def _load(self, value: Value, index: Index) -> Element:
        dtype, offset = self.precision.storage(value), ravel(index, value.shape)
        mask = self.all_of(self._active_tests(offset))
        if window := self._vector_access(value, offset, mask):
            address = self._address(value, window.first)
            load = f"load_vector<{window.size}>({address}, {holds_code(mask)})"
            vector = self.assign("vector", Code(load, 0, self.depth - 1)).text
            code = Code(f"{vector}[{self.format(window.slot).text}]", 0, self.depth)
        else:
            depth = max(self._hole_depth, self.format(offset).depth, mask.depth if mask else 0)
            code = Code(f"load({self._address(value, offset)}, {holds_code(mask)})", 0, depth)
        return Element(self.assign("v", code).text, dtype, zero_outside=True)

    def _address(self, value: Value, offset: Dim) -> str:
        pointer, offset = self._rebased(value, offset)
        return f"{pointer} + ({self.format(offset).text})"

    def _window(self, position: Dim) -> _Window | None:
        """The one that holds the position throughout the vector's loop, if that is small."""
        if sym.symbols_in(self.trip).isdisjoint(sym.symbols_in(position)):
            return None
        window = _window_over(position, self.trip)
        return window if window and self.format(window.first).depth < self.depth else None

    def _vector_access(self, value: Value, offset: Dim, mask: Code | None) -> _Window | None:
        window = None if mask and mask.depth == self.depth else self._window(offset)
        if window is None or sym.modulo(buffer_of(value).size, window.size) != 0:
            return None
        return window if window.size * self.precision.storage(value).itemsize >= 4 else None

    @contextmanager
    def _watching(
        self, value: Value, among: Mapping[Value, Narrowing], element: Element, mask: Code | None
    ) -> Iterator[None]:
        if value in among and element.dtype == dtypes.FLOAT32:
            largest = self.fresh("largest")
            self.line(f"float {largest} = 0;", self._hole_depth)
            self.line(f"if ({holds_code(mask)}) keep_largest_finite({largest}, {element.code});")
            number = self.state.overflow_number(value, among[value])
            self._report_after_hole(f"{largest} >= FP16_OVERFLOW", number)
        yield

    def _report_after_hole(self, condition: str, fault: int) -> None:
        """A branch for each element would keep its neighbours' loads from going ahead."""
        status, alarm = self._fault_pointers()
        report = f"report({status}, {alarm}, {self._fault(fault)})"
        self._after_hole.append(f"if ({condition}) {report};")


@remembered
def _window_over(position: Dim, trip: Dim) -> _Window | None:
    trips, width = sym.symbols_in(trip), int(sym.span(trip)[1]) + 1
    moving = from_terms(
        {m: c for m, c in terms_of(position).items() if any(x.symbols & trips for x in m)}
    )
    places = [sym.substitute(moving, dict.fromkeys(trips, e)) for e in range(width)]
    steps = [place - places[0] for place in places]
    if sym.symbols_in(*steps) or min(sym.fixed(steps)) < 0:
        return None
    size, start = power_of_two_above(max(sym.fixed(steps)) + 1), position - moving + places[0]
    skipped = terms_of(start).get((), 0) % size
    first, slots = start - skipped, frozenset(skipped + n for n in sym.fixed(steps))
    if not max(slots) < size <= _WIDEST_VECTOR or sym.modulo(first, size) != 0:
        return None
    return _Window(first, size, position - first, slots)


def holds_code(mask: Code | None) -> str:
    return "true" if mask is None else mask.text
