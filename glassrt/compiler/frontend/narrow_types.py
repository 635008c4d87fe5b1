"""Conversions to and from float8, float6, float4, int4 and int2.

Kernels hold such an element as one byte with ml_dtypes' bits, so these work on every GPU.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from glassrt.ir import Value, ops
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import UnsupportedError

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def is_whole(dtype: DType) -> bool:
    """Any integer type, narrow or not."""
    return "int" in dtype.name


def bit_width(dtype: DType) -> int:
    if not dtypes.is_narrow(dtype):
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if is_whole(dtype) else ml_dtypes.finfo)(dtype).bits)


def convert(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Value:
    """ONNX's Cast between any two numeric types."""
    if x.dtype == dtype:
        return x
    x = widen(x)
    if not dtypes.is_narrow(dtype):
        return ops.cast(x, dtype)
    if is_whole(dtype):
        code = _integer_code(x, dtype)
    elif dtype == _POWERS_OF_TWO:
        code = _exponent_code(ops.cast(x, dtypes.FLOAT32), saturate, round_mode)
    else:
        x = x if x.dtype == dtypes.FLOAT64 else ops.cast(x, dtypes.FLOAT32)
        code = _float_code(x, dtype, saturate)
    return bitcast(ops.cast(code, dtypes.UINT8), dtype)


def widen(x: Value) -> Value:
    """A narrow tensor as int32 or float32, exactly. Others stay as they are."""
    if not dtypes.is_narrow(x.dtype):
        return x
    count = 1 << bit_width(x.dtype)
    code = ops.cast(bitcast(x, dtypes.UINT8), dtypes.INT32) & (count - 1)
    if is_whole(x.dtype):
        sign = -int(ml_dtypes.iinfo(x.dtype).min)
        return (code ^ sign) - sign if sign else code
    table = ops.constant(np.arange(count, dtype=np.uint8).view(x.dtype), dtypes.FLOAT32)
    return ops.gather(table, code, strict=False)


def _code_of(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.float32(number).astype(dtype).view(np.uint8))


def _integer_code(x: Value, dtype: DType) -> Value:
    """Integers wrap. ONNX leaves floats out of range undefined, so they convert as they do in
    NumPy here: some versions of ml_dtypes wrap them, and others give 0."""
    limits = ml_dtypes.iinfo(dtype)
    whole = ops.cast(x, dtypes.INT32)
    if dtypes.is_float(x.dtype) and _code_of(limits.max + 2, dtype) == 0:
        whole = ops.where((x > limits.min - 1) & (x < limits.max + 1), whole, 0)
    return whole & ((1 << limits.bits) - 1)


def _float_code(x: Value, dtype: DType, saturate: bool) -> Value:
    """Round to nearest even. Codes count the representable magnitudes, in order."""
    small, wide = ml_dtypes.finfo(dtype), np.finfo(x.dtype)
    integer = dtypes.INT32 if x.dtype == dtypes.FLOAT32 else dtypes.INT64
    bias, largest = wide.maxexp - 1, _code_of(float(small.max), dtype)

    magnitude = ops.minimum(abs(x), 2 * float(small.max))
    exponent = ops.maximum((bitcast(magnitude, integer) >> wide.nmant) - bias, small.minexp)
    per_step = bitcast((bias + small.nmant - exponent) << wide.nmant, x.dtype)
    steps = ops.cast(ops.pointwise("round", magnitude * per_step), integer)
    code = ((exponent - small.minexp) << small.nmant) + steps
    code = ops.where(code > largest, largest if saturate else _code_of(np.inf, dtype), code)

    negative = bitcast(x, integer) < 0
    if _code_of(-0.0, dtype) == 0:  # the code of -0 means NaN instead
        negative = negative & (code > 0)
    code = ops.where(negative, code | (1 << (small.bits - 1)), code)
    return ops.where(ops.pointwise("is_nan", x), _code_of(np.nan, dtype), code)


def _exponent_code(x: Value, saturate: bool, round_mode: str) -> Value:
    """E8M0 is float32's exponent field, except that code 0 is 2**-127 and 255 is NaN."""
    one = 1 << 23  # in the exponent field
    carries = {"up": one - 1, "nearest": one // 2, "down": 0}
    if round_mode not in carries:
        raise UnsupportedError(f"unknown round_mode {round_mode!r}")
    bits = ops.minimum(bitcast(abs(x), dtypes.INT32), 255 * one - 1)
    # Between 2**-127 and 2**-126 float32 is subnormal, and its steps are twice as long.
    bits = ops.where(bits < one, 2 * ops.minimum(bits, one) - one, bits)
    code = (bits + carries[round_mode]) >> 23
    if saturate:
        code = ops.minimum(ops.maximum(code, 0), 254)
    else:
        code = ops.where((bits < 0) | (bits > 254 * one), 255, code)
    return ops.where(ops.pointwise("is_nan", x), 255, code)
