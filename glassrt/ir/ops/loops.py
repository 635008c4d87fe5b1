"""Builds a While from a function that gives the ops of one trip."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply, apply_many, constant, dims_tensor
from glassrt.ir.graph import TensorType, Value, on_device
from glassrt.ir.ops import views
from glassrt.ir.ops.control import (
    NeedsKnownPath,
    Region,
    While,
    captures_of,
    check_sizes_first,
    close,
    trace,
)
from glassrt.ir.ops.effects import DefineDim, Effect, as_dim, check, define_dim, new_device_dim
from glassrt.ir.ops.elementwise import copy, equal
from glassrt.ir.ops.random import in_trip
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim, Expr, Shape, Source, Symbol

_FIRST_ROOM = 64  # for trips, and for a dim that changes between them
_MOST_RESERVED_TRIPS = 4096  # a larger limit on a loop that may stop early is no guide to its size

Axis = tuple[int, int]  # a carried value's number, and one of its axes


@dataclass(frozen=True)
class WriteRow(Effect):
    """Writes x at offset number * x.size of a loop's log, in place. The result means nothing."""

    name = "write_row"

    def infer(self, log: Value, x: Value, number: Value) -> TensorType:  # type: ignore[override]
        return TensorType(dtypes.BOOL, ())

    def evaluate(self, log: np.ndarray, x: np.ndarray, number: np.ndarray) -> np.ndarray:
        log[int(number) * x.size :][: x.size] = x.ravel()
        return np.array(True)


class Trip(NamedTuple):
    carried: Sequence[Value]
    rows: Sequence[Value] = ()  # each is stacked over the trips
    go_on: Value | None = None


Body = Callable[[Value, list[Value]], Trip]


def loop(
    body: Body, initial: Sequence[Value], limit: Value | Dim | None, enter: Value | None = None
) -> tuple[list[Value], list[Value]]:
    """The final carried values and the stacked rows. `body` takes the trip's number, from 0.

    It is traced until it is known which dims of the carried values change, and how far.
    """
    changing: dict[Axis, Hashable] = {}
    bounds: dict[Hashable, Dim] = {}
    while True:
        attempt = _Attempt(body, list(initial), limit, enter, changing, bounds)
        region = trace(attempt.trip)
        if attempt.refined is not None:
            changing = attempt.refined
        elif attempt.bounds and not bounds:
            bounds = attempt.bounds
        else:
            return attempt.finish(region)


