"""How a value is read, looking through views. It decides whether recomputing beats storing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.fusion.ranges import matrix_operands
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.attention import seldom_reads_masks
from glassrt.ir.ops.control import Control
from glassrt.ir.ops.elementwise import Copy, Elementwise, unwidened
from glassrt.ir.ops.linear import Contraction, Conv
from glassrt.ir.ops.reductions import UnrolledReduce
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.views import Reshape, Windows
from glassrt.support import dtypes

# Costs are in the unit of FUNCTIONS, with 1 for a load.
_CHEAP_TO_REPEAT = 3
_CHEAP_TO_BROADCAST = 10
_LARGEST_INLINED = 48
LARGE_OPERAND = 1 << 22
_MOST_PIECES = 4  # each gets a loop of its own


@dataclass
class Demand:
    readers: int = 0
    repeats: float = 1  # the most times that one reader reads each element
    from_memory: bool = False  # some reader needs a buffer, or reads it in a hot loop
    as_mask: bool = False  # attention reads it in its inner loop
    seldom: bool = False  # goes into a mask or a span of an attention that skips keys
    captured: bool = False  # a subgraph takes its very buffer
    by_piece: bool = False  # a concat, whose readers take each piece from where it lies


def demands(graph: Graph) -> dict[Value, Demand]:
    found: dict[Value, Demand] = defaultdict(Demand)
    for node in reversed(graph.nodes):
        found[node.output].by_piece = _is_read_by_piece(node.output, graph)
        passes_on = _is_free(node) or found[node.output].by_piece
        onward = found[node.output] if passes_on else Demand(readers=1)
        for value in dict.fromkeys(node.inputs):
            demand = found[value]
            demand.readers += onward.readers
            growth = max(1, sym.hint(node.output.size)) / max(1, sym.hint(value.size))
            if node.op.role is Role.ANCHOR and value not in matrix_operands(node):
                growth = 1  # attention reads each element of its (broadcast) masks once
                demand.as_mask = True
                demand.seldom |= seldom_reads_masks(node)
            if onward.by_piece:
                growth = 1
            if isinstance(node.op, Sample):
                growth = 1  # a point's channels share its coordinates and its weight
            demand.as_mask |= onward.as_mask
            feeds_mask = node.op.role is Role.POINTWISE and not dtypes.is_float(value.dtype)
            demand.seldom |= found[node.output].seldom and (passes_on or feeds_mask)
            demand.repeats = max(demand.repeats, onward.repeats * growth)
            demand.from_memory |= onward.from_memory or _reads_from_memory(node, value)
            demand.captured |= isinstance(node.op, Control)
    return found


def own_cost(node: Node) -> int:
    if isinstance(node.op, Elementwise):
        return FUNCTIONS[node.op.function].cost
    return int(not _is_free(node))


def inlined_operands(node: Node) -> Iterable[Value]:
    """An operand once for each index that it is read at."""
    return node.inputs if isinstance(node.op, Concat) else set(node.inputs)


def splits_indices(node: Node) -> bool:
    """A reshape that regroups axes: each quotient and remainder repeats the index's formula."""
    if not isinstance(node.op, Reshape):
        return False
    before, after = ([d for d in x.shape if d != 1] for x in (node.inputs[0], node.output))
    return before != after


def needs_own_kernel(node: Node, cost: int, demand: Demand) -> bool:
    """For a node that cannot join a kernel. `cost` includes what it would pull in."""
    if isinstance(node.op, Copy | UnrolledReduce | Sample):
        return True
    if node.op.role in (Role.VIEW, Role.LEAF):
        return isinstance(node.op, Pad) and cost > _LARGEST_INLINED
    if _is_free(node) or demand.by_piece:
        return demand.captured
    if demand.seldom and not demand.from_memory:
        return cost > _LARGEST_INLINED and node.output.shape[-1:] != (1,)  # a span is read once
    return (
        demand.from_memory
        or cost > _LARGEST_INLINED
        or (demand.readers > 1 and (demand.as_mask or cost > _CHEAP_TO_REPEAT))
        or (demand.repeats >= 4 and cost > _CHEAP_TO_BROADCAST)
    )


def is_memory_bound(product: Node) -> bool:
    """Whether it reads a large left operand about once, and has arithmetic to spare meanwhile."""
    assert isinstance(product.op, Contraction)
    a, b = product.inputs
    p = product.op.product(a, b)
    once = b.array is not None and p.batch == 1 and p.k == a.shape[-1] and a.dtype.itemsize > 1
    small = sym.hint(p.k) <= 128 and sym.hint(p.n) <= 256
    return once and small and sym.hint(a.size) >= LARGE_OPERAND


def _is_free(node: Node) -> bool:
    """A view, or a cast from a half type to the float32 that kernels compute in anyway."""
    return node.op.role is Role.VIEW or unwidened(node.output) is not node.output


def _is_read_by_piece(value: Value, graph: Graph) -> bool:
    """A convolution over concatenated channels is a sum of convolutions over the pieces."""
    if value.op != Concat(value.rank - 1) or len(value.inputs) > _MOST_PIECES:
        return False
    whole_tiles = all(isinstance(n := x.shape[-1], int) and n % 16 == 0 for x in value.inputs)
    return whole_tiles and all(
        isinstance(user.op, Conv) and user.op.groups == 1 and user.inputs[1].array is not None
        for user in graph.users[value]
    )


def _reads_from_memory(node: Node, value: Value) -> bool:
    if node.op.role is Role.ANCHOR:
        return value in matrix_operands(node)
    if isinstance(node.op, Sample):
        return value in node.op.images(node.inputs)
    if isinstance(node.op, Windows):
        return sym.hint(node.output.size) > sym.hint(value.size)
    return isinstance(node.op, Control)
