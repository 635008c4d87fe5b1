"""Spreads reductions and norms over many programs when their rows are few and long."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import on_device
from glassrt.ir.ops.assemble import MOST_PIECES, Concat
from glassrt.ir.ops.elementwise import Cast, unwidened
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.reductions import Normalize, Reduce, RowOp, identity_of
from glassrt.ir.ops.views import Reshape
from glassrt.support import dtypes
from glassrt.symbolic import Dim

# One program per row leaves most of a GPU idle when rows are few and longer than this.
_LONG_ROW = 1 << 15
_FEW_ROWS = 2048
_LARGE_GROUP = _LONG_ROW  # elements that one program would normalize
# A program that reduces across an outer axis takes this many rows or so, to read whole sectors.
_ROWS_TOGETHER = 16
_SLOTS_IN_ONE_STAGE = 256


def normalize_by_moments(value: Value, rewriter: Rewriter) -> Value | None:
    """Instance and group norms of large channels-last images, with one pass for the statistics."""
    op = value.op
    if not isinstance(op, Normalize) or not op.center or value.dtype == dtypes.FLOAT64:
        return None
    (x,) = value.inputs
    if x.rank == 4 and op.axes == (1, 3):
        pixels, groups, width = x.shape[1:]
    elif x.rank > 2 and op.axes == tuple(range(1, x.rank - 1)):
        pixels, groups, width = op.row_length(x), x.shape[-1], 1
    else:
        return None
    channels = sym.hint(groups * width)
    together = max(sym.hint(width), min(channels, _ROWS_TOGETHER))
    if channels == 1 or sym.hint(pixels) * together <= _LARGE_GROUP or on_device(*x.shape):
        return None

    moments = _moments(_as_produced(x, groups * width))
    if (slots := sym.hint(moments.shape[1])) > _SLOTS_IN_ONE_STAGE:
        chunk = min(1 << (slots // _SLOTS_IN_ONE_STAGE).bit_length(), 512)
        moments = _fold_chunks(
            "sum", moments, (x.shape[0], moments.shape[1], 2 * groups * width), chunk
        )
    parts = moments.shape[1]
    moments = ops.reshape(moments, (x.shape[0], parts, 2, groups, width))
    sums, squares = (ops.slice_axis(moments, 2, which, 1) for which in range(2))
    mean = ops.reduce("sum", sums, [1, 4]) / (pixels * width)
    # With the mean inside the second sum, both share a kernel.
    variance = ops.reduce("sum", squares - sums * mean, [1, 4]) / (pixels * width)
    gain = 1 / ops.pointwise("sqrt", ops.maximum(variance, 0) + op.epsilon)

    wide = ops.cast(x, dtypes.compute_type(x.dtype))
    shape = Reduce(op.axes, "mean").infer(x).shape
    mean, gain = (ops.reshape(ops.cast(each, wide.dtype), shape) for each in (mean, gain))
    return ops.cast((wide - mean) * gain, x.dtype)


def _moments(image: Value) -> Value:
    """The kernels that make the pieces of a concat can each gather their own."""
    whole = unwidened(image)
    if whole.op != Concat(image.rank - 1) or len(whole.inputs) > MOST_PIECES:
        return apply(PartialMoments(), whole)
    return ops.concat([apply(PartialMoments(), piece) for piece in whole.inputs], -1)


def _as_produced(x: Value, channels: Dim) -> Value:
    """The image in the shape that its kernel gives it, so that the moments can join that kernel."""
    image = x
    while isinstance(image.op, Reshape) or (
        isinstance(image.op, Cast) and image.inputs[0].dtype in dtypes.HALVES
    ):
        image = image.inputs[0]
        if image.rank > 2 and (image.shape[0], image.shape[-1]) == (x.shape[0], channels):
            return image
    if x.shape[-1] == channels:
        return x
    return ops.reshape(x, (*x.shape[:2], channels))


def split_long_rows(value: Value, rewriter: Rewriter) -> Value | None:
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
    long = length * min(inner, _ROWS_TOGETHER) > _LONG_ROW
    return adjacent and long and sym.hint(x.size) < _FEW_ROWS * length


def _reduce_in_two_stages(kind: str, x: Value, axes: tuple[int, ...]) -> Value:
    shape = Reduce(axes, kind).infer(x).shape
    outer, length, inner = (
        sym.product(part)
        for part in (x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :])
    )
    stage = "sum" if kind == "mean" else kind
    wide = ops.cast(x, dtypes.compute_type(x.dtype))
    partial = _fold_chunks(stage, wide, (outer, length, inner), 4096 if inner == 1 else 512)
    total = ops.reshape(ops.reduce(stage, partial, [1]), shape)
    return ops.cast(total / length if kind == "mean" else total, x.dtype)


def _fold_chunks(kind: str, x: Value, shape: tuple[Dim, Dim, Dim], chunk: int) -> Value:
    """x, taken as [outer, length, inner], becomes [outer, parts, 1, inner]."""
    outer, length, inner = shape
    parts = sym.ceildiv(length, chunk)
    after = (0, parts * chunk - length, 0)
    rows = ops.pad(ops.reshape(x, shape), (0, 0, 0), after, identity_of(kind, x.dtype))
    return ops.reduce(kind, ops.reshape(rows, (outer, parts, chunk, inner)), [2])
