"""Ops that are run for what they do: checking data, and turning data into a dim."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply, dims_tensor
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import cast
from glassrt.ir.reader import Element, Reader
from glassrt.ir.scope import current_scope
from glassrt.ir.value_numbering import value_number
from glassrt.support import dtypes
from glassrt.support.errors import InputError, ShapeError
from glassrt.symbolic import Dim, Expr, Source, Symbol
from glassrt.symbolic.indexing import Index

FIRST_CAPACITY = 1024


@dataclass(frozen=True)
class Effect(Op):
    role = Role.OPAQUE
    foldable = False

    def infer(self, x: Value) -> TensorType:
        return x.type


@dataclass(frozen=True)
class Check(Effect):
    """Fails the run unless its operand is true."""

    message: str

    def evaluate(self, holds: np.ndarray) -> np.ndarray:
        if not holds.all():
            raise InputError(self.message)
        return holds

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        holds = reader.read(node.inputs[0], index)
        reader.report(reader.call("not", dtypes.BOOL, holds), index, node, self.message)
        return holds


@dataclass(frozen=True)
class DefineDim(Effect):
    """Gives a device symbol the value of an int64 scalar.

    With a `capacity`, a larger value makes the runtime raise that capacity and run again.
    """

    symbol: Symbol
    capacity: Symbol | None = None

    def evaluate(self, size: np.ndarray) -> np.ndarray:
        return size

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        size = reader.read(node.inputs[0], index)
        if self.capacity:
            too_large = reader.call("less", dtypes.BOOL, reader.integer(self.capacity.expr), size)
            reader.report(too_large, index, node, f"{self.symbol} outgrew its room")
        return size


def check(holds: Value, message: str) -> None:
    source = holds.inputs[0] if isinstance(holds.op, views.Broadcast) else holds
    if source.array is not None and source.array.all():
        return
    if holds.array is not None and current_scope().parent is None:
        raise ShapeError(message)
    scope, fact = current_scope(), ("holds", value_number(holds))
    if not scope.recall(fact):
        scope.shared[fact] = True
        scope.effects.append(apply(Check(message), holds))


def new_device_dim(high: Dim | None, low: int = 0, room: int = FIRST_CAPACITY) -> Expr:
    """A symbol for `define_dim`. With no `high`, the runtime finds room for it by retrying."""
    scope = current_scope()
    if high is None:
        high = sym.symbol(scope.fresh_name("room"), Source.CAPACITY, hint=room)
    high = sym.upper_bound(high)
    return sym.symbol(scope.fresh_name("count"), Source.DEVICE, low, high, sym.hint(high))


def define_dim(dim: Expr, size: Value | Dim) -> None:
    """Set a symbol from `new_device_dim`. The size must lie within the bounds it was given."""
    assert isinstance(dim.atom, Symbol)
    scalar = views.reshape(size, ()) if isinstance(size, Value) else dims_tensor([size], ())
    room = dim.atom.high.atom if isinstance(dim.atom.high, Expr) else None
    capacity = room if isinstance(room, Symbol) and room.source is Source.CAPACITY else None
    op = DefineDim(dim.atom, capacity)
    current_scope().effects.append(apply(op, cast(scalar, dtypes.INT64)))


def as_dim(x: Value, high: Dim | None = None, low: int = 0, room: int = FIRST_CAPACITY) -> Dim:
    """An integer scalar as a dim: symbolic if it comes from shapes, else read on the device.

    The caller guarantees low <= x <= high, by clamping or by `check`. Equal scalars give one dim,
    so that nothing has to check later that they agree.
    """
    if x.symbolic is not None:
        return x.symbolic.item()
    scope, fact = current_scope(), ("dim", value_number(x), high, low)
    if (dim := scope.recall(fact)) is None:
        dim = scope.shared[fact] = new_device_dim(high, low, room)
        define_dim(dim, x)
    return dim


def as_dims(x: Value, low: int = 0) -> list[Dim]:
    """The elements of a short integer tensor as dims. Data must not go below `low`."""
    if x.array is not None:
        return [int(item) for item in x.array.flat]
    if x.symbolic is not None:
        return list(x.symbolic.flat)
    if not isinstance(x.size, int):
        raise ShapeError(f"the length of {x} must be known at build time")
    flat = views.reshape(x, (x.size,))
    check(flat >= low, f"a size is below {low}")
    return [as_dim(views.slice_axis(flat, 0, i, 1), low=low) for i in range(x.size)]
