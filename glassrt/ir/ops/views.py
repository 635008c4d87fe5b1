"""Ops that only change indices. They cost no kernel: their readers follow the index map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply, constant
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.requirements import require_equal
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, Within, reindex


@dataclass(frozen=True)
class Input(Op):
    role = Role.LEAF
    foldable = False
    label: str = ""


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2... as int64."""

    role = Role.LEAF
    size: Dim

    def infer(self) -> TensorType:
        return TensorType(dtypes.INT64, (self.size,))

    def evaluate(self) -> np.ndarray:
        return np.arange(sym.evaluate(self.size, {}), dtype=np.int64)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        return reader.integer(index[0])


@dataclass(frozen=True)
class View(Op):
    role = Role.VIEW
    moves_elements = True

    def source_index(self, x: Value, index: Index) -> Index:
        raise NotImplementedError

    def result_index(self, x: Value, index: Index) -> Index | None:
        """Where an element of `x` lands, if the view is one to one."""
        return None

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        (x,) = node.inputs
        return reader.read(x, self.source_index(x, index))


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(sym.fixed(self.shape))

    def source_index(self, x: Value, index: Index) -> Index:
        return reindex(index, self.shape, x.shape)

    def result_index(self, x: Value, index: Index) -> Index:
        return reindex(index, x.shape, self.shape)

    def simplify(self, x: Value) -> Value | None:
        if x.shape == self.shape:
            return x
        if isinstance(x.op, Reshape):
            return apply(self, x.inputs[0])
        if isinstance(x.op, Broadcast) and _without_ones(x.shape) == _without_ones(self.shape):
            sizes = iter(old for old, new in zip(x.inputs[0].shape, x.shape) if new != 1)
            narrow = tuple(1 if size == 1 else next(sizes) for size in self.shape)
            return apply(Broadcast(self.shape), apply(Reshape(narrow), x.inputs[0]))
        return None


@dataclass(frozen=True)
class Transpose(View):
    perm: tuple[int, ...]

    def infer(self, x: Value) -> TensorType:
        if sorted(self.perm) != list(range(x.rank)):
            raise ShapeError(f"{list(self.perm)} is not a permutation of {x.rank} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.perm)

    def source_index(self, x: Value, index: Index) -> Index:
        return tuple(index[axis] for axis in inverse(self.perm))

    def result_index(self, x: Value, index: Index) -> Index:
        return tuple(index[axis] for axis in self.perm)

    def simplify(self, x: Value) -> Value | None:
        if isinstance(x.op, Transpose):
            return transpose(x.inputs[0], [x.op.perm[axis] for axis in self.perm])
        moved = [axis for axis in self.perm if x.shape[axis] != 1]
        return apply(Reshape(self.infer(x).shape), x) if moved == sorted(moved) else None


@dataclass(frozen=True)
class Broadcast(View):
    """The operand has the same rank. Each of its dims is 1 or the result's, at run time."""

    shape: Shape

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, sym.fixed(self.shape))

    def source_index(self, x: Value, index: Index) -> Index:
        return tuple(
            position if old == new else 0 if old == 1 else sym.minimum(position, old - 1)
            for position, old, new in zip(index, x.shape, self.shape)
        )

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        (x,) = node.inputs
        # A position can simplify away, and with it the mask that guards an empty operand.
        not_empty = [
            Within(0, 0, old) for old, new in zip(x.shape, self.shape) if old not in (1, new)
        ]
        return reader.read(x, self.source_index(x, index), *not_empty)

    def simplify(self, x: Value) -> Value | None:
        if x.shape == self.shape:
            return x
        return apply(self, x.inputs[0]) if isinstance(x.op, Broadcast) else None


@dataclass(frozen=True)
class Slice(View):
    """result[i] = x[starts + i*steps], which must lie inside x."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        tails = x[tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps))]
        return tails[tuple(map(slice, self.shape))]

    def source_index(self, x: Value, index: Index) -> Index:
        return tuple(start + i * step for start, i, step in zip(self.starts, index, self.steps))

    def permuted(self, perm: tuple[int, ...]) -> Op:
        return Slice(*(unpermute(part, perm) for part in (self.starts, self.steps, self.shape)))

    def simplify(self, x: Value) -> Value | None:
        if x.shape == self.shape and set(self.starts) <= {0} and set(self.steps) <= {1}:
            return x
        if isinstance(x.op, Slice):
            steps = tuple(a * b for a, b in zip(self.steps, x.op.steps))
            return apply(Slice(x.op.source_index(x, self.starts), steps, self.shape), x.inputs[0])
        piece_of = getattr(x.op, "piece_for", None)
        return piece_of(x, self) if piece_of else None


@dataclass(frozen=True)
class Windows(View):
    """Sliding windows: [N, *space, C] becomes [N, *positions, *kernel, C]."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def infer(self, x: Value) -> TensorType:
        positions = window_counts(x.shape[1:-1], self.kernel, self.strides, self.dilations)
        return TensorType(x.dtype, (x.shape[0], *positions, *self.kernel, x.shape[-1]))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        positions = window_counts(x.shape[1:-1], self.kernel, self.strides, self.dilations)
        shape = sym.fixed((x.shape[0], *positions, *self.kernel, x.shape[-1]))
        space = x.strides[1:-1]
        steps = [a * b for scales in (self.strides, self.dilations) for a, b in zip(space, scales)]
        strides = (x.strides[0], *steps, x.strides[-1])
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def source_index(self, x: Value, index: Index) -> Index:
        rank = len(self.kernel)
        taps = zip(index[1:], self.strides, index[1 + rank :], self.dilations)
        return (index[0], *(p * stride + t * gap for p, stride, t, gap in taps), index[-1])


