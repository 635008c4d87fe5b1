"""Tile shapes for matmul and convolution, ranked by a cost model."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass

from glassrt.kernels.hardware import Hardware
from glassrt.kernels.template import Tactic, ceil_div, power_of_two_above


@dataclass(frozen=True)
class ContractionTactic(Tactic):
    m: int
    n: int
    k: int
    splits: int = 1  # programs that share the sum along k
    prefetch: bool = True

    def __str__(self) -> str:
        split = f", split {self.splits}" * (self.splits > 1)
        return f"tile {self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages{split}"


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    run: int  # consecutive elements along k: a convolution's channels
    itemsize: int
    passes: int  # tensor-core products for each product
    can_split: bool


# Rows, columns and warps.
_TILES = (
    *((16, n, 2 if n == 16 else 4) for n in (16, 32, 64)),
    *((32, n, 4) for n in (16, 32, 64)),
    *((64, n, 4) for n in (16, 32, 64, 128)),
    *((128, n, 4) for n in (16, 32, 64, 128)),
    *((128, n, 8) for n in (64, 128, 256)),
    *((256, n, 8) for n in (32, 64, 128)),
)


@functools.lru_cache(maxsize=1024)
def ranked_tactics(problem: Problem, hardware: Hardware) -> list[ContractionTactic]:
    """The cost model is rough, so tactics that resemble a better one are pushed back."""
    ranked = sorted(
        (_microseconds(t, problem, hardware), str(t), t) for t in _tactics(problem, hardware)
    )
    seen: Counter[tuple[int, ...]] = Counter()
    spread = []
    for cost, label, tactic in ranked:
        tile = tactic.m, tactic.n, tactic.splits
        spread.append((cost * 1.12 ** seen[tile], label, tactic))
        seen[tile] += 1
    return [tactic for _, _, tactic in sorted(spread)]


def _tactics(problem: Problem, hardware: Hardware) -> set[ContractionTactic]:
    found = set()
    most_m, most_n, most_k = (
        max(16, power_of_two_above(d)) for d in (problem.m, problem.n, problem.k)
    )
    depths = {min(max(16, nbytes // problem.itemsize), most_k) for nbytes in (64, 128, 256, 512)}
    for (m, n, warps), k, splits in itertools.product(_TILES, depths, (1, 2, 3, 4, 6, 8)):
        tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
        trips = ceil_div(problem.k, k * splits)
        registers = m * n * (2 if problem.passes > 1 else 1) // (32 * warps)
        if m > most_m or n > most_n or registers > 128:
            continue
        idle = tiles * splits <= 2 * hardware.multiprocessors and m * n <= 64 * 128
        if splits > 1 and not (problem.can_split and idle and problem.k % (k * splits) == 0):
            continue
        for stages in {min(stages, trips + 1) for stages in (3, 4, 6)}:
            tactic = ContractionTactic(m, n, k, splits, warps=warps, stages=stages)
            if _shared_bytes(tactic, problem) <= hardware.shared_bytes:
                found.add(tactic)
    return found


def _shared_bytes(tactic: ContractionTactic, problem: Problem) -> int:
    buffers = tactic.stages + (problem.passes > 1) * 2
    return (tactic.m + tactic.n) * tactic.k * problem.itemsize * buffers


def _microseconds(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> float:
    """For one multiprocessor of an H100: the slowest of L2, tensor cores and load latency."""
    programs = problem.batch * ceil_div(problem.m, tactic.m) * ceil_div(problem.n, tactic.n)
    each = ceil_div(programs * tactic.splits, hardware.multiprocessors)
    registers = 32 * tactic.warps * (tactic.m * tactic.n // (32 * tactic.warps) + 64)
    together = max(
        1, min(each, hardware.shared_bytes // _shared_bytes(tactic, problem), 65536 // registers)
    )
    trips = ceil_div(problem.k, tactic.k * tactic.splits)

    nbytes = (tactic.m + tactic.n) * tactic.k * problem.itemsize
    loading = nbytes / 60e3 * (1.0 if problem.run % tactic.k == 0 else 1.3)
    # Warp-group instructions need 64 rows. Smaller tiles use the older, slower ones.
    peak = 2.8e6 if tactic.m >= 16 * tactic.warps and tactic.warps >= 4 else 1.0e6
    multiplying = tactic.m * tactic.n * tactic.k * problem.passes * problem.itemsize / 2 / peak
    waiting = 0.6 / (tactic.stages - 1)
    trip = max(together * max(loading, multiplying), waiting) + 0.04
    ending = tactic.m * tactic.n * 1.2e-4 * together**0.5
    if tactic.splits > 1:
        ending += 1.2 + tactic.m * tactic.n * 4 * tactic.splits / 60e3
    return each / together * (1.0 + trips * trip + ending)
