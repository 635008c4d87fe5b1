"""Tile shapes for Hopper's matmul and convolution, ranked by a cost model."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Tactic, ceil_div
from glassrt.compiler.codegen.tensor_maps import ROW_BYTES
from glassrt.compiler.templates.hopper.epilogue import trades_pairs
from glassrt.ir.ops.moments import PIXELS_PER_SLOT

_MOST_STAGES = 8
_LARGEST_BOX = 256  # rows that one copy can take
_SHORTEST_SPLIT = 8  # steps
_BARRIER_BYTES = 16  # for each stage
_NOTE_BYTES = 8  # of a warp's moments, for each column
# Registers for sums, by the number of warpgroups that multiply. The rest are the epilogue's.
_MOST_SUMS = {2: 160, 3: 96}
# This leaves an epilogue few registers, which matters little while ping-pong hides it.
_SUMS_OF_LARGE_TILE = 192
_STEPS_OF_LARGE_TILE = 12  # at least
_MOST_PROMOTED_SUMS = {2: 192, 3: 128}  # a step's own sums are dead by the epilogue


@dataclass(frozen=True)
class HopperMatmulTactic(Tactic):
    portable = False
    groups: int  # warpgroups that multiply
    blocks: int  # of 64 rows, for each of them
    n: int
    pingpong: bool = False  # each warpgroup has a tile of its own
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    splits: int = 1  # blocks that share a tile's steps

    @property
    def m(self) -> int:
        return 64 * self.blocks * (1 if self.pingpong else self.groups)

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * ROW_BYTES + _BARRIER_BYTES

    @property
    def traffic(self) -> float:
        down, across = self.cluster
        return 1 / (self.m * down) + 1 / (self.n * across)

    def shared_bytes(self, gathers_moments: bool) -> int:
        notes = 4 * self.groups * self.n * _NOTE_BYTES if gathers_moments else 0
        return self.stages * self.stage_bytes + notes

    def holds_pairs_apart(self, distance: int) -> bool:
        """Whether a tile's two halves lie apart in the weights, one for each side of its pairs."""
        return distance > 0 and self.n % (2 * distance) != 0

    def __str__(self) -> str:
        parts = [f"Hopper tile {self.m}x{self.n}", f"{self.groups} warpgroups"]
        if self.pingpong:
            parts.append("ping-pong")
        if self.cluster != (1, 1):
            parts.append("cluster {}x{}".format(*self.cluster))
        if self.splits > 1:
            parts.append(f"split {self.splits}")
        return ", ".join([*parts, f"{self.stages} stages"])