class _Attempt:
    """The While carries: whether to run, the trip's number, the body's values, the rows' sizes
    that only the body knows, and the logs.

    Axes with one label in `changing` have one size. It lives in three device dims: `between` trips,
    `during` one, and after the loop, so that no kernel can see a later value than it should.
    """

    def __init__(
        self,
        body: Body,
        initial: list[Value],
        limit: Value | Dim | None,
        enter: Value | None,
        changing: dict[Axis, Hashable],
        bounds: dict[Hashable, Dim],
    ) -> None:
        self.body, self.initial, self.limit, self.changing = body, initial, limit, changing
        self.enter = _flag(enter)
        self.refined: dict[Axis, Hashable] | None = None
        self.first_sizes = {label: initial[i].shape[axis] for (i, axis), label in changing.items()}
        self.between = {
            label: new_device_dim(bounds.get(label), room=max(_FIRST_ROOM, 2 * sym.hint(size)))
            for label, size in self.first_sizes.items()
        }
        self.bounds: dict[Hashable, Dim] = {}  # of the dims that turn out to grow steadily
        self.inputs: list[Value] = []
        self.inner_sizes: list[Dim] = []
        self.rows: list[TensorType] = []
        self.logs: list[Value] = []
        self.most_trips: Dim = 0
        self.runs_to_limit = False

    def trip(self) -> list[Value]:
        during = {label: _same_size(dim) for label, dim in self.between.items()}
        number = views.placeholder(dtypes.INT64, ())
        current = [
            views.placeholder(x.dtype, self._shape(i, during)) for i, x in enumerate(self.initial)
        ]
        self.inputs = [views.placeholder(dtypes.BOOL, ()), number, *current]
        with in_trip(number):
            result = self.body(number, current)
        self.refined = self._refine(current, result.carried)
        if self.refined is not None:
            return []
        go_on = _flag(result.go_on)
        sizes = self._log_rows(number, result.rows, bool(self.enter.scalar and go_on.scalar))
        new = {label: result.carried[i].shape[axis] for (i, axis), label in self.changing.items()}
        for label, dim in self.between.items():
            define_dim(dim, new[label])
            growth = new[label] - during[label]
            if is_modest(self.limit) and not on_device(growth):
                most = self._limit_as_count() * sym.maximum(growth, 0)
                self.bounds[label] = self.first_sizes[label] + most
        carried = self._labelled(result.carried, self.between)
        following = copy(number + 1)  # stored, so that the test below joins its kernel
        return [self._within_limit(go_on, following), following, *carried, *sizes]

    def finish(self, region: Region) -> tuple[list[Value], list[Value]]:
        for label, dim in self.between.items():
            define_dim(dim, self.first_sizes[label])
        zero = constant(0, dtypes.INT64)
        state = [
            self._within_limit(self.enter, zero),
            zero,
            *self._labelled(self.initial, self.between),
            *[zero] * len(self.inner_sizes),
            *(views.full(log.shape, 0, log.dtype) for log in self.logs),
        ]
        check_sizes_first(region, state[0])
        captures = captures_of(region)
        op = While(tuple(x.type for x in state), close(region, self.inputs + self.logs, captures))
        _, trips, *results = apply_many(op, *state, *captures)
        if self.between:  # later shapes need the dims even if nothing reads the results
            current_scope().effects.append(trips)

        after = {label: _same_size(dim) for label, dim in self.between.items()}
        finals, rest = results[: len(self.initial)], results[len(self.initial) :]
        sizes = {dim: as_dim(x, high=dim) for dim, x in zip(self.inner_sizes, rest)}
        stacks = []
        if self.rows:
            count = self._limit_as_count() if self.runs_to_limit else as_dim(trips, self.most_trips)
            for row, log in zip(self.rows, rest[len(sizes) :]):
                shape = (count, *(sizes.get(dim, dim) for dim in row.shape))
                stacks.append(views.reshape(views.slice_axis(log, 0, 0, sym.product(shape)), shape))
        return self._labelled(finals, after), stacks

    def _shape(self, number: int, dims: dict[Hashable, Expr]) -> Shape:
        return tuple(
            dims[self.changing[number, axis]] if (number, axis) in self.changing else size
            for axis, size in enumerate(self.initial[number].shape)
        )

    def _labelled(self, values: Sequence[Value], dims: dict[Hashable, Expr]) -> list[Value]:
        """The values in terms of `dims`, which have just been set to their sizes."""
        shapes = [self._shape(number, dims) for number in range(len(values))]
        return [
            views.full(shape, 0, x.dtype) if x.size == 0 else apply(views.Reshape(shape), x)
            for x, shape in zip(values, shapes)
        ]

    def _refine(self, old: list[Value], new: Sequence[Value]) -> dict[Axis, Hashable] | None:
        """Better labels, or None if those at hand hold for a whole trip."""
        labels: dict[Axis, Hashable] = {}
        for number, (a, b) in enumerate(zip(old, new, strict=True)):
            if a.dtype != b.dtype:
                raise ShapeError(f"a carried value changes from {a} to {b}")
            if a.rank != b.rank:
                raise NeedsKnownPath(f"a carried value changes its rank, from {a} to {b}")
            for axis, sizes in enumerate(zip(a.shape, b.shape)):
                if sizes[0] != sizes[1] or (number, axis) in self.changing:
                    labels[number, axis] = sizes
        same = len(labels) == len(self.changing) and len(set(labels.values())) == len(self.between)
        return None if same else labels

    def _within_limit(self, go_on: Value, number: Value) -> Value:
        return go_on if self.limit is None else go_on & (number < self.limit)  # type: ignore[operator]

    def _limit_as_count(self) -> Dim:
        assert isinstance(self.limit, int | Expr)
        return sym.maximum(self.limit, 0)

    def _log_rows(self, number: Value, rows: Sequence[Value], never_stops: bool) -> list[Value]:
        """Write each row to its log. Returns the sizes of theirs that have to be carried out."""
        if not rows:
            return []
        self.runs_to_limit = never_stops and isinstance(self.limit, int | Expr)
        if self.runs_to_limit or is_modest(self.limit):
            self.most_trips = sym.upper_bound(self._limit_as_count())
        else:
            count = new_device_dim(None, room=_FIRST_ROOM)
            define_dim(count, number + 1)
            self.most_trips = sym.upper_bound(count)

        inner = defined_in_scope()
        dims = dict.fromkeys(dim for row in rows for dim in row.shape)
        self.inner_sizes = [dim for dim in dims if sym.symbols_in(dim) & inner]
        sizes = [dims_tensor([dim], ()) for dim in self.inner_sizes]
        for size in sizes:
            self.inputs.append(earlier := views.placeholder(dtypes.INT64, ()))
            check(equal(number, 0) | equal(earlier, size), "a scan output changes its shape")
        for row in rows:
            log = views.placeholder(row.dtype, [self.most_trips * sym.upper_bound(row.size)])
            self.rows.append(row.type)
            self.logs.append(log)
            if log.size != 0:
                current_scope().effects.append(apply(WriteRow(), log, row, number))
        return sizes


def is_modest(limit: Value | Dim | None) -> bool:
    """Whether it is sensible to reserve memory for this many trips."""
    if isinstance(limit, Expr):
        return all(symbol.source is not Source.VALUE for symbol in limit.symbols)
    return isinstance(limit, int) and limit <= _MOST_RESERVED_TRIPS


def _flag(condition: Value | None) -> Value:
    if condition is not None and condition.dtype != dtypes.BOOL:
        raise ShapeError(f"the condition must be a bool, not {condition}")
    return constant(True) if condition is None else views.reshape(condition, ())


def _same_size(dim: Expr) -> Expr:
    """A new device dim that keeps the value which `dim` has now."""
    same = new_device_dim(dim)
    define_dim(same, dim)
    return same


def defined_in_scope() -> frozenset[Symbol]:
    """The device dims that the current scope has set so far."""
    nodes = [effect.node for effect in current_scope().effects]
    nodes += [n for node in nodes for graph in node.op.subgraphs() for n in graph.all_nodes()]
    return frozenset(node.op.symbol for node in nodes if isinstance(node.op, DefineDim))
