"""A group is the set of ops that one launch computes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property

from glassrt import symbolic as sym
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.attention import Attention
from glassrt.support.dtypes import DType, is_float
from glassrt.symbolic import Expr, Shape, Source
from glassrt.symbolic.indexing import Index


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
    # The values computed in step with the kernel, each with its index in terms of `origin`.
    members: dict[Value, Index] = field(default_factory=dict)
    stores: list[Value] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)
    # Members, and the ops that they pull in on the way from `reads`; in order.
    nodes: list[Node] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)  # why readers of its results are not in it
    subschedules: list[Schedule] = field(default_factory=list)

    @cached_property
    def origin(self) -> Index:
        """A symbol for the position along each axis of `shape`."""
        return tuple(
            0 if size == 1 else sym.symbol(f"axis{axis}", Source.INDEX, 0, size - 1)
            for axis, size in enumerate(self.shape)
        )

    def index_of(self, member: Value, position: Index) -> Index:
        """A member's index when the kernel is at `position`."""
        moved = {
            axis.atom: at
            for axis, at in zip(self.origin, position)
            if isinstance(axis, Expr) and isinstance(axis.atom, sym.Symbol)
        }
        return tuple(sym.substitute(dim, moved) for dim in self.members[member])

    def is_per_row(self, member: Value) -> bool:
        along = sym.symbols_in(*(self.origin[axis] for axis in self.axes))
        return bool(along) and along.isdisjoint(sym.symbols_in(*self.members[member]))

    @property
    def origins(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.nodes for name in node.origins or ()))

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
