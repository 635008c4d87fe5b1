"""Python's operators on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glassrt.ir.graph import Value


def _operator(function: str, swapped: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Value:
        from glassrt.ir.ops.elementwise import pointwise  # ops are defined on top of values

        return pointwise(function, *(operands[::-1] if swapped else operands))

    return method


class Operators:
    __array_ufunc__ = None  # makes `array * value` come here

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    # On integers `/` truncates, as ONNX's Div does, and `%` takes the divisor's sign.
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __mod__ = _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth until run time; test `is None`, or use ops.where")
