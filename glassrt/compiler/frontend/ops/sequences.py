"""Sequences and optionals. They end at import: a sequence is a list, an empty optional is None."""

from __future__ import annotations

from typing import Any

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.shaping import cut
from glassrt.compiler.frontend.registry import Site, dims_of, onnx_op, static_ints, static_size
from glassrt.ir import Value, ops
from glassrt.ir.ops.random import in_trip
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@onnx_op("SequenceLength")
def sequence_length(items: list[Value]) -> Value:
    return ops.constant(len(items), dtypes.INT64)


@onnx_op("SequenceAt")
def sequence_at(items: list[Value], position: Value) -> Value:
    if position.array is None and len({item.type for item in items}) == 1:
        return ops.gather(ops.stack(items, 0), ops.reshape(position, ()))
    return items[_position(position, len(items), len(items) - 1)]


@onnx_op("SequenceInsert")
def sequence_insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    at = len(items) if position is None else _position(position, len(items), len(items))
    return [*items[:at], item, *items[at:]]


@onnx_op("SequenceErase")
def sequence_erase(items: list[Value], position: Value | None = None) -> list[Value]:
    at = _position(-1 if position is None else position, len(items), len(items) - 1)
    return [*items[:at], *items[at + 1 :]]


def _position(position: Value | int, length: int, last: int) -> int:
    (at,) = static_ints(position)
    if not -length <= at <= last:
        raise ShapeError(f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


@onnx_op("SequenceMap")
def sequence_map(
    items: list[Value], *others: Value | list[Value], body: onnx.GraphProto, site: Site
) -> tuple[list[Value], ...]:
    columns = [x if isinstance(x, list) else [x] * len(items) for x in others]
    if any(len(column) != len(items) for column in columns):
        raise ShapeError("the sequences differ in length")
    results = []
    for number, inputs in enumerate(zip(items, *columns)):
        with in_trip(ops.constant(number, dtypes.INT64)):
            results.append(site.call(body, inputs))
    return tuple([result[i] for result in results] for i in range(len(body.output)))


@onnx_op("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    total = x.shape[ops.positive_axis(axis, x.rank)]
    if split is not None and split.rank > 0:
        sizes = dims_of(split)
    else:
        (each,) = [1] if split is None else static_ints(split)
        if each <= 0:
            raise ShapeError(f"cannot split into parts of {each}")
        count = static_size(sym.ceildiv(total, each))
        sizes = [sym.minimum(each, total - i * each) for i in range(count)]
    parts = cut(x, axis, sizes)
    return parts if keepdims or split is not None else [ops.squeeze(part, axis) for part in parts]


@onnx_op("ConcatFromSequence")
def concat_from_sequence(items: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    if not items:
        raise ShapeError("the sequence is empty")
    return ops.stack(items, axis) if new_axis else ops.concat(items, axis)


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
