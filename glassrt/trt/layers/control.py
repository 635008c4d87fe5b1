"""Loops, conditionals and assertions. The network is flat, and `export` finds their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from glassrt.support import dtypes
from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, integer, member, text
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import LoopOutput, TripLimit
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.logs import fail

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer
    from glassrt.trt.network import INetworkDefinition

L = TypeVar("L", bound="Boundary")


class Construct:
    """A loop or a conditional."""

    def __init__(self, network: INetworkDefinition, name: str) -> None:
        self.name = name
        self._network = network
        self._layers: list[Boundary] = []

    def _add(self, kind: type[L], inputs: Sequence[ITensor], /, **attributes: Any) -> L | None:
        layer = self._network._add(kind, inputs, **attributes)
        if layer is not None:
            layer._construct = self
            self._layers.append(layer)
        return layer

    def _all(self, kind: type[L]) -> list[L]:
        return [layer for layer in self._layers if isinstance(layer, kind)]


class Boundary(ILayer):
    _needs_explicit_batch = True
    _construct: Construct


class Entry(Boundary):
    """What depends on such a layer is inside its construct."""


class Exit(Boundary):
    """Its output is outside its construct."""


class ILoopBoundaryLayer(Boundary):
    @property
    def loop(self) -> Construct:
        return self._construct


class ITripLimitLayer(ILoopBoundaryLayer):
    _kind = LayerType.TRIP_LIMIT
    _output_count = 0
    kind = Attribute(member(TripLimit))


class IRecurrenceLayer(ILoopBoundaryLayer, Entry):
    _kind = LayerType.RECURRENCE
    _most_inputs = 2

    @property
    def _operands(self) -> Sequence[ITensor | None]:
        return self._inputs[:1]

    def _write(self, w: Writer, initial: Operand) -> Operand:
        return w.boundary(initial.dtype, initial.value.shape)


class IIteratorLayer(ILoopBoundaryLayer, Entry):
    _kind = LayerType.ITERATOR
    axis = Attribute(integer())
    reverse = Attribute(bool)

    def _write(self, w: Writer, x: Operand) -> Operand:
        axis = w.axis(self.axis, x.rank)
        # The boundary is the trip's number, and whether the condition is only being looked at.
        trip = w.boundary(dtypes.INT64, [2])
        last = w.vector([x.size(axis) - 1]).reshape([])
        number = w.op("Where", trip.take(1) > 0, trip.take(0).at_most(last), trip.take(0))
        if self.reverse:  # beyond the start, an index must not count from the end
            number = w.op("Where", number > last, number, last - number)
        return x.take(number, axis)


class ILoopOutputLayer(ILoopBoundaryLayer, Exit):
    _kind = LayerType.LOOP_OUTPUT
    _most_inputs, _shape_inputs = 2, (1,)
    kind = Attribute(member(LoopOutput))
    axis = Attribute(integer())

    def _write(self, w: Writer, x: Operand, length: Operand | None = None) -> Operand:
        if self.kind == LoopOutput.LAST_VALUE:
            return w.boundary(x.dtype, x.value.shape)
        rows = w.boundary(x.dtype, [None, *x.value.shape])
        if self.kind == LoopOutput.REVERSE:
            rows = w.op("Slice", rows, [-1], [-(1 << 63)], [0], [-1])
        require(length is not None, "it needs the length of the new axis as its input 1")
        sizes = length.elements()  # type: ignore[union-attr]
        require(len(sizes) == 1, f"its length must be one number, not {length}")
        rows = w.op("Pad", rows, [0, sizes[0] - rows.size(0)], None, [0])
        return rows.move(0, w.axis(self.axis, rows.rank))


class ILoop(Construct):
    def add_recurrence(self, initial_value: ITensor) -> IRecurrenceLayer | None:
        return self._add(IRecurrenceLayer, [initial_value])

    def add_trip_limit(self, tensor: ITensor, kind: Any) -> ITripLimitLayer | None:
        if self._limit(kind):
            fail(self._network._logger, f'loop "{self.name}": it already has a {kind}')
            return None
        return self._add(ITripLimitLayer, [tensor], kind=kind)

    def add_iterator(
        self, tensor: ITensor, axis: int = 0, reverse: bool = False
    ) -> IIteratorLayer | None:
        return self._add(IIteratorLayer, [tensor], axis=axis, reverse=reverse)

    def add_loop_output(self, tensor: ITensor, kind: Any, axis: int = 0) -> ILoopOutputLayer | None:
        return self._add(ILoopOutputLayer, [tensor], kind=kind, axis=axis)

    def _limit(self, kind: Any) -> ITripLimitLayer | None:
        return next((layer for layer in self._all(ITripLimitLayer) if layer.kind == kind), None)


class IIfConditionalBoundaryLayer(Boundary):
    @property
    def conditional(self) -> Construct:
        return self._construct


class IConditionLayer(IIfConditionalBoundaryLayer):
    _kind = LayerType.CONDITION
    _output_count = 0


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer, Entry):
    _kind = LayerType.CONDITIONAL_INPUT

    def _write(self, w: Writer, x: Operand) -> Operand:
        return x


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer, Exit):
    _kind = LayerType.CONDITIONAL_OUTPUT

    def _write(self, w: Writer, if_true: Operand, if_false: Operand) -> Operand:
        w.same_rank(if_true, if_false)
        dtype = w.same_type(if_true, if_false)[0].dtype
        pairs = zip(if_true.value.shape, if_false.value.shape)
        return w.boundary(dtype, [a if a == b else None for a, b in pairs])


class IIfConditional(Construct):
    def set_condition(self, condition: ITensor) -> IConditionLayer | None:
        for layer in self._all(IConditionLayer):
            return layer if layer.set_input(0, condition) else None
        return self._add(IConditionLayer, [condition])

    def add_input(self, input: ITensor) -> IIfConditionalInputLayer | None:
        return self._add(IIfConditionalInputLayer, [input])

    def add_output(
        self, true_subgraph_output: ITensor, false_subgraph_output: ITensor
    ) -> IIfConditionalOutputLayer | None:
        return self._add(IIfConditionalOutputLayer, [true_subgraph_output, false_subgraph_output])


class IAssertionLayer(ILayer):
    _kind = LayerType.ASSERTION
    _output_count, _shape_inputs = 0, (0,)
    message = Attribute(text)
