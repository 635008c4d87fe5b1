"""Makes a matmul of a 1-D convolution with one tap, which is how speech models write a Linear.

It can then merge with its siblings, and its kernel can take slices of the result.
"""

from __future__ import annotations

from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, Conv, MatMul

_PLAIN = Conv(strides=(1,), dilations=(1,), before=(0,), after=(0,))


def multiply_single_taps(graph: Graph) -> Graph:
    return rewrite(graph, _as_matmul)


def _as_matmul(value: Value, rewriter: Rewriter) -> Value | None:
    if value.op != _PLAIN:
        return None
    x, w = value.inputs
    if w.shape[1] != 1 or x.dtype not in TENSOR_CORE_TYPES:
        return None
    return apply(MatMul(), x, ops.squeeze(w, 1))
