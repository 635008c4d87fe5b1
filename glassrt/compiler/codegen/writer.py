"""Writes one kernel. A template lays out the tiles; this follows index forms down to loads."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Descriptor, Matrix
from glassrt.compiler.codegen.source import AFTER_WAIT, BEFORE_WAIT, Code, SourceWriter
from glassrt.compiler.codegen.tile_accesses import TileAccesses
from glassrt.compiler.codegen.triton.types import memory_type, register_type
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.narrowing import narrowings_of
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.ops.quantized import Scaling
from glassrt.ir.reader import Element
from glassrt.plan.plan import EARLY_STATUS, FIRST_FAULT
from glassrt.plan.precisions import Narrowing
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Source, Symbol
from glassrt.symbolic.indexing import Index, Within, ravel, unravel


class Duty(enum.Enum):
    """What the first two steps do for a plan that resets its own status."""

    CLEAR = enum.auto()
    RELAY = enum.auto()


class FaultStatus(int):
    """An argument that says which fault a kernel reports. Equal layers differ in nothing else."""


class State(Protocol):
    """The plan's table of device dims and faults."""

    def word_of(self, symbol: Symbol) -> int: ...

    def fault_number(self, node: Node, message: str) -> int: ...

    def overflow_number(self, value: Value, narrowing: Narrowing) -> int: ...

    def duty_of(self, group: Group) -> Duty | None: ...


@dataclass(frozen=True)
class Scratch:
    """Memory that is no tensor of the graph: "state", "alarm", "counters" or "workspace"."""

    kind: str
    dtype: DType = field(compare=False)
    count: Dim = field(default=0, compare=False)


STATE = Scratch("state", dtypes.INT64)
ALARM = Scratch("alarm", dtypes.INT32, 1)


