"""Non-maximum suppression with results of a fixed size, so that no shape depends on the data."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import clamp
from glassrt.compiler.frontend.ops.tensorrt.declaring import built_in, require_floats
from glassrt.compiler.frontend.registry import Site
from glassrt.ir import Value, ops
from glassrt.ir.ops.suppression import Suppress, suppress
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError

# EfficientNMS looks at this many of an image's best (box, class) pairs.
_CANDIDATES = 5000
_NARROWEST_CHUNK = 8  # narrower ones save less than their extra launches cost


@dataclass
class _Detections:
    """Each is [N, K], and the boxes [N, K, 4]. What is not `found` is junk."""

    found: Value
    scores: Value
    classes: Value
    numbers: Value  # of the boxes, among those given
    boxes: Value

    def outputs(self, dtype: dtypes.DType, no_class: int) -> tuple[Value, Value, Value, Value]:
        count = ops.reduce("sum", ops.cast(self.found, dtypes.INT32), [1])
        boxes = ops.where(ops.unsqueeze(self.found, -1), self.boxes, 0)
        scores = ops.where(self.found, self.scores, 0)
        classes = ops.where(self.found, self.classes, no_class)
        return count, ops.cast(boxes, dtype), ops.cast(scores, dtype), classes


@built_in("EfficientNMS_TRT")
def efficient_nms(
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    score_threshold: float = 0.5,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
) -> tuple[Value, ...]:
    _require_positive(max_output_boxes=max_output_boxes)
    corners, given = _operands(boxes, scores, anchors, box_coding)
    if score_activation:
        score_threshold = _logit(score_threshold)
    passing = _reaches(given, score_threshold, scores.dtype) & _is_foreground(
        given, background_class
    )
    best = _across_classes(corners, given, passing, iou_threshold, max_output_boxes, class_agnostic)
    if score_activation:
        best.scores = ops.pointwise("sigmoid", best.scores)
    *results, classes = best.outputs(boxes.dtype, no_class=0)
    return *results, ops.cast(classes, dtypes.INT32)


@built_in("EfficientNMS_ONNX_TRT")
def efficient_nms_indices(
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float = 0.5,
    iou_threshold: float = 0.5,
    max_output_boxes_per_class: int = 100,
    center_point_box: int = 0,
) -> Value:
    """Rows of (image, class, box). Despite its name, the limit counts an image's boxes."""
    limit = max_output_boxes_per_class
    _require_positive(max_output_boxes_per_class=limit)
    corners, given = _operands(boxes, scores, None, center_point_box)
    passing = _reaches(given, score_threshold, scores.dtype)
    best = _across_classes(corners, given, passing, iou_threshold, limit, 0)

    # The images' rows follow one another, and the last is repeated to the end.
    rows = best.found.size
    taken = ops.cast(ops.reshape(best.found, [rows]), dtypes.INT64)
    slots = ops.where(taken > 0, ops.scan("sum", taken, 0) - 1, -1)
    sources = ops.scatter(ops.full([rows], 0, dtypes.INT64), ops.iota(rows), slots, strict=False)
    total = ops.reduce("sum", taken, [0])
    source = ops.gather(sources, ops.minimum(ops.iota(rows), total - 1), strict=False)
    image, place = source / limit, source % limit
    picked = [ops.gather(x, image, place, strict=False) for x in (best.classes, best.numbers)]
    return ops.cast(ops.where(total > 0, ops.stack([image, *picked], 1), -1), dtypes.INT32)


