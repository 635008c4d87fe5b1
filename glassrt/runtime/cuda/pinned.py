"""Page-locked host memory, which the GPU copies to and from while it computes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cu

from glassrt.dtypes import DType
from glassrt.runtime.commands import Region
from glassrt.runtime.cuda.driver import allowed_during_capture, check, current
from glassrt.runtime.device import bytes_at


class PinnedMemory:
    def __init__(self, number: int, nbytes: int) -> None:
        self.nbytes = nbytes
        with current(number):
            self.address = int(check(cu.cuMemHostAlloc(nbytes, 0), f"pinning {nbytes:,} bytes"))
        self._bytes = bytes_at(Region(self.address, nbytes))
        weakref.finalize(self, _free, number, self.address).atexit = False

    def array(self, offset: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        """A view, valid only while this object lives."""
        end = offset + math.prod(shape) * dtype.itemsize
        return self._bytes[offset:end].view(dtype).reshape(shape)


def _free(number: int, address: int) -> None:
    with current(number), allowed_during_capture():
        cu.cuMemFreeHost(address)
