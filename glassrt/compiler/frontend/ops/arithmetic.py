"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from glassrt.compiler.frontend.narrow_types import widen
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError

_UNARY = "Abs Neg Floor Ceil Round Sqrt Exp Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh"
_SAME_NAME = f"{_UNARY} Asinh Acosh Atanh Log1p Expm1 Sigmoid Not".split()
_RENAMED = {"BitwiseNot": "not"}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
    "Equal": ops.equal,
}


def _register_unary(name: str, function: str) -> None:
    @onnx_op(name)
    def unary(x: Value) -> Value:
        if function == "erf" and dtypes.is_integer(x.dtype):  # allowed before opset 13
            return ops.cast(ops.pointwise(function, ops.cast(x, dtypes.FLOAT32)), x.dtype)
        return ops.pointwise(function, x)


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @onnx_op(name)
    def binary(a: Value, b: Value) -> Value:
        return function(a, b)


for _name, _function in ({name: name.lower() for name in _SAME_NAME} | _RENAMED).items():
    _register_unary(_name, _function)
for _name, _binary in _BINARY.items():
    _register_binary(_name, _binary)


@onnx_op("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@onnx_op("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@onnx_op("Sign")
def sign(x: Value) -> Value:
    capped = ops.where(x > 0, 1, x + 0)  # -0 gives 0
    return capped if x.dtype.kind == "u" else ops.where(x < 0, -1, capped)


@onnx_op("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.pointwise("is_nan", widen(x))


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widen(x)
    positive = ops.equal(x, math.inf) & bool(detect_positive)
    return positive | (ops.equal(x, -math.inf) & bool(detect_negative))


@onnx_op("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    # Hardware leaves shifts by the whole width, or by less than 0, undefined.
    last = 8 * x.dtype.itemsize - 1
    valid = (count >= 0) & (count <= last)
    safe = ops.where(valid, count, last)
    if direction == "LEFT":
        return ops.where(valid, x << safe, 0)
    if direction != "RIGHT":
        raise ModelError(f"the direction must be LEFT or RIGHT, not {direction!r}")
    return x >> safe if x.dtype.kind == "i" else ops.where(valid, x >> safe, 0)


@onnx_op("Pow")
def power(x: Value, exponent: Value) -> Value:
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(exponent.dtype):
        return _integer_power(x, ops.cast(exponent, dtypes.INT64))
    if dtypes.is_integer(x.dtype):
        dtype = dtypes.FLOAT64
    elif exponent.dtype == x.dtype or exponent.scalar in (0.5, 1, 2, 3):
        dtype = x.dtype
    else:  # a half type would round the exponent
        dtype = dtypes.compute_type(x.dtype)
    result = ops.pointwise("pow", ops.cast(x, dtype), ops.cast(exponent, dtype))
    if dtypes.is_integer(exponent.dtype) and abs(exponent.scalar or math.inf) > 1 << 24:
        # As a float, a large exponent is always even.
        result = ops.where((x < 0) & ops.equal(exponent & 1, 1), -abs(result), result)
    return ops.cast(result, x.dtype)


def _integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring, which stays exact where float64 would not."""
    # Past 63, and below 0, only a base of 1 or -1 has a result, and only the parity matters.
    negative = exponent < 0
    count = ops.where(negative | (exponent > 63), (exponent & 1) + 62, exponent)
    result, square = ops.constant(1, x.dtype), x
    for bit in range(6):
        result = ops.where(ops.cast(count & (1 << bit), dtypes.BOOL), result * square, result)
        square = square * square
    result = ops.where(negative & (abs(x) > 1), 0, result)
    return ops.broadcast_to(result, ops.broadcast_shapes(x.shape, exponent.shape))


@onnx_op("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return ops.pointwise("fmod" if fmod else "mod", a, b)


@onnx_op("Max")
def largest(*values: Value) -> Value:
    return functools.reduce(ops.maximum, values)


@onnx_op("Min")
def smallest(*values: Value) -> Value:
    return functools.reduce(ops.minimum, values)


@onnx_op("Sum")
def total(*values: Value) -> Value:
    return functools.reduce(operator.add, values)


@onnx_op("Mean")
def average(*values: Value) -> Value:
    dtype = values[0].dtype
    wide = [ops.cast(value, dtypes.compute_type(dtype)) for value in values]
    return ops.cast(total(*wide) / len(values), dtype)


@onnx_op("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    for bound, limited in ((min, ops.maximum), (max, ops.minimum)):
        if isinstance(bound, Value) and bound.rank > x.rank:  # a scalar, written as a vector
            bound = ops.reshape(bound, ())
        x = x if bound is None else limited(x, bound)
    return x
