"""If, Loop and Scan.

They run on the device. Where the path taken decides a rank or whether an optional is empty, it has
to be known at build time instead: the If is then replaced by one branch, and the Loop is unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.inputs import Declared
from glassrt.compiler.frontend.order import names_read
from glassrt.compiler.frontend.registry import (
    Site,
    SpecializationNeeded,
    onnx_op,
    static_array,
)
from glassrt.compiler.frontend.sequence_loops import loop_with_sequences, only_appends
from glassrt.compiler.frontend.stacked import (
    ItemType,
    Stacked,
    is_sequence,
    item_type,
    stacked,
    tensors_of,
)
from glassrt.ir import Value, ops
from glassrt.ir.ops.control import NeedsKnownPath
from glassrt.ir.ops.loops import Trip, is_modest
from glassrt.ir.ops.random import in_trip
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.symbolic import Dim, Source

_MOST_UNROLLED_TRIPS = 1024
_FEW_TRIPS = 32
_NO_LIMIT = (1 << 31) - 1  # exporters write a while loop's limit as INT64_MAX or INT32_MAX


@onnx_op("If")
def if_(
    condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, site: Site
) -> tuple[Any, ...]:
    if condition.scalar is None:
        undo = current_scope().checkpoint()
        try:
            return _device_if(condition, then_branch, else_branch, site)
        except NeedsKnownPath:
            undo()
    return tuple(site.call(then_branch if _known_truth(condition, site) else else_branch, []))


class _SequencesDiffer(NeedsKnownPath):
    pass


def _device_if(
    condition: Value, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, site: Site
) -> tuple[Any, ...]:
    kinds: dict[int, ItemType | None] = {}  # of the results that are stacked
    seen: list[list[Any]] = []

    def tensors_from(graph: onnx.GraphProto) -> list[Value]:
        results = list(site.call_branch(graph))
        for i, kind in kinds.items():
            results[i] = stacked(results[i], kind=kind)
        seen.append(results)
        if list(map(_layout, seen[0])) != list(map(_layout, results)):
            raise _SequencesDiffer("the branches give different sequences or optionals")
        return tensors_of(results)

    def branch() -> Iterator[Value]:
        seen.clear()
        sides = (functools.partial(tensors_from, graph) for graph in (then_branch, else_branch))
        return iter(ops.branch(condition, *sides))

    try:
        tensors = branch()
    except _SequencesDiffer:
        pairs = {i: x for i, x in enumerate(zip(*seen)) if _layout(x[0]) != _layout(x[1])}
        differing = [x for pair in pairs.values() for x in pair]
        if not all(map(is_sequence, differing)):
            raise
        if _from_shapes(condition) and all(isinstance(x, list) for x in differing):
            raise  # one branch keeps the lists and their shapes known
        for i, pair in pairs.items():
            symbols = sym.symbols_in(*(dim for x in tensors_of(pair) for dim in x.shape))
            counts = {s for s in symbols if s.source is Source.DEVICE}  # another trace renames them
            kinds[i] = (kind := item_type(*pair)) and kind.without(counts)
        tensors = branch()

    def rebuilt(like: Any) -> Any:
        if isinstance(like, Stacked):
            return Stacked.of(like.item_type, tensors)
        if isinstance(like, list):
            return [next(tensors) for _ in like]
        return None if like is None else next(tensors)

    return tuple(map(rebuilt, seen[0]))


def _layout(result: Any) -> Hashable:
    if isinstance(result, Stacked):
        return tuple(result.sizes)
    return len(result) if isinstance(result, list) else "absent" if result is None else "tensor"


def _known_truth(condition: Value, site: Site) -> bool:
    if condition.symbolic is not None and _from_shapes(condition):
        return site.guess_truth(condition.symbolic.item())
    return bool(static_array(condition).item())


def _from_shapes(condition: Value) -> bool:
    if condition.array is not None or condition.symbolic is None or condition.dtype != dtypes.BOOL:
        return False
    return all(s.source is Source.SHAPE for s in sym.symbols_in(*condition.symbolic.flat))


@onnx_op("Loop")
def loop(
    trip_count: Value | None = None,
    condition: Value | None = None,
    *given: Any,
    body: onnx.GraphProto,
    site: Site,
) -> tuple[Any, ...]:
    absent = len(site.node.input) - 2 - len(given)  # empty optionals at the end
    initial: list[Any] = [*given, *([None] if absent else [])]
    if len(body.input) != 2 + len(initial) or len(body.output) < 1 + len(initial):
        raise ModelError(f"its body does not fit {len(initial)} carried values")
    if _is_short_over_mixed_shapes(trip_count, site):
        undo = current_scope().checkpoint()
        try:
            return _unrolled_loop(trip_count, condition, initial, body, site)
        except SpecializationNeeded:  # the data may stop it early
            undo()
    if None not in initial:
        try:
            return _device_loop(trip_count, condition, initial, body, site)
        except NeedsKnownPath:
            pass
        except SpecializationNeeded as needed:
            # With no input to blame, the body may need its own trip's values at build time.
            if needed.inputs - {""} or trip_count is None:
                raise
    return _unrolled_loop(trip_count, condition, initial, body, site)


def _is_short_over_mixed_shapes(trip_count: Value | None, site: Site) -> bool:
    """As over the levels of a pyramid. On the device, their shapes would all become counts."""
    if trip_count is None or trip_count.scalar is None or trip_count.scalar > _FEW_TRIPS:
        return False
    lists = (x for x in site.values_read() if isinstance(x, list))
    return any(len({item.shape for item in items}) > 1 for items in lists)


def _device_loop(
    trip_count: Value | None,
    condition: Value | None,
    initial: list[Any],
    body: onnx.GraphProto,
    site: Site,
) -> tuple[Any, ...]:
    limit: Value | Dim | None = None
    if trip_count is not None:
        limit = ops.cast(ops.reshape(trip_count, ()), dtypes.INT64)
        limit = limit if limit.symbolic is None else limit.symbolic.item()
    if isinstance(limit, int) and limit >= _NO_LIMIT:
        limit = None
    counts = any(body.input[0].name in names_read(node) for node in body.node)

    def trip(number: Value, carried: list[Any]) -> Trip:
        if counts and isinstance(limit, int | sym.Expr) and is_modest(limit):
            # As a dim with a known range, it keeps the shape of x[i : i + 1] simple.
            high = max(limit - 1, 0) if isinstance(limit, int) else limit - 1
            number = ops.dims_tensor([ops.as_dim(number, high)], ())
        flags = [
            _as_declared(number, body.input[0]),
            _as_declared(ops.constant(True), body.input[1]),
        ]
        go_on, *results = site.call(body, [*flags, *carried])
        if not all(isinstance(x, Value) for x in results[len(carried) :]):
            raise NeedsKnownPath("the body gives a sequence or an optional")
        return Trip(results[: len(carried)], results[len(carried) :], go_on)

    only_grow = [
        i for i, x in enumerate(initial) if is_sequence(x) and only_appends(body, 2 + i, 1 + i)
    ]
    finals, stacks = loop_with_sequences(trip, initial, only_grow, limit, condition)
    return (*finals, *stacks)


def _as_declared(scalar: Value, info: onnx.ValueInfoProto) -> Value:
    """Some files give a loop's number and condition the shape [1]."""
    return ops.reshape(scalar, [1] * len(info.type.tensor_type.shape.dim))


