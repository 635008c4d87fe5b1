"""Writing at computed positions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt.ir.apply import apply
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.indexing import valid_positions


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of x after x[i, j, ...] = updates. The index tensors have one shape.

    Strictness is as for Gather; otherwise updates that fall outside are dropped.
    """

    role = Role.OPAQUE
    in_place = True
    strict: bool = True

    def infer(self, x: Value, updates: Value, *indices: Value) -> TensorType:
        return x.type

    def evaluate(self, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        inside = valid_positions(indices, x.shape, self.strict)
        result = x.copy()
        result[tuple(index[inside] for index in indices)] = updates[inside]
        return result

    def simplify(self, x: Value, updates: Value, *indices: Value) -> Value | None:
        return x if updates.size == 0 else None


def scatter(x: Value, updates: Value, *indices: Value, strict: bool = True) -> Value:
    positions = views.broadcast_together(*indices)
    updates = views.broadcast_to(updates, positions[0].shape + x.shape[len(indices) :])
    return apply(Scatter(strict), x, updates, *positions)
