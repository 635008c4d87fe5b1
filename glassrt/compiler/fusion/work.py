"""Counts what each group has to compute and move, and tells how its results lie."""

from __future__ import annotations

from collections import Counter

from glassrt import symbolic as sym
from glassrt.compiler.fusion.group import Group, Schedule
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.attention import Attention, visible_share
from glassrt.ir.ops.elementwise import Copy, Pointwise
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.linear import Contraction, Conv
from glassrt.ir.ops.reductions import RowOp
from glassrt.ir.ops.sampling import Sample, lies_in_planes
from glassrt.ir.ops.state import Commit, ReadState, WriteRows
from glassrt.ir.ops.views import Reshape, Slice, Windows
from glassrt.plan.work import Work
from glassrt.support import dtypes
from glassrt.symbolic import Dim

_LAYOUT_KEEPERS = (Concat, Copy, Pad, Pointwise, RowOp, Slice)


def work_of(schedule: Schedule) -> dict[Group, Work]:
    """An If or a Loop has none of its own."""
    turned = _channels_last_values(schedule.graph)
    return {
        group: Work(
            _multiply_adds(group.root),
            _operand_type(group.root, schedule),
            0 if group.subschedules else _moved_bytes(group, schedule),
            "channels_last" if _is_channels_last(group, turned) else "linear",
        )
        for group in schedule.groups
    }


def _typical(dim: Dim) -> int:
    return max(0, sym.hint(dim))


def _multiply_adds(node: Node) -> int:
    if isinstance(node.op, Contraction):
        return _typical(node.op.product(*node.inputs[:2]).multiply_adds)
    if isinstance(node.op, Attention):
        q, k = node.inputs[:2]
        return round(_typical(k.shape[-2] * (q.size + node.output.size)) * visible_share(node))
    return 0


def _operand_type(node: Node, schedule: Schedule) -> str | None:
    if node.op.role is not Role.ANCHOR:
        return None
    dtype = schedule.precision.multiplied_as(node, node.inputs[0])
    if dtype != dtypes.FLOAT32:
        return dtype.name
    return "tf32x3" if schedule.precision.mode_of(node) == "fp32" else "tf32"


def _moved_bytes(group: Group, schedule: Schedule) -> int:
    """A lookup or a slice needs only a part of its operand, and a scatter writes only a part."""
    root = group.root
    needed = Counter({value: _typical(value.size) for value in group.stores})
    written = needed.copy()
    for node in reversed(group.nodes):
        made = min(needed[node.output], _typical(node.output.size))
        for position, value in enumerate(node.inputs):
            needed[value] += _elements_read(node, position, made)
    if root.op.in_place:
        written[root.output], needed[root.inputs[0]] = _typical(root.inputs[1].size), 0
    read = {x: min(needed[x], _typical(x.size)) for x in group.reads if x.scalar is None}
    return sum(n * schedule.storage(x).itemsize for x, n in (*written.items(), *read.items()))


def _elements_read(node: Node, position: int, made: int) -> int:
    """At most this many of an operand's elements go into `made` elements of the result."""
    op = node.op
    if isinstance(op, WriteRows | ReadState | Commit) and position >= len(node.outputs):
        return 0
    if op.role in (Role.VIEW, Role.POINTWISE) or isinstance(op, Gather | Concat):
        return made
    if isinstance(op, Sample) and position >= 2:
        taps = {"nearest": 1, "linear": 2, "cubic": 4}[op.interpolation.mode]
        return made * max(op.counts) * taps ** _typical(node.inputs[0].shape[-1])
    if isinstance(op, Conv) and position == 0:  # a stride may skip pixels
        product = op.product(*node.inputs[:2])
        return _typical(product.batch * product.m * product.k)
    return _typical(node.inputs[position].size)


def _is_channels_last(group: Group, turned: set[Value]) -> bool:
    return max(group.stores, key=lambda value: _typical(value.size)) in turned


def _channels_last_values(graph: Graph) -> set[Value]:
    """Images around convolution, pooling and sampling, as far as ops keep their innermost axis."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Conv | Windows):
            found.update([node.inputs[0], node.output])
        elif isinstance(node.op, Sample):
            found.update(x for x in node.op.images(node.inputs) if not lies_in_planes(x))
        elif node.output in found and _keeps_layout(node):
            found.update(_images(node))
    for node in graph.nodes:
        if _keeps_layout(node) and not found.isdisjoint(_images(node)):
            found.add(node.output)
    return found


def _keeps_layout(node: Node) -> bool:
    if isinstance(node.op, Reshape):  # an image that becomes a sequence is no longer one
        return min(node.output.rank, node.inputs[0].rank) > 3
    return node.output.rank > 2 and isinstance(node.op, _LAYOUT_KEEPERS)


def _images(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.array is None and x.rank > 2]
