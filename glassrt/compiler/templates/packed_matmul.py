"""The template for a matmul whose weights stay packed.

It computes the transposed product, because tensor cores take only their left operand from
registers. The weights then go from their words to the product without a stop in shared memory, and
a few rows of activations fill the narrow side of the instruction.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Sizes, ceil_div, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.contraction_tactics import ContractionTactic, Problem
from glassrt.compiler.templates.matrix_vector import MOST_VECTORS, VectorTactic
from glassrt.compiler.templates.packed_tiles import PackedColumns, times_gains
from glassrt.compiler.templates.packed_vector import packed_vector_tactics, write_packed_vector
from glassrt.compiler.templates.prefetching import prefetch
from glassrt.compiler.templates.product_tiles import Accumulator
from glassrt.compiler.templates.tensor_cores import operand_tile
from glassrt.ir import Value
from glassrt.ir.ops.linear import NormedMatMul
from glassrt.ir.ops.packed import Packed, Unpack
from glassrt.ir.reader import Element
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, unravel

_SHORTEST_SUM = 16  # of one tl.dot, which takes one field of each word
_SMALL_BATCH = 16
_MOST_REGISTERS = 224  # of 255; a rotation in the epilogue needs the rest
_COLUMNS_AND_WARPS = ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8))
# With more weights than this, unpacking takes longer than the launch, and tensor cores halve it.
_LARGE_MATRIX = 1 << 24


class PackedMatmulTemplate(ContractionTemplate):
    name = "packed_matmul"

    def __init__(self, group: Group, precision: Precision, hardware: Hardware) -> None:
        super().__init__(group, precision, hardware)
        assert isinstance(self.b.op, Unpack)
        self.unpack, self.packed = self.b.op, Packed(*self.b.inputs)

    def tactics(self, sizes: Sizes) -> list[ContractionTactic | VectorTactic]:
        problem = self.problem(sizes)
        few = problem.m <= MOST_VECTORS and not problem.head_width
        vectors = packed_vector_tactics(problem.n, self.unpack, self.hardware) if few else []
        if isinstance(self.op, NormedMatMul):
            return [*vectors]
        tiles = _ranked_tactics(problem, self.unpack, self.hardware)
        quick = self.hardware.tensor_cores and problem.itemsize == 2
        lead = 2 if problem.m > 1 or (quick and problem.n * problem.k > _LARGE_MATRIX) else 0
        return [*tiles[:lead], *vectors[:2], *tiles[lead:6], *vectors[2:], *tiles[6:]]

    def tuning_points(self, points: Mapping[str, Sizes]) -> Mapping[str, Sizes]:
        """Between a single token and a prompt, a small batch needs a kernel of its own."""
        rows, high = sym.upper_bound(self.sizes.m), points["high"]
        if size_at(rows, points["opt"]) > MOST_VECTORS or size_at(rows, high) < 4 * _SMALL_BATCH:
            return points
        between = dict(points["opt"])
        for key in sorted(symbol.key for symbol in sym.symbols_in(rows)):
            wanted = between[key] * _SMALL_BATCH // size_at(rows, between)
            between[key] = max(between[key], min(wanted, high[key]))
        return {**points, "opt": between}

    def write(self, kernel: TritonWriter, tactic: ContractionTactic | VectorTactic) -> None:
        if isinstance(tactic, VectorTactic):
            write_packed_vector(kernel, self.group, tactic, self.dtype)
        else:
            super().write(kernel, tactic)

    def trial_contents(self, sizes: Sizes) -> dict[Value, np.ndarray]:
        """Whole bytes, times scales of ordinary noise, would overflow in a gated pair."""
        factors = [x for x in (self.packed.row_gains, self.packed.scales) if x.scalar is None]
        if self.unpack.kind not in ("int8", "uint8") or not factors:
            return {}
        noise = np.random.default_rng(0).uniform(-1, 1, sym.fixed(factors[0].shape)) / 64
        return {factors[0]: noise.astype(self.precision.storage(factors[0]))}

    def new_total(self, kernel: TritonWriter, number: int, rows: int, columns: int) -> str:
        return super().new_total(kernel, number, columns, rows)

    def add_up(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        strips: Sequence[Accumulator],
        column_block: Dim,
        split: Dim,
    ) -> None:
        (batch, m, _), height = strips[0].at, strips[0].width
        apart = len(strips) > 1
        extent = self.group.shape[-1] if apart else self.sizes.n
        n = kernel.tile("weight_row", column_block, height, extent, axis=0)
        columns = [self.group.column_at(n, side) for side in range(2)] if apart else [n]
        rows = [(*unravel(batch, self.b.shape[:-2]), column) for column in columns]
        prefetch(kernel, self.packed.words, self.hardware)

        kernel.load_early = False
        width = tactic.k // self.unpack.fields
        trips = sym.ceildiv(self.unpack.length, tactic.k * tactic.splits)
        with kernel.loop("step", trips) as step, kernel.loading_operands():
            words = PackedColumns(kernel, self.b, split * trips + step, width)
            lefts = []
            for k, inside in words.positions():
                at, in_rows = (batch, m, k), Within(m, 0, self.sizes.m)
                x = self.op.left(kernel, self.a, self.b, at, in_rows, *inside)
                lefts.append(operand_tile(kernel, x, self.dtype, (tactic.m, width), *inside))
            for strip, row in zip(strips, rows):
                for weights, left in zip(words.weights(row, height, self.dtype), lefts):
                    self.add_product(kernel, strip.total, weights, f"tl.trans({left})")
        for strip, row in zip(strips, rows):
            sums = Element(strip.total, self.sum_type, 0b11)
            sums = times_gains(kernel, sums, self.packed.row_gains, (*row, 0))
            kernel.line(f"{strip.total} = tl.trans({sums.code})")


@functools.lru_cache(maxsize=1024)
def _ranked_tactics(problem: Problem, op: Unpack, hardware: Hardware) -> list[ContractionTactic]:
    """Tactics that resemble a better one are pushed back."""
    least_k = _SHORTEST_SUM * op.fields
    depths = {max(least_k, min(k, power_of_two_above(problem.k))) for k in (64, 128, 256, 512)}
    heights = {max(16, min(m, power_of_two_above(problem.m))) for m in (32, 64, 128)}
    costs = {}
    for m, (n, warps), k, splits, stages in itertools.product(
        heights, _COLUMNS_AND_WARPS, depths, (1, 2, 4, 7, 8, 16), (3, 4)
    ):
        stages = min(stages, ceil_div(problem.k, k * splits) + 1)
        tactic = ContractionTactic(m, n, k, splits, warps=warps, stages=stages)
        programs = problem.tiles(tactic) * splits
        if splits > 1 and (problem.k % (k * splits) or programs > 6 * hardware.multiprocessors):
            continue
        needed = n <= max(32, power_of_two_above(problem.n)) and tactic.suits(problem)
        if needed and (together := _together(tactic, problem, op, hardware)):
            costs[tactic] = _microseconds(tactic, problem, op, hardware, together)
    seen: Counter[tuple[int, ...]] = Counter()
    for tactic in sorted(costs, key=lambda tactic: (costs[tactic], str(tactic))):
        tile = tactic.m, tactic.n, tactic.splits
        costs[tactic] *= 1.08 ** seen[tile]
        seen[tile] += 1
    return sorted(costs, key=lambda tactic: (costs[tactic], str(tactic)))


def _together(tactic: ContractionTactic, problem: Problem, op: Unpack, hardware: Hardware) -> int:
    """How many programs fit on one multiprocessor."""
    m, n, k, threads = tactic.m, tactic.n, tactic.k, 32 * tactic.warps
    copies = 2 if problem.passes > 1 else 1
    stage = n * k * op.bits // 8 + 4 * n * ceil_div(k, op.block) + m * k * problem.itemsize * copies
    weights = n * k * problem.itemsize // 4 * copies
    if hardware.architecture != 90:  # Hopper holds all fields until its products are done
        weights //= 2
    registers = (m * n * copies + weights) // threads + 48
    if registers > _MOST_REGISTERS:
        return 0
    return min(hardware.shared_bytes // (stage * tactic.stages), 65536 // (registers * threads))


def _microseconds(
    tactic: ContractionTactic, problem: Problem, op: Unpack, hardware: Hardware, together: int
) -> float:
    """From an H100's published rates for one multiprocessor. It only orders the tactics."""
    m, n, k = tactic.m, tactic.n, tactic.k
    each = ceil_div(problem.tiles(tactic) * tactic.splits, hardware.multiprocessors)
    together = min(each, together)
    warp_groups = min(tactic.widths) // (1 + tactic.holds_pairs_apart(problem.pair_distance))
    rate = 3e6 if warp_groups >= 16 * tactic.warps >= 64 else 1.5e6
    working = n * k / 70e3 + m * n * k * problem.passes * problem.itemsize / 2 / rate
    loading = (n * op.bits / 8 + min(m, problem.m) * problem.itemsize) * k / 30e3
    # Other programs hide a program's waits for memory and for its own products.
    trip = max(working, loading, (working + 0.1 + 0.6 / (tactic.stages - 1)) / together)
    ending = 0.7 + m * n * 1e-4 + (tactic.splits > 1) * (1 + m * n * tactic.splits * 5e-5)
    return each * ceil_div(problem.k, k * tactic.splits) * trip + each / together * ending
