"""Finds softmax(q k^T, scaled and masked in any order) v, and makes it one op, or says why not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from glassrt import symbolic as sym
from glassrt.compiler.passes.attention_heads import repeat_heads_by_views
from glassrt.compiler.passes.attention_scores import Scores, Unfusable, scores_of
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Op, Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.attention import why_too_wide
from glassrt.ir.ops.elementwise import is_function, unwidened
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.reductions import Softmax
from glassrt.ir.ops.views import Broadcast, Reshape, View
from glassrt.support import dtypes

_LONGEST_PATH = 24

# Why attention was not fused, by the names of its softmax.
Reasons = dict[tuple[str, ...] | None, str]


def recover_attention(graph: Graph) -> Graph:
    reasons: Reasons = {}
    graph = rewrite(graph, partial(_attention, reasons=reasons))
    return rewrite(graph, repeat_heads_by_views, partial(_with_reason, reasons=reasons))


def _with_reason(value: Value, rewriter: Rewriter, reasons: Reasons) -> Value | None:
    op, names = value.op, value.node.origins
    if not isinstance(op, Softmax) or op.unfused or names not in reasons:
        return None
    return apply(replace(op, unfused=reasons[names]), *value.inputs)


def _attention(value: Value, rewriter: Rewriter, reasons: Reasons) -> Value | None:
    if not isinstance(value.op, MatMul):
        return None
    for position, operand in enumerate(value.inputs):
        weights = next(_paths_from(Softmax, operand), [])
        for scores in _paths_from(MatMul, weights[0].inputs[0]) if weights else ():
            try:
                if position == 1:
                    raise Unfusable.at(value, "takes the weights as its second operand")
                return _fused(value, scores, weights, rewriter)
            except Unfusable as reason:
                if all(x.array is None for x in scores[0].inputs):  # else it is a plain layer
                    reasons.setdefault(weights[0].node.origins, str(reason))
    return None


def _paths_from(source: type[Op], end: Value) -> Iterator[list[Value]]:
    """Ways from such an op to `end` through views and pointwise ops. Those by a mask come last."""
    pending, seen = [[end]], set()
    while pending:
        path = pending.pop()
        value = path[0]
        if value in seen or value.dtype == dtypes.BOOL:
            continue
        seen.add(value)
        if isinstance(value.op, source):
            yield path
        elif value.op.role in (Role.VIEW, Role.POINTWISE) and len(path) < _LONGEST_PATH:
            operands = sorted(value.inputs, key=lambda x: x.shape.count(1))
            pending += ([x, *path] for x in reversed(operands))


def _fused(
    value: Value, to_softmax: list[Value], weights: list[Value], rewriter: Rewriter
) -> Value:
    softmax = weights[0]
    assert isinstance(softmax.op, Softmax)
    if softmax.op.axes != (softmax.rank - 1,):
        raise Unfusable.at(softmax, "does not run along the keys")
    if value.op != MatMul():
        raise Unfusable.at(value, "must keep all its digits")
    scores, guarded = _through_weights(scores_of(to_softmax, rewriter), weights, rewriter)
    v = ops.move_axis(value.inputs[1], -1, -2)
    if problem := why_too_wide(scores.q.shape[-1], v.shape[-1]):
        raise Unfusable.at(value, problem)
    if not math.isfinite(scores.scale) or not math.isfinite(scores.softcap):
        raise Unfusable.at(to_softmax[0], "has a scale that is not finite")
    scores = _with_one_length(scores, v)
    q, k, v = _in_one_type(scores.q, scores.k, v)
    masks = scores.bias, scores.keep, guarded
    result = ops.fused_attention(q, k, v, scores.scale, *masks, scores.softcap, scores.limits)
    return ops.cast(result, value.dtype)


def _through_weights(scores: Scores, path: list[Value], rewriter: Rewriter) -> tuple[Scores, bool]:
    """Also says whether NaN is replaced by 0, as PyTorch does for rows that are all masked."""
    guarded = False
    for value, reader in zip(path, [*path[1:], None]):
        guards = reader is not None and _replaces_nan(reader, value)
        if rewriter.uses(value) > 1 + guards:
            raise Unfusable.at(value, "gives weights that something else reads too")
        if guards:
            guarded = True
        elif reader is not None:
            if isinstance(reader.op, Broadcast) and reader.shape[-1] != value.shape[-1]:
                raise Unfusable.at(reader, "repeats the weights along the keys")
            scores = scores.after(reader)
    return scores, guarded


def _replaces_nan(value: Value, x: Value) -> bool:
    if not is_function(value, "where") or not is_function(value.inputs[0], "is_nan"):
        return False
    test, zero, inner = value.inputs
    return test.inputs[0] is inner is x and zero.scalar == 0 and value.shape == x.shape


def _with_one_length(scores: Scores, v: Value) -> Scores:
    """There are as many scores as values. If the keys are as many too, they were not stretched."""
    keys = scores.k.shape[-2]
    relabelled = isinstance(v.op, Reshape) and v.inputs[0].shape == (
        *v.shape[:-2],
        keys,
        v.shape[-1],
    )
    if keys == v.shape[-2] or relabelled or not scores.stretched or sym.provably_le(2, keys):
        return scores.relabelled((*scores.shape[:-1], keys))
    stretched = Broadcast((*scores.shape[:-2], scores.shape[-1], scores.k.shape[-1]))
    return replace(scores, k=apply(stretched, scores.k))


def _in_one_type(q: Value, k: Value, v: Value) -> list[Value]:
    """Halves that were widened only for q k^T stay halves: products add up in FP32 anyway."""
    operands = [_unwidened_view(q), _unwidened_view(k), v]
    if all(x.dtype == v.dtype for x in operands):
        return operands
    return [ops.cast(x, dtypes.FLOAT32) for x in (q, k, v)]


def _unwidened_view(x: Value) -> Value:
    if not isinstance(x.op, View):
        return unwidened(x)
    inner = _unwidened_view(x.inputs[0])
    return x if inner is x.inputs[0] else apply(x.op, inner)
