"""Matrix products."""

from __future__ import annotations

from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (ops.transpose(x, (1, 0) if flip else (0, 1)) for x, flip in ((a, transA), (b, transB)))
    result = ops.matmul(a, b) * alpha
    return result if c is None or beta == 0 else result + ops.broadcast_to(c * beta, result.shape)