def window_counts(
    space: Sequence[Dim], kernel: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> Shape:
    return tuple(
        sym.floordiv(size - (width - 1) * gap - 1, stride) + 1
        for size, width, stride, gap in zip(space, kernel, strides, dilations, strict=True)
    )


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def unpermute(items: Sequence[Dim], perm: Sequence[int]) -> Shape:
    """Per-axis settings of x.transpose(perm), as settings of x."""
    return tuple(items[axis] for axis in inverse(perm))


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def with_dim(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def placeholder(dtype: DType, shape: Sequence[Dim], label: str = "") -> Value:
    node = Node(Input(label), (), [TensorType(dtype, tuple(shape))])
    node.origins = ()
    return node.output


def iota(size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """Positions along one axis, shaped to broadcast against a tensor of the given rank."""
    return reshape(apply(Iota(size)), with_dim((1,) * rank, axis % rank, size))


def full(shape: Sequence[Dim], number: Any, dtype: DType) -> Value:
    return broadcast_to(constant(number, dtype), shape)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One dim may be -1."""
    shape = tuple(shape)
    if shape.count(-1) > 1:
        raise ShapeError(f"more than one -1 in the shape {list(shape)}")
    if -1 in shape:
        known = sym.product(dim for dim in shape if dim != -1)
        shape = with_dim(shape, shape.index(-1), sym.floordiv(x.size, known))
    require_equal(x.size, sym.product(shape), f"{x} does not have the size of {list(shape)}")
    return apply(Reshape(shape), x)


def unsqueeze(x: Value, *axes: int) -> Value:
    rank = x.rank + len(axes)
    new = {positive_axis(axis, rank) for axis in axes}
    if len(new) != len(axes):
        raise ShapeError(f"axes {list(axes)} repeat")
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    gone = {positive_axis(axis, x.rank) for axis in axes}
    for axis in gone:
        require_equal(x.shape[axis], 1, f"axis {axis} of {x} cannot be squeezed")
    return apply(Reshape(tuple(d for axis, d in enumerate(x.shape) if axis not in gone)), x)


def transpose(x: Value, perm: Sequence[int]) -> Value:
    return apply(Transpose(tuple(positive_axis(axis, x.rank) for axis in perm)), x)


def move_axis(x: Value, source: int, target: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(positive_axis(target, x.rank), perm.pop(positive_axis(source, x.rank)))
    return transpose(x, perm)


def slice_axis(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    """`length` elements from `start`. The caller sees to it that they exist."""
    axis = positive_axis(axis, x.rank)
    starts, steps = with_dim((0,) * x.rank, axis, start), with_dim((1,) * x.rank, axis, step)
    return apply(Slice(starts, steps, with_dim(x.shape, axis, length)), x)


def windows(x: Value, kernel: Sequence[Dim], strides: Sequence[int], gaps: Sequence[int]) -> Value:
    return apply(Windows(tuple(kernel), tuple(strides), tuple(gaps)), x)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_dim(result[axis], size)
    return tuple(result)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    if x.rank > len(shape):
        raise ShapeError(f"{x} does not broadcast to {list(shape)}")
    x = apply(Reshape((1,) * (len(shape) - x.rank) + x.shape), x)
    same = []
    for old, new in zip(x.shape, shape):
        if old != new and old != 1 and (new == 1 or _meant_equal(old, new)):
            require_equal(old, new, f"{x} does not broadcast to {list(shape)}")
            old = new
        else:
            _require_one_or(old, new)
        same.append(old)
    return apply(Broadcast(tuple(shape)), apply(Reshape(tuple(same)), x))


def align(*values: Value) -> list[Value]:
    """Give values one rank, and on each axis one size or 1."""
    shape = broadcast_shapes(*(value.shape for value in values))
    padded = [(1,) * (len(shape) - value.rank) + value.shape for value in values]
    return [
        broadcast_to(value, [1 if old == 1 else new for old, new in zip(own, shape)])
        for value, own in zip(values, padded)
    ]


def broadcast_together(*values: Value) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [broadcast_to(value, shape) for value in values]


def relabel(x: Value, shape: Sequence[Dim], what: str) -> Value:
    """`x` with dims that are spelled differently, and must be equal at run time."""
    if x.rank != len(shape):
        raise ShapeError(f"{what}: {x} is not of shape {list(shape)}")
    for old, new in zip(x.shape, shape):
        require_equal(old, new, what)
    return apply(Reshape(tuple(shape)), x)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _meant_equal(a: Dim, b: Dim) -> bool:
    """Two spellings of one size, such as h and 2*(h // 2), rather than a size that may be 1."""
    if sym.span(a)[0] > 1 and sym.span(b)[0] > 1:
        return True
    related = sym.symbols_in(a) and sym.symbols_in(a) == sym.symbols_in(b)
    from_host = all(s.source is sym.Source.SHAPE for s in sym.symbols_in(a))
    return bool(related) and from_host and sym.hint(a) == sym.hint(b) > 1


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or a == 1 or b == 1:
        return b if a == 1 else a
    if _meant_equal(a, b) or (isinstance(a, int) and isinstance(b, int)):
        return require_equal(a, b, "sizes do not broadcast")
    return sym.broadcast(a, b)


def _require_one_or(size: Dim, full_size: Dim) -> None:
    if size != 1 and size != full_size:
        fits = sym.maximum(sym.equal(size, 1), sym.equal(size, full_size))
        require_equal(fits, 1, f"size {size} does not broadcast to {full_size}")
