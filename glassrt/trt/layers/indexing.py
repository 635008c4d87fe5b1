"""Layers that read or write at indices, or that find them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from glassrt.support import dtypes
from glassrt.trt.enums import DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, index_type, integer, member, one_axis
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import BoundingBoxFormat, GatherMode, ScatterMode, TopKOperation

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer

_LARGEST_K = 3840
_MOST_BOXES = 5000


class IGatherLayer(ILayer):
    _kind = LayerType.GATHER
    axis = Attribute(integer(), 0)
    mode = Attribute(member(GatherMode), GatherMode.DEFAULT)
    num_elementwise_dims = Attribute(integer(0), 0)

    def _write(self, w: Writer, x: Operand, indices: Operand) -> Operand:
        shared = self.num_elementwise_dims + w.batch
        require(dtypes.is_integer(indices.dtype), f"its indices {indices} are not integers")
        if self.mode == GatherMode.ND:
            return w.op("GatherND", x, indices.cast(dtypes.INT64), batch_dims=shared)
        axis = w.axis(self.axis, x.rank)
        if self.mode == GatherMode.ELEMENT:
            require(shared == w.batch, "num_elementwise_dims must be 0 in this mode")
            return w.op("GatherElements", x, indices, axis=axis)
        fits = shared <= min(1, axis, indices.rank)
        require(fits, "num_elementwise_dims must be 0, or 1 with an axis after the first")
        if not shared or indices.shape[0] == 1:
            return x.take(indices.squeeze(*range(shared)), axis)
        # Each item of the batch has indices of its own.
        rows = w.arange(x.size(0)).along(0, indices.rank) * x.size(axis)
        indices = indices.cast(dtypes.INT64)
        places = w.op("Where", indices < 0, indices + x.size(axis), indices)
        places = w.op("Where", (places >= 0) & (places < x.size(axis)), places + rows, 1 << 62)
        sizes = x.move(axis, 1).sizes()
        y = x.move(axis, 1).reshape([sizes[0] * sizes[1], *sizes[2:]]).take(places)
        before = range(indices.rank, indices.rank + axis - 1)
        return y.transpose([0, *before, *range(1, indices.rank), *range(before.stop, y.rank)])


class IScatterLayer(ILayer):
    _kind = LayerType.SCATTER
    _needs_explicit_batch = True
    axis = Attribute(integer(), 0)
    mode = Attribute(member(ScatterMode))

    def _write(self, w: Writer, x: Operand, indices: Operand, updates: Operand) -> Operand:
        x, updates = w.same_type(x, updates)
        require(dtypes.is_integer(indices.dtype), f"its indices {indices} are not integers")
        if self.mode == ScatterMode.ND:
            return w.op("ScatterND", x, indices.cast(dtypes.INT64), updates)
        return w.op("ScatterElements", x, indices, updates, axis=w.axis(self.axis, x.rank))


class IOneHotLayer(ILayer):
    _kind = LayerType.ONE_HOT
    _shape_inputs, _needs_explicit_batch = (2,), True
    axis = Attribute(integer())

    def _write(self, w: Writer, indices: Operand, values: Operand, depth: Operand) -> Operand:
        return w.op("OneHot", indices, depth, values, axis=w.axis(self.axis, indices.rank + 1))


class IReverseSequenceLayer(ILayer):
    _kind = LayerType.REVERSE_SEQUENCE
    _needs_explicit_batch = True
    batch_axis = Attribute(integer(0), 1)
    sequence_axis = Attribute(integer(0), 0)

    def _write(self, w: Writer, x: Operand, lengths: Operand) -> Operand:
        first = [w.axis(axis, x.rank) for axis in (self.sequence_axis, self.batch_axis)]
        require(first[0] != first[1], "batch_axis and sequence_axis must differ")
        order = first + [axis for axis in range(x.rank) if axis not in first]
        y = w.op("ReverseSequence", x.transpose(order), lengths.cast(dtypes.INT64))
        return y.transpose([order.index(axis) for axis in range(x.rank)])


class INonZeroLayer(ILayer):
    _kind = LayerType.NON_ZERO
    _needs_explicit_batch = True
    indices_type = Attribute(index_type, DataType.INT32)

    def _write(self, w: Writer, x: Operand) -> Operand:
        return w.op("NonZero", x).cast(self.indices_type)


class ITopKLayer(ILayer):
    _kind = LayerType.TOPK
    _most_inputs, _shape_inputs, _output_count = 2, (1,), 2
    op = Attribute(member(TopKOperation))
    k = Attribute(integer(0, _LARGEST_K), replaces=1)
    axes = Attribute(one_axis)
    indices_type = Attribute(index_type, DataType.INT32)

    def _write(self, w: Writer, x: Operand, k: Operand | None = None) -> Sequence[Operand]:
        (axis,) = w.axes(self.axes, x.rank)
        settings = {"axis": axis, "largest": int(self.op == TopKOperation.MAX)}
        values, indices = w.node("TopK", [x, k.elements() if k else [self.k]], settings, 2)
        return values, indices.cast(self.indices_type)


class INMSLayer(ILayer):
    """Gives rows of (image, class, box), each image's best first, and their number."""

    _kind = LayerType.NMS
    _most_inputs, _output_count, _needs_explicit_batch = 5, 2, True
    bounding_box_format = Attribute(member(BoundingBoxFormat), BoundingBoxFormat.CORNER_PAIRS)
    topk_box_limit = Attribute(integer(1, _MOST_BOXES), _MOST_BOXES)
    indices_type = Attribute(index_type, DataType.INT32)

    def _write(
        self, w: Writer, boxes: Operand, scores: Operand, most: Operand, *given: Operand | None
    ) -> Sequence[Operand]:
        fits = scores.rank == 3 and boxes.rank in (3, 4)
        require(fits, f"the boxes {boxes} and the scores {scores} do not have the ranks for NMS")
        boxes, scores = boxes.cast(dtypes.FLOAT32), self._best(w, scores.cast(dtypes.FLOAT32))
        iou, least = (
            x.cast(dtypes.FLOAT32) if x else w.constant(0, dtypes.FLOAT32)
            for x in (*given, None, None)[:2]
        )
        limits = [most.cast(dtypes.INT64), iou, least]
        centered = {"center_point_box": int(self.bounding_box_format)}
        batch, count, classes = scores.sizes()
        scores = scores.move(2, 1)
        if boxes.rank == 3:
            rows = w.op("NonMaxSuppression", boxes, scores, *limits, **centered)
        else:  # each class has boxes of its own, and so counts as an image
            boxes = boxes.move(2, 1).expand([1, classes, 1, 1]).reshape([batch * classes, count, 4])
            apart = scores.reshape([batch * classes, 1, count])
            rows = w.op("NonMaxSuppression", boxes, apart, *limits, **centered)
            pair = rows.take([0], 1)
            rows = w.op("Concat", pair / classes, pair % classes, rows.take([2], 1), axis=1)
        found = w.vector([rows.size(0)])
        rows = rows.take(w.node("TopK", [w.op("GatherND", scores, rows), found], {}, 2)[1])
        if batch != 1:  # the sort is stable
            rows = rows.take(w.node("TopK", [rows.take(0, 1), found], {"largest": 0}, 2)[1])
        return rows.cast(self.indices_type), found.reshape([]).cast(dtypes.INT32)

    def _best(self, w: Writer, scores: Operand) -> Operand:
        """Hides all but each image's `topk_box_limit` best scores."""
        batch, count, classes = scores.sizes()
        if isinstance(total := count * classes, int) and total <= self.topk_box_limit:
            return scores
        flat = scores.reshape([batch, total])
        flat = w.op("Where", w.op("IsNaN", flat), w.constant(-math.inf, flat.dtype), flat)
        values, places = w.node(
            "TopK", [flat, w.vector([total]).at_most(self.topk_box_limit)], {}, 2
        )
        hidden = w.constant(-math.inf, flat.dtype).expand([batch, total])
        return w.op("ScatterElements", hidden, places, values, axis=1).reshape(scores.sizes())
