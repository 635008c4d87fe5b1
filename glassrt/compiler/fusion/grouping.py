"""Splits a graph into groups.

Nodes are taken in order. Each joins the latest group that it depends on, if it reads that group's
values only at the index where the kernel already has them; groups therefore run in the order in
which they were opened. A node that cannot join opens a group, or floats: each kernel that needs
a floating node computes it again, through its index form.
"""

from __future__ import annotations

from glassrt.compiler.fusion.demand import (
    demands,
    inlined_operands,
    is_memory_bound,
    needs_own_kernel,
    own_cost,
    splits_indices,
)
from glassrt.compiler.fusion.group import Group, Kind, Schedule
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.elementwise import Copy, Pointwise
from glassrt.ir.ops.linear import Contraction, Conv
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.quantized import holds_8_bits
from glassrt.ir.ops.reductions import RowOp, Softmax
from glassrt.ir.ops.views import Input, Transpose, View
from glassrt.plan.precisions import ALL_FP32, Precisions
from glassrt.symbolic import Source, Symbol, symbols_in
from glassrt.symbolic.indexing import Index, project

_MOST_MEMBERS = 96
_MOST_MEMBERS_BESIDE = 8  # of a kernel that takes on unrelated work
# An index's formula can triple in length with each reshape that it passes through.
_MOST_RESHAPES = 6
_LONGEST_INDEX = 2000  # characters


def schedule_graph(graph: Graph, choices: Precisions = ALL_FP32) -> Schedule:
    return _schedule(graph, Precision(graph, choices))


def _schedule(graph: Graph, precision: Precision) -> Schedule:
    grouper = _Grouper(graph)
    for node in graph.nodes:
        grouper.place(node)
    schedule = Schedule(graph, grouper.finish(), precision)
    for group in schedule.groups:
        for subgraph in group.root.op.subgraphs():
            inner = Precision(subgraph, precision.choices, (precision, group.root))
            group.subschedules.append(_schedule(subgraph, inner))
    return schedule


def in_memory_already(value: Value) -> bool:
    return isinstance(value.op, Input) or value.array is not None


def _can_gather_moments(group: Group, image: Value) -> bool:
    op = group.root.op
    whole = image.shape == group.shape and group.members.get(image) == group.origin
    return isinstance(op, Conv) and op.groups == 1 and whole


