"""Merges matmuls that read one tensor, such as Q, K and V or a gated MLP's two, into one."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.packed import packed_behind
from glassrt.plan.precisions import Precisions

_MOST_WORK = 32  # ops in all epilogues together; one kernel cannot take many more
_FEW_ROWS = 16  # as in modulations: a launch then costs more than another pass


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
    alike: dict[Hashable, list[Projection]] = {}
    for projection in filter(None, (_projection(node.output, x, graph) for node in graph.users[x])):
        alike.setdefault(_format_of(projection.product.inputs[1]), []).append(projection)
    slices: dict[Value, Value] = {}
    for siblings in (family for found in alike.values() for family in _families(found, graph)):
        names = (sibling.product.node.origins or () for sibling in siblings)
        if len(siblings) > 1 and len(set(map(precisions.override_for, names))) == 1:
            slices |= _as_one_product(rewriter.new[x], siblings)
    return slices


def _format_of(weights: Value) -> Hashable:
    """What packed weights must have in common, for their rows to become one matrix."""
    tables = packed_behind(weights) or ()
    return tables and (weights.op, *((x.dtype, x.shape[1], x.scalar) for x in tables))


def _stacked(weights: list[Value]) -> Value:
    if not packed_behind(weights[0]):
        return ops.concat(weights, 0)
    tables = zip(*(each.inputs for each in weights))
    return apply(weights[0].op, *(x[0] if x[0].size == 1 else ops.concat(x, 0) for x in tables))


def _families(projections: list[Projection], graph: Graph) -> list[list[Projection]]:
    """Those that gain from one kernel. Each gated pair gets its own, which holds both columns."""
    epilogues = {p: _epilogue([p.result], graph) for p in projections}
    open_ended = [p for p in projections if _needs_other_data(epilogues[p], graph)]
    closed = [p for p in projections if p not in open_ended]
    work = sum(len(epilogues[p]) - 1 for p in closed)
    if work > _MOST_WORK and sym.hint(sym.product(closed[0].result.shape[:-1])) > _FEW_ROWS:
        closed = [p for p in closed if len(epilogues[p]) == 1]
    families = [closed]
    while open_ended:
        first = open_ended.pop(0)
        for second in open_ended:
            both = _epilogue([first.result, second.result], graph)
            meet = not both <= epilogues[first] | epilogues[second]
            if meet and first.result.type == second.result.type:
                families.append([first, second])
                open_ended.remove(second)
                break
    return families


def _epilogue(results: list[Value], graph: Graph) -> set[Value]:
    """With the pointwise work that needs only them and constants."""
    found, pending = set(results), list(results)
    while pending:
        for node in graph.users[pending.pop()]:
            ready = all(x in found or x.array is not None for x in node.inputs)
            if node.op.role is Role.POINTWISE and ready and node.output not in found:
                found.add(node.output)
                pending.append(node.output)
    return found


def _needs_other_data(epilogue: set[Value], graph: Graph) -> bool:
    """Such as a residual, which may not be ready when the merged product runs."""
    return any(
        node.op.role is Role.POINTWISE
        and node.output not in epilogue
        and node.output.shape == value.shape
        for value in epilogue
        for node in graph.users[value]
    )


def _as_one_product(x: Value, siblings: list[Projection]) -> dict[Value, Value]:
    weights = _stacked([sibling.product.inputs[1] for sibling in siblings])
    merged = apply(MatMul(), x, weights)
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
    if weight.array is None and not packed_behind(weight):
        return None
    # A width that is no multiple of 8 would misalign the slices after it.
    if weight.rank != 2 or sym.hint(weight.shape[0]) % 8:
        return None
    result = product
    if graph.use_counts[product] == 1 and graph.users[product]:
        reader = graph.users[product][0].output
        if is_function(reader, "add") and reader.shape == product.shape:
            bias = reader.inputs[1]
            result = reader if bias.array is not None and set(bias.shape[:-1]) <= {1} else product
    return Projection(product, result)
