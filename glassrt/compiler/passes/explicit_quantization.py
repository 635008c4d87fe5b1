"""Uses the values behind a model's own DequantizeLinear nodes: in 8-bit products, or packed."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.blocks import expanded
from glassrt.compiler.passes.packed_weights import pack_operand
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.ops.linear import Contraction, Conv, MatMul
from glassrt.ir.ops.packed import DequantizeBlocks
from glassrt.ir.ops.quantized import (
    DequantizeWeights,
    dequantize,
    holds_8_bits,
    integer_conv,
    integer_matmul,
)
from glassrt.ir.ops.views import Reshape, Slice, Transpose
from glassrt.support import dtypes


class _Quantized(NamedTuple):
    steps: Value
    scale: Value
    zero: Value


def use_explicit_quantization(graph: Graph, float8: bool) -> Graph:
    """INT8 products are exact, and always taken. FP8 ones are not, and not on every GPU."""
    if not any(isinstance(n.op, DequantizeWeights | DequantizeBlocks) for n in graph.all_nodes()):
        return graph
    graph = rewrite(graph, functools.partial(_in_8_bits, float8=float8), pack_operand)
    return rewrite(graph, _fold_weights)


def _in_8_bits(value: Value, rewriter: Rewriter, float8: bool) -> Value | None:
    op = value.op
    if not isinstance(op, Contraction) or (isinstance(op, MatMul) and value.inputs[1].rank > 2):
        return None
    x, w = map(_behind_views, value.inputs)
    if x is None or w is None or w.steps.array is None or (x.scale.size, x.zero.size) != (1, 1):
        return None
    scales, zeros = _by_filter(w.scale), _by_filter(w.zero)
    if scales is None or zeros is None:
        return None
    x_zero = ops.reshape(x.zero, ())
    if dtypes.FLOAT8 in (x.steps.dtype, w.steps.dtype):
        plain = x.steps.dtype == w.steps.dtype and x_zero.scalar == zeros.scalar == 0
        if not (float8 and plain):
            return None
        sums = apply(op, x.steps, w.steps)
    elif isinstance(op, Conv):
        sums = integer_conv(op, x.steps, x_zero, w.steps, zeros)
    else:
        sums = integer_matmul(x.steps, x_zero, ops.transpose(w.steps, (1, 0)), zeros)
    return ops.cast(dequantize(sums, scales * ops.reshape(x.scale, ())), value.dtype)


def _behind_views(value: Value) -> _Quantized | None:
    """With the scale and the zero point either single, or spread over the operand's shape."""
    if isinstance(value.op, Cast) and dtypes.is_float(value.dtype):
        return _behind_views(value.inputs[0])
    if holds_8_bits(value) and value.inputs[0].shape == value.shape:
        return _Quantized(*value.inputs)
    if not isinstance(value.op, Reshape | Transpose | Slice):
        return None
    inner = _behind_views(value.inputs[0])
    if inner is None:
        return None
    viewed = [apply(value.op, inner.steps)]
    for parameter in inner[1:]:
        if parameter.size != 1:
            if parameter.array is None or sym.symbols_in(*inner.steps.shape, *value.shape):
                return None
            spread = np.broadcast_to(parameter.array, sym.fixed(inner.steps.shape))
            parameter = ops.constant(value.op.evaluate(spread))
        viewed.append(parameter)
    return _Quantized(*viewed)


def _by_filter(parameter: Value) -> Value | None:
    """None if it varies along the sum, as the scales of blocks do."""
    if parameter.array is None:
        return None
    rows = parameter.array.reshape(len(parameter.array), -1)
    return ops.constant(rows[:, 0].copy()) if (rows == rows[:, :1]).all() else None


def _fold_weights(value: Value, rewriter: Rewriter) -> Value | None:
    if isinstance(value.op, DequantizeBlocks):
        codes, scales, zeros = value.inputs
        return expanded(codes, value.op.kind, scales, zeros, value.op.blocks)
    if not isinstance(value.op, DequantizeWeights):
        return None
    steps, scale, zero = value.inputs
    if steps.dtype == dtypes.FLOAT8:
        return dequantize(steps, scale, zero)
    return (ops.cast(steps, dtypes.FLOAT32) - zero) * scale  # these ops leave a recipe
