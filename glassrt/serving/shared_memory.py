"""Memory that a server's processes share, and the blocks of it that hold requests."""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import tempfile
from dataclasses import dataclass

import numpy as np

PINNED_BYTES = 64 << 20  # the start of an arena, which a GPU's process locks into memory
ALIGNMENT = 64
_LEAST_OVERFLOW_BYTES = 256 << 20
_LARGEST_BODIES = 16  # that an arena has room for


@dataclass(frozen=True)
class SharedFile:
    """It has no name, so it goes with the last process that inherited its descriptor."""

    descriptor: int
    nbytes: int

    @classmethod
    def create(cls, nbytes: int) -> SharedFile:
        """Zeros, which take memory only once they are touched."""
        if hasattr(os, "memfd_create"):  # unlike /dev/shm, which is small in a container
            descriptor = os.memfd_create("glassrt")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, nbytes)
        return cls(descriptor, nbytes)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, self.nbytes)

    def close(self) -> None:
        os.close(self.descriptor)


def arena_file(max_body_bytes: int) -> SharedFile:
    overflow = max(_LEAST_OVERFLOW_BYTES, _LARGEST_BODIES * max_body_bytes)
    return SharedFile.create(PINNED_BYTES + _rounded(min(overflow, 1 << 40), mmap.PAGESIZE))


class Block:
    """Part of an arena. It is free again when each of its holders has released it."""

    __slots__ = ("_holders", "_zone", "offset", "view")

    def __init__(self, zone: _Zone, offset: int, view: memoryview) -> None:
        self._zone, self._holders, self.offset, self.view = zone, 1, offset, view

    def hold(self) -> Block:
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._zone.give_back(self.offset, len(self.view))


class Arena:
    """One front end's memory for requests. Nothing else that it holds grows with their size."""

    def __init__(self, file: SharedFile) -> None:
        pages = file.map()
        self._view = memoryview(pages)
        self._address = np.frombuffer(pages, np.uint8).ctypes.data
        self._pinned = _Zone(0, PINNED_BYTES, ALIGNMENT, None)
        self._overflow = _Zone(PINNED_BYTES, file.nbytes, mmap.PAGESIZE, pages)

    def take(self, nbytes: int) -> Block | None:
        nbytes = max(1, nbytes)
        zones = (self._pinned, self._overflow) if nbytes <= PINNED_BYTES // 2 else (self._overflow,)
        for zone in zones:
            if (offset := zone.take(nbytes)) is not None:
                return Block(zone, offset, self._view[offset : offset + nbytes])
        return None

    def offset_of(self, array: np.ndarray) -> int | None:
        """None if the array lies elsewhere."""
        offset = array.ctypes.data - self._address
        return offset if 0 <= offset < len(self._view) else None


class _Zone:
    """First fit, so that a steady load keeps to the same few pages."""

    def __init__(self, start: int, end: int, granule: int, transient: mmap.mmap | None) -> None:
        self._free = [(start, end)]
        self._granule, self._transient = granule, transient

    def take(self, nbytes: int) -> int | None:
        nbytes = _rounded(nbytes, self._granule)
        for position, (start, end) in enumerate(self._free):
            if end - start >= nbytes:
                rest = [(start + nbytes, end)] if end - start > nbytes else []
                self._free[position : position + 1] = rest
                return start
        return None

    def give_back(self, start: int, nbytes: int) -> None:
        free, end = self._free, start + _rounded(nbytes, self._granule)
        if self._transient is not None and hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):  # a sandbox's kernel may lack it
                self._transient.madvise(mmap.MADV_REMOVE, start, end - start)
        position = bisect.bisect(free, (start,))
        if position < len(free) and free[position][0] == end:
            end = free.pop(position)[1]
        if position and free[position - 1][1] == start:
            free[position - 1] = free[position - 1][0], end
        else:
            free.insert(position, (start, end))


def _rounded(nbytes: int, granule: int) -> int:
    return -(-nbytes // granule) * granule
