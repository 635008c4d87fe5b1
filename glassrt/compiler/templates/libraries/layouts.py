"""Finds how a group's tensors lie in memory at one set of sizes, as a library has to be told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import located
from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.ir import Value
from glassrt.ir.ops.elementwise import Cast, Copy, is_function
from glassrt.ir.ops.state import WriteRows
from glassrt.ir.ops.views import View
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Source
from glassrt.symbolic.algebra import recombine
from glassrt.symbolic.indexing import Index, project, ravel

_ALIGNMENT = 16


@dataclass(frozen=True)
class Strided:
    """Elements of a stored value, or of the workspace."""

    value: Value | None = field(compare=False)
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def dense(value: Value | None, shape: Sequence[int]) -> Strided:
    strides = (sym.product(shape[axis + 1 :]) for axis in range(len(shape)))
    return Strided(value, 0, tuple(shape), sym.fixed(tuple(strides)))


class Layouts:
    def __init__(self, template: Template, sizes: Sizes) -> None:
        self.group, self.precision = template.group, template.precision
        symbols = sorted({symbol for node in self.group.nodes for symbol in node.symbols})
        self.values = {symbol: sym.evaluate(symbol.expr, sizes) for symbol in symbols}

    @property
    def guard(self) -> list[Dim]:
        """Holds at these sizes alone."""
        return [sign * (x.expr - size) for x, size in self.values.items() for sign in (1, -1)]

    def fixed(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        return sym.fixed(tuple(sym.substitute(dim, self.values) for dim in dims))

    def of_read(self, read: Callable[[Any, Index], object], shape: Sequence[Dim]) -> Strided | None:
        """`read` takes a Reader and an index into `shape`."""
        return self._strided(lambda at: located(self.group, lambda r: read(r, at)), shape)

    def of_operand(
        self, read: Callable[[Any, Index], object], shape: Sequence[Dim]
    ) -> Strided | None:
        """The same, if it is stored as tensor cores take it."""
        found = self.of_read(read, shape)
        wanted = self.precision.operand_type(self.group.root)
        return found if found and self.dtype_of(found) == wanted else None

    def dtype_of(self, tensor: Strided) -> dtypes.DType:
        return dtypes.FLOAT32 if tensor.value is None else self.precision.storage(tensor.value)

    def of_epilogue(
        self, position: Callable[[Index], Index], shape: Sequence[Dim]
    ) -> tuple[Strided, list[Strided]] | None:
        """The group's one store and what is added on the way to it, if it does nothing else."""
        group = self.group
        if group.takes_slices or len(group.stores) > 1 or isinstance(group.stores[0].op, WriteRows):
            return None
        (store,) = group.stores
        if not dtypes.is_float(store.dtype):
            return None
        value, addends = store, []
        while value is not group.root.output:
            inner = [x for x in value.inputs if x in group.members]
            if len(inner) != 1:
                return None
            if is_function(value, "add"):
                (other,) = (x for x in value.inputs if x not in inner)
                addends.append(self._of_addend(other, value, position, shape))
            elif not isinstance(value.op, View | Copy) and value.op != Cast(store.dtype):
                return None
            (value,) = inner
        result = self._strided(lambda at: (store, group.index_of(store, position(at))), shape)
        return (result, list(filter(None, addends))) if result and all(addends) else None

    def _of_addend(
        self, x: Value, total: Value, position: Callable[[Index], Index], shape: Sequence[Dim]
    ) -> Strided | None:
        def read(reader: Any, at: Index) -> object:
            return reader.read(x, project(self.group.index_of(total, position(at)), x.shape))

        return self.of_read(read, shape)

    def _strided(
        self, locate: Callable[[Index], tuple[Value, Index] | None], shape: Sequence[Dim]
    ) -> Strided | None:
        """Rows must be consecutive and aligned. An axis of size 1 gets a stride of 0."""
        sizes = self.fixed(shape)
        axes = [sym.Symbol(f"along{i}", Source.INDEX, 0, n - 1, 0) for i, n in enumerate(sizes)]
        index = tuple(0 if size == 1 else axis.expr for axis, size in zip(axes, sizes))
        if (found := locate(index)) is None:
            return None
        value, at = found
        offset = recombine(sym.substitute(ravel(at, value.shape), self.values))
        zeros = dict.fromkeys(axes, 0)
        start = sym.substitute(offset, zeros)
        strides = tuple(sym.substitute(offset, zeros | {axis: 1}) - start for axis in axes)
        if offset != start + sum(i * stride for i, stride in zip(index, strides)):
            return None
        start, *steps, last = self.fixed((start, *strides))
        itemsize = self.precision.storage(value).itemsize
        if last != 1 or any(n < 0 or n * itemsize % _ALIGNMENT for n in (start, *steps, sizes[-1])):
            return None
        return Strided(value, start, sizes, (*steps, last))
