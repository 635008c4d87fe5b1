"""Tells, while a graph is being built, which values are computed in the same way."""

from __future__ import annotations

from collections.abc import Hashable

from glassrt.ir.graph import Node, Value, ancestors
from glassrt.ir.scope import current_scope

_LARGEST_COMPARED = 64  # elements of a constant


def value_number(value: Value) -> tuple[int, int]:
    """Values with one number are equal. It means nothing outside the current root scope."""
    scope = current_scope().root
    numbers = scope.node_numbers

    def of(value: Value) -> tuple[int, int]:
        return numbers[value.node], value.node.outputs.index(value)

    def recipe(node: Node) -> Hashable:
        if (array := node.output.array) is not None:
            small = array.size < _LARGEST_COMPARED
            return (array.dtype, array.shape, array.tobytes()) if small else node
        return (node.op, *map(of, node.inputs)) if node.op.foldable else node

    for node in ancestors([value], stop=numbers.__contains__):
        numbers[node] = scope.recipe_numbers.setdefault(recipe(node), node.serial)
    return of(value)
