"""Estimates which values 16-bit floats cannot hold, from the ops that make them.

It also knows which values did outgrow FP16, on samples or in runs.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

import numpy as np

from glassrt.compiler.fusion.bounds import largest_magnitude, reach_of_packed
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.control import Control, If
from glassrt.ir.ops.elementwise import Cast, is_function
from glassrt.ir.ops.linear import MatMul, NormedMatMul
from glassrt.ir.ops.loops import WriteRow
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.packed import Unpack
from glassrt.ir.ops.quantized import Dequantize, holds_8_bits
from glassrt.ir.ops.reductions import Normalize, Reduce, Scan, Softmax
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.views import Input
from glassrt.plan.precisions import FP16_MAX, Precisions
from glassrt.support import dtypes

# Squares overflow FP16 from here on, and an offset of this size leaves two bits of fraction.
_LARGE = 256.0
# A table of smaller values would lose its digits in FP16's subnormal range.
_TINY = 2.0**-12
# Other inputs will reach further than the samples did.
_HEADROOM = 4
_BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos", "atan", "asin", "acos")
_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan", "floor", "ceil", "round")


class Range(enum.IntEnum):
    ORDINARY = 0  # an activation, which is taken to fit
    RISKY = 1  # a sum, a quotient, a coordinate: stored as FP32
    WIDE = 2  # an integer or a square: also multiplied in FP32, which gives a RISKY product
    HUGE = 3  # holds a constant that does not fit, as do its products


class Ranges:
    """The range of each value of a graph, and of its subgraphs."""

    def __init__(self, graph: Graph, choices: Precisions) -> None:
        self._half = choices.half
        self._peaks = choices.peaks if self._half == dtypes.FLOAT16 else {}
        self._widened = choices.widened
        self._overflowing: set[Value] = set()  # in runs, and what is likely to follow them
        self._outgrown: set[Value] = set()
        self._known: dict[Value, Range] = {}
        self._variances: set[Value] = set()  # squares, and their sums and means
        self._visit(graph, {})

    def __getitem__(self, value: Value) -> Range:
        return self._known[value]

    def is_outgrown(self, value: Value) -> bool:
        return value in self._outgrown or value in self._overflowing

    def of_operands(self, anchor: Node) -> Range:
        least = Range.WIDE if is_exact(anchor) else Range.ORDINARY
        return max(least, *(self[x] for x in matrix_operands(anchor)))

    def _visit(self, graph: Graph, inputs: Mapping[Value, Range]) -> None:
        self._known.update(inputs)
        for node in graph.nodes:
            if self._peaks and self._was_too_large_or_small(node):
                self._outgrown.update(node.outputs)
            if self._widened and self._overflows(node):
                self._overflowing.update(node.outputs)
            if isinstance(node.op, Control):
                self._visit_control(node)
            elif node.output not in inputs:
                if self._is_variance(node.output):
                    self._variances.add(node.output)
                self._known.update((value, self._range_of(value)) for value in node.outputs)

    def _was_too_large_or_small(self, node: Node) -> bool:
        name = node.op.label if isinstance(node.op, Input) else (node.origins or ("",))[-1]
        if name not in self._peaks:  # such as a copy that a pass has added
            return not self._outgrown.isdisjoint(node.inputs)
        return self._peaks[name] * _HEADROOM > FP16_MAX or 0 < self._peaks[name] < _TINY

    def _overflows(self, node: Node) -> bool:
        """A large value is taken to stay large until a product, a norm or a bounded function."""
        if node.output.array is not None or node.output.dtype != dtypes.FLOAT32:
            return False
        if name_of(node) in self._widened or "*" in self._widened:
            return True
        tamed = isinstance(node.op, Softmax | Normalize) or is_function(node.output, *_BOUNDED)
        if tamed or node.op.role is Role.ANCHOR or self._divides_by_deviation(node.output):
            return False
        return not self._overflowing.isdisjoint(node.inputs)

    def _visit_control(self, node: Node) -> None:
        for subgraph in node.op.subgraphs():
            for inner, outer in zip(subgraph.inputs, subgraph_operands(node)):
                if outer in self._outgrown or node.output in self._outgrown:
                    self._outgrown.add(inner)
                if outer in self._overflowing:
                    self._overflowing.add(inner)
        given = [self[x] for x in subgraph_operands(node)]
        loops = not isinstance(node.op, If)
        results = given[: len(node.outputs)] if loops else [Range.ORDINARY] * len(node.outputs)
        while True:
            for subgraph in node.op.subgraphs():
                self._visit(subgraph, dict(zip(subgraph.inputs, given)))
                made = subgraph.outputs + _logged_rows(subgraph, len(results))
                results = [max(old, self[x]) for old, x in zip(results, made, strict=True)]
            if not loops or results == given[: len(results)]:
                break
            given[: len(results)] = results
        self._known.update(zip(node.outputs, results))

    def _range_of(self, value: Value) -> Range:
        op = value.op
        if not dtypes.is_float(value.dtype):
            return self._integer_range(value)
        if value.array is not None:
            return self._constant_range(value.array)
        if op.role is Role.ANCHOR:
            products = {Range.WIDE: Range.RISKY, Range.HUGE: Range.HUGE}
            return products.get(self.of_operands(value.node), Range.ORDINARY)
        if isinstance(op, Softmax | Normalize) or is_function(value, *_BOUNDED):
            return Range.ORDINARY
        if isinstance(op, Dequantize):
            scale = value.inputs[1].array if holds_8_bits(value) else None
            largest = 1.0 if scale is None else float(scale.max(initial=0)) * 448
            return Range.HUGE if largest > FP16_MAX else Range.ORDINARY
        if isinstance(op, Unpack):  # tensor cores get the weights with or without their gains
            reaches = [reach_of_packed(value, with_gains) for with_gains in (False, True)]
            outside = max(reaches) > FP16_MAX or 0 < min(reaches) < _TINY
            return Range.HUGE if outside and self._half == dtypes.FLOAT16 else Range.ORDINARY
        if isinstance(op, PartialMoments):
            return Range.RISKY
        if self._divides_by_deviation(value):
            return Range.ORDINARY
        operands = _operands_that_matter(value)
        inherited = max(map(self.__getitem__, operands), default=Range.ORDINARY)
        if isinstance(op, Pad):
            inherited = max(inherited, self._constant_range(np.asarray(float(op.fill))))
        if inherited is Range.WIDE and self._is_tamed(value):
            inherited = Range.RISKY
        return max(inherited, _growth(value))

    def _is_variance(self, value: Value) -> bool:
        if _is_square(value) or isinstance(value.op, PartialMoments):
            return True
        if isinstance(value.op, Concat):  # of the moments of a concat's pieces
            return self._variances.issuperset(value.inputs)
        keeps = value.op.role is Role.VIEW or isinstance(value.op, Reduce | Cast)
        if is_function(value, "add", "mul", "div", "maximum"):
            keeps = value.inputs[1].size == 1
        elif is_function(value, "sub"):  # the square of the mean, from moments
            keeps = value.dtype == dtypes.FLOAT64
        return keeps and value.inputs[0] in self._variances

    def _divides_by_deviation(self, value: Value) -> bool:
        """The last step of a norm that is spelled out, as those of very long rows are."""
        divisor = None
        if is_function(value, "div") and value.inputs[0].array is None:
            divisor = value.inputs[1]
        elif is_function(value, "mul"):
            gain = value.inputs[1]
            while gain.op.role is Role.VIEW or isinstance(gain.op, Cast):
                gain = gain.inputs[0]
            if is_function(gain, "div") and gain.inputs[0].scalar == 1:
                divisor = gain.inputs[1]
        return (
            divisor is not None
            and is_function(divisor, "sqrt")
            and divisor.inputs[0] in self._variances
        )

    def _integer_range(self, value: Value) -> Range:
        if value.dtype.itemsize == 1:
            return Range.ORDINARY
        if isinstance(value.op, Cast) and value.inputs[0].dtype.itemsize == 1:
            return Range.RISKY  # a widened flag or quantized value
        if is_function(value, "add", "sub") or value.op.role is Role.VIEW:
            return max([Range.RISKY, *(self[x] for x in value.inputs)])
        small = value.array is not None and (
            value.array.size == 0 or largest_magnitude(value.array) < _LARGE
        )
        return Range.RISKY if small else Range.WIDE

    def _is_tamed(self, value: Value) -> bool:
        """Whether an integer or a square is undone here, or only weighs an activation."""
        if is_function(value, "sqrt", "log", "log1p"):
            return True
        if is_function(value, "div"):
            return value.inputs[1].array is None
        return is_function(value, "mul") and any(
            x.array is None and self[x] < Range.WIDE for x in value.inputs
        )

    def _constant_range(self, array: np.ndarray) -> Range:
        if array.size == 0:
            return Range.ORDINARY
        largest = largest_magnitude(array)
        if not np.isfinite(largest):
            largest = largest_magnitude(array, finite=True)
        outside = largest > FP16_MAX or (array.size > 1 and 0 < largest < _TINY)
        if outside and self._half == dtypes.FLOAT16:
            return Range.HUGE
        return Range.RISKY if largest >= _LARGE else Range.ORDINARY


def name_of(node: Node) -> str:
    """The ONNX node or input that it stands for. One that a pass has added goes by its operand."""
    while not node.origins and node.inputs:
        node = node.inputs[0].node
    return node.op.label if isinstance(node.op, Input) else (node.origins or ("",))[-1]


def matrix_operands(anchor: Node) -> tuple[Value, ...]:
    """Those that tensor cores multiply. A vector that is normalized first stays as it is."""
    return anchor.inputs[isinstance(anchor.op, NormedMatMul) : 3]


def mask_operands(anchor: Node) -> tuple[Value, ...]:
    return anchor.inputs[3:]


def subgraph_operands(node: Node) -> tuple[Value, ...]:
    return node.inputs[isinstance(node.op, If) :]


def is_exact(anchor: Node) -> bool:
    return isinstance(anchor.op, MatMul) and anchor.op.exact


def _logged_rows(body: Graph, result_count: int) -> list[Value]:
    """What a loop's body writes into each of the results that it does not return."""
    rows = {x.inputs[0]: x.inputs[1] for x in body.effects if isinstance(x.op, WriteRow)}
    return [rows.get(log, log) for log in body.inputs[len(body.outputs) : result_count]]


