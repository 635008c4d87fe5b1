"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import functools
import operator

from glassrt import dtypes
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops

_UNARY = "Abs Neg Floor Ceil Round Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh"
_SAME_NAME = f"{_UNARY} Asinh Acosh Atanh Sigmoid Not".split()
_RENAMED = {"IsNaN": "is_nan", "BitwiseNot": "not"}
_BINARY = {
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
    onnx_op(name)(lambda x: ops.pointwise(function, x))


for _name, _function in ({name: name.lower() for name in _SAME_NAME} | _RENAMED).items():
    _register_unary(_name, _function)
for _name, _binary in _BINARY.items():
    onnx_op(_name)(_binary)  # type: ignore[type-var]


@onnx_op("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@onnx_op("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@onnx_op("Pow")
def power(x: Value, exponent: Value) -> Value:
    if dtypes.is_float(x.dtype):
        return ops.pointwise("pow", x, ops.cast(exponent, x.dtype))
    if exponent.scalar in (1, 2, 3):
        return ops.pointwise("pow", x, exponent.scalar)
    wide = (ops.cast(value, dtypes.FLOAT64) for value in (x, exponent))
    result = ops.pointwise("pow", *wide)
    return ops.cast(result, x.dtype)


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


@onnx_op("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)
