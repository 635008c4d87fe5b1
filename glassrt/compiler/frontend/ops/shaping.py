"""Operators that rearrange elements without computing."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last
from glassrt.compiler.frontend.ops.interpolation import is_model_input
from glassrt.compiler.frontend.registry import (
    Site,
    dims_of,
    only_on_device,
    onnx_op,
    require_known,
    sizes_of,
    static_ints,
    static_size,
)
from glassrt.ir import Value, ops
from glassrt.ir.graph import from_sizes, on_device
from glassrt.ir.number_limits import assume_not
from glassrt.ir.scope import current_scope
from glassrt.plan.signature import Requirement
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim, Source

Ints = Value | Sequence[int]
_INT32_MAX = (1 << 31) - 1
_TO_THE_END = (_INT32_MAX, (1 << 63) - 1)  # as exporters write it
_ENDLESS = 1 << 40  # no tensor is this long


@onnx_op("Identity")
def identity(x: Value) -> Value:
    return x


@onnx_op("Reshape")
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    if only_on_device(shape):
        return ops.reshape(x, dims_of(_without_markers(x, shape, allowzero)))
    sizes = dims_of(shape, low=-1)
    copying = [] if allowzero else [a for a in range(len(sizes)) if _may_copy(x, sizes, a)]
    for axis, size in enumerate(sizes):
        if axis in copying:
            sizes[axis] = sym.select(sym.equal(size, 0), x.shape[axis], size)
        ops.require_le(-1, size, "a size is negative")
    if any(isinstance(size, sym.Expr) and not sym.provably_le(0, size) for size in sizes):
        rest = sym.floordiv(x.size, sym.product(sym.maximum(size, -size) for size in sizes))
        sizes = [sym.maximum(sym.select(sym.less(size, 0), rest, size), 0) for size in sizes]
    return ops.reshape(x, sizes)


def _without_markers(x: Value, shape: Value, allowzero: int) -> Value:
    """Resolves 0 and -1 on the device. As dims, each could be as large as all of x."""
    rank = static_size(shape.size)
    shape = ops.reshape(shape, [rank])
    ops.check(shape >= -1, "a size is negative")
    if not allowzero:
        own = ops.dims_tensor((x.shape + (0,) * rank)[:rank])
        shape = ops.where(ops.equal(shape, 0), own, shape)
    rest = ops.dims_tensor([x.size]) / ops.maximum(ops.reduce("prod", abs(shape), [0]), 1)
    return ops.where(shape < 0, rest, shape)


def _may_copy(x: Value, sizes: list[Dim], axis: int) -> bool:
    """Whether a size has to allow for being the marker 0, which copies the input's dim."""
    size = sizes[axis]
    if axis >= x.rank:
        if size == 0:
            raise ShapeError(f"the shape {sizes} copies axis {axis}, which {x} lacks")
        return False
    copied = x.shape[axis]
    if size == copied or sym.provably_le(sym.minimum(copied, 1), size):
        return False
    if size == 0 or any(s.source is Source.VALUE or s.span[0] < 0 for s in sym.symbols_in(size)):
        return True
    # Where the sizes multiply to x's, a 0 means that x is empty. A copy is then valid only if
    # another size is 0 too.
    others = sym.product(sizes[:axis] + sizes[axis + 1 :])
    positive = [size, others] if size * others == x.size else [size]
    total = sum(dim for dim in positive if from_sizes(dim))
    copy_is_positive = sym.minimum(copied, 1) if from_sizes(copied) else 1
    if total == 0:
        return True
    return not assume_not(sym.less(total, copy_is_positive), "a size is 0 and copies an axis")


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ops.positive_axis(axis, x.rank)
    return ops.reshape(x, [sym.product(x.shape[:axis]), sym.product(x.shape[axis:])])


@onnx_op("Squeeze")
def squeeze(x: Value, axes: Ints | None = None, *, site: Site) -> Value:
    if axes is not None and (chosen := static_ints(axes)):  # ONNX Runtime reads [] as omitted
        return ops.squeeze(x, *chosen)
    # Which dynamic dims are 1 decides the rank. Other inputs than the guessed ones specialize.
    ones = [axis for axis, size in enumerate(x.shape) if site.guess_is_one(size)]
    for axis, size in enumerate(x.shape):
        if on_device(size):  # loose_axes.py follows those
            continue
        wrong = 1 - sym.equal(size, 1) if axis in ones else sym.equal(size, 1)
        problem = f"axis {axis} of {x} is not 1" if axis in ones else f"axis {axis} of {x} is 1"
        if wrong != 0:  # the host checks it even for a subgraph, so that it can specialize
            scope = current_scope()
            message = f"{scope.label}: {problem}, but the engine was built for the other rank"
            scope.root.requirements.append(Requirement(wrong, 0, message))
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
    if split is None or (isinstance(split, Value) and split.size == 0):
        count = static_size(num_outputs or len(site.node.output))
        each = sym.ceildiv(total, count)
        sizes = [each] * (count - 1) + [total - each * (count - 1)]
    else:
        sizes = dims_of(split)
    if len(sizes) != len(site.node.output):
        raise ShapeError(f"it has {len(site.node.output)} outputs for {len(sizes)} parts")
    return tuple(cut(x, axis, sizes))


def cut(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    ops.require_equal(sum(sizes), x.shape[axis], "the parts do not add up to the axis")
    parts = []
    start: Dim = 0
    for size in sizes:
        ops.require_le(0, size, "a part has a negative size")
        parts.append(ops.slice_axis(x, axis, start, size))
        start += size
    return parts


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, sizes_of(shape)))


