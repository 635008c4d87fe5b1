"""Takes an engine's weights and a context's arena from a script's allocator."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable

import glassrt
from glassrt.plan.plan import ALIGNMENT
from glassrt.runtime.device import Allocator
from glassrt.runtime.program import PlanProgram
from glassrt.runtime.target import allocating_with
from glassrt.support.errors import DeviceError, OutOfMemoryError
from glassrt.trt.devices import script_device


class IGpuAllocator:
    """Define `allocate` and `deallocate`, or the two that take a stream."""

    def allocate(self, size: int, alignment: int, flags: int) -> int | None:
        raise NotImplementedError("an allocator has to define allocate or allocate_async")

    def deallocate(self, memory: int) -> bool:
        raise NotImplementedError("an allocator has to define deallocate or deallocate_async")

    def reallocate(self, address: int, alignment: int, new_size: int) -> int | None:
        """Never called."""
        return None

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int | None:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return self.deallocate(memory)


class IGpuAsyncAllocator(IGpuAllocator):
    pass


class ScriptMemory:
    """An IGpuAllocator, as the runtime's Allocator.

    Pools hand out memory in the order of a stream, and ours runs on any stream. So all streams
    finish after an allocation and before a release, as they do for the driver's own.
    """

    def __init__(self, allocator: IGpuAllocator) -> None:
        self._allocator, self._device = allocator, script_device()
        self._waiters: dict[int, Callable[[], None]] = {}

    def allocate(self, nbytes: int) -> int:
        nbytes = max(nbytes, 1)
        refusal = f"the GPU allocator gave no memory for {nbytes:,} bytes"
        try:
            address = int(self._allocator.allocate_async(nbytes, ALIGNMENT, 0, 0) or 0)
        except Exception as error:
            raise OutOfMemoryError(f"{refusal}: {type(error).__name__}: {error}") from error
        if not address:
            raise OutOfMemoryError(refusal)
        if address % ALIGNMENT or not self._device.can_reach(address):
            self._allocator.deallocate_async(address, 0)
            raise DeviceError(
                f"the GPU allocator gave the address {address:#x}, which is not a multiple of "
                f"{ALIGNMENT} in memory that the GPU has"
            )
        self._waiters[address] = wait = self._device.waiter()
        wait()
        return address

    def free(self, address: int) -> None:
        with contextlib.suppress(DeviceError):  # after a fault, nothing is left running
            self._waiters.pop(address)()
        self._allocator.deallocate_async(address, 0)


class ScriptArena:
    """It starts with room for the profile, because it cannot grow in place.

    If it has to grow, it takes a block at least twice the size, and keeps the old one for the
    graphs that use it.
    """

    def __init__(self, memory: Allocator, least_bytes: int) -> None:
        self._memory, self._least_bytes = memory, least_bytes
        self._blocks: list[int] = []
        self.mapped_bytes = self.reserved_bytes = 0
        weakref.finalize(self, _release, memory, self._blocks).atexit = False

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.mapped_bytes or not self._blocks:
            size = max(nbytes, self._least_bytes, 2 * self.mapped_bytes)
            self._blocks.append(self._memory.allocate(size))
            self.mapped_bytes = self.reserved_bytes = size
        return self._blocks[-1]

    def shrink(self, mapped_bytes: int) -> None:
        """The blocks stay until the context is freed."""


def taking_from(allocator: IGpuAllocator | None) -> contextlib.AbstractContextManager[None]:
    """For the engines that are built or loaded meanwhile."""
    return allocating_with(None if allocator is None else ScriptMemory(allocator))


def arena_for(engine: glassrt.Engine) -> ScriptArena | None:
    """For a new context. None if the engine has no allocator, or runs in NumPy."""
    memory, program = engine._programs.target.allocator, engine._programs.general
    if memory is None or engine.target == "cpu":
        return None
    if not isinstance(program, PlanProgram) or program.memory_limit:
        return ScriptArena(memory, 0)
    return ScriptArena(memory, program.plan.arena_layout(program.signature.largest_sizes())[1])


def _release(memory: Allocator, blocks: list[int]) -> None:
    for address in blocks:
        memory.free(address)
