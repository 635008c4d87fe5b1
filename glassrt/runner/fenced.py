"""Memory with nothing mapped on either side, so that stepping off it faults."""

from __future__ import annotations

import ctypes
import mmap
from typing import Protocol

from glassrt.runtime.commands import Region
from glassrt.support.errors import DeviceError

_UNMAPPED = 1 << 33  # further than a 32-bit index of floats reaches


class Fenced(Protocol):
    def reserve(self, nbytes: int) -> Region:
        """At least this much, from one fence to the other. Its contents are arbitrary."""


def fenced_memory(gpu: int | None) -> Fenced:
    return _OnHost() if gpu is None else _OnGpu(gpu)


class _OnGpu:
    def __init__(self, number: int) -> None:
        from glassrt.runtime.cuda.arena import GrowingArena

        self._arena = GrowingArena(number, margin=_UNMAPPED)

    def reserve(self, nbytes: int) -> Region:
        return Region(self._arena.reserve(max(nbytes, 1)), self._arena.mapped_bytes)


class _OnHost:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = ctypes.c_ssize_t
        self._region, self._margin = Region(0, 0), 0

    def reserve(self, nbytes: int) -> Region:
        if nbytes > self._region.nbytes or not self._region.nbytes:
            if self._region.nbytes:
                start = self._region.address - self._margin
                span = self._region.nbytes + 2 * self._margin
                self._libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(span))
            self._region = self._map(-(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE)
        return self._region

    def _map(self, nbytes: int) -> Region:
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        for self._margin in (_UNMAPPED, 1 << 24):  # the address space may be limited
            span = ctypes.c_size_t(nbytes + 2 * self._margin)
            start = self._libc.mmap(None, span, 0, private, -1, ctypes.c_long(0))
            usable = ctypes.c_void_p(start + self._margin), ctypes.c_size_t(nbytes)
            if start != -1 and not self._libc.mprotect(*usable, mmap.PROT_READ | mmap.PROT_WRITE):
                return Region(start + self._margin, nbytes)
        raise DeviceError(f"there is no room for {nbytes:,} bytes of guarded memory")
