"""Sequences and optionals. They end at import, as a list or a Stacked, and as None if empty."""

from __future__ import annotations

from typing import Any

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.selection import true_positions
from glassrt.compiler.frontend.ops.shaping import cut
from glassrt.compiler.frontend.registry import Site, dims_of, onnx_op, static_ints, static_size
from glassrt.compiler.frontend.sequence_loops import loop_with_sequences
from glassrt.compiler.frontend.stacked import AnySequence, Stacked, is_sequence, stacked
from glassrt.ir import Value, ops
from glassrt.ir.ops.loops import Trip
from glassrt.ir.ops.random import in_trip
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@onnx_op("SequenceLength")
def sequence_length(items: AnySequence) -> Value:
    return ops.dims_tensor([_length(items)], ())


def _length(items: AnySequence) -> Dim:
    return items.count if isinstance(items, Stacked) else len(items)


@onnx_op("SequenceAt")
def sequence_at(items: AnySequence, position: Value) -> Value:
    if isinstance(items, Stacked) or _must_be_stacked(items, position):
        return stacked(items).at(position)
    return items[_position(position, len(items), len(items) - 1)]


def _must_be_stacked(items: list[Value], position: Value | None) -> bool:
    """Items of different ranks cannot be, so for them the engine is specialized on the position."""
    return position is not None and position.array is None and len({x.rank for x in items}) == 1


@onnx_op("SequenceInsert")
def sequence_insert(items: AnySequence, item: Value, position: Value | None = None) -> AnySequence:
    if isinstance(items, list) and not _must_be_stacked([*items, item], position):
        at = len(items) if position is None else _position(position, len(items), len(items))
        return [*items[:at], item, *items[at:]]
    longer, count = stacked(items, [item]), _length(items)
    if position is None:
        return longer
    places, new = ops.iota(count + 1), _computed_position(position, count, count)
    others = ops.where(places < new, places, places - 1)
    return longer.reordered(ops.where(ops.equal(places, new), count, others))


@onnx_op("SequenceErase")
def sequence_erase(items: AnySequence, position: Value | None = None) -> AnySequence:
    if isinstance(items, list) and not _must_be_stacked(items, position):
        at = _position(-1 if position is None else position, len(items), len(items) - 1)
        return [*items[:at], *items[at + 1 :]]
    count = _length(items)
    gone = _computed_position(ops.constant(-1) if position is None else position, count, count - 1)
    places = ops.iota(sym.maximum(count - 1, 0))
    return stacked(items).reordered(ops.where(places < gone, places, places + 1))


def _position(position: Value | int, length: int, last: int) -> int:
    (at,) = static_ints(position)
    if not -length <= at <= last:
        raise ShapeError(f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


def _computed_position(position: Value, length: Dim, last: Dim) -> Value:
    at = ops.cast(ops.reshape(position, ()), dtypes.INT64)
    ops.check((at >= -length) & (at <= last), "the position is out of range for the sequence")
    return ops.where(at < 0, at + length, at)


@onnx_op("SequenceMap")
def sequence_map(
    items: AnySequence, *others: Value | AnySequence, body: onnx.GraphProto, site: Site
) -> tuple[AnySequence, ...]:
    given, count = [items, *others], _length(items)
    for other in filter(is_sequence, others):
        count = ops.require_equal(count, _length(other), "the sequences differ in length")  # type: ignore[arg-type]

    def trip(number: Value, sequences: list[Any]) -> Trip:
        inputs = [x if isinstance(x, Value) else sequence_at(x, number) for x in given]
        longer: list[Any] = list(map(sequence_insert, sequences, site.call(body, inputs)))
        return Trip(longer)

    results: list[Any] = [[] for _ in body.output]
    if any(isinstance(x, Stacked) for x in given):
        return tuple(loop_with_sequences(trip, results, range(len(results)), count)[0])
    for position in range(static_size(count)):
        with in_trip(number := ops.constant(position, dtypes.INT64)):
            results = list(trip(number, results).carried)
    return tuple(results)


@onnx_op("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> AnySequence:
    axis = ops.positive_axis(axis, x.rank)
    total, keeps_axis = x.shape[axis], keepdims or split is not None
    if split is not None and split.rank > 0:
        sizes = dims_of(split)
    else:
        (each,) = [1] if split is None else static_ints(split)
        if each <= 0:
            raise ShapeError(f"cannot split into parts of {each}")
        if each == 1 and isinstance(total, sym.Expr):
            rows = ops.move_axis(x, axis, 0)
            return Stacked(ops.unsqueeze(rows, 1 + axis) if keeps_axis else rows, {})
        count = static_size(sym.ceildiv(total, each))
        sizes = [sym.minimum(each, total - i * each) for i in range(count)]
    parts = cut(x, axis, sizes)
    return parts if keeps_axis else [ops.squeeze(part, axis) for part in parts]


@onnx_op("ConcatFromSequence")
def concat_from_sequence(items: AnySequence, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(items, list):
        if not items:
            raise ShapeError("the sequence is empty")
        return ops.stack(items, axis) if new_axis else ops.concat(items, axis)
    data = items.data
    axis = ops.positive_axis(axis, data.rank - (not new_axis))
    for other, sizes in items.sizes.items():
        if new_axis or other != axis:
            size = ops.maximum(ops.reduce("max", sizes, [0]), 0)
            ops.check(ops.equal(sizes, size), f"the items differ in size on axis {other}")
            data = ops.slice_axis(data, 1 + other, 0, ops.as_dim(size, data.shape[1 + other]))
    data = ops.move_axis(data, 0, axis)
    if new_axis:
        return data
    count, room = data.shape[axis : axis + 2]
    data = ops.reshape(data, (*data.shape[:axis], count * room, *data.shape[axis + 2 :]))
    if axis not in items.sizes:
        return data
    real = ops.iota(room, 1, 2) < ops.unsqueeze(items.sizes[axis], 1)
    positions = true_positions(ops.reshape(real, [count * room]))
    return ops.gather(data, positions, axis=axis, strict=False)


@onnx_op("Optional")
def optional(content: Any = None, *, type: onnx.TypeProto | None = None) -> Any:
    return content


@onnx_op("OptionalHasElement")
def optional_has_element(content: Any = None) -> Value:
    return ops.constant(content is not None)


@onnx_op("OptionalGetElement")
def optional_get_element(content: Any = None) -> Any:
    if content is None:
        raise ModelError("the optional is empty")
    return content
