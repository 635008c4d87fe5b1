"""DLPack's capsules, and its codes for types and devices."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType

ON_CPU, ON_CUDA = 1, 2
ON_HOST = (ON_CPU, 3)  # 3 is pinned memory
ON_GPU = (ON_CUDA, 13)  # 13 is managed memory

_FLOAT8_KINDS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# By code and bits. DLPack packs smaller types, which take a byte for each element here.
_TYPE_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    **{(code, 8): f"float8_{kind}" for code, kind in enumerate(_FLOAT8_KINDS, 7)},
}
_TYPE_CODES = {name: code for (code, _), name in _TYPE_NAMES.items()}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def dtype_of(tensor: DLTensor) -> DType:
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _TYPE_NAMES:
        raise BufferError(
            f"no engine takes its type (DLPack's code {tensor.code}, "
            f"with {tensor.lanes} x {tensor.bits} bits)"
        )
    return dtypes.by_name(_TYPE_NAMES[tensor.code, tensor.bits])


def capsule_of(bits: np.ndarray, dtype: DType, device: tuple[int, int]) -> Any:
    """NumPy makes it, without touching the memory, and we correct its type and device.

    NumPy's deleter is C code, which is safe while the interpreter shuts down.
    """
    if dtype.name not in _TYPE_CODES:
        raise BufferError(f"DLPack has no {dtype} with a byte for each element; use .numpy()")
    capsule = bits.__dlpack__()
    tensor = tensor_in(capsule)
    tensor.code = _TYPE_CODES[dtype.name]
    tensor.device_type, tensor.device_id = device
    return capsule


def as_bits(
    address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], owner: object
) -> np.ndarray:
    """The memory as unsigned integers of the type's size. The array keeps `owner` alive."""
    typestr = f"<u{dtype.itemsize}"
    if not (address or math.prod(shape)):
        return np.empty(shape, typestr)
    interface = {"shape": shape, "strides": strides, "typestr": typestr, "data": (address, False)}
    return np.asarray(_Carrier(interface | {"version": 3}, owner))


class _Carrier:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner
