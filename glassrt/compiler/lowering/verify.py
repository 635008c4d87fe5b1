"""Checks a finished plan for the faults that show only rarely on a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from glassrt.plan.order import ancestry
from glassrt.plan.plan import Kernel, KernelStep, LoopStep, Place, Plan, Step
from glassrt.support.errors import BuildError

# Any access but a load of a weight, and any way out.
_TOO_EARLY = re.compile(r"\.load\((?!weight)|\.store\(|atomic_|report_overflow|\breturn\b")
_HEEDS_STATUS = re.compile(r"load\(state\) != 0|atomic_add\(state, 0|\bstate\[")


def verify_plan(plan: Plan, sizes: Mapping[str, int]) -> None:
    for kernel in plan.kernels:
        _check_wait(kernel)
    _check_arena(plan, sizes)
    _check_branches(plan, sizes)


def _check_wait(kernel: Kernel) -> None:
    """Until it has waited, a kernel runs beside the ones before it."""
    before, wait, _ = kernel.source.rpartition("\ndef ")[2].partition("\n    gdc_wait()\n")
    if kernel.language == "cuda":  # its text does not show the order in which its parts run
        before, wait = "", kernel.source.partition("griddepcontrol.wait")[1]
    if kernel.dependent_launch and (not wait or _TOO_EARLY.search(before)):
        raise BuildError(f"a bug in the {kernel.name} template: it acts before its wait")


def _check_branches(plan: Plan, sizes: Mapping[str, int]) -> None:
    """Of two steps that may run at the same time, neither may write where the other has a part."""
    if all(step.waits is None for step in plan.steps):
        return
    after = ancestry([step.waits for step in plan.steps])
    beside = ~(after | after.T | np.eye(len(after), dtype=bool))
    positions = np.flatnonzero(beside.any(axis=1))
    steps = [plan.steps[position] for position in positions]
    uses, writes = np.zeros((2, len(steps), len(plan.buffers)), np.float32)
    for row, step in enumerate(steps):
        if not isinstance(step, KernelStep) or not _can_have_company(plan, step):
            raise BuildError(f'a bug in the order of steps: "{step.name}" has to run alone')
        own = [*step.reads, *step.writes, *(n for x in step.variants for n in x.buffers)]
        uses[row, own] = 1
        writes[row, [n for n in own if n in step.writes or _holds_counters(plan, n)]] = 1

    starts, ends = np.zeros((2, len(plan.buffers)), np.int64)
    for number, start in plan.arena_layout(sizes)[0].items():
        starts[number], ends[number] = start, start + plan.buffers[number].nbytes(sizes)
    overlap = np.maximum.outer(starts, starts) < np.minimum.outer(ends, ends)
    np.fill_diagonal(overlap, True)
    clashes = (writes @ overlap @ uses.T > 0) & beside[np.ix_(positions, positions)]
    for first, second in np.argwhere(clashes)[:1]:
        names = f'"{steps[first].name}" writes what "{steps[second].name}" uses'
        raise BuildError(f"a bug in the order of steps: {names}, and neither waits for the other")


def _holds_counters(plan: Plan, number: int) -> bool:
    return plan.buffers[number].place is Place.COUNTERS


def _can_have_company(plan: Plan, step: KernelStep) -> bool:
    kernels = (plan.kernels[n] for variant in step.variants for n in variant.kernels)
    clears_status = plan.resets_status and step is plan.steps[0]
    return not (clears_status or any(_HEEDS_STATUS.search(x.source) for x in kernels))


def _check_arena(plan: Plan, sizes: Mapping[str, int]) -> None:
    """Plays the steps through: nothing may be read after another buffer was written over it."""
    starts, _ = plan.arena_layout(sizes)
    ends = {n: start + plan.buffers[n].nbytes(sizes) for n, start in starts.items()}
    after_loop: dict[tuple[int, frozenset[int]], set[int]] = {}

    def play(steps: list[Step], intact: set[int]) -> set[int]:
        for step in steps:
            # A control step's own blocks do its writing.
            for new in (n for n in step.writes if n in starts and not step.blocks):
                clear = {
                    n for n in intact if max(starts[n], starts[new]) >= min(ends[n], ends[new])
                }
                intact = clear | {new}
            if any(n in starts and n not in intact for n in step.reads):
                raise BuildError(f'a bug in the arena: "{step.name}" reads an overwritten buffer')
            if isinstance(step, LoopStep):
                # Each level would double the work, were an outcome not remembered.
                if (key := (id(step), frozenset(intact))) not in after_loop:
                    after_loop[key] = play(step.body, play(step.body, intact))
                intact = after_loop[key]
            elif step.blocks:
                intact = set.intersection(*(play(block, intact) for block in step.blocks))
        return intact

    play(plan.steps, set())
