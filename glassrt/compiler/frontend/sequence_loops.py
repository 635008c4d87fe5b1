"""Runs a loop that carries sequences on the device, where only tensors can be carried."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx

from glassrt.compiler.frontend.order import domain_of, names_read
from glassrt.compiler.frontend.stacked import (
    ItemType,
    Stacked,
    common_type,
    is_sequence,
    item_type,
    stacked,
)
from glassrt.ir import Value, ops
from glassrt.ir.ops.control import NeedsKnownPath
from glassrt.ir.ops.loops import Trip, defined_in_scope
from glassrt.symbolic import Dim

Body = Callable[[Value, list[Any]], Trip]


def loop_with_sequences(
    body: Body,
    initial: Sequence[Any],
    only_grow: Collection[int],
    limit: Value | Dim | None,
    enter: Value | None = None,
) -> tuple[list[Any], list[Value]]:
    """As `ops.loop`. The body appends to the sequences at `only_grow`, and never reads them."""
    carrier = _Carrier(body, initial, only_grow)
    while True:
        with contextlib.suppress(_TraceAgain):
            return carrier.results(*ops.loop(carrier.trip, carrier.first(), limit, enter))


def only_appends(graph: onnx.GraphProto, given: int, returned: int) -> bool:
    """Whether one of its inputs becomes one of its outputs by appends, and has no other use."""
    name, outputs = graph.input[given].name, [info.name for info in graph.output]
    for _ in range(len(graph.node) + 1):
        readers = [node for node in graph.node if name in names_read(node)]
        if name in outputs or len(readers) != 1:
            return not readers and outputs.count(name) == 1 and outputs[returned] == name
        (node,) = readers
        appends = node.op_type == "SequenceInsert" and not any(node.input[2:])
        if domain_of(node) or not node.output or not (appends or node.op_type == "Identity"):
            return False
        name = node.output[0]
    return False


class _TraceAgain(Exception):
    """A trip has shown more about the items of a sequence."""


class _Carrier:
    """A sequence is either carried whole, which copies it in each trip, or logged.

    The body sees a logged one as empty, and what it appends becomes rows of the loop.
    """

    def __init__(self, body: Body, initial: Sequence[Any], only_grow: Collection[int]) -> None:
        self.body, self.initial, self.logged = body, initial, set(only_grow)
        self.kinds: dict[int, ItemType | None] = {
            i: item_type(x) for i, x in enumerate(initial) if is_sequence(x)
        }
        self.appended: dict[int, ItemType] = {}  # of the logged ones

    def first(self) -> list[Value]:
        return self._tensors(self.initial)

    def trip(self, number: Value, tensors: list[Value]) -> Trip:
        result = self.body(number, self._values(tensors))
        carried: Sequence[Any] = result.carried
        sequences = [is_sequence(x) for x in carried]
        if sequences != list(map(is_sequence, self.initial)) or None in carried:
            raise NeedsKnownPath("the body gives a sequence or an optional in place of a tensor")
        before = dict(self.kinds), set(self.logged)
        inner, rows, self.appended = defined_in_scope(), [], {}
        for i in self.kinds:
            if (own := item_type(carried[i])) is None:
                continue
            kind = common_type(self.kinds[i], own.without(inner))
            # A log's rows have one shape.
            if i in self.logged and (log := stacked(carried[i])).has_none_of(inner):
                self.appended[i] = own
                rows += log.tensors
            else:
                self.logged.discard(i)
                self.kinds[i] = kind
        if before != (self.kinds, self.logged):
            raise _TraceAgain
        return Trip(self._tensors(carried), [*rows, *result.rows], result.go_on)

    def results(self, finals: list[Value], stacks: list[Value]) -> tuple[list[Any], list[Value]]:
        values, rest = self._values(finals), iter(stacks)
        joined = (ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in rest)
        for i in sorted(self.logged):
            values[i] = self.initial[i]
            if i in self.appended:
                values[i] = stacked(values[i], Stacked.of(self.appended[i], joined))
        return values, list(rest)

    def _tensors(self, values: Sequence[Any]) -> list[Value]:
        tensors = []
        for i, x in enumerate(values):
            if i not in self.kinds:
                tensors.append(x)
            elif self.kinds[i] and i not in self.logged:
                tensors += stacked(x, kind=self.kinds[i]).tensors
        return tensors

    def _values(self, tensors: Sequence[Value]) -> list[Any]:
        given = iter(tensors)
        values: list[Any] = []
        for i in range(len(self.initial)):
            kind = None if i in self.logged else self.kinds.get(i)
            values.append(
                Stacked.of(kind, given) if kind else [] if i in self.kinds else next(given)
            )
        return values
