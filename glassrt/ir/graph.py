"""Ops, nodes, values and graphs. A graph is whatever its outputs and effects depend on."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from glassrt.ir.operators import Operators
from glassrt.ir.origins import Folding
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Expr, Shape, Source, Symbol, product, symbols_in

if TYPE_CHECKING:
    from glassrt.ir.reader import Element, Reader
    from glassrt.symbolic.indexing import Index


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


class Role(enum.Enum):
    """How an op takes part in fusion."""

    LEAF = enum.auto()  # has no operands
    VIEW = enum.auto()  # only changes indices
    POINTWISE = enum.auto()  # reads its operands at its own index
    PULL = enum.auto()  # computes one element from operands at other indices
    ROW = enum.auto()  # needs whole rows along `axes`
    ANCHOR = enum.auto()  # owns a tiled kernel, and can take an epilogue
    OPAQUE = enum.auto()  # owns a step, and fuses with nothing after it


@dataclass(frozen=True)
class Op:
    """A core op and its attributes: the shape rule, the NumPy meaning and the index form."""

    role: ClassVar[Role]
    # Whether `evaluate` only moves elements, and so works on arrays of symbolic values.
    moves_elements: ClassVar[bool] = False
    foldable: ClassVar[bool] = True
    # Whether its kernel finds the first operand already in the result's buffer.
    in_place: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def infer(self, *inputs: Value) -> TensorType | list[TensorType]:
        raise NotImplementedError

    def evaluate(self, *arrays: np.ndarray) -> Any:
        """The result in NumPy. Attributes are concrete, and half types arrive as float32."""
        raise NotImplementedError

    def scratch_elements(self, *inputs: Value) -> int:
        """What `evaluate` makes on the way, if that can dwarf both its operands and its result."""
        return 0

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        """Code for one element of the result. Ops that own a kernel have a template instead."""
        raise NotImplementedError

    def simplify(self, *inputs: Value) -> Value | None:
        """A cheaper value that equals the result."""
        return None

    def symbolic(self, *inputs: Value) -> np.ndarray | None:
        """The result as an array of dims, given that each input has one."""
        if not self.moves_elements:
            return None
        return self.evaluate(*(np.asarray(value.symbolic) for value in inputs))

    def permuted(self, perm: tuple[int, ...]) -> Op | None:
        """The op that gives y when this one, on each x.transpose(perm), gives y.transpose(perm)."""
        return None

    def map_attributes(self, kind: type, change: Callable[[Any], Any]) -> Self:
        """A copy with `change` applied to each attribute of one type, also inside tuples."""

        def visit(item: Any) -> Any:
            if isinstance(item, TensorType):
                return TensorType(item.dtype, visit(item.shape))
            if isinstance(item, tuple):
                return tuple(map(visit, item))
            return change(item) if isinstance(item, kind) else item

        names = [attribute.name for attribute in dataclasses.fields(self)]
        return dataclasses.replace(self, **{name: visit(getattr(self, name)) for name in names})

    def attributes_of(self, kind: type) -> list[Any]:
        found: list[Any] = []
        self.map_attributes(kind, found.append)
        return found

    def subgraphs(self) -> list[Graph]:
        return self.attributes_of(Graph) if self.role is Role.OPAQUE else []


_serials = itertools.count()


def next_serial() -> int:
    """Nodes are numbered as they are made, so sorting by serial gives a valid order."""
    return next(_serials)


class Node:
    def __init__(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple(Value(self, dtype, tuple(shape)) for dtype, shape in types)
        self.serial = next_serial()
        # The ONNX nodes that this one stands for; None until the importer or a pass says.
        self.origins: tuple[str, ...] | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def clone(self, inputs: Sequence[Value], op: Op | None = None) -> Node:
        """A new node with the same types and origins."""
        clone = Node(op or self.op, inputs, [value.type for value in self.outputs])
        clone.origins = self.origins
        return clone

    @cached_property
    def folding(self) -> Folding:
        """Of a constant."""
        return Folding()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols of its attributes and shapes."""
        dims = [dim for value in self.inputs + self.outputs for dim in value.shape]
        return symbols_in(*dims, *self.op.attributes_of(Expr))

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(map(repr, self.inputs))})"


class Value(Operators):
    """A tensor. Arithmetic, `<`, `&` and `~` build nodes; `==` is identity (see `ops.equal`)."""

    def __init__(self, node: Node, dtype: DType, shape: Shape) -> None:
        self.node = node
        self.dtype = dtype
        self.shape = shape
        # For a small tensor computed from shapes: its elements, as an object array of dims.
        self.symbolic: np.ndarray | None = None

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def array(self) -> np.ndarray | None:
        """The data, if this is a constant."""
        return getattr(self.op, "array", None)

    @property
    def scalar(self) -> Any:
        """The Python number, if this is a constant of one element; else None."""
        return self.array.item() if self.array is not None and self.array.size == 1 else None

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    # Values kept for what their nodes do: they define device dims, or check data.
    effects: list[Value] = field(default_factory=list)

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs + self.effects)

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        """The distinct nodes that read each value."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            users.update((value, []) for value in node.outputs)
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    @cached_property
    def use_counts(self) -> dict[Value, int]:
        """Readers of each value, counting the graph's outputs as readers."""
        counts = {value: len(users) for value, users in self.users.items()}
        for value in self.outputs + self.effects:
            counts[value] += 1
        return counts

    def all_nodes(self) -> Iterable[Node]:
        """Its nodes and those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs():
                yield from subgraph.all_nodes()

    def __str__(self) -> str:
        names = {value: f"%{i}" for i, value in enumerate(self.users)}
        lines = []
        for node in self.nodes:
            results = ", ".join(f"{names[value]}: {value}" for value in node.outputs)
            lines.append(f"{results} = {node.op} {' '.join(names[v] for v in node.inputs)}")
        return "\n".join([*lines, "return " + " ".join(names[v] for v in self.outputs)])


def ancestors(values: Iterable[Value], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `values` depend on, in order, leaving out and not passing any that `stop`."""
    seen: set[Node] = set()
    pending = [value.node for value in values]
    while pending:
        node = pending.pop()
        if node not in seen and not (stop and stop(node)):
            seen.add(node)
            pending.extend(value.node for value in node.inputs)
    return sorted(seen, key=lambda node: node.serial)


def on_device(*dims: Dim) -> bool:
    """Whether a kernel has to run before any of the dims is known."""
    return any(s.source is Source.DEVICE for s in symbols_in(*dims))


class Length(Symbol):
    """How far a context's state has grown. A run's first kernel reads it, and sets `gate`."""

    def __init__(self, name: str, room: Dim, high: Dim, hint: int, gate: Symbol) -> None:
        super().__init__(name, Source.DEVICE, 0, high, hint)
        self.room, self.gate = room, gate


def counted(*dims: Dim) -> bool:
    """Whether the run's own data decides any of the dims."""
    return any(s.source is Source.DEVICE and not isinstance(s, Length) for s in symbols_in(*dims))


def from_sizes(*dims: Dim) -> bool:
    """Whether they follow from the shapes of the inputs and of the state alone."""
    return all(s.source is Source.SHAPE or isinstance(s, Length) for s in symbols_in(*dims))
