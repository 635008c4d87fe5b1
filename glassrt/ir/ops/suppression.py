"""Greedy suppression of overlapping boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.ir.apply import apply
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import copy
from glassrt.support import dtypes
from glassrt.symbolic import Dim


@dataclass(frozen=True)
class Suppress(Op):
    """Goes through each row's boxes in order, and keeps each that no kept one overlaps too much.

    Operands: -1 in the result's shape, corners [rows, 4, n] (two lower, then two upper
    coordinates), how many boxes of each row are candidates, and the largest intersection over union
    to allow. The result has the positions of each row's first `limit` kept boxes, -1 after them,
    and two more columns for the kernel's own use.

    Corners [rows, 5, n] also give each box a class, and only boxes of one class are compared.
    """

    role = Role.OPAQUE
    in_place = True
    limit: Dim
    margin: int = 0  # added to a box's sides, as where it includes its last row and column
    shared_margin: int = 0  # added to an intersection's sides; as in Caffe, also to an empty one's

    def infer(self, empty: Value, corners: Value, counts: Value, threshold: Value) -> TensorType:
        return empty.type

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        empty, corners, counts, threshold = arrays
        limit: Any = self.limit
        kept = empty.copy()
        for boxes, count, places in zip(corners, counts, kept):
            low, high, alive = boxes[:2], boxes[2:4], np.arange(count)
            areas = (high - low + self.margin).prod(0)
            for place in range(limit):
                if not alive.size:
                    break
                places[place], best, alive = alive[0], alive[:1], alive[1:]
                ends = np.minimum(high[:, alive], high[:, best])
                sides = ends - np.maximum(low[:, alive], low[:, best])
                shared = (np.where((sides < 0).any(0), 0, sides) + self.shared_margin).prod(0)
                overlaps = shared / (areas[alive] + areas[best] - shared) > threshold
                alive = alive[~(overlaps & (boxes[4:, alive] == boxes[4:, best]).all(0))]
        return kept


def suppress(op: Suppress, corners: Value, counts: Value, threshold: Value) -> Value:
    """The positions, [rows, limit]."""
    empty = views.full([corners.shape[0], op.limit + 2], -1, dtypes.INT64)
    return views.slice_axis(apply(op, empty, copy(corners), counts, threshold), 1, 0, op.limit)