def _operands_that_matter(value: Value) -> list[Value]:
    if is_function(value, "minimum", "maximum") and value.inputs[1].scalar is not None:
        never_reached = (value.inputs[1].scalar > 0) == is_function(value, "minimum")
        return list(value.inputs[: 2 - never_reached])
    if is_function(value, "add") and _is_negligible_bias(*value.inputs):
        return [value.inputs[0]]
    if isinstance(value.op, Sample):
        return [value.inputs[1], *value.op.images(value.inputs)]
    # Indices and conditions say nothing about the size of the result.
    return [x for x in value.inputs if dtypes.is_float(x.dtype) or isinstance(value.op, Cast)]


def _is_negligible_bias(x: Value, bias: Value) -> bool:
    """A tiny table needs FP32 for itself, but not for the activation that it is added to."""
    if is_function(x, "mul") and x.inputs[1].array is not None:  # a norm's gain
        x = x.inputs[0]
    activation = x.op.role is Role.ANCHOR or isinstance(x.op, Normalize)
    if not activation or bias.array is None:
        return False
    return bias.array.size == 0 or largest_magnitude(bias.array) < _TINY


def _is_square(value: Value) -> bool:
    return is_function(value, "mul") and value.inputs[0] is value.inputs[1]


def _growth(value: Value) -> Range:
    """The range of an op's result when its operands are ordinary."""
    leaves = is_function(value, *_GROWING)
    if isinstance(value.op, Reduce | Scan):
        # A depthwise convolution is a short sum, and as tame as any other convolution.
        leaves = value.op.kind in ("sum", "prod") and value.op.role is Role.ROW
    elif _is_square(value):
        return Range.ORDINARY if is_function(value.inputs[0], *_BOUNDED) else Range.WIDE
    elif is_function(value, "mul") and value.inputs[1].scalar is not None:
        leaves = abs(value.inputs[1].scalar) < _TINY
    elif is_function(value, "div"):
        divisor = value.inputs[1].array
        leaves = divisor is None or float(np.abs(divisor).min(initial=1)) <= 1 / _LARGE
    return Range.RISKY if leaves else Range.ORDINARY
