"""Catches a pass that broke the graph, before the damage reaches a kernel."""

from __future__ import annotations

from glassrt.ir import Graph
from glassrt.ir.ops.views import Input
from glassrt.support.errors import BuildError


def verify(graph: Graph, before: Graph, pass_name: str) -> None:
    problems = [
        f"an output changed from {old} to {new}"
        for old, new in zip(before.outputs, graph.outputs, strict=True)
        if old.type != new.type
    ]
    problems += _structural_problems(graph)
    if problems:
        raise BuildError(f"a bug in the pass {pass_name}: {problems[0]}")


def _structural_problems(graph: Graph) -> list[str]:
    problems = []
    inputs = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Input):
            if node.output not in inputs:
                problems.append(f"{node.output} is read outside its graph")
        elif node.inputs:
            inferred = node.op.infer(*node.inputs)
            types = inferred if type(inferred) is list else [inferred]
            if [v.type for v in node.outputs] != types:
                problems.append(f"{node} from {node.origins} has a stale type")
            for subgraph in node.op.subgraphs():
                problems += _structural_problems(subgraph)
    return problems
