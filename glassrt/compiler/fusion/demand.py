"""How a value is read, looking through views. It decides whether recomputing beats storing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.fusion.ranges import matrix_operands
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.graph import ancestors, counted
from glassrt.ir.ops.assemble import MOST_PIECES, Concat, Pad, has_whole_tiles
from glassrt.ir.ops.attention import seldom_reads_masks
from glassrt.ir.ops.control import Control
from glassrt.ir.ops.elementwise import Copy, Elementwise, Pointwise, unwidened
from glassrt.ir.ops.linear import Contraction, Conv, MatMul
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.quantized import DequantizeInLoads
from glassrt.ir.ops.random import Random
from glassrt.ir.ops.reductions import UnrolledReduce
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.views import Reshape, Slice, Transpose, Windows
from glassrt.support import dtypes

# Costs are in the unit of FUNCTIONS, with 1 for a load.
_CHEAP_TO_REPEAT = 3
_CHEAP_TO_BROADCAST = 10
_LARGEST_INLINED = 48
_RANDOM_COST = 20  # too much to repeat, and little enough to fuse into one reader
LARGE_OPERAND = 1 << 22
_CHEAP_IN_LOADS = 4
_MOST_COLUMNS_FOR_WORK_IN_LOADS = 512  # each tile of them repeats it


@dataclass
class Demand:
    readers: int = 0
    repeats: float = 1  # the most times that one reader reads each element
    from_memory: bool = False  # some reader needs a buffer, or reads it in a hot loop
    as_mask: bool = False  # attention reads it in its inner loop
    seldom: bool = False  # goes into a mask or a span of an attention that skips keys
    captured: bool = False  # a subgraph takes its very buffer
    in_one_piece: bool = False  # as `from_memory`, for a reader that cannot take a concat apart
    # A concat whose readers take each piece from where it lies, or work that they do on the way.
    by_piece: bool = False


def demands(graph: Graph) -> dict[Value, Demand]:
    found: dict[Value, Demand] = defaultdict(Demand)
    for node in reversed(graph.nodes):
        own = found[node.output]
        if own.from_memory and not own.in_one_piece:
            own.by_piece = _has_few_pieces(node.output) or _is_done_in_loads(node.output, graph)
        passes_on = _is_free(node) or own.by_piece
        onward = own if passes_on else Demand(readers=1)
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
            demand.in_one_piece |= onward.in_one_piece or not _takes_pieces(node, value, onward)
            demand.captured |= isinstance(node.op, Control)
    return found


def pieces_of(operand: Value, in_memory: Container[Value]) -> tuple[Value, ...]:
    """What a product's left operand is made from, in order along its last axis."""
    value = operand
    while value not in in_memory and _keeps_channels(value.node):
        value = value.inputs[0]
    return value.inputs if value not in in_memory and has_whole_tiles(value) else (operand,)


def own_cost(node: Node) -> int:
    if isinstance(node.op, Elementwise):
        return FUNCTIONS[node.op.function].cost
    if isinstance(node.op, Random):
        return _RANDOM_COST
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


def relies_on_check(node: Node) -> bool:
    """A reshape whose sizes only a kernel can compare. It must neither precede nor ignore that."""
    if not isinstance(node.op, Reshape) or node.inputs[0].size == node.output.size:
        return False
    return counted(node.inputs[0].size, node.output.size)


def needs_own_kernel(node: Node, cost: int, demand: Demand) -> bool:
    """For a node that cannot join a kernel. `cost` includes what it would pull in."""
    if isinstance(node.op, Copy | UnrolledReduce | Sample):
        return True
    if node.op.role in (Role.VIEW, Role.LEAF):
        return isinstance(node.op, Pad) and cost > _LARGEST_INLINED
    if _is_free(node) or demand.by_piece or packed_behind(node.output):
        return demand.captured
    if demand.seldom and not demand.from_memory:
        # A mask with holes is read for every score after all, and one row costs little to store.
        one_row = demand.as_mask and node.output.shape[-2:-1] in ((), (1,))
        most = _CHEAP_TO_REPEAT if one_row else _LARGEST_INLINED
        return cost > most and node.output.shape[-1:] != (1,)  # a span is read once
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
    """A view, a cast from a half type to the float32 of all arithmetic, or a cache's scale."""
    if isinstance(node.op, DequantizeInLoads):
        return True
    return node.op.role is Role.VIEW or unwidened(node.output) is not node.output


def _has_few_pieces(value: Value) -> bool:
    return has_whole_tiles(value) and len(value.inputs) <= MOST_PIECES


def _keeps_channels(node: Node) -> bool:
    """Whether each position along its last axis comes from the same one of its first operand."""
    op, value = node.op, node.output
    if not node.inputs or not value.rank or node.inputs[0].shape[-1:] != value.shape[-1:]:
        return False
    if isinstance(op, Transpose):
        return op.perm[-1] == value.rank - 1
    if isinstance(op, Slice):
        return op.steps[-1] == 1
    constants = all(x.array is not None for x in node.inputs[1:])
    return isinstance(op, Reshape) or (isinstance(op, Pointwise) and constants)


def _takes_pieces(node: Node, value: Value, onward: Demand) -> bool:
    """A product over concatenated channels is a sum of products over the pieces."""
    if onward.from_memory:
        return _keeps_channels(node) and value is node.inputs[0]
    if isinstance(node.op, MatMul) or (isinstance(node.op, Conv) and node.op.groups == 1):
        return node.inputs[1].array is not None
    return not _reads_from_memory(node, value)


def _is_done_in_loads(value: Value, graph: Graph) -> bool:
    """For cheap work between a concat and a product, such as a dense block's norm and ReLU."""
    if not isinstance(value.op, Pointwise) or unwidened(value) is not value:
        return False
    first = last = value
    while isinstance(first.op, Pointwise) and _keeps_channels(first.node):
        first = first.inputs[0]
    while graph.use_counts[last] == len(graph.users[last]) == 1:
        (reader,) = graph.users[last]
        if not (isinstance(reader.op, Pointwise) and _keeps_channels(reader)):
            break
        last = reader.output
    else:
        return False
    if not _has_few_pieces(first) or not isinstance(reader.op, Contraction):
        return False
    product = reader.op.product(*reader.inputs)
    once = product.k == last.shape[-1] and sym.hint(product.n) <= _MOST_COLUMNS_FOR_WORK_IN_LOADS
    steps = ancestors([last], stop=lambda node: node is first.node or not node.inputs)
    return once and last.dtype.itemsize > 1 and sum(map(own_cost, steps)) <= _CHEAP_IN_LOADS


def _reads_from_memory(node: Node, value: Value) -> bool:
    if node.op.role is Role.ANCHOR:
        return value in matrix_operands(node)
    if isinstance(node.op, Sample):
        return value in node.op.images(node.inputs)
    if isinstance(node.op, Windows):
        return sym.hint(node.output.size) > sym.hint(value.size)
    return isinstance(node.op, Control)
