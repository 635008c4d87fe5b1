"""Packs the intermediate buffers into one arena, largest first.

The packing is made for the typical sizes. What the plan keeps is only which buffer lies above
which, so the same order gives valid offsets at any size. A buffer takes another's place only if its
first step waits for all of the other's. That is safe under dependent launch too, because no kernel
touches the arena before its wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from glassrt.plan.order import ancestry
from glassrt.plan.packing import alive_together, lifetimes, pack
from glassrt.plan.plan import Place, Plan, aligned, walk

# Branches may add this share to the arena, or else these bytes if every size has a top.
_MOST_GROWTH = 0.25
_SMALL_GROWTH = 8 << 20


def plan_arena(plan: Plan, sizes: Mapping[str, int]) -> bool:
    """Whether the steps keep their waits. They lose them if branches need too much memory."""
    lives, moments = lifetimes(plan.steps)
    lives = {n: life for n, life in lives.items() if plan.buffers[n].place is Place.ARENA}
    for number, (_, last) in lives.items():
        moments[last].frees.append(number)
    in_order = alive_together(lives.values())
    _pack(plan, sizes, lives, in_order)
    if all(step.waits is None for step in plan.steps):
        return True

    signature = plan.signature
    largest = signature.largest_sizes()
    bounded = all(isinstance(symbol.high, int) for symbol in signature.shape_symbols)
    least = plan.arena_layout(largest)[1]
    _pack(plan, sizes, lives, in_order | _unordered(plan, lives))
    if plan.arena_layout(largest)[1] - least <= max(_MOST_GROWTH * least, bounded * _SMALL_GROWTH):
        return True
    _pack(plan, sizes, lives, in_order)
    for step in plan.steps:
        step.waits = None
    return False


def _pack(
    plan: Plan, sizes: Mapping[str, int], lives: Mapping[int, list[int]], together: np.ndarray
) -> None:
    numbers = list(lives)
    offsets = pack(
        {n: aligned(max(1, plan.buffers[n].nbytes(sizes))) for n in lives}, lives, together
    )
    for number, row in zip(numbers, together):
        others = (numbers[other] for other in np.flatnonzero(row))
        plan.buffers[number].above = sorted(n for n in others if offsets[n] < offsets[number])
    plan.arena_order = sorted(numbers, key=lambda number: (offsets[number], number))


def _unordered(plan: Plan, lives: Mapping[int, list[int]]) -> np.ndarray:
    """The pairs of buffers of which neither is sure to be dead before the other is first used."""
    users = defaultdict(list)
    for position, outer in enumerate(plan.steps):
        for number in (n for step in walk([outer]) for n in step.reads + step.writes):
            users[number].append(position)
    after = ancestry([step.waits for step in plan.steps]) | np.eye(len(plan.steps), dtype=bool)
    first = after[[users[number][0] for number in lives]]
    dead_before = np.zeros((len(lives), len(lives)), bool)
    for row, number in zip(dead_before, lives):
        row[:] = first[:, users[number]].all(axis=1)
    return ~(dead_before | dead_before.T)
