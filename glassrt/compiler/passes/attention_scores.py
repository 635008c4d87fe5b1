"""Follows a softmax's operand back to q k^T, and sorts what lies between into scale and masks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.attention import NO_LIMITS
from glassrt.ir.ops.elementwise import Cast, Pointwise, is_function
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, MatMul
from glassrt.ir.ops.views import Broadcast, Reshape, View
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Shape

# Without a larger factor, or a smaller one, q or k might not fit 16 bits.
_LARGEST_FACTOR = 256


class Unfusable(Exception):
    """Says why an attention cannot be one op."""

    @classmethod
    def at(cls, value: Value, problem: str) -> Unfusable:
        names = value.node.origins or ()
        return cls(
            f'{value.op.name} "{names[-1]}" {problem}' if names else f"{value.op.name} {problem}"
        )


@dataclass(frozen=True)
class Scores:
    """As Attention computes them. `k` keeps its own length, which may be spelled differently."""

    shape: Shape
    q: Value
    k: Value
    scale: float
    bias: Value | None = None
    keep: Value | None = None
    softcap: float = 0.0
    limits: tuple[float, float] = NO_LIMITS
    stretched: bool = False  # whether a single key may have been broadcast to many

    @property
    def has_masks(self) -> bool:
        return self.bias is not None or self.limits != NO_LIMITS

    def after(self, view: Value) -> Scores:
        """Through a cast, a broadcast, or a reshape that leaves each matrix whole."""
        if isinstance(view.op, Broadcast):
            return self.broadcast(view.shape)
        if isinstance(view.op, Cast) and view.inputs[0].dtype in TENSOR_CORE_TYPES:
            return self
        if not isinstance(view.op, Reshape):
            raise Unfusable.at(view, "is no scale, mask or reshape of whole matrices")
        spelled = _respelled(self.shape, view.shape)
        if spelled is None:
            raise Unfusable.at(view, "regroups the queries or the keys")
        same = self.relabelled(spelled)
        if spelled == view.shape:
            return same
        same = same._with_masks(lambda x: ops.reshape(ops.broadcast_to(x, spelled), view.shape))
        q, k = (ops.reshape(x, view.shape[:-2] + x.shape[-2:]) for x in (same.q, same.k))
        return replace(same, shape=view.shape, q=q, k=k)

    def broadcast(self, shape: Shape) -> Scores:
        stretched = self.stretched or shape[-1] != self.shape[-1]
        wider = self._resized(shape, lambda x, new: apply(Broadcast(new), x))
        return replace(wider, stretched=stretched)

    def relabelled(self, shape: Shape) -> Scores:
        """For a shape that is the same at run time."""
        return self._resized(shape, _relabelled)

    def _resized(self, shape: Shape, resize: Callable[[Value, Shape], Value]) -> Scores:
        q = resize(self.q, (*shape[:-1], self.q.shape[-1]))
        k = resize(self.k, shape[:-2] + self.k.shape[-2:])
        masked = self._with_masks(lambda x: resize(x, _within(x, shape)))
        return replace(masked, shape=shape, q=q, k=k)

    def _with_masks(self, change: Callable[[Value], Value]) -> Scores:
        bias, keep = (None if x is None else change(x) for x in (self.bias, self.keep))
        return replace(self, bias=bias, keep=keep)


def _relabelled(x: Value, shape: Shape) -> Value:
    """Undoes what only seemed a broadcast, also inside the masks that were put together here."""
    if x.shape == shape:
        return x
    if isinstance(x.op, Broadcast):
        return apply(Broadcast(shape), x.inputs[0])
    is_new = x.node.origins is None
    if is_new and isinstance(x.op, Pointwise):
        return apply(x.op, *(_relabelled(each, _within(each, shape)) for each in x.inputs))
    if is_new and isinstance(x.op, Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = _relabelled(x.inputs[0], x.inputs[0].shape[:-2] + shape[-2:])
    return apply(Reshape(shape), x)


def _within(x: Value, shape: Shape) -> Shape:
    """The shape, but 1 wherever `x` is."""
    return tuple(1 if old == 1 else new for old, new in zip(x.shape, shape))


def scores_of(path: list[Value], rewriter: Rewriter) -> Scores:
    """`path` leads from the product to the softmax's operand."""
    for value in path:
        if rewriter.uses(value) > 1:
            raise Unfusable.at(value, "gives scores that something else reads too")
        if not dtypes.is_float(value.dtype):
            raise Unfusable.at(value, f"gives scores of {value.dtype}")
    product = path[0]
    if product.op != MatMul():
        raise Unfusable.at(product, "must keep all its digits")
    (q, q_scale), (k, k_scale) = (_unscaled(x, rewriter) for x in product.inputs)
    k = ops.broadcast_to(k, q.shape[:-2] + k.shape[-2:])
    scores = Scores(product.shape, q, k, q_scale * k_scale)
    for operand, value in itertools.pairwise(path):
        narrows = isinstance(value.op, Cast) and value.dtype.itemsize < operand.dtype.itemsize
        if narrows and scores.bias is not None:
            raise Unfusable.at(value, f"rounds masked scores to {value.dtype}")
        if isinstance(value.op, View | Cast):
            scores = scores.after(value)
        else:
            scores = _extended(scores.broadcast(value.shape), value, value.inputs.index(operand))
    return scores


