"""Tries out a product's epilogue: what it needs first, and how the kernel should hold columns."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.fusion.demand import Demand, needs_own_kernel, own_cost
from glassrt.compiler.fusion.group import LONGEST_RESIDENT_ROW, MOST_MEMBERS, Group, Kind
from glassrt.compiler.fusion.joining import along_lanes, placements_in
from glassrt.compiler.fusion.placement import Placement
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.views import Slice

_MOST_COLUMNS = 1 << 20  # each slice tries them one by one


@dataclass
class Trial:
    """A group as it would grow, if all that its members read from elsewhere were ready."""

    group: Group
    needs: list[Value] = field(default_factory=list)  # those operands from elsewhere
    large_needs: list[Value] = field(default_factory=list)  # those as large as the product
    slices: list[Node] = field(default_factory=list)  # of members, whether or not they joined
    # The work on slices that would otherwise be a kernel's own, or that brings slices together.
    gains: int = 0


def product_trial(product: Node, graph: Graph, demand: Mapping[Value, Demand]) -> Trial:
    """Slices join only where that gains. Otherwise they are left to their readers, as views."""
    plain = _try(product, None, graph, demand)
    # An operand as large as the product has a kernel of its own, which can take the epilogue.
    plain.large_needs = [
        x for x in plain.needs if sym.hint(x.size) >= sym.hint(product.output.size)
    ]
    plain.needs = [x for x in plain.needs if x not in plain.large_needs]
    columns = product.output.shape[-1]
    countable = isinstance(columns, int) and columns <= _MOST_COLUMNS
    if not (plain.slices and isinstance(product.op, MatMul) and countable):
        return plain
    single = _try(product, 0, graph, demand)
    paired = _paired_trials(single, graph, demand)
    return max([plain, single, *paired], key=lambda trial: trial.gains)


def norm_trial(norm: Node, graph: Graph, demand: Mapping[Value, Demand]) -> Trial | None:
    """A norm's own kernel can hold pairs too, for a rotation after it."""
    *_, columns = norm.output.shape
    along_last = isinstance(norm.op, Normalize) and norm.op.axes == (norm.output.rank - 1,)
    if not (along_last and isinstance(columns, int) and columns <= LONGEST_RESIDENT_ROW):
        return None
    paired = _paired_trials(_try(norm, 0, graph, demand), graph, demand)
    meet = (t for t in paired if any(_joins_a_pair(t.group, x) for x in t.group.members))
    return max(meet, key=lambda trial: trial.gains, default=None)


def _paired_trials(single: Trial, graph: Graph, demand: Mapping[Value, Demand]) -> list[Trial]:
    root, columns = single.group.root, sym.hint(single.group.shape[-1])
    distances = {d for node in single.slices for d in _distances(single.group, node)}
    return [_try(root, d, graph, demand) for d in sorted(distances) if columns % (2 * d) == 0]


def _distances(group: Group, node: Node) -> set[int]:
    """How many columns may lie between this slice and a sibling that it meets again."""
    assert isinstance(node.op, Slice)
    (x,) = node.inputs
    found = set()
    for at, step, size, whole in zip(
        group.members[x][0].index, node.op.steps, node.op.shape, x.shape
    ):
        positions = along_lanes(group, at)
        if positions is None or (step, size) == (1, whole) or sym.symbols_in(size):
            continue
        if (changes := np.flatnonzero(np.diff(positions))).size:
            columns_per_step = int(changes[0]) + 1
            found.add(columns_per_step * (sym.hint(size) if step == 1 else 1))
    return found - {0}


def _try(root: Node, distance: int | None, graph: Graph, demand: Mapping[Value, Demand]) -> Trial:
    kind = Kind.ROWS if root.op.role is Role.ROW else Kind.ANCHOR
    group = Group(-1, kind, root, root.output.shape)
    if distance is None:
        group.add(root.output, (Placement(group.origin),))
    else:
        group.take_slices(distance)
    trial = Trial(group)
    cost: dict[Value, int] = {}  # of each member behind a slice, were it computed from memory
    pending = [(node.serial, node) for node in graph.users[root.output]]
    heapq.heapify(pending)
    seen = set(graph.users[root.output])
    while pending:
        _, node = heapq.heappop(pending)
        if node.op.role in (Role.ANCHOR, Role.OPAQUE):
            continue
        if len(group.members) >= MOST_MEMBERS:
            return Trial(group)
        if isinstance(node.op, Slice):
            trial.slices.append(node)
        inside = [x for x in node.inputs if x in group.members]
        others = [x for x in node.inputs if x not in group.members and x.array is None]
        placements = placements_in(group, node, inside)
        if isinstance(placements, str) or _depend_on(others, root):
            continue
        value = node.output
        group.add(value, placements)
        trial.needs += others
        if isinstance(node.op, Slice) or not cost.keys().isdisjoint(inside):
            cost[value] = own_cost(node) + sum(cost.get(x, 1) for x in set(node.inputs))
            own_kernel = node.op.role is Role.ROW or needs_own_kernel(
                node, cost[value], demand[value]
            )
            trial.gains += own_kernel or _joins_a_pair(group, value)
        for user in set(graph.users[value]) - seen:
            seen.add(user)
            heapq.heappush(pending, (user.serial, user))
    return trial


def _joins_a_pair(group: Group, value: Value) -> bool:
    """Whether it computes with both columns, and so may leave half as much to store."""
    if not group.pair_distance or isinstance(value.op, Concat):
        return False
    return len(_columns_behind(group, value)) > 1


def _columns_behind(group: Group, value: Value) -> set[object]:
    seen, pending = set(), [group.members[value][0]]
    while pending:
        if (placement := pending.pop()) not in seen:
            seen.add(placement)
            pending += placement.operands.values()
    return {placement for placement in seen if not placement.operands}


def _depend_on(values: list[Value], root: Node) -> bool:
    return root in ancestors(values, stop=lambda node: node.serial < root.serial)
