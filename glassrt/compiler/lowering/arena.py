"""Packs the intermediate buffers into one arena, largest first.

The packing is made for the typical sizes. What the plan keeps is only which buffer lies above
which, so the same order gives valid offsets at any size. Reuse follows list order, which is safe
under dependent launch because no kernel touches the arena before its wait.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from glassrt.plan.packing import alive_together, lifetimes, pack
from glassrt.plan.plan import Place, Plan, aligned


def plan_arena(plan: Plan, sizes: Mapping[str, int]) -> None:
    lives, moments = lifetimes(plan.steps)
    lives = {n: life for n, life in lives.items() if plan.buffers[n].place is Place.ARENA}
    for number, (_, last) in lives.items():
        moments[last].frees.append(number)
    offsets = pack({n: aligned(max(1, plan.buffers[n].nbytes(sizes))) for n in lives}, lives)
    numbers = list(lives)
    for number, together in zip(numbers, alive_together(lives.values())):
        others = (numbers[other] for other in np.flatnonzero(together))
        plan.buffers[number].above = sorted(n for n in others if offsets[n] < offsets[number])
    plan.arena_order = sorted(numbers, key=lambda number: (offsets[number], number))
