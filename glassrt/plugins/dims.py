"""Sizes as a plugin's author sees them: an int where it is fixed, and a `Size` where it is not."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from glassrt import symbolic as sym
from glassrt.support.errors import PluginError


def _arithmetic(function: Callable[[Any, Any], sym.Dim], swapped: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size) and not hasattr(other, "__index__"):
            self._unknown()
        operands = (self.dim, as_dim(other))
        return as_size(function(*(operands[::-1] if swapped else operands)))

    return method


class Size:
    """A size that is known only at run time. It takes +, -, *, // and %, with ints too."""

    def __init__(self, dim: sym.Expr) -> None:
        self.dim = dim

    def __repr__(self) -> str:
        return str(self.dim)

    def __hash__(self) -> int:
        return hash(self.dim)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size) and other.dim == self.dim:
            return True
        return self._unknown() if isinstance(other, Size | int) else False

    def __neg__(self) -> Any:
        return as_size(-self.dim)

    def _unknown(self, *other: Any) -> NoReturn:
        raise TypeError(
            f"the size {self} is known only at run time, so it takes nothing but +, -, *, //, %, "
            "ceildiv, minimum, maximum and require_equal. Pass it to the kernel as an argument, "
            "or build with a fixed shape"
        )

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(sym.floordiv), _arithmetic(sym.floordiv, swapped=True)
    __mod__, __rmod__ = _arithmetic(sym.modulo), _arithmetic(sym.modulo, swapped=True)
    __bool__ = __index__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __or__ = __rshift__ = _unknown


SizeLike: TypeAlias = int | Size


def as_size(dim: sym.Dim) -> SizeLike:
    return Size(dim) if isinstance(dim, sym.Expr) else dim


def as_dim(size: Any) -> sym.Dim:
    if isinstance(size, Size):
        return size.dim
    try:
        return operator.index(size)
    except TypeError:
        raise PluginError(f"a size must be an integer or a tensor's dim, not {size!r}") from None


def ceildiv(a: SizeLike, b: SizeLike) -> SizeLike:
    return as_size(sym.ceildiv(as_dim(a), as_dim(b)))


def minimum(a: SizeLike, b: SizeLike) -> SizeLike:
    return as_size(sym.minimum(as_dim(a), as_dim(b)))


def maximum(a: SizeLike, b: SizeLike) -> SizeLike:
    return as_size(sym.maximum(as_dim(a), as_dim(b)))


def require_equal(a: SizeLike, b: SizeLike, problem: str = "two sizes differ") -> SizeLike:
    """For a shape rule. It is checked at build time if it can be, and else before each run."""
    from glassrt.ir import ops

    return as_size(ops.require_equal(as_dim(a), as_dim(b), problem))
