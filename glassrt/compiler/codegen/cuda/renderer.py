"""Prints scalar expressions as CUDA C++. prelude.cuh has the types and functions that they name."""

from __future__ import annotations

import math
from typing import ClassVar

from glassrt.compiler.codegen.renderer import Renderer, Spelling
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

_FLOATS = {
    dtypes.FLOAT16: "half",
    dtypes.BFLOAT16: "bfloat16",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
}
# C++ overloads these for float and double, under the names that the ops use.
_SAME_NAME = "erf log log1p expm1 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sqrt"


def _wrapping(operator: str, boolean: str | None = None) -> Spelling:
    """Signed overflow is undefined in C++, and wraps in ONNX."""
    return Spelling(
        f"{{0}} {operator} {{1}}", f"{{type}}(u64({{0}}) {operator} u64({{1}}))", boolean
    )


def _either(code: str) -> Spelling:
    """C++ would widen a small integer's result to an int."""
    return Spelling(f"{{type}}({code})")


_TANH_ARGUMENT = "{0} * ({type}(0.7978845608028654) + {type}(0.035677408136300125) * {0} * {0})"
_ROUNDED = "bit_cast<i32>(fminf(fmaxf({0}, {1}), {2}) + 12582912.0f)"


class CudaRenderer(Renderer):
    spellings: ClassVar = {
        **{name: Spelling(f"{name}({{0}})") for name in _SAME_NAME.split()},
        "add": _wrapping("+", "{0} || {1}"),
        "sub": _wrapping("-"),
        "mul": _wrapping("*", "{0} && {1}"),
        "div": _either("{0} / {1}"),
        "mod": Spelling(
            "copysign(floored(fmod({0}, {1}), {1}), {1})", "floored<{type}>({0} % {1}, {1})"
        ),
        "fmod": Spelling("fmod({0}, {1})", "{type}({0} % {1})"),
        "pow": Spelling("pow({0}, {1})"),
        "minimum": Spelling("minimum({0}, {1})"),
        "maximum": Spelling("maximum({0}, {1})"),
        "neg": Spelling("-{0}", "{type}(-u64({0}))"),
        "abs": Spelling("fabs({0})", "{type}({0} < 0 ? -u64({0}) : {0})"),
        "floor": Spelling("floor({0})", "{0}"),
        "ceil": Spelling("ceil({0})", "{0}"),
        "round": Spelling("rint({0})", "{0}"),
        "exp": Spelling("__expf({0})", double="exp({0})"),
        "sigmoid": Spelling(
            "__fdividef(1, 1 + __expf(-{0}))",
            double="1 / (1 + exp(-{0}))",
            fast="quick_inverse(1 + quick_exp2({0} * -1.4426950408889634f))",
        ),
        "gelu": Spelling(
            "0.5f * {0} * (1 + erf({0} * {type}(0.7071067811865476)))",
            fast="0.5f * {0} + 0.5f * {0} * quick_tanh({0} * (0.79750788f + fminf({0} * {0}, 49)"
            " * (0.037005646f - 0.00035151679f * fminf({0} * {0}, 49))))",
        ),
        "gelu_tanh": Spelling(
            f"0.5f * {{0}} * (1 + tanh({_TANH_ARGUMENT}))",
            fast=f"0.5f * {{0}} + 0.5f * {{0}} * quick_tanh({_TANH_ARGUMENT})",
        ),
        "less": Spelling("{0} < {1}"),
        "less_equal": Spelling("{0} <= {1}"),
        "equal": Spelling("{0} == {1}"),
        "is_nan": Spelling("{0} != {0}"),
        "and": _either("{0} & {1}"),
        "or": _either("{0} | {1}"),
        "xor": _either("{0} ^ {1}"),
        "not": Spelling("{type}(~{0})", boolean="!{0}"),
        "shift_left": _either("{0} << {1}"),
        "shift_right": _either("{0} >> {1}"),
        "where": Spelling("({0} ? {1} : {2})"),
        "is_index": Spelling("{0} >= 0 && {0} < {1}"),
        "count_from_end": Spelling("{0} < 0 ? {0} + {1} : {0}"),
        "round_clamped": _either(_ROUNDED),
        "round_clamped_plus": _either(f"{_ROUNDED} + i32({{3}})"),
        "round_to_int8": Spelling("round_to_int8({0})"),
        "to_float8": Spelling("to_float8({0})"),
        "from_float8": Spelling("from_float8({0})"),
        "random_bits": Spelling("random_bits({0}, {1}, {2})"),
    }

    def type_name(self, dtype: DType) -> str:
        if dtypes.is_integer(dtype):
            return f"{dtype.kind}{8 * dtype.itemsize}"
        return "bool" if dtype == dtypes.BOOL else _FLOATS.get(dtype, "u8")

    def literal(self, number: float, dtype: DType) -> str:
        if not dtypes.is_float(dtype):
            text = f"{int(number)}ull" if abs(int(number)) >= 1 << 63 else str(int(number))
        elif math.isfinite(number):
            text = repr(float(number))
        else:
            text = str(float(number)).replace("inf", "INFINITY").replace("nan", "NAN")
        return f"{self.type_name(dtype)}({text})"

    def converted(self, code: str, target: DType) -> str:
        return f"{self.type_name(target)}({code})"

    def reinterpreted(self, code: str, target: DType) -> str:
        return f"bit_cast<{self.type_name(target)}>({code})"

    def index_division(self, x: str, divisor: str, remainder: bool) -> str:
        return f"int(u32({x}) {'%' if remainder else '/'} {divisor})"

    def assignment(self, name: str, code: str) -> str:
        return f"const auto {name} = {code};"

    def block(self, header: str, lines: list[str]) -> list[str]:
        return [f"{header} {{", *(f"  {line}" for line in lines), "}"]
