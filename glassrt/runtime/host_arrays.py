"""Takes in the host arrays that callers give."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassrt import dtypes
from glassrt.dtypes import DType
from glassrt.errors import InputError


def as_host_array(given: Any, name: str, dtype: DType, role: str = "input") -> np.ndarray:
    """Converts between float types, or between integer types if no value changes."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f'{role} "{name}" is not an array: {error}') from None
    if array.dtype == dtype:
        return array
    own = array.dtype.newbyteorder("=")
    typed = hasattr(given, "dtype")  # Python's numbers have no type to contradict
    if dtypes.is_float(dtype) and (dtypes.is_float(own) or (not typed and own.kind in "iu")):
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    if (own.kind in "iub" and dtype.kind in "iub") or (not typed and array.size == 0):
        converted = array.astype(dtype)
        if (converted != array).any():
            raise InputError(
                f'{role} "{name}" is {own}, with values that do not fit its type, {dtype}'
            )
        return converted
    raise InputError(f'{role} "{name}" is {own}, but the model takes {dtype}')
