"""A sequence whose length only a run knows. One of a known length is a Python list."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from glassrt import symbolic as sym
from glassrt.ir import Value, ops
from glassrt.ir.ops.control import NeedsKnownPath
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim, Symbol


class ItemType(NamedTuple):
    dtype: DType
    dims: tuple[Dim | None, ...]  # None where the items may differ

    @property
    def ragged_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if dim is None]

    def without(self, symbols: Container[Symbol]) -> ItemType:
        """For items from several trips of a loop, in each of which those symbols may change."""

        def stays(dim: Dim | None) -> bool:
            return dim is not None and not any(s in symbols for s in sym.symbols_in(dim))

        return ItemType(self.dtype, tuple(dim if stays(dim) else None for dim in self.dims))


@dataclass(frozen=True, repr=False)
class Stacked:
    data: Value  # the items along axis 0, padded with zeros to one shape
    sizes: dict[int, Value]  # for each axis of the items on which they may differ, an int64 vector

    @classmethod
    def of(cls, kind: ItemType, tensors: Iterator[Value]) -> Stacked:
        """Takes what `tensors` has given."""
        data, problem = next(tensors), "a sequence has lost its sizes"
        count = data.shape[:1]
        return cls(data, {a: ops.relabel(next(tensors), count, problem) for a in kind.ragged_axes})

    @property
    def tensors(self) -> list[Value]:
        return [self.data, *self.sizes.values()]

    @property
    def count(self) -> Dim:
        return self.data.shape[0]

    @property
    def item_type(self) -> ItemType:
        dims = (None if axis in self.sizes else x for axis, x in enumerate(self.data.shape[1:]))
        return ItemType(self.data.dtype, tuple(dims))

    def has_none_of(self, symbols: frozenset[Symbol]) -> bool:
        return symbols.isdisjoint(sym.symbols_in(*self.data.shape))

    def at(self, position: Value) -> Value:
        position = ops.reshape(position, ())
        item = ops.gather(self.data, position)
        for axis, sizes in self.sizes.items():
            size = ops.as_dim(ops.gather(sizes, position), high=item.shape[axis])
            item = ops.slice_axis(item, axis, 0, size)
        return item

    def reordered(self, positions: Value) -> Stacked:
        data, *sizes = (ops.gather(x, positions, strict=False) for x in self.tensors)
        return Stacked(data, dict(zip(self.sizes, sizes)))

    def __repr__(self) -> str:
        return f"a sequence of {self.count} tensors"


AnySequence: TypeAlias = list[Value] | Stacked


def is_sequence(x: Any) -> bool:
    return isinstance(x, list | Stacked)


def item_type(*sequences: AnySequence) -> ItemType | None:
    """One that fits all their items. None if they are empty lists."""
    return common_type(*(part.item_type for x in sequences for part in _parts(x)))


def common_type(*kinds: ItemType | None) -> ItemType | None:
    known = [kind for kind in kinds if kind]
    if not known:
        return None
    if len({kind.dtype for kind in known}) > 1:
        raise ShapeError("the items of a sequence differ in type")
    if len({len(kind.dims) for kind in known}) > 1:
        raise NeedsKnownPath("the items of a sequence differ in rank")
    columns = zip(*(kind.dims for kind in known))
    return ItemType(known[0].dtype, tuple(x[0] if len(set(x)) == 1 else None for x in columns))


def stacked(*sequences: AnySequence, kind: ItemType | None = None) -> Stacked:
    """The sequences one after another. `kind` must fit their items, if they have any."""
    kind = kind or item_type(*sequences)
    if kind is None:
        raise ShapeError("the sequence is empty")
    parts = [part for sequence in sequences for part in _parts(sequence)]
    if not parts:
        shape = [0, *(0 if dim is None else dim for dim in kind.dims)]
        parts = [Stacked(ops.full(shape, 0, kind.dtype), {})]
    largest = [sym.maximum(*sizes) for sizes in zip(*(x.data.shape[1:] for x in parts))]

    def padded(x: Value) -> Value:
        after = [0, *(whole - own for whole, own in zip(largest, x.shape[1:]))]
        return ops.pad(x, [0] * x.rank, after)

    def sizes_of(part: Stacked, axis: int) -> Value:
        if axis in part.sizes:
            return part.sizes[axis]
        size = ops.dims_tensor([part.data.shape[1 + axis]], dtype=dtypes.INT64)
        return ops.broadcast_to(size, [part.count])

    return Stacked(
        ops.concat([padded(part.data) for part in parts], 0),
        {a: ops.concat([sizes_of(part, a) for part in parts], 0) for a in kind.ragged_axes},
    )


def tensors_of(items: Sequence[Any]) -> list[Value]:
    """Those in a list of tensors, sequences and empty optionals."""
    groups = (x.tensors if isinstance(x, Stacked) else x if is_sequence(x) else [x] for x in items)
    return [value for group in groups for value in group if isinstance(value, Value)]


def _parts(sequence: AnySequence) -> list[Stacked]:
    if isinstance(sequence, Stacked):
        return [sequence]
    return [Stacked(ops.unsqueeze(item, 0), {}) for item in sequence]
