"""Tile shapes for matmul and convolution, ranked by a cost model."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from glassrt.kernels.hardware import Hardware
from glassrt.kernels.template import Tactic, ceil_div, power_of_two_above


@dataclass(frozen=True)
class ContractionTactic(Tactic):
    m: int
    n: int
    k: int
    splits: int = 1  # programs that share the sum along k
    copy_engine: int = 0  # 1: TMA loads the operands that it can; 2: it also stores
    resident: int = 0  # if set, only this many programs per multiprocessor, which loop over tiles
    prefetch: bool = True
    early: int = 16  # the epilogue's loads go first if a thread has at most this many results

    def __str__(self) -> str:
        parts = [f"tile {self.m}x{self.n}x{self.k}", f"{self.warps} warps", f"{self.stages} stages"]
        parts += [f"split {self.splits}"] * (self.splits > 1)
        parts += [("TMA loads", "TMA")[self.copy_engine - 1]] * bool(self.copy_engine)
        parts += [f"persistent x{self.resident}"] * bool(self.resident)
        parts += ["no prefetch"] * (not self.prefetch) + ["early loads"] * (self.early > 16)
        return ", ".join(parts)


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
    plain_operands: int  # how many the copy engine can load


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
        tile = tactic.m, tactic.n, tactic.splits, tactic.copy_engine, tactic.resident
        spread.append((cost * 1.2 ** seen[tile], label, tactic))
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
                found.update([tactic, *_with_copy_engine(tactic, tiles, problem, hardware)])
    return found


def _with_copy_engine(
    tactic: ContractionTactic, tiles: int, problem: Problem, hardware: Hardware
) -> list[ContractionTactic]:
    if not problem.plain_operands or tactic.m < 64:
        return []
    found = [replace(tactic, copy_engine=1)]
    if tactic.splits == 1 and tactic.m * tactic.n >= 64 * 64:
        found.append(replace(tactic, copy_engine=2))
        resident = min(2, _together(replace(tactic, copy_engine=2, resident=1), problem, hardware))
        if problem.plain_operands == 2 and tiles > resident * hardware.multiprocessors > 0:
            found.append(replace(tactic, copy_engine=2, resident=resident))
    return found


def _together(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> int:
    """How many programs fit on one multiprocessor."""
    registers = tactic.m * tactic.n + 32 * tactic.warps * 64
    return min(hardware.shared_bytes // _shared_bytes(tactic, problem), 65536 // registers)


def _shared_bytes(tactic: ContractionTactic, problem: Problem) -> int:
    buffers = tactic.stages + (problem.passes > 1) * 2
    result = tactic.m * tactic.n * problem.itemsize * bool(tactic.resident)
    return (tactic.m + tactic.n) * tactic.k * problem.itemsize * buffers + result


def _microseconds(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> float:
    """For one multiprocessor of an H100: the slowest of L2, tensor cores and load latency."""
    programs = problem.batch * ceil_div(problem.m, tactic.m) * ceil_div(problem.n, tactic.n)
    each = ceil_div(programs * tactic.splits, hardware.multiprocessors)
    together = max(1, min(each, _together(tactic, problem, hardware)))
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
    return each / together * (1.0 + trips * trip + ending) * (0.95 if tactic.resident else 1)
