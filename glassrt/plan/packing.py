"""The buffers' lifetimes, and offsets at which buffers that are alive together do not overlap."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from glassrt.plan.plan import LoopStep, Step


def lifetimes(steps: list[Step]) -> tuple[dict[int, list[int]], list[Step]]:
    """The first and last moment at which each buffer is needed, and the step of each moment."""
    lives: dict[int, list[int]] = {}
    moments: list[Step] = []

    def touch(step: Step) -> None:
        for number in step.reads + step.writes:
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

    visit(steps)
    return lives, moments


def alive_together(lives: Iterable[Sequence[int]]) -> np.ndarray:
    first, last = np.array(list(lives), int).reshape(-1, 2).T
    return (first[:, None] <= last) & (first <= last[:, None])


def pack(
    nbytes: Mapping[int, int],
    lives: Mapping[int, Sequence[int]],
    together: np.ndarray | None = None,
) -> dict[int, int]:
    """The largest goes first, and each takes the lowest gap that it fits.

    `together` is in the order of `nbytes`. By default it is what the lives say.
    """
    if together is None:
        together = alive_together(lives[number] for number in nbytes)
    order = sorted(nbytes, key=lambda number: (-nbytes[number], number))
    rows = {number: row for row, number in enumerate(nbytes)}
    by_size = np.array([rows[number] for number in order], int)
    together = together[np.ix_(by_size, by_size)]
    offsets: list[int] = []
    for rank, number in enumerate(order):
        offset = 0
        for other in sorted(np.flatnonzero(together[rank, :rank]), key=offsets.__getitem__):
            if offset + nbytes[number] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + nbytes[order[other]])
        offsets.append(offset)
    return dict(zip(order, offsets))
