"""The `trt` domain's FP8, INT4, FP4 and MXFP8 operators, as NVIDIA's ModelOpt exports them.

Its PyTorch exporter leaves weights as floats, for a later script to round. They are rounded here
in the same way, so a model gives the same results with and without that script.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.narrow_types import convert
from glassrt.compiler.frontend.ops.quantization import dequantize, quantize
from glassrt.compiler.frontend.ops.tensorrt.declaring import require_floats
from glassrt.compiler.frontend.registry import onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError, UnsupportedError

DOMAIN = "trt"
_E4M3, _E2M1, _INT4 = TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1, TensorProto.INT4
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_LARGEST_E2M1, _LARGEST_E4M3 = 6.0, 448.0


def _blocks(x: Value, scale: Value, *, axis: int = 1, block_size: int = 0) -> dict[str, int]:
    """TensorRT also tells blocks from the shapes alone."""
    if not block_size and scale.rank == x.rank > 1 and scale.size != 1:
        differing = [a for a in range(x.rank) if x.shape[a] != scale.shape[a]]
        axis = differing[0] if differing else axis
        block_size = static_size(sym.ceildiv(x.shape[axis], scale.shape[axis]))
    return {"axis": axis, "block_size": block_size}


def _rounded(x: Value, scale: Value, zero: Value | None, code: int, **layout: int) -> Value:
    require_floats(x=x, scale=scale)
    # The zero point's own type is a stand-in, from before ONNX had these.
    zero = None if zero is None else convert(zero, numpy_dtype(code))
    return quantize(x, scale, zero, output_dtype=code, **_blocks(x, scale, **layout))


@onnx_op("TRT_FP8QuantizeLinear", domain=DOMAIN, attributes_of=_blocks)
def quantize_to_fp8(x: Value, scale: Value, zero: Value | None = None, **layout: int) -> Value:
    return _rounded(x, scale, zero, _E4M3, **layout)


@onnx_op("TRT_FP8DequantizeLinear", domain=DOMAIN, attributes_of=_blocks)
def dequantize_fp8(x: Value, scale: Value, zero: Value | None = None, **layout: int) -> Value:
    return dequantize(_as_fp8(x), scale, zero, **_blocks(x, scale, **layout))


@onnx_op("TRT_INT4QuantizeLinear", domain=DOMAIN, attributes_of=_blocks)
def quantize_to_int4(x: Value, scale: Value, zero: Value | None = None, **layout: int) -> Value:
    return _rounded(x, scale, zero, _INT4, **layout)


onnx_op("QuantizeLinear", domain=DOMAIN)(quantize)


@onnx_op("DequantizeLinear", "TRT_INT4DequantizeLinear", domain=DOMAIN)
def dequantize_any(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    layout = _blocks(x, scale, axis=axis, block_size=block_size)
    if dtypes.is_float(x.dtype):
        x = _rounded(x, scale, zero, _INT4, **layout)
    return dequantize(x, scale, zero, output_dtype=output_dtype, **layout)


@onnx_op("TRT_FP4DynamicQuantize", domain=DOMAIN)
def quantize_to_nvfp4(
    x: Value, scale: Value, *, axis: int = -1, block_size: int = 16, scale_type: int = _E4M3
) -> tuple[Value, Value]:
    """The values, and each block's scale in units of `scale`."""
    require_floats(x=x, scale=scale)
    if scale_type != _E4M3:
        raise UnsupportedError(f"its scales can be float8_e4m3fn, not {numpy_dtype(scale_type)}")
    unit = ops.cast(ops.reshape(scale, ()), dtypes.FLOAT32)
    steps = convert(_peaks(x, axis, block_size) / _LARGEST_E2M1 / unit, dtypes.FLOAT8)
    scales = convert(steps, dtypes.FLOAT32) * unit
    scales = ops.where(ops.equal(scales, 0), np.inf, scales)  # such a block is all zeros
    return quantize(x, scales, axis=axis, block_size=block_size, output_dtype=_E2M1), steps


@onnx_op("TRT_FP4QDQ", domain=DOMAIN)
def through_nvfp4(x: Value, *, block_size: int = 16) -> Value:
    require_floats(x=x)
    peak = ops.reduce("max", abs(ops.cast(x, dtypes.FLOAT32)), range(x.rank), keep=False)
    unit = ops.where(peak > 0, peak / _LARGEST_E2M1 / _LARGEST_E4M3, 1)
    values, steps = quantize_to_nvfp4(x, unit, block_size=block_size)
    rounded = dequantize(values, dequantize(steps, unit), axis=-1, block_size=block_size)
    return ops.cast(rounded, x.dtype)


@onnx_op("TRT_MXFP8DynamicQuantize", domain=DOMAIN)
def quantize_to_mxfp8(
    x: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = _E4M3
) -> tuple[Value, Value]:
    """The values, and for each block the least power of two with which none saturates."""
    require_floats(x=x)
    scales = convert(_peaks(x, axis, block_size) / _LARGEST_E4M3, _E8M0, round_mode="up")
    layout: dict[str, Any] = {"axis": axis, "block_size": block_size}
    return quantize_by_powers(x, scales, output_dtype=output_dtype, **layout), scales


@onnx_op("TRT_MXFP8QuantizeLinear", domain=DOMAIN)
def quantize_by_powers(
    x: Value, scale: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = _E4M3
) -> Value:
    if output_dtype != _E4M3:
        raise UnsupportedError(f"its values can be float8_e4m3fn, not {numpy_dtype(output_dtype)}")
    return quantize(x, _as_powers(scale), axis=axis, block_size=block_size, output_dtype=_E4M3)


@onnx_op("TRT_MXFP8DequantizeLinear", domain=DOMAIN)
def dequantize_by_powers(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    block_size: int = 32,
    output_dtype: int = TensorProto.FLOAT,
) -> Value:
    if dtypes.is_float(x.dtype):  # its scale is a placeholder
        x, scale = quantize_to_mxfp8(x, axis=axis, block_size=block_size)
    layout: dict[str, Any] = {"axis": axis, "block_size": block_size}
    return dequantize(_as_fp8(x), _as_powers(scale), output_dtype=output_dtype, **layout)


def _peaks(x: Value, axis: int, block_size: int) -> Value:
    """Each block's largest magnitude, in float32."""
    if block_size < 1:
        raise ShapeError(f"the block size is {block_size}")
    axis, none = ops.positive_axis(axis, x.rank), (0,) * x.rank
    count = sym.ceildiv(x.shape[axis], block_size)
    missing = ops.with_dim(none, axis, count * block_size - x.shape[axis])
    sizes = ops.pad(abs(ops.cast(x, dtypes.FLOAT32)), none, missing)
    blocks = ops.reshape(sizes, (*x.shape[:axis], count, block_size, *x.shape[axis + 1 :]))
    return ops.reduce("max", blocks, [axis + 1], keep=False)


def _as_fp8(x: Value) -> Value:
    """Older exports keep its bits in bytes."""
    if x.dtype not in (dtypes.FLOAT8, dtypes.UINT8, dtypes.INT8):
        raise ShapeError(f"{x} is not a tensor of float8_e4m3fn")
    return bitcast(x, dtypes.FLOAT8)


def _as_powers(scale: Value) -> Value:
    return bitcast(scale, _E8M0) if scale.dtype == dtypes.UINT8 else scale
