"""Writes a Triton kernel, in which an element is a whole tile of lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Descriptor, Matrix
from glassrt.compiler.codegen.source import AFTER_WAIT, BEFORE_WAIT, Code
from glassrt.compiler.codegen.tile_accesses import TileAccesses
from glassrt.compiler.codegen.triton.renderer import TritonRenderer
from glassrt.compiler.codegen.writer import STATE, KernelWriter, State
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.ops.state import buffer_of
from glassrt.ir.reader import Element
from glassrt.plan.precisions import Narrowing
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Symbol
from glassrt.symbolic.indexing import Index, Within, ravel, unravel


class TritonWriter(KernelWriter):
    renderer = TritonRenderer()

    def __init__(
        self, group: Group, precision: Precision, state: State, wide: bool, sliced: bool = False
    ) -> None:
        super().__init__(group, precision, state, wide)
        self.descriptors: dict[Descriptor, str] = {}
        self.tiles = TileAccesses() if sliced else None
        self.helpers: dict[str, None] = {}  # source of device functions
        self.device_dims: set[Symbol] = set()
        self.counts: dict[Symbol, Code] = {}  # the device dims that this kernel itself finds
        # Whether loads that do not depend on a loop go ahead of it, which hides their latency but
        # holds registers: any loads, or only those of vectors of constants.
        self.load_early = True
        self.load_vectors_early = True
        # Given a value and an offset into it: code that gets that tile in a better way, or None.
        self.copy_tile: Callable[[Value, Dim], str | None] = lambda value, offset: None
        self._for_tensor_cores = False

    @contextmanager
    def loop(self, name: str, trips: Dim, rolled: bool = False) -> Iterator[Dim]:
        """`rolled` hides the count from the compiler, behind a side of the grid that is 1."""
        count = self.format(trips).text
        count = f"({count}) * tl.num_programs(1)" if rolled else count
        with self.block(f"for {name}_trip in range({count}):"):
            counter = f"tl.cast({name}_trip, {self.index_type})"
            yield self.declare(name, Code(counter, 0, self.depth), trips)

    def lanes(self, name: str, size: int, axis: int, rank: int = 2) -> Dim:
        """0..size-1 along one axis of the tile."""
        spread = "" if rank == 1 else ("[:, None]", "[None, :]")[axis]
        text = f"tl.arange(0, {size}){spread}" + (".to(tl.int64)" if self.wide else "")
        return self.declare(name, Code(text, 1 << axis), size)

    def programs(self, *counts: Dim) -> Index:
        """Launch a grid of this shape. The last axis varies fastest."""
        limits = [sym.upper_bound(count) for count in counts]
        self.grid = sym.product(limits)
        code = "tl.program_id(0)" + (".to(tl.int64)" if self.wide else "")
        program = self.declare(
            "program", Code(code + (" + first_tile" if self.tiles else "")), self.grid
        )
        self._count_tiles(program, self.grid)
        return unravel(self._in_its_direction(program, self.grid), limits)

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
            yield unravel(self._in_its_direction(tile, tiles), limits)

    def _in_its_direction(self, turn: Dim, tiles: Dim) -> Dim:
        """The tile of that turn. Slabs are planned for ascending tiles."""
        if self.tiles or not self.group.backwards:
            return turn
        return self.declare(self.fresh("from_the_end"), self.format(tiles - 1 - turn), tiles)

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

    def store(
        self, value: Value, index: Index, element: Element, *lanes: Dim, when: Sequence[Within] = ()
    ) -> None:
        dtype, offset = self.precision.storage(value), self._offset_to_store(value, index)
        if buffer_of(value) is value:  # state is never streamed
            self._touch(value, offset)
        tests = [test for condition in when for test in self.tests_for(condition)]
        mask = self.all_of(self.bounds_of(offset, *lanes) + tests)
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

    def report(self, failed: Element, index: Index, node: Node, message: str) -> None:
        tests = [Code(failed.code, failed.axes, self.depth), *self._active_tests(*index)]
        mask = self.all_of(tests)
        status, alarm = (self._address(p, 0, mask).text for p in self._fault_pointers())
        arguments = self._fault(self.state.fault_number(node, message)) + _mask_argument(mask)
        self.line(f'tl.atomic_max({status}, {arguments}, sem="relaxed")')
        self.line(f"tl.store({alarm}, {arguments})")

    def device_dim(self, symbol: Symbol) -> Code:
        if symbol in self.counts:
            return self.counts[symbol]
        self.device_dims.add(symbol)
        self.extents.add(symbol.expr)
        # An argument, so that equal steps over different counts share a kernel.
        word = self.host_dim(self.state.word_of(symbol), wide=False).text
        text = f"tl.load({self.pointer(STATE)} + {word}).to({self.index_type})"
        return self.assign("count", Code(text, 0, AFTER_WAIT))

    def _count_tiles(self, tile: Dim, count: Dim) -> None:
        if self.tiles:
            self.tiles.index, self.tiles.count = tile, count
            self.extents.add(count)

    def _touch(self, value: Value, offset: Dim) -> None:
        if self.tiles and value.array is None:
            self.tiles.record(value, offset, self.definitions, repeated=self._for_tensor_cores)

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
        pointer, offset = self._rebased(value, offset)
        other = ", other=0" if mask is not None else ""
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


def _mask_argument(mask: Code | None) -> str:
    return "" if mask is None else f", mask={mask.text}"