@dataclass(frozen=True)
class HopperProblem:
    batch: int
    m: int
    n: int
    steps: int  # of 128 bytes along k
    promotes: bool  # each step's sums are added to others, in FP32
    pair_distance: int
    head_width: int
    heavy_epilogue: bool
    most_sums: int  # for each thread
    gathers_pixels: bool  # through im2col
    moments_over: int  # the pixels of one image, if the epilogue gathers their moments

    @property
    def suits_large_tiles(self) -> bool:
        return self.steps >= _STEPS_OF_LARGE_TILE and not self.moments_over

    def tiles(self, tactic: HopperMatmulTactic) -> int:
        """With those past the edge that fill a cluster."""
        down, across = tactic.cluster
        clusters = ceil_div(self.m, tactic.m * down) * ceil_div(self.n, tactic.n * across)
        return self.batch * clusters * down * across

    def allows(self, tactic: HopperMatmulTactic) -> bool:
        apart = tactic.holds_pairs_apart(self.pair_distance)
        if (apart or tactic.cluster[0] > 1) and tactic.n % 64:  # each half is whole blocks of 32
            return False
        if trades_pairs(self.pair_distance) and (apart or tactic.n % 64):
            return False
        if self.moments_over and (tactic.m % PIXELS_PER_SLOT or self.moments_over % tactic.m):
            return False
        if tactic.m > _LARGEST_BOX * tactic.cluster[1]:
            return False
        one_block = self.n == 2 * self.pair_distance
        if apart and not one_block and self.pair_distance % (tactic.n // 2):
            return False
        return not self.head_width or (tactic.n % self.head_width == 0 and not apart)


@functools.lru_cache(maxsize=1024)
def ranked_tactics(problem: HopperProblem, hardware: Hardware) -> list[HopperMatmulTactic]:
    """The cost model is rough, so tactics that resemble a better one are pushed back."""
    tactics = filter(problem.allows, _tactics(problem, hardware))
    seen: Counter[Hashable] = Counter()
    spread = []
    for cost, label, tactic in sorted((_cycles(t, problem, hardware), str(t), t) for t in tactics):
        tile, schedule = (
            (tactic.m, tactic.n),
            (tactic.pingpong, tactic.cluster != (1, 1), tactic.splits),
        )
        spread.append((cost * 1.04 ** seen[tile] * 1.02 ** seen[schedule], label, tactic))
        seen.update([tile, schedule])
    return [tactic for _, _, tactic in sorted(spread)]


def _tactics(problem: HopperProblem, hardware: Hardware) -> Iterator[HopperMatmulTactic]:
    schedules = (2, False), (2, True), (3, False)
    clusters = (1, 1), (2, 1), (1, 2)
    for (groups, pingpong), blocks, n, cluster in itertools.product(
        schedules, (1, 2, 3), range(32, 257, 32), clusters
    ):
        sums = blocks * n // 2
        large = pingpong and sums == _SUMS_OF_LARGE_TILE and problem.suits_large_tiles
        fits = sums <= problem.most_sums and (large or (blocks < 3 and sums <= _MOST_SUMS[groups]))
        if problem.promotes:  # alone on the tensor cores, a warpgroup would leave them idle
            fits &= (blocks + 1) * n // 2 <= _MOST_PROMOTED_SUMS[groups] and not pingpong
        if fits:
            bare = HopperMatmulTactic(groups, blocks, n, pingpong, cluster, stages=0)
            room = hardware.shared_bytes - bare.shared_bytes(problem.moments_over > 0)
            stages = min(_MOST_STAGES, room // bare.stage_bytes)
            whole = replace(bare, warps=4 * (groups + 1), stages=stages)
            yield from (replace(whole, splits=n) for n in _splits(whole, problem, hardware))


def _splits(tactic: HopperMatmulTactic, problem: HopperProblem, hardware: Hardware) -> list[int]:
    """Steps are shared out evenly, and only to multiprocessors that would be idle."""
    idle = hardware.multiprocessors // problem.tiles(tactic)
    most = 1 if tactic.pingpong or problem.moments_over else problem.steps // _SHORTEST_SPLIT
    return [1, *(n for n in range(2, min(idle, most) + 1) if problem.steps % n == 0)]


def _cycles(tactic: HopperMatmulTactic, problem: HopperProblem, hardware: Hardware) -> float:
    m, n, (down, across) = tactic.m, tactic.n, tactic.cluster
    rounds = ceil_div(problem.tiles(tactic) * tactic.splits, hardware.multiprocessors)

    # A narrow wgmma waits for shared memory, and a small tile for L2.
    multiplying = m / 64 * max(2 * n, 64 + n)
    loading = max((m + n) * ROW_BYTES / 62, 4.3 * m if problem.gathers_pixels else 0)
    # Under the power limit, each byte that L2 sends slows the clock.
    step = max(multiplying, loading) + (m / across + n / down) * 0.4
    epilogue = m * n / (6 if problem.heavy_epilogue else 10)
    if tactic.splits > 1:  # each share is stored, and one block loads them all
        epilogue += 1500 + (1 + tactic.splits) * m * n * 4 / 22
    products = problem.steps / tactic.splits * step
    if tactic.pingpong:
        # With half the threads, but under the other warpgroup's products, save the last time.
        total = products + (rounds - 1) * max(products, (products + 1.5 * epilogue) / 2)
        total += 1.5 * epilogue
    else:
        total = rounds * (products + epilogue)
    return 3500 + total + (800 if tactic.cluster != (1, 1) else 0)
