"""Finds softmax(q k^T, scaled and masked in any order) v, and makes it one op."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.elementwise import Cast, is_function, unwidened
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, MatMul
from glassrt.ir.ops.reductions import Softmax
from glassrt.ir.ops.views import Reshape, View
from glassrt.support import dtypes
from glassrt.symbolic import Shape

MAX_HEAD_WIDTH = 256
_LONGEST_CHAIN = 10
# Without a larger factor, or a smaller one, q or k might not fit 16 bits.
_LARGEST_FACTOR = 256


@dataclass(frozen=True)
class Scores:
    """where(keep, scale * product, 0) + bias."""

    product: Value
    scale: float = 1.0
    bias: Value | None = None
    keep: Value | None = None

    def reshaped(self, old: Shape, new: Shape) -> Scores:
        bias, keep = (
            None if mask is None else ops.reshape(ops.broadcast_to(mask, old), new)
            for mask in (self.bias, self.keep)
        )
        return replace(self, bias=bias, keep=keep)


def recover_attention(graph: Graph) -> Graph:
    return rewrite(graph, _attention)


def _attention(value: Value, rewriter: Rewriter) -> Value | None:
    if value.op != MatMul():
        return None
    weights, values = value.inputs
    softmax, guarded = _softmax_behind(weights, rewriter)
    scores = None if softmax is None else _scores(softmax.inputs[0], rewriter, _LONGEST_CHAIN)
    if softmax is None or scores is None:
        return None
    q, k = scores.product.inputs
    v = ops.move_axis(values, -1, -2)
    if not all(
        isinstance(width, int) and width <= MAX_HEAD_WIDTH for width in (q.shape[-1], v.shape[-1])
    ):
        return None
    scores = scores.reshaped(softmax.shape, weights.shape)
    (q, q_scale), (k, k_scale) = _unscaled(q, rewriter), _unscaled(k, rewriter)
    q, k, v = _in_one_type(q, k, v)
    k = ops.broadcast_to(k, q.shape[:-2] + k.shape[-2:])
    q, k = (ops.reshape(x, weights.shape[:-2] + x.shape[-2:]) for x in (q, k))
    scale = scores.scale * q_scale * k_scale
    if not math.isfinite(scale):
        return None
    return ops.cast(ops.attention(q, k, v, scale, scores.bias, scores.keep, guarded), value.dtype)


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


def _same_matrices(value: Value) -> bool:
    """A reshape of the leading axes, or a cast between float types."""
    if isinstance(value.op, Reshape):
        return value.shape[-2:] == value.inputs[0].shape[-2:]
    return isinstance(value.op, Cast) and value.inputs[0].dtype in TENSOR_CORE_TYPES


def _softmax_behind(value: Value, rewriter: Rewriter) -> tuple[Value | None, bool]:
    """Also says whether NaN is replaced by 0, as PyTorch does for rows that are all masked."""
    guarded, readers = False, 1
    while rewriter.uses(value) == readers:
        if isinstance(value.op, Softmax):
            return (value if value.op.axes == (value.rank - 1,) else None), guarded
        if _same_matrices(value):
            value, readers = value.inputs[0], 1
        elif is_function(value, "where") and is_function(value.inputs[0], "is_nan"):
            test, zero, inner = value.inputs
            if test.inputs[0] is not inner or zero.scalar != 0:
                break
            value, readers, guarded = inner, 2, True
        else:
            break
    return None, False


def _scores(value: Value, rewriter: Rewriter, depth: int) -> Scores | None:
    if depth == 0 or rewriter.uses(value) > 1 or not dtypes.is_float(value.dtype):
        return None
    if value.op == MatMul():
        return Scores(value)
    if _same_matrices(value):
        inner = _scores(value.inputs[0], rewriter, depth - 1)
        narrows = value.dtype.itemsize < value.inputs[0].dtype.itemsize
        if inner is None or (narrows and inner.bias is not None):
            return None
        return inner.reshaped(value.inputs[0].shape, value.shape)
    if not is_function(value, "add", "sub", "mul", "div", "where"):
        return None
    for position, operand in enumerate(value.inputs):
        inner = _scores(operand, rewriter, depth - 1) if operand.shape == value.shape else None
        if inner is not None:
            return _extended(inner, value, position)
    return None


def _extended(scores: Scores, value: Value, position: int) -> Scores | None:
    """The scores after one more op, whose operand they are at `position`."""
    if is_function(value, "where"):
        keep = value.inputs[0] if position == 1 else ~value.inputs[0]
        fill = ops.cast(value.inputs[3 - position], dtypes.FLOAT32)
        bias = ops.where(keep, 0 if scores.bias is None else scores.bias, fill)
        return replace(scores, bias=bias, keep=keep if scores.keep is None else keep & scores.keep)
    other = value.inputs[1 - position]
    if is_function(value, "add") or (is_function(value, "sub") and position == 0):
        term = ops.cast(other if is_function(value, "add") else -other, dtypes.FLOAT32)
        return replace(scores, bias=term if scores.bias is None else scores.bias + term)
    factor = _constant_factor(value) if position == 0 else None
    if factor is None:
        return None
    scaled = None if scores.bias is None else scores.bias * factor
    return replace(scores, scale=scores.scale * factor, bias=scaled)


def _constant_factor(value: Value) -> float | None:
    if not is_function(value, "mul", "div") or not value.inputs[1].scalar:
        return None
    number = float(value.inputs[1].scalar)
    return number if is_function(value, "mul") else 1 / number


def _unscaled(x: Value, rewriter: Rewriter) -> tuple[Value, float]:
    """Take a constant factor out of q or k, so that they stay views of their projections."""
    if rewriter.uses(x) > 1:
        return x, 1.0
    if isinstance(x.op, View):
        inner, factor = _unscaled(x.inputs[0], rewriter)
        return (x, 1.0) if inner is x.inputs[0] else (apply(x.op, inner), factor)
    own = _constant_factor(x)
    moderate = own is not None and 1 / _LARGEST_FACTOR <= abs(own) <= _LARGEST_FACTOR
    return (x.inputs[0], own) if own and moderate else (x, 1.0)