class KernelWriter(SourceWriter):
    def __init__(
        self, group: Group, precision: Precision, state: State, wide: bool, sliced: bool = False
    ) -> None:
        super().__init__(wide)
        self.group = group
        self.precision = precision
        self.state = state
        self.pointers: dict[Value | Scratch, str] = {}
        self.descriptors: dict[Descriptor, str] = {}
        self.grid: Dim = 1
        self.tiles = TileAccesses() if sliced else None
        self.guard: list[Dim] = []  # each must be at least 0 for this kernel to be right
        self.extents: set[Dim] = set()  # each must fit the index type
        self.helpers: dict[str, None] = {}  # source of device functions
        self.has_device_dims = False
        self.faults: dict[FaultStatus, str] = {}  # the parameter that holds each
        self.duty = state.duty_of(group)
        self._narrowings = narrowings_of(group, precision)
        # Where the kernel is in the group's space, and the elements that the template computes.
        self.position: Index = ()
        self.providers: dict[Value, Callable[[], Element]] = {}
        # Whether loads that do not depend on a loop go ahead of it, which hides their latency but
        # holds registers: any loads, or only those of vectors of constants.
        self.load_early = True
        self.load_vectors_early = True
        # Given a value and an offset into it: code that gets that tile in a better way, or None.
        self.copy_tile: Callable[[Value, Dim], str | None] = lambda value, offset: None
        self._conditions: tuple[Within, ...] = ()
        self._for_tensor_cores = False
        scalings = (node for node in group.nodes if isinstance(node.op, Scaling))
        self._scales = {x for node in scalings for x in node.inputs[1:] if x.scalar != 0}

    # For templates

    def programs(self, *counts: Dim) -> Index:
        """Launch a grid of this shape. The last axis varies fastest."""
        limits = [sym.upper_bound(count) for count in counts]
        self.grid = sym.product(limits)
        code = "tl.program_id(0)" + (".to(tl.int64)" if self.wide else "")
        program = self.declare(
            "program", Code(code + (" + first_tile" if self.tiles else "")), self.grid
        )
        self._count_tiles(program, self.grid)
        return unravel(program, limits)

    @contextmanager
    def persistent_programs(self, resident: int, *counts: Dim) -> Iterator[Index]:
        """Like `programs`, but at most `resident` are launched, and each loops over its share."""
        limits = [sym.upper_bound(count) for count in counts]
        tiles = sym.product(limits)
        self.programs(sym.minimum(tiles, resident))
        end = "end_tile" if self.tiles else self.format(tiles).text
        with self.block(f"for tile_trip in tl.range(program, {end}, {resident}, flatten=True):"):
            counter = Code(f"tl.cast(tile_trip, {self.index_type})", 0, self.depth)
            tile = self.declare("work_tile", counter, tiles)
            self._count_tiles(tile, tiles)
            yield unravel(tile, limits)

    def _count_tiles(self, tile: Dim, count: Dim) -> None:
        if self.tiles:
            self.tiles.index, self.tiles.count = tile, count
            self.extents.add(count)

    def _touch(self, value: Value, offset: Dim) -> None:
        if self.tiles and value.array is None:
            self.tiles.record(value, offset, self.definitions, repeated=self._for_tensor_cores)

    @contextmanager
    def loading_operands(self) -> Iterator[None]:
        """Float8 is otherwise moved as bytes, but must reach tensor cores as what it is."""
        self._for_tensor_cores = True
        yield
        self._for_tensor_cores = False

    def descriptor(
        self, matrix: Matrix, corner: tuple[Dim, Dim], rows: int, columns: int
    ) -> tuple[str, str]:
        """Its name, and a tile's coordinates. TMA counts those in 32 bits."""
        native = self._is_native_float8(matrix.value)
        element = "fp8e4nv" if native else self.pointer_type(matrix.value)[1:]
        key = Descriptor(matrix, (rows, columns), element)
        self.guard += matrix.limits
        start = matrix.offset + corner[0] * matrix.stride + corner[1]
        for offset in (start, start + (rows - 1) * matrix.stride + columns - 1):
            self._touch(matrix.value, offset)
        parts = [self.format(dim).text for dim in corner]
        place = ", ".join(f"tl.cast({part}, tl.int32)" if self.wide else part for part in parts)
        return self.descriptors.setdefault(key, f"matrix{len(self.descriptors)}"), f"[{place}]"

    def tile(self, name: str, block: Dim, size: int, extent: Dim, axis: int, rank: int = 2) -> Dim:
        """The positions of block number `block` along one axis."""
        return self.span(name, block * size, size, extent, axis, rank)

    def span(self, name: str, first: Dim, size: int, extent: Dim, axis: int, rank: int = 2) -> Dim:
        """`size` positions from `first` on, along one axis."""
        self.extents.add(extent + size)
        lanes = self.lanes(self.fresh(f"{name}_lane"), size, axis, rank)
        return self.bounded(name, first + lanes, extent)

    def pointer(self, target: Value | Scratch) -> str:
        if target not in self.pointers:
            written = isinstance(target, Value) and target in self.group.members
            stem = (
                "out" if written else "in" if getattr(target, "array", None) is None else "weight"
            )
            self.pointers[target] = target.kind if isinstance(target, Scratch) else self.fresh(stem)
        return self.pointers[target]

    def member(self, value: Value) -> Element:
        """A value of the group, at the kernel's position."""
        known = self.recall(value)
        if known is None:
            outer, self._conditions = self._conditions, ()
            if value in self.providers:
                known = self.providers[value]()
            else:
                known = self._element(value, self.group.index_of(value, self.position))
            self._conditions = outer
            self.blocks[-1].known[value] = known
        return known

    def move_to(self, position: Index) -> None:
        """Go on with another part of the tile."""
        self.position = position
        for value in self.group.members:
            self.blocks[-1].known.pop(value, None)

    def store_members(self, values: Sequence[Value], *lanes: Dim) -> None:
        """`lanes` are the tile's positions, for their bounds."""
        for value in values:
            self.store(value, self.group.index_of(value, self.position), self.member(value), *lanes)

    def store(self, value: Value, index: Index, element: Element, *lanes: Dim) -> None:
        self.extents.add(value.size)
        dtype = self.precision.storage(value)
        offset = ravel(index, value.shape)
        self._touch(value, offset)
        mask = self.all_of(self.bounds_of(offset, *lanes))
        address = self._address(self.pointer(value), offset, mask, *lanes)
        data = self.call("convert", dtype, element).code + (
            ".to(tl.uint8)" if dtype == dtypes.BOOL else ""
        )
        with self._watching(value, self._narrowings.stores, element, mask):
            self.line(f"tl.store({address.text}, {data}{_mask_argument(mask)})")

    def storing(self, value: Value, element: Element, *lanes: Dim) -> AbstractContextManager[None]:
        """For a template to put around a store that it writes itself."""
        watched = value in self._narrowings.stores
        mask = self.all_of(self.bounds_of(*lanes)) if watched else None
        return self._watching(value, self._narrowings.stores, element, mask)

    def filled(self, element: Element, rows: int, columns: int) -> str:
        """Code for the element as a whole two-dimensional tile."""
        if element.axes == 0b11:
            return element.code
        return f"tl.broadcast_to({element.code}, [{rows}, {columns}])"

    def masked(self, element: Element, fill: float, *conditions: Within) -> Element:
        """The element where the conditions hold, and `fill` elsewhere."""
        here = None if element.zero_outside and fill == 0 else self.holds(*conditions)
        if here is None:
            return element
        return self.call("where", element.dtype, here, element, self.literal(fill, element.dtype))

    # The Reader protocol

    def read(self, value: Value, index: Index, *conditions: Within) -> Element:
        if value in self.group.members:
            return self.member(value)
        outer = self._conditions
        self._conditions = tuple(dict.fromkeys(outer + conditions))
        key = (value, index, self._conditions)
        known = self.recall(key)
        if known is None:
            self.extents.add(value.size)
            single = value.scalar is not None and not dtypes.is_narrow(value.dtype)
            if single and value not in self._scales:
                known = self.literal(value.scalar, value.dtype)
            elif value in self.group.reads:
                known = self._load(value, index)
            else:
                known = self._element(value, index)
            if not self.providers:  # after the product, it is no longer read as an operand
                self._watch(value, self._narrowings.operands, known, index)
            self.blocks[-1].known[key] = known
        self._conditions = outer
        return known

    def compute(self, code: str, dtype: DType, *operands: Element) -> Element:
        wide = [self.call("convert", dtypes.compute_type(x.dtype), x) for x in operands]
        return self._value(
            code.format(*(x.code for x in wide)), dtypes.compute_type(dtype), operands
        )

    def call(self, function: str, dtype: DType, *operands: Element) -> Element:
        """Besides FUNCTIONS: "cast" is ONNX's, and "convert" only changes the register's type."""
        x = operands[-1]
        if function not in ("cast", "convert"):
            fast = self.precision.half is not None
            code = FUNCTIONS[function].code_for(dtypes.compute_type(x.dtype), fast)
            if dtypes.is_integer(dtype) and dtype.itemsize < 4:  # Triton may widen these
                code = f"({code}).to({register_type(dtype)})"
            return self.compute(code, dtype, *operands)
        if function == "cast" and x.dtype in dtypes.HALVES and dtype == dtypes.FLOAT32:
            return x  # arithmetic widens it anyway, and tensor cores want it as it is
        if register_type(x.dtype) == register_type(dtype):
            return replace(x, dtype=dtype)
        source = x.code
        if x.dtype != dtypes.FLOAT32 and not {x.dtype, dtype}.isdisjoint(dtypes.HALVES):
            if dtype != dtypes.FLOAT32:
                source += ".to(tl.float32)"
        code = f"{source} != 0" if dtype == dtypes.BOOL else f"{source}.to({register_type(dtype)})"
        return replace(self._value(code, dtype, [x]), zero_outside=x.zero_outside)

    def literal(self, number: float, dtype: DType) -> Element:
        dtype = dtypes.compute_type(dtype)
        if not dtypes.is_float(dtype):
            text = str(int(number))
        else:
            text = repr(float(number)) if math.isfinite(number) else f'float("{float(number)}")'
        code = f"tl.full([], {text}, {register_type(dtype)})"
        if text == "-0.0":  # Triton 3.6 drops the sign of a literal zero
            code = f"tl.full([], 0.0, {register_type(dtype)}) * -1"
        return Element(self.assign("c", Code(code)).text, dtype)

    def integer(self, dim: Dim) -> Element:
        if isinstance(dim, int):
            return self.literal(dim, dtypes.INT64)
        if all(s.source not in (Source.INDEX, Source.DEVICE) for s in dim.symbols):
            return Element(self.host_dim(dim, wide=True).text, dtypes.INT64)
        if all(s.source is not Source.INDEX for s in dim.symbols):
            return Element(self.assign("i", self.format(dim, wide=True)).text, dtypes.INT64)
        code = self.as_tensor(dim)
        code = self.assign("i", code._replace(text=f"{code.text}.to(tl.int64)"))
        return Element(code.text, dtypes.INT64, code.axes)

    def holds(self, *conditions: Within) -> Element | None:
        mask = self.all_of([test for condition in conditions for test in self.tests_for(condition)])
        return None if mask is None else Element(mask.text, dtypes.BOOL, mask.axes)

    def as_index(self, element: Element, size: Dim) -> Within:
        valid = self.compute("({0} >= 0) & ({0} < {1})", dtypes.BOOL, element, self.integer(size))
        code = Code(f"{element.code}.to({self.index_type})", element.axes, self.depth)
        bound = Code(valid.code, valid.axes, self.depth)
        return Within(self.declare(self.fresh("at"), code, size, bound), 0, size)

    def report(self, failed: Element, index: Index, node: Node, message: str) -> None:
        tests = [Code(failed.code, failed.axes, self.depth), *self._active_tests(*index)]
        mask = self.all_of(tests)
        status, alarm = (self._address(p, 0, mask).text for p in self._fault_pointers())
        arguments = self._fault(self.state.fault_number(node, message)) + _mask_argument(mask)
        self.line(f'tl.atomic_max({status}, {arguments}, sem="relaxed")')
        self.line(f"tl.store({alarm}, {arguments})")

    def device_dim(self, symbol: Symbol) -> Code:
        self.has_device_dims = True
        self.extents.add(symbol.expr)
        text = (
            f"tl.load({self.pointer(STATE)} + {self.state.word_of(symbol)}).to({self.index_type})"
        )
        return self.assign("count", Code(text, 0, AFTER_WAIT))

    def _element(self, value: Value, index: Index) -> Element:
        if value in self._narrowings.casts:
            self._watch(value, self._narrowings.casts, self.read(value.inputs[0], index), index)
        return value.op.element(self, value.node, index)

    def _fault(self, number: int) -> str:
        return self.faults.setdefault(FaultStatus(FIRST_FAULT - number), f"fault{len(self.faults)}")

    def _fault_pointers(self) -> tuple[str, str]:
        state = self.pointer(STATE)
        status = f"({state} + {EARLY_STATUS})" if self.duty is Duty.CLEAR else state
        return status, self.pointer(ALARM)

    def _watch(
        self, value: Value, among: Mapping[Value, Narrowing], element: Element, index: Index
    ) -> None:
        if value in among:
            mask = None if element.zero_outside else self.all_of(self._active_tests(*index))
            with self._watching(value, among, element, mask):
                pass

    @contextmanager
    def _watching(
        self, value: Value, among: Mapping[Value, Narrowing], element: Element, mask: Code | None
    ) -> Iterator[None]:
        """Reports an overflow after the block, so that a store in it does not wait for that."""
        if value not in among or element.dtype != dtypes.FLOAT32:
            yield
            return
        self.line(f"note_overflow({element.code}, {mask.text if mask else True})")
        yield
        fault = self._fault(self.state.overflow_number(value, among[value]))
        self.line(f"report_overflow({', '.join(self._fault_pointers())}, {fault})")

    def _value(self, code: str, dtype: DType, operands: Sequence[Element]) -> Element:
        axes = 0
        for operand in operands:
            axes |= operand.axes
        return Element(self.assign("v", Code(code, axes, self.depth)).text, dtype, axes)

    def _active_tests(self, *dims: Dim) -> list[Code]:
        tests = [test for condition in self._conditions for test in self.tests_for(condition)]
        return tests + self.bounds_of(*dims)

    def _address(self, pointer: str, offset: Dim, mask: Code | None, *lanes: Dim) -> Code:
        code = self.format(offset)
        text = pointer if offset == 0 else f"{pointer} + ({code.text})"
        axes, depth = code.axes, max(code.depth, mask.depth if mask else 0)
        # The pointer sets the shape, so it must span every axis of the mask and the data.
        for other in [*map(self.as_tensor, filter(sym.symbols_in, lanes)), *filter(None, [mask])]:
            if other.axes & ~axes:
                text, axes = f"{text} + {other.text}.to(tl.int32) * 0", axes | other.axes
        return Code(text, axes, depth)

    def _load(self, value: Value, index: Index) -> Element:
        dtype = self.precision.storage(value)
        offset = ravel(index, value.shape)
        if not self._conditions and (copied := self.copy_tile(value, offset)):
            return Element(self.assign("v", Code(copied, 0b11, self.depth)).text, dtype, 0b11)
        self._touch(value, offset)
        mask = self.all_of(self._active_tests(offset))
        pointer, other = self.pointer(value), (", other=0" if mask is not None else "")
        if self._is_native_float8(value):
            pointer = self.assign("p", Code(f"{pointer}.to(tl.pointer_type(tl.float8e4nv))")).text
            if other:
                other += ".0"
        address = self._address(pointer, offset, mask)
        text = f"tl.load({address.text}{_mask_argument(mask)}{other})"
        constant = value.array is not None
        small = value.size == 1 or (self.load_vectors_early and address.axes != 0b11)
        if self.load_early or (constant and small):
            depth = max(address.depth, BEFORE_WAIT if constant else AFTER_WAIT)
        else:
            depth = self.depth
        code = self.assign(
            "v", Code(text + (" != 0" if dtype == dtypes.BOOL else ""), address.axes, depth)
        )
        return Element(code.text, dtype, code.axes, zero_outside=True)

    def _is_native_float8(self, value: Value) -> bool:
        return self._for_tensor_cores and value.dtype == dtypes.FLOAT8

    def pointer_type(self, target: Value | Scratch) -> str:
        dtype = target.dtype if isinstance(target, Scratch) else self.precision.storage(target)
        return f"*{memory_type(dtype)}"


def _mask_argument(mask: Code | None) -> str:
    return "" if mask is None else f", mask={mask.text}"
