"""Rebuilds a graph node by node, offering each new value to a rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeAlias

from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import ancestors, next_serial
from glassrt.ir.ops.views import Input

# A rule returns a replacement of the same type, or None.
Rule: TypeAlias = Callable[[Value, "Rewriter"], Value | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    return Rewriter(graph, rules).run()


def share_equal_values(graph: Graph) -> Graph:
    return rewrite(graph)


class Rewriter:
    def __init__(self, graph: Graph, rules: tuple[Rule, ...]) -> None:
        self.graph = graph
        self.rules = rules
        self.new: dict[Value, Value] = {value: value for value in graph.inputs}
        self.old: Node  # the node being rebuilt
        self.notes: dict[Hashable, object] = {}  # for a rule to keep what it made earlier
        self._uses: Counter[Value] = Counter()
        self._built: dict[Hashable, tuple[Value, ...]] = {}

    def uses(self, value: Value) -> int:
        """How many readers a value of the new graph will have."""
        return self._uses[value] or 1

    def run(self) -> Graph:
        for node in self.graph.nodes:
            self.old = node
            for old, new in zip(node.outputs, self._rebuild(node)):
                self.new[old] = new
                # A value that simplifies to its operand hands its readers over.
                replaces_a_reader = any(self.new[x] is new for x in node.inputs)
                self._uses[new] += self.graph.use_counts[old] - replaces_a_reader
        graph = self.graph
        return Graph(
            graph.inputs, *([self.new[v] for v in vs] for vs in (graph.outputs, graph.effects))
        )

    def _rebuild(self, node: Node) -> tuple[Value, ...]:
        if isinstance(node.op, Input):
            return node.outputs
        array = node.output.array
        if array is not None:
            key: Hashable = (array.dtype, array.shape, array.tobytes()) if array.size < 64 else node
            return self._built.setdefault(key, node.outputs)

        op, inputs = node.op, [self.new[value] for value in node.inputs]
        if op.role is Role.OPAQUE:
            op = op.map_attributes(Graph, lambda subgraph: rewrite(subgraph, *self.rules))
        key = (op, *inputs) if op.foldable else node
        if key not in self._built:
            start = next_serial()
            results = apply_many(op, *inputs)
            _name(results, node.origins or ())
            if results[0].node.serial > start and results[0].array is None:
                results = self._apply_rules(results)
            self._built[key] = results
        return self._built[key]

    def _apply_rules(self, results: tuple[Value, ...]) -> tuple[Value, ...]:
        if len(results) > 1:
            return results
        for rule in self.rules:
            replacement = rule(results[0], self)
            if replacement is not None:
                _name((replacement,), _absorbed_origins(results[0], replacement))
                return (replacement,)
        return results


def _unnamed(values: tuple[Value, ...]) -> list[Node]:
    return ancestors(values, stop=lambda node: node.origins is not None)


def _name(values: tuple[Value, ...], origins: tuple[str, ...]) -> None:
    for node in _unnamed(values):
        node.origins = origins


def _absorbed_origins(value: Value, replacement: Value) -> tuple[str, ...]:
    """The ONNX nodes behind the part of the graph that a replacement takes over."""
    kept = {x.node for node in _unnamed((replacement,)) for x in node.inputs if x.array is None}
    oldest = min((node.serial for node in kept), default=value.node.serial)
    gone = ancestors([value], stop=lambda node: node in kept or node.serial < oldest)
    named = [node for node in gone if node.op.role is not Role.VIEW] or gone
    return tuple(dict.fromkeys(name for node in named for name in node.origins or ()))
