"""Puts a graph's nodes in an order in which they can run. Files need not be sorted."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence

import onnx

from glassrt.support.errors import ModelError


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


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
    unblocks: dict[int, list[int]] = {}
    pending = [producer[name] for name in outputs if name in producer]
    while pending:
        position = pending.pop()
        if position not in waits_for:
            waits_for[position] = {
                producer[n] for n in names_read(nodes[position]) if n in producer
            }
            for earlier in waits_for[position]:
                unblocks.setdefault(earlier, []).append(position)
                pending.append(earlier)

    ready = sorted(position for position, earlier in waits_for.items() if not earlier)
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for later in unblocks.get(position, []):
            waits_for[later].remove(position)
            if not waits_for[later]:
                heapq.heappush(ready, later)
    if len(order) < len(waits_for):
        stuck = nodes[min(position for position, earlier in waits_for.items() if earlier)]
        raise ModelError(f'the graph has a cycle, at or before "{stuck.name or stuck.output[0]}"')
    return order
