"""Changes of element type."""

from __future__ import annotations

from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.narrow_types import bit_width, convert
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError


@onnx_op("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, numpy_dtype(to), bool(saturate), round_mode)


@onnx_op("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, like.dtype, bool(saturate), round_mode)


@onnx_op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype, width = numpy_dtype(to), bit_width(x.dtype)
    if bit_width(dtype) != width:
        raise ShapeError(f"{x.dtype} and {dtype} differ in width")
    if width < 8:  # the rest of the byte may hold anything
        x = bitcast(x, dtypes.UINT8) & ((1 << width) - 1)
    return bitcast(x, dtype)
