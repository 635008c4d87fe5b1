"""Where a kernel holds the elements of a value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import Value
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within


@dataclass(frozen=True)
class Lanes:
    """Some positions along the last axis of a group: from `first` to `end`, with regular gaps."""

    first: int
    end: int
    run: int = 1  # of every `period` positions, only this many count
    period: int = 1

    @staticmethod
    def of(chosen: np.ndarray) -> Lanes | None:
        """Those that are true, if they are regular. There must be one."""
        positions = np.flatnonzero(chosen)
        first, end = int(positions[0]), int(positions[-1]) + 1
        gaps = np.flatnonzero(np.diff(positions) > 1)
        if not gaps.size:
            return Lanes(first, end)
        run = int(gaps[0]) + 1
        lanes = Lanes(first, end, run, int(positions[run]) - first)
        return lanes if np.array_equal(lanes.contain(np.arange(len(chosen))), chosen) else None

    def contain(self, positions: np.ndarray) -> np.ndarray:
        inside = (self.first <= positions) & (positions < self.end)
        return inside & ((positions - self.first) % self.period < self.run)

    def conditions(self, position: Dim) -> tuple[Within, ...]:
        """What must hold, and is not sure to, for a position to be one of them."""
        found = []
        if not (sym.provably_le(self.first, position) and sym.provably_le(position + 1, self.end)):
            found.append(Within(position, self.first, self.end))
        if self.run < self.period:
            phase = sym.modulo(position + -self.first % self.period, self.period)
            found.append(Within(phase, 0, self.run))
        return tuple(found)


@dataclass(frozen=True, eq=False)
class Placement:
    """One element of a member for each position of the kernel.

    A member's placements together hold each of its elements once. Only a matmul's group has
    members with more than one, or with `lanes`.
    """

    index: Index  # in terms of the group's `origin`
    lanes: Lanes | None = None  # where it exists, if not everywhere
    # What it is computed from, for each operand that is a member. Of a concat, that is one piece.
    operands: Mapping[Value, Placement] = field(default_factory=dict)

    @property
    def has_gaps(self) -> bool:
        return self.lanes is not None and self.lanes.run < self.lanes.period

    def conditions(self, position: Index) -> tuple[Within, ...]:
        return self.lanes.conditions(position[-1]) if self.lanes else ()


Placements = tuple[Placement, ...]
