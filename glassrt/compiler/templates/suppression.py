"""Non-maximum suppression. A program takes one block of a row's boxes, in registers.

It compares them with each other, and with the boxes that earlier blocks keep as those come in.
Blocks are handed out by tickets, so a program waits only for programs that have started.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Template, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.pointwise import PointwiseTactic
from glassrt.ir.ops.suppression import Suppress
from glassrt.support import dtypes
from glassrt.symbolic import Dim

_MANY_BOXES = 2048  # from which the chain of blocks takes longer than a block's own comparisons

_LOAD_BOXES = """\
def load_boxes(corners, n, at, mask, CLASSES: tl.constexpr):
    top = tl.load(corners + at, mask=mask, other=0).to(tl.float32)
    left = tl.load(corners + n + at, mask=mask, other=0).to(tl.float32)
    bottom = tl.load(corners + 2 * n + at, mask=mask, other=0).to(tl.float32)
    right = tl.load(corners + 3 * n + at, mask=mask, other=0).to(tl.float32)
    kind = tl.zeros_like(top)
    if CLASSES:
        kind = tl.load(corners + 4 * n + at, mask=mask, other=0).to(tl.float32)
    return top, left, bottom, right, kind"""

# A rounded quotient exceeds the threshold if the exact one does so by half a spacing. Near that
# point the multiply-add is exact, so this decides as a division would, which has branches.
_OVERLAPS = """\
def overlaps(
    top, left, bottom, right, kind, corners, n, at, mask, threshold,
    CLASSES: tl.constexpr, MARGIN: tl.constexpr, SHARED_MARGIN: tl.constexpr,
):
    top2, left2, bottom2, right2, kind2 = load_boxes(corners, n, at, mask, CLASSES)
    height = tl.minimum(bottom, bottom2) - tl.maximum(top, top2)
    width = tl.minimum(right, right2) - tl.maximum(left, left2)
    shared = (height + SHARED_MARGIN) * (width + SHARED_MARGIN)
    shared = tl.where((height < 0) | (width < 0), 1.0 * SHARED_MARGIN * SHARED_MARGIN, shared)
    area = (bottom - top + MARGIN) * (right - left + MARGIN)
    area2 = (bottom2 - top2 + MARGIN) * (right2 - left2 + MARGIN)
    union = area + area2 - shared
    shared = tl.where(union < 0, -shared, shared)
    union = tl.abs(union)
    following = (threshold.to(tl.int32, bitcast=True) + 1).to(tl.float32, bitcast=True)
    above = tl.fma(-threshold, union, shared) > tl.abs(following - threshold) * 0.5 * union
    above |= (threshold < 0) & (shared >= 0) & (union > 0)
    return above & (kind == kind2) & mask"""

# The two words after a row's places start at -1. They count the tickets, and the progress:
# the blocks that are settled in its high half, and the boxes that they keep in its low half.
_SUPPRESS_BLOCK = """\
def suppress_block(
    corners, kept, n, count, limit, threshold, BLOCK: tl.constexpr, CLASSES: tl.constexpr,
    MARGIN: tl.constexpr, SHARED_MARGIN: tl.constexpr,
):
    block = tl.atomic_add(kept + limit, 1, sem="relaxed") + 1
    progress = kept + limit + 1
    if (tl.atomic_add(progress, 0, sem="acquire") + 1) & 0xFFFFFFFF < limit:
        lane = tl.arange(0, BLOCK)[:, None]
        bit = tl.arange(0, 32)[None, :]
        word = tl.arange(0, BLOCK // 32)[None, :]
        start = block * BLOCK
        alive = start + lane < count
        top, left, bottom, right, kind = load_boxes(corners, n, start + lane, alive, CLASSES)

        # For each box, a bit for each earlier one of the block that overlaps it.
        rivals = tl.zeros([BLOCK, BLOCK // 32], tl.int32)
        for part in range(BLOCK // 32):
            other = start + 32 * part + bit
            hit = overlaps(
                top, left, bottom, right, kind, corners, n, other, other < count, threshold,
                CLASSES, MARGIN, SHARED_MARGIN,
            )
            bits = tl.where(hit & (32 * part + bit < lane), 1 << bit, 0)
            rivals = tl.where(word == part, tl.sum(bits, 1, keep_dims=True), rivals)

        news = tl.full([], 0, tl.int64)
        found = tl.full([], 0, tl.int64)
        hits = tl.zeros([BLOCK, 32], tl.int1)
        for earlier in range(block):
            while (news >> 32 <= earlier) & (news & 0xFFFFFFFF < limit):
                news = tl.atomic_add(progress, 0, sem="acquire") + 1
            known = found
            found = news & 0xFFFFFFFF
            for first in range(tl.where(found < limit, known, found), found, 32):
                there = first + bit < found
                at = tl.load(kept + first + bit, mask=there, other=0, cache_modifier=".cg")
                hits |= overlaps(
                    top, left, bottom, right, kind, corners, n, at, there, threshold,
                    CLASSES, MARGIN, SHARED_MARGIN,
                )

        if found < limit:
            # A box stays if no rival does. Each round gets at least one more box right.
            alive &= tl.max(hits.to(tl.int32), 1, keep_dims=True) == 0
            stays = alive.to(tl.int32)
            changes = tl.max(stays)
            while changes > 0:
                staying = tl.sum(tl.reshape(stays, [BLOCK // 32, 32]) << bit, 1)[None, :]
                beaten = tl.max(((rivals & staying) != 0).to(tl.int32), 1, keep_dims=True)
                now = (alive & (beaten == 0)).to(tl.int32)
                changes = tl.max(now ^ stays)
                stays = now
            place = found + tl.cumsum(stays, 0) - 1
            tl.store(kept + place, start + lane, mask=(stays != 0) & (place < limit))
            news = ((block + 1) << 32) + found + tl.sum(stays)
            tl.debug_barrier()
            tl.atomic_xchg(progress, news - 1, sem="release")"""


class SuppressTemplate(Template):
    """The corners must be in memory. A launch uses up its tickets, so it cannot be timed alone."""

    name = "suppress"

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[1].size)

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        many = size_at(self.group.root.inputs[1].shape[2], sizes) > _MANY_BOXES
        return [PointwiseTactic(256 if many else 128, warps=16)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, Suppress)
        _, corners, counts, threshold = node.inputs
        rows, fields, length = corners.shape
        kernel.helpers.update(dict.fromkeys([_LOAD_BOXES, _OVERLAPS, _SUPPRESS_BLOCK]))
        # Later blocks start last, and are not needed if their row has reached its limit by then.
        turn, program = kernel.programs(sym.ceildiv(length, tactic.columns), rows)
        row = program if isinstance(program, int) else kernel.bounded("row", program, rows)
        count = kernel.read(counts, (row,)).code
        most = kernel.call("convert", dtypes.FLOAT32, kernel.read(threshold, ())).code
        sizes = row, length, node.op.limit, rows, turn * tactic.columns
        at, n, limit, end, first = (kernel.integer(size).code for size in sizes)
        boxes = f"{kernel.pointer(corners)} + {at} * {fields} * {n}"
        kept = f"{kernel.pointer(node.output)} + {at} * ({limit} + 2)"
        with kernel.block(f"if ({at} < {end}) & ({first} < {count}):"):
            constants = (
                f"{tactic.columns}, {fields == 5}, {node.op.margin}, {node.op.shared_margin}"
            )
            kernel.line(
                f"suppress_block({boxes}, {kept}, {n}, {count}, {limit}, {most}, {constants})"
            )
