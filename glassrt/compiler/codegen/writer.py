"""Writes one kernel, in any language. A template lays out the tiles; this writes the ops."""

from __future__ import annotations

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Protocol

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import Code, SourceWriter
from glassrt.compiler.codegen.triton.types import memory_type
from glassrt.compiler.fusion import Group, Kind
from glassrt.compiler.fusion.narrowing import narrowings_of
from glassrt.compiler.fusion.placement import Placement
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.quantized import Scaling
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.state import WriteRows, buffer_of
from glassrt.ir.ops.views import Slice
from glassrt.ir.reader import Element
from glassrt.plan.plan import EARLY_STATUS, FIRST_FAULT
from glassrt.plan.precisions import Narrowing
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Source, Symbol
from glassrt.symbolic.indexing import Index, Within, ravel

# Below 2**31 by enough that a tile which overhangs its tensor cannot wrap around.
MAX_32BIT_EXTENT = (1 << 31) - (1 << 20)
# Equal layers often read their own slices of one merged product, such as all time embeddings.
# Where a slice is this small a part, its start is an argument, so that they share their kernels.
_MANY_SLICES = 8
_START_UNIT = 16  # elements, so that the compiler still sees what is aligned


class Duty(enum.Enum):
    """What the first two steps do for a plan that resets its own status."""

    CLEAR = enum.auto()
    RELAY = enum.auto()


class Incidental(int):
    """An argument in which equal layers differ, such as a slice's start. They are tuned as one."""


class FaultStatus(Incidental):
    """Says which fault a kernel reports."""


class State(Protocol):
    """The plan's table of device dims and faults."""

    def word_of(self, symbol: Symbol) -> int: ...

    def fault_number(self, node: Node, message: str) -> int: ...

    def overflow_number(self, value: Value, narrowing: Narrowing) -> int: ...

    def duty_of(self, group: Group) -> Duty | None: ...


@dataclass(frozen=True)
class Scratch:
    """Memory that is no tensor: "state", "alarm", "counters", "generator" or "workspace"."""

    kind: str
    dtype: DType = field(compare=False)
    count: Dim = field(default=0, compare=False)


STATE = Scratch("state", dtypes.INT64)
ALARM = Scratch("alarm", dtypes.INT32, 1)


