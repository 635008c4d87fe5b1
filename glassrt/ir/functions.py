"""The elementwise functions: each one's NumPy meaning beside its Triton code."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., np.ndarray]
    code: str  # {0}, {1}... are the operands, already in their compute type
    integer: str | None = None  # where integers, bools or float64 need other code
    boolean: str | None = None
    double: str | None = None
    fast: str | None = None  # accurate enough for a result that is rounded to 16 bits
    predicate: bool = False  # gives a bool
    cost: int = 1  # roughly, in multiplications

    def code_for(self, dtype: DType, fast: bool) -> str:
        if dtype == dtypes.BOOL:
            return self.boolean or self.integer or self.code
        if dtypes.is_integer(dtype):
            return self.integer or self.code
        if dtype == dtypes.FLOAT64:
            return self.double or self.code
        return self.fast if fast and self.fast else self.code


def _polynomial(x: np.ndarray, coefficients: tuple[float, ...]) -> np.ndarray:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def erf(x: np.ndarray) -> np.ndarray:
    """NumPy has none. In float32: Abramowitz and Stegun's 7.1.26, and the series near zero."""
    if x.dtype != np.float32:
        return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)
    square = x * x
    series = x * _polynomial(square, (-0.02686617, 0.11283792, -0.37612639, 1.12837917))
    return np.where(square < 0.04, series, np.copysign(1 - _erfc_of_abs(x), x))


def _erfc_of_abs(x: np.ndarray) -> np.ndarray:
    t = 1 / (1 + 0.3275911 * np.abs(x))
    weights = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
    return _polynomial(t, weights) * np.exp(-x * x)


def _gelu(x: np.ndarray) -> np.ndarray:
    if x.dtype != np.float32:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    tail = 0.5 * _erfc_of_abs(x * math.sqrt(0.5))
    return x * (0.5 + np.copysign(0.5 - tail, x))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(x * (0.7978845608028654 + 0.035677408136300125 * x * x)))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _libdevice(name: str, numpy: Callable[..., np.ndarray], operands: str = "{0}") -> Function:
    return Function(numpy, f"libdevice.{name}({operands})", cost=8)


_NAN = "propagate_nan=tl.PropagateNan.ALL"
_FLOORED = "tl.where((REST != 0) & ((REST < 0) != ({1} < 0)), REST + {1}, REST)"
_TANH_GELU = (
    "0.5 * {0} * (1 + libdevice.tanh({0}"
    " * (0.7978845608028654 + 0.035677408136300125 * {0} * {0})))"
)

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, "{0} + {1}", boolean="{0} | {1}"),
    "sub": Function(np.subtract, "{0} - {1}"),
    "mul": Function(np.multiply, "{0} * {1}", boolean="{0} & {1}"),
    # Triton's `/` may be off by two units in the last place, which shows after a floor or a round.
    "div": Function(_divide, "tl.div_rn({0}, {1})", "{0} // {1}", double="{0} / {1}", cost=4),
    "mod": Function(
        np.mod,
        # Even a zero takes the divisor's sign.
        f"tl.abs({_FLOORED}) * tl.where({{1}} < 0, -1, 1)".replace(
            "REST", "libdevice.fmod({0}, {1})"
        ),
        _FLOORED.replace("REST", "({0} % {1})"),
        cost=8,
    ),
    "fmod": Function(np.fmod, "libdevice.fmod({0}, {1})", "{0} % {1}", cost=8),
    "pow": _libdevice("pow", np.power, "{0}, {1}"),
    "minimum": Function(
        np.minimum, f"tl.minimum({{0}}, {{1}}, {_NAN})", "tl.minimum({0}, {1})", "{0} & {1}"
    ),
    "maximum": Function(
        np.maximum, f"tl.maximum({{0}}, {{1}}, {_NAN})", "tl.maximum({0}, {1})", "{0} | {1}"
    ),
    "neg": Function(np.negative, "{0} * -1", "0 - {0}"),
    "abs": Function(np.abs, "tl.abs({0})"),
    "floor": Function(np.floor, "tl.floor({0})", "{0}"),
    "ceil": Function(np.ceil, "tl.ceil({0})", "{0}"),
    "round": Function(np.rint, "libdevice.rint({0})", "{0}"),
    "sqrt": Function(np.sqrt, "tl.sqrt_rn({0})", double="tl.sqrt({0})", cost=4),
    "exp": Function(np.exp, "tl.exp({0})", cost=4),
    "log": Function(np.log, "tl.log({0})", cost=8),
    "erf": Function(erf, "tl.erf({0})", cost=8),
    "log1p": _libdevice("log1p", np.log1p),
    "expm1": _libdevice("expm1", np.expm1),
    "sin": _libdevice("sin", np.sin),
    "cos": _libdevice("cos", np.cos),
    "tan": _libdevice("tan", np.tan),
    "asin": _libdevice("asin", np.arcsin),
    "acos": _libdevice("acos", np.arccos),
    "atan": _libdevice("atan", np.arctan),
    "sinh": _libdevice("sinh", np.sinh),
    "cosh": _libdevice("cosh", np.cosh),
    "tanh": _libdevice("tanh", np.tanh),
    "asinh": _libdevice("asinh", np.arcsinh),
    "acosh": _libdevice("acosh", np.arccosh),
    "atanh": _libdevice("atanh", np.arctanh),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + tl.exp(-{0}))", cost=6),
    "gelu": Function(
        _gelu,
        "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
        # The tanh of an odd polynomial: within 3e-5, plus the hardware's error.
        fast="0.5 * {0} + 0.5 * {0} * quick_tanh({0} * (0.79750788 + tl.minimum({0} * {0}, 49.0)"
        " * (0.037005646 - 0.00035151679 * tl.minimum({0} * {0}, 49.0))))",
        cost=12,
    ),
    "gelu_tanh": Function(
        _gelu_tanh,
        _TANH_GELU,
        fast="0.5 * {0} + 0.5 * {0} * quick_tanh({0} * (0.7978845608 + 0.0356774081 * {0} * {0}))",
        cost=12,
    ),
    "less": Function(np.less, "{0} < {1}", boolean="~{0} & {1}", predicate=True),
    "less_equal": Function(np.less_equal, "{0} <= {1}", boolean="~{0} | {1}", predicate=True),
    "equal": Function(np.equal, "{0} == {1}", predicate=True),
    "is_nan": Function(np.isnan, "{0} != {0}", predicate=True),
    "and": Function(np.bitwise_and, "{0} & {1}"),
    "or": Function(np.bitwise_or, "{0} | {1}"),
    "xor": Function(np.bitwise_xor, "{0} ^ {1}"),
    # Triton's interpreter cannot apply `~` to unsigned integers.
    "not": Function(np.invert, "0 - {0} - 1", boolean="~{0}"),
    "shift_left": Function(np.left_shift, "{0} << {1}"),
    "shift_right": Function(np.right_shift, "{0} >> {1}"),
    "where": Function(np.where, "tl.where({0}, {1}, {2})"),
}
