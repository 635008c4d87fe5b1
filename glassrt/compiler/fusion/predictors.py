"""Finds the parts of a model whose least error shifts all that follows, as in speech.

Rounding turns an error in a duration into another size, and one in a pitch adds up to a phase.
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


def exact_predictors(graph: Graph) -> set[Node]:
    return _of_sizes(graph) | _of_phases(graph)


def _of_phases(graph: Graph) -> set[Node]:
    """The nodes before a running sum that becomes an angle, if they are the lesser part."""
    angles = [node.inputs[0] for node in graph.nodes if is_function(node.output, "sin", "cos")]
    near = ancestors(angles, stop=lambda node: node.op.role in (Role.ANCHOR, Role.OPAQUE))
    sums = [n.output for n in near if isinstance(n.op, Scan) and dtypes.is_float(n.output.dtype)]
    nodes = set(ancestors(sums))
    work = sum(map(_multiply_adds, nodes))
    return nodes if work and 2 * work < sum(map(_multiply_adds, graph.nodes)) else set()


def _of_sizes(graph: Graph) -> set[Node]:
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
    return max(0, sym.hint(node.op.product(*node.inputs[:2]).multiply_adds))
