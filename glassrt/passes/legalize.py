"""Rewrites ops into the forms that the kernel templates run well."""

from __future__ import annotations

import dataclasses
import math

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.dtypes import DType
from glassrt.ir import Graph, Node, Role, Value, ops
from glassrt.ir.apply import apply, apply_many
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.control import Control, While
from glassrt.ir.ops.elementwise import Copy
from glassrt.ir.ops.linear import Conv, conv_by_reduction
from glassrt.ir.ops.quantized import dequantize
from glassrt.ir.ops.reductions import (
    MAX_UNROLLED,
    Normalize,
    Reduce,
    RowOp,
    UnrolledReduce,
    identity_of,
)
from glassrt.ir.ops.views import Input, Transpose
from glassrt.passes.norm_into_matmul import fold_norm_into_matmul
from glassrt.passes.rewrite import Rewriter, rewrite

_VECTOR_BYTES = 16  # what tensor cores are fed by
_MOST_CONCAT_PIECES = 32
# One program per row leaves most of a GPU idle when rows are few and longer than this.
_LONG_ROW = 1 << 15
_FEW_ROWS = 2048


def legalize(graph: Graph) -> Graph:
    graph = rewrite(graph, _convolution, _long_rows, _wide_concat)
    return rewrite(graph, _short_reduction, fold_norm_into_matmul)


def give_results_buffers(graph: Graph) -> Graph:
    """Put a Copy wherever a value must lie in a buffer of its own. Most fuse away."""
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) or node.output.array is not None:
            continue
        op = node.op.map_attributes(Graph, give_results_buffers) if node.op.subgraphs() else node.op
        operands = [new.get(value, value) for value in node.inputs]
        operands = [_copy(x) if _needs_buffer(node, i) else x for i, x in enumerate(operands)]
        clone = node.clone(operands, op)
        new.update(zip(node.outputs, clone.outputs))
    outputs = [_copy(new.get(value, value)) for value in graph.outputs]
    return Graph(graph.inputs, outputs, [new[value] for value in graph.effects])


def _needs_buffer(node: Node, position: int) -> bool:
    if node.op.in_place:
        return position == 0
    if isinstance(node.op, While) and position < len(node.outputs):
        return True
    op = node.inputs[position].op
    virtual = op.role in (Role.VIEW, Role.LEAF) and not isinstance(op, Input)
    return isinstance(node.op, Control) and virtual


def _copy(x: Value) -> Value:
    (copy,) = apply_many(Copy(), x)
    copy.node.origins = ()
    return copy


def _convolution(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Conv):
        return None
    x, w = value.inputs
    taps, channels = sym.product(w.shape[1:-1]), w.shape[-1]
    if not isinstance(taps, int) or not isinstance(channels, int):
        return None
    if op.groups > 1 and channels == 1 and taps <= MAX_UNROLLED:
        return conv_by_reduction(op, _widened(x, value.dtype), _widened(w, value.dtype))
    vector = _VECTOR_BYTES // min(x.dtype.itemsize, 2)  # FP32 values may yet be stored as halves
    if op.groups == 1 and channels % vector and w.array is not None:
        return _with_whole_vectors(op, x, w, channels, vector)
    return apply(op, ops.copy(x), w) if isinstance(x.op, Transpose) else None


def _widened(x: Value, dtype: DType) -> Value:
    if x.dtype == dtypes.FLOAT8:
        return dequantize(x, ops.constant(1, dtype))
    return ops.cast(x, dtype)


