"""Tile shapes for matmul and convolution, ranked by a cost model."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Tactic, ceil_div, power_of_two_above
from glassrt.compiler.templates.tensor_cores import SHORT_SUM
from glassrt.ir.ops.moments import PIXELS_PER_SLOT


@dataclass(frozen=True)
class ContractionTactic(Tactic):
    m: int
    n: int  # a power of two, or three times one
    k: int
    splits: int = 1  # programs that share the sum along k
    tma: int = 0  # TMA 1: loads the operands; 2: also stores; 3: also loads a residual
    resident: int = 0  # if set, only this many programs per multiprocessor, which loop over tiles
    halves: bool = False  # stores a tile in two parts, which leaves shared memory for more stages

    @property
    def family(self) -> Hashable:
        plain = not self.tma and self.splits == 1
        return self if plain else (self.tma > 0, self.splits > 1)

    @property
    def widths(self) -> tuple[int, ...]:
        """Triton's tiles are powers of two, so 192 columns are two accumulators."""
        return (self.n * 2 // 3, self.n // 3) if self.n % 3 == 0 else (self.n,)

    def holds_pairs_apart(self, distance: int) -> bool:
        """Whether it needs an accumulator for each side, as its own hold no whole blocks."""
        return bool(distance) and self._narrowest % (2 * distance) != 0

    def suits(self, problem: Problem) -> bool:
        if self.holds_pairs_apart(problem.pair_distance):
            plain = len(self.widths) == 1 and not self.resident
            return plain and self.n >= 32 and not problem.head_width
        return self._narrowest % (problem.head_width or 1) == 0

    @property
    def _narrowest(self) -> int:
        return min(self.widths) // (2 if self.halves else 1)

    def __str__(self) -> str:
        parts = [f"tile {self.m}x{self.n}x{self.k}", f"{self.warps} warps", f"{self.stages} stages"]
        if self.splits > 1:
            parts.append(f"split {self.splits}")
        uses = ("TMA loads", "TMA", "TMA with residual")
        if self.tma:
            parts.append(uses[self.tma - 1])
        if self.resident:
            parts.append(f"persistent x{self.resident}")
        if self.halves:
            parts.append("stored in halves")
        return ", ".join(parts)


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    run: int  # consecutive elements along k: a convolution's channels; 0 for pieces with one tap
    itemsize: int
    passes: int  # tensor-core products for each product
    can_split: bool
    plain_operands: int  # how many TMA can load
    reads_tile: bool = False  # the epilogue does, as for a residual
    gathers_moments: bool = False
    two_stages: bool = False  # a short sum has an accumulator of its own, as in FP8
    one_loop: bool = True  # along k, rather than one for each piece of a concat
    pair_distance: int = 0  # these two are the group's
    head_width: int = 0

    @property
    def mostly_epilogue(self) -> bool:
        """A short sum of 8-bit products takes less time than scaling and rounding its result."""
        return self.itemsize == 1 and self.k <= 512

    def tiles(self, tactic: ContractionTactic) -> int:
        return self.batch * ceil_div(self.m, tactic.m) * ceil_div(self.n, tactic.n)


# Rows, columns and warps.
_TILES = (
    (16, 16, 2),
    *((m, n, 4) for m in (16, 32) for n in (32, 64)),
    (32, 16, 4),
    *((64, n, 4) for n in (16, 32, 48, 64, 96, 128, 192)),
    *((128, n, 4) for n in (16, 32, 64, 96, 128)),
    *((128, n, 8) for n in (128, 192, 256)),
    *((256, n, 8) for n in (64, 128)),
)
_WARP_GROUP_ROWS = 64
_MOST_REGISTERS = 200  # of 255; the rest go to the epilogue
_LONG_SUM = 6000  # as in 3-D convolutions, where even large tiles gain from being split


@functools.lru_cache(maxsize=1024)
def ranked_tactics(problem: Problem, hardware: Hardware) -> list[ContractionTactic]:
    """The cost model is rough, so tactics that resemble a better one are pushed back."""
    tactics = {tactic for tactic in _tactics(problem, hardware) if tactic.suits(problem)}
    ranked = sorted((_microseconds(t, problem, hardware), str(t), t) for t in tactics)
    seen: Counter[tuple[int, ...]] = Counter()
    spread = []
    for cost, label, tactic in ranked:
        tile = tactic.m, tactic.n, tactic.splits
        kind = *tile, tactic.warps, min(tactic.tma, 1), tactic.resident
        spread.append((cost * 1.03 ** seen[tile] * 1.04 ** seen[kind], label, tactic))
        seen.update([tile, kind])
    return [tactic for _, _, tactic in sorted(spread)]


def _tactics(problem: Problem, hardware: Hardware) -> Iterator[ContractionTactic]:
    most_m, most_n, most_k = (
        max(16, power_of_two_above(d)) for d in (problem.m, problem.n, problem.k)
    )
    most_n = max(most_n, 32) if problem.pair_distance else most_n
    most_k = max(most_k, 32 // problem.itemsize)  # one instruction sums 32 bytes
    depths = {min(max(16, nbytes // problem.itemsize), most_k) for nbytes in (64, 128, 256, 512)}
    least_m = PIXELS_PER_SLOT if problem.gathers_moments else 0
    if problem.two_stages and hardware.architecture != 90:  # there, a short sum is a whole tile
        depths = {min(depth, SHORT_SUM) for depth in depths}
    long = problem.k >= _LONG_SUM
    tiles = _TILES + (((256, 32, 4),) if most_n == 32 and problem.k > 512 else ())
    if problem.head_width:  # no matrix-vector form serves its few rows
        tiles += ((16, 128, 4),)
    all_splits = (1, 2, 3, 4, 6, 8) + ((9,) if long else ())
    for (m, n, warps), k, splits in itertools.product(tiles, depths, all_splits):
        bare = ContractionTactic(m, n, k, splits, warps=warps)
        registers = m * n * (2 if problem.passes > 1 else 1) // (32 * warps)
        if (
            not least_m <= m <= max(most_m, least_m, _WARP_GROUP_ROWS)
            or n > most_n
            or registers > 128
        ):
            continue
        if len(bare.widths) > 1 and (problem.n % n or splits > 1):
            continue
        idle = problem.tiles(bare) * splits <= 2 * hardware.multiprocessors
        idle &= m * n <= 128 * (128 if long else 64)
        idle &= problem.tiles(bare) * splits * m * n * 4 <= hardware.window_bytes  # its workspace
        if splits > 1 and not (problem.can_split and idle and problem.k % (k * splits) == 0):
            continue
        for stages in (3, 4, 5):
            tactic = replace(bare, stages=min(stages, ceil_div(problem.k, k * splits) + 1))
            options = [
                tactic,
                *_with_tma(replace(tactic, stages=stages), problem, hardware),
            ]
            if problem.reads_tile and problem.mostly_epilogue and not problem.gathers_moments:
                # A plain load would move the sums through shared memory, four bytes for each.
                whole = (t for t in options[1:] if t.splits == 1 and t.n >= 64)
                options += [replace(t, tma=3) for t in whole]
            yield from (t for t in options if _fits(t, problem, hardware))


def _fits(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> bool:
    spills = problem.two_stages and _registers(tactic, problem, hardware) > _MOST_REGISTERS
    return not spills and _shared_bytes(tactic, problem) <= hardware.shared_bytes


def _registers(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> float:
    """A thread's accumulators and addresses in an FP8 kernel, as fitted to compiled ones."""
    copied = problem.plain_operands if tactic.tma else 0
    vectors = (tactic.m + tactic.n, tactic.m, 0)[copied] * tactic.k / 16
    others = 48 if tactic.k > SHORT_SUM else 16 if problem.reads_tile else 0
    return (_sums(tactic, problem, hardware) + 5 * vectors) / (32 * tactic.warps) + others


def _sums(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> int:
    """The registers that a program's accumulators take."""
    if not problem.two_stages:
        return tactic.m * tactic.n
    # Hopper's short sums are for one instruction's rows at a time.
    rows = min(tactic.m, 16 * tactic.warps) if hardware.architecture == 90 else tactic.m
    return tactic.m * tactic.n + rows * tactic.widths[0]


def _with_tma(
    tactic: ContractionTactic, problem: Problem, hardware: Hardware
) -> Iterator[ContractionTactic]:
    if not problem.plain_operands or tactic.m < _WARP_GROUP_ROWS:
        return
    large = tactic.splits == 1 and tactic.m * tactic.n > 64 * 64 and not problem.gathers_moments
    stages = min(tactic.stages, ceil_div(problem.k, tactic.k * tactic.splits) + 1)
    yield replace(tactic, tma=1 + large, stages=stages)
    # With two accumulators in the flattened loop, the assembler waits after every instruction.
    if large and problem.plain_operands == 2 and len(tactic.widths) == 1 and problem.one_loop:
        # A persistent program's loads run ahead into its next tile, so it uses all its stages.
        looping = replace(tactic, tma=2, resident=1)
        fitting = 0
        for option in (looping, replace(looping, halves=True)):
            resident = min(2, _together(option, problem, hardware))
            if resident > fitting and problem.tiles(tactic) > resident * hardware.multiprocessors:
                yield replace(option, resident=resident)
            fitting = resident


def _shared_bytes(tactic: ContractionTactic, problem: Problem) -> int:
    buffers = tactic.stages + (problem.passes > 1) * 2
    result = tactic.m * tactic.n * max(2, problem.itemsize) * bool(tactic.resident)
    result //= 1 + tactic.halves
    operands = (tactic.m + tactic.n) * tactic.k * problem.itemsize * buffers
    return operands + result * (1 + problem.reads_tile)


def _together(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> int:
    """How many programs fit on one multiprocessor."""
    registers = _sums(tactic, problem, hardware) + 32 * tactic.warps * 64
    return min(hardware.shared_bytes // _shared_bytes(tactic, problem), 65536 // registers)


def _microseconds(tactic: ContractionTactic, problem: Problem, hardware: Hardware) -> float:
    """The constants are a least-squares fit to 1,900 timings on an H200, good to about 20%."""
    m, n, k = tactic.m, tactic.n, tactic.k
    each = ceil_div(problem.tiles(tactic) * tactic.splits, hardware.multiprocessors)
    together = tactic.resident or max(1, min(each, _together(tactic, problem, hardware)))
    trips = ceil_div(problem.k, k * tactic.splits)

    left_rate = 208e3 if tactic.tma and problem.plain_operands == 2 else 143e3
    if problem.run % k and problem.run != problem.k:  # a tile that spans several taps
        left_rate /= 4
    elif not (problem.one_loop or problem.run) and problem.plain_operands < 2:
        left_rate /= 2  # an estimate, for the work that each tile does on a concat's pieces
    loading = k * problem.itemsize * (m / left_rate + n / (208e3 if tactic.tma else 143e3))
    if m >= 16 * tactic.warps >= _WARP_GROUP_ROWS or hardware.architecture != 90:
        columns = sum(max(width, 32 + width / 2) for width in tactic.widths) / 7.8e6
    else:  # too few rows for Hopper's warp-group instructions
        columns = n / 0.5e6
    busy = loading + m * k * columns * problem.passes * problem.itemsize / 2

    ending = m * n * 1.3e-4 * math.sqrt(4 / tactic.warps)
    if tactic.splits > 1:
        ending += 1.07 + m * n * tactic.splits * 1.1e-4
    trip = math.hypot(busy, 0.54 / (tactic.stages - 1)) + 0.063 + k * 1.4e-4
    alone = trips * trip + (0.12 + ending) * (0.83 if tactic.resident else 1)
    waves = each / together
    total = waves * alone + 0.63 * (each - waves) * (trips * busy + ending)
    return 1.35 + total * _handicap(tactic, problem)


def _handicap(tactic: ContractionTactic, problem: Problem) -> float:
    """What the formula misses, as measured on transformers and on 8-bit convolutions."""
    two_accumulators = len(tactic.widths) > 1 or tactic.holds_pairs_apart(problem.pair_distance)
    short_trips = tactic.k * problem.itemsize <= 64 and problem.k > 8 * tactic.k
    ends_alone = tactic.warps == 8 and not tactic.resident  # nothing overlaps its epilogue
    return (
        1.09**two_accumulators
        * 1.15**short_trips
        * 1.08**ends_alone
        * 1.25 ** (problem.mostly_epilogue and tactic.warps == 8)
        * 0.9 ** (tactic.tma == 3)
    )
