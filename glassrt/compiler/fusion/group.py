"""A group is the set of ops that one launch computes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from functools import cached_property

from glassrt import symbolic as sym
from glassrt.compiler.fusion.placement import Lanes, Placement, Placements
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.reductions import RowOp
from glassrt.ir.ops.state import WriteRows, buffer_of
from glassrt.plan.signature import Signature
from glassrt.support.dtypes import DType, is_float
from glassrt.symbolic import Dim, Expr, Shape, Source
from glassrt.symbolic.indexing import Index

MOST_MEMBERS = 96
HEAD_WIDTHS = (64, 128)  # of the norms that a matmul's kernel takes
LONGEST_RESIDENT_ROW = 8192  # that a program of a rows kernel holds at once


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    ROWS = enum.auto()
    ANCHOR = enum.auto()
    OPAQUE = enum.auto()


@dataclass(eq=False)
class Group:
    number: int
    kind: Kind
    root: Node
    shape: Shape  # of the space that the kernel covers
    axes: tuple[int, ...] = ()  # those that rows run along
    # The values computed in step with the kernel, and where it holds them.
    members: dict[Value, Placements] = field(default_factory=dict)
    # These three are for a matmul, or for a norm along the last axis, whose one head is its row.
    # With slices as members, different columns get different work.
    takes_slices: bool = False
    # If set, columns come in blocks of twice this many, and each of a block's first half is held
    # together with the one this far after it. The last axis of `shape` then counts those pairs.
    pair_distance: int = 0
    # If set, some members normalize over heads of this many columns, which no tile may cut.
    head_width: int = 0
    backwards: bool = False  # whether its kernel should begin with its last tile
    stores: list[Value] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)
    # Members, and the ops that they pull in on the way from `reads`; in order.
    nodes: list[Node] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)  # the ONNX nodes that it computes
    stopped: list[str] = field(default_factory=list)  # why readers of its results are not in it
    subschedules: list[Schedule] = field(default_factory=list)

    @cached_property
    def origin(self) -> Index:
        """A symbol for the position along each axis of `shape`."""
        return tuple(
            0 if size == 1 else sym.symbol(f"axis{axis}", Source.INDEX, 0, size - 1)
            for axis, size in enumerate(self.shape)
        )

    @property
    def sides(self) -> int:
        """How many of the root's elements the kernel holds at each position."""
        return 2 if self.pair_distance else 1

    def column_at(self, position: Dim, side: int = 0) -> Dim:
        """The product's column at a position along the last axis of `shape`."""
        if not self.pair_distance:
            return position
        block, inner = sym.divide(position, self.pair_distance)
        return (2 * block + side) * self.pair_distance + inner

    def take_slices(self, pair_distance: int) -> None:
        """Makes the root a member, with a placement for each side."""
        self.takes_slices, self.pair_distance = True, pair_distance
        self.shape = (*self.shape[:-1], sym.floordiv(self.shape[-1], self.sides))
        *rows, last = self.origin
        columns = (self.column_at(last, side) for side in range(self.sides))
        self.add(self.root.output, tuple(Placement((*rows, column)) for column in columns))

    def add(self, value: Value, placements: Placements) -> None:
        self.members[value] = placements
        if value.op.role is not Role.ROW:
            return
        assert isinstance(value.op, RowOp)
        if self.kind is Kind.ANCHOR or self.takes_slices:
            self.head_width = sym.hint(value.op.row_length(value))
        else:
            self.kind, self.axes = Kind.ROWS, value.op.axes

    def sections(self) -> dict[range, dict[Value, list[Placement]]]:
        """What a group that takes slices stores, by the span of its last axis that holds it."""
        found: dict[range, dict[Value, list[Placement]]] = {}
        for value in self.stores:
            for placement in self.members[value]:
                lanes = placement.lanes or Lanes(0, sym.hint(self.shape[-1]))
                section = found.setdefault(range(lanes.first, lanes.end), {})
                section.setdefault(value, []).append(placement)
        return found

    def computing(self, earlier: Group) -> Group:
        """The same group, but it computes the results of the other where it read them."""
        reads = [x for x in self.reads if x not in earlier.stores] + earlier.reads
        nodes = sorted({*earlier.nodes, *self.nodes}, key=lambda node: node.serial)
        return replace(self, reads=list(dict.fromkeys(reads)), nodes=nodes)

    def holds_whole(self, value: Value) -> bool:
        """Whether it is a member whose index is the kernel's position."""
        indices = [placement.index for placement in self.members.get(value, ())]
        return value.shape == self.shape and indices == [self.origin]

    def index_at(self, placement: Placement, position: Index) -> Index:
        """A placement's index when the kernel is at `position`."""
        moved = {
            axis.atom: at
            for axis, at in zip(self.origin, position)
            if isinstance(axis, Expr) and isinstance(axis.atom, sym.Symbol)
        }
        return tuple(sym.substitute(dim, moved) for dim in placement.index)

    def index_of(self, member: Value, position: Index) -> Index:
        """The same for a member with a single placement."""
        (placement,) = self.members[member]
        return self.index_at(placement, position)

    def is_per_row(self, member: Value) -> bool:
        along = sym.symbols_in(*(self.origin[axis] for axis in self.axes))
        return bool(along) and along.isdisjoint(sym.symbols_in(*self.members[member][0].index))

    @property
    def title(self) -> str:
        """Its ops, for people: conv+add+maximum."""
        nodes = self.nodes
        if isinstance(self.root.op, Attention):  # the positions behind a mask would crowd it out
            nodes = [n for n in nodes if n.output in self.members or is_float(n.output.dtype)]
        names = [n.op.name for n in nodes if n.op.role not in (Role.VIEW, Role.LEAF)]
        distinct = [name for name in dict.fromkeys(names) if name != "copy"] or ["copy"]
        return "+".join(distinct[:6]) + ("+..." if len(distinct) > 6 else "")


@dataclass
class Schedule:
    graph: Graph
    groups: list[Group]
    precision: Precision

    def storage(self, value: Value) -> DType:
        return self.precision.storage(value)

    def settled(self, signature: Signature) -> Signature:
        """With the types that its state is stored in, and which of it is written in place."""
        written = {buffer_of(x) for x in self.graph.effects if isinstance(x.op, WriteRows)}
        tensors = [
            replace(tensor, dtype=self.storage(x), in_place=x in written)
            for tensor, x in zip(
                signature.state.tensors, self.graph.inputs[len(signature.inputs) :]
            )
        ]
        return replace(signature, state=replace(signature.state, tensors=tensors))
