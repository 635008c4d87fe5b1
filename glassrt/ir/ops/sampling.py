"""Weighted sums of an image's values at positions that data gives."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.elementwise import unwidened
from glassrt.ir.ops.views import View
from glassrt.ir.reader import Element, Reader
from glassrt.ir.taps import Interpolation, Traced
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, ravel

BAD_LEVEL = "a level's shape and start do not fit the pixels that there are"


@dataclass(frozen=True)
class Sample(Op):
    """For each query and head, the weighted sum of samples from one or more levels.

    Operands: coordinates [N, queries, heads, points, axes], with the innermost axis first, as in
    (x, y); weights [N, queries, heads, points]; and for each level an image [N, pixels, heads,
    channels], whose pixels form `spaces[level]`. The first `counts[0]` points belong to the first
    level, and so on. The result is [N, queries, heads, channels], and like the weights it is
    float32 where the images are of a half type.

    With no `spaces` there is one image, and then the levels' sizes [levels, axes] and first pixels
    [levels] as integer tensors.
    """

    role = Role.PULL
    interpolation: Interpolation
    counts: tuple[int, ...]
    spaces: tuple[Shape, ...] = ()

    def images(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[2:] if self.spaces else operands[2:3]

    def infer(self, coordinates: Value, weights: Value, image: Value, *_: Value) -> TensorType:
        return TensorType(
            dtypes.compute_type(image.dtype), (*coordinates.shape[:3], image.shape[-1])
        )

    def evaluate(self, coordinates: np.ndarray, weights: np.ndarray, *rest: Any) -> np.ndarray:
        total = np.zeros((*coordinates.shape[:3], rest[0].shape[-1]), rest[0].dtype)
        batch, head = np.arange(len(total))[:, None, None], np.arange(total.shape[2])
        for level, point in self._points():
            image, start, space = self._level_of(rest, level)
            if not image.size:
                continue
            place = np.moveaxis(coordinates[:, :, :, point], -1, 0)[::-1]
            weight = weights[:, :, :, point]
            for inside, pixel, share in self._corners(place, weight, space, np.int64):
                found = image[batch, np.where(inside, pixel + start, 0), head]
                found[~inside] = 0
                total += found * share[..., None]
        return total

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        total = None
        for level, point in self._points():
            total = self.accumulate(reader, node, index, level, point, total)
        assert total is not None
        return total

    def accumulate(
        self,
        reader: Reader,
        node: Node,
        index: Index,
        level: int,
        point: Dim,
        total: Element | None,
        integer: DType = dtypes.INT64,
    ) -> Element:
        """Add one point's sample. `integer` must hold the number of any pixel."""
        coordinates, weights = node.inputs[:2]
        image = self.images(node.inputs)[level if self.spaces else 0]
        batch, _, head, channel = index

        def read(value: Value, *at: Dim) -> Traced:
            return Traced(reader, reader.read(value, at))

        axes = range(sym.hint(coordinates.shape[-1]))
        place = [read(coordinates, *index[:3], point, axis) for axis in reversed(axes)]
        weight = read(weights, *index[:3], point)
        start = None
        if self.spaces:
            space = [Traced(reader, reader.integer(size)) for size in self.spaces[level]]
        else:
            space = [read(node.inputs[3], level, axis).astype(dtypes.INT64) for axis in axes]
            start = read(node.inputs[4], level).astype(dtypes.INT64)
            fits = _fits(start, space, Traced(reader, reader.integer(image.shape[1])))
            reader.report((~fits).element, (), node, BAD_LEVEL)

        for inside, pixel, share in self._corners(place, weight, space, integer):
            pixel = pixel if start is None else pixel + start.astype(integer)
            number: Any = np.where(inside, pixel, -1)
            found = reader.as_index(number.element, image.shape[1])
            term = reader.read(image, (batch, found.position, head, channel), found)
            here = reader.holds(found)
            if here is not None and not term.zero_outside:
                term = reader.call("where", image.dtype, here, term, reader.literal(0, image.dtype))
            term = reader.call("mul", weights.dtype, term, share.element)
            total = term if total is None else reader.call("add", weights.dtype, total, term)
        assert total is not None
        return total

    def _points(self) -> Iterator[tuple[int, int]]:
        levels = (level for level, count in enumerate(self.counts) for _ in range(count))
        return ((level, point) for point, level in enumerate(levels))

    def _level_of(self, operands: Sequence[np.ndarray], level: int) -> tuple[np.ndarray, int, Any]:
        if self.spaces:
            return operands[level], 0, np.array(self.spaces[level], np.int64)
        image, spaces, starts = operands
        if not _fits(int(starts[level]), spaces[level].tolist(), image.shape[1]):
            raise InputError(BAD_LEVEL)
        return image, int(starts[level]), spaces[level]

    def _corners(
        self, place: Any, weight: Any, space: Any, integer: Any
    ) -> Iterator[tuple[Any, Any, Any]]:
        """For each pixel that a point reads: whether it exists, its number, and its weight."""
        per_axis = []
        for coordinate, size in zip(place, space):
            extent, taps = size.astype(coordinate.dtype), []
            for position, share in self.interpolation.taps(coordinate, extent):
                inside = (position >= 0) & (position < extent)
                if share is not None:  # an infinite coordinate has NaN weights
                    share = np.where(inside, share, 0).astype(weight.dtype)
                taps.append((inside, position.astype(integer), share, size.astype(integer)))
            per_axis.append(taps)
        for corner in itertools.product(*per_axis):
            insides, positions, shares, sizes = zip(*corner)
            pixel = positions[0]
            for position, size in zip(positions[1:], sizes[1:]):
                pixel = pixel * size + position
            factors = [share for share in shares if share is not None]
            yield reduce(operator.and_, insides), pixel, reduce(operator.mul, [weight, *factors])


def _fits(start: Any, space: Sequence[Any], pixels: Any) -> Any:
    each = [(number >= 0) & (number <= pixels) for number in (start, *space)]
    return reduce(operator.and_, each) & (start + reduce(operator.mul, space) <= pixels)


def behind_views(value: Value, index: Index) -> tuple[Value, Index]:
    """The value that an element is really read from, and its index there."""
    while isinstance(value.op, View) or unwidened(value) is not value:
        if isinstance(value.op, View):
            index = value.op.source_index(value.inputs[0], index)
        value = value.inputs[0]
    return value, index


def lies_in_planes(image: Value) -> bool:
    """Whether a pixel's channels are apart in memory."""
    (source, first), (_, second) = (behind_views(image, (0, 0, 0, c)) for c in (0, 1))
    return image.shape[-1] == 1 or ravel(second, source.shape) - ravel(first, source.shape) != 1
