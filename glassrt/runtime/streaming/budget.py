"""Shares a memory limit out, and says what would be needed when nothing fits it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from glassrt import symbolic as sym
from glassrt.plan.plan import KernelStep, Place, Plan, walk
from glassrt.runtime.streaming.placement import Placement, Placer
from glassrt.support.errors import OutOfMemoryError
from glassrt.support.units import in_units

# An eighth of a limit, up to this, is left for CUDA's context, code and graphs, and for staging.
_MOST_SPARE = 1280 << 20
_MOST_STAGED = 256 << 20


@dataclass(frozen=True)
class Budget:
    total: int
    taken: int  # by the weights, and by what else the arena cannot use
    is_limit: bool = True  # or what the GPU has free

    @classmethod
    def under_limit(cls, plan: Plan, limit: int, staged_bytes: int = 0) -> Budget:
        kept = plan.signature.state.nbytes(plan.signature.largest_sizes())
        return cls(limit, plan.weight_bytes + kept + max(0, staged_bytes - most_staged(limit)))

    @property
    def room(self) -> int:
        """For the arena."""
        return self.total - self.taken - _spare(self.total) * self.is_limit

    def total_for(self, arena_bytes: int) -> int:
        """The least total that would leave that much room."""
        nbytes = self.taken + arena_bytes
        return nbytes + min(-(-nbytes // 7), _MOST_SPARE) * self.is_limit


def most_staged(limit: int) -> int:
    return min(_spare(limit) // 2, _MOST_STAGED)


def _spare(limit: int) -> int:
    return min(limit // 8, _MOST_SPARE)


def can_fit(plan: Plan, limit: int) -> bool:
    """At the top of its profile, with host arrays for inputs and outputs."""
    room = Budget.under_limit(plan, limit).room
    return Placer(plan, plan.signature.largest_sizes(), staged=True).place(room).gpu_bytes <= room


def place_within(
    plan: Plan, sizes: Mapping[str, int], budget: Budget, staged: bool, host_room: float = math.inf
) -> Placement:
    placer = Placer(plan, sizes, staged)
    placement = placer.place(budget.room)
    if placement.gpu_bytes <= budget.room and placement.host_bytes <= host_room:
        return placement
    shapes = ", ".join(f'"{s.name}" {list(s.shape_at(dict(sizes)))}' for s in plan.signature.inputs)
    needed = budget.total_for(placement.gpu_bytes)
    problem = f"the GPU has {budget.total:,} bytes free for them"
    if needed <= budget.total:
        problem = f"the host has {in_units(int(host_room))} available"
    elif budget.is_limit:
        problem = f"the memory limit is {in_units(budget.total)}"
    largest = sorted(placer.nbytes, key=lambda number: -placer.nbytes[number])[:5]
    lines = [
        f"out of memory: inputs {shapes} need {needed:,} bytes of GPU memory "
        f"({in_units(needed)}, of which {in_units(plan.weight_bytes)} are weights) and "
        f"{placement.host_bytes:,} bytes of pinned host memory ({in_units(placement.host_bytes)}), "
        f"but {problem}. The largest tensors:",
        *(
            f"  {_tensor(plan, number, sizes)}"
            + (", cannot be streamed" if number not in placer.movable else "")
            for number in largest
        ),
    ]
    steps = (step for step in plan.steps if isinstance(step, KernelStep) and not step.plugin)
    if not budget.is_limit and not all(step.variants[-1].slicing for step in steps):
        lines.append("An engine that is built with a memory_limit can stream smaller tensors too.")
    raise OutOfMemoryError("\n".join(lines))


def _tensor(plan: Plan, number: int, sizes: Mapping[str, int]) -> str:
    buffer = plan.buffers[number]
    if buffer.place is Place.ARENA:
        step = next(step for step in walk(plan.steps) if number in step.writes)
        name = f'from node "{step.nodes[-1]}"' if step.nodes else f'from step "{step.name}"'
    else:
        specs = plan.signature.inputs if buffer.place is Place.INPUT else plan.signature.outputs
        name = f'{buffer.place} "{specs[buffer.position].name}"'
    shape = [sym.evaluate(sym.upper_bound(dim), sizes) for dim in buffer.shape or [buffer.count]]
    return f"{in_units(buffer.nbytes(sizes))}: {buffer.dtype}{shape}, {name}"


def available_host_bytes() -> float:
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        return int(fields["MemAvailable"].split()[0]) << 10
    except (OSError, KeyError, ValueError):  # pinning will then say so itself
        return math.inf
