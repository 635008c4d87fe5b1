"""What `HostDevice` does, on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.cuda.arrays import DeviceArray
from glassrt.runtime.cuda.contexts import CudaContext, allowed_during_capture, current
from glassrt.runtime.cuda.driver import check, gpu_properties, milliseconds_between
from glassrt.runtime.cuda.pinned import PinnedMemory
from glassrt.runtime.cuda.streams import download, is_capturing, new_stream
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import DeviceError, InputError
from glassrt.trt.devices import HostDevice

_MEMORY_TYPE = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
_ON_DEVICE = int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE)
_BLOCKING = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)


def current_number() -> int | None:
    try:
        gpu_properties(0)
    except DeviceError:
        return None
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)  # the call fails in a thread with no context


class _Pointer:
    def __init__(self, address: int, dtype: DType, shape: Sequence[int], strides: Any) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": dtype.name,  # NumPy has no type string for bfloat16, but reads its name
            "shape": tuple(shape),
            "strides": strides,
            "stream": None,
        }


class _Copied(_Pointer):
    def __init__(self, copy: DeviceArray, original: np.ndarray) -> None:
        super().__init__(copy.address, copy.dtype, copy.shape, None)
        self._memory, self._host_copy = copy, original


class CudaDevice(HostDevice):
    is_gpu = True

    def __init__(self, number: int) -> None:
        self._number = number

    @property
    def _current(self) -> CudaContext:
        """A script's addresses and streams are those of the context that it has now."""
        return current(self._number)

    def array(self, address: int, dtype: DType, shape: Sequence[int], strides: Any = None) -> Any:
        return _Pointer(address, dtype, shape, strides)

    def can_reach(self, address: int) -> bool:
        return bool(self._memory_type(address))

    def read(self, address: int, dtype: DType, shape: Sequence[int], stream: int = 0) -> np.ndarray:
        if not math.prod(shape) or self._memory_type(address) != _ON_DEVICE:
            return super().read(address, dtype, shape)
        with self._current:
            if stream and is_capturing(stream):
                raise InputError("during a capture, a shape input must lie in the host's memory")
            return download(stream, address, dtype, shape)

    def copy_of(self, array: np.ndarray) -> Any:
        copy, dense = DeviceArray(self._number, array.dtype, array.shape), array.copy()
        if dense.size:
            with self._current:
                stream = new_stream()  # the default stream would spoil a capture
                try:
                    self.upload(copy.address, dense.ctypes.data, dense.nbytes, stream)
                    self.synchronize(stream)
                finally:
                    cu.cuStreamDestroy(stream)
        return _Copied(copy, dense)

    def allocate(self, nbytes: int) -> Any:
        return DeviceArray(self._number, dtypes.UINT8, (nbytes,))

    def allocate_pinned(self, nbytes: int) -> Any:
        return PinnedMemory(self._number, max(nbytes, 1))

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(cu.cuMemcpyHtoDAsync(target, source, nbytes, stream), "copying an input")

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(cu.cuMemcpyDtoHAsync(target, source, nbytes, stream), "copying an output")

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, stream), "copying a tensor")

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        if nbytes:
            check(cu.cuMemsetD8Async(address, 0, nbytes, stream), "clearing a tensor")

    def activated(self) -> Any:
        return self._current

    def is_capturing(self, stream: int) -> bool:
        with self._current:
            return is_capturing(stream)

    def new_stream(self) -> int:
        return new_stream()

    def new_event(self, spin: bool) -> Any:
        return check(cu.cuEventCreate(0 if spin else _BLOCKING))

    def release(self, streams: Sequence[int], events: Sequence[Any]) -> None:
        for stream in streams:
            cu.cuStreamSynchronize(stream)
            cu.cuStreamDestroy(stream)
        for event in events:
            cu.cuEventDestroy(event)

    def record(self, event: Any, stream: int) -> None:
        check(cu.cuEventRecord(event, stream))

    def order_after(self, event: Any, stream: int) -> None:
        check(cu.cuStreamWaitEvent(stream, event, 0))

    def wait(self, event: Any) -> None:
        check(cu.cuEventSynchronize(event), "running the engine")

    def synchronize(self, stream: int) -> None:
        check(cu.cuStreamSynchronize(stream), "running the engine")

    def waiter(self) -> Callable[[], None]:
        context = self._current
        return lambda: context.release(CudaContext.wait_for_all_streams, context)

    def beside_capture(self) -> Any:
        return allowed_during_capture()

    def milliseconds(self, start: Any, end: Any) -> float:
        return milliseconds_between(start, end)

    def _memory_type(self, address: int) -> int:
        """0 for memory that the driver does not know, which is the host's pageable memory."""
        with self._current:
            status, kind = cu.cuPointerGetAttribute(_MEMORY_TYPE, address)
        return 0 if status else int(kind)
