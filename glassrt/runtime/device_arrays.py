"""The memory behind other libraries' GPU arrays, through DLPack or the CUDA array interface."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassrt.runtime.dlpack import ON_GPU, dtype_of, tensor_in
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError

_KERNEL_ALIGNMENT = 16  # what kernels are compiled to assume


@dataclass(frozen=True)
class DeviceView:
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: int | None  # None if the array does not say
    owner: Any  # keeps the memory alive
    pending_stream: int | None = None  # may still be writing it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        return self.size == 0 or all(
            a == b or n == 1 for a, b, n in zip(self.strides, dense, self.shape)
        )

    @property
    def suits_kernels(self) -> bool:
        return self.contiguous and self.address % _KERNEL_ALIGNMENT == 0

    def transpose(self, axes: Sequence[int]) -> DeviceView:
        shape, strides = (tuple(part[a] for a in axes) for part in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def overlaps(self, other: DeviceView) -> bool:
        (a, b), (c, d) = self._extent(), other._extent()
        return a < d and c < b

    def _extent(self) -> tuple[int, int]:
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + low, self.address + (high + self.dtype.itemsize) * (self.size > 0)


def address_of(array: np.ndarray | DeviceView) -> int:
    return array.address if isinstance(array, DeviceView) else array.ctypes.data


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def is_device_array(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return False
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] in ON_GPU
    return hasattr(given, "__cuda_array_interface__")


def view_of(given: Any, name: str, stream: int | None) -> DeviceView:
    """With a stream, work queued on it will see what the array's library has queued so far."""
    try:
        if hasattr(given, "__dlpack__"):
            with _its_gpu_current(given):
                return view_in(_capsule(given, stream))
        interface = given.__cuda_array_interface__
    except (BufferError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f'cannot use the GPU array given for "{name}": {error}') from None
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    pending = None if stream is None else interface.get("stream", 1)
    return DeviceView(interface["data"][0] or 0, dtype, shape, strides, None, given, pending)


def _its_gpu_current(given: Any) -> AbstractContextManager[Any]:
    """PyTorch exports only from the current GPU, and CuPy orders that GPU's stream with ours."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(given, torch.Tensor):
        return torch.cuda.device(given.device)  # it may remember a GPU that has no context yet
    if not hasattr(given, "__dlpack_device__"):
        return nullcontext()
    from glassrt.runtime.cuda.contexts import switched_to

    return switched_to(int(given.__dlpack_device__()[1]))


def _capsule(given: Any, stream: int | None) -> Any:
    if stream is not None:
        return given.__dlpack__(stream=stream or 1)  # 1 is the legacy default stream
    try:
        return given.__dlpack__(stream=-1)  # no ordering, which a caller's capture needs
    except (BufferError, RuntimeError, TypeError, ValueError):
        return given.__dlpack__()  # JAX takes -1 for a stream's handle; now it waits for the array


def view_in(capsule: Any) -> DeviceView:
    # The capsule is not marked as used, so dropping it releases the tensor.
    tensor = tensor_in(capsule)
    dtype = dtype_of(tensor)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    return DeviceView(address, dtype, shape, strides, tensor.device_id, capsule)
