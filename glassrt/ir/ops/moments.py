"""Sums and sums of squares for each channel of an image, gathered by the kernel that makes it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.support import dtypes

PIXELS_PER_SLOT = 128


@dataclass(frozen=True)
class PartialMoments(Op):
    """x[N, *space, C] gives [N, slots, 2, C]. Only the totals over the slots are defined.

    So each tactic shares the pixels out in its own way. In float64, the variance survives being
    taken as a difference of squares.
    """

    role = Role.OPAQUE
    name = "moments"

    def infer(self, x: Value) -> TensorType:
        slots = sym.ceildiv(sym.product(x.shape[1:-1]), PIXELS_PER_SLOT)
        return TensorType(dtypes.FLOAT64, (x.shape[0], slots, 2, x.shape[-1]))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        pixels = x.reshape(len(x), np.prod(x.shape[1:-1]), x.shape[-1])
        slots = np.zeros((len(x), -(-pixels.shape[1] // PIXELS_PER_SLOT), 2, x.shape[-1]))
        slots[:, :1, 0] = pixels.sum(1, np.float64, keepdims=True)
        slots[:, :1, 1] = np.einsum("npc,npc->nc", pixels, pixels, dtype=np.float64)[:, None]
        return slots