def _unrolled_loop(
    trip_count: Value | None,
    condition: Value | None,
    carried: list[Any],
    body: onnx.GraphProto,
    site: Site,
) -> tuple[Any, ...]:
    limit = _NO_LIMIT if trip_count is None else int(static_array(trip_count).item())
    trips: list[list[Value]] = []
    while len(trips) < limit and (condition is None or static_array(condition).item()):
        if len(trips) == _MOST_UNROLLED_TRIPS:
            raise UnsupportedError(
                f"it has to be unrolled, and takes more than {_MOST_UNROLLED_TRIPS} trips"
            )
        flags = ops.constant(len(trips), dtypes.INT64), ops.constant(True)
        with in_trip(flags[0]):
            condition, *results = site.call(body, [*map(_as_declared, flags, body.input), *carried])
        carried, rows = results[: len(carried)], results[len(carried) :]
        trips.append(rows)
    if trips:
        return (*carried, *(ops.stack(rows, 0) for rows in zip(*trips)))
    return (*carried, *(_no_rows(Declared.of(info)) for info in body.output[1 + len(carried) :]))


def _no_rows(declared: Declared) -> Value:
    sizes = [size if isinstance(size, int) else 0 for size in declared.dims or ()]
    return ops.full([0, *sizes], 0, declared.dtype)


@onnx_op("Scan", since=9)
def scan(
    *inputs: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    site: Site,
) -> tuple[Value, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sources = [
        _directed(ops.move_axis(x, axis, 0), backwards)
        for x, axis, backwards in _with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    length = sources[0].shape[0]
    for source in sources:
        length = ops.require_equal(length, source.shape[0], "the scanned axes differ in length")

    def trip(number: Value, carried: list[Value]) -> Trip:
        results = site.call(body, carried + [ops.gather(x, number, strict=False) for x in sources])
        return Trip(results[: len(carried)], results[len(carried) :])

    finals, stacks = ops.loop(trip, initial, length)
    settings = _with_settings(stacks, scan_output_axes, scan_output_directions)
    return (*finals, *(ops.move_axis(_directed(x, back), 0, axis) for x, axis, back in settings))


@onnx_op("Scan", since=8)
def batched_scan(
    lengths: Value | None,
    *inputs: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    site: Site,
) -> tuple[Value, ...]:
    """In opset 8, axis 0 of everything is a batch of scans, each with a length of its own."""
    batch, longest = inputs[-1].shape[:2]
    states = len(inputs) - num_scan_inputs
    for x in inputs:
        ops.require_equal(x.shape[0], batch, "the inputs differ in batch size")
    if lengths is not None:
        ops.check((lengths >= 0) & (lengths <= longest), "a sequence length is out of range")

    def trip(number: Value, carried: list[Value]) -> Trip:
        own = [ops.gather(x, number, strict=False) for x in inputs]
        if lengths is not None:
            length = ops.as_dim(ops.gather(lengths, number), high=longest)
            own[states:] = [ops.slice_axis(x, 0, 0, length) for x in own[states:]]
        results = scan(
            *own,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            site=site,
        )
        padded = [
            ops.pad(x, [0] * x.rank, ops.with_dim([0] * x.rank, 0, longest - x.shape[0]))
            for x in results[states:]
        ]
        return Trip([], [*results[:states], *padded])

    return tuple(ops.loop(trip, [], batch)[1])


def _with_settings(
    values: Sequence[Value], axes: Sequence[int] | None, directions: Sequence[int] | None
) -> list[tuple[Value, int, int]]:
    zeros = [0] * len(values)
    return list(zip(values, axes or zeros, directions or zeros, strict=True))


def _directed(x: Value, backwards: int) -> Value:
    return ops.slice_axis(x, 0, x.shape[0] - 1, x.shape[0], -1) if backwards else x
