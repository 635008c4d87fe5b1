"""Decides for each set of sizes whether a context has to stream, and holds its host memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from glassrt.plan.plan import Plan
from glassrt.plan.signature import Sizes
from glassrt.runtime.device import Arena, Device, HostMemory
from glassrt.runtime.streaming.budget import (
    Budget,
    available_host_bytes,
    most_staged,
    place_within,
)
from glassrt.runtime.streaming.layout import Layout
from glassrt.runtime.streaming.placement import Placement
from glassrt.support.errors import notice
from glassrt.support.units import in_units

_LEFT_FREE = 128 << 20  # for graphs, and for what the driver allocates at a launch
_MOST_REMEMBERED = 256


class Streamer:
    def __init__(self, plan: Plan, device: Device, arenas: list[Arena], limit: int | None) -> None:
        """`arenas` are the one for steps, and the one for staging."""
        self._plan, self._device, self._arenas, self._limit = plan, device, arenas, limit
        self._placements: dict[Hashable, Placement | None] = {}
        self._host: HostMemory | None = None
        self.before_moving: Callable[[], object] = lambda: None  # the host memory

    def close(self) -> None:
        self._host = None

    def layout(self, sizes: Sizes, staging_bytes: int | None) -> Layout | None:
        """None if the plan fits as it is. Without `staging_bytes`, the caller has the arrays."""
        key = staging_bytes, *sizes.values()
        if key in self._placements:
            return self._lay_out(sizes, self._placements[key])
        wanted = self._plan.arena_layout(sizes)[1], staging_bytes or 0
        placement = None if self.fits(*wanted) else self._place(sizes, staging_bytes is not None)
        layout = self._lay_out(sizes, placement)
        # Free memory may yet shrink before a plan that just fits has taken it.
        if placement or not self._growth(*wanted):
            if len(self._placements) >= _MOST_REMEMBERED:
                del self._placements[next(iter(self._placements))]
            self._placements[key] = placement
        return layout

    def fits(self, arena_bytes: int, staging_bytes: int) -> bool:
        if self._limit:
            return arena_bytes <= self._budget().room and staging_bytes <= most_staged(self._limit)
        growth = self._growth(arena_bytes, staging_bytes)
        return not growth or growth <= self._device.free_bytes()

    def _growth(self, *wanted: int) -> int:
        return sum(max(0, n - arena.reserved_bytes) for n, arena in zip(wanted, self._arenas))

    def _budget(self) -> Budget:
        steps, staging = (arena.reserved_bytes for arena in self._arenas)
        if self._limit:
            return Budget.under_limit(self._plan, self._limit, staging)
        free, weights = self._device.free_bytes(), self._plan.weight_bytes
        return Budget(weights + steps + free - min(_LEFT_FREE, free // 8), weights, is_limit=False)

    def _place(self, sizes: Sizes, staged: bool) -> Placement:
        budget = self._budget()
        host_room = available_host_bytes() + (self._host.nbytes if self._host else 0)
        placement = place_within(self._plan, sizes, budget, staged, host_room)
        if placement.on_host:
            notice(
                f"to stay within {in_units(budget.total)} of GPU memory, {len(placement.streamed)} "
                f"steps run in slabs, from {in_units(placement.host_bytes)} of pinned host memory"
            )
        return placement

    def _lay_out(self, sizes: Sizes, placement: Placement | None) -> Layout | None:
        if placement is None:
            return None
        if placement.host_bytes > (self._host.nbytes if self._host else 0):
            self.before_moving()
            self._host = None
            self._host = self._device.pin(placement.host_bytes)
        arena = self._arenas[0].reserve(placement.gpu_bytes)
        return Layout(self._plan, sizes, placement, arena, self._host)
