"""Tile shapes for convolutions that walk through stacks of planes."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import ceil_div, power_of_two_above
from glassrt.compiler.templates.contraction_tactics import ContractionTactic, Problem

_MOST_FILTERS = 128  # with more, flat tiles already use each load well
_SMALLEST_PLANE = 256
_MOST_REACH = 5
_SHORTEST_SUM = 64  # for each plane; with less, no load would overlap a product
_FEWEST_PLANES, _MOST_PLANES = 4, 64
_OTHER_SHARED_BYTES = 2048
# Pixels, filters and warps.
_TILES = ((128, 32, 4), (256, 32, 4), (256, 32, 8), (128, 64, 8))


@dataclass(frozen=True)
class PlaneTactic(ContractionTactic):
    planes: int = 2

    def __str__(self) -> str:
        return f"{self.planes} planes of {super().__str__()}"


@functools.lru_cache(maxsize=256)
def ranked_plane_tactics(
    problem: Problem, depth: int, area: int, reach: int, hardware: Hardware
) -> list[PlaneTactic]:
    """For planes of `area` pixels, and a kernel that spans `reach` of them."""
    suits = problem.n <= _MOST_FILTERS and area >= _SMALLEST_PLANE and reach <= _MOST_REACH
    suits &= problem.k >= _SHORTEST_SUM * reach
    if not suits or problem.itemsize != 2 or hardware.architecture < 80:
        return []
    # A stack is the least that can be streamed.
    plane_bytes = area * max(problem.run, problem.n) * problem.itemsize
    tallest = min(_MOST_PLANES, depth, hardware.window_bytes // plane_bytes - (reach - 1))
    heights = {ceil_div(depth, stacks) for stacks in range(1, depth + 1)}
    heights = {planes for planes in heights if _FEWEST_PLANES <= planes <= tallest}
    depths = [k for k in (32, 64) if problem.run % k == 0] or [32 if problem.run % 16 else 16]
    ranked = []
    for (m, n, warps), k, stages in itertools.product(_TILES, depths, (3, 4, 5)):
        tactic = PlaneTactic(m, n, k, warps=warps, stages=stages)
        together = _together(tactic, problem, reach, hardware)
        if not (together and heights) or n > max(32, power_of_two_above(problem.n)):
            continue
        tiles = problem.m // (depth * area) * ceil_div(area, m) * ceil_div(problem.n, n)
        slots = together * hardware.multiprocessors
        walk, planes = min(
            (ceil_div(tiles * ceil_div(depth, h), slots) * together * (h + reach - 1), h)
            for h in heights
        )
        if tiles * ceil_div(depth, planes) >= hardware.multiprocessors * 0.9:
            tactic = replace(tactic, planes=planes)
            ranked.append((walk * _trip_cost(tactic, reach, together), str(tactic), tactic))
    seen: Counter[tuple[int, ...]] = Counter()
    spread = []
    for cost, label, tactic in sorted(ranked):
        tile = tactic.m, tactic.n, tactic.warps
        spread.append((cost * 1.12 ** seen[tile], label, tactic))
        seen[tile] += 1
    return [tactic for _, _, tactic in sorted(spread)]


def _together(tactic: PlaneTactic, problem: Problem, reach: int, hardware: Hardware) -> int:
    """How many programs fit on one multiprocessor."""
    stage = (tactic.m + reach * tactic.n) * tactic.k * problem.itemsize
    sums, threads = reach * tactic.m * tactic.n, 32 * tactic.warps
    by_memory = hardware.shared_bytes // (stage * tactic.stages + _OTHER_SHARED_BYTES)
    return min(by_memory, 65536 // (sums + 72 * threads)) if sums <= 128 * threads else 0


def _trip_cost(tactic: PlaneTactic, reach: int, together: int) -> float:
    """In elements through shared memory, for each step along k."""
    loaded = tactic.m + reach * tactic.n
    multiplied = reach * tactic.m // 64 * (64 + tactic.n)
    return (2 * loaded + multiplied) * (1 + 0.4 / together)  # others hide a program's epilogues
