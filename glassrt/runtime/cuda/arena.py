"""Memory that grows inside a reserved address range, so that captured graphs stay valid."""

from __future__ import annotations

import weakref

from cuda.bindings import driver as cu

from glassrt.errors import DeviceError
from glassrt.runtime.cuda.driver import allowed_during_capture, check, current, gpu_properties


class GrowingArena:
    def __init__(self, number: int, margin: int = 0) -> None:
        """`margin` more addresses on each side are never mapped, so that touching them faults."""
        self._current = current(number)
        self._kind = cu.CUmemAllocationProp()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = number
        self._chunks: list[tuple[int, int]] = []
        self._mapped = 0
        with self._current:
            smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self._granule = int(check(cu.cuMemGetAllocationGranularity(self._kind, smallest)))
            self._limit = self._rounded(gpu_properties(number).memory_bytes)
            span = self._limit + 2 * self._rounded(margin)
            start = int(check(cu.cuMemAddressReserve(span, 0, 0, 0), "reserving addresses"))
            self._base = start + self._rounded(margin)
        weakref.finalize(self, _release, number, start, span, self._chunks).atexit = False

    @property
    def mapped_bytes(self) -> int:
        return self._mapped

    def reserve(self, nbytes: int) -> int:
        if nbytes > self._limit:
            raise DeviceError(
                f"these shapes need {nbytes:,} bytes, and the GPU has {self._limit:,}"
            )
        if nbytes > self._mapped:
            self._map(self._rounded(nbytes) - self._mapped)
        return self._base

    def _rounded(self, nbytes: int) -> int:
        return -(-nbytes // self._granule) * self._granule

    def _map(self, nbytes: int) -> None:
        address = self._base + self._mapped
        access = cu.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with self._current, allowed_during_capture():
            memory = check(cu.cuMemCreate(nbytes, self._kind, 0), f"allocating {nbytes:,} bytes")
            try:
                check(cu.cuMemMap(address, nbytes, 0, memory, 0))
            finally:
                cu.cuMemRelease(memory)  # the mapping keeps it
            self._chunks.append((address, nbytes))
            self._mapped += nbytes
            check(cu.cuMemSetAccess(address, nbytes, [access], 1))


def _release(number: int, base: int, limit: int, chunks: list[tuple[int, int]]) -> None:
    with current(number), allowed_during_capture():
        for address, nbytes in chunks:
            cu.cuMemUnmap(address, nbytes)
        cu.cuMemAddressFree(base, limit)
