"""Cuts a step into slabs, each of which needs only a window on the tensors that lie on the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.footprints import footprint, thin_slices
from glassrt.plan.plan import ALIGNMENT, KernelStep, Plan, aligned

# A window that is a larger part of its tensor would save nothing, since there are two.
_LARGEST_SHARE = 0.4
# Slabs must be thick enough that, halos included, a tensor is copied at most this many times.
_MOST_COPIES = 2.5
# A kernel may read this much again and again from the host. Beyond it, a run would seem to hang.
_MOST_REREAD = 1 << 20
_THICKNESSES = sorted({int(1.4**power) for power in range(24)})  # in slices


class Span(NamedTuple):
    """Bytes of a buffer."""

    start: int
    end: int


class Slab(NamedTuple):
    first_tile: int
    end_tile: int
    windows: dict[int, Span]  # by buffer; the kernel goes to the host itself for the others


class _Reach:
    """The bytes of one buffer that each slice of a step touches."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray, written: bool) -> None:
        if written:  # nothing may go back to the host before it is whole
            starts, ends = np.minimum.accumulate(starts[::-1])[::-1], np.maximum.accumulate(ends)
        self.starts = starts // ALIGNMENT * ALIGNMENT
        self.ends = np.maximum(ends, self.starts)
        # A few slices may span two images. Those read from the host directly.
        self._quantile = 1 if written else 0.9
        self._known: dict[int, tuple[int, int]] = {}

    def window_and_traffic(self, thickness: int) -> tuple[int, int]:
        """If each slab had that many slices."""
        if thickness not in self._known:
            firsts = np.arange(0, len(self.starts), thickness)
            widths = np.maximum.reduceat(self.ends, firsts)
            widths -= np.minimum.reduceat(self.starts, firsts)
            window = aligned(int(np.quantile(widths, self._quantile, method="higher")))
            self._known[thickness] = window, int(np.minimum(widths, window).sum())
        return self._known[thickness]

    def least_thickness(self, nbytes: int) -> int | None:
        """None if no window pays."""
        for thickness in _THICKNESSES:
            window, traffic = self.window_and_traffic(thickness)
            if window > nbytes * _LARGEST_SHARE:
                break
            if traffic <= nbytes * _MOST_COPIES:
                return thickness
        return None


class StepSlices:
    """What thin slices of a step touch. A slab is a run of them."""

    def __init__(self, plan: Plan, step: KernelStep, sizes: Mapping[str, int]) -> None:
        slicing = step.variant_for(sizes, streaming=True).slicing
        assert slicing is not None
        self._cuts = thin_slices(max(0, sym.evaluate(slicing.tiles, sizes)))
        self._reaches: dict[int, _Reach] = {}
        self._thickness: dict[int, int] = {}  # of the buffers that can have windows
        self.may_leave: set[int] = set()  # the GPU, as far as this step goes
        self.need_windows: set[int] = set()  # the others can be used where they lie, more slowly
        for access in slicing.accesses:
            number, buffer = access.buffer, plan.buffers[access.buffer]
            nbytes, itemsize = buffer.nbytes(sizes), buffer.dtype.itemsize
            first, end = footprint(slicing, access, self._cuts, sizes, nbytes // itemsize)
            self._reaches[number] = _Reach(first * itemsize, end * itemsize, number in step.writes)
            if thickness := self._reaches[number].least_thickness(nbytes):
                self._thickness[number] = thickness
            if access.repeated and nbytes > _MOST_REREAD:
                self.need_windows.add(number)
            if thickness or number not in self.need_windows:
                self.may_leave.add(number)

    def least_room(self, on_host: Iterable[int]) -> int:
        """For two sets of windows: one is copied while the other is in use."""
        return 2 * sum(self._least_windows(on_host).values())

    def _least_windows(self, on_host: Iterable[int]) -> dict[int, int]:
        numbers = [number for number in on_host if number in self._thickness]
        thickness = max(map(self._thickness.__getitem__, numbers), default=1)
        windows = {n: self._reaches[n].window_and_traffic(thickness)[0] for n in numbers}
        return {number: nbytes for number, nbytes in windows.items() if nbytes}

    def window_sizes(self, on_host: Iterable[int], room: int) -> dict[int, int]:
        least = self._least_windows(on_host)
        while (total := self.least_room(least)) > room:
            del least[max(least.keys() - self.need_windows, key=least.__getitem__)]
            least = self._least_windows(least)
        return {n: nbytes * room // total // ALIGNMENT * ALIGNMENT for n, nbytes in least.items()}

    def slabs(self, window_sizes: Mapping[int, int]) -> list[Slab]:
        slabs, first, count = [], 0, len(self._cuts) - 1
        while first < count:
            length, hulls = count - first, {}
            for number, most in window_sizes.items():
                starts = np.minimum.accumulate(self._reaches[number].starts[first:])
                ends = np.maximum.accumulate(self._reaches[number].ends[first:])
                fitting = int(np.searchsorted(ends - starts, most, "right"))
                length = min(length, max(1, fitting))
                if fitting:
                    hulls[number] = starts, ends
            windows = {n: Span(*(int(end[length - 1]) for end in h)) for n, h in hulls.items()}
            slabs.append(Slab(int(self._cuts[first]), int(self._cuts[first + length]), windows))
            first += length
        return slabs