class KernelWriter(SourceWriter, ABC):
    def __init__(self, group: Group, precision: Precision, state: State, wide: bool) -> None:
        super().__init__(wide)
        self.group = group
        self.precision = precision
        self.state = state
        self.pointers: dict[Value | Scratch, str] = {}
        self.grid: Dim = 1
        self.guard: list[Dim] = []  # each must be at least 0 for this kernel to be right
        self.extents: set[Dim] = set()  # each must fit the index type
        self.faults: dict[FaultStatus, str] = {}  # the parameter that holds each
        self.duty = state.duty_of(group)
        self._narrowings = narrowings_of(group, precision)
        # Where the kernel is in the group's space, and the elements that the template computes.
        self.position: Index = ()
        self.providers: dict[Value | Placement, Callable[[], Element]] = {}
        # For a group with a `head_width`: the sum of an element over the positions of each head.
        self.sum_over_head: Callable[[Element], Element]
        # For a norm inside a matmul: its elements at any index, and what sums their statistics once
        # a matrix-vector program knows its row.
        self.inlined: dict[Value, Callable[[Index], Element]] = {}
        self.begin_vector: Callable[[Dim], None] = lambda row: None
        self._starts: dict[Value, int] = {}  # of the first small slice of each, in units
        self._conditions: tuple[Within, ...] = ()
        self._operands: Mapping[Value, Placement] = {}  # of the member that is being computed
        scalings = (node for node in group.nodes if isinstance(node.op, Scaling))
        self._scales = {x for node in scalings for x in node.inputs[1:] if x.scalar != 0}

    # What each language does in its own way

    @abstractmethod
    def store(
        self, value: Value, index: Index, element: Element, *lanes: Dim, when: Sequence[Within] = ()
    ) -> None:
        """`lanes` are the tile's positions, for their bounds. `when` must hold too."""

    @abstractmethod
    def report(self, failed: Element, index: Index, node: Node, message: str) -> None: ...

    @abstractmethod
    def _load(self, value: Value, index: Index) -> Element: ...

    @abstractmethod
    def _watching(
        self, value: Value, among: Mapping[Value, Narrowing], element: Element, mask: Code | None
    ) -> AbstractContextManager[None]:
        """If the value is among those, the kernel reports an element that overflows FP16."""

    # For templates

    def pointer(self, target: Value | Scratch) -> str:
        if target not in self.pointers:
            written = isinstance(target, Value) and target in self.group.members
            stem = (
                "out" if written else "in" if getattr(target, "array", None) is None else "weight"
            )
            self.pointers[target] = target.kind if isinstance(target, Scratch) else self.fresh(stem)
        return self.pointers[target]

    def provide(self, *sums: Element) -> None:
        """The root's element at the kernel's position: one for each of the group's `sides`."""
        placements = self.group.members[self.group.root.output]
        for placement, element in zip(placements, sums, strict=True):
            self.providers[placement] = partial(replace, element)

    def member(self, value: Value, placement: Placement | None = None) -> Element:
        """A value of the group, at the kernel's position. Most have a single placement."""
        if placement is None:
            (placement,) = self.group.members[value]
        known = self.recall(placement)
        if known is None:
            outer = self._conditions, self._operands
            self._conditions = placement.conditions(self.position)
            self._operands = placement.operands
            known = self.blocks[-1].known[placement] = self._compute_member(value, placement)
            self._conditions, self._operands = outer
        return known

    def _compute_member(self, value: Value, placement: Placement) -> Element:
        if provider := self.providers.get(placement) or self.providers.get(value):
            return provider()
        if isinstance(value.op, Concat) and placement.operands:
            return self.member(*next(iter(placement.operands.items())))
        if isinstance(value.op, Normalize):
            return self._normalized_head(value, placement)
        return self._element(value, self.group.index_at(placement, self.position))

    def _normalized_head(self, value: Value, placement: Placement) -> Element:
        """The sides share their statistics, so this computes all of the value's placements."""
        op, (x,), dtype = value.op, value.inputs, dtypes.compute_type(value.dtype)
        assert isinstance(op, Normalize)
        placements = self.group.members[value]
        sides = []
        for each in placements:
            self._operands = each.operands
            side = self.read(x, self.group.index_at(each, self.position))
            sides.append(self.call("convert", dtype, side))

        def mean(parts: list[Element]) -> Element:
            total = self.sum_over_head(reduce(partial(self.call, "add", dtype), parts))
            return self.call("mul", dtype, total, self.literal(1 / self.group.head_width, dtype))

        if op.center:
            center = mean(sides)
            sides = [self.call("sub", dtype, side, center) for side in sides]
        variance = mean([self.call("mul", dtype, side, side) for side in sides])
        variance = self.call("add", dtype, variance, self.literal(op.epsilon, dtype))
        gain = self.call("div", dtype, self.literal(1, dtype), self.call("sqrt", dtype, variance))
        for each, side in zip(placements, sides):
            self.blocks[-1].known[each] = self.call("mul", dtype, side, gain)
        return self.recall(placement)

    def move_to(self, position: Index) -> None:
        """Go on with another part of the tile."""
        self.position = position
        for placement in itertools.chain(*self.group.members.values()):
            self.blocks[-1].known.pop(placement, None)

    def store_members(self, values: Sequence[Value], *lanes: Dim) -> None:
        for value in values:
            for placement in self.group.members[value]:
                index = self.group.index_at(placement, self.position)
                element, when = self.member(value, placement), placement.conditions(self.position)
                self.store(value, index, element, *lanes, when=when)

    def masked(self, element: Element, fill: float, *conditions: Within) -> Element:
        """The element where the conditions hold, and `fill` elsewhere."""
        here = None if element.zero_outside and fill == 0 else self.holds(*conditions)
        if here is None:
            return element
        return self.call("where", element.dtype, here, element, self.literal(fill, element.dtype))

    def watch_operand(self, value: Value, element: Element, *lanes: Dim) -> None:
        """For an element that is multiplied in the value's place."""
        self._watch(value, self._narrowings.operands, element, lanes)

    def pointer_type(self, target: Value | Scratch) -> str:
        """As a plan spells a kernel's parameters."""
        dtype = target.dtype if isinstance(target, Scratch) else self.precision.storage(target)
        return f"*{memory_type(dtype)}"

    def guard_dims(self) -> list[Dim]:
        """Once the kernel is written: what must be at least 0 for it to be right."""
        guard = [sym.lower_bound(dim) for dim in self.guard]  # the host cannot see device dims
        if not self.wide:
            narrow = [dim for dim, is_wide in self.host_dims if not is_wide]
            extents = {*self.extents, *narrow, *(-dim for dim in narrow)}
            guard += sorted((MAX_32BIT_EXTENT - sym.upper_bound(dim) for dim in extents), key=str)
        return [dim for dim in dict.fromkeys(guard) if not sym.provably_le(0, dim)]

    # The Reader protocol

    def read(self, value: Value, index: Index, *conditions: Within) -> Element:
        if value in self.group.members:
            return self.member(value, self._operands.get(value))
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
        """Assign code in the kernel's language, in which {0}, {1}... stand for the operands."""
        wide = [self.call("convert", dtypes.compute_type(x.dtype), x) for x in operands]
        return self._value(
            code.format(*(x.code for x in wide)), dtypes.compute_type(dtype), operands
        )

    def call(self, function: str, dtype: DType, *operands: Element) -> Element:
        x, renderer = operands[-1], self.renderer
        if function == "bitcast":
            return self._value(renderer.reinterpreted(x.code, dtype), dtype, [x])
        if function not in ("cast", "convert"):
            fast = self.precision.half is not None
            code = renderer.function(
                function, dtypes.compute_type(x.dtype), dtypes.compute_type(dtype), fast
            )
            return self.compute(code, dtype, *operands)
        if function == "cast" and x.dtype in dtypes.HALVES and dtype == dtypes.FLOAT32:
            return x  # arithmetic widens it anyway, and tensor cores want it as it is
        if renderer.type_name(x.dtype) == renderer.type_name(dtype):
            return replace(x, dtype=dtype)
        code, types = x.code, {x.dtype, dtype}
        if dtypes.FLOAT32 not in types and not types.isdisjoint(dtypes.HALVES):
            code = renderer.converted(code, dtypes.FLOAT32)
        converted = self._value(renderer.converted(code, dtype), dtype, [x])
        return replace(converted, zero_outside=x.zero_outside)

    def literal(self, number: float, dtype: DType) -> Element:
        dtype = dtypes.compute_type(dtype)
        return Element(self.assign("c", Code(self.renderer.literal(number, dtype))).text, dtype)

    def integer(self, dim: Dim) -> Element:
        if isinstance(dim, int):
            return self.literal(dim, dtypes.INT64)
        if all(s.source not in (Source.INDEX, Source.DEVICE) for s in dim.symbols):
            return Element(self.host_dim(dim, wide=True).text, dtypes.INT64)
        if all(s.source is not Source.INDEX for s in dim.symbols):
            return Element(self.assign("i", self.format(dim, wide=True)).text, dtypes.INT64)
        code = self._converted(self.as_tensor(dim), dtypes.INT64)
        return Element(code.text, dtypes.INT64, code.axes)

    def holds(self, *conditions: Within) -> Element | None:
        mask = self.all_of([test for condition in conditions for test in self.tests_for(condition)])
        return None if mask is None else Element(mask.text, dtypes.BOOL, mask.axes)

    def as_index(self, element: Element, size: Dim) -> Within:
        valid = self.call("is_index", dtypes.BOOL, element, self.integer(size))
        code = Code(
            self.renderer.converted(element.code, self.index_dtype), element.axes, self.depth
        )
        bound = Code(valid.code, valid.axes, self.depth)
        return Within(self.declare(self.fresh("at"), code, size, bound), 0, size)

    def _offset_to_store(self, value: Value, index: Index) -> Dim:
        """In the value's buffer, which for new state is a kept tensor's."""
        buffer = buffer_of(value)
        self.extents.add(buffer.size)
        if isinstance(value.op, WriteRows):
            index = value.op.destination(self, value.node, index)
        return ravel(index, buffer.shape)

    def _element(self, value: Value, index: Index) -> Element:
        if value in self.inlined:
            return self.inlined[value](index)
        if value in self._narrowings.casts:
            self._watch(value, self._narrowings.casts, self.read(value.inputs[0], index), index)
        if isinstance(value.op, Slice):
            self._note_start(value, value.op)
        return value.op.element(self, value.node, index)

    def _note_start(self, part: Value, op: Slice) -> None:
        (whole,) = part.inputs
        start = ravel(op.starts, whole.shape)
        if isinstance(start, int) and sym.provably_le(_MANY_SLICES * part.size, whole.size):
            # Other tactics may load an operand by TMA, with its start in their source.
            is_operand = self.group.kind is Kind.ANCHOR and not self.providers
            units = start // _START_UNIT
            self._starts.setdefault(whole, units if is_operand else Incidental(units))

    def _rebased(self, value: Value, offset: Dim) -> tuple[str, Dim]:
        """A pointer into the value, and the offset from there."""
        if value not in self._starts:
            return self.pointer(value), offset
        start = self.host_dim(self._starts[value], self.wide).text
        pointer = self.assign("p", Code(f"{self.pointer(value)} + {start} * {_START_UNIT}"))
        return pointer.text, offset - self._starts[value] * _START_UNIT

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

    def _value(self, code: str, dtype: DType, operands: Sequence[Element]) -> Element:
        axes = 0
        for operand in operands:
            axes |= operand.axes
        return Element(self.assign("v", Code(code, axes, self.depth)).text, dtype, axes)

    def _active_tests(self, *dims: Dim) -> list[Code]:
        tests = [test for condition in self._conditions for test in self.tests_for(condition)]
        return tests + self.bounds_of(*dims)
