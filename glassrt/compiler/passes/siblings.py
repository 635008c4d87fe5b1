"""Merges matmuls that read one tensor, such as the Q, K and V projections, into one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import MatMul
from glassrt.plan.precisions import Precisions


@dataclass(frozen=True)
class Projection:
    """x @ weight + bias, in the old graph."""

    product: Value
    result: Value

    @property
    def bias(self) -> Value:
        width = self.result.shape[-1]
        if self.result is self.product:
            return ops.constant(np.zeros(sym.hint(width), self.result.dtype))
        return ops.broadcast_to(ops.reshape(self.result.inputs[1], [-1]), [width])


def merge_sibling_matmuls(graph: Graph, precisions: Precisions) -> Graph:
    return rewrite(graph, functools.partial(_merge, precisions=precisions))


def _merge(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    result = rewriter.old.output
    product = result.inputs[0] if is_function(result, "add") else result
    if not isinstance(product.op, MatMul):
        return None
    x = product.inputs[0]
    notes: dict[Any, Any] = rewriter.notes
    if x not in notes:
        notes[x] = _merged_slices(x, rewriter, precisions)
    return notes[x].get(result)


def _merged_slices(x: Value, rewriter: Rewriter, precisions: Precisions) -> dict[Value, Value]:
    graph = rewriter.graph
    found = [_projection(node.output, x, graph) for node in graph.users[x]]
    siblings = [projection for projection in found if projection]
    asked = {precisions.override_for(sibling.product.node.origins or ()) for sibling in siblings}
    if len(siblings) < 2 or len(asked) > 1:
        return {}
    weights = ops.concat([sibling.product.inputs[1] for sibling in siblings], 0)
    merged = apply(MatMul(), rewriter.new[x], weights)
    if any(sibling.result is not sibling.product for sibling in siblings):
        merged = merged + ops.concat([sibling.bias for sibling in siblings], 0)
    parts = [value.node for sibling in siblings for value in (sibling.product, sibling.result)]
    for node in ancestors([merged], stop=lambda node: node.origins is not None):
        node.origins = tuple(dict.fromkeys(name for part in parts for name in part.origins or ()))

    slices = {}
    start: sym.Dim = 0
    for sibling in siblings:
        slices[sibling.result] = ops.slice_axis(merged, -1, start, sibling.result.shape[-1])
        slices[sibling.result].node.origins = ()
        start += sibling.result.shape[-1]
    return slices


def _projection(product: Value, x: Value, graph: Graph) -> Projection | None:
    if not isinstance(product.op, MatMul) or product.op.exact or product.inputs[0] is not x:
        return None
    weight = product.inputs[1]
    if weight.array is None or weight.dtype != product.dtype:
        return None
    # A width that is no multiple of 8 would misalign the slices after it.
    if weight.rank != 2 or weight.array.shape[0] % 8:
        return None
    result = product
    if graph.use_counts[product] == 1 and graph.users[product]:
        reader = graph.users[product][0].output
        if is_function(reader, "add") and reader.shape == product.shape:
            bias = reader.inputs[1]
            result = reader if bias.array is not None and set(bias.shape[:-1]) <= {1} else product
    # One with an epilogue of its own would lose it: a slice ends fusion.
    readers = graph.users[result]
    plain = all(node.op.role is Role.VIEW or isinstance(node.op, Attention) for node in readers)
    return (
        Projection(product, result) if plain and len(readers) == graph.use_counts[result] else None
    )
