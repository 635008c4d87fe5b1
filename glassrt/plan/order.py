"""Which steps of a list end before which others start."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glassrt.plan.plan import Step


def ancestry(waits: Sequence[Sequence[int] | None]) -> np.ndarray:
    """Element [i, j] says that step i waits for step j, directly or through others."""
    after = np.zeros((len(waits), len(waits)), bool)
    for position, own in enumerate(waits):
        after[position, :position] = own is None
        for other in own or ():
            after[position] |= after[other]
            after[position, other] = True
    return after


def direct_waits(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the positions of those that it waits for, with None spelled out."""
    found: list[list[int]] = []
    unawaited: set[int] = set()
    for position, step in enumerate(steps):
        found.append(sorted(unawaited if step.waits is None else step.waits))
        unawaited = unawaited.difference(found[-1]) | {position}
    return found
