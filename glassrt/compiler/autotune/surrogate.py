"""Predicts the times of a step's untried tactics from those of its tried ones.

The logarithm of the time is a Gaussian process. Its mean rises with the cost model's rank, and
tactics are correlated as far as their fields agree, so it needs to know no template.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt.compiler.codegen.template import Tactic

# The constants are a maximum-likelihood fit to 31 steps' tables on an H200, mostly of matmuls.
_RISE = 0.04  # of the mean, for each unit of the rank's logarithm
# Standard deviations of the effects on a time's logarithm.
_OF_STEP = 3.0
_OF_KIND = 0.1  # such as Hopper's kernels against Triton's
_OF_FIELD = 0.06
_OF_NEIGHBOURHOOD = 0.15
_OF_TACTIC = 0.065
_REACH = 3.7  # of a neighbourhood, in doublings of a field
_WORST = 2  # a time beyond this multiple of the best says no more about its neighbours


class Surrogate:
    def __init__(self, tactics: Sequence[Tactic]) -> None:
        """They come in the cost model's order."""
        fields = [dict(_numbers(tactic)) for tactic in tactics]
        kinds = [(type(tactic), *own) for tactic, own in zip(tactics, fields)]
        seen: Counter[Any] = Counter()
        self._mean = np.zeros(len(tactics))
        for position, kind in enumerate(kinds):
            seen[kind] += 1
            self._mean[position] = _RISE * math.log(seen[kind])
        self._covariance = _OF_STEP**2 + _OF_TACTIC**2 * np.eye(len(tactics))
        for kind in seen:
            members = [position for position, own in enumerate(kinds) if own == kind]
            values = np.array([list(fields[position].values()) for position in members])
            distances = np.abs(values[:, None] - values)[..., np.ptp(values, axis=0) > 0]
            self._covariance[np.ix_(members, members)] += (
                _OF_KIND**2
                + _OF_FIELD**2 * np.exp(-distances).sum(-1)
                + _OF_NEIGHBOURHOOD**2 * np.exp(-distances.sum(-1) / _REACH)
            )

    def promising(self, times: Mapping[int, float | None]) -> Iterator[tuple[int, float]]:
        """Untried positions, each with the share of the best time that it is expected to save.

        Each is the best to try along with those before it. A time of None is a failure.
        """
        passed = {position: time for position, time in times.items() if time}
        best = min(passed.values())
        mean, covariance = self._mean.copy(), self._covariance.copy()

        def observe(position: int, value: float) -> None:
            weights = covariance[position] / covariance[position, position]
            mean[:] += weights * (value - mean[position])
            covariance[:] -= np.outer(weights, covariance[position])

        for position, time in passed.items():
            observe(position, math.log(min(time / best, _WORST)))
        untried = [position for position in range(len(mean)) if position not in times]
        least = 0.0
        while untried:
            gains = [_improvement(least - mean[i], math.sqrt(covariance[i, i])) for i in untried]
            # Rounding keeps another machine's last digits from changing the order.
            position = untried.pop(int(np.argmax(np.round(gains, 9))))
            yield position, max(gains)
            least = min(least, mean[position])
            observe(position, mean[position])


def _improvement(mean: float, deviation: float) -> float:
    """The expected positive part of a normal variable."""
    z = mean / deviation
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return deviation * density + mean * math.erfc(-z / math.sqrt(2)) / 2


def _numbers(value: Any, path: str = "") -> Iterator[tuple[str, float]]:
    """Sizes count in doublings, and 0 as half of 1."""
    if isinstance(value, Tactic):
        for field in dataclasses.fields(value):
            yield from _numbers(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, tuple):
        for number, item in enumerate(value):
            yield from _numbers(item, f"{path}.{number}")
    elif isinstance(value, int):
        yield path, math.log2(max(value, 0.5))
