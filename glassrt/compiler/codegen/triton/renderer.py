"""Prints scalar expressions as Triton. helpers.py has the device functions that they name."""

from __future__ import annotations

import math
from typing import ClassVar

from glassrt.compiler.codegen.renderer import Renderer, Spelling
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.ir.functions import FUNCTIONS
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

_IN_LIBDEVICE = "log1p expm1 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_NAN = "propagate_nan=tl.PropagateNan.ALL"
_FLOORED = "tl.where((REST != 0) & ((REST < 0) != ({1} < 0)), REST + {1}, REST)"
_TANH_GELU = (
    "0.5 * {0} * (1 + libdevice.tanh({0}"
    " * (0.7978845608028654 + 0.035677408136300125 * {0} * {0})))"
)
# Adding 1.5 * 2**23 leaves the rounded integer in the low bits, faster than a conversion would.
# The 2 keeps an integer operation after it: ptxas 12.8 compiles a store of a float's low byte into
# shared memory as a conversion.
_ROUNDED = "((tl.minimum(tl.maximum({0}, {1}), {2}) + 12582914.0).to(tl.int32, bitcast=True) - 2)"
# Moved into a float16's fields, the code is 2**-8 times its value. This works on every GPU.
FROM_FLOAT8 = (
    'tl.where(({0} & 127) == 127, float("nan"), 256.0 * (({0}.to(tl.int8, bitcast=True)'
    ".to(tl.int16) << 7) & -16385).to(tl.float16, bitcast=True).to(tl.float32))"
)


class TritonRenderer(Renderer):
    spellings: ClassVar = {
        **{name: Spelling(f"libdevice.{name}({{0}})") for name in _IN_LIBDEVICE.split()},
        "add": Spelling("{0} + {1}", boolean="{0} | {1}"),
        "sub": Spelling("{0} - {1}"),
        "mul": Spelling("{0} * {1}", boolean="{0} & {1}"),
        # Triton's `/` may be off by two units in the last place, which a floor would show.
        "div": Spelling("tl.div_rn({0}, {1})", "{0} // {1}", double="{0} / {1}"),
        "mod": Spelling(
            # Even a zero takes the divisor's sign.
            f"tl.abs({_FLOORED}) * tl.where({{1}} < 0, -1, 1)".replace(
                "REST", "libdevice.fmod({0}, {1})"
            ),
            _FLOORED.replace("REST", "({0} % {1})"),
        ),
        "fmod": Spelling("libdevice.fmod({0}, {1})", "{0} % {1}"),
        "pow": Spelling("libdevice.pow({0}, {1})"),
        "minimum": Spelling(
            f"tl.minimum({{0}}, {{1}}, {_NAN})", "tl.minimum({0}, {1})", "{0} & {1}"
        ),
        "maximum": Spelling(
            f"tl.maximum({{0}}, {{1}}, {_NAN})", "tl.maximum({0}, {1})", "{0} | {1}"
        ),
        "neg": Spelling("{0} * -1", "0 - {0}"),
        "abs": Spelling("tl.abs({0})"),
        "floor": Spelling("tl.floor({0})", "{0}"),
        "ceil": Spelling("tl.ceil({0})", "{0}"),
        "round": Spelling("libdevice.rint({0})", "{0}"),
        "sqrt": Spelling("tl.sqrt_rn({0})", double="tl.sqrt({0})"),
        "exp": Spelling("tl.exp({0})"),
        "log": Spelling("tl.log({0})"),
        "erf": Spelling("tl.erf({0})"),
        "sigmoid": Spelling("1 / (1 + tl.exp(-{0}))"),
        "gelu": Spelling(
            "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
            # The tanh of an odd polynomial: within 3e-5, plus the hardware's error.
            fast="0.5 * {0} + 0.5 * {0} * quick_tanh({0}"
            " * (0.79750788 + tl.minimum({0} * {0}, 49.0)"
            " * (0.037005646 - 0.00035151679 * tl.minimum({0} * {0}, 49.0))))",
        ),
        "gelu_tanh": Spelling(
            _TANH_GELU,
            fast="0.5 * {0} + 0.5 * {0} * quick_tanh({0}"
            " * (0.7978845608 + 0.0356774081 * {0} * {0}))",
        ),
        "less": Spelling("{0} < {1}", boolean="~{0} & {1}"),
        "less_equal": Spelling("{0} <= {1}", boolean="~{0} | {1}"),
        "equal": Spelling("{0} == {1}"),
        "is_nan": Spelling("{0} != {0}"),
        "and": Spelling("{0} & {1}"),
        "or": Spelling("{0} | {1}"),
        "xor": Spelling("{0} ^ {1}"),
        # Triton's interpreter cannot apply `~` to unsigned integers.
        "not": Spelling("0 - {0} - 1", boolean="~{0}"),
        "shift_left": Spelling("{0} << {1}"),
        "shift_right": Spelling("{0} >> {1}"),
        "where": Spelling("tl.where({0}, {1}, {2})"),
        "is_index": Spelling("({0} >= 0) & ({0} < {1})"),
        "count_from_end": Spelling("tl.where({0} < 0, {0} + {1}, {0})"),
        "round_clamped": Spelling(_ROUNDED + ".to({type})"),
        "round_clamped_plus": Spelling(f"({_ROUNDED} + {{3}}.to(tl.int32)).to({{type}})"),
        "round_to_int8": Spelling("round_to_int8({0})"),
        "to_float8": Spelling("{0}.to(tl.float8e4nv).to(tl.uint8, bitcast=True)"),
        "from_float8": Spelling(FROM_FLOAT8),
        "random_bits": Spelling("random_bits({0}, {1}, {2})"),
    }

    def function(self, name: str, operand: DType, result: DType, fast: bool = False) -> str:
        code = super().function(name, operand, result, fast)
        may_widen = name in FUNCTIONS and dtypes.is_integer(result) and result.itemsize < 4
        return f"({code}).to({register_type(result)})" if may_widen else code

    def type_name(self, dtype: DType) -> str:
        return register_type(dtype)

    def literal(self, number: float, dtype: DType) -> str:
        if not dtypes.is_float(dtype):
            text = str(int(number))
        else:
            text = repr(float(number)) if math.isfinite(number) else f'float("{float(number)}")'
        if text == "-0.0":  # Triton 3.6 drops the sign of a literal zero
            return f"tl.full([], 0.0, {register_type(dtype)}) * -1"
        return f"tl.full([], {text}, {register_type(dtype)})"

    def converted(self, code: str, target: DType) -> str:
        return f"{code} != 0" if target == dtypes.BOOL else f"{code}.to({register_type(target)})"

    def reinterpreted(self, code: str, target: DType) -> str:
        return f"{code}.to({register_type(target)}, bitcast=True)"

    def index_division(self, x: str, divisor: str, remainder: bool) -> str:
        return f"{x} {'%' if remainder else '//'} {divisor}"

    def assignment(self, name: str, code: str) -> str:
        return f"{name} = {code}"

    def block(self, header: str, lines: list[str]) -> list[str]:
        return [header, *(f"    {line}" for line in lines or ["pass"])]
