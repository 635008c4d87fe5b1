"""Rounds the weights of a plain model's matmuls to 4 or 8 bits. Activations stay as they are.

INT8 and FP8 have a symmetric scale for each row. INT4 has a scale and a zero for each block, which
are fitted to the block's weights by least squares.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.packed_weights import Codes, unpacking
from glassrt.compiler.passes.quantize import why_not_quantized
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Node, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.bits import bitcast
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.packed import Unpack
from glassrt.ir.ops.quantized import LARGEST, Quantize, scaled
from glassrt.plan import recipes
from glassrt.plan.precisions import EIGHT_BIT, Precisions
from glassrt.support import dtypes, progress, scratch
from glassrt.support.errors import BuildError, notice
from glassrt.support.slabs import in_threads

T = TypeVar("T")

BLOCK = 32
_TOP_CODE = 15
_REFINEMENTS = 2  # four give SmolLM2 no better a perplexity
_CHUNK = 1 << 17  # elements that stay in the CPU's cache through all the refinements


class _Fit(NamedTuple):
    zeros: np.ndarray
    scales: np.ndarray
    gains: np.ndarray  # each row's largest magnitude, which keeps the scales in FP16's range


# A tolerance tries the same weights many times.
_fits: weakref.WeakKeyDictionary[Value, _Fit] = weakref.WeakKeyDictionary()


def can_quantize_weights(node: Node) -> bool:
    return isinstance(node.op, MatMul) and not why_not_quantized(node)


def quantize_weights(graph: Graph, precisions: Precisions) -> Graph:
    if precisions.weights is None:
        return graph
    with progress.counting_bytes("Quantizing weights"):
        return rewrite(graph, functools.partial(_with_rounded_weights, precisions=precisions))


def announce_if_unused(graph: Graph, precisions: Precisions) -> None:
    packed = any(isinstance(node.op, Unpack) for node in graph.all_nodes())
    if precisions.weights and not (packed or precisions.raised):
        notice("weight_precision has no effect, since it finds no matmul with constant weights")


def _with_rounded_weights(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    precision = precisions.of_weights(value.node.origins or ())
    if precision is None or not can_quantize_weights(value.node) or value.inputs[1].size == 0:
        return None
    x, weights = value.inputs
    made: dict[Any, Any] = rewriter.notes
    if weights not in made:
        codes = _in_4_bits(weights) if precision == "int4" else _in_8_bits(weights, precision)
        made[weights] = unpacking(codes, weights.dtype)
    if made[weights] is None:
        raise BuildError(f"there is no room to quantize the weights {weights} while building")
    return apply(value.op, x, made[weights])


def _in_8_bits(weights: Value, precision: str) -> Codes:
    dtype = EIGHT_BIT[precision]
    peaks = np.concatenate(_by_rows(_peaks, weights))
    scales = ops.constant(np.maximum(peaks / LARGEST[dtype], np.finfo(np.float32).tiny))
    zero = ops.constant(np.zeros((1, 1), np.float32))
    codes = scaled(Quantize(dtype), ops.cast(weights, dtypes.FLOAT32), scales)
    blocks = 1, sym.hint(weights.shape[1])
    return Codes(dtype.name, bitcast(codes, dtypes.UINT8), zero, scales, blocks)


def _in_4_bits(weights: Value) -> Codes:
    if weights not in _fits:
        tables = zip(*_by_rows(_fitted, weights))
        _fits[weights] = _Fit(*(scratch.kept(np.concatenate(parts)) for parts in tables))
    # With a recipe, an engine file holds them only in this form, and not what is made from them.
    zeros, scales, gains = (ops.constant(x, recipe=recipes.literal(x)) for x in _fits[weights])
    (rows, length), count = weights.shape, scales.shape[1]
    padded = ops.pad(weights, (0, 0), (0, count * BLOCK - length))
    x, step, zero = (
        ops.reshape(ops.cast(table, dtypes.FLOAT32), (rows, count, -1))
        for table in (padded, ops.cast(scales, dtypes.FLOAT32) * gains, zeros)
    )
    nearest = ops.minimum(ops.maximum(ops.pointwise("round", x / step + zero), 0), _TOP_CODE)
    codes = ops.reshape(ops.cast(nearest, dtypes.UINT8), padded.shape)
    return Codes("uint4", ops.slice_axis(codes, 1, 0, length), zeros, scales, (1, BLOCK), gains)


def _by_rows(function: Callable[[np.ndarray], T], weights: Value) -> list[T]:
    array, (count, length) = weights.array, sym.fixed(weights.shape)
    step = max(1, _CHUNK // length)

    def of_rows(first: int) -> T:
        assert array is not None
        return function(np.ascontiguousarray(array[first : first + step, :], np.float32))

    progress.advance(count * length * weights.dtype.itemsize)
    return list(in_threads(of_rows, range(0, count, step)))


def _peaks(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows).max(1, keepdims=True)


def _fitted(rows: np.ndarray) -> _Fit:
    """Starts from each block's range. Rounding and fitting a line then take turns."""
    gains = np.maximum(_peaks(rows), 1e-30)
    padded = np.pad(rows / gains, ((0, 0), (0, -rows.shape[1] % BLOCK)))
    weights = np.ascontiguousarray(padded.reshape(-1, BLOCK).T)  # NumPy is slow on short rows
    least = np.finfo(np.float16).smallest_normal
    low, high = np.minimum(weights.min(0), 0), np.maximum(weights.max(0), 0)
    scales = np.maximum((high - low) / _TOP_CODE, least)
    mean = weights.mean(0)
    for _ in range(_REFINEMENTS):
        codes = np.clip(np.rint((weights - low) / scales), 0, _TOP_CODE)
        middle = codes.mean(0)
        codes -= middle
        variance = np.einsum("ij,ij->j", codes, codes)
        slope = np.einsum("ij,ij->j", codes, weights) / np.maximum(variance, least)
        scales = np.where(variance > 0, np.maximum(slope, least), scales)
        low = mean - scales * middle
    scales = scales.astype(np.float16)
    zeros = (-low / scales).astype(np.float16)
    return _Fit(zeros.reshape(len(rows), -1), scales.reshape(len(rows), -1), gains)
