"""Tells the terms of an attention's bias that can hide a key from those that only shift scores."""

from __future__ import annotations

import math

import numpy as np

from glassrt.ir import Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.elementwise import Cast, is_function
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.views import Broadcast, View
from glassrt.support import dtypes

# A key whose bias is this far below another's has no weight. The lowest FP16 number is, but the
# -10,000 of older models is not: large scores can outweigh it.
HIDING_GAP = 60000.0
_MODERATE = HIDING_GAP / 4
_DEEPEST_TERM = 16


def hiding_terms(bias: Value) -> Value | None:
    """The bias without its moderate terms, such as ALiBi's slopes, or None if nothing is left."""
    reach = _reaches(bias)

    def visit(x: Value, depth: int) -> Value | None:
        if reach[x] < _MODERATE:
            return None
        if depth == 0:
            return x
        if is_function(x, "add"):
            a, b = (visit(term, depth - 1) for term in x.inputs)
            return a if b is None else b if a is None else a + b
        if is_function(x, "where"):
            a, b = (visit(side, depth - 1) for side in x.inputs[1:])
            zero = ops.constant(0, x.dtype)
            return ops.where(x.inputs[0], zero if a is None else a, zero if b is None else b)
        if isinstance(x.op, View | Cast) and dtypes.is_float(x.inputs[0].dtype):
            inner = visit(x.inputs[0], depth - 1)
            if inner is not None:
                return apply(x.op, apply(Broadcast(x.inputs[0].shape), inner))
        return x

    return visit(bias, _DEEPEST_TERM)


def _reaches(bias: Value) -> dict[Value, float]:
    """How large each value gets. Positions and products count as 1: they are like scores."""
    nodes = ancestors([bias], stop=lambda node: node.op.role is Role.ANCHOR)
    reach = {x: 1.0 for node in nodes for x in (*node.inputs, *node.outputs)}
    for node in nodes:
        reach.update((x, _reach(x, [reach[each] for each in node.inputs])) for x in node.outputs)
    return reach


def _reach(x: Value, operands: list[float]) -> float:
    if x.dtype == dtypes.BOOL:
        return 1
    if x.array is not None:
        largest = float(np.abs(x.array.astype(np.float32, copy=False)).max(initial=0))
        return math.inf if math.isnan(largest) else largest
    if isinstance(x.op, View | Cast | Gather) or is_function(x, "neg", "abs"):
        return operands[0]
    if isinstance(x.op, Pad):
        return max(operands[0], abs(float(x.op.fill)))
    if isinstance(x.op, Concat) or is_function(x, "where", "minimum", "maximum"):
        return max(operands)
    if is_function(x, "add", "sub"):
        return sum(operands)
    if is_function(x, "mul"):
        return math.inf if math.inf in operands else math.prod(operands)
    if is_function(x, "div") and x.inputs[1].scalar:
        return operands[0] / abs(float(x.inputs[1].scalar))
    return math.inf if dtypes.is_float(x.dtype) else 1
