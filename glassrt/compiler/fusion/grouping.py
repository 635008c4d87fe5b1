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
    relies_on_check,
    splits_indices,
)
from glassrt.compiler.fusion.group import MOST_MEMBERS, Group, Kind, Schedule
from glassrt.compiler.fusion.joining import ELSEWHERE, TOO_LARGE, placements_in
from glassrt.compiler.fusion.look_ahead import Trial, norm_trial, product_trial
from glassrt.compiler.fusion.origins import attribute_groups, reader_label
from glassrt.compiler.fusion.placement import Placement, Placements
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.graph import ancestors, counted
from glassrt.ir.ops.control import Control
from glassrt.ir.ops.effects import Check, DefineDim, Effect
from glassrt.ir.ops.elementwise import Cast, Copy, Pointwise, unwidened
from glassrt.ir.ops.linear import Contraction, Conv
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.quantized import holds_8_bits
from glassrt.ir.ops.reductions import RowOp, Softmax
from glassrt.ir.ops.views import Input, Slice, Transpose
from glassrt.plan.precisions import ALL_FP32, Precisions
from glassrt.support import dtypes
from glassrt.symbolic import Source, Symbol
from glassrt.symbolic.indexing import project

_MOST_MEMBERS_BESIDE = 8  # of a kernel that takes on unrelated work
# An index's formula can triple in length with each reshape that it passes through.
_MOST_RESHAPES = 6
_MOST_MOVED_AHEAD = 64  # nodes, for one operand of an epilogue


def schedule_graph(graph: Graph, choices: Precisions = ALL_FP32) -> Schedule:
    schedule = _schedule(graph, Precision(graph, choices))
    attribute_groups(schedule)
    return schedule


def _schedule(graph: Graph, precision: Precision) -> Schedule:
    grouper = _Grouper(graph, precision)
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


def _widens_bytes(value: Value) -> bool:
    summed = value.op == Cast(dtypes.INT32) and value.inputs[0].dtype in (dtypes.INT8, dtypes.UINT8)
    return summed or holds_8_bits(value)


def _can_gather_moments(group: Group, image: Value) -> bool:
    op = group.root.op
    first = not any(isinstance(member.op, PartialMoments) for member in group.members)
    return isinstance(op, Conv) and op.groups == 1 and group.holds_whole(image) and first


