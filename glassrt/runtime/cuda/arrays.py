"""The GPU arrays that `run` returns when it is given GPU arrays."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.commands import Region, StridedCopy
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.emit import emit
from glassrt.runtime.cuda.memory import require_capacity
from glassrt.runtime.cuda.streams import LEGACY_STREAM, StreamSink, download
from glassrt.runtime.device_arrays import DeviceView, dense_strides
from glassrt.runtime.dlpack import ON_CPU, ON_CUDA, as_bits, capsule_of
from glassrt.support.dtypes import DType


class DeviceArray:
    """GPU memory that PyTorch, CuPy and JAX take without a copy, through DLPack."""

    def __init__(self, device: int, dtype: DType, shape: tuple[int, ...]) -> None:
        self.device, self.dtype, self.shape = device, dtype, shape
        self.strides = dense_strides(shape, dtype.itemsize)  # in bytes
        self._base: DeviceArray | None = None
        nbytes = max(1, math.prod(shape) * dtype.itemsize)
        require_capacity(device, nbytes)
        self._context = current(device)
        with self._context:
            self.address = int(check(cu.cuMemAlloc(nbytes), f"allocating {nbytes:,} bytes"))
        self._context.release_with(self, cu.cuMemFree, self.address)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on GPU {self.device})"

    @property
    def view(self) -> DeviceView:
        return DeviceView(self.address, self.dtype, self.shape, self.strides, self.device, self)

    def transpose(self, axes: Sequence[int]) -> DeviceArray:
        turned = self.view.transpose(axes)
        return self._sharing_memory(turned.shape, turned.strides)

    def trimmed(self, shape: tuple[int, ...]) -> DeviceArray:
        """The first elements, as a dense array of this shape."""
        return self._sharing_memory(shape, dense_strides(shape, self.dtype.itemsize))

    def _sharing_memory(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> DeviceArray:
        other = copy.copy(self)
        other.shape, other.strides, other._base = shape, strides, self
        return other

    def numpy(self) -> np.ndarray:
        with self._context:
            return to_host(self.view, self.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._context.require_alive()
        data = (self.address, False)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": data,
            "strides": None if self.view.contiguous else self.strides,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return ON_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The elements are ready, so no stream has to wait. Every version takes this capsule."""
        self._context.require_alive()
        here = self.__dlpack_device__()
        wanted = here if dl_device is None else (int(dl_device[0]), dl_device[1])
        if wanted == here:
            given = self._copied() if copy else self
            bits = as_bits(given.address, given.dtype, given.shape, given.strides, given)
            return capsule_of(bits, self.dtype, here)
        if wanted != (ON_CPU, 0):
            raise BufferError(f"{self} cannot be given to the DLPack device {wanted}")
        if copy is False:
            raise BufferError(f"{self} cannot be given to the CPU without a copy")
        return capsule_of(self.numpy().view(f"u{self.dtype.itemsize}"), self.dtype, wanted)

    def _copied(self) -> DeviceArray:
        with self._context:
            dense = _dense_copy(self.view, self.device)
            check(cu.cuStreamSynchronize(LEGACY_STREAM), "copying an array")
        return dense


def gather_into(
    name: str, address: int, view: DeviceView, room: tuple[int, ...] = ()
) -> StridedCopy:
    """Into a dense array of its own shape, or into the corner of one with the shape `room`."""
    dense = dense_strides(room or view.shape, view.dtype.itemsize)
    return StridedCopy(
        name, address, view.address, view.dtype.itemsize, view.shape, dense, view.strides
    )


def scatter_from(name: str, address: int, view: DeviceView) -> StridedCopy:
    dense = dense_strides(view.shape, view.dtype.itemsize)
    return StridedCopy(
        name, view.address, address, view.dtype.itemsize, view.shape, view.strides, dense
    )


def to_host(view: DeviceView, device: int, wait_for_all: bool = False) -> np.ndarray:
    context = current(device)
    if wait_for_all:
        context.wait_for_all_streams()
    with context:
        if not view.contiguous:
            view = _dense_copy(view, device).view
        return download(LEGACY_STREAM, view.address, view.dtype, view.shape)


def _dense_copy(view: DeviceView, device: int) -> DeviceArray:
    """Queued on the legacy stream. A context must be current."""
    dense = DeviceArray(device, view.dtype, view.shape)
    sink = StreamSink(current(device), LEGACY_STREAM)
    if view.contiguous and view.size:
        sink.copy(dense.address, Region(view.address, view.size * view.dtype.itemsize))
    else:
        emit([gather_into("an array", dense.address, view)], sink)
    return dense