@onnx_op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(sizes_of(repeats), x.shape, strict=True))
    spread = ops.reshape(x, [size for _, own in pairs for size in (1, own)])
    copies = ops.broadcast_to(spread, [size for pair in pairs for size in pair])
    return ops.reshape(copies, [count * size for count, size in pairs])


@onnx_op("Slice")
def slice_(
    x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = (_scalars(bounds) for bounds in (starts, ends))
    strides = [1] * len(firsts) if steps is None else dims_of(steps, low=-(1 << 62))
    chosen = range(len(firsts)) if axes is None else static_ints(axes)
    if len({ops.positive_axis(axis, x.rank) for axis in chosen}) < len(chosen):
        raise ShapeError(f"axes {chosen} repeat")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        ops.require_equal(sym.equal(step, 0), 0, "a step is 0")
        size = x.shape[axis]
        if isinstance(step, int):
            start, distance = _stretch(first, last, size, forward=step > 0)
        else:
            ways = zip(_stretch(first, last, size, True), _stretch(first, last, size, False))
            start, distance = (sym.select(sym.less(0, step), a, b) for a, b in ways)
        if not isinstance(step, int) or abs(step) >= _INT32_MAX:  # long ones take one element
            step = sym.maximum(sym.minimum(step, size + 1), -size - 1)
        stride = sym.maximum(sym.maximum(step, -step), 1)
        x = ops.slice_axis(x, axis, start, sym.maximum(sym.ceildiv(distance, stride), 0), step)
    return x


def _stretch(first: Value, last: Value, size: Dim, forward: bool) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it is from there to its end; at most 0 if it is empty."""
    if forward:
        start = _position(first, size, 0, 0)
        begin, end = first.scalar, last.scalar
        if end is not None and isinstance(size, sym.Expr) and -_INT32_MAX < (begin or 0) < 0:
            # In this form the length has a small bound, and repeated appends simplify.
            tail = sym.minimum(size, -int(begin))
            if end < 0 or _is_endless(int(end)):
                return size - tail, tail + max(min(int(end), 0), int(begin))
        if begin is None or end is None or _is_endless(int(begin)) or begin < 0:
            return start, _position(last, size, 0, 0) - start
        # Unclamped, the size occurs once, so that its formula does not double with each slice.
        stop = size + int(end) if -_INT32_MAX < end < 0 else _position(last, size, 0, 0)
        return start, stop - int(begin)
    start = _position(first, size, 0, -1)
    if last.scalar in _TO_THE_END:  # ONNX Runtime reads them so in either direction
        last = -last
    return start, start - _position(last, size, -1, -1)


def _scalars(bounds: Ints) -> list[Value]:
    tensor = bounds if isinstance(bounds, Value) else ops.constant(bounds, dtypes.INT64)
    tensor = ops.cast(ops.reshape(tensor, [-1]), dtypes.INT64)
    return [ops.slice_axis(tensor, 0, i, 1) for i in range(static_size(tensor.size))]


def _is_endless(position: int) -> bool:
    return abs(position) >= _ENDLESS or position in (_INT32_MAX, -_INT32_MAX, -_INT32_MAX - 1)


def _position(bound: Value, size: Dim, low: int, past_end: int) -> Dim:
    """A slice's bound, counted from the start and clamped to low..size + past_end."""
    high = size + past_end
    if bound.symbolic is None:
        wrapped = ops.where(bound < 0, bound + size, bound)
        return ops.as_dim(ops.minimum(ops.maximum(wrapped, low), high), high, min(low, past_end))
    position = bound.symbolic.item()
    if isinstance(position, int) and _is_endless(position) and isinstance(size, sym.Expr):
        return high if position > 0 else sym.minimum(low, high)
    return sym.minimum(sym.maximum(position + sym.less(position, 0) * size, low), high)


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize, mode)
    depth, block = sym.floordiv(channels, blocksize**2), (blocksize, blocksize)
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    # With that many channels left, more convolutions are likely to follow.
    if sym.modulo(depth, 8) == 0 and not is_model_input(x):
        blocks = ops.reshape(channels_last(x), (batch, height, width, *split))
        spread = ops.transpose(blocks, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
        return channels_first(
            ops.reshape(spread, (batch, height * blocksize, width * blocksize, depth))
        )
    blocks = ops.reshape(x, (batch, *split, height, width))
    spread = ops.transpose(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return ops.reshape(spread, (batch, depth, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, *space = _image_shape(x, blocksize, mode)
    height, width = (sym.floordiv(size, blocksize) for size in space)
    blocks = ops.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    stacked = ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(stacked, (batch, channels * blocksize**2, height, width))


def _image_shape(x: Value, blocksize: int, mode: str) -> sym.Shape:
    require_known("mode", mode, ("DCR", "CRD"))
    if x.rank != 4 or blocksize < 1:
        raise ShapeError("the input must have four axes, and the block size must be positive")
    return x.shape


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ShapeError("the batch and time axes must be the first two")
    batch, time = x.shape[batch_axis], x.shape[time_axis]
    ops.check((lengths >= 0) & (lengths <= time), "a sequence's length is out of range")
    lengths = ops.reshape(ops.cast(lengths, dtypes.INT64), ops.with_dim((1, 1), batch_axis, batch))
    steps = ops.iota(time, time_axis, 2)
    positions = {
        time_axis: ops.where(steps < lengths, lengths - 1 - steps, steps),
        batch_axis: ops.iota(batch, batch_axis, 2),
    }
    return ops.gather(x, positions[0], positions[1], strict=False)
