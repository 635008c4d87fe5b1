"""Chooses which tensors lie on the host, so that the rest fit the room on the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from glassrt.plan.packing import lifetimes, pack
from glassrt.plan.plan import KernelStep, Place, Plan, aligned
from glassrt.runtime.streaming.slabs import Slab, StepSlices

# Larger windows would only delay a step's first kernel, and its last copy.
_MOST_WINDOW_BYTES = 1 << 30
# Windows several times their least size spend little of their copies on halos. At 0, there
# are only the windows that a step cannot do without.
_SLACKS = (4, 1, 0)


@dataclass
class StepWindows:
    slabs: list[Slab]
    offsets: dict[int, tuple[int, int]]  # of each buffer's two windows, in the arena


@dataclass(eq=False)
class Placement:
    on_gpu: dict[int, int]  # each buffer's offset in the arena
    on_host: dict[int, int]
    gpu_bytes: int
    host_bytes: int
    streamed: dict[str, StepWindows]  # by the name of the step


class Placer:
    def __init__(self, plan: Plan, sizes: Mapping[str, int], staged: bool) -> None:
        """`staged`: the inputs and outputs need places too, as they are not the caller's."""
        lives, self._moments = lifetimes(plan.steps)
        last = max(0, len(self._moments) - 1)
        self._lives: dict[int, list[int]] = {}
        for number, buffer in enumerate(plan.buffers):
            if buffer.place is Place.ARENA and number in lives:
                self._lives[number] = lives[number]
            elif staged and buffer.place in (Place.INPUT, Place.OUTPUT):
                written = buffer.place is Place.OUTPUT and number in lives
                self._lives[number] = [lives[number][0] if written else 0, last]
        self.nbytes = {n: aligned(plan.buffers[n].nbytes(sizes)) for n in self._lives}
        self._slices: dict[int, StepSlices] = {}
        self.movable = {number for number, nbytes in self.nbytes.items() if nbytes}
        outermost = set(map(id, plan.steps))
        for moment, step in enumerate(self._moments):
            may_leave: set[int] = set()
            sliced = (
                isinstance(step, KernelStep) and step.variant_for(sizes, streaming=True).slicing
            )
            if isinstance(step, KernelStep) and sliced and id(step) in outermost:
                self._slices[moment] = StepSlices(plan, step, sizes)
                may_leave = self._slices[moment].may_leave
            self.movable -= {*step.reads, *step.writes} - may_leave

    def place(self, room: int) -> Placement:
        """If nothing fits the room, the placement that comes nearest."""
        for slack in _SLACKS:
            evicted = self._evict(room, slack)
            if self._packed(evicted, slack)[1] <= room:
                for number in evicted[::-1]:  # a later choice may have made room for an earlier one
                    fewer = [other for other in evicted if other != number]
                    evicted = fewer if self._packed(fewer, slack)[1] <= room else evicted
                return self._placement(evicted, slack, room)
        tried = (evicted[:count] for count in range(len(evicted) + 1))
        return self._placement(min(tried, key=lambda some: self._packed(some, 0)[1]), 0, room)

    def _evict(self, room: int, slack: int) -> list[int]:
        """The order does not depend on the room, so more room never fails where less did."""
        evicted: list[int] = []
        while self._packed(evicted, slack)[1] > room and (rest := self.movable - set(evicted)):
            load = np.zeros(len(self._moments) + 1, np.int64)
            nbytes, lives = self._needs(evicted, slack)
            for number, (first, last) in lives.items():
                load[first : last + 1] += nbytes[number]
            # At the fullest moment, the largest tensor; of equal ones, the one that lives longest.
            ranks = {
                n: (load[first : last + 1].max(), nbytes[n], last - first, n)
                for n, (first, last) in lives.items()
                if n in rest
            }
            evicted.append(max(ranks, key=ranks.__getitem__))
        return evicted

    def _needs(self, evicted: list[int], slack: int) -> tuple[dict[int, int], dict[int, list[int]]]:
        """What the GPU holds. The windows of moment m go by the number ~m."""
        lives = {n: life for n, life in self._lives.items() if n not in evicted}
        nbytes = {number: self.nbytes[number] for number in lives}
        for moment, slices in self._slices.items():
            windowed = evicted if slack else slices.need_windows.intersection(evicted)
            if least := slices.least_room(windowed):
                nbytes[~moment] = max(least, min(least * slack, _MOST_WINDOW_BYTES))
                lives[~moment] = [moment, moment]
        return nbytes, lives

    def _packed(self, evicted: list[int], slack: int) -> tuple[dict[int, int], int]:
        nbytes, lives = self._needs(evicted, slack)
        offsets = pack(nbytes, lives)
        return offsets, _end(offsets, nbytes)

    def _placement(self, evicted: list[int], slack: int, room: int) -> Placement:
        offsets, total = self._packed(evicted, slack)
        on_gpu = {number: offset for number, offset in offsets.items() if number >= 0}
        top, streamed = max(room, total), {}
        for moment, slices in self._slices.items():
            if slices.may_leave.isdisjoint(evicted):
                continue
            start, gap = self._largest_gap(on_gpu, moment, top)
            wanted = max(_MOST_WINDOW_BYTES, slices.least_room(evicted))
            window_sizes = slices.window_sizes(evicted, min(gap, wanted))
            slabs, places = slices.slabs(window_sizes), {}
            for number in window_sizes:
                spans = [slab.windows[number] for slab in slabs if number in slab.windows]
                widest = aligned(max((span.end - span.start for span in spans), default=0))
                places[number] = start, start + widest
                start += 2 * widest
                total = max(total, start)
            streamed[self._moments[moment].name] = StepWindows(slabs, places)
        on_host = pack({number: self.nbytes[number] for number in evicted}, self._lives)
        return Placement(on_gpu, on_host, total, _end(on_host, self.nbytes), streamed)

    def _largest_gap(self, on_gpu: Mapping[int, int], moment: int, top: int) -> tuple[int, int]:
        alive = [n for n in on_gpu if self._lives[n][0] <= moment <= self._lives[n][1]]
        taken = sorted((on_gpu[n], on_gpu[n] + self.nbytes[n]) for n in alive if self.nbytes[n])
        gaps = zip([0, *(end for _, end in taken)], [*(start for start, _ in taken), top])
        return max(((start, end - start) for start, end in gaps), key=lambda gap: gap[1])


def _end(offsets: Mapping[int, int], nbytes: Mapping[int, int]) -> int:
    return max((offset + nbytes[number] for number, offset in offsets.items()), default=0)
