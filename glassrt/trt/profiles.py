"""Optimization profiles. An engine is compiled once, for the range that covers all of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from glassrt.support.errors import BuildError
from glassrt.trt.basics import Dims
from glassrt.trt.logs import ILogger, fail

Range = list[list[int]]  # the smallest, the typical and the largest


class IOptimizationProfile:
    def __init__(self, logger: ILogger) -> None:
        self.extra_memory_target = 1.0
        self._logger = logger
        self._shapes: dict[str, Range] = {}
        self._values: dict[str, Range] = {}

    def __bool__(self) -> bool:
        return not self._problems()

    def set_shape(
        self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]
    ) -> None:
        self._set(self._shapes, input, (min, opt, max))

    def get_shape(self, input: str) -> list[Dims]:
        return list(map(Dims, self._shapes.get(input, [])))

    def set_shape_input(
        self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]
    ) -> None:
        self._set(self._values, input, (min, opt, max))

    def get_shape_input(self, input: str) -> Range:
        return [list(values) for values in self._values.get(input, [])]

    def _set(self, ranges: dict[str, Range], name: str, points: Iterable[Iterable[int]]) -> None:
        ranges[name] = [list(Dims(point)) for point in points]
        if problem := _problem(name, ranges[name], ranges is self._shapes):
            fail(self._logger, problem)

    def _problems(self) -> list[str]:
        found = [_problem(name, points, True) for name, points in self._shapes.items()]
        found += [_problem(name, points, False) for name, points in self._values.items()]
        return list(filter(None, found))


def _problem(name: str, points: Range, are_sizes: bool) -> str | None:
    one_rank = len(set(map(len, points))) == 1
    if one_rank and is_within(points[1], points) and not (are_sizes and min([0, *points[0]])):
        return None
    sizes = ", no negative size," if are_sizes else ""
    return (
        f'the profile for "{name}" must have one rank{sizes} '
        f"and grow from min to opt to max: {', '.join(map(str, points))}"
    )


def is_within(given: Sequence[int], points: Range) -> bool:
    low, _, high = points
    return len(given) == len(low) and all(a <= b <= c for a, b, c in zip(low, given, high))


def covering(profiles: Sequence[dict[str, Range]]) -> dict[str, Range]:
    """Kernels are tuned at all three shapes, so the typical one avoids the range's ends."""
    low, high = {}, {}
    for name in profiles[0]:
        lows, _, highs = zip(*(profile[name] for profile in profiles))
        if len(set(map(len, lows))) > 1:
            raise BuildError(f'the profiles give "{name}" different ranks')
        low[name], high[name] = list(map(min, zip(*lows))), list(map(max, zip(*highs)))
    # All inputs take theirs from one profile, so that the dims they share agree.
    typicals = [{name: points[1] for name, points in profile.items()} for profile in profiles]
    typical = next((t for t in typicals if t not in (low, high)), typicals[0])
    return {name: [low[name], typical[name], high[name]] for name in low}
