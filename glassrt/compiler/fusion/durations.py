"""Finds the part of a model that predicts a size, as a speech model predicts its durations.

Rounding turns the least error into another size, and all that follows is then shifted.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.effects import DefineDim
from glassrt.ir.ops.elementwise import Cast, is_function
from glassrt.ir.ops.linear import Contraction
from glassrt.ir.ops.reductions import Reduce, Scan
from glassrt.support import dtypes


def size_predictors(graph: Graph) -> set[Node]:
    """The nodes before a rounding that gives a size, where the work at that size outweighs them.

    Otherwise they may be a whole detector, whose boxes merely give the sizes of crops.
    """
    found: set[Node] = set()
    for effect in graph.effects:
        if isinstance(effect.op, DefineDim) and (rounded := _rounded_into(effect)):
            nodes = set(ancestors(rounded))
            later = (n for n in graph.nodes if effect.op.symbol in n.symbols and n not in nodes)
            if sum(map(_multiply_adds, nodes)) < sum(map(_multiply_adds, later)):
                found |= nodes
    return found


def _rounded_into(size: Value) -> list[Value]:
    """The floats that become its integers. A count of comparisons, such as NonZero's, has none."""

    def is_arithmetic(node: Node) -> bool:
        plain = node.op.role in (Role.VIEW, Role.POINTWISE, Role.PULL)
        return node.output.dtype != dtypes.BOOL and (plain or isinstance(node.op, Reduce | Scan))

    return [
        node.inputs[0]
        for node in ancestors(size.inputs, stop=lambda node: not is_arithmetic(node))
        if _rounds(node.output) and dtypes.is_float(node.inputs[0].dtype)
    ]


def _rounds(value: Value) -> bool:
    to_integer = isinstance(value.op, Cast) and dtypes.is_integer(value.dtype)
    return to_integer or is_function(value, "floor", "ceil", "round")


def _multiply_adds(node: Node) -> int:
    if not isinstance(node.op, Contraction):
        return sum(_multiply_adds(inner) for graph in node.op.subgraphs() for inner in graph.nodes)
    product = node.op.product(*node.inputs[:2])
    return max(0, sym.hint(product.batch * product.m * product.n * product.k))
