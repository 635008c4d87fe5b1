"""Non-maximum suppression. One program takes one row's boxes, a block at a time, in registers."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.pointwise import PointwiseTactic
from glassrt.ir.ops.suppression import Suppress
from glassrt.support import dtypes
from glassrt.symbolic import Dim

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

_OVERLAPS = """\
def overlaps(
    top, left, bottom, right, top2, left2, bottom2, right2, threshold,
    MARGIN: tl.constexpr, SHARED_MARGIN: tl.constexpr,
):
    height = tl.minimum(bottom, bottom2) - tl.maximum(top, top2)
    width = tl.minimum(right, right2) - tl.maximum(left, left2)
    shared = (height + SHARED_MARGIN) * (width + SHARED_MARGIN)
    shared = tl.where((height < 0) | (width < 0), 1.0 * SHARED_MARGIN * SHARED_MARGIN, shared)
    area = (bottom - top + MARGIN) * (right - left + MARGIN)
    area2 = (bottom2 - top2 + MARGIN) * (right2 - left2 + MARGIN)
    return tl.div_rn(shared, area + area2 - shared) > threshold"""

_SUPPRESS_ROW = """\
def suppress_row(
    corners, kept, n, count, limit, threshold, BLOCK: tl.constexpr, CLASSES: tl.constexpr,
    MARGIN: tl.constexpr, SHARED_MARGIN: tl.constexpr,
):
    lane = tl.arange(0, BLOCK)
    found = tl.full([], 0, tl.int64)
    start = tl.full([], 0, tl.int64)
    while (start < count) & (found < limit):
        alive = start + lane < count
        top, left, bottom, right, kind = load_boxes(corners, n, start + lane, alive, CLASSES)
        # Against the boxes kept from earlier blocks, whose positions other threads wrote.
        tl.debug_barrier()
        for first in range(0, found, 16):
            place = first + tl.arange(0, 16)[None, :]
            at = tl.load(kept + place, mask=place < found, other=0)
            top2, left2, bottom2, right2, kind2 = load_boxes(corners, n, at, place < found, CLASSES)
            hit = overlaps(
                top[:, None], left[:, None], bottom[:, None], right[:, None],
                top2, left2, bottom2, right2, threshold, MARGIN, SHARED_MARGIN,
            ) & (kind[:, None] == kind2)
            alive = alive & (tl.max((hit & (place < found)).to(tl.int32), 1) == 0)
        best = tl.min(tl.where(alive, lane, BLOCK), 0)
        while (best < BLOCK) & (found < limit):
            tl.store(kept + found, start + best)
            found += 1
            top3, left3, bottom3, right3, kind3 = load_boxes(
                corners, n, start + best, best < BLOCK, CLASSES
            )
            gone = overlaps(
                top, left, bottom, right,
                top3, left3, bottom3, right3, threshold, MARGIN, SHARED_MARGIN,
            )
            alive = alive & (lane > best) & ~(gone & (kind == kind3))
            best = tl.min(tl.where(alive, lane, BLOCK), 0)
        start += BLOCK
    for rest in range(found, limit, BLOCK):
        tl.store(kept + rest + lane, -1, mask=rest + lane < limit)"""


class SuppressTemplate(Template):
    """The corners must be in memory."""

    name = "suppress"

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[0].size)

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(256)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, Suppress)
        corners, counts, threshold = node.inputs
        rows, fields, length = corners.shape
        kernel.helpers.update(dict.fromkeys([_LOAD_BOXES, _OVERLAPS, _SUPPRESS_ROW]))
        (program,) = kernel.programs(rows)
        row = program if isinstance(program, int) else kernel.bounded("row", program, rows)
        count = kernel.read(counts, (row,)).code
        most = kernel.call("convert", dtypes.FLOAT32, kernel.read(threshold, ())).code
        at, n, limit, end = (kernel.integer(d).code for d in (row, length, node.op.limit, rows))
        boxes = f"{kernel.pointer(corners)} + {at} * {fields} * {n}"
        kept = f"{kernel.pointer(node.output)} + {at} * {limit}"
        with kernel.block(f"if {at} < {end}:"):
            constants = (
                f"{tactic.columns}, {fields == 5}, {node.op.margin}, {node.op.shared_margin}"
            )
            kernel.line(
                f"suppress_row({boxes}, {kept}, {n}, {count}, {limit}, {most}, {constants})"
            )
