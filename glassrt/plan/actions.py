"""The closed set of actions that recipes are made of. docs/architecture.md defines them.

Each gives the shape of its result, and computes any box of it from boxes of its operands. All are
exact or correctly rounded, so that any reader of an engine file gets the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassrt.support import dtypes
from glassrt.support.slabs import Box, shape_of

Shape: TypeAlias = tuple[int, ...]
Read: TypeAlias = Callable[[np.ndarray, Box], np.ndarray]

_SHORT_AXIS = 16


class Action(NamedTuple):
    shape: Callable[..., Shape]  # of the operands and the settings; it refuses what does not fit
    part: Callable[..., np.ndarray]  # of a Read, a box, the operands and the settings
    settings: tuple[str, ...] = ()
    keeps_bits: bool = False  # the part is read as the result's type, and not converted to it


def elementwise(function: Callable[..., np.ndarray], widens: bool = True) -> Action:
    """With NumPy's broadcasting. If it `widens`, halves arrive as float32."""

    def part(read: Read, box: Box, *operands: np.ndarray) -> np.ndarray:
        parts = (read(x, _projected(box, x.shape)) for x in operands)
        if widens:
            parts = (x.astype(dtypes.compute_type(x.dtype), copy=False) for x in parts)
        return function(*parts)

    return Action(lambda *operands: np.broadcast_shapes(*(x.shape for x in operands)), part)


def _projected(box: Box, shape: Shape) -> Box:
    own = box[len(box) - len(shape) :]
    return tuple(slice(0, 1) if size == 1 else part for part, size in zip(own, shape))


def _hollow(x: np.ndarray) -> np.ndarray:
    """Elements of no bytes let NumPy itself check the settings and give the shape."""
    return np.empty(x.shape, np.dtype([]))


def _inside(box: Box, outer: Sequence[slice]) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer))


