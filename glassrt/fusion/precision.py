"""Chooses where FP32 values become 16-bit.

Kernels always compute in FP32. Lower precision only changes what is stored between kernels and
what tensor cores multiply, so nothing can overflow inside a fused norm, softmax or mask.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

import numpy as np

from glassrt import dtypes
from glassrt.dtypes import DType
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.assemble import Pad
from glassrt.ir.ops.control import While
from glassrt.ir.ops.elementwise import Cast, is_function
from glassrt.ir.ops.reductions import Normalize, Reduce, Scan, Softmax

_HALF_TYPES = {"fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}
_FP16_MAX = 65504.0
_LARGE_FACTOR = 256.0
_SMALLEST_HALF_TABLE = 1 << 14  # biases and norm gains stay FP32: they cost nothing
_BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos", "atan", "asin", "acos")
_GROWING = ("exp", "pow", "sinh", "cosh", "tan", "floor", "ceil", "round")
_NEED_EXACT_OPERANDS = ("floor", "ceil", "round", "sin", "cos", "tan", "mod", "fmod")


class Range(enum.IntEnum):
    ORDINARY = 0  # an activation, which is taken to fit
    RISKY = 1  # a square, a sum, a quotient, an integer: stored as FP32
    HUGE = 2  # holds a constant that does not fit: not even multiplied in 16 bits


class Precision:
    def __init__(self, graph: Graph, mode: str, input_types: Mapping[Value, DType]) -> None:
        """`input_types` says how a subgraph's inputs are stored outside it."""
        self.mode = mode
        self.half = _HALF_TYPES.get(mode)
        self._graph = graph
        self._storage: dict[Value, DType] = dict(input_types)
        self._range: dict[Value, Range] = {}
        if self.half is not None:
            for node in graph.nodes:
                self._range.update((value, self._range_of(value)) for value in node.outputs)
            self._storage.update(dict.fromkeys(self._half_values(), self.half))

    def storage(self, value: Value) -> DType:
        return self._storage.get(value, value.dtype)

    def operand_type(self, anchor: Node) -> DType:
        """What an anchor's tensor cores multiply."""
        if self.half is None or anchor.inputs[0].dtype != dtypes.FLOAT32:
            return anchor.inputs[0].dtype
        huge = any(self._range[x] is Range.HUGE for x in matrix_operands(anchor))
        return dtypes.FLOAT32 if huge else self.half

    def _half_values(self) -> list[Value]:
        graph = self._graph
        exact = set(graph.outputs + graph.inputs)
        multiplied: set[Value] = set()  # read, through views, by tensor cores
        sensitive: set[Value] = set()  # a position or an angle, where rounding would show
        for node in reversed(graph.nodes):
            value = node.output
            if node.op.role is Role.ANCHOR and self.operand_type(node) == self.half:
                multiplied.update(matrix_operands(node))
            elif node.op.role is Role.OPAQUE:
                owned = len(node.outputs) if isinstance(node.op, While) else node.op.in_place
                exact.update(node.outputs + node.inputs[:owned])
            elif node.op.role is Role.VIEW and value in multiplied:
                multiplied.update(node.inputs)
            to_integer = isinstance(node.op, Cast) and dtypes.is_integer(value.dtype)
            passes_on = value in sensitive and node.op.role not in (Role.ANCHOR, Role.ROW)
            if to_integer or passes_on or is_function(value, *_NEED_EXACT_OPERANDS):
                sensitive.update(node.inputs)

        halves = []
        rounded: set[Value] = set()  # downstream of tensor cores, so no longer exact anyway
        for node in graph.nodes:
            value = node.output
            if node.op.role is Role.ANCHOR or not rounded.isdisjoint(node.inputs):
                rounded.add(value)
            if value.dtype != dtypes.FLOAT32 or value in exact or value in sensitive:
                continue
            if self._range[value] is Range.ORDINARY:
                table = value.array is not None and value.array.size >= _SMALLEST_HALF_TABLE
                worthwhile = value in multiplied or value in rounded or table
            else:
                worthwhile = value in multiplied and graph.use_counts[value] == 1
            if worthwhile:
                halves.append(value)
        return halves

    def _range_of(self, value: Value) -> Range:
        op = value.op
        if not dtypes.is_float(value.dtype):
            return Range.ORDINARY if value.dtype.itemsize == 1 else Range.RISKY
        if value.array is not None:
            return self._constant_range(value.array)
        if op.role is Role.ANCHOR:
            huge = any(self._range[x] is Range.HUGE for x in matrix_operands(value.node))
            return Range.HUGE if huge else Range.ORDINARY
        if isinstance(op, Softmax | Normalize) or is_function(value, *_BOUNDED):
            return Range.ORDINARY
        inherited = max(map(self._range.__getitem__, _operands_that_matter(value)), default=0)
        if isinstance(op, Pad):
            inherited = max(inherited, self._constant_range(np.asarray(float(op.fill))))
        return Range(max(inherited, _may_grow(value)))

    def _constant_range(self, array: np.ndarray) -> Range:
        if array.size == 0 or self.half != dtypes.FLOAT16:
            return Range.ORDINARY
        largest = max(abs(float(array.max())), abs(float(array.min())))
        if not np.isfinite(largest):
            largest = float(np.abs(array[np.isfinite(array)]).max(initial=0))
        # A table of tiny values would lose its digits in FP16's subnormal range.
        too_small = array.size > 1 and 0 < largest < 2.0**-12
        return Range.HUGE if largest > _FP16_MAX or too_small else Range.ORDINARY


def matrix_operands(anchor: Node) -> tuple[Value, ...]:
    """Those that tensor cores multiply; attention's masks come after them."""
    return anchor.inputs[:3]


def _operands_that_matter(value: Value) -> list[Value]:
    if is_function(value, "minimum", "maximum") and value.inputs[1].scalar is not None:
        never_reached = (value.inputs[1].scalar > 0) == is_function(value, "minimum")
        return list(value.inputs[: 2 - never_reached])
    # Indices and conditions say nothing about the size of the result.
    return [x for x in value.inputs if dtypes.is_float(x.dtype) or isinstance(value.op, Cast)]


def _may_grow(value: Value) -> bool:
    if isinstance(value.op, Reduce | Scan):
        # A depthwise convolution is a short sum, and as tame as any other convolution.
        return value.op.kind in ("sum", "prod") and value.op.role is Role.ROW
    if is_function(value, "mul", "div"):
        a, b = value.inputs
        if b.array is None:
            return a is b or is_function(value, "div")
        sizes = np.abs(b.array.astype(np.float64))
        if is_function(value, "mul"):
            return bool(sizes.max(initial=0) >= _LARGE_FACTOR)
        return bool(sizes.min(initial=1) <= 1 / _LARGE_FACTOR)
    return is_function(value, *_GROWING)