@built_in("BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
def batched_nms(
    boxes: Value,
    scores: Value,
    *,
    topK: int,
    keepTopK: int,
    scoreThreshold: float = 0.0,
    iouThreshold: float = 0.5,
    numClasses: int | None = None,
    shareLocation: int | None = None,
    backgroundLabelId: int = -1,
    isNormalized: int = 1,
    clipBoxes: int = 1,
    caffeSemantics: int = 1,
    scoreBits: int = 16,
    site: Site,
) -> tuple[Value, ...]:
    """`scoreBits` let the original sort by fewer bits; this sorts by all."""
    _require_positive(topK=topK, keepTopK=keepTopK)
    corners, given = _operands(boxes, scores, None, 0)
    batch, count, classes = given.shape
    if numClasses is not None:
        ops.require_equal(classes, numClasses, "numClasses is not the scores' last dim")
    if shareLocation is not None:
        problem = f"with shareLocation={shareLocation}, that is not the boxes' third dim"
        ops.require_equal(corners.shape[2], 1 if shareLocation else classes, problem)

    passing = (given > scoreThreshold) & _is_foreground(given, backgroundLabelId)
    keys = ops.move_axis(ops.where(passing, given, -math.inf), 2, 1)
    rows, limit = batch * classes, min(topK, keepTopK)
    ranked, order = _best(ops.reshape(keys, (rows, count)), topK)
    row = ops.iota(rows, 0, 2)
    sides = _sides(_boxes_at(corners, row / classes, order, row % classes))
    # Boxes in pixels include their last row and column, but only Caffe's intersections do.
    op = Suppress(limit, int(not isNormalized), int(bool(caffeSemantics) and not isNormalized))
    kept = _suppress(op, sides, ranked, iouThreshold)

    survivors = ops.where(kept >= 0, _take(ranked, kept), -math.inf)
    final, places = _best(ops.reshape(survivors, (batch, classes * limit)), keepTopK)
    short = keepTopK - final.shape[1]
    final = ops.pad(final, (0, 0), (0, short), -math.inf)
    places = ops.pad(places, (0, 0), (0, short))
    image, labels = ops.iota(batch, 0, 2), places / limit
    numbers = ops.gather(_take(order, kept), image * classes + labels, places % limit, strict=False)
    chosen = _boxes_at(corners, image, numbers, labels)
    best = _Detections(
        final > -math.inf, final, labels, numbers, clamp(chosen, 0, 1) if clipBoxes else chosen
    )
    found, *results, labels = best.outputs(boxes.dtype, no_class=-1)
    if site.node.op_type == "BatchedNMS_TRT":
        found = ops.squeeze(found, 1)
    return found, *results, ops.cast(labels, boxes.dtype)


def _operands(
    boxes: Value, scores: Value, anchors: Value | None, coding: int
) -> tuple[Value, Value]:
    """Corners [N, boxes, 1 or classes, 4] and scores [N, boxes, classes], in float32."""
    require_floats(boxes=boxes, scores=scores, anchors=anchors)
    if coding not in (0, 1):
        raise ModelError(f"the box coding is {coding}, not 0 (corners) or 1 (centre and size)")
    if boxes.rank not in (3, 4) or scores.rank not in (3, 4):
        raise ShapeError(
            "boxes must be [N, boxes, 4] or [N, boxes, classes, 4], and scores [N, boxes, classes]"
        )
    scores = ops.cast(ops.squeeze(scores, 3) if scores.rank == 4 else scores, dtypes.FLOAT32)
    boxes = ops.cast(ops.unsqueeze(boxes, 2) if boxes.rank == 3 else boxes, dtypes.FLOAT32)
    batch, count, classes = scores.shape
    shape = (batch, count, 1 if boxes.shape[2] == 1 else classes, 4)
    boxes = ops.relabel(boxes, shape, "the boxes do not fit the scores")
    if anchors is not None:
        images = 1 if anchors.shape[:1] == (1,) else batch
        anchors = ops.relabel(anchors, (images, count, 4), "the anchors do not fit the boxes")
        anchors = ops.unsqueeze(ops.cast(anchors, dtypes.FLOAT32), 2)
    if coding == 0:
        return boxes if anchors is None else _sides(boxes) + _sides(anchors), scores
    centre, size = _halves(boxes)
    if anchors is not None:
        anchor_centre, anchor_size = _halves(anchors)
        centre = centre * anchor_size + anchor_centre
        size = ops.pointwise("exp", size) * anchor_size
    return ops.concat([centre - size * 0.5, centre + size * 0.5], -1), scores


def _across_classes(
    corners: Value, scores: Value, passing: Value, overlap: float, limit: int, agnostic: int
) -> _Detections:
    """One pass through each image's best candidates, whatever their classes."""
    batch, count, classes = scores.shape
    keys = ops.reshape(ops.where(passing, scores, -math.inf), (batch, count * classes))
    ranked, order = _best(keys, _CANDIDATES)
    image, divisor = ops.iota(batch, 0, 2), sym.maximum(classes, 1)
    sides = _sides(_boxes_at(corners, image, order / divisor, order % divisor))
    if not agnostic:
        labels = ops.cast(order % divisor, dtypes.FLOAT32)
        sides = ops.concat([sides, ops.unsqueeze(labels, -1)], -1)
    # A box goes when it reaches the threshold, not only when it passes it.
    kept = _suppress(
        Suppress(limit), sides, ranked, np.nextafter(np.float32(overlap), np.float32(-1))
    )
    chosen = _take(order, kept)
    numbers, labels = chosen / divisor, chosen % divisor
    boxes = _boxes_at(corners, image, numbers, labels)
    return _Detections(kept >= 0, _take(ranked, kept), labels, numbers, boxes)


def _best(keys: Value, most: int) -> tuple[Value, Value]:
    """Each row's largest keys, none of them NaN, and their places. Ties go to the lower place."""
    rows, length = keys.shape
    count, width = sym.minimum(length, most), math.isqrt(sym.hint(length) // most)
    if width < _NARROWEST_CHUNK:
        return ops.sort(keys, descending=True, count=count)
    # The best keys lie in the chunks with the best maxima, so two short sorts replace a long one.
    chunks = sym.ceildiv(length, width)
    padded = ops.pad(keys, (0, 0), (0, chunks * width - length), -math.inf)
    peaks = ops.reduce("max", ops.reshape(padded, (rows, chunks, width)), [2], keep=False)
    chosen = ops.sort(peaks, descending=True, count=sym.minimum(chunks, most))[1]
    places = ops.unsqueeze(ops.sort(chosen)[0], 2) * width + ops.iota(width)
    places = ops.reshape(places, (rows, chosen.shape[1] * width))
    ranked, order = ops.sort(_take(padded, places), descending=True, count=count)
    return ranked, _take(places, order)


def _suppress(op: Suppress, sides: Value, ranked: Value, overlap: float | np.floating) -> Value:
    candidates = ops.reduce("sum", ops.cast(ranked > -math.inf, dtypes.INT64), [1], keep=False)
    rows = ops.transpose(sides, (0, 2, 1))
    return suppress(op, rows, candidates, ops.constant(overlap, dtypes.FLOAT32))


def _take(rows: Value, places: Value) -> Value:
    return ops.take_along_axis(rows, places, 1, strict=False)


def _boxes_at(corners: Value, image: Value, number: Value, label: Value) -> Value:
    if corners.shape[2] == 1:
        return ops.gather(ops.squeeze(corners, 2), image, number, strict=False)
    return ops.gather(corners, image, number, label, strict=False)


def _halves(boxes: Value) -> tuple[Value, Value]:
    return ops.slice_axis(boxes, -1, 0, 2), ops.slice_axis(boxes, -1, 2, 2)


def _sides(boxes: Value) -> Value:
    """The lower corner, then the upper one."""
    a, b = _halves(boxes)
    return ops.concat([ops.minimum(a, b), ops.maximum(a, b)], -1)


def _reaches(scores: Value, threshold: float, given_as: dtypes.DType) -> Value:
    """The original compares in the scores' own type."""
    with np.errstate(over="ignore"):
        return scores >= float(np.asarray(threshold).astype(given_as))


def _is_foreground(scores: Value, background: int) -> Value:
    if background < 0:
        return ops.constant(True)
    return ~ops.equal(ops.iota(scores.shape[2]), background)


def _logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.inf if probability > 0 else -math.inf
    return math.log(probability / (1 - probability))


def _require_positive(**attributes: int) -> None:
    for name, number in attributes.items():
        if number < 1:
            raise ModelError(f"{name} must be at least 1, not {number}")