def _with_whole_vectors(op: Conv, x: Value, w: Value, channels: int, vector: int) -> Value:
    """Repack the input so that a pixel is a whole number of vectors, and needs no bounds test.

    With a stride, that many neighbouring pixels become one: a 3-channel stem at stride 2 reads
    pairs of 4-channel pixels, instead of single ones padded to 8.
    """
    merged = op.strides[-1] if op.dilations[-1] == 1 else 1
    multiple = vector // math.gcd(vector, merged)
    extra = -channels % multiple
    positions = op.positions(x.shape[1:-1], w.shape[1:-1])
    taps = sym.ceildiv(w.shape[-2], merged)
    after = op.after
    if merged > 1:
        after = (*after[:-1], (positions[-1] - 1 + taps) * merged - x.shape[-2] - op.before[-1])
    x = ops.pad(x, (0, *op.before, 0), (0, *after, extra))
    w = ops.pad(w, (0,) * w.rank, (0,) * (w.rank - 2) + (taps * merged - w.shape[-2], extra))
    x, w = (
        ops.reshape(t, (*t.shape[:-2], sym.floordiv(t.shape[-2], merged), t.shape[-1] * merged))
        for t in (x, w)
    )
    zeros = (0,) * len(op.strides)
    strides = (*op.strides[:-1], op.strides[-1] // merged)
    return apply(
        dataclasses.replace(op, strides=strides, before=zeros, after=zeros), ops.copy(x), w
    )


def _short_reduction(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if type(op) is not Reduce:
        return None
    (x,) = value.inputs
    length = op.row_length(x)
    innermost = max(axis for axis, size in enumerate(x.shape) if size != 1)
    if isinstance(length, int) and length <= (4 if innermost in op.axes else MAX_UNROLLED):
        return apply(UnrolledReduce(op.axes, op.kind), x)
    return None


def _long_rows(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Reduce | Normalize) or not _has_few_long_rows(op, value.inputs[0]):
        return None
    (x,) = value.inputs
    if isinstance(op, Reduce):
        return _reduce_in_two_stages(op.kind, x, op.axes)
    wide = ops.cast(x, dtypes.compute_type(x.dtype))
    centered = wide - _reduce_in_two_stages("mean", wide, op.axes) if op.center else wide
    variance = _reduce_in_two_stages("mean", centered * centered, op.axes)
    if op.center:  # a second subtraction, so that the first is not kept in memory for it
        centered = wide + -centered.inputs[1]
    return ops.cast(centered * (1 / ops.pointwise("sqrt", variance + op.epsilon)), x.dtype)


def _has_few_long_rows(op: RowOp, x: Value) -> bool:
    length = sym.hint(op.row_length(x))
    adjacent = op.axes == tuple(range(op.axes[0], op.axes[-1] + 1)) if op.axes else False
    inner = sym.hint(sym.product(x.shape[op.axes[-1] + 1 :])) if adjacent else 1
    # A program that reduces across an outer axis takes 16 rows or so, to read whole sectors.
    return (
        adjacent and length * min(inner, 16) > _LONG_ROW and sym.hint(x.size) < _FEW_ROWS * length
    )


def _reduce_in_two_stages(kind: str, x: Value, axes: tuple[int, ...]) -> Value:
    shape = Reduce(axes, kind).infer(x).shape
    outer, length, inner = (
        sym.product(part)
        for part in (x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :])
    )
    chunk = 4096 if inner == 1 else 512
    parts = sym.ceildiv(length, chunk)
    stage = "sum" if kind == "mean" else kind
    rows = ops.reshape(ops.cast(x, dtypes.compute_type(x.dtype)), (outer, length, inner))
    rows = ops.pad(rows, (0, 0, 0), (0, parts * chunk - length, 0), identity_of(stage, rows.dtype))
    partial = ops.reduce(stage, ops.reshape(rows, (outer, parts, chunk, inner)), [2])
    total = ops.reshape(ops.reduce(stage, partial, [1]), shape)
    return ops.cast(total / length if kind == "mean" else total, x.dtype)


def _wide_concat(value: Value, rewriter: Rewriter) -> Value | None:
    """Each element tests every piece, and a kernel takes only so many arguments."""
    if not isinstance(value.op, Concat) or len(value.inputs) <= _MOST_CONCAT_PIECES:
        return None
    pieces = list(value.inputs)
    while len(pieces) > _MOST_CONCAT_PIECES:
        starts = range(0, len(pieces), _MOST_CONCAT_PIECES)
        pieces = [ops.copy(apply(value.op, *pieces[i : i + _MOST_CONCAT_PIECES])) for i in starts]
    return apply(value.op, *pieces)
