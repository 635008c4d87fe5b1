"""Symbolic elements of small tensors, so that shape arithmetic needs no kernel.

An integer or bool element is a dim. A float element is a Ratio of dims.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import number_limits
from glassrt.ir.number_limits import NotSymbolicError
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.expr import terms_of

MAX_ELEMENTS = 32
# Multiples of 1/256 keep float32 arithmetic on sizes exact, so it can be done in integers.
_MAX_DENOMINATOR = 256
# In characters. Each step can double a formula, and past this a kernel is the cheaper way.
_LONGEST_FORMULA = 4000
_QUOTIENT_SCALE = 1 << 128  # fine enough that rounding twice does not show


@dataclass(frozen=True)
class Ratio:
    top: Dim
    bottom: Dim = 1  # positive
    # What was not rounded on the way, and the limits that it must keep for that to be right.
    unrounded: frozenset[tuple[Dim, tuple[int, int]]] = field(default=frozenset(), repr=False)


def is_small(shape: Shape) -> bool:
    return all(isinstance(d, int) for d in shape) and math.prod(sym.fixed(shape)) <= MAX_ELEMENTS


def object_array(items: Iterable[Any], shape: Shape) -> np.ndarray:
    cleaned = [int(item) if isinstance(item, np.generic | bool) else item for item in items]
    array = np.empty(len(cleaned), object)
    array[:] = cleaned
    return array.reshape(sym.fixed(shape))


def from_constant(array: np.ndarray) -> np.ndarray | None:
    if array.size > MAX_ELEMENTS or dtypes.is_narrow(array.dtype):
        return None
    if not dtypes.is_float(array.dtype):
        return object_array(array.flat, array.shape)
    numbers = [float(number) for number in array.flat]
    if not all(abs(n) < 1 << 24 and (n * _MAX_DENOMINATOR).is_integer() for n in numbers):
        return None
    return object_array((Ratio(*n.as_integer_ratio()) for n in numbers), array.shape)


def truncated_quotient(x: Dim, divisor: Dim) -> Dim:
    if not sym.provably_le(0, divisor):
        raise NotSymbolicError
    exact = sym.exact_quotient(x, divisor)
    if exact is not None:
        return exact
    return sym.select(sym.less(x, 0), -sym.floordiv(-x, divisor), sym.floordiv(x, divisor))


def convert(element: Dim | Ratio, source: DType, target: DType) -> Dim | Ratio:
    if target == dtypes.BOOL:
        return 1 - sym.equal(_settled(element).top if isinstance(element, Ratio) else element, 0)
    if target in (dtypes.FLOAT32, dtypes.FLOAT64):
        return _rounded(element if isinstance(element, Ratio) else Ratio(element), target)
    if target not in (dtypes.INT32, dtypes.INT64):
        raise NotSymbolicError
    if isinstance(element, Ratio):
        element = truncated_quotient(_settled(element).top, element.bottom)
    elif source.itemsize < target.itemsize:
        return element
    return number_limits.wrapped(element, target)


def _settled(ratio: Ratio) -> Ratio:
    """Kernels compute floats for themselves, so only one that becomes a dim has to be exact."""
    for dim, limits in sorted(ratio.unrounded, key=str):
        number_limits.require_inside(dim, limits)
    return ratio


def _rounded(ratio: Ratio, dtype: DType) -> Ratio:
    if not _is_binary(ratio):
        of_sizes = not number_limits.is_data(ratio.top, ratio.bottom)
        if of_sizes and number_limits.rounded(ratio.top, dtype) is None:
            # Such a quotient never rounds to a whole number.
            exact = ratio.top, number_limits.exact_limits(dtype)
            return replace(ratio, unrounded=ratio.unrounded | {exact})
        scaled = sym.floordiv(ratio.top * _QUOTIENT_SCALE, ratio.bottom)
        ratio = replace(ratio, top=scaled, bottom=_QUOTIENT_SCALE)
    if sym.span(ratio.bottom)[1] > _QUOTIENT_SCALE << 64:
        raise NotSymbolicError
    twos = math.gcd(_QUOTIENT_SCALE, *terms_of(ratio.top).values())  # these cost no digits
    digits = sym.floordiv(ratio.top, twos)
    if (rounded := number_limits.rounded(digits, dtype)) is not None:
        return replace(ratio, top=rounded * twos)
    return replace(ratio, unrounded=ratio.unrounded | {(digits, number_limits.exact_limits(dtype))})


def _is_binary(ratio: Ratio) -> bool:
    return isinstance(ratio.bottom, int) and not ratio.bottom & (ratio.bottom - 1)


def _modulo(x: Dim, divisor: Dim) -> Dim:
    if not sym.provably_le(0, divisor):
        raise NotSymbolicError
    return sym.modulo(x, divisor)


def _exact(*ratios: Ratio) -> None:
    """A quotient that float32 rounded may still be floored, but takes no more arithmetic."""
    if not all(map(_is_binary, ratios)):
        raise NotSymbolicError


def _ratio_sum(a: Ratio, b: Ratio, sign: int) -> Ratio:
    _exact(a, b)
    return Ratio(a.top * b.bottom + b.top * a.bottom * sign, a.bottom * b.bottom)


def _ratio_product(a: Ratio, b: Ratio) -> Ratio:
    _exact(a, b)
    return Ratio(a.top * b.top, a.bottom * b.bottom)


def _ratio_quotient(a: Ratio, b: Ratio) -> Ratio:
    _exact(a, b)
    if b.top == 0 or not sym.provably_le(0, b.top):
        raise NotSymbolicError
    return Ratio(a.top * b.bottom, a.bottom * b.top)


INTEGER_RULES: dict[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: sym.maximum(a, -a),
    "div": truncated_quotient,
    "mod": _modulo,
    "fmod": lambda a, b: a - truncated_quotient(a, b) * b,
    "minimum": sym.minimum,
    "maximum": sym.maximum,
    "less": sym.less,
    "less_equal": lambda a, b: 1 - sym.less(b, a),
    "equal": sym.equal,
    "where": sym.select,
}
BOOL_RULES: dict[str, Callable[..., Dim]] = {
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: 1 - a,
    "equal": sym.equal,
    "where": sym.select,
}
FLOAT_RULES: dict[str, Callable[..., Ratio]] = {
    "add": lambda a, b: _ratio_sum(a, b, 1),
    "sub": lambda a, b: _ratio_sum(a, b, -1),
    "mul": _ratio_product,
    "div": _ratio_quotient,
    "neg": lambda a: Ratio(-a.top, a.bottom),
    "floor": lambda a: Ratio(sym.floordiv(a.top, a.bottom)),
    "ceil": lambda a: Ratio(sym.ceildiv(a.top, a.bottom)),
}


def rule_for(function: str, operand_type: DType) -> Callable[..., Any] | None:
    if operand_type == dtypes.BOOL:
        return BOOL_RULES.get(function)
    if operand_type in (dtypes.INT32, dtypes.INT64):
        if function not in ("add", "sub", "mul", "neg", "abs"):
            return INTEGER_RULES.get(function)
        return lambda *dims: number_limits.wrapped(INTEGER_RULES[function](*dims), operand_type)
    if operand_type not in (dtypes.FLOAT32, dtypes.FLOAT64) or function not in FLOAT_RULES:
        return None

    def rule(*ratios: Ratio) -> Ratio:
        earlier = frozenset().union(*(ratio.unrounded for ratio in ratios))
        result = replace(FLOAT_RULES[function](*ratios), unrounded=earlier)
        return result if len(ratios) == 1 else _rounded(result, operand_type)

    return rule


def map_elements(rule: Callable[..., Any], *arrays: Any) -> np.ndarray | None:
    together = np.broadcast_arrays(*arrays)
    try:
        results = [rule(*items) for items in zip(*(array.flat for array in together))]
    except NotSymbolicError:
        return None
    if any(len(repr(result)) > _LONGEST_FORMULA for result in results):
        return None
    return object_array(results, together[0].shape)
