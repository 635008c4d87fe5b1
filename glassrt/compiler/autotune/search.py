"""Which of a step's tactics are timed: the cost model's first few, then rounds around the best.

A round depends only on the step and on its earlier trials. The rest of the model decides how many
rounds there are, so models share the cached rounds of a step that they have in common.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from glassrt.compiler.autotune.finals import ranking
from glassrt.compiler.autotune.surrogate import Surrogate
from glassrt.compiler.autotune.tactic_workload import DISAGREES, TacticWorkload
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import size_at
from glassrt.compiler.fusion import Kind
from glassrt.compiler.lowering.choice import Choice
from glassrt.plan.plan import LoopStep, Trial, walk


class Effort(NamedTuple):
    """The counts are for a tensor-core step. Any other gets half, but at least three at first."""

    first: int  # candidates in the first round
    later: int  # in each further round
    most: int
    # The share of a whole run that a further candidate must be expected to save.
    least_gain: float


# By optimization level.
EFFORTS = (
    Effort(1, 0, 1, 1),
    Effort(4, 0, 4, 1),
    Effort(4, 3, 10, 1e-3),
    Effort(4, 3, 19, 2.5e-4),
    Effort(12, 6, 36, 2e-5),
    Effort(64, 0, 64, 0),
)
_CONSIDERED = 96  # of the cost model's order
_VOTERS = 14  # where candidates disagree
_SLAB_BYTES = 512 << 20  # well beyond any L2

# A rough time for a step, before any is measured. The rates are for each multiprocessor.
_LAUNCH_MICROSECONDS = 3
_BYTES_PER_MICROSECOND = 16e3
_MULTIPLY_ADDS_PER_MICROSECOND = 2e6
_TRIPS = 16  # of a loop


class Weight(NamedTuple):
    """How much a choice matters."""

    runs: int  # of its step, in one run of the model
    microseconds: float  # of those together
    model_microseconds: float

    @property
    def share(self) -> float:
        return self.microseconds / self.model_microseconds


def weights_of(choices: Sequence[Choice], hardware: Hardware) -> dict[Choice, Weight]:
    """Estimates, so that they do not depend on the order in which steps are timed."""
    if not choices:
        return {}
    plan = choices[0].plan
    loops = (step for step in walk(plan.steps) if isinstance(step, LoopStep))
    looped = {id(step) for loop in loops for step in walk([loop])}
    typical = plan.signature.typical_sizes()
    found, totals = {}, defaultdict[str, float](float)
    for choice in choices:
        work, amount = choice.step.step.work, choice.step.template.work()
        busy = 0.0
        if work:
            busy = work.moved_bytes / _BYTES_PER_MICROSECOND
            busy = max(busy, work.multiply_adds / _MULTIPLY_ADDS_PER_MICROSECOND)
            busy *= size_at(amount, choice.sizes) / size_at(amount, typical)
        runs = max(1, choice.uses) * (_TRIPS if id(choice.step.step) in looped else 1)
        found[choice] = runs, runs * (_LAUNCH_MICROSECONDS + busy / hardware.multiprocessors)
        totals[choice.point] += found[choice][1]
    wholes = {x: max(totals[x.point], totals[(x.replaces or x).point]) for x in choices}
    return {choice: Weight(*found[choice], wholes[choice]) for choice in choices}


def longest_first(choices: Sequence[Choice], weights: Mapping[Choice, Weight]) -> list[Choice]:
    """Steps that matter have the most rounds, and those of Triton's products compile slowest."""

    def length(choice: Choice) -> tuple[bool, float]:
        is_product = choice.step.template.group.kind is Kind.ANCHOR
        return is_product and all(x.portable for x in choice.tactics), weights[choice].share

    return sorted(choices, key=length, reverse=True)


