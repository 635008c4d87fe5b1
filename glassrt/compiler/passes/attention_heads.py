"""Turns each way of repeating key heads into views, so that the repeat is never stored."""

from __future__ import annotations

import numpy as np

from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.elementwise import Pointwise, unwidened
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.views import Broadcast, View

_DEEPEST_REPEAT = 10


def repeat_heads_by_views(value: Value, rewriter: Rewriter) -> Value | None:
    if not isinstance(value.op, Attention):
        return None
    q, k, v, *masks = value.inputs
    new_k, new_v = (_by_views(x, _DEEPEST_REPEAT) for x in (k, v))
    if new_k is k and new_v is v:
        return None
    result = apply(value.op, q, new_k, new_v, *masks)
    return _named_like(value, result)


def _by_views(x: Value, depth: int) -> Value:
    if depth == 0:
        return x
    if isinstance(x.op, Concat) and len(set(x.inputs)) == 1:
        return _named_like(x, _repeated(x.inputs[0], x.op.axis, len(x.inputs), x))
    if isinstance(x.op, Gather) and (times := _times_each_is_taken(x, x.op.axis)):
        return _named_like(x, _repeated(x.inputs[0], x.op.axis + 1, times, x))
    if not isinstance(x.op, View | Pointwise) or any(other.size != 1 for other in x.inputs[1:]):
        return x
    inner = _by_views(x.inputs[0], depth - 1)
    if isinstance(x.op, Pointwise) and unwidened(x) is x and _is_repeat(inner):
        return _named_like(x, _before_repeat(x, inner))
    return x if inner is x.inputs[0] else _named_like(x, apply(x.op, inner, *x.inputs[1:]))


def _times_each_is_taken(x: Value, axis: int) -> int:
    """If the indices are 0, 0, 1, 1..., as those of repeat_interleave are."""
    size, indices = x.inputs[0].shape[axis], x.inputs[1].array
    if len(x.inputs) > 2 or indices is None or indices.ndim != 1 or not isinstance(size, int):
        return 0
    times = len(indices) // max(size, 1)
    return times if np.array_equal(indices, np.arange(size).repeat(times)) else 0


def _repeated(x: Value, new_axis: int, times: int, like: Value) -> Value:
    spread = ops.unsqueeze(x, new_axis)
    copies = ops.broadcast_to(spread, ops.with_dim(spread.shape, new_axis, times))
    return ops.reshape(copies, like.shape)


def _is_repeat(x: Value) -> bool:
    return isinstance(x.op, Broadcast) or (isinstance(x.op, View) and _is_repeat(x.inputs[0]))


def _before_repeat(step: Value, operand: Value) -> Value:
    """Do a cast or a scale on the heads that differ."""
    if _is_repeat(operand):
        return apply(operand.op, _before_repeat(step, operand.inputs[0]))
    numbers = (ops.reshape(x, (1,) * operand.rank) for x in step.inputs[1:])
    return apply(step.op, operand, *numbers)


def _named_like(old: Value, new: Value) -> Value:
    for node in ancestors([new], stop=lambda node: node.origins is not None):
        node.origins = old.node.origins
    return new
