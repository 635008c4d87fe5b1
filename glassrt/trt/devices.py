"""Raw addresses, streams and events. With no GPU they are the host's, and nothing is queued."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import glassrt
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError

TARGET_VARIABLE = "GLASSRT_TRT_TARGET"


class HostDevice:
    is_gpu = False

    def array(self, address: int, dtype: DType, shape: Sequence[int], strides: Any = None) -> Any:
        """The memory as an array that `bind` takes. Strides are in bytes."""
        return host_array(address, dtype, shape, strides)

    def can_reach(self, address: int) -> bool:
        """Whether a run can use this address."""
        return True

    def read(self, address: int, dtype: DType, shape: Sequence[int], stream: int = 0) -> np.ndarray:
        """A copy of the memory, after what is queued on the stream."""
        return host_array(address, dtype, shape).copy()

    def copy_of(self, array: np.ndarray) -> Any:
        """An array that `bind` takes."""
        return array.copy()

    def allocate(self, nbytes: int) -> Any:
        """Its `address` is valid while it lives."""
        return _HostBuffer(nbytes)

    def allocate_pinned(self, nbytes: int) -> Any:
        return _HostBuffer(nbytes)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    download = copy = upload

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def activated(self) -> Any:
        """A context manager, inside which the calls for copies, streams and events are valid."""
        return contextlib.nullcontext()

    def is_capturing(self, stream: int) -> bool:
        return False

    def new_stream(self) -> int:
        return 0

    def new_event(self, spin: bool) -> Any:
        return [0.0]

    def release(self, streams: Sequence[int], events: Sequence[Any]) -> None:
        pass

    def record(self, event: Any, stream: int) -> None:
        event[0] = time.perf_counter()

    def order_after(self, event: Any, stream: int) -> None:
        pass

    def wait(self, event: Any) -> None:
        pass

    def synchronize(self, stream: int) -> None:
        pass

    def waiter(self) -> Callable[[], None]:
        """Gives a function that waits for all streams, and may be called at any time."""
        return lambda: None

    def beside_capture(self) -> Any:
        """A context manager, inside which allocating and loading leave a capture alone."""
        return contextlib.nullcontext()

    def milliseconds(self, start: Any, end: Any) -> float:
        return (end[0] - start[0]) * 1e3


class _HostBuffer:
    def __init__(self, nbytes: int) -> None:
        try:
            self._bytes = np.zeros(max(nbytes, 1), np.uint8)
        except (MemoryError, ValueError):
            raise InputError(f"there is no room for {nbytes:,} bytes") from None
        self.address = self._bytes.ctypes.data


def host_array(address: int, dtype: DType, shape: Sequence[int], strides: Any = None) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=strides)


def device_of(engine: glassrt.Engine) -> HostDevice:
    return HostDevice() if engine.target in ("cpu", "emulator") else _gpu(engine.device)


def _gpu(number: int) -> HostDevice:
    from glassrt.trt.cuda_device import CudaDevice

    return CudaDevice(number)


def current_gpu() -> int | None:
    """The GPU that the calling thread has chosen, as with cudaSetDevice; None if there is none."""
    try:
        from glassrt.trt.cuda_device import current_number
    except ImportError:
        return None
    return current_number()


def placement() -> dict[str, Any]:
    """The `target` and `device` for a script's engines."""
    gpu = current_gpu()
    # With a GPU, the script passes device pointers, so the CPU cannot replace one that is too old.
    target = os.environ.get(TARGET_VARIABLE) or ("auto" if gpu is None else "cuda")
    return {"target": target, "device": gpu or 0}


def script_device() -> HostDevice:
    """Where the addresses that a script passes and expects lie."""
    gpu = None if os.environ.get(TARGET_VARIABLE) in ("cpu", "emulator") else current_gpu()
    return HostDevice() if gpu is None else _gpu(gpu)


def read_anywhere(address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
    if not address and 0 not in shape:
        raise InputError("a null address was given")
    gpu = current_gpu()
    return (HostDevice() if gpu is None else _gpu(gpu)).read(address, dtype, shape)
