"""Folds a norm into the matrix-vector product that reads it, which saves a launch in decoding."""

from __future__ import annotations

from glassrt.compiler.passes.fold_into_weights import is_safe_scale
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import MatMul, NormedMatMul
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
    if w.array is None or w.rank != 2 or rewriter.uses(w) > 1 or vector.size != length:
        return None
    if w.array.size > _MOST_WEIGHTS or w.array.shape[1] > NormedMatMul.LONGEST_ROW:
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
    product = apply(op, ops.reshape(x.inputs[0], vector.shape), w if gain is None else w * gain)
    return product if bias is None else product + apply(MatMul(), ops.reshape(bias, [1, -1]), w)


def _before_reshapes(x: Value, rewriter: Rewriter) -> Value:
    while isinstance(x.op, Reshape) and rewriter.uses(x) == 1:
        x = x.inputs[0]
    return x
