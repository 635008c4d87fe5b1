"""DequantizePacked. Each format maps the bytes of blocks, [blocks, size], to their elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.blocks import dequantize_blocks
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError, UnsupportedError

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@onnx_op("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: list[int], output_dtype: int = 1) -> Value:
    if format not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not one of {', '.join(FORMATS)}")
    elements, size, decode = FORMATS[format]
    dtype = numpy_dtype(output_dtype)
    if x.dtype != dtypes.UINT8 or not dtypes.is_float(dtype):
        raise ShapeError(f"it turns uint8 into floats, not {x.dtype} into {dtype}")
    if min(shape, default=-1) < 0 or shape[-1] % elements:
        raise ShapeError(f"the rows of {shape} are not whole blocks of {elements}")
    blocks = math.prod(shape) // elements
    x = ops.relabel(x, [blocks * size], "the bytes do not fit the shape")
    return ops.cast(ops.reshape(decode(ops.reshape(x, (blocks, size))), shape), dtype)


def _bytes(b: Value, start: int, count: int) -> Value:
    return ops.slice_axis(b, 1, start, count)


def _signed(b: Value, start: int, count: int) -> Value:
    return bitcast(_bytes(b, start, count), dtypes.INT8)


def _number(b: Value, start: int, dtype: DType = dtypes.FLOAT16) -> Value:
    """A little-endian float, as float32."""
    word = np.dtype(f"uint{8 * dtype.itemsize}")
    parts = [ops.cast(_bytes(b, start + i, 1), word) << 8 * i for i in range(dtype.itemsize)]
    return ops.cast(bitcast(sum(parts[1:], parts[0]), dtype), dtypes.FLOAT32)


def _fields(b: Value, start: int, count: int, bits: int, run: int) -> Value:
    """Each `run` of bytes gives all its lowest fields, then all its next ones, and so on."""
    runs = ops.reshape(_bytes(b, start, count), (b.shape[0], count // run, 1, run))
    shifts = ops.constant(np.arange(0, 8, bits)[:, None], dtypes.UINT8)
    fields = bitcast((runs >> shifts) & ((1 << bits) - 1), dtypes.INT8)
    return ops.reshape(fields, (b.shape[0], count * 8 // bits))


def _scaled(codes: Value, scale: Value, offset: Value | None = None) -> Value:
    """Each column of `scale` and `offset` serves an equal share of a block's codes."""
    (blocks, count), (_, groups) = codes.shape, scale.shape
    assert isinstance(count, int) and isinstance(groups, int)
    result = ops.reshape(_real(codes), (blocks, groups, count // groups)) * ops.unsqueeze(scale, 2)
    return result if offset is None else result + ops.unsqueeze(offset, 2)


def _symmetric(codes: Value, scale: Value, kind: str) -> Value:
    """The same with no offset, which lets weights stay packed. `kind` can hold each code."""
    scale = ops.unsqueeze(scale, 2)
    block = sym.floordiv(codes.shape[1], scale.shape[1])
    codes = ops.reshape(bitcast(codes, dtypes.UINT8), (*scale.shape[:2], block))
    zero = ops.constant(np.zeros((1, 1, 1), np.float32))
    return dequantize_blocks(codes, kind, scale, zero, (1, 1, block))


def _real(codes: Value) -> Value:
    return ops.cast(codes, dtypes.FLOAT32)


def _looked_up(table: np.ndarray | tuple[float, ...], codes: Value) -> Value:
    levels = ops.constant(table, dtypes.FLOAT32)
    return ops.gather(levels, ops.cast(codes, dtypes.INT32), strict=False)


def _plain(b: Value, bits: int, has_offset: bool) -> Value:
    start = 4 if has_offset else 2
    codes = _fields(b, start + 4 * (bits == 5), 16, 4, 16)
    if bits == 5:
        codes |= _fields(b, start, 4, 1, 1) << 4
    if has_offset:
        return _scaled(codes, _number(b, 0), _number(b, 2))
    return _symmetric(codes - (1 << (bits - 1)), _number(b, 0), "int4" if bits == 4 else "int8")


def _q2_k(b: Value) -> Value:
    both = _bytes(b, 0, 16)
    scale, offset = _number(b, 80) * _real(both & 15), _number(b, 82) * _real(both >> 4)
    return _scaled(_fields(b, 16, 64, 2, 32), scale, -offset)


def _q3_k(b: Value) -> Value:
    codes = _fields(b, 32, 64, 2, 32) | (_fields(b, 0, 32, 1, 32) << 2)
    scales = _fields(b, 96, 8, 4, 8) | (_fields(b, 104, 4, 2, 4) << 4)
    return _symmetric(codes - 4, _number(b, 108) * _real(scales - 32), "int4")


def _q4_or_q5_k(b: Value, bits: int) -> Value:
    codes = _fields(b, 48 if bits == 5 else 16, 128, 4, 32)
    if bits == 5:
        codes |= _fields(b, 16, 32, 1, 32) << 4

    def six_bits(start: int, nibbles: Value) -> Value:
        """Four have a byte each. The other four have a nibble, and those bytes' spare bits."""
        own = _bytes(b, start, 4)
        return _real(ops.concat([own & 63, nibbles | (own >> 6 << 4)], 1))

    scales, offsets = six_bits(4, _bytes(b, 12, 4) & 15), six_bits(8, _bytes(b, 12, 4) >> 4)
    return _scaled(codes, _number(b, 0) * scales, -_number(b, 2) * offsets)


def _q6_k(b: Value) -> Value:
    codes = _fields(b, 0, 128, 4, 64) | (_fields(b, 128, 64, 2, 32) << 4)
    return _symmetric(codes - 32, _number(b, 208) * _real(_signed(b, 192, 16)), "int8")


def _iq4_nl(b: Value) -> Value:
    return _scaled(_looked_up(_IQ4_LEVELS, _fields(b, 2, 16, 4, 16)), _number(b, 0))


def _iq4_xs(b: Value) -> Value:
    scales = _fields(b, 4, 4, 4, 1) | (_fields(b, 2, 2, 2, 1) << 4)
    levels = _looked_up(_IQ4_LEVELS, _fields(b, 8, 128, 4, 16))
    return _scaled(levels, _number(b, 0) * _real(scales - 32))


def _mxfp4(b: Value) -> Value:
    # Levels are doubled and scales halved, so that the largest scale is finite.
    levels = _looked_up(np.multiply(_FP4_LEVELS, 2), _fields(b, 1, 16, 4, 16))
    return _scaled(levels, _looked_up(np.exp2(np.arange(256.0) - 128), _bytes(b, 0, 1)))


# A block's elements, its bytes, and how to decode it.
FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "gguf:q1_0": (
        128,
        18,
        lambda b: _symmetric(_fields(b, 2, 16, 1, 1) * 2 - 1, _number(b, 0), "int2"),
    ),
    "gguf:q2_0": (64, 18, lambda b: _symmetric(_fields(b, 2, 16, 2, 1) - 1, _number(b, 0), "int4")),
    "gguf:q4_0": (32, 18, partial(_plain, bits=4, has_offset=False)),
    "gguf:q4_1": (32, 20, partial(_plain, bits=4, has_offset=True)),
    "gguf:q5_0": (32, 22, partial(_plain, bits=5, has_offset=False)),
    "gguf:q5_1": (32, 24, partial(_plain, bits=5, has_offset=True)),
    "gguf:q8_0": (32, 34, lambda b: _symmetric(_signed(b, 2, 32), _number(b, 0), "int8")),
    "gguf:q8_1": (32, 36, lambda b: _symmetric(_signed(b, 4, 32), _number(b, 0), "int8")),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (
        256,
        292,
        lambda b: _symmetric(_signed(b, 4, 256), _number(b, 0, dtypes.FLOAT32), "int8"),
    ),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (
        256,
        66,
        lambda b: _symmetric(_fields(b, 0, 64, 2, 32) - 1, _number(b, 64), "int4"),
    ),
    "gguf:mxfp4": (32, 17, _mxfp4),
}