def _transpose(read: Read, box: Box, x: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    return read(x, tuple(box[axis] for axis in np.argsort(perm))).transpose(perm)


def strided(x: np.ndarray, starts: Shape, steps: Shape, shape: Shape) -> np.ndarray:
    tails = x[tuple(slice(a, None, step) for a, step in zip(starts, steps, strict=True))]
    return tails[tuple(map(slice, shape))]


def _slice_shape(x: np.ndarray, starts: Shape, steps: Shape, shape: Shape) -> Shape:
    fits = len(starts) == x.ndim and min(starts, default=0) >= 0
    if not fits or strided(_hollow(x), starts, steps, shape).shape != tuple(shape):
        raise ValueError(f"a slice reaches outside {list(x.shape)}")
    return tuple(shape)


def _slice(
    read: Read, box: Box, x: np.ndarray, starts: Shape, steps: Shape, shape: Shape
) -> np.ndarray:
    """Slices that interleave, as the fields of a packed word do, ask for one box and share it."""
    source: list[slice] = []
    firsts = []
    for part, start, step, size in zip(box, starts, steps, x.shape):
        first, last = start + part.start * step, start + (part.stop - 1) * step
        low, high, unit = min(first, last), max(first, last) + 1, min(abs(step), _SHORT_AXIS)
        low, high = low - low % unit, min(size, high + -high % unit)
        if size <= _SHORT_AXIS and any(outer.stop - outer.start > 1 for outer in source):
            low, high = 0, size
        source.append(slice(low, high))
        firsts.append(first - low)
    return strided(read(x, tuple(source)), tuple(firsts), steps, shape_of(box))


def _reshape(read: Read, box: Box, x: np.ndarray, shape: Shape) -> np.ndarray:
    """In each run of axes that is split or merged, reads the least box that is one flat range."""
    source: list[slice] = []
    covered: list[slice] = []
    lengths, cuts = [], []
    for old, new in _runs_of_axes(x.shape, tuple(shape)):
        own = box[len(covered) : len(covered) + len(new)]
        cover = _cover(new, _flat_range(new, own))
        wanted = _flat_range(new, cover)
        origin = _cover(old, wanted)
        found = _flat_range(old, origin)
        source, covered = source + origin, covered + cover
        lengths.append(len(found))
        cuts.append(slice(wanted.start - found.start, wanted.stop - found.start))
    flat = read(x, tuple(source)).reshape(lengths)[tuple(cuts)]
    return flat.reshape(shape_of(tuple(covered)))[_inside(box, covered)]


def _runs_of_axes(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest pairs of runs that have equally many elements."""
    runs = []
    while old and new:
        i = j = 1
        while (difference := math.prod(old[:i]) - math.prod(new[:j])) != 0:
            i, j = (i + 1, j) if difference < 0 else (i, j + 1)
        runs.append((old[:i], new[:j]))
        old, new = old[i:], new[j:]
    return [*runs, (old, new)] if old or new else runs


def _flat_range(shape: Shape, box: Sequence[slice]) -> range:
    first = last = 0
    for size, part in zip(shape, box):
        first, last = first * size + part.start, last * size + part.stop - 1
    return range(first, last + 1)


def _cover(shape: Shape, flat: range) -> list[slice]:
    box = []
    first, last = flat[0], flat[-1]
    for axis in range(len(shape)):
        stride = math.prod(shape[axis + 1 :])
        box.append(slice(first // stride, last // stride + 1))
        same = first // stride == last // stride
        first, last = (first % stride, last % stride) if same else (0, stride - 1)
    return box


def _concat_shape(*pieces: np.ndarray, axis: int) -> Shape:
    """NumPy would visit even elements of no bytes, so it gets none along the axis."""
    shape = list(np.concatenate([_hollow(x).take([], axis) for x in pieces], axis).shape)
    shape[axis] = sum(x.shape[axis] for x in pieces)
    return tuple(shape)


def _concat(read: Read, box: Box, *pieces: np.ndarray, axis: int) -> np.ndarray:
    parts, start, axis = [], 0, axis % len(box)
    for piece in pieces:
        low, high = max(box[axis].start - start, 0), min(box[axis].stop - start, piece.shape[axis])
        if low < high:
            parts.append(read(piece, (*box[:axis], slice(low, high), *box[axis + 1 :])))
        start += piece.shape[axis]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _pad_shape(x: np.ndarray, before: Shape, after: Shape, fill: Any) -> Shape:
    return tuple(map(sum, zip(before, x.shape, after, strict=True)))


def _pad(read: Read, box: Box, x: np.ndarray, before: Shape, after: Shape, fill: Any) -> np.ndarray:
    result = np.full(shape_of(box), fill, x.dtype)
    wanted = [slice(part.start - a, part.stop - a) for part, a in zip(box, before)]
    found = tuple(slice(max(p.start, 0), min(p.stop, size)) for p, size in zip(wanted, x.shape))
    if min(shape_of(found), default=1) > 0:
        result[_inside(found, wanted)] = read(x, found)
    return result


def _gather_shape(x: np.ndarray, index: np.ndarray, axis: int) -> Shape:
    if not 0 <= axis < x.ndim or not dtypes.is_integer(index.dtype):
        raise ValueError(f"a gather has {index.dtype} indices into axis {axis} of {x.ndim}")
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _gather(read: Read, box: Box, x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    end = axis + index.ndim
    places = read(index, box[axis:end]).astype(np.int64)
    least, most = int(places.min()), int(places.max())
    low, high = max(least, 0), min(most + 1, x.shape[axis])
    if low >= high:
        return np.zeros(shape_of(box), x.dtype)
    rows = read(x, (*box[:axis], slice(low, high), *box[end:]))
    lead: Any = (slice(None),) * axis
    if (low, high) == (least, most + 1):
        return rows[(*lead, places - low)]
    result = np.array(rows[(*lead, np.clip(places, low, high - 1) - low)])
    result[(*lead, (places < low) | (places >= high))] = 0
    return result


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# The core ops of these names take their meaning from here.
EXACT_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "is_nan": np.isnan,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "where": np.where,
}

# LazyArray converts each result to its type, which is all that a cast or a bitcast does.
ACTIONS: dict[str, Action] = {
    "reshape": Action(lambda x, shape: _hollow(x).reshape(shape).shape, _reshape, ("shape",)),
    "transpose": Action(lambda x, perm: _hollow(x).transpose(perm).shape, _transpose, ("perm",)),
    "slice": Action(_slice_shape, _slice, ("starts", "steps", "shape")),
    "concat": Action(_concat_shape, _concat, ("axis",)),
    "pad": Action(_pad_shape, _pad, ("before", "after", "fill")),
    "gather": Action(_gather_shape, _gather, ("axis",)),
    "cast": elementwise(lambda x: x, widens=False),
    "bitcast": elementwise(lambda x: x, widens=False)._replace(keeps_bits=True),
    **{name: elementwise(function) for name, function in EXACT_FUNCTIONS.items()},
}
