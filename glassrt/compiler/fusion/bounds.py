"""Proves limits that a value keeps to for any input, its infinities and NaNs aside."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import Graph, Value
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.elementwise import Cast, Copy, is_function
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.linear import Contraction, NormedMatMul
from glassrt.ir.ops.packed import Unpack
from glassrt.ir.ops.reductions import Normalize, Reduce, Softmax
from glassrt.ir.ops.views import View
from glassrt.support import dtypes
from glassrt.support.slabs import Box, map_slabs


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)


_ANY = Interval(-math.inf, math.inf)
_ARITHMETIC = ("add", "sub", "mul", "gelu", "gelu_tanh")  # GELU is no larger than its operand


class Bounds:
    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Interval] = {}
        # Through a second product, a limit would be so loose that a refit could undo the proof,
        # and with it the kernels.
        self._multiplied: set[Value] = set()
        for node in graph.nodes:
            if node.inputs and len(node.outputs) == 1:
                self._add(node.output)

    def __getitem__(self, value: Value) -> Interval:
        if value not in self._known:
            self._known[value] = _of_leaf(value)
        return self._known[value]

    def _add(self, value: Value) -> None:
        if not dtypes.is_float(value.dtype):
            return
        if reach := _own_reach(value):
            self._known[value] = Interval(-reach, reach)
            return
        self._known[value] = self._follow(value)
        if isinstance(value.op, Contraction) or not self._multiplied.isdisjoint(value.inputs):
            self._multiplied.add(value)

    def _follow(self, value: Value) -> Interval:
        op = value.op
        if isinstance(op, Contraction):
            return self._product(value)
        if isinstance(op, Attention):  # a weighted mean, or zeros
            return _hull(self[value.inputs[2]], Interval(0, 0))
        if is_function(value, "minimum", "maximum"):
            pick = min if is_function(value, "minimum") else max
            return Interval(*map(pick, *(self[x] for x in value.inputs)))
        if is_function(value, *_ARITHMETIC):
            reaches = [self[x].reach for x in value.inputs]
            reach = math.prod(reaches) if is_function(value, "mul") else sum(reaches)
            return Interval(-reach, reach) if math.isfinite(reach) else _ANY
        if sources := picked_from(value):
            fill = float(op.fill) if isinstance(op, Pad) else 0
            reach = _hull(*(self[x] for x in sources), Interval(fill, fill)).reach
            return Interval(-reach, reach)
        return _ANY

    def _product(self, value: Value) -> Interval:
        x, weights = value.inputs
        # The builder does not narrow a model's own halves, so their limits are not worth the time.
        if weights.array is None or not weights.array.size or value.dtype in dtypes.HALVES:
            return _ANY
        if isinstance(value.op, NormedMatMul):
            reach = math.sqrt(weights.array.shape[-1])
        else:
            reach = math.inf if x in self._multiplied else self[x].reach
        if math.isfinite(reach):
            reach *= _largest_row_sum(weights.array)
        return Interval(-reach, reach) if math.isfinite(reach) else _ANY


def _largest_row_sum(array: np.ndarray) -> float:
    """Of magnitudes, over all axes but the first."""

    def sums(box: Box, slab: np.ndarray) -> tuple[slice, np.ndarray]:
        with np.errstate(over="ignore"):
            return box[0], np.abs(slab.astype(np.float32, copy=False)).sum((*range(1, slab.ndim),))

    totals = np.zeros(len(array))
    for rows, part in map_slabs(sums, array):
        totals[rows] += part
    return float(totals.max())


def largest_magnitude(array: np.ndarray, finite: bool = False) -> float:
    """NaN if the array has one, unless only `finite` elements count. It must not be empty."""

    def largest(_: Box, slab: np.ndarray) -> float:
        return float(np.abs(slab[np.isfinite(slab)]).max(initial=0)) if finite else _largest(slab)

    return float(np.max([*map_slabs(largest, array)]))


def _largest(array: np.ndarray) -> float:
    if array.dtype not in dtypes.HALVES:
        return max(abs(float(array.max())), abs(float(array.min())))
    # NumPy compares halves one at a time. Their bits have the same order, and are 50 times faster.
    bits = max(int(array.view(np.int16).max()), int(array.view(np.uint16).max()) & 0x7FFF)
    return float(np.array(bits, np.uint16).view(array.dtype))


def reach_of_packed(value: Value, with_gains: bool = True) -> float:
    """No unpacked weight is larger. The value may also be some rows that were looked up."""
    assert isinstance(value.op, Unpack)
    tables = (
        ancestors([x], stop=lambda node: not dtypes.is_float(node.output.dtype))
        for x in value.inputs[1:]
    )
    zero, *factors = (largest_magnitude(np.asarray(nodes[0].output.array)) for nodes in tables)
    return (value.op.largest_code + zero) * math.prod(factors if with_gains else factors[:1])


def picked_from(value: Value) -> tuple[Value, ...]:
    """The operands of an op whose results are their elements, up to sign, or a fill."""
    op = value.op
    if isinstance(op, View | Copy | Cast | Gather | Pad):
        return value.inputs[:1]
    if isinstance(op, Reduce) and op.kind in ("max", "min"):
        return value.inputs
    if isinstance(op, Concat) or is_function(value, "minimum", "maximum", "abs", "neg"):
        return value.inputs
    return value.inputs[1:] if is_function(value, "where") else ()


def _own_reach(value: Value) -> float | None:
    """For an op that limits its results whatever its operands are."""
    if isinstance(value.op, Normalize):
        length = sym.product(value.shape[axis] for axis in value.op.axes)
        return math.sqrt(length) if isinstance(length, int) else None
    if isinstance(value.op, Unpack):
        return reach_of_packed(value)
    if isinstance(value.op, Softmax) or is_function(value, "tanh", "sigmoid", "erf", "sin", "cos"):
        return 1
    return None


def _of_leaf(value: Value) -> Interval:
    if value.array is not None and value.array.size > 1 and value.dtype in dtypes.HALVES:
        reach = largest_magnitude(value.array)
        return _ANY if math.isnan(reach) else Interval(-reach, reach)
    if value.array is not None and value.array.size:
        ends = np.array([*map_slabs(lambda _, x: (float(x.min()), float(x.max())), value.array)])
        found = Interval(float(ends.min()), float(ends.max()))
        return found if found.low <= found.high else _ANY  # NaN
    is_byte = value.dtype.itemsize == 1 and not dtypes.is_float(value.dtype)
    return Interval(-128, 255) if is_byte else _ANY


def _hull(*intervals: Interval) -> Interval:
    return Interval(min(x.low for x in intervals), max(x.high for x in intervals))
