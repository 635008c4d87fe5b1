"""The elementwise functions, and their NumPy meaning. Each language's renderer spells them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from glassrt.plan.actions import EXACT_FUNCTIONS


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., np.ndarray]
    predicate: bool = False  # gives a bool
    cost: int = 1  # roughly, in multiplications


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


_AS_IN_NUMPY = "log log1p expm1 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_PREDICATES = ("less", "less_equal", "equal", "is_nan")
FUNCTIONS: dict[str, Function] = {
    **{
        name: Function(numpy, name in _PREDICATES, cost=4 if name in ("div", "sqrt") else 1)
        for name, numpy in EXACT_FUNCTIONS.items()
    },
    "mod": Function(np.mod, cost=8),
    "fmod": Function(np.fmod, cost=8),
    "pow": Function(np.power, cost=8),
    "exp": Function(np.exp, cost=4),
    "erf": Function(erf, cost=8),
    **{name: Function(getattr(np, name), cost=8) for name in _AS_IN_NUMPY.split()},
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), cost=6),
    "gelu": Function(_gelu, cost=12),
    "gelu_tanh": Function(_gelu_tanh, cost=12),
}
