"""Memory that grows inside a reserved address range, so that CUDA graphs stay valid."""

from __future__ import annotations

import contextlib
import weakref

from cuda.bindings import driver as cu

from glassrt.runtime.cuda.contexts import CudaContext, allowed_during_capture, current
from glassrt.runtime.cuda.driver import check, gpu_properties
from glassrt.runtime.cuda.memory import require_capacity
from glassrt.support.errors import DeviceError


class GrowingArena:
    def __init__(self, number: int, margin: int = 0) -> None:
        """`margin` more addresses on each side are never mapped, so that touching them faults."""
        self._number, self._current = number, current(number)
        self._kind = cu.CUmemAllocationProp()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = number
        self._chunks: list[tuple[int, int]] = []
        self.mapped_bytes = self.reserved_bytes = 0
        with self._current:
            smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            granule = cu.cuMemGetAllocationGranularity(self._kind, smallest)
            self._granule = int(check(granule, "asking for virtual memory management"))
            span = self._rounded(gpu_properties(number).memory_bytes) + 2 * self._rounded(margin)
            doing = f"reserving {span:,} bytes of addresses, which `ulimit -v` has to allow"
            start = int(check(cu.cuMemAddressReserve(span, 0, 0, 0), doing))
            self._base = start + self._rounded(margin)
        weakref.finalize(self, _release, self._current, start, span, self._chunks).atexit = False

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.mapped_bytes:
            require_capacity(self._number, nbytes)
            self._map(self._rounded(nbytes) - self.mapped_bytes)
        self.reserved_bytes = max(self.reserved_bytes, nbytes)
        return self._base

    def shrink(self, mapped_bytes: int) -> None:
        """Back to an earlier size. Nothing may still use what lies above it."""
        self.reserved_bytes = min(self.reserved_bytes, mapped_bytes)
        with self._current, allowed_during_capture():
            while self.mapped_bytes > mapped_bytes:
                address, nbytes = self._chunks.pop()
                self.mapped_bytes -= nbytes
                cu.cuMemUnmap(address, nbytes)

    def _rounded(self, nbytes: int) -> int:
        return -(-nbytes // self._granule) * self._granule

    def _map(self, nbytes: int) -> None:
        address = self._base + self.mapped_bytes
        access = cu.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        doing = f"allocating {nbytes:,} bytes for a context's tensors"
        with self._current, allowed_during_capture():
            memory = check(cu.cuMemCreate(nbytes, self._kind, 0), doing)
            try:
                check(cu.cuMemMap(address, nbytes, 0, memory, 0), doing)
            finally:
                cu.cuMemRelease(memory)  # the mapping keeps it
            self._chunks.append((address, nbytes))
            self.mapped_bytes += nbytes
            try:
                check(cu.cuMemSetAccess(address, nbytes, [access], 1), doing)
            except DeviceError:  # kept, it would pass for memory that kernels can use
                self.shrink(self.mapped_bytes - nbytes)
                raise


def _release(context: CudaContext, base: int, limit: int, chunks: list[tuple[int, int]]) -> None:
    """This memory belongs to no context, so it outlives one that is destroyed."""
    with context if context.is_alive() else contextlib.nullcontext(), allowed_during_capture():
        for address, nbytes in chunks:
            cu.cuMemUnmap(address, nbytes)
        cu.cuMemAddressFree(base, limit)
