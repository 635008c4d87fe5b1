"""Solves masks that only compare positions, such as causal ones, for the keys that they allow.

Their spans are then a few integer operations for each query, and need no kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from glassrt.compiler.passes.mask_terms import HIDING_GAP
from glassrt.ir import Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.attention import Spans
from glassrt.ir.ops.elementwise import Pointwise, is_function
from glassrt.ir.ops.views import Broadcast, Input, Iota, Reshape
from glassrt.support import dtypes

_MOST_NODES = 64
_LARGEST_OFFSET = 1 << 40  # so that nothing wraps around


class _Line(NamedTuple):
    """slope * key + offset, where the offset is a column. As a condition, it is at least 0."""

    slope: int
    offset: Value


class _Choice(NamedTuple):
    """A value that is one of two numbers, however many ops it takes to say so."""

    condition: Value
    if_true: Any
    if_false: Any


def spans_from_positions(bias: Value, keep: Value | None) -> Spans[Value] | None:
    """For a bias that is 0 or a large negative number."""
    if not _depends_only_on_shapes(bias):
        return None
    choices: dict[Value, _Choice] = {}
    for node in ancestors([bias]):
        if choice := _choice(node.output, choices):
            choices[node.output] = choice
    if bias not in choices:
        return None
    condition, *sides = choices[bias]
    allows = sides[0] == 0
    zero, fill = sides if allows else sides[::-1]
    keeps_the_same = keep is None or choices.get(keep) == (condition, allows, not allows)
    if zero != 0 or not fill < -HIDING_GAP or not keeps_the_same:
        return None
    lines = _conditions(condition, allows)
    if lines is None or any(abs(line.slope) != 1 for line in lines):
        return None

    start, length = ops.constant(0, dtypes.INT64), ops.dims_tensor([bias.shape[-1]], ())
    firsts = (-line.offset for line in lines if line.slope == 1)
    ends = (line.offset + 1 for line in lines if line.slope == -1)
    first = ops.minimum(functools.reduce(ops.maximum, firsts, start), length)
    end = ops.maximum(functools.reduce(ops.minimum, ends, length), start)
    plain = ops.constant(True)
    if fill > -math.inf:  # a row that is filled throughout sees all its keys
        plain = first < end
        first, end = ops.where(plain, first, start), ops.where(plain, end, length)
    first, end = ops.cast(first, dtypes.INT32), ops.cast(end, dtypes.INT32)
    return Spans(*(_as_column_of(bias, x) for x in (first, end, plain)))


def _depends_only_on_shapes(x: Value) -> bool:
    nodes = ancestors([x])
    simple = (Role.LEAF, Role.VIEW, Role.POINTWISE)
    return len(nodes) <= _MOST_NODES and all(
        node.op.role in simple and not isinstance(node.op, Input) for node in nodes
    )


def _choice(x: Value, known: dict[Value, _Choice]) -> _Choice | None:
    varying = [operand for operand in x.inputs if operand.scalar is None]
    inner = known.get(varying[0]) if len(varying) == 1 else None
    if inner and _keeps_keys(x):
        return inner._replace(condition=apply(x.op, inner.condition))
    if inner and isinstance(x.op, Pointwise):

        def given(number: Any) -> Any:
            side = ops.constant(np.full((1,) * x.rank, number), varying[0].dtype)
            return apply(x.op, *(side if each is varying[0] else each for each in x.inputs)).scalar

        return _Choice(inner.condition, given(inner.if_true), given(inner.if_false))
    return _Choice(x, True, False) if x.dtype == dtypes.BOOL else None


def _keeps_keys(x: Value) -> bool:
    return isinstance(x.op, Reshape | Broadcast) and x.shape[-1:] == x.inputs[0].shape[-1:]


def _as_column_of(x: Value, column: Value) -> Value:
    if column.size == 1:
        return ops.reshape(column, (1,) * x.rank)
    return ops.broadcast_to(column, (*x.shape[:-1], 1))


def _conditions(x: Value, truth: bool) -> list[_Line] | None:
    """Those that together say that `x` is `truth`."""
    if _keeps_keys(x):
        lines = _conditions(x.inputs[0], truth)
        return lines and [_viewed(line, x) for line in lines]
    if is_function(x, "not"):
        return _conditions(x.inputs[0], not truth)
    if is_function(x, "where") and [side.scalar for side in x.inputs[1:]] == [True, False]:
        return _conditions(x.inputs[0], truth)
    if is_function(x, "and" if truth else "or"):
        a, b = (_conditions(operand, truth) for operand in x.inputs)
        return None if a is None or b is None else a + b
    if not is_function(x, "less", "less_equal"):
        return None
    low, high = x.inputs if truth else x.inputs[::-1]
    line = _sum(_line(high), _line(low), subtract=True)
    strict = is_function(x, "less") == truth
    return None if line is None else [_Line(line.slope, line.offset - int(strict))]


def _line(x: Value) -> _Line | None:
    if x.dtype != dtypes.INT64:
        return None
    if x.array is not None and np.abs(x.array.astype(float)).max(initial=0) > _LARGEST_OFFSET:
        return None
    if x.shape[-1:] in ((), (1,)):
        return _Line(0, x)
    if x.array is not None:
        steps = np.unique(np.diff(x.array))
        return _Line(int(steps[0]), ops.constant(x.array[..., :1])) if steps.size == 1 else None
    if isinstance(x.op, Iota):
        return _Line(1, ops.constant([0], dtypes.INT64))
    if _keeps_keys(x):
        line = _line(x.inputs[0])
        return line and _viewed(line, x)
    if is_function(x, "add", "sub"):
        return _sum(_line(x.inputs[0]), _line(x.inputs[1]), subtract=is_function(x, "sub"))
    return None


def _sum(a: _Line | None, b: _Line | None, subtract: bool) -> _Line | None:
    if a is None or b is None:
        return None
    if subtract:
        return _Line(a.slope - b.slope, a.offset - b.offset)
    return _Line(a.slope + b.slope, a.offset + b.offset)


def _viewed(line: _Line, view: Value) -> _Line:
    assert isinstance(view.op, Reshape | Broadcast)
    if line.offset.size == 1:
        return _Line(line.slope, _as_column_of(view, line.offset))
    moved = dataclasses.replace(view.op, shape=(*view.shape[:-1], 1))
    return _Line(line.slope, apply(moved, _as_column_of(view.inputs[0], line.offset)))
