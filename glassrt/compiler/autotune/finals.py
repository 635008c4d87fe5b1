"""Which candidates meet again under sustained load, and how trials rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from glassrt.compiler.lowering.choice import Choice
from glassrt.plan.plan import Trial
from glassrt.runner.race import race_seconds

_NEAR = 1.12  # of the best burst
_MOST_FINALISTS = 4
_BURST_WEIGHT = 2 / 3
_AS_FAST, _LESS_TRAFFIC = 1.015, 0.85
_MARGIN = 1.03  # by which a library has to win
# A step can hold the card at its power limit if it is this long, and not bound by memory.
_LEAST_MICROSECONDS = 20
_LEAST_MULTIPLY_ADDS_PER_BYTE = 40
# A model does if such steps take this long together, and this share of its time.
_LEAST_MODEL_MICROSECONDS = 600
_LEAST_MODEL_SHARE = 0.4
# These two are by optimization level. A race gains about 2% of its step, and takes half a second.
_LEAST_STEP_SHARE = (1, 1, 0.05, 0.025, 0.005, 0.005)
# For all races of a build. Estimates are charged, so builds repeat.
_BUDGET_SECONDS = (0, 0, 3, 6, 30, 90)


def ranking(trials: Sequence[Trial]) -> list[int]:
    """The positions of those that passed, the best first. Finalists go before the others."""
    passed = [(t, i) for i, t in enumerate(trials) if t.microseconds]
    return [i for *_, i in sorted((_final_time(t), t.microseconds, i) for t, i in passed)]


def finalists(choices: Sequence[Choice], level: int) -> Mapping[Choice, list[int]]:
    """Positions among each choice's trials. The steps that take most of a run come first."""
    bursts = {
        choice: {i: choice.trials[i].microseconds or 0 for i in order}
        for choice in choices
        if choice.point == "opt" and (order := ranking(choice.trials))
    }
    best = {choice: min(times.values()) for choice, times in bursts.items()}
    spent = {choice: choice.uses * time for choice, time in best.items()}
    hot = [x for x in best if best[x] >= _LEAST_MICROSECONDS and _is_bound_by_arithmetic(x)]
    total = sum(spent.values())
    if sum(spent[x] for x in hot) < max(_LEAST_MODEL_MICROSECONDS, _LEAST_MODEL_SHARE * total):
        return {}
    found, left = {}, float(_BUDGET_SECONDS[level])
    for choice in sorted(hot, key=lambda x: -spent[x]):
        near = [i for i, time in bursts[choice].items() if time <= _NEAR * best[choice]]
        wasteful = _wasteful(choice, bursts[choice])
        entrants = [i for i in near if i not in wasteful][:_MOST_FINALISTS]
        seconds = race_seconds([bursts[choice][i] for i in entrants])
        matters = spent[choice] >= _LEAST_STEP_SHARE[level] * total
        if len(near) > 1 and seconds <= left and matters:
            found[choice], left = entrants, left - seconds
    return found


def is_clear_win(challenger: Trial, holder: Trial) -> bool:
    if challenger.sustained and holder.sustained:
        return challenger.sustained * _MARGIN < holder.sustained
    return (challenger.microseconds or math.inf) * _MARGIN < (holder.microseconds or 0)


def _wasteful(choice: Choice, bursts: Mapping[int, float]) -> set[int]:
    """Those that load clearly more than another, which is about as fast in a burst.

    That one draws less power, which gains a few percent. A race could miss so little.
    """
    by_label = {str(tactic): tactic.traffic for tactic in choice.tactics}
    traffic = {i: amount for i in bursts if (amount := by_label.get(choice.trials[i].tactic))}
    return {
        i
        for i, j in itertools.permutations(traffic, 2)
        if traffic[j] < _LESS_TRAFFIC * traffic[i] and bursts[j] <= _AS_FAST * bursts[i]
    }


def _final_time(trial: Trial) -> float:
    """The clock swings by some 6% about once a second, so a sustained time alone would mislead."""
    if not (trial.sustained and trial.microseconds):
        return math.inf
    return float(trial.sustained ** (1 - _BURST_WEIGHT) * trial.microseconds**_BURST_WEIGHT)


def _is_bound_by_arithmetic(choice: Choice) -> bool:
    work = choice.step.step.work
    assert work is not None
    return work.multiply_adds > _LEAST_MULTIPLY_ADDS_PER_BYTE * work.moved_bytes