def _extended(scores: Scores, value: Value, position: int) -> Scores:
    """The scores after one more op, whose operand they are at `position`."""
    others = [x for x in value.inputs if x is not value.inputs[position]]
    if len(others) != len(value.inputs) - 1:
        raise Unfusable.at(value, "reads the scores twice")
    if is_function(value, "minimum", "maximum") and _is_number(others[0]):
        pick = min if is_function(value, "minimum") else max
        low, high = (pick(limit, float(others[0].scalar)) for limit in scores.limits)
        return replace(scores, limits=(low, high))
    if scores.limits != NO_LIMITS:
        raise Unfusable.at(value, "changes scores that were clamped")
    if is_function(value, "where"):
        keep = value.inputs[0] if position == 1 else ~value.inputs[0]
        fill = ops.cast(others[1], dtypes.FLOAT32)
        bias = ops.where(keep, 0 if scores.bias is None else scores.bias, fill)
        return replace(scores, bias=bias, keep=keep if scores.keep is None else keep & scores.keep)
    if is_function(value, "add") or (is_function(value, "sub") and position == 0):
        term = ops.cast(others[0] if is_function(value, "add") else -others[0], dtypes.FLOAT32)
        return replace(scores, bias=term if scores.bias is None else scores.bias + term)
    if is_function(value, "tanh") and not scores.has_masks and not scores.softcap:
        return replace(scores, softcap=1.0)
    factor = _constant_factor(value) if position == 0 else None
    if factor is None:
        raise Unfusable.at(value, "is neither a constant scale nor a mask")
    scaled = None if scores.bias is None else scores.bias * factor
    return replace(
        scores, scale=scores.scale * factor, bias=scaled, softcap=scores.softcap * abs(factor)
    )


def _is_number(x: Value) -> bool:
    return x.scalar is not None and math.isfinite(x.scalar)


def _respelled(old: Shape, new: Shape) -> Shape | None:
    """`old` in the dims of `new`, if only leading axes are regrouped between them.

    A mask whose dims have names of their own makes the scores' dims those of a broadcast.
    """
    if len(new) < 2:
        return None
    count = sym.product(new[:-2])
    choices = itertools.product(*map(_spellings, old[:-2]))
    leading = next((choice for choice in choices if sym.product(choice) == count), None)
    pairs = list(zip(old[-2:], new[-2:]))
    narrower = leading is not None and all(b in _spellings(a) for a, b in pairs)
    differences = sum(a != b for a, b in [*pairs, (sym.product(old[:-2]), count)])
    if not narrower and differences > 1:
        return None
    return (*(old[:-2] if leading is None else leading), *new[-2:])


def _spellings(dim: Dim) -> list[Dim]:
    atom = dim.atom if isinstance(dim, sym.Expr) else None
    return [dim, *atom.args] if atom is not None and atom.kind == "broadcast" else [dim]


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
