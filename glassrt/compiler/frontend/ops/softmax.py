"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.reductions import position_of_extreme
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.reductions import Reduce
from glassrt.support import dtypes


def softmax_axes(x: Value, axis: int | None, opset: int) -> list[int]:
    """Before opset 13, the input is flattened from the axis on."""
    if opset >= 13:
        return [-1 if axis is None else axis]
    return list(range(ops.positive_axis(1 if axis is None else axis, x.rank), x.rank))


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    return ops.softmax(x, softmax_axes(x, axis, site.opset))


def log_softmax_over(x: Value, axes: list[int]) -> Value:
    wide = ops.cast(x, dtypes.compute_type(x.dtype))
    shifted = wide - ops.reduce("max", wide, axes)
    return ops.cast(shifted - _log_of_total(shifted, axes), x.dtype)


def _log_of_total(shifted: Value, axes: Sequence[int]) -> Value:
    """log(sum(exp(shifted))), for rows whose largest element is 0."""
    # The largest term is 1. Adding the rest to it would round away a confident class's loss.
    peaks = ops.equal(shifted, 0)
    rest = ops.reduce("sum", ops.where(peaks, 0, ops.pointwise("exp", shifted)), axes)
    ties = ops.reduce("sum", ops.cast(peaks, shifted.dtype), axes) - 1
    return ops.pointwise("log1p", rest + ties)


@onnx_op("Log")
def log(x: Value) -> Value:
    """A LogSoftmax that is spelled out is as accurate as the operator."""
    if isinstance(x.op, Reduce) and x.op.kind == "sum" and is_function(x.inputs[0], "exp"):
        (shifted,) = x.inputs[0].inputs
        if is_function(shifted, "sub"):
            row, peak = shifted.inputs
            if peak.op == Reduce(x.op.axes, "max") and peak.inputs[0] is row:
                wide = ops.cast(shifted, dtypes.compute_type(x.dtype))
                return ops.cast(_log_of_total(wide, x.op.axes), x.dtype)
    return ops.pointwise("log", x)


@onnx_op("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    return log_softmax_over(x, softmax_axes(x, axis, site.opset))


@onnx_op("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    axes = [ops.positive_axis(each, x.rank) for each in softmax_axes(x, axis, site.opset)]
    first, end = axes[0], axes[-1] + 1
    length = sym.product(x.shape[first:end])
    rows = ops.reshape(x, (*x.shape[:first], length, *x.shape[end:]))
    chosen = ops.equal(ops.iota(length, first, rows.rank), position_of_extreme("max", rows, first))
    return ops.reshape(ops.cast(chosen, x.dtype), x.shape)
