"""Gives each step its guarded variants: the best kernel for small, typical and large sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from glassrt import symbolic as sym
from glassrt.compiler.codegen.generate import WIDE_LABEL, Candidate, generate
from glassrt.compiler.codegen.template import Tactic, size_at
from glassrt.compiler.codegen.writer import FaultStatus, Scratch
from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.ir import Value
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import KernelStep, Plan, Trial, walk
from glassrt.plan.signature import Signature, Sizes
from glassrt.symbolic import Dim

# A point nearer than this to the typical one, in work, gets no variant of its own.
_DISTINCT_WORK = 1.5
# Without a memory limit, steps whose tensors cannot have this many elements are never streamed.
_LARGE_TENSOR = 1 << 26


@dataclass(eq=False)
class Contest:
    """The choice of a kernel for one step at one set of sizes. Equal steps share it."""

    step: OpenStep
    point: str
    sizes: Sizes
    tactics: list[Tactic]
    make: Callable[[Tactic], Candidate | None]  # None if the tactic cannot serve here
    timed: bool = True
    winner: Candidate | None = None
    trials: list[Trial] = field(default_factory=list)

    def candidates(self, count: int, skip: int = 0) -> list[Candidate]:
        return list(
            itertools.islice(filter(None, map(self.make, self.tactics)), skip, skip + count)
        )


# Sets each contest's winner.
Judge: TypeAlias = Callable[[Sequence[Contest]], None]


def first_candidate_wins(contests: Sequence[Contest]) -> None:
    for contest in contests:
        (contest.winner,) = contest.candidates(1)


def preferring_choices_of(previous: Plan, judge: Judge) -> Judge:
    """Puts the tactic that the same step had before first, and keeps the trials behind it."""
    steps = {step.name: step for step in walk(previous.steps) if isinstance(step, KernelStep)}

    def prefer(contests: Sequence[Contest]) -> None:
        for contest in contests:
            if old := steps.get(contest.step.step.name):
                label = old.variant_for(contest.sizes).tactic.removesuffix(WIDE_LABEL)
                contest.tactics.sort(key=lambda tactic: str(tactic) != label)
                contest.trials = [trial for trial in old.trials if trial.point == contest.point]
        judge(contests)

    return prefer


def choose_variants(builder: PlanBuilder, judge: Judge, options: BuildOptions) -> None:
    chooser = _Chooser(builder, options)
    points = _tuning_points(builder.plan.signature)
    entries = {step: chooser.contests_for(step, points) for step in builder.open_steps}
    # Only writing the kernels shows whether any can report a fault.
    changed = builder.let_steps_reset_status()
    chooser.drop_contests_of(changed)
    for step, contests in entries.items():
        if any(contest.step in changed for contest in contests):
            entries[step] = chooser.contests_for(step, points)
    judge(chooser.take_new_contests())

    fallbacks = {}
    for step, contests in entries.items():
        last = contests[-1].winner
        if last is not None and last.guard:
            fallbacks[step] = chooser.fallback_for(step, contests[-1])
    judge(chooser.take_new_contests())

    for step, contests in entries.items():
        step.step.trials = [trial for contest in contests for trial in contest.trials]
        chooser.add_variants(step, contests, fallbacks.get(step))


def _tuning_points(signature: Signature) -> dict[str, Sizes]:
    typical = signature.typical_sizes()
    low, high = dict(typical), dict(typical)
    for symbol in signature.shape_symbols:
        if isinstance(symbol.high, int):
            low[symbol.key], high[symbol.key] = (
                max(symbol.low or 0, min(1, symbol.hint)),
                symbol.high,
            )
    return {"low": low, "opt": typical, "high": high}


class _Chooser:
    def __init__(self, builder: PlanBuilder, options: BuildOptions) -> None:
        self.builder = builder
        self.options = options
        self._contests: dict[Hashable, Contest] = {}
        self._new: list[Contest] = []

    def take_new_contests(self) -> list[Contest]:
        new, self._new = self._new, []
        return new

    def drop_contests_of(self, steps: Sequence[OpenStep]) -> None:
        self._contests = {key: c for key, c in self._contests.items() if c.step not in steps}
        self._new = [contest for contest in self._new if contest.step not in steps]

    def contests_for(self, step: OpenStep, points: dict[str, Sizes]) -> list[Contest]:
        work = {name: size_at(step.template.work(), sizes) for name, sizes in points.items()}
        wanted = {
            "low": work["low"] * _DISTINCT_WORK < work["opt"],
            "opt": True,
            "high": work["opt"] * _DISTINCT_WORK < work["high"],
        }
        return [self._contest(step, name, sizes) for name, sizes in points.items() if wanted[name]]

    def fallback_for(self, step: OpenStep, last: Contest) -> Contest:
        """For whatever the guards of the tuned variants leave over."""
        assert last.winner is not None

        guarded: set[Hashable] = set()

        def make(tactic: Tactic) -> Candidate | None:
            if tactic.family in guarded:
                return None
            options = (self._generate(step, tactic, wide) for wide in (False, True))
            if (candidate := next((c for c in options if not c.guard), None)) is None:
                guarded.add(tactic.family)
            return candidate

        key = ("fallback", last)
        if key not in self._contests:
            tactics = [last.winner.tactic, *last.tactics]
            self._add(key, Contest(step, last.point, last.sizes, tactics, make, timed=False))
        return self._contests[key]

    def add_variants(
        self, step: OpenStep, contests: list[Contest], fallback: Contest | None
    ) -> None:
        work = step.template.work()
        for contest, following in itertools.zip_longest(contests, contests[1:]):
            candidate = self._own_copy(step, contest)
            guard = list(candidate.guard)
            if following is not None:
                if following.winner and following.winner.label == candidate.label:
                    continue
                middle = math.isqrt(size_at(work, contest.sizes) * size_at(work, following.sizes))
                guard.append(middle - work)
            self.builder.add_variant(step, candidate, guard)
        if fallback is not None:
            self.builder.add_variant(step, self._own_copy(step, fallback), [])

    def _own_copy(self, step: OpenStep, contest: Contest) -> Candidate:
        """The winner, with this step's tensors as its arguments."""
        assert contest.winner is not None
        if contest.step is step:
            return contest.winner
        candidate = self._generate(step, contest.winner.tactic, contest.winner.wide)
        if candidate.kernel.source != contest.winner.kernel.source:
            raise AssertionError(f"{step.step.name} shares a contest but not its kernel")
        candidate.kernel = contest.winner.kernel
        return candidate

    def _generate(self, step: OpenStep, tactic: Tactic, wide: bool) -> Candidate:
        template, options = step.template, self.options
        tensors = (x for x in template.group.reads + template.group.stores if x.array is None)
        large = any(sym.span(x.size)[1] >= _LARGE_TENSOR for x in tensors)
        sliced = template.can_be_sliced and (large or options.memory_limit is not None)
        return generate(template, tactic, self.builder, wide or options.force_64bit_indices, sliced)

    def _contest(self, step: OpenStep, point: str, sizes: Sizes) -> Contest:
        def make(tactic: Tactic) -> Candidate | None:
            options = (self._generate(step, tactic, wide) for wide in (False, True))
            return next(
                (c for c in options if all(sym.evaluate(g, sizes) >= 0 for g in c.guard)), None
            )

        tactics = step.template.tactics(sizes)
        sample = self._generate(step, step.template.sample_of(tactics), wide=False)
        key = (
            point,
            sample.kernel.source,
            *sample.kernel.parameters,
            *_extents(sample, step),
            *tactics,
        )
        if key not in self._contests:
            requirements = self.builder.plan.signature.requirements
            valid = all(sym.evaluate(r.left - r.right, sizes) == 0 for r in requirements)
            self._add(key, Contest(step, point, sizes, tactics, make, timed=valid))
        return self._contests[key]

    def _add(self, key: Hashable, contest: Contest) -> None:
        self._contests[key] = contest
        self._new.append(contest)


def _extents(candidate: Candidate, step: OpenStep) -> list[Hashable]:
    """With the source, all that a kernel's code and its time depend on."""
    extents: list[Hashable] = [candidate.grid, step.template.group.shape]
    for argument in candidate.arguments:
        if isinstance(argument, Value):
            extents.append(argument.shape)
        elif not isinstance(argument, Scratch | FaultStatus):
            dim: Dim = argument
            extents.append(dim)
    return extents
