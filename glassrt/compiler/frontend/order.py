"""Walks a graph's nodes, and puts them in an order that can run. Files need not be sorted."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Iterator, Sequence

import onnx

from glassrt.support.errors import ModelError


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    """The standard's has two spellings, and is "" here."""
    return "" if item.domain == "ai.onnx" else item.domain


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def with_inner_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_inner_nodes(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """With those of its subgraphs and functions."""
    for owner in (model.graph, *model.functions):
        yield from with_inner_nodes(owner.node)  # type: ignore[attr-defined]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """It, and those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def names_read(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs capture."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {info.name for info in graph.output}.union(*map(names_read, graph.node))
        own = {item.name for item in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
        names |= inner - own - {name for child in graph.node for name in child.output}
    return names - {""}


def runnable_order(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, as near to the file's order as their inputs allow."""
    producer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, position) != position:
                raise ModelError(f'two nodes both produce "{name}"')

    waits_for: dict[int, set[int]] = {}

    pending = [producer[name] for name in outputs if name in producer]
    while pending:
        position = pending.pop()
        if position not in waits_for:
            read = names_read(nodes[position])
            waits_for[position] = {producer[name] for name in read if name in producer}
            pending += waits_for[position]
    sorter = graphlib.TopologicalSorter(waits_for)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        stuck = nodes[min(error.args[1])]
        raise ModelError(f'the graph has a cycle, at or before "{node_name(stuck)}"') from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(first := heapq.heappop(ready))
        order.append(nodes[first])
    return order
