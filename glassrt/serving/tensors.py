"""Tensors as the Open Inference Protocol writes them: in JSON, or as little-endian bytes."""

from __future__ import annotations

import itertools
import json
import math
from typing import Any

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError

DATATYPES: dict[DType, str] = {
    dtypes.BOOL: "BOOL",
    dtypes.BFLOAT16: "BF16",
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"int{bits}"): f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"UINT{bits}" for bits in (8, 16, 32, 64)},
}
_MOST_AXES = 64  # NumPy's


def quoted(item: Any) -> str:
    """Something that a client sent, short enough for a message."""
    try:
        text = json.dumps(item, ensure_ascii=False)
    except RecursionError:
        return "deeply nested data"
    text = text[:100].encode(errors="backslashreplace").decode()  # JSON allows lone surrogates
    return text if len(text) <= 80 else f"{text[:77]}..."


def read_shape(shape: Any, what: str) -> tuple[int, ...]:
    listed = isinstance(shape, list) and len(shape) <= _MOST_AXES
    if not listed or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise InputError(f'{what} needs a "shape" that lists its sizes, not {quoted(shape)}')
    return tuple(shape)


def from_bytes(raw: memoryview, dtype: DType, shape: tuple[int, ...], what: str) -> np.ndarray:
    """A view, which may not be aligned."""
    needed = math.prod(shape) * dtype.itemsize
    if len(raw) != needed:
        raise InputError(
            f"{what} has {len(raw)} bytes, but {DATATYPES[dtype]} of shape {list(shape)} "
            f"takes {needed}"
        )
    flat = np.frombuffer(raw, np.uint8)
    if dtype == dtypes.BOOL and flat.max(initial=0) > 1:
        return _shaped(flat != 0, shape, what)
    return _shaped(flat.view(dtype), shape, what)


def from_json(data: Any, dtype: DType, shape: tuple[int, ...], what: str) -> np.ndarray:
    items = _flattened(data, shape, what)
    allowed: set[type] = {int, float} if dtypes.is_float(dtype) else {int}
    allowed |= {bool} if dtype == dtypes.BOOL else set()
    if not set(map(type, items)) <= allowed:
        wrong = next(item for item in items if type(item) not in allowed)
        raise InputError(f"{what} is {DATATYPES[dtype]}, but its data holds {quoted(wrong)}")
    try:
        with np.errstate(over="ignore"):
            wide = np.array(items, np.float64 if dtypes.is_float(dtype) else dtype)
            array = wide.astype(dtype, copy=False)
        fits = set(items) <= {0, 1} if dtype == dtypes.BOOL else _as_finite(array, wide)
    except OverflowError:
        fits = False
    if not fits:
        raise InputError(f"{what} has values that do not fit {DATATYPES[dtype]}")
    return _shaped(array, shape, what)


def to_json(array: np.ndarray) -> list[Any]:
    widened = array.astype(np.float32) if array.dtype in dtypes.HALVES else array
    return widened.ravel().tolist()


def _as_finite(narrow: np.ndarray, wide: np.ndarray) -> bool:
    return narrow is wide or np.array_equal(np.isfinite(narrow), np.isfinite(wide))


def _flattened(data: Any, shape: tuple[int, ...], what: str) -> list[Any]:
    """The data is flat, or nested as the shape says."""
    if not isinstance(data, list):
        raise InputError(f'the "data" of {what} must be a list, not {quoted(data)}')
    if data and isinstance(data[0], list):
        data = [data]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise InputError(f"the nested data of {what} does not have shape {list(shape)}")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise InputError(
            f"{what} has {len(data)} elements, but shape {list(shape)} takes {math.prod(shape)}"
        )
    return data


def _shaped(flat: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    try:
        return flat.reshape(shape)
    except ValueError:  # an empty tensor, whose other sizes overflow
        raise InputError(f"the shape of {what}, {list(shape)}, is too large") from None
