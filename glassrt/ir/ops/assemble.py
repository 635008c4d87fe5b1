"""Ops whose result is put together from pieces: concatenation and padding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.requirements import require_equal
from glassrt.ir.ops.views import Slice, full, positive_axis, relabel, unpermute, unsqueeze, with_dim
from glassrt.ir.reader import Element, Reader
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, Within

MOST_PIECES = 4  # of a concat that a product reads where they lie, with a loop for each
WHOLE_TILE = 16  # channels, of which each such piece has a multiple


@dataclass(frozen=True)
class Concat(Op):
    role = Role.PULL
    moves_elements = True
    axis: int

    def infer(self, *pieces: Value) -> TensorType:
        if len({piece.dtype for piece in pieces}) > 1:
            raise ShapeError(f"cannot concatenate the types of {list(pieces)}")
        length = sum((piece.shape[self.axis] for piece in pieces), 0)
        return TensorType(pieces[0].dtype, with_dim(pieces[0].shape, self.axis, length))

    def evaluate(self, *pieces: np.ndarray) -> np.ndarray:
        return np.concatenate(pieces, self.axis)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        position = index[self.axis]
        start: Dim = 0
        result = None
        for piece in node.inputs:
            inside = Within(position, start, start + piece.shape[self.axis])
            if not (sym.provably_le(inside.high, position) or sym.provably_le(position + 1, start)):
                part = reader.read(piece, with_dim(index, self.axis, position - start), inside)
                here = reader.holds(inside)
                if here is not None and result is not None:
                    part = reader.call("where", piece.dtype, here, part, result)
                result = part
            start = inside.high
        return result or reader.literal(0, node.output.dtype)

    def permuted(self, perm: tuple[int, ...]) -> Op:
        return Concat(perm[self.axis])

    def simplify(self, *pieces: Value) -> Value | None:
        kept = [piece for piece in pieces if piece.shape[self.axis] != 0] or [pieces[0]]
        if len(kept) == 1:
            return kept[0]
        return apply(self, *kept) if len(kept) < len(pieces) else None

    def piece_for(self, whole: Value, view: Slice) -> Value | None:
        """The slice, taken from the one piece that it lies in."""
        if view.steps[self.axis] != 1:
            return None
        start = view.starts[self.axis]
        for piece in whole.inputs:
            size = piece.shape[self.axis]
            if sym.provably_le(0, start) and sym.provably_le(start + view.shape[self.axis], size):
                starts = with_dim(view.starts, self.axis, start)
                return apply(dataclasses.replace(view, starts=starts), piece)
            start = start - size
        return None


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds with a constant. Negative amounts crop."""

    role = Role.VIEW
    before: Shape
    after: Shape
    fill: Any = 0

    def infer(self, x: Value) -> TensorType:
        sizes = zip(self.before, x.shape, self.after, strict=True)
        return TensorType(x.dtype, tuple(a + size + b for a, size, b in sizes))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        before, after = sym.fixed(self.before), sym.fixed(self.after)
        shape = [a + size + b for a, size, b in zip(before, x.shape, after)]
        result = np.full(shape, self.fill, x.dtype)
        starts = [max(a, 0) for a in before]
        ends = [max(start, n - max(b, 0)) for start, n, b in zip(starts, shape, after)]
        source = tuple(slice(s - a, e - a) for s, e, a in zip(starts, ends, before))
        result[tuple(map(slice, starts, ends))] = x[source]
        return result

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        (x,) = node.inputs
        source = tuple(position - amount for position, amount in zip(index, self.before))
        inside = [
            Within(position, 0, size)
            for position, size, a, b in zip(source, x.shape, self.before, self.after)
            if (a, b) != (0, 0)
        ]
        inner = reader.read(x, source, *inside)
        if inner.zero_outside and self.fill == 0:
            return inner
        here = reader.holds(*inside)
        fill = reader.literal(self.fill, x.dtype)
        return reader.call("where", x.dtype, here, inner, fill) if here else inner

    def permuted(self, perm: tuple[int, ...]) -> Op:
        return Pad(unpermute(self.before, perm), unpermute(self.after, perm), self.fill)

    def simplify(self, x: Value) -> Value | None:
        if set(self.before + self.after) <= {0}:
            return x
        if x.size == 0:
            return full(self.infer(x).shape, self.fill, x.dtype)
        return None


def has_whole_tiles(value: Value) -> bool:
    """Whether it is a concat along the last axis, of pieces that tensor cores can take apart."""
    return value.op == Concat(value.rank - 1) and all(
        isinstance(n := piece.shape[-1], int) and n % WHOLE_TILE == 0 for piece in value.inputs
    )


def concat(pieces: Sequence[Value], axis: int) -> Value:
    axis = positive_axis(axis, pieces[0].rank)
    problem = f"{list(pieces)} differ on an axis other than {axis}"
    shape = list(pieces[0].shape)
    for piece in pieces:
        if piece.rank != len(shape):
            raise ShapeError(f"{list(pieces)} differ in rank")
        for other, size in enumerate(piece.shape):
            if other != axis:
                shape[other] = require_equal(shape[other], size, problem)
    same = [relabel(p, with_dim(shape, axis, p.shape[axis]), problem) for p in pieces]
    return apply(Concat(axis), *same)


def stack(pieces: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(piece, axis) for piece in pieces], axis)


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Any = 0) -> Value:
    return apply(Pad(tuple(before), tuple(after), fill), x)


def pad_space(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Any = 0) -> Value:
    """Pad the middle axes of [N, *space, C]."""
    return pad(x, (0, *before, 0), (0, *after, 0), fill)
