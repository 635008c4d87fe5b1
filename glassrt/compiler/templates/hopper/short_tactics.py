"""Tile shapes for Hopper's short matmul, ranked by a cost model."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Tactic, ceil_div
from glassrt.compiler.codegen.tensor_maps import ROW_BYTES
from glassrt.compiler.templates.hopper.matmul_tactics import HopperProblem

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 8, 16
_FRAGMENT_BYTES = 4 * FRAGMENT_ROWS * FRAGMENT_COLUMNS
_BARRIER_BYTES = 16
_RESERVED_BYTES = 1024  # that the driver adds to each block's shared memory
_LARGEST_CLUSTER = 8
_LEAST_STAGES = 3
_MOST_BLOCKS = 3  # for each multiprocessor


@dataclass(frozen=True)
class ShortTactic(Tactic):
    portable = False
    groups: int  # warpgroups, with 64 rows each
    n: int
    splits: int = 1  # blocks of a cluster, which share a tile's steps

    @property
    def m(self) -> int:
        return 64 * self.groups

    @property
    def fragments(self) -> int:
        return self.m // FRAGMENT_ROWS * self.n // FRAGMENT_COLUMNS

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * ROW_BYTES + _BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        slots = ceil_div(self.fragments, self.splits) * self.splits if self.splits > 1 else 0
        return self.stages * self.stage_bytes + _BARRIER_BYTES + slots * _FRAGMENT_BYTES

    def __str__(self) -> str:
        split = f", split {self.splits} in a cluster" if self.splits > 1 else ""
        return f"short tile {self.m}x{self.n}{split}, {self.stages} stages"


@functools.lru_cache(maxsize=1024)
def ranked_tactics(problem: HopperProblem, hardware: Hardware) -> list[ShortTactic]:
    """The cost model is rough, so tactics that resemble a better one are pushed back."""
    seen: Counter[Hashable] = Counter()
    spread = []
    tactics = _tactics(problem, hardware)
    for cost, label, tactic in sorted((_cycles(t, problem, hardware), str(t), t) for t in tactics):
        traits = (tactic.m, tactic.n), tactic.splits
        spread.append((cost * 1.03 ** sum(seen[trait] for trait in traits), label, tactic))
        seen.update(traits)
    return [tactic for _, _, tactic in sorted(spread)]


def _blocks(tactic: ShortTactic, problem: HopperProblem, hardware: Hardware) -> int:
    """On the busiest multiprocessor."""
    tiles = ceil_div(problem.m, tactic.m) * ceil_div(problem.n, tactic.n)
    return ceil_div(tiles * tactic.splits, hardware.multiprocessors)


def _tactics(problem: HopperProblem, hardware: Hardware) -> Iterator[ShortTactic]:
    widths = range(FRAGMENT_COLUMNS, min(128, problem.n, 2 * problem.most_sums) + 1, 16)
    all_splits = range(1, min(_LARGEST_CLUSTER, problem.steps) + 1)
    for groups, n, splits in itertools.product((1, 2), widths, all_splits):
        bare = ShortTactic(groups, n, splits, warps=4 * groups + 1, stages=0)
        blocks, steps = _blocks(bare, problem, hardware), ceil_div(problem.steps, splits)
        if blocks > (1 if splits > 1 else _MOST_BLOCKS):
            continue
        # With half of a multiprocessor, it leaves room for a kernel like itself to start early.
        rooms = ((hardware.shared_bytes + _RESERVED_BYTES) // (blocks * n) for n in (1, 2))
        fitting = ((x - _RESERVED_BYTES - bare.shared_bytes) // bare.stage_bytes for x in rooms)
        for stages in {min(steps, count) for count in fitting}:
            if stages >= min(steps, _LEAST_STAGES):
                yield replace(bare, stages=stages)


def _cycles(tactic: ShortTactic, problem: HopperProblem, hardware: Hardware) -> float:
    """From the end of the kernel before it."""
    m, n, blocks = tactic.m, tactic.n, _blocks(tactic, problem, hardware)
    steps = ceil_div(problem.steps, tactic.splits)
    # Early weights still take their turn on the way from L2.
    loading = (steps * (m + n) - 0.75 * tactic.stages * n) * ROW_BYTES / 60
    loading = max(loading, 1000 * (steps / tactic.stages - 1))
    multiplying = steps * tactic.groups * max(2 * n, 64 + n)
    epilogue = m * n / tactic.splits / (6 if problem.heavy_epilogue else 12)
    exchange = 350 + m * n * 4 / 32 if tactic.splits > 1 else 0
    crowds = 2 * blocks * tactic.shared_bytes > hardware.shared_bytes
    return 2400 + blocks * (max(loading, multiplying) + epilogue) + exchange + 600 * crowds
