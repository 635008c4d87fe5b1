"""Elements of 2 or 4 bits, which files hold as ONNX does: in row-major order, low bits first.

An array has a byte for each. It is a formula over the packed bytes, and so takes no room.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from glassrt.plan.actions import ACTIONS, Action, Read
from glassrt.plan.lazy_array import LazyArray, lazy
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.slabs import Box

_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def is_packed(dtype: DType) -> bool:
    return dtype.name in _BITS


def packed_size(dtype: DType, shape: Sequence[int]) -> int:
    """In bytes, for any type."""
    return -(-math.prod(shape) * _BITS.get(dtype.name, 8 * dtype.itemsize) // 8)


def from_bytes(data: np.ndarray, dtype: DType, shape: Sequence[int]) -> np.ndarray:
    """Of any type. It copies nothing."""
    if min(shape, default=0) < 0 or data.size != packed_size(dtype, shape):
        raise ValueError(f"{data.size:,} bytes are not {dtype}{list(shape)}")
    if not is_packed(dtype) or not data.size:
        return data.view(dtype).reshape(shape)
    bits = _BITS[dtype.name]
    if shape and shape[-1] * bits % 8 == 0:
        return lazy(_UNPACK, dtype, [data.reshape(*shape[:-1], -1)], {"bits": bits})
    flat = lazy(_UNPACK, dtype, [data], {"bits": bits})
    used = {"starts": (0,), "steps": (1,), "shape": (math.prod(shape),)}
    flat = lazy(ACTIONS["slice"], dtype, [flat], used)
    return lazy(ACTIONS["reshape"], dtype, [flat], {"shape": tuple(shape)})


def packed(array: np.ndarray) -> np.ndarray:
    """The flat bytes of an array whose type `is_packed`."""
    if isinstance(array, LazyArray) and array.action is _UNPACK:
        return array.operands[0].reshape(-1)
    flat = lazy(ACTIONS["reshape"], array.dtype, [array], {"shape": (array.size,)})
    return lazy(_PACK, dtypes.UINT8, [flat], {"bits": _BITS[array.dtype.name]})


def _unpack(read: Read, box: Box, data: np.ndarray, bits: int) -> np.ndarray:
    """Spreads each byte over a word, which is several times faster than writing with a stride."""
    count, last = 8 // bits, box[-1]
    found = read(data, (*box[:-1], slice(last.start // count, -(-last.stop // count))))
    words = spread = found.astype(f"<u{count}", order="C")
    for position in range(1, count):
        spread = spread | words << position * (8 - bits)
    codes = spread.view(np.uint8) & (1 << bits) - 1
    return codes[..., last.start % count :][..., : last.stop - last.start]


def _pack(read: Read, box: Box, flat: np.ndarray, bits: int) -> np.ndarray:
    count, (own,) = 8 // bits, box
    codes = read(flat, (slice(own.start * count, min(own.stop * count, flat.size)),))
    codes = np.pad(codes.view(np.uint8) & (1 << bits) - 1, (0, -codes.size % count))
    return np.bitwise_or.reduce([codes[i::count] << i * bits for i in range(count)])


_UNPACK = Action(lambda x, bits: (*x.shape[:-1], x.shape[-1] * 8 // bits), _unpack, keeps_bits=True)
_PACK = Action(lambda x, bits: (-(-x.size * bits // 8),), _pack)