def _positions_in(index: Index) -> set[Symbol]:
    return {symbol for symbol in symbols_in(*index) if symbol.source is Source.INDEX}


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.demand = demands(graph)
        self.groups: list[Group] = []
        self.group_of: dict[Value, Group] = {}
        self.latest: dict[Value, int] = {}  # the last group that a value depends on
        self.cost: dict[Value, int] = {}  # of computing a floating value
        self.reshapes: dict[Value, int] = {}  # the most on a path from memory
        self.defined_by: dict[Symbol, int] = {}  # the group that sets each device dim

    def place(self, node: Node) -> None:
        if in_memory_already(node.output):
            return
        dims = [self.defined_by.get(s, -1) for s in node.symbols] if self.defined_by else []
        latest = max([-1, *dims, *(self.latest.get(value, -1) for value in node.inputs)])
        behind = max((self.reshapes.get(value, 0) for value in node.inputs), default=0)
        self.reshapes[node.output] = behind + splits_indices(node)
        if self.reshapes[node.output] > _MOST_RESHAPES:
            self._open(node)
            return
        if latest >= 0:
            group = self.groups[latest]
            outcome = self._index_in(group, node)
            if not isinstance(outcome, str):
                if isinstance(node.op, RowOp):
                    group.kind, group.axes = Kind.ROWS, node.op.axes
                self._add(group, node.output, outcome)
                return
            if any(self.group_of.get(value) is group for value in node.inputs):
                reader = next(iter(node.origins or ()), "an output")
                group.stopped.append(f'{node.op.name} "{reader}" {outcome}')

        cost = own_cost(node) + sum(self._cost_of(value) for value in inlined_operands(node))
        leads = node.op.role in (Role.ROW, Role.ANCHOR, Role.OPAQUE)
        if not leads and not needs_own_kernel(node, cost, self.demand[node.output]):
            self.latest[node.output], self.cost[node.output] = latest, cost
        elif not leads and self._fits_beside_last_group(node, latest):
            self._add(self.groups[-1], node.output, self.groups[-1].origin)
        else:
            self._open(node)

    def finish(self) -> list[Group]:
        """Work out what each group reads, and so what the earlier ones must store."""
        for group in reversed(self.groups):
            if maker := self._maker_to_absorb(group):
                for value in maker.members:
                    del self.group_of[value]
            always = (
                v for v in group.members if isinstance(v.op, Copy) or group.kind is Kind.OPAQUE
            )
            stores = {*group.stores, *always}
            group.stores = [value for value in group.members if value in stores]
            nodes: set[Node] = set()
            pending = list(group.stores)
            while pending:
                node = pending.pop().node
                if node not in nodes:
                    nodes.add(node)
                    pending += [value for value in node.inputs if not self._read(group, value)]
            group.nodes = sorted(nodes, key=lambda node: node.serial)
        return [group for group in self.groups if group.stores]

    def _maker_to_absorb(self, group: Group) -> Group | None:
        """The pointwise kernel before a short product, if the product's loads can do its work."""
        root = group.root
        maker = self.group_of.get(root.inputs[0]) if isinstance(root.op, Contraction) else None
        if maker is None or maker.kind is not Kind.POINTWISE or not is_memory_bound(root):
            return None
        only_for_it = all(
            isinstance(value.op, Pointwise)
            and not isinstance(value.op, Copy)
            and self.graph.use_counts[value] == len(self.graph.users[value])
            and all(
                user is root or user.output in maker.members for user in self.graph.users[value]
            )
            for value in maker.members
        )
        return maker if only_for_it and root.inputs[1] not in maker.members else None

    def _cost_of(self, value: Value) -> int:
        return self.cost.get(value, int(value.scalar is None))

    def _fits_beside_last_group(self, node: Node, latest: int) -> bool:
        """The same op on other data, as when keys and then values are appended to their caches."""
        if latest >= len(self.groups) - 1:
            return False
        last = self.groups[-1]
        alike = last.root.op == node.op and last.shape == node.output.shape
        return alike and last.kind is Kind.POINTWISE and len(last.members) < _MOST_MEMBERS_BESIDE

    def _open(self, node: Node) -> None:
        op = node.op
        kinds = {Role.ROW: Kind.ROWS, Role.ANCHOR: Kind.ANCHOR, Role.OPAQUE: Kind.OPAQUE}
        group = Group(len(self.groups), kinds.get(op.role, Kind.POINTWISE), node, node.output.shape)
        if op.role is Role.ROW:
            assert isinstance(op, RowOp)
            group.shape, group.axes = node.inputs[0].shape, op.axes
        self.groups.append(group)
        for value in node.outputs:
            self._add(group, value, project(group.origin, value.shape))
        if op.role is Role.OPAQUE:
            for symbol in node.symbols.union(op.attributes_of(Symbol)):
                if symbol.source is Source.DEVICE:
                    self.defined_by.setdefault(symbol, group.number)

    def _add(self, group: Group, value: Value, index: Index) -> None:
        if isinstance(value.op, Softmax) and value.op.unfused:
            group.stopped.append(f"attention is not fused: {value.op.unfused}")
        group.members[value] = index
        self.group_of[value] = group
        self.latest[value] = group.number
        if value.op.role is not Role.VIEW or value.node is group.root:
            self.reshapes[value] = 0

    def _index_in(self, group: Group, node: Node) -> Index | str:
        """The node's index in the group's kernel, or why it has none."""
        op, value = node.op, node.output
        if isinstance(op, PartialMoments) and _can_gather_moments(group, node.inputs[0]):
            return (0,) * value.rank
        if any(isinstance(x.op, PartialMoments) for x in node.inputs):
            return "reads elements that other programs compute"
        if group.kind is Kind.OPAQUE or op.role in (Role.ANCHOR, Role.OPAQUE):
            return "needs a kernel of its own"
        if len(group.members) >= _MOST_MEMBERS:
            return "would make the kernel too large"
        inside = [x for x in node.inputs if self.latest.get(x) == group.number]
        if not inside or any(x not in group.members for x in inside) or op.role is Role.PULL:
            return "reads elements that other programs compute"
        if op.role is Role.VIEW:
            index = group.members[inside[0]]
            if len(str(index)) > _LONGEST_INDEX:
                return "would make the kernel too large"
            moved = op.result_index(inside[0], index) if isinstance(op, View) else None
            if moved is None or _positions_in(moved) != _positions_in(index):
                # An axis of a dynamic size can vanish, where that size has to be 1.
                return "reads elements that other programs compute"
            return moved
        if isinstance(op, RowOp):
            whole = inside[0].shape == group.shape and group.members[inside[0]] == group.origin
            same_rows = group.kind is Kind.ROWS and group.axes == op.axes
            if whole and (group.kind is Kind.POINTWISE or same_rows):
                return project(group.origin, value.shape)
            return "needs whole rows, which this kernel does not hold"

        candidates = [group.members[x] for x in inside if x.shape == value.shape]
        if group.kind is Kind.ROWS and value.shape == group.shape:
            candidates.append(group.origin)
        for index in candidates:
            if all(group.members[x] == project(index, x.shape) for x in inside):
                return index
        return "reads elements that other programs compute"

    def _read(self, group: Group, value: Value) -> bool:
        """Whether the group takes this operand from memory."""
        owner = self.group_of.get(value)
        if owner is group or (owner is None and not in_memory_already(value)):
            return False
        if owner is not None:
            if value.op.role is Role.VIEW and not self._worth_storing_as_viewed(value, owner):
                return False
            if holds_8_bits(value) and not self.demand[value].from_memory:
                return False  # the reader takes the bytes, and scales them itself
            owner.stores.append(value)
        if value not in group.reads:
            group.reads.append(value)
        return True

    def _worth_storing_as_viewed(self, view: Value, owner: Group) -> bool:
        """True if its producer can write it in that order at no cost, and writes it only so."""
        while view.op.role is Role.VIEW and view.node is not owner.root:
            turns = isinstance(view.op, Transpose) and view.op.perm[-1] != view.rank - 1
            view = view.inputs[0]
            if turns or self.graph.use_counts[view] > 1:
                return False
        return True
