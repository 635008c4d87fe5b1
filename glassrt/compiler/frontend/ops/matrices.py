"""Matrix products, triangles and determinants."""

from __future__ import annotations

from typing import Any

from glassrt.compiler.frontend.ops.reductions import position_of_extreme
from glassrt.compiler.frontend.registry import onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@onnx_op("Gemm", since=29)
def batched_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise ShapeError("B must be a matrix")
    a = ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = ops.move_axis(b, -1, -2) if transB else b
    fractions = dtypes.is_integer(a.dtype) and (alpha % 1 or beta % 1 or min(alpha, beta) < 0)
    dtype = dtypes.FLOAT64 if fractions else a.dtype
    result = ops.cast(ops.matmul(a, b), dtype) * alpha
    if c is not None and beta != 0:
        result = result + ops.broadcast_to(ops.cast(c, dtype) * beta, result.shape)
    return ops.cast(result, a.dtype)


@onnx_op("Gemm", attributes_of=batched_gemm)
def gemm(a: Value, b: Value, c: Value | None = None, **attributes: Any) -> Value:
    if a.rank != 2:
        raise ShapeError("A must be a matrix")
    return batched_gemm(a, b, c, **attributes)


@onnx_op("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ShapeError("the input must have at least two axes")
    diagonal = ops.iota(x.shape[-1], 1, 2) - ops.iota(x.shape[-2], 0, 2)
    limit = 0 if k is None else ops.cast(ops.reshape(k, ()), dtypes.INT64)
    return ops.where(diagonal >= limit if upper else diagonal <= limit, x, 0)


@onnx_op("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting, unrolled: each step leaves a smaller matrix."""
    if x.rank < 2:
        raise ShapeError("the input must have at least two axes")
    size = static_size(ops.require_equal(x.shape[-2], x.shape[-1], "the matrices are not square"))
    batch, rows = x.shape[:-2], x.rank - 2
    a = ops.cast(ops.reshape(x, (*batch, size, size)), dtypes.compute_type(x.dtype))
    result = ops.full((*batch, 1, 1), 1, a.dtype)
    for left in reversed(range(size)):
        chosen = position_of_extreme("max", abs(ops.slice_axis(a, -1, 0, 1)), rows)
        row = ops.take_along_axis(a, ops.broadcast_to(chosen, (*batch, 1, left + 1)), rows, False)
        pivot = ops.slice_axis(row, -1, 0, 1)
        result = ops.copy(result * ops.where(chosen > 0, -pivot, pivot))
        swapped = ops.equal(ops.iota(left, 0, 2) + 1, chosen)
        rest = ops.where(swapped, ops.slice_axis(a, -2, 0, 1), ops.slice_axis(a, -2, 1, left))
        factors = ops.slice_axis(rest, -1, 0, 1) / ops.where(ops.equal(pivot, 0), 1, pivot)
        a = ops.copy(ops.slice_axis(rest - factors * row, -1, 1, left))
    return ops.cast(ops.reshape(result, batch), x.dtype)
