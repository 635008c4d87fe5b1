"""Device memory, pinned memory, address ranges and copies."""

import itertools
import mmap

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.commands import Region
from glassrt.runtime.device import bytes_at
from tests.mock_driver.card import require
from tests.mock_driver.streams import Streams

GRANULE = 2 << 20
_MOST_POISONED = 8 << 20  # the rest of a block costs nothing until it is used
_NO_RESERVE = 0x4000


class Memory(Streams):
    def __init__(self, *args, pinnable_bytes=256 << 20, **card):
        super().__init__(*args, **card)
        self.pinnable_bytes = pinnable_bytes
        self.taken_by_others = 0  # bytes
        self.peak_bytes = 0
        self._buffer_ids = {}

    @property
    def used_bytes(self):
        kinds = ("allocation", "unmapped memory", "closed mapping", "mapping")
        return sum(len(block) for kind in kinds for block in self._held[kind].values())

    @property
    def free_bytes(self):
        return max(0, self.memory_bytes - self.taken_by_others - self.used_bytes)

    @property
    def pinned_bytes(self):
        return sum(map(len, self._held["pinned"].values()))

    def _take(self, nbytes):
        require(nbytes > 0)
        require(nbytes <= self.free_bytes, "OUT_OF_MEMORY")
        self.peak_bytes = max(self.peak_bytes, self.used_bytes + nbytes)

    def _block(self, kind, nbytes):
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        block = np.frombuffer(pages, np.uint8)
        if kind != "reservation":
            block[:_MOST_POISONED] = 0xFF
        self._buffer_ids[block.ctypes.data] = next(self._numbers)
        return self._keep(kind, block.ctypes.data, block)

    def _room(self, address, kinds=("allocation", "mapping", "pinned")):
        """How many bytes can be used from this address on."""
        end = address
        for start, block in sorted(item for kind in kinds for item in self._held[kind].items()):
            adjoins = end == address or start in self._held["mapping"]
            if start <= end < start + len(block) and adjoins:
                end = start + len(block)
        return end - address

    def _memory(self, address, nbytes):
        require(nbytes <= self._room(address), "ILLEGAL_ADDRESS")
        return bytes_at(Region(address, nbytes))

    def cuMemGetInfo(self):
        self._need_context()
        return self.free_bytes, self.memory_bytes

    def cuMemAlloc(self, nbytes):
        self._unsafe_call()
        if nbytes != 1:  # a byte finds room in a page that the context has already
            self._take(nbytes)
        return cu.CUdeviceptr(self._block("allocation", nbytes))

    def cuMemFree(self, address):
        self._wait_to_free()
        self._drop("allocation", address)

    def cuMemHostAlloc(self, nbytes, flags):
        self._unsafe_call()
        require(self.pinned_bytes + nbytes <= self.pinnable_bytes, "OUT_OF_MEMORY")
        return self._block("pinned", nbytes)

    def cuMemHostRegister(self, address, nbytes, flags):
        self._unsafe_call()
        require(not self._room(address), "HOST_MEMORY_ALREADY_REGISTERED")
        require(self.pinned_bytes + nbytes <= self.pinnable_bytes, "OUT_OF_MEMORY")
        self._keep("pinned", address, bytes_at(Region(address, nbytes)))

    def cuMemFreeHost(self, address):
        self._wait_to_free()
        self._drop("pinned", address)

    def cuPointerGetAttribute(self, attribute, address):
        if attribute.name.endswith("BUFFER_ID"):
            return self._witness_id(int(address))
        require(self._room(address))
        on_host = self._room(address, ["pinned"])
        return getattr(cu.CUmemorytype, "CU_MEMORYTYPE_HOST" if on_host else "CU_MEMORYTYPE_DEVICE")

    def _witness_id(self, address):
        """Memory whose id is asked for stays as long as its context, so it counts as no holding."""
        if address in self._held["allocation"]:
            self._held["witness"][address] = self._held["allocation"].pop(address)
            self._owners["witness", address] = self._owners.pop(("allocation", address))
        require(address in self._held["witness"])
        return self._buffer_ids[address]

    def cuMemGetAllocationGranularity(self, kind, option):
        return GRANULE

    def cuMemAddressReserve(self, nbytes, alignment, address, flags):
        require(nbytes and nbytes % GRANULE == 0)
        return cu.CUdeviceptr(self._block("reservation", nbytes))

    def cuMemAddressFree(self, address, nbytes):
        require(len(self._get("reservation", address)) == nbytes)
        require(not any(0 <= start - address < nbytes for start in self._held["mapping"]))
        self._drop("reservation", address)

    def cuMemCreate(self, nbytes, kind, flags):
        require(nbytes % GRANULE == 0)
        self._take(nbytes)
        return self._new("unmapped memory", range(nbytes))

    def cuMemMap(self, address, nbytes, offset, memory, flags):
        require(len(self._get("unmapped memory", memory)) == nbytes)
        require(nbytes <= self._room(address, ["reservation"]) and not self._room(address))
        self._held["closed mapping"][address] = self._held["unmapped memory"].pop(memory)
        bytes_at(Region(address, nbytes))[:_MOST_POISONED] = 0xFF

    def cuMemSetAccess(self, address, nbytes, descriptions, count):
        require(len(self._get("closed mapping", address)) == nbytes)
        self._held["mapping"][address] = self._held["closed mapping"].pop(address)

    def cuMemRelease(self, memory):
        self._held["unmapped memory"].pop(memory, None)

    def cuMemUnmap(self, address, nbytes):
        kind = "mapping" if address in self._held["mapping"] else "closed mapping"
        require(len(self._get(kind, address)) == nbytes)
        self._drop(kind, address)

    def _fill(self, address, byte, nbytes):
        start = int(address)
        require(nbytes <= self._room(start))
        return lambda: self._memory(start, nbytes).fill(byte)

    def _copy(self, target, source, nbytes):
        spans = [(int(target), nbytes), (int(source), nbytes)]
        require(all(nbytes <= self._room(address) for address, _ in spans))
        return lambda: np.copyto(*itertools.starmap(self._memory, spans))

    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        self._queue(stream, self._fill(address, byte, nbytes))

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._queue(stream, self._copy(target, source, nbytes))

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        if self._room(source):
            return self.cuMemcpyDtoDAsync(target, source, nbytes, stream)
        require(nbytes <= self._room(int(target)))
        data = bytes_at(Region(source, nbytes))
        data = data if self._stream(stream).capture else data.copy()  # a graph reads it each time
        self._queue(stream, lambda: np.copyto(self._memory(int(target), nbytes), data))

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        if self._room(target):
            return self.cuMemcpyDtoDAsync(target, source, nbytes, stream)
        self.cuStreamSynchronize(stream)  # into pageable memory, the call waits
        require(nbytes <= self._room(int(source)))
        bytes_at(Region(target, nbytes))[:] = self._memory(int(source), nbytes)

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        copy = self.cuMemcpyDtoHAsync if self._room(int(source)) else self.cuMemcpyHtoDAsync
        copy(target, source, nbytes, stream)
