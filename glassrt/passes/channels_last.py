"""Moves transposes forward until they cancel, so that data stays in the layout it was made in.

Convolution and pooling are channels last between two transposes. After this pass, so is
everything between them.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.views import Broadcast, Input, Transpose, inverse
from glassrt.passes.rewrite import Rewriter, rewrite


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sink)


def _sink(value: Value, rewriter: Rewriter) -> Value | None:
    transposed = [x for x in value.inputs if _innermost_moved(x)]
    if not transposed:
        return None
    lead = max(transposed, key=lambda x: sym.hint(x.size))
    assert isinstance(lead.op, Transpose)
    op = value.op.permuted(lead.op.perm)
    if op is None or not all(_can_follow(x, lead, value) for x in value.inputs):
        return None
    operands = [ops.transpose(x, inverse(lead.op.perm)) for x in value.inputs]
    return ops.transpose(apply(op, *operands), lead.op.perm)


def _innermost_moved(x: Value) -> bool:
    return isinstance(x.op, Transpose) and x.op.perm[-1] != x.rank - 1


def _can_follow(x: Value, lead: Value, reader: Value) -> bool:
    """False for an equally large operand in another layout: one of the two must be turned."""
    if x.op == lead.op or x.array is not None or isinstance(x.op, Input | Broadcast):
        return True
    return isinstance(reader.op, Concat) or sym.hint(x.size) < sym.hint(lead.size)