class _Grouper:
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph = graph
        self.precision = precision
        self.demand = demands(graph)
        self.groups: list[Group] = []
        self.placed: set[Node] = set()
        self.trials: dict[Node, Trial] = {}
        self.group_of: dict[Value, Group] = {}
        self.latest: dict[Value, int] = {}  # the last group that a value depends on
        self.cost: dict[Value, int] = {}  # of computing a floating value
        self.reshapes: dict[Value, int] = {}  # the most on a path from memory
        self.defined_by: dict[Symbol, int] = {}  # the group that sets each device dim
        self.last_effect: Group | None = None

    def place(self, node: Node, moving: bool = False) -> None:
        """`moving` says that it is taken before its turn."""
        if node in self.placed or in_memory_already(node.output):
            return
        self.placed.add(node)
        if isinstance(node.op, Contraction):
            self._look_ahead(node, product_trial(node, self.graph, self.demand), moving)
        dims = [self.defined_by.get(s, -1) for s in node.symbols] if self.defined_by else []
        latest = max([-1, *dims, *(self.latest.get(value, -1) for value in node.inputs)])
        if self.last_effect and relies_on_check(node):
            latest = max(latest, self.last_effect.number)
        behind = max((self.reshapes.get(value, 0) for value in node.inputs), default=0)
        self.reshapes[node.output] = behind + splits_indices(node)
        if self.reshapes[node.output] > _MOST_RESHAPES:
            self._open(node)
            return
        if host := self._host_for_check(node, latest):
            self._add(host, node.output, (Placement(()),))
            return
        if latest >= 0:
            group = self.groups[latest]
            outcome = self._placements_in(group, node)
            if not isinstance(outcome, str):
                self._add(group, node.output, outcome)
                return
            if any(self.group_of.get(value) is group for value in node.inputs):
                group.stopped.append(f"{reader_label(node, self.graph)} {outcome}")

        cost = own_cost(node) + sum(self._cost_of(value) for value in inlined_operands(node))
        leads = node.op.role in (Role.ROW, Role.ANCHOR, Role.OPAQUE)
        if not leads and not needs_own_kernel(node, cost, self.demand[node.output]):
            self.latest[node.output], self.cost[node.output] = latest, cost
        elif not leads and self._fits_beside_last_group(node, latest):
            self._add(self.groups[-1], node.output, (Placement(self.groups[-1].origin),))
        else:
            if node.op.role is Role.ROW and (trial := norm_trial(node, self.graph, self.demand)):
                self._look_ahead(node, trial, moving)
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

    def _look_ahead(self, root: Node, trial: Trial, moving: bool) -> None:
        self.trials[root] = trial
        shortcuts = (x for x in trial.large_needs if self._is_shortcut(x, root))
        for value in () if moving else (*trial.needs, *shortcuts):
            self._move_ahead(value)

    def _is_shortcut(self, value: Value, root: Node) -> bool:
        """Whether it is one product of older operands, which can then run beside the main path."""
        nodes = ancestors([value], lambda n: n in self.placed or in_memory_already(n.output))
        kinds = [n.op.role for n in nodes if n.op.role not in (Role.POINTWISE, Role.VIEW)]
        ready = max((self.latest.get(x, -1) for node in nodes for x in node.inputs), default=-1)
        return kinds == [Role.ANCHOR] and ready < max(self.latest.get(x, -1) for x in root.inputs)

    def _move_ahead(self, value: Value) -> None:
        """An epilogue's operand, such as a table of angles, may come after the product."""
        nodes = ancestors([value], lambda n: n in self.placed or in_memory_already(n.output))
        # What sets or uses a device dim has an order that its operands do not show.
        ordered = any(
            node.op.role is Role.OPAQUE or counted(*(s.expr for s in node.symbols))
            for node in nodes
        )
        for node in () if ordered or len(nodes) > _MOST_MOVED_AHEAD else nodes:
            self.place(node, moving=True)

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

    def _host_for_check(self, node: Node, latest: int) -> Group | None:
        """The effect before it can check scalars in passing, and the first fault stays first."""
        last = self.last_effect
        if not isinstance(node.op, Check) or last is None or last.number <= latest:
            return None
        if not isinstance(last.root.op, Check | DefineDim) or len(last.members) >= MOST_MEMBERS:
            return None
        work = ancestors(node.inputs, lambda n: n.output in self.group_of or not n.inputs)
        plain = all(isinstance(n.op, Pointwise) for n in work)  # it runs after a fault too
        return last if plain and last.shape == node.output.shape == () else None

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
        if isinstance(op, Effect | Control):
            self.last_effect = group
        if (trial := self.trials.pop(node, None)) and trial.group.takes_slices:
            group.take_slices(trial.group.pair_distance)
        for value in node.outputs:
            whole = (Placement(project(group.origin, value.shape)),)
            self._add(group, value, group.members.get(value, whole))
        if op.role is Role.OPAQUE:
            for symbol in node.symbols.union(op.attributes_of(Symbol)):
                if symbol.source is Source.DEVICE:
                    self.defined_by.setdefault(symbol, group.number)

    def _add(self, group: Group, value: Value, placements: Placements) -> None:
        if isinstance(value.op, Softmax) and value.op.unfused:
            group.stopped.append(f"attention is not fused: {value.op.unfused}")
        group.add(value, placements)
        self.group_of[value] = group
        self.latest[value] = group.number
        if value.op.role is not Role.VIEW or value.node is group.root:
            self.reshapes[value] = 0

    def _placements_in(self, group: Group, node: Node) -> Placements | str:
        """Where the group's kernel would hold the node's result, or why it cannot."""
        op = node.op
        if isinstance(op, PartialMoments) and _can_gather_moments(group, node.inputs[0]):
            return (Placement((0,) * node.output.rank),)
        if any(isinstance(x.op, PartialMoments) for x in node.inputs):
            return ELSEWHERE
        if group.kind is Kind.OPAQUE or op.role in (Role.ANCHOR, Role.OPAQUE):
            return "needs a kernel of its own"
        if len(group.members) >= MOST_MEMBERS:
            return TOO_LARGE
        inside = [x for x in node.inputs if self.latest.get(x) == group.number]
        if not inside or any(x not in group.members for x in inside):
            return ELSEWHERE
        return placements_in(group, node, inside)

    def _read(self, group: Group, value: Value) -> bool:
        """Whether the group takes this operand from memory."""
        owner = self.group_of.get(value)
        if owner is group or (owner is None and not in_memory_already(value)):
            return False
        if owner is not None:
            if self._adds_nothing(value) and not self._worth_storing_as_viewed(value, owner):
                return False
            if _widens_bytes(value) and not self.demand[value].from_memory:
                return False  # the reader takes the bytes, and widens them itself
            owner.stores.append(value)
        if value not in group.reads:
            group.reads.append(value)
        return True

    def _adds_nothing(self, value: Value) -> bool:
        """A view, or a cast from a half type that would be stored in that type again."""
        source = unwidened(value)
        widens = source is not value and self.precision.storage(value) == source.dtype
        return widens or value.op.role is Role.VIEW

    def _worth_storing_as_viewed(self, view: Value, owner: Group) -> bool:
        """True if its producer can write it in that order at no cost, and writes it only so."""
        demand = self.demand[view]
        # Turning a small table once is cheaper than reading it across its rows many times.
        table = owner.kind is Kind.POINTWISE and demand.repeats >= 4 and not demand.from_memory
        while self._adds_nothing(view) and view.node is not owner.root:
            if isinstance(view.op, Slice):  # or else all of the product would be stored
                return True
            turns = isinstance(view.op, Transpose) and view.op.perm[-1] != view.rank - 1
            view = view.inputs[0]
            if (turns and not table) or self.graph.use_counts[view] > 1:
                return False
        return True