class Search:
    """`round` is the workload to time next, and None once the search is over."""

    def __init__(self, choice: Choice, effort: Effort, room: int) -> None:
        """`room` is the most bytes that a workload may take."""
        self.choice, self._room = choice, room
        if choice.step.template.group.kind is not Kind.ANCHOR:
            first = max(effort.first // 2, min(effort.first, 3))
            effort = effort._replace(first=first, most=max(first, effort.most // 2))
        self._effort = effort
        self._made: dict[int, Candidate | None] = {}  # these two by position among the tactics
        self._trials: dict[int, Trial] = {}
        self._witness: int | None = None
        self._voted = False
        self._positions = self._first_round()
        self.round = self._workload(self._positions)

    def record(self, trials: Sequence[Trial], weight: Weight) -> None:
        """Takes the round's trials, of which there are none if it could not be run."""
        found = dict(zip(self._positions, trials))
        witness = None if self._witness is None else found.pop(self._witness, None)
        if not witness or witness.microseconds:  # else nothing has vouched for the others
            self._trials |= found
        doubted = any(trial.failure == DISAGREES for trial in trials)
        self._witness, self._positions = None, []
        if trials and not self._voted:
            if doubted or (witness and not witness.microseconds) or self._best_own() is None:
                # A few candidates are too small a majority.
                self._voted = True
                everyone = sorted({*self._trials, *found, *self._leading(_VOTERS)})
                self._positions = everyone if len(everyone) > len(trials) else []
            elif challengers := self._challengers(weight):
                self._witness = self._best_own()
                assert self._witness is not None
                self._positions = [self._witness, *challengers]
        self.round = self._workload(self._positions)

    def outcome(self) -> TacticWorkload | None:
        """All that was tried, in the order of the trials that this gives the choice."""
        if workload := self._workload(sorted(self._trials), checks_room=False):
            self.choice.trials = [self._trials[position] for position in sorted(self._trials)]
        return workload

    @functools.cached_property
    def _surrogate(self) -> Surrogate:
        return Surrogate(self.choice.tactics[:_CONSIDERED])

    def _best_own(self) -> int | None:
        """The fastest of the template's own, against which a later round is checked."""
        own = [position for position in self._trials if self.choice.tactics[position].portable]
        order = ranking([self._trials[position] for position in own])
        return own[order[0]] if order else None

    def _first_round(self) -> list[int]:
        """Where other sources lead, the template's kernels seldom win, and compile slowly.

        One of them is enough to check the others, unless no later round could try more.
        """
        tactics, count = self.choice.tactics, self._effort.first
        if self._effort.later and 2 * sum(x.portable for x in tactics[:count]) <= count:
            others = (position for position, x in enumerate(tactics) if not x.portable)
            own = (position for position, x in enumerate(tactics) if x.portable)
            found = [*self._serving(own, 1), *self._serving(others, count - 1)]
            if len(found) == count:
                return sorted(found)
        return self._leading(count)

    def _challengers(self, weight: Weight) -> list[int]:
        effort = self._effort
        count = min(effort.later, effort.most - len(self._trials))
        times = {i: trial.microseconds for i, trial in self._trials.items() if i < _CONSIDERED}
        if count <= 0 or not any(times.values()):
            return []
        spent = weight.runs * min(filter(None, times.values()))
        share = spent / (weight.model_microseconds - weight.microseconds + spent)
        found: list[int] = []
        for position, gain in self._surrogate.promising(times):
            if not found and gain * share < effort.least_gain:
                break
            if self._candidate(position):
                found.append(position)
            if len(found) == count:
                break
        return found

    def _candidate(self, position: int) -> Candidate | None:
        if position not in self._made:
            self._made[position] = self.choice.make(self.choice.tactics[position])
        return self._made[position]

    def _leading(self, count: int) -> list[int]:
        return self._serving(range(len(self.choice.tactics)), count)

    def _serving(self, positions: Iterable[int], count: int) -> list[int]:
        return list(itertools.islice(filter(self._candidate, positions), count))

    def _workload(self, positions: list[int], checks_room: bool = True) -> TacticWorkload | None:
        candidates = list(filter(None, map(self._candidate, positions)))
        if not candidates:
            return None
        workload, slab = TacticWorkload(self.choice, candidates), min(_SLAB_BYTES, self._room // 2)
        if workload.nbytes > 2 * slab and all(candidate.tiles for candidate in candidates):
            workload = TacticWorkload(self.choice, candidates, slab / workload.nbytes)
        fits = workload.nbytes <= self._room or not checks_room
        return workload if fits and not workload.is_empty else None
