"""Greedy suppression of overlapping boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.support import dtypes
from glassrt.symbolic import Dim


@dataclass(frozen=True)
class Suppress(Op):
    """Goes through each row's boxes in order, and keeps each that no kept one overlaps too much.

    Operands: corners [rows, 4, n] (two lower, then two upper coordinates), how many boxes of each
    row are candidates, and the largest intersection over union to allow. The result has the
    positions of each row's first `limit` kept boxes, and -1 after them.

    Corners [rows, 5, n] also give each box a class, and only boxes of one class are compared.
    """

    role = Role.OPAQUE
    limit: Dim
    margin: int = 0  # added to a box's sides, as where it includes its last row and column
    shared_margin: int = 0  # added to an intersection's sides; as in Caffe, also to an empty one's

    def infer(self, corners: Value, counts: Value, threshold: Value) -> TensorType:
        return TensorType(dtypes.INT64, (corners.shape[0], self.limit))

    def evaluate(self, corners: np.ndarray, counts: np.ndarray, threshold: np.ndarray) -> Any:
        limit: Any = self.limit
        kept = np.full((len(corners), limit), -1, np.int64)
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
