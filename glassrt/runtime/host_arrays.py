"""Takes in the host arrays that callers give."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from glassrt.runtime.device_arrays import view_in
from glassrt.runtime.dlpack import ON_HOST, as_bits
from glassrt.support import dtypes
from glassrt.support.array_files import restore_dtype
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError


def as_host_array(given: Any, name: str, dtype: DType, role: str = "input") -> np.ndarray:
    """Floats are rounded to another float type. Integers convert only if no value changes."""
    try:
        array = in_native_order(as_numpy(given))
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f'{role} "{name}" is not an array: {error}') from None
    own = array.dtype
    if own == dtype:
        return array
    if dtypes.is_float(dtype) and dtypes.is_float(own):
        with np.errstate(over="ignore"):
            return array.astype(dtype)

    typed = hasattr(given, "dtype")  # Python's numbers have no type to contradict
    if not typed and array.size == 0:
        return array.astype(dtype)
    integers_for_floats = not typed and own.kind in "iu" and dtypes.is_float(dtype)
    if integers_for_floats or (own.kind in "iub" and dtype.kind in "iub"):
        converted = _integers_as(array, dtype)
    elif not typed and own.kind in "iuf" and dtypes.is_narrow(dtype):
        converted = restore_dtype(array, dtype)
    elif not typed and dtypes.is_integer(dtype) and _holds_only_integers(given):
        # NumPy makes floats or objects of a list with an integer beyond int64.
        converted = _integers_as(np.asarray(given, object), dtype)
    else:
        raise InputError(f'{role} "{name}" is {own}, but the model takes {dtype}')
    if converted.dtype != dtype:
        what = f"is {own}, with" if typed else "has"
        raise InputError(f'{role} "{name}" {what} values that do not fit its type, {dtype}')
    return converted


def as_numpy(given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except TypeError:  # PyTorch gives BF16 and FP8, which NumPy lacks, only through DLPack
        if not hasattr(given, "__dlpack_device__") or given.__dlpack_device__()[0] not in ON_HOST:
            raise
    view = view_in(given.__dlpack__())
    return as_bits(view.address, view.dtype, view.shape, view.strides, view).view(view.dtype)


def in_native_order(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _holds_only_integers(given: Any) -> bool:
    return all(isinstance(item, Integral) for item in np.asarray(given, object).flat)


def _integers_as(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The array as it is, if converting would change a value."""
    try:
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
    except OverflowError:
        return array
    # Compared with a float64, an int64 would itself be rounded.
    exact = converted.astype(float).astype(np.longdouble) if dtypes.is_float(dtype) else converted
    return converted if (exact == array).all() else array
