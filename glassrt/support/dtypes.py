"""Element types, as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)


def by_name(name: str) -> DType:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_narrow(dtype: DType) -> bool:
    """Float8, float4, int4 and the like: kernels move them as bytes and do no arithmetic."""
    return not (is_float(dtype) or is_integer(dtype) or dtype == BOOL)


def compute_type(dtype: DType) -> DType:
    """The type that arithmetic runs in. Half types exist only in memory."""
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float | int:
    if is_float(dtype):
        return -np.inf
    return False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float | int:
    if is_float(dtype):
        return np.inf
    return True if dtype == BOOL else int(np.iinfo(dtype).max)
