"""Operators that pick elements by their values."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import dims_of, onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.compaction import Compact, unraveled
from glassrt.ir.ops.loops import Trip
from glassrt.ir.ops.suppression import Suppress, suppress
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.errors import notice

_LARGEST_USEFUL_BOUND = 1 << 22
_FIRST_ROOM = 1 << 18
_SCAN_BLOCK = 4096  # one program scans a row, so a long vector is cut into rows of this length


def _running_count(mask: Value) -> tuple[Value, Value]:
    """How many elements of a bool vector are true up to each, and in all."""
    ones = ops.cast(mask, dtypes.INT64)
    if sym.hint(mask.size) <= 4 * _SCAN_BLOCK:
        running = ops.scan("sum", ones, 0)
        last = ops.dims_tensor([mask.size - 1])
        return running, ops.gather(running, last, strict=False)  # 0 if the mask is empty
    blocks = sym.ceildiv(mask.size, _SCAN_BLOCK)
    padded = ops.pad(ones, [0], [blocks * _SCAN_BLOCK - mask.size])
    rows = ops.reshape(padded, (blocks, _SCAN_BLOCK))
    totals = ops.reduce("sum", rows, [1])
    running = ops.scan("sum", totals, 0) - totals + ops.scan("sum", rows, 1)
    running = ops.slice_axis(ops.reshape(running, [rows.size]), 0, 0, mask.size)
    return running, ops.reduce("sum", totals, [0])


def _as_count(total: Value, most: sym.Dim) -> sym.Dim:
    """Buffers and grids take a count's bound, so a huge one gives way to room that grows."""
    if sym.hint(most) <= _LARGEST_USEFUL_BOUND:
        return ops.as_dim(total, high=most)
    notice(
        f"{current_scope().label} could select up to {sym.hint(most):,} items. The engine keeps "
        f"room for {_FIRST_ROOM:,}, and repeats a run with more room when it needs to."
    )
    return ops.as_dim(total, room=_FIRST_ROOM)


def true_positions(mask: Value) -> Value:
    """The positions at which a bool vector is true, in order."""
    running, total = _running_count(mask)
    count = _as_count(total, mask.size)
    return apply(Compact(count), ops.where(mask, running - 1, -1))


@onnx_op("NonZero")
def non_zero(x: Value) -> Value:
    flat = true_positions(ops.cast(ops.reshape(x, [x.size]), dtypes.BOOL))
    if x.rank == 0:
        return ops.full([0, flat.size], 0, dtypes.INT64)
    return ops.stack(unraveled(flat, x.shape), 0)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    size = x.shape[ops.positive_axis(axis, x.rank)]
    mask = ops.reshape(condition, [condition.size])
    mask = ops.slice_axis(mask, 0, 0, sym.minimum(mask.size, size))
    return ops.gather(x, true_positions(mask), axis=axis, strict=False)


@onnx_op("TopK")
def top_k(
    x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    size = x.shape[ops.positive_axis(axis, x.rank)]
    problem = "K is negative, or larger than the axis"
    if isinstance(k, Value) and k.symbolic is None:
        ops.check((k >= 0) & (k <= size), problem)
        count = ops.as_dim(ops.minimum(ops.maximum(k, 0), size), high=size)
    else:
        (count,) = dims_of(k) if isinstance(k, Value) else [k]
        ops.require_le(0, count, problem)
        ops.require_le(count, size, problem)
    return ops.sort(x, axis, descending=bool(largest), count=count)


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batch, classes, count = scores.shape
    boxes = ops.relabel(boxes, (batch, count, 4), "the boxes do not fit the scores")
    if most_per_class is None or scores.size == 0:
        return ops.full([0, 3], 0, dtypes.INT64)
    most = ops.minimum(ops.maximum(ops.reshape(most_per_class, ()), 0), count)
    rows, limit = batch * classes, ops.as_dim(most, high=count)
    if limit == 0:
        return ops.full([0, 3], 0, dtypes.INT64)

    # A NaN score goes last, where any threshold leaves it out.
    scores = ops.where(ops.pointwise("is_nan", scores), dtypes.lowest(scores.dtype), scores)
    ranked, order = ops.sort(ops.reshape(scores, (rows, count)), descending=True)
    candidates = ops.full([rows], 0, dtypes.INT64) + count
    if score_threshold is not None:
        passing = ops.cast(ranked > ops.reshape(score_threshold, ()), dtypes.INT64)
        candidates = ops.reduce("sum", passing, [1], keep=False)
    threshold = ops.constant(0, boxes.dtype) if iou_threshold is None else iou_threshold
    ops.check((threshold >= 0) & (threshold <= 1), "the IoU threshold is not between 0 and 1")

    a, b = (ops.slice_axis(boxes, 2, start, 2) for start in (0, 2))
    ends = [a - b / 2, a + b / 2] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)]
    image = ops.iota(rows, 0, 2) / classes
    corners = ops.transpose(ops.gather(ops.concat(ends, 2), image, order, strict=False), [0, 2, 1])
    kept = suppress(Suppress(limit), corners, candidates, ops.reshape(threshold, ()))

    kept = ops.reshape(kept, [kept.size])
    places = true_positions(kept >= 0)
    row = places / limit
    box = ops.gather(order, row, ops.gather(kept, places, strict=False), strict=False)
    return ops.stack([row / classes, row % classes, box], 1)


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    slices = ops.move_axis(x, axis, 0)
    count = slices.shape[0]
    rows = ops.reshape(slices, (count, sym.product(slices.shape[1:])))
    order, turn = _lexical_order(rows), ops.iota(count)

    def take(values: Value, positions: Value) -> Value:
        return ops.gather(values, positions, strict=False)

    differences = ~ops.equal(take(rows, order), take(rows, take(order, turn - 1)))
    differs = ops.reduce("max", ops.cast(differences, dtypes.INT32), [1], keep=False) > 0
    opens = differs | ops.equal(turn, 0)
    starts = true_positions(opens)
    following = ops.iota(starts.size) + 1
    firsts = take(order, starts)  # the sort is stable
    counts = ops.where(following < starts.size, take(starts, following), count) - starts
    groups = _running_count(opens)[0] - 1
    if not sorted:
        firsts, by_appearance = ops.sort(firsts)
        counts = take(counts, by_appearance)
        groups = take(_placed(ops.iota(starts.size), by_appearance), groups)
    return ops.gather(x, firsts, axis=axis, strict=False), firsts, _placed(groups, order), counts


def _placed(values: Value, permutation: Value) -> Value:
    return ops.scatter(ops.full(values.shape, 0, values.dtype), values, permutation, strict=False)


def _lexical_order(rows: Value) -> Value:
    """Sorts by each column in turn, from the last."""
    count, width = rows.shape
    if width in (0, 1):
        return ops.sort(ops.squeeze(rows, 1))[1] if width == 1 else ops.iota(count)

    def trip(number: Value, carried: list[Value]) -> Trip:
        (order,) = carried
        keys = ops.gather(rows, order, (width - 1) - number, strict=False)
        return Trip([ops.gather(order, ops.sort(keys)[1], strict=False)])

    return ops.loop(trip, [ops.iota(count)], width)[0][0]
