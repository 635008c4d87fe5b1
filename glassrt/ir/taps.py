"""Which pixels a sample reads along one axis, and their weights.

This is written once, in NumPy. Given `Traced` numbers, it writes kernel code instead.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

_NAMES: dict[Any, str] = {function.numpy: name for name, function in FUNCTIONS.items()}
_MIRRORED = {np.greater: np.less, np.greater_equal: np.less_equal}
_GRID_CUBIC_A = -0.75
_FAR = 2.0**20


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An element of a kernel, which takes the NumPy functions that are among FUNCTIONS."""

    def __init__(self, reader: Reader, element: Element) -> None:
        self.reader = reader
        self.element = element

    @property
    def dtype(self) -> DType:
        return dtypes.compute_type(self.element.dtype)

    def astype(self, dtype: Any) -> Traced:
        return Traced(self.reader, self.reader.call("cast", np.dtype(dtype), self.element))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Traced:
        if ufunc in _MIRRORED:
            return self._call(_NAMES[_MIRRORED[ufunc]], operands[::-1])
        return self._call(_NAMES[ufunc], operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, _: Any) -> Traced:
        return self._call(_NAMES[function], operands)

    def _call(self, name: str, operands: Any) -> Traced:
        dtype = next(x.dtype for x in operands[::-1] if isinstance(x, Traced))
        elements = [
            x.element if isinstance(x, Traced) else self.reader.literal(x, dtype) for x in operands
        ]
        result = dtypes.BOOL if FUNCTIONS[name].predicate else dtype
        return Traced(self.reader, self.reader.call(name, result, *elements))


@dataclass(frozen=True)
class Interpolation:
    mode: str = "linear"  # or nearest, cubic
    padding: str = "zeros"  # or border, reflection
    # Where -1 and 1 lie: at the image's "edges" or its outermost "centres". Or in "pixels".
    units: str = "edges"

    def taps(self, coordinate: Any, size: Any) -> list[tuple[Any, Any]]:
        """Whole-numbered positions, which may lie outside, and their weights. All are floats."""
        position = coordinate
        if self.units == "centres":
            position = (coordinate + 1) * 0.5 * (size - 1)
        elif self.units == "edges":
            position = ((coordinate + 1) * size - 1) * 0.5
        if self.mode == "nearest":
            return [(self._folded(np.rint(position), size), None)]
        if self.mode == "linear" and self.padding == "border":
            position = np.minimum(np.maximum(position, -_FAR), size + _FAR)  # it may be infinite
        low = np.floor(position)
        fraction = position - low
        if self.mode == "linear":
            around = linear_taps(low, fraction)
        else:
            around = cubic_taps(low, fraction, _GRID_CUBIC_A)
        return [(self._folded(place, size), weight) for place, weight in around]

    def _folded(self, position: Any, size: Any) -> Any:
        if self.padding == "zeros":
            return position
        if self.padding == "reflection":
            margin = 0.0 if self.units == "centres" else 0.5
            width = np.maximum(size - (1 - 2 * margin), 1)
            position = width - abs(np.fmod(abs(position + margin), width * 2) - width) - margin
        return np.minimum(np.maximum(position, 0), size - 1)


def linear_taps(low: Any, fraction: Any) -> list[tuple[Any, Any]]:
    return [(low, 1 - fraction), (low + 1, fraction)]


def cubic_taps(low: Any, fraction: Any, a: float) -> list[tuple[Any, Any]]:
    return [
        (low - 1, cubic_tail(fraction + 1, a)),
        (low, cubic_peak(fraction, a)),
        (low + 1, cubic_peak(1 - fraction, a)),
        (low + 2, cubic_tail(2 - fraction, a)),
    ]


def cubic_peak(distance: Any, a: float) -> Any:
    """Keys' kernel, up to a distance of 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_tail(distance: Any, a: float) -> Any:
    """Keys' kernel, from 1 to 2."""
    return (distance - 1) * (distance - 2) * (distance - 2) * a
