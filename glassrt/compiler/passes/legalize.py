"""Rewrites ops into the forms that the kernel templates run well."""

from __future__ import annotations

import dataclasses
import math

from glassrt import symbolic as sym
from glassrt.compiler.passes.long_rows import normalize_by_moments, split_long_rows
from glassrt.compiler.passes.norm_into_matmul import fold_norm_into_matmul
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Node, Role, Value, ops
from glassrt.ir.apply import apply, apply_many
from glassrt.ir.filler import MergedGroups, PaddedRows, Rearrangement
from glassrt.ir.graph import on_device
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.control import Control, While
from glassrt.ir.ops.elementwise import Copy
from glassrt.ir.ops.linear import Conv, conv_by_reduction, is_finite
from glassrt.ir.ops.quantized import dequantize
from glassrt.ir.ops.reductions import MAX_UNROLLED, Reduce, UnrolledReduce
from glassrt.ir.ops.views import Input, Transpose
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

_VECTOR_BYTES = 16  # what tensor cores are fed by
_MERGED_CHANNELS = 32  # measured: 16 is slower on large images, and 64 on small ones
_MOST_CONCAT_PIECES = 32
_LARGE_IMAGE = 1 << 14  # elements; below it, a launch costs more than the products saved


def legalize(graph: Graph) -> Graph:
    graph = rewrite(graph, _convolution, normalize_by_moments, split_long_rows, _wide_concat)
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
    if type(op) is not Conv:
        return None
    x, w = value.inputs
    if op.skips_padding and is_finite(w):
        return _legal(apply(dataclasses.replace(op, skips_padding=False), x, w), rewriter)
    taps, channels = sym.product(w.shape[1:-1]), w.shape[-1]
    if not isinstance(taps, int) or not isinstance(channels, int):
        return None
    if op.groups > 1 and channels == 1 and taps <= MAX_UNROLLED:
        image = x if x.dtype == dtypes.INT8 else _widened(x, value.dtype)
        return conv_by_reduction(op, image, _widened(w, value.dtype))
    large = sym.hint(x.size) >= _LARGE_IMAGE
    if large and w.array is not None and (factor := _groups_to_merge(op, w)) > 1:
        return _legal(_with_groups_merged(op, x, w, factor), rewriter)
    vector = _VECTOR_BYTES // min(x.dtype.itemsize, 2)  # FP32 values may yet be stored as halves
    if op.groups == 1 and channels % vector and w.array is not None and not op.skips_padding:
        row = sym.hint(w.shape[-2]) * channels
        if large and not on_device(*x.shape) and op.strides[-1] == 1 and channels < row <= vector:
            return _with_rows_of_taps(op, x, w, vector)
        return _with_whole_vectors(op, x, w, channels, vector)
    return apply(op, ops.copy(x), w) if isinstance(x.op, Transpose) else None


def _legal(value: Value, rewriter: Rewriter) -> Value:
    rewritten = _convolution(value, rewriter)
    return value if rewritten is None else rewritten


def _filler_after(op: Conv, rows: PaddedRows) -> tuple[Rearrangement, ...]:
    return (*op.filler, rows) if op.filler or rows.padded_width != rows.width else ()


def _widened(x: Value, dtype: DType) -> Value:
    if x.dtype == dtypes.FLOAT8:
        return dequantize(x, ops.constant(1, dtype))
    return ops.cast(x, dtype)


def _groups_to_merge(op: Conv, w: Value) -> int:
    filters, channels = sym.hint(w.shape[0]) // op.groups, sym.hint(w.shape[-1])
    most = min(_MERGED_CHANNELS // max(channels, 1), 2 * _MERGED_CHANNELS // max(filters, 1))
    return max((n for n in range(2, most + 1) if op.groups % n == 0), default=1)


def _with_groups_merged(op: Conv, x: Value, w: Value, factor: int) -> Value:
    """Narrow groups share a tile, with zeros off the diagonal of its weights."""
    channels, zeros = w.shape[-1], (0,) * (w.rank + 1)
    filters = sym.floordiv(w.shape[0], op.groups)
    blocks = ops.reshape(w, (op.groups // factor, factor, filters, *w.shape[1:]))
    diagonal = [
        ops.pad(
            ops.slice_axis(blocks, 1, i, 1),
            (*zeros, i * channels),
            (*zeros, (factor - 1 - i) * channels),
        )
        for i in range(factor)
    ]
    w = ops.reshape(ops.concat(diagonal, 1), (*w.shape[:-1], factor * channels))
    filler = (*op.filler, MergedGroups(factor, filters, channels))
    return apply(dataclasses.replace(op, groups=op.groups // factor, filler=filler), x, w)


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
    filler = _filler_after(op, PaddedRows(w.shape[-2], channels, taps * merged, channels + extra))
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
    op = dataclasses.replace(op, strides=strides, before=zeros, after=zeros, filler=filler)
    return apply(op, ops.copy(x), w)


def _with_rows_of_taps(op: Conv, x: Value, w: Value, vector: int) -> Value:
    """Fill each pixel's vector with its neighbours, not with zeros, and so drop a kernel axis."""
    width, channels = w.shape[-2:]
    ones = (1,) * (len(op.strides) - 1)
    x = ops.pad_space(x, op.before, op.after)
    x = ops.windows(x, (*ones, width), (*ones, 1), (*ones, op.dilations[-1]))
    x = ops.reshape(x, (*x.shape[: w.rank - 1], width * channels))
    w = ops.reshape(w, (*w.shape[:-2], 1, width * channels))
    after = ops.with_dim((0,) * w.rank, w.rank - 1, vector - width * channels)
    x, w = (ops.pad(t, (0,) * w.rank, after) for t in (x, w))
    zeros = (0,) * len(op.strides)
    filler = _filler_after(op, PaddedRows(1, width * channels, 1, vector))
    return apply(dataclasses.replace(op, before=zeros, after=zeros, filler=filler), ops.copy(x), w)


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


def _wide_concat(value: Value, rewriter: Rewriter) -> Value | None:
    """Each element tests every piece, and a kernel takes only so many arguments."""
    if not isinstance(value.op, Concat) or len(value.inputs) <= _MOST_CONCAT_PIECES:
        return None
    pieces = list(value.inputs)
    while len(pieces) > _MOST_CONCAT_PIECES:
        starts = range(0, len(pieces), _MOST_CONCAT_PIECES)
        pieces = [ops.copy(apply(value.op, *pieces[i : i + _MOST_CONCAT_PIECES])) for i in starts]
    return apply(value.op, *pieces)
