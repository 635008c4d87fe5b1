"""Tile shapes for Hopper's short matmul, ranked by a cost model."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import RESERVED_SHARED_BYTES, Hardware
from glassrt.compiler.codegen.template import Tactic, ceil_div
from glassrt.compiler.codegen.tensor_maps import ROW_BYTES

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 8, 16
VECTORS_IN_STEP = 8  # of 16 bytes
THREADS = 128  # that compute rows
LEAST_MULTIPROCESSORS = 8  # short kernels gain by spreading their work thinly
_FRAGMENT_BYTES = 4 * FRAGMENT_ROWS * FRAGMENT_COLUMNS
_BARRIER_BYTES = 16
_LARGEST_CLUSTER = 8
_LEAST_STAGES, _MOST_STAGES = 3, 32
_LEAST_BYTES_TO_SPREAD = 64 << 10
_MOST_TACTICS = 48
_MOST_BLOCKS = 3  # for each multiprocessor
# A cluster lies within one group of multiprocessors, and some of those can only be used in pairs.
_GROUP, _GROUPED_SHARE = 16, 0.91


@dataclass(frozen=True)
class ShortTactic(Tactic):
    portable = False
    m: int
    n: int
    splits: int = 1  # blocks of a cluster, which share a tile's steps
    strip: int = 0  # if TMA does not load the rows: of how many a thread computes one vector

    @property
    def multiplying_warps(self) -> int:
        return self.warps // 4 * 4

    @property
    def live_warps(self) -> int:
        """Those that hold rows of the tile."""
        return ceil_div(self.m, 2 * FRAGMENT_ROWS)

    @property
    def fragments(self) -> int:
        return 2 * self.live_warps * self.n // FRAGMENT_COLUMNS

    @property
    def passes(self) -> int:
        """The most fragments that a warp finishes."""
        finishers = self.multiplying_warps * self.splits if self.splits > 1 else self.live_warps
        return ceil_div(self.fragments, finishers)

    @property
    def stage_bytes(self) -> int:
        return (ceil_div(self.m, 8) * 8 + self.n) * ROW_BYTES + _BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        slots = ceil_div(self.fragments, self.splits) * self.splits if self.splits > 1 else 0
        overhang = (-self.m % 64 - self.n) * ROW_BYTES  # of the last stage's 64 rows
        rest = max(_BARRIER_BYTES + slots * _FRAGMENT_BYTES, overhang)
        return self.stages * self.stage_bytes + rest

    def spreads(self, steps: int) -> bool:
        """Whether its blocks load so much that two would hold each other up."""
        return ceil_div(steps, self.splits) * self.stage_bytes >= _LEAST_BYTES_TO_SPREAD

    def __str__(self) -> str:
        parts = [f"short tile {self.m}x{self.n}"]
        if self.splits > 1:
            parts.append(f"split {self.splits}")
        if self.strip:
            parts.append(f"strips of {self.strip}")
        return ", ".join([*parts, f"{self.stages} stages"])


@dataclass(frozen=True)
class ShortProblem:
    m: int
    n: int
    steps: int  # of 128 bytes along k
    computed_vectors: int  # in a row, if TMA cannot load the rows
    heavy_epilogue: bool
    most_sums: int  # for each thread


@functools.lru_cache(maxsize=1024)
def ranked_tactics(problem: ShortProblem, hardware: Hardware) -> list[ShortTactic]:
    """The cost model is rough, so tactics that resemble a better one are pushed back."""
    seen: Counter[Hashable] = Counter()
    spread = []
    costs = {tactic: _cycles(tactic, problem, hardware) for tactic in _tactics(problem, hardware)}
    for tactic in heapq.nsmallest(_MOST_TACTICS, costs, key=costs.__getitem__):
        traits = ("m", tactic.m), ("n", tactic.n), ("splits", tactic.splits)
        spread.append((costs[tactic] * 1.025 ** sum(seen[x] for x in traits), str(tactic), tactic))
        seen.update(traits)
    return [tactic for _, _, tactic in sorted(spread)]


def _blocks(tactic: ShortTactic, problem: ShortProblem) -> int:
    return ceil_div(problem.m, tactic.m) * ceil_div(problem.n, tactic.n) * tactic.splits


@functools.lru_cache(maxsize=256)
def _even_tiles(extent: int, unit: int, most: int) -> list[int]:
    """For each count of tiles, the smallest that cover the extent."""
    counts = {ceil_div(extent, size) for size in range(unit, most + 1, unit)}
    return sorted({ceil_div(extent, count * unit) * unit for count in counts})


def _heights(problem: ShortProblem, steps: int) -> Iterator[tuple[int, int]]:
    """Rows of a tile, each with its strip."""
    if not problem.computed_vectors:
        yield from ((m, 0) for m in _even_tiles(problem.m, 8, 128) if m >= min(16, problem.m))
        return
    most = THREADS // min(VECTORS_IN_STEP * steps, problem.computed_vectors)
    for strip in (x for x in (1, 2, 4) if most and x <= problem.m):
        yield min(most, 64 // strip, ceil_div(problem.m, strip)) * strip, strip


def _tactics(problem: ShortProblem, hardware: Hardware) -> Iterator[ShortTactic]:
    widths = _even_tiles(problem.n, FRAGMENT_COLUMNS, min(128, 2 * problem.most_sums))
    for n, splits in itertools.product(widths, range(1, min(_LARGEST_CLUSTER, problem.steps) + 1)):
        steps = ceil_div(problem.steps, splits)
        if splits > 1 and steps == ceil_div(problem.steps, splits - 1):
            continue
        for m, strip in _heights(problem, steps):
            count = ceil_div(problem.m, m) * ceil_div(problem.n, n) * splits
            blocks = ceil_div(count, hardware.multiprocessors)
            clustered = splits > 1 and not strip
            if blocks > _MOST_BLOCKS or (
                clustered and count > _room_for_clusters(splits, hardware)
            ):
                continue
            warps = 4 * ceil_div(m, 64) + (not strip)
            bare = ShortTactic(m, n, splits, strip, warps=warps, stages=0)
            # With half of a multiprocessor, it leaves room for a kernel like itself to start early.
            for sharing in (blocks, 2 * blocks):
                room = (hardware.shared_bytes - (sharing - 1) * RESERVED_SHARED_BYTES) // sharing
                stages = min(steps, _MOST_STAGES, (room - bare.shared_bytes) // bare.stage_bytes)
                if stages >= (steps if strip else min(steps, _LEAST_STAGES)):
                    yield replace(bare, stages=stages)


def _room_for_clusters(size: int, hardware: Hardware) -> int:
    """How many of their blocks can each have a multiprocessor."""
    if size <= 2:
        return hardware.multiprocessors
    groups, rest = divmod(round(hardware.multiprocessors * _GROUPED_SHARE), _GROUP)
    return (groups * (_GROUP // size) + rest // size) * size


def _cycles(tactic: ShortTactic, problem: ShortProblem, hardware: Hardware) -> float:
    """From the end of the kernel before it. The constants are fitted to 335 trials on an H200."""
    m, n, steps = tactic.m, tactic.n, ceil_div(problem.steps, tactic.splits)
    share = _blocks(tactic, problem) / hardware.multiprocessors
    blocks = math.ceil(share)
    # The next kernel's early weights take the same way from L2.
    loading = (steps * (m + n) + 0.7 * tactic.stages * n) * ROW_BYTES / 100 * (1 + 0.18 * share)
    loading = max(loading, 700 * (steps / tactic.stages - 1))
    multiplying = steps * ceil_div(m, 64) * max(2 * n, 64 + n)
    busy = max(loading, multiplying) + 0.3 * min(loading, multiplying)  # both use shared memory
    if tactic.strip:
        busy = 200 + 300 * tactic.strip + 1.5 * multiplying
    epilogue = tactic.passes * ceil_div(m, 64) * (170 if problem.heavy_epilogue else 73)
    exchange = 190 + tactic.fragments * _FRAGMENT_BYTES / 11.6 if tactic.splits > 1 else 0
    # The next kernel needs room beside it. It starts sooner still if half of the card is free.
    crowds = 2 * blocks * tactic.shared_bytes > hardware.shared_bytes
    holds_all = tactic.spreads(problem.steps) and steps == tactic.stages
    delay = 160 * crowds if share > 0.5 else -450 * holds_all
    return 2260 + blocks * (busy + epilogue) + exchange + delay
