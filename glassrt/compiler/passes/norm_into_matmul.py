"""Folds a norm into the matrix-vector product that reads it, which saves a launch in decoding."""

from __future__ import annotations

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.fold_into_weights import is_safe_scale
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.folding import evaluate_op
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import MatMul, NormedMatMul
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.views import Reshape
from glassrt.support import dtypes

# With more weights than this, streaming them takes far longer than a launch.
_MOST_WEIGHTS = 1 << 24


def fold_norm_into_matmul(value: Value, rewriter: Rewriter) -> Value | None:
    if value.op != MatMul() or value.inputs[0].dtype != dtypes.FLOAT32:
        return None
    vector, w = value.inputs
    length = vector.shape[-1]
    packed = packed_behind(w)
    if not packed and (w.array is None or rewriter.uses(w) > 1):
        return None
    if w.rank != 2 or vector.size != length:
        return None
    if sym.hint(w.size) > _MOST_WEIGHTS or sym.hint(length) > NormedMatMul.LONGEST_ROW:
        return None

    x, parameters = vector, {}
    for function in ("add", "mul"):
        x = _before_reshapes(x, rewriter)
        if is_function(x, function) and rewriter.uses(x) == 1 and x.inputs[1].array is not None:
            x, parameters[function] = x.inputs[0], ops.reshape(x.inputs[1], [-1])
    x = _before_reshapes(x, rewriter)
    whole = isinstance(x.op, Normalize) and x.op.row_length(x) == x.size == length
    if not whole or rewriter.uses(x) > 1:
        return None
    assert isinstance(x.op, Normalize)
    gain, bias = parameters.get("mul"), parameters.get("add")
    if any(p.size != length for p in parameters.values()):
        return None
    if gain is not None and not is_safe_scale(gain):
        return None

    op = NormedMatMul(epsilon=x.op.epsilon, center=x.op.center)
    gained = w
    if gain is not None and packed:  # its codes cannot take the gain, so the kernel applies it
        gained = apply(w.op, *packed._replace(column_gains=ops.reshape(gain, [1, -1])))
    elif gain is not None:
        gained = w * gain
    product = apply(op, ops.reshape(x.inputs[0], vector.shape), gained)
    if bias is None:
        return product
    if packed:
        w = ops.constant(evaluate_op(w.op, [np.asarray(x.array) for x in packed], [w.dtype])[0])
    return product + apply(MatMul(), ops.reshape(bias, [1, -1]), w)


def _before_reshapes(x: Value, rewriter: Rewriter) -> Value:
    while isinstance(x.op, Reshape) and rewriter.uses(x) == 1:
        x = x.inputs[0]
    return x
