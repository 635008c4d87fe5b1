"""Packs the intermediate buffers into one arena, largest first.

The packing is made for the typical sizes. What the plan keeps is only which buffer lies above
which, so the same order gives valid offsets at any size. Reuse follows list order, which is safe
under dependent launch because no kernel touches the arena before its wait.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from glassrt.plan.plan import LoopStep, Place, Plan, Step, aligned


def plan_arena(plan: Plan, sizes: Mapping[str, int]) -> None:
    lives = _lifetimes(plan)
    nbytes = {number: aligned(max(1, plan.buffers[number].nbytes(sizes))) for number in lives}
    order = sorted(lives, key=lambda number: (-nbytes[number], number))
    first, last = np.array([lives[number] for number in order], int).reshape(-1, 2).T
    together = (first[:, None] <= last) & (first <= last[:, None])

    offsets: list[int] = []
    for rank, number in enumerate(order):
        offset = 0
        for other in sorted(np.flatnonzero(together[rank, :rank]), key=offsets.__getitem__):
            if offset + nbytes[number] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + nbytes[order[other]])
        offsets.append(offset)

    for rank, number in enumerate(order):
        lower = (
            other for other in np.flatnonzero(together[rank]) if offsets[other] < offsets[rank]
        )
        plan.buffers[number].above = sorted(order[other] for other in lower)
    plan.arena_order = [number for _, number in sorted(zip(offsets, order))]


def _lifetimes(plan: Plan) -> dict[int, list[int]]:
    """The first and last moment at which each arena buffer is needed. Also fills in `frees`."""
    lives: dict[int, list[int]] = {}
    moments: list[Step] = []

    def touch(step: Step) -> None:
        for number in step.reads + step.writes:
            if plan.buffers[number].place is Place.ARENA:
                lives.setdefault(number, [len(moments), 0])[1] = len(moments)
        moments.append(step)

    def visit(steps: list[Step]) -> None:
        for step in steps:
            start = len(moments)
            touch(step)
            for block in step.blocks:
                visit(block)
            if isinstance(step, LoopStep):  # the next trip reads them again
                for life in lives.values():
                    if life[0] <= start <= life[1]:
                        life[1] = len(moments)
            if step.blocks:
                touch(step)

    visit(plan.steps)
    for number, (_, last) in lives.items():
        moments[last].frees.append(number)
    return lives
