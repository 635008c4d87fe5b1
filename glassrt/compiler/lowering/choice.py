"""What the autotuner is asked to decide."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from glassrt.compiler.codegen.candidate import WIDE_LABEL, Candidate
from glassrt.compiler.codegen.template import Tactic
from glassrt.compiler.lowering.steps import OpenStep
from glassrt.compiler.templates.normed_operand import NORMED_LABEL, NormedOperandTemplate
from glassrt.compiler.templates.windowed_operand import WINDOWS_LABEL, WindowedOperandTemplate
from glassrt.plan.plan import KernelStep, Plan, Trial, walk
from glassrt.plan.signature import Sizes


@dataclass(eq=False)
class Choice:
    """The choice of a candidate for one step at one set of sizes. Equal steps share it."""

    step: OpenStep
    plan: Plan
    point: str
    sizes: Sizes
    tactics: list[Tactic]
    make: Callable[[Tactic], Candidate | None]  # None if the tactic cannot serve here
    timed: bool = True
    uses: int = 0  # how many steps share it
    replaces: Choice | None = None  # if it also does the work of the step before
    winner: Candidate | None = None
    trials: list[Trial] = field(default_factory=list)
    # Calls of libraries. One that wins goes before `winner`, which runs where it cannot.
    calls: Callable[[], list[Candidate]] = list
    call: Candidate | None = None

    @property
    def is_searched(self) -> bool:
        """In a build that times anything."""
        return self.timed and len(self.tactics) > 1

    def candidates(self, count: int, skip: int = 0) -> list[Candidate]:
        return list(
            itertools.islice(filter(None, map(self.make, self.tactics)), skip, skip + count)
        )


# Sets the winner of each.
Choose: TypeAlias = Callable[[Sequence[Choice]], None]
# Hears of a choice ahead of `Choose`. Only a build that times its choices has one.
Expect: TypeAlias = Callable[[Choice], None]


def preferring_choices_of(previous: Plan, choose: Choose) -> Choose:
    """Puts the tactic that the same step had before first, and keeps the trials behind it."""
    steps = {step.name: step for step in walk(previous.steps) if isinstance(step, KernelStep)}
    steps = {name: step for name, step in steps.items() if not step.plugin}

    def prefer(choices: Sequence[Choice]) -> None:
        for choice in choices:
            if old := steps.get(choice.step.step.name):
                if (best := old.variant_for(choice.sizes)).calls_host:
                    choice.call = next((x for x in choice.calls() if x.label == best.tactic), None)
                normed = isinstance(choice.step.template, NormedOperandTemplate)
                windowed = isinstance(choice.step.template, WindowedOperandTemplate)
                kept = [x for x in old.variants if x.launches and not x.calls_host]
                kept = [x for x in kept if normed or NORMED_LABEL not in x.tactic]
                kept = [x for x in kept if windowed or WINDOWS_LABEL not in x.tactic]
                label = replace(old, variants=kept).variant_for(choice.sizes).tactic
                label = label.removesuffix(WINDOWS_LABEL).removesuffix(WIDE_LABEL)
                choice.tactics.sort(key=lambda tactic: str(tactic) != label)
                choice.trials = [trial for trial in old.trials if trial.point == choice.point]
        choose(choices)

    return prefer
