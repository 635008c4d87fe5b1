"""The adjoints of taking windows: ConvTranspose and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last, padding
from glassrt.compiler.frontend.registry import dims_of, onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.ir.filler import Phases
from glassrt.ir.ops.linear import Conv, convolved
from glassrt.ir.ops.views import window_counts
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    rank, space = x.rank - 2, x.shape[2:]
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if kernel_shape:
        w = ops.relabel(w, (*w.shape[:2], *kernel_shape), "kernel_shape is not the weight's")
    before, after = padding(space, w.shape[2:], strides, dilations, pads, auto_pad)
    if group < 1:
        raise ShapeError(f"group must be positive, not {group}")
    problem = f"input has {x.shape[1]} channels, weight expects {w.shape[0]}"
    x = ops.relabel(x, ops.with_dim(x.shape, 1, w.shape[0]), problem)
    uncropped = [
        (size - 1) * stride + (width - 1) * gap + 1 + extra
        for size, stride, width, gap, extra in zip(
            space, strides, w.shape[2:], dilations, output_padding or [0] * rank, strict=True
        )
    ]
    if output_shape or auto_pad.startswith("SAME"):
        sizes = [*output_shape[-rank:]] if output_shape else [n * s for n, s in zip(space, strides)]
        excess = [
            sym.maximum(whole - size, 0) for whole, size in zip(uncropped, sizes, strict=True)
        ]
        before = [sym.floordiv(total + (auto_pad != "SAME_UPPER"), 2) for total in excess]
    else:
        sizes = [whole - a - b for whole, a, b in zip(uncropped, before, after)]
    for size in sizes:
        ops.require_le(0, size, "the pads are larger than the output")
    filters, phases = _phase_filters(w, strides, dilations, group)
    return channels_first(
        _sub_pixel_conv(channels_last(x), filters, bias, phases, dilations, before, sizes)
    )


def _phase_filters(
    w: Value, strides: list[int], dilations: list[int], groups: int
) -> tuple[Value, Phases]:
    """Sort the taps by the output positions, modulo the stride, that they reach.

    [C, filters, *kernel] becomes [groups, *strides, filters, *taps, C / groups].
    """
    rank = len(strides)
    gaps = tuple(gap if stride > 1 else 1 for stride, gap in zip(strides, dilations))
    reaches = tuple((width - 1) * gap + 1 for width, gap in zip(w.shape[2:], gaps))
    counts = tuple(map(sym.ceildiv, reaches, strides))
    channels = sym.floordiv(w.shape[0], groups)
    phases = Phases(tuple(strides), gaps, reaches, counts, w.shape[1], channels)
    axes = range(2, 2 + 2 * rank, 2)
    for axis, stride, gap, reach, taps in zip(axes, strides, gaps, reaches, counts):
        if gap > 1:
            spread = _extended(ops.unsqueeze(w, axis + 1), axis + 1, gap)
            w = ops.reshape(spread, ops.with_dim(w.shape, axis, w.shape[axis] * gap))
            w = ops.slice_axis(w, axis, 0, reach)
        shape = (*w.shape[:axis], taps, stride, *w.shape[axis + 1 :])
        w = ops.reshape(_extended(w, axis, taps * stride), shape)
        w = ops.slice_axis(w, axis, taps - 1, taps, -1)
    w = ops.reshape(w, (groups, channels, *w.shape[1:]))
    return ops.transpose(w, (0, *range(4, w.rank, 2), 2, *range(3, w.rank, 2), 1)), phases


def _extended(x: Value, axis: int, size: Dim) -> Value:
    zeros = (0,) * x.rank
    return ops.pad(x, zeros, ops.with_dim(zeros, axis, size - x.shape[axis]))


def _sub_pixel_conv(
    x: Value,
    filters: Value,
    bias: Value | None,
    phases: Phases,
    dilations: list[int],
    starts: Sequence[Dim],
    sizes: Sequence[Dim],
) -> Value:
    """Compute a block of stride-many output pixels per input pixel, then lay the blocks out."""
    strides, rank = phases.strides, len(phases.strides)
    groups, per_group = static_size(filters.shape[0]), filters.shape[1 + rank]
    w = ops.reshape(filters, (sym.product(filters.shape[: 2 + rank]), *filters.shape[2 + rank :]))
    gaps = [gap if stride == 1 else 1 for stride, gap in zip(strides, dilations)]
    reaches = [(taps - 1) * gap for taps, gap in zip(w.shape[1:-1], gaps)]
    # Blocks that would be cropped whole are not computed.
    skipped = [sym.minimum(sym.floordiv(a, s), r) for a, s, r in zip(starts, strides, reaches)]
    before = [reach - count for reach, count in zip(reaches, skipped)]
    after = [
        sym.maximum(sym.ceildiv(start + size, stride) - given, 0)
        for start, size, stride, given in zip(starts, sizes, strides, x.shape[1:])
    ]
    filler, padded = (phases,) if phases.has_filler else (), set(before + after) != {0}
    if groups == 1 and set(reaches) == {0} and not (filler or padded):
        blocks = ops.matmul(x, ops.transpose(ops.reshape(w, (w.shape[0], w.shape[-1])), (1, 0)))
    else:
        op = Conv((1,) * rank, tuple(gaps), tuple(before), tuple(after), groups, filler, padded)
        blocks = convolved(op, x, w)
    if bias is not None:
        spread = ops.reshape(bias, (groups, *[1] * rank, per_group))
        blocks += ops.reshape(ops.broadcast_to(spread, filters.shape[: 2 + rank]), w.shape[:1])

    batch, *counts, _ = blocks.shape
    blocks = ops.reshape(blocks, (batch, *counts, groups, *strides, per_group))
    pairs = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    shape = (batch, *(count * s for count, s in zip(counts, strides)), groups * per_group)
    result = ops.reshape(ops.transpose(blocks, (0, *pairs, 1 + rank, -1)), shape)
    for i in range(rank):
        result = ops.slice_axis(result, 1 + i, starts[i] - skipped[i] * strides[i], sizes[i])
    return result


@onnx_op("Col2Im")
def col2im(
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Each pixel collects its own terms, so no two threads add to one address."""
    space, kernel = dims_of(image_shape), dims_of(block_shape, low=1)
    rank = len(space)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = padding(space, kernel, strides, dilations, pads, "NOTSET")
    padded = [a + size + b for a, size, b in zip(before, space, after)]
    counts = window_counts(padded, tuple(kernel), strides, dilations)
    for size in (*space, *kernel, *counts):
        ops.require_le(1, size, "the image and its blocks must not be empty")
    problem = "the input does not have one column for each block"
    columns = ops.relabel(columns, (*columns.shape[:2], sym.product(counts)), problem)
    channels = sym.floordiv(columns.shape[1], sym.product(kernel))
    blocks = ops.reshape(columns, (columns.shape[0], channels, *kernel, *counts))

    taps = [ops.iota(width, i, 2 * rank) for i, width in enumerate(kernel)]
    sources = []
    for i, stride in enumerate(strides):
        offset = ops.iota(space[i], rank + i, 2 * rank) + before[i] - taps[i] * dilations[i]
        whole = ops.equal(offset % stride, 0)
        sources.append(offset if stride == 1 else ops.where(whole, offset / stride, -1))
    terms = ops.gather(blocks, *taps, *sources, axis=2, strict=False)
    kind = "max" if columns.dtype == dtypes.BOOL else "sum"
    return ops.reduce(kind, terms, range(2, 2 + rank), keep=False)
