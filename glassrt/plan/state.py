"""State: the tensors that a context keeps from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glassrt import symbolic as sym
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Expr, Shape, Symbol

DOES_NOT_FIT = "the state is full, or its length does not suit these inputs"


@dataclass(frozen=True)
class StateLength:
    """How far some tensors have grown. The device counts it, so no graph depends on it."""

    symbol: Expr
    room: Dim  # the profile's maximum, or else a capacity
    after: Dim  # the run


@dataclass(frozen=True)
class StateTensor:
    input: str
    output: str
    dtype: DType  # as it is stored
    shape: Shape  # in memory, with all its room
    axis: int | None = None  # that it grows along
    length: int | None = None  # a position in `State.lengths`
    in_place: bool = False  # whether a run writes only its new rows

    def with_length(self, shape: Sequence[int], length: Any) -> tuple[Any, ...]:
        return tuple(length if axis == self.axis else size for axis, size in enumerate(shape))


@dataclass(frozen=True)
class StateCondition:
    holds: Dim  # 1 or 0, in terms of the lengths
    message: str


class Slot(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class State:
    tensors: list[StateTensor] = field(default_factory=list)
    lengths: list[StateLength] = field(default_factory=list)
    conditions: list[StateCondition] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tensors)

    @property
    def capacities(self) -> frozenset[Symbol]:
        return sym.symbols_in(*(length.room for length in self.lengths))

    def name_of(self, slot: int) -> str:
        names = [x.input for x in self.tensors] + [f"length {x.symbol}" for x in self.lengths]
        return names[slot]

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in self.slots(sizes))

    def slots(self, sizes: Mapping[str, int]) -> tuple[Slot, ...]:
        """What a context holds: the tensors, and then each length as a scalar."""
        tensors = (
            Slot(x.dtype, tuple(sym.evaluate(dim, sizes) for dim in x.shape)) for x in self.tensors
        )
        return *tensors, *[Slot(dtypes.INT64, ())] * len(self.lengths)
