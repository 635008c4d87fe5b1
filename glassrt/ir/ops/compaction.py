"""The positions that a mask selects, and recognizing them when they come back as indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.value_numbering import value_number
from glassrt.support import dtypes
from glassrt.symbolic import Dim


@dataclass(frozen=True)
class Compact(Op):
    """result[slots[i]] = i. The slots count from 0 to `count` - 1, with -1 anywhere between."""

    role = Role.OPAQUE
    count: Dim

    def infer(self, slots: Value) -> TensorType:
        return TensorType(dtypes.INT64, (self.count,))

    def evaluate(self, slots: np.ndarray) -> np.ndarray:
        return np.flatnonzero(slots >= 0)


def unraveled(flat: Value, shape: Sequence[Dim]) -> list[Value]:
    """Flat positions as an index for each axis."""
    strides = [sym.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [flat / stride % size for stride, size in zip(strides, shape)]


def selection_behind(indices: Sequence[Value], shape: Sequence[Dim]) -> Value | None:
    """The Compact that the indices were unraveled from, as in PyTorch's x[mask].

    Such positions lie inside the shape, and none comes twice.
    """
    if not indices or not is_function(indices[-1], "mod"):
        return None
    flat = indices[-1].inputs[0]
    if not isinstance(flat.op, Compact) or flat.inputs[0].size != sym.product(shape):
        return None
    pairs = zip(indices, unraveled(flat, shape), strict=True)
    return flat if all(value_number(a) == value_number(b) for a, b in pairs) else None
