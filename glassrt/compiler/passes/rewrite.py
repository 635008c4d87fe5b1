"""Rebuilds a graph node by node, offering each new value to a rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeAlias

from glassrt.compiler.passes.origins import name_duplicate, name_rebuilt, name_replacement
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import next_serial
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
        self._first: dict[Hashable, Node] = {}  # the old node that each was built from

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
            results = self._built.setdefault(key, node.outputs)
            results[0].node.folding.parts.add(node.folding)
            return results

        op, inputs = node.op, [self.new[value] for value in node.inputs]
        if op.role is Role.OPAQUE:
            op = op.map_attributes(Graph, lambda subgraph: rewrite(subgraph, *self.rules))
        key = (op, *inputs) if op.foldable else node
        if key in self._built:
            name_duplicate(node, self._first[key], self._built[key][0])
        else:
            start = next_serial()
            results = apply_many(op, *inputs)
            name_rebuilt(node, results)
            if results[0].node.serial > start and results[0].array is None:
                results = self._apply_rules(results)
            self._built[key], self._first[key] = results, node
        return self._built[key]

    def _apply_rules(self, results: tuple[Value, ...]) -> tuple[Value, ...]:
        if len(results) > 1:
            return results
        for rule in self.rules:
            replacement = rule(results[0], self)
            if replacement is not None:
                name_replacement(results[0], replacement)
                return (replacement,)
        return results
