"""Checks a finished plan for the two faults that show only rarely on a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping

from glassrt.plan.plan import Kernel, LoopStep, Plan, Step
from glassrt.support.errors import BuildError

# Any access but a load of a weight, and any way out.
_TOO_EARLY = re.compile(r"\.load\((?!weight)|\.store\(|atomic_|report_overflow|\breturn\b")


def verify_plan(plan: Plan, sizes: Mapping[str, int]) -> None:
    for kernel in plan.kernels:
        _check_wait(kernel)
    _check_arena(plan, sizes)


def _check_wait(kernel: Kernel) -> None:
    """Until it has waited, a kernel runs beside the ones before it."""
    before, wait, _ = kernel.source.rpartition("\ndef ")[2].partition("\n    gdc_wait()\n")
    if kernel.language == "cuda":  # its text does not show the order in which its parts run
        before, wait = "", kernel.source.partition("griddepcontrol.wait")[1]
    if kernel.dependent_launch and (not wait or _TOO_EARLY.search(before)):
        raise BuildError(f"a bug in the {kernel.name} template: it acts before its wait")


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
