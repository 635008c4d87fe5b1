"""Operators that rearrange elements without computing."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.errors import ShapeError, UnsupportedError
from glassrt.frontend.registry import (
    Site,
    dims_of,
    onnx_op,
    static_array,
    static_ints,
    static_size,
)
from glassrt.ir import Value, ops
from glassrt.symbolic import Dim, Source

Ints = Value | Sequence[int]
# No tensor is this long. Exporters write "to the end" as INT64_MAX or INT32_MAX.
_ENDLESS = (1 << 31) - 1


@onnx_op("Identity")
def identity(x: Value) -> Value:
    return x


@onnx_op("Reshape")
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    sizes = dims_of(shape, low=-1)
    for axis, size in enumerate(sizes):
        if not allowzero and (size == 0 or (_from_data(size) and axis < x.rank)):
            if axis >= x.rank:
                raise ShapeError(f"the shape {sizes} copies axis {axis}, which {x} lacks")
            sizes[axis] = sym.select(sym.equal(size, 0), x.shape[axis], size)
        ops.require_le(-1, size, "a size is negative")
    if any(isinstance(size, sym.Expr) and not sym.provably_le(0, size) for size in sizes):
        rest = sym.floordiv(x.size, sym.product(sym.maximum(size, -size) for size in sizes))
        sizes = [sym.maximum(sym.select(sym.less(size, 0), rest, size), 0) for size in sizes]
    return ops.reshape(x, sizes)


def _from_data(size: Dim) -> bool:
    """Whether a size may be the marker 0. One computed from shapes means itself."""
    return any(s.source is Source.VALUE or s.span[0] < 0 for s in sym.symbols_in(size))


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ops.positive_axis(axis, x.rank)
    return ops.reshape(x, [sym.product(x.shape[:axis]), sym.product(x.shape[axis:])])


@onnx_op("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is not None:
        return ops.squeeze(x, *static_ints(axes))
    # Which dynamic dims are 1 decides the rank. Other inputs than the typical ones specialize.
    ones = [axis for axis, size in enumerate(x.shape) if sym.hint(size) == 1]
    for axis, size in enumerate(x.shape):
        if axis not in ones:
            ops.require_equal(sym.equal(size, 1), 0, f"axis {axis} of {x} was assumed not to be 1")
    return ops.squeeze(x, *ones)


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.unsqueeze(x, *static_ints(axes))


@onnx_op("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@onnx_op("Concat")
def concat(*pieces: Value, axis: int) -> Value:
    return ops.concat(pieces, axis)


@onnx_op("Split")
def split(
    x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, site: Site
) -> tuple[Value, ...]:
    total = x.shape[ops.positive_axis(axis, x.rank)]
    if split is None:
        count = num_outputs or len(site.node.output)
        each = sym.ceildiv(total, count)
        sizes = [each] * (count - 1) + [total - each * (count - 1)]
    else:
        sizes = dims_of(split)
    ops.require_equal(sum(sizes), total, "the parts do not add up to the axis")
    parts = []
    start: Dim = 0
    for size in sizes:
        ops.require_le(0, size, "a part has a negative size")
        parts.append(ops.slice_axis(x, axis, start, size))
        start += size
    return tuple(parts)


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    sizes = dims_of(shape)
    for size in sizes:
        ops.require_le(0, size, "a size is negative")
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, sizes))


@onnx_op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = dims_of(repeats)
    for count in counts:
        ops.require_le(0, count, "a count is negative")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.reshape(x, [size for _, own in pairs for size in (1, own)])
    copies = ops.broadcast_to(spread, [size for pair in pairs for size in pair])
    return ops.reshape(copies, [count * size for count, size in pairs])


@onnx_op("Slice")
def slice_(
    x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = (_scalars(bounds) for bounds in (starts, ends))
    strides = [1] * len(firsts) if steps is None else static_ints(steps)
    chosen = range(len(firsts)) if axes is None else static_ints(axes)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        if step == 0:
            raise ShapeError("a step is 0")
        size = x.shape[ops.positive_axis(axis, x.rank)]
        if step > 0:
            start, end = _position(first, size, 0, 0), _position(last, size, 0, 0)
            distance = end - start
        else:
            start, end = _position(first, size, 0, -1), _position(last, size, -1, -1)
            distance = start - end
        length = sym.maximum(sym.ceildiv(distance, abs(step)), 0)
        x = ops.slice_axis(x, axis, start, length, step)
    return x


def _scalars(bounds: Ints) -> list[Value]:
    tensor = bounds if isinstance(bounds, Value) else ops.constant(bounds, dtypes.INT64)
    tensor = ops.cast(ops.reshape(tensor, [-1]), dtypes.INT64)
    return [ops.slice_axis(tensor, 0, i, 1) for i in range(static_size(tensor.size))]


def _position(bound: Value, size: Dim, low: int, past_end: int) -> Dim:
    """A slice's bound, counted from the start and clamped to low..size + past_end."""
    high = size + past_end
    if bound.symbolic is None:
        wrapped = ops.where(bound < 0, bound + size, bound)
        return ops.as_dim(ops.minimum(ops.maximum(wrapped, low), high), high, min(low, past_end))
    position = bound.symbolic.item()
    if isinstance(position, int) and abs(position) >= _ENDLESS and isinstance(size, sym.Expr):
        return high if position > 0 else sym.minimum(low, high)
    return sym.minimum(sym.maximum(position + sym.less(position, 0) * size, low), high)


@onnx_op("Pad")
def pad(
    x: Value,
    pads: Ints,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f"mode {mode!r} is not supported")
    chosen = range(x.rank) if axes is None else static_ints(axes)
    amounts = dims_of(pads, low=-_ENDLESS)
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, a, b in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        before[axis], after[axis] = a, b
    fill = static_array(value).item() if isinstance(value, Value) else value or 0
    return ops.pad(x, before, after, fill)
