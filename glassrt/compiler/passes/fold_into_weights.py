"""Folds padding into convolutions, and per-channel scales such as batch norm's into weights."""

from __future__ import annotations

import dataclasses

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import Pad
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import Conv, MatMul
from glassrt.ir.ops.views import Transpose, inverse
from glassrt.support import dtypes

# Beyond this, scaled weights could leave FP16's range although the result would not.
_SAFE_SCALES = (2.0**-7, 2.0**7)


def fold_into_weights(graph: Graph) -> Graph:
    return rewrite(graph, _padding, _scale, _second_bias)


def is_safe_scale(scale: Value) -> bool:
    return scale.array is not None and _SAFE_SCALES[0] <= abs(scale.array).max() <= _SAFE_SCALES[1]


def _padding(value: Value, rewriter: Rewriter) -> Value | None:
    if not isinstance(value.op, Conv) or value.op.skips_padding:
        return None
    x, w = value.inputs
    perm = tuple(range(x.rank))
    if isinstance(x.op, Transpose):
        perm, x = x.op.perm, x.inputs[0]
    if not isinstance(x.op, Pad) or x.op.fill != 0:
        return None
    pad = x.op.permuted(inverse(perm))
    assert isinstance(pad, Pad)
    outer = (pad.before[0], pad.after[0], pad.before[-1], pad.after[-1])
    if set(outer) != {0} or not all(sym.provably_le(0, n) for n in pad.before + pad.after):
        return None
    op = dataclasses.replace(
        value.op,
        before=tuple(a + b for a, b in zip(value.op.before, pad.before[1:])),
        after=tuple(a + b for a, b in zip(value.op.after, pad.after[1:])),
    )
    return apply(op, ops.transpose(x.inputs[0], perm), w)


def _per_channel(value: Value, function: str) -> bool:
    if not is_function(value, function) or value.dtype != dtypes.FLOAT32:
        return False
    x, parameter = value.inputs
    along_channels = set(parameter.shape[:-1]) <= {1} and x.shape == value.shape
    return parameter.array is not None and along_channels


def _own_weights(value: Value, rewriter: Rewriter) -> bool:
    if not isinstance(value.op, Conv | MatMul) or rewriter.uses(value) > 1:
        return False
    w = value.inputs[1]
    plain = w.array is not None and w.dtype == value.dtype
    return plain and rewriter.uses(w) == 1 and w.shape[0] == value.shape[-1]


def _scale(value: Value, rewriter: Rewriter) -> Value | None:
    if not _per_channel(value, "mul"):
        return None
    product, scale = value.inputs
    bias = None
    if _per_channel(product, "add") and rewriter.uses(product) == 1:
        product, bias = product.inputs
    # A single factor costs nothing in the epilogue, and a batch of matrices has no channels.
    if not _own_weights(product, rewriter) or scale.size == 1:
        return None
    x, w = product.inputs
    batched = w.rank > 2 and isinstance(product.op, MatMul)
    if batched or not is_safe_scale(scale):
        return None
    w = w * ops.reshape(scale, (-1,) + (1,) * (w.rank - 1))
    w.node.folding.names.update(value.node.origins or ())
    scaled = apply(product.op, x, w)
    return scaled if bias is None else scaled + bias * scale


def _second_bias(value: Value, rewriter: Rewriter) -> Value | None:
    if not (_per_channel(value, "add") and _per_channel(value.inputs[0], "add")):
        return None
    inner, second = value.inputs
    product, first = inner.inputs
    if rewriter.uses(inner) > 1 or not isinstance(product.op, Conv | MatMul):
        return None
    return product + (first + second)
