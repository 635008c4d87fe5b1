"""Page-locked host memory, which the GPU copies to and from while it computes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.commands import Region
from glassrt.runtime.cuda.contexts import allowed_during_capture, current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.streams import new_event, new_stream
from glassrt.runtime.device import bytes_at
from glassrt.support.dtypes import DType
from glassrt.support.errors import OutOfMemoryError


class PinnedMemory:
    def __init__(self, number: int, nbytes: int) -> None:
        self.nbytes, context = nbytes, current(number)
        with context:
            returned = cu.cuMemHostAlloc(nbytes, 0)
        if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            raise OutOfMemoryError(
                f"CUDA error 2 (out of memory) while pinning {nbytes:,} bytes; the host has "
                f"{free:,} bytes free, and may limit how many can be pinned"
            )
        self.address = int(check(returned, f"pinning {nbytes:,} bytes"))
        self._bytes = bytes_at(Region(self.address, nbytes))
        context.release_with(self, cu.cuMemFreeHost, self.address)
        self._context = context

    def is_alive(self) -> bool:
        return self._context.is_alive()

    def array(self, offset: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        """A view, valid only while this object lives."""
        end = offset + math.prod(shape) * dtype.itemsize
        return self._bytes[offset:end].view(dtype).reshape(shape)


class StreamingMemory(PinnedMemory):
    """With a stream for each direction, and its copies' events. They must outlive any capture."""

    def __init__(self, number: int, nbytes: int) -> None:
        context = current(number)
        with context, allowed_during_capture():
            super().__init__(number, nbytes)
            self.streams = [new_stream() for _ in range(2)]
            self.events = [int(new_event()) for _ in range(6)]
        context.release_with(self, cu.cuStreamDestroy, *self.streams)
        context.release_with(self, cu.cuEventDestroy, *self.events)
