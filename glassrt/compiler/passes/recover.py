"""Finds GELU, normalization and softmax in the arithmetic that exporters spell them with."""

from __future__ import annotations

import math

import numpy as np

from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.ops.elementwise import Cast, is_function, unwidened
from glassrt.ir.ops.reductions import Reduce
from glassrt.support import dtypes

_PROBES = np.concatenate([np.linspace(-6, 6, 49), [-1e3, -40, -11, 11, 40, 1e3]])
_MIXED_TYPES = {dtypes.FLOAT32, *dtypes.HALVES}
_LARGEST_SPELLING = 12
# Made of these, a formula that agrees at the probes cannot turn a corner somewhere else.
_SMOOTH = ("add", "sub", "mul", "div", "neg", "erf", "tanh")


def recover_functions(graph: Graph) -> Graph:
    return rewrite(graph, _gelu, _normalization, _softmax)


def _gelu(value: Value, rewriter: Rewriter) -> Value | None:
    """Any formula in one tensor that computes GELU is GELU, whatever its spelling."""
    if not is_function(value, "mul", "add", "div") or value.dtype == dtypes.FLOAT64:
        return None
    # Open up the newest operand until one tensor is left and the formula has its S-curve.
    frontier: set[Value] = {value}
    formula: list[Value] = []
    while len(frontier) > 1 or not any(is_function(x, "erf", "tanh") for x in formula):
        if not frontier or len(formula) == _LARGEST_SPELLING:
            return None
        newest = max(frontier, key=lambda x: x.node.serial)
        if not is_function(newest, *_SMOOTH):
            return None
        formula.append(newest)
        frontier = frontier - {newest} | {x for x in newest.inputs if x.scalar is None}
    if [x.type for x in frontier] != [value.type]:
        return None
    (x,) = frontier
    known = {x: _PROBES}
    with np.errstate(all="ignore"):
        for step in reversed(formula):
            known[step] = step.op.evaluate(
                *(np.asarray(known.get(v, v.scalar)) for v in step.inputs)
            )
    # Its constants were rounded to the model's type.
    tolerance = 2e-3 if x.dtype in dtypes.HALVES else 1e-6
    function = "gelu" if any(is_function(step, "erf") for step in formula) else "gelu_tanh"
    if np.allclose(known[value], FUNCTIONS[function].numpy(_PROBES), tolerance, tolerance):
        return ops.pointwise(function, x)
    return None


def _uncast(value: Value) -> Value:
    """Half-precision exports widen to float32 for the statistics, and narrow again."""
    while isinstance(value.op, Cast) and {value.dtype, value.inputs[0].dtype} <= _MIXED_TYPES:
        value = value.inputs[0]
    return value


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """a / b, also when spelled a * (1 / b)."""
    if is_function(value, "div"):
        return value.inputs[0], value.inputs[1]
    if is_function(value, "mul"):
        for a, operand in (value.inputs, value.inputs[::-1]):
            factor = _uncast(operand)
            if is_function(factor, "div") and factor.inputs[0].scalar == 1:
                return a, factor.inputs[1]
    return None


def _reduced(value: Value, kind: str) -> tuple[Value, tuple[int, ...]] | None:
    if isinstance(value.op, Reduce) and value.op.kind == kind:
        return value.inputs[0], value.op.axes
    if kind == "mean" and is_function(value, "div", "mul"):
        total, count = value.inputs[0], value.inputs[1].scalar
        if isinstance(total.op, Reduce) and count:
            count = count if is_function(value, "div") else 1 / count
            length = total.op.row_length(total.inputs[0])
            if isinstance(length, int) and math.isclose(count, length, rel_tol=2e-7):
                return _reduced(total, "sum")
    return None


def _less_its(value: Value, kind: str, axes: tuple[int, ...]) -> Value | None:
    """x, if the value is x minus its own mean or maximum."""
    reduced = _reduced(_uncast(value.inputs[1]), kind) if is_function(value, "sub") else None
    if reduced and reduced[1] == axes and _same_numbers(reduced[0], value.inputs[0]):
        return value.inputs[0]
    return None


def _same_numbers(a: Value, b: Value) -> bool:
    return unwidened(a) is unwidened(b)


def _normalization(value: Value, rewriter: Rewriter) -> Value | None:
    quotient = _quotient(value)
    if quotient is None or not is_function(_uncast(quotient[1]), "sqrt"):
        return None
    centered, variance, epsilon = quotient[0], _uncast(_uncast(quotient[1]).inputs[0]), 0.0
    if is_function(variance, "add") and variance.inputs[1].scalar is not None:
        variance, epsilon = variance.inputs[0], variance.inputs[1].scalar
    mean = _reduced(_uncast(variance), "mean")
    if mean is None or not is_function(mean[0], "mul"):
        return None
    if not all(_same_numbers(factor, centered) for factor in mean[0].inputs):
        return None
    x = _less_its(unwidened(centered), "mean", mean[1])
    rows = ops.cast(centered if x is None else x, value.dtype)
    return ops.normalize(rows, mean[1], epsilon, center=x is not None)


def _softmax(value: Value, rewriter: Rewriter) -> Value | None:
    quotient = _quotient(value)
    if quotient is None or not is_function(quotient[0], "exp"):
        return None
    total = _reduced(quotient[1], "sum")
    if total is None or total[0] is not quotient[0]:
        return None
    x = _less_its(quotient[0].inputs[0], "max", total[1])
    return None if x is None else ops.softmax(x, total[1])
