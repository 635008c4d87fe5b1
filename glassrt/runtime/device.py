"""What running a plan needs from a GPU, or from the emulator that stands in for one."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from glassrt.plan.plan import Kernel
from glassrt.runtime.commands import Branch, Command, Loop, Region
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import DeviceError


class KernelFault(DeviceError):
    """A kernel did something that it must not. On a GPU, that ends the process's use of it."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause}\nTo find the node, the tensor and the source line, run again with "
            "--debug (debug=True in Python)."
        )


class EmulatedFault(KernelFault):
    """What a kernel did, to the tensor at `address` if there was one, at a line of its source."""

    verb = ""
    address: int | None = None
    element = 0
    kernel: Kernel
    line: int | None = None


class Arena(Protocol):
    """Its memory is freed with its last reference."""

    reserved_bytes: int  # the most that was asked for

    def reserve(self, nbytes: int) -> int:
        """The address of at least this much memory."""


class Allocator(Protocol):
    """A device, or a caller's pool of that device's memory."""

    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None: ...


class HostMemory(Protocol):
    """Kernels and copies can reach it. It is freed with its last reference."""

    address: int
    nbytes: int

    def is_alive(self) -> bool:
        """A caller may reset the GPU, which takes the memory with it."""


class Device:
    """Its calls happen in order. `download` and `execute` return when the work is done."""

    def allocate(self, nbytes: int) -> int:
        raise NotImplementedError

    def free(self, address: int) -> None:
        raise NotImplementedError

    def new_arena(self) -> Arena:
        raise NotImplementedError

    def pin(self, nbytes: int) -> HostMemory:
        raise NotImplementedError

    def free_bytes(self) -> int:
        return sys.maxsize

    def upload(self, address: int, array: np.ndarray) -> None:
        raise NotImplementedError

    def download(self, address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        raise NotImplementedError

    def fill(self, region: Region, byte: int) -> None:
        raise NotImplementedError

    def copy(self, target: int, source: int, nbytes: int) -> None:
        raise NotImplementedError

    def load(self, kernel: Kernel) -> Any:
        raise NotImplementedError

    def unload(self, function: Any) -> None:
        raise NotImplementedError

    def execute(self, commands: Sequence[Command]) -> None:
        raise NotImplementedError

    def wait_for_all_streams(self) -> None:
        """For work that others have queued too."""

    def close(self) -> None:
        """Release what the device object itself holds."""

    def time(self, commands: Sequence[Command], runs: int, cold: bool) -> list[float]:
        """Microseconds for each of several runs. `cold` empties the cache before each."""
        return wall_times(lambda: self.execute(commands), runs)


def bytes_at(region: Region) -> np.ndarray:
    """A view of host memory."""
    memory = (ctypes.c_ubyte * region.nbytes).from_address(region.address)
    return np.frombuffer(memoryview(memory), np.uint8)


def wall_times(work: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def drive_from_host(
    command: Branch | Loop,
    download: Callable[[int, DType, Sequence[int]], np.ndarray],
    run: Callable[[Sequence[Command]], None],
) -> None:
    """Run a branch or a loop by reading its condition back each time."""
    while not download(command.status, dtypes.INT64, ()):
        holds = download(command.condition, dtypes.UINT8, ())
        if isinstance(command, Branch):
            run(command.if_true if holds else command.if_false)
        elif holds:
            run(command.body)
            continue
        return
