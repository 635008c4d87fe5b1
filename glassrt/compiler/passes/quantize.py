"""Makes matmuls and convolutions with constant weights multiply in INT8 or FP8.

Scales are symmetric: one for each filter, and for the activation either a measured one or one for
each token, found at run time. Quantizing joins the producer, and scaling back the epilogue.
"""

from __future__ import annotations

import functools
from typing import Any

from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Node, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import Contraction, Conv, MatMul, is_finite
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.quantized import LARGEST, Quantize, dequantize, scaled
from glassrt.ir.ops.views import Broadcast, Reshape, Slice, Transpose
from glassrt.plan.precisions import EIGHT_BIT, Precisions
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

# Tensor cores are fed 16 bytes at a time. Fewer channels, as in a stem, would be mostly padding.
_FEWEST_CHANNELS = 16


def why_not_quantized(node: Node) -> str | None:
    if not isinstance(node.op, Contraction):
        return "only matmuls, convolutions and attentions multiply in 8 bits"
    w = node.inputs[1]
    if w.dtype.itemsize == 1 or packed_behind(w):
        return "the model already quantizes it"
    if w.array is None or (isinstance(node.op, MatMul) and (w.rank > 2 or node.op.exact)):
        return "it does not multiply by one constant matrix of weights"
    if w.array.shape[-1] < _FEWEST_CHANNELS:
        return f"it sums over fewer than {_FEWEST_CHANNELS} channels"
    return None if is_finite(w) else "its weights are not finite"


def quantize(graph: Graph, precisions: Precisions) -> Graph:
    if not precisions.uses_8_bits:
        return graph
    multiply = functools.partial(_multiply_in_8_bits, precisions=precisions)
    return rewrite(rewrite(graph, multiply), _shortcuts_in_8_bits)


def _multiply_in_8_bits(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    if not isinstance(value.op, Contraction):
        return None
    origins = value.node.origins or ()
    dtype = EIGHT_BIT.get(precisions.of(origins))
    # With no measurement, as in a branch that no sample took, the layer stays as it is.
    reach = precisions.reach_of(origins)
    if dtype is None or why_not_quantized(value.node) or not (reach or precisions.per_token):
        return None
    x, w = value.inputs
    made: dict[Any, Any] = rewriter.notes
    if (x, dtype, reach) not in made:
        made[x, dtype, reach] = _activation(x, dtype, reach, isinstance(value.op, Conv))
    steps, scale = made[x, dtype, reach]
    filters, filter_scales = _weights(w, dtype)
    sums = apply(value.op, steps, filters)
    if reach:
        return ops.cast(dequantize(sums, scale * filter_scales), value.dtype)
    # Apart, since the product of the two scales would be stored, and is too small for FP16.
    sums = dequantize(sums, filter_scales * (1 / LARGEST[dtype]))
    return ops.cast(dequantize(sums, scale), value.dtype)


def _activation(x: Value, dtype: DType, reach: float | None, image: bool) -> tuple[Value, Value]:
    """The steps, and the size of one; with no `reach`, the size of each token's largest."""
    if reach:
        scale = ops.constant(reach / LARGEST[dtype], dtypes.FLOAT32)
        return rounded_before_views(x, dtype, LARGEST[dtype] / reach), scale
    wide = ops.cast(x, dtypes.FLOAT32)
    largest = ops.reduce("max", abs(wide), range(1, x.rank) if image else [-1])
    largest = ops.maximum(largest, 1e-30)
    steps = scaled(Quantize(dtype, inverse=True), wide, LARGEST[dtype] / largest)
    return steps, largest


def rounded_before_views(x: Value, dtype: DType, gain: float) -> Value:
    """So that the views move bytes, and the producer's kernel can do the rounding."""
    moves = isinstance(x.op, Reshape | Transpose | Slice) and x.size == x.inputs[0].size
    if moves or isinstance(x.op, Broadcast):
        return apply(x.op, rounded_before_views(x.inputs[0], dtype, gain))
    wide = ops.cast(x, dtypes.FLOAT32)
    return scaled(Quantize(dtype, inverse=True), wide, ops.constant(gain, dtypes.FLOAT32))


def _weights(w: Value, dtype: DType) -> tuple[Value, Value]:
    """By ops that fold, and so leave a recipe."""
    w = ops.cast(w, dtypes.FLOAT32)
    largest = ops.reduce("max", abs(w), range(1, w.rank))
    scales = ops.where(largest > 0, largest / LARGEST[dtype], 1)
    return scaled(Quantize(dtype), w, scales), ops.reshape(scales, [-1])


def _shortcuts_in_8_bits(value: Value, rewriter: Rewriter) -> Value | None:
    """A residual add reads the bytes that the block's convolutions read, not a 16-bit copy."""
    if not is_function(rewriter.old.output, "add"):
        return None
    for position, old in enumerate(rewriter.old.inputs):
        found = _only_other_use(old, rewriter)
        if found is not None and is_function(value, "add"):
            scale = ops.constant(1 / found.inputs[1].scalar, dtypes.FLOAT32)
            other = rewriter.new[rewriter.old.inputs[1 - position]]
            return other + dequantize(rewriter.new[found], scale)
    return None


def _only_other_use(x: Value, rewriter: Rewriter) -> Value | None:
    """The quantized form of x, if convolutions read that and nothing else but this add reads x."""
    users = rewriter.graph.users
    others = [node.output for node in users[x] if node is not rewriter.old]
    if rewriter.graph.use_counts[x] != 2 or len(others) != 1:
        return None
    (steps,) = others
    if steps.op != Quantize(dtypes.INT8, inverse=True) or steps.inputs[1].scalar is None:
        return None
    return steps if isinstance(users[steps][0].op, Conv) and steps in rewriter.new else None
