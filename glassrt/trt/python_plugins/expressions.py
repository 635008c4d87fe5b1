"""The sizes that a plugin's shape rule and launch compute with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

from glassrt import symbolic as sym


def dim_of(size: Any) -> sym.Dim:
    if isinstance(size, ShapeExpr):
        return size._dim
    return size if isinstance(size, sym.Expr) else operator.index(size)


def _operation(function: Callable[[Any, Any], sym.Dim], swapped: bool = False) -> Any:
    def method(self: ShapeExpr, other: Any) -> Any:
        if not isinstance(other, ShapeExpr) and not hasattr(other, "__index__"):
            return NotImplemented
        operands = self._dim, dim_of(other)
        return ShapeExpr(function(*(operands[::-1] if swapped else operands)))

    return method


class ShapeExpr:
    """An integer that may be known only at run time. Comparisons give 0 or 1."""

    is_fake = False
    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the arithmetic to us

    def __init__(self, value: Any = 0) -> None:
        self._dim = dim_of(value)

    def __repr__(self) -> str:
        return f"ShapeExpr[{self._dim}]"

    def __hash__(self) -> int:
        return hash(self._dim)

    def __bool__(self) -> bool:
        return bool(self.constant_value())

    def __index__(self) -> int:
        return self.constant_value()

    @property
    def is_constant(self) -> bool:
        return isinstance(self._dim, int)

    @property
    def is_size_tensor(self) -> bool:
        return any(x.source is sym.Source.DEVICE for x in sym.symbols_in(self._dim))

    def constant_value(self) -> int:
        if not isinstance(self._dim, int):
            raise RuntimeError(f"the size {self._dim} is known only at run time")
        return self._dim

    __add__ = __radd__ = _operation(operator.add)
    __mul__ = __rmul__ = _operation(operator.mul)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _operation(sym.floordiv), _operation(sym.floordiv, swapped=True)
    __mod__ = _operation(sym.modulo)
    __eq__, __ne__ = _operation(sym.equal), _operation(lambda a, b: 1 - sym.equal(a, b))
    __lt__, __gt__ = _operation(sym.less), _operation(sym.less, swapped=True)


class ShapeExprs:
    """A fixed number of sizes, each of which can be assigned."""

    def __init__(self, length: int) -> None:
        self._items = [ShapeExpr() for _ in range(length)]

    @classmethod
    def from_tuple(cls, shape_exprs: Iterable[Any]) -> Self:
        made = cls(0)
        made._items = list(map(ShapeExpr, shape_exprs))
        return made

    def __repr__(self) -> str:
        return f"ShapeExprs{list(self._dims)}"

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Any:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._items)[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._items[index] = ShapeExpr(value)

    def numel(self) -> ShapeExpr:
        return ShapeExpr(sym.product(self._dims))

    @property
    def _dims(self) -> sym.Shape:
        return tuple(item._dim for item in self._items)


def cdiv(first: Any, second: Any) -> ShapeExpr:
    return ShapeExpr(sym.ceildiv(dim_of(first), dim_of(second)))


def maximum(first: Any, second: Any) -> ShapeExpr:
    return ShapeExpr(sym.maximum(dim_of(first), dim_of(second)))


def minimum(first: Any, second: Any) -> ShapeExpr:
    return ShapeExpr(sym.minimum(dim_of(first), dim_of(second)))


class KernelLaunchParams:
    """Each is an integer or a ShapeExpr."""

    __slots__ = ("block_x", "block_y", "block_z", "grid_x", "grid_y", "grid_z", "shared_mem")

    def __init__(
        self,
        grid_x: Any = 1,
        grid_y: Any = 1,
        grid_z: Any = 1,
        block_x: Any = 1,
        block_y: Any = 1,
        block_z: Any = 1,
        shared_mem: Any = 0,
    ) -> None:
        self.grid_x, self.grid_y, self.grid_z = grid_x, grid_y, grid_z
        self.block_x, self.block_y, self.block_z = block_x, block_y, block_z
        self.shared_mem = shared_mem
