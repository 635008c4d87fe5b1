"""What importing each ONNX node gave, for the account of the model's nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from glassrt.compiler.frontend.order import names_read, node_name, subgraphs
from glassrt.ir import Node, Role, Value
from glassrt.ir.apply import Dims
from glassrt.plan.account import Reason


@dataclass
class ImportedNode:
    name: str
    op_type: str
    outputs: list[str]
    sources: list[str]  # the inputs that no node makes
    readers: list[int]  # positions in the list of all nodes
    reason: Reason  # that holds if no step turns out to compute it, and no pass gives another


def outcome_of(
    node: onnx.NodeProto, origin: str, results: Sequence[Value], made: Sequence[Node]
) -> Reason:
    """`made` are the core nodes that it added. A constant notes that it comes from the node."""
    for constant in (x for x in results if x.array is not None):
        constant.node.folding.names.add(origin)
    if any(subgraphs(node)) and not any(each.op.subgraphs() for each in made):
        return Reason.INLINED
    if results and all(x.array is not None for x in results):
        return Reason.CONSTANT
    if results and all(x.array is not None or isinstance(x.op, Dims) for x in results):
        return Reason.SIZES
    if not made:
        return Reason.UNCHANGED
    if any(each.op.role is not Role.VIEW for each in made):
        return Reason.BYPASSED
    repeats_constant = all(x.array is not None or x.node in made for n in made for x in n.inputs)
    return Reason.CONSTANT if repeats_constant else Reason.VIEW


def imported_nodes(model: onnx.ModelProto, outcomes: Mapping[str, Reason]) -> list[ImportedNode]:
    """A call of a function is one node, but the nodes of a subgraph within it are their own."""
    found: list[ImportedNode] = []

    def visit(nodes: Sequence[onnx.NodeProto], outer: Mapping[str, int], runs: bool) -> None:
        start, makers = len(found), dict(outer)
        for node in nodes:
            outputs = list(filter(None, node.output))
            makers |= dict.fromkeys(outputs, len(found))
            reason = outcomes.get(node_name(node), Reason.UNUSED if runs else Reason.NEVER_RUN)
            found.append(ImportedNode(node_name(node), node.op_type, outputs, [], [], reason))
        for position, node in enumerate(nodes, start):
            found[position].sources = [name for name in node.input if name and name not in makers]
            for maker in sorted({makers[name] for name in names_read(node) if name in makers}):
                found[maker].readers.append(position)
            for graph in subgraphs(node):
                visit(graph.node, makers, any(node_name(x) in outcomes for x in graph.node))

    visit(model.graph.node, {}, True)
    for graph in _graphs_in_functions(model):
        visit(graph.node, {}, any(node_name(x) in outcomes for x in graph.node))
    return found


def _graphs_in_functions(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    return (graph for f in model.functions for node in f.node for graph in subgraphs(node))
