"""The emulator target: the real plan and kernels, in Triton's interpreter, on host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt.plan.plan import ALIGNMENT, Kernel
from glassrt.runtime.commands import (
    Branch,
    CallHost,
    Clear,
    Command,
    Copy,
    Launch,
    Loop,
    Placed,
    Region,
    SlabWork,
    Streamed,
    Window,
)
from glassrt.runtime.device import Device, bytes_at, drive_from_host
from glassrt.support.dtypes import DType
from glassrt.support.errors import DeviceError

_POISON = 0xFF  # NaN in every float type, and -1 in every integer type


def _aligned_block(nbytes: int) -> np.ndarray:
    block = np.full(nbytes + ALIGNMENT, _POISON, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :]


class _Arena:
    def __init__(self) -> None:
        self._block = _aligned_block(0)
        self.reserved_bytes = 0

    def reserve(self, nbytes: int) -> int:
        self.reserved_bytes = max(self.reserved_bytes, nbytes)
        if nbytes > self._block.size:
            self._block = _aligned_block(nbytes)
        self._block[:] = _POISON
        return self._block.ctypes.data


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        self._block = _aligned_block(nbytes)
        self.address, self.nbytes = self._block.ctypes.data, nbytes

    def is_alive(self) -> bool:
        return True


def _launch(command: Launch) -> None:
    arguments, skipped = [], []
    for argument in command.arguments:
        given: Any = argument.buffer if isinstance(argument, Placed) else argument
        skipped.append(given.part.address - given.address if isinstance(given, Window) else 0)
        if isinstance(given, Region | Window):
            region = given.part if isinstance(given, Window) else given
            given = bytes_at(region)
            given.flags.writeable = region not in command.read_only
        if isinstance(argument, Placed):
            given = given, argument.offset, argument.shape, argument.strides
        arguments.append(given)
    command.function.run(command.name, command.grid, arguments, skipped)


class EmulatorDevice(Device):
    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}

    def allocate(self, nbytes: int) -> int:
        block = _aligned_block(nbytes)
        self._memory[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        self._memory.pop(address, None)

    def new_arena(self) -> _Arena:
        return _Arena()

    def pin(self, nbytes: int) -> _HostMemory:
        return _HostMemory(nbytes)

    def upload(self, address: int, array: np.ndarray) -> None:
        bytes_at(Region(address, array.nbytes))[:] = np.frombuffer(array.tobytes(), np.uint8)

    def download(self, address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        region = Region(address, math.prod(shape) * dtype.itemsize)
        return bytes_at(region).copy().view(dtype).reshape(shape)

    def fill(self, region: Region, byte: int) -> None:
        bytes_at(region)[:] = byte

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def load(self, kernel: Kernel) -> Any:
        try:
            from glassrt.targets.interpreter import InterpretedKernel
        except ImportError:
            raise DeviceError("the emulator needs Triton: pip install triton") from None
        return InterpretedKernel(kernel)

    def unload(self, function: Any) -> None:
        pass

    def _stream(self, slabs: list[SlabWork]) -> None:
        """Fetches come as early, and flushes as late, as they may on a GPU."""
        self.execute([copy for slab in slabs[:1] for copy in slab.fetch])
        for position, slab in enumerate(slabs):
            self.execute([copy for later in slabs[position + 1 :][:1] for copy in later.fetch])
            self.execute([*slab.carry, slab.launch])
            self.execute(slabs[position - 1].flush if position else [])
        self.execute(slabs[-1].flush)

    def execute(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Launch):
                _launch(command)
            elif isinstance(command, Streamed):
                self._stream(command.slabs)
            elif isinstance(command, CallHost):
                command.call(0)
            elif isinstance(command, Copy):
                self.copy(command.target.address, *command.source)
            elif isinstance(command, Clear):
                self.fill(command.region, 0)
            else:
                assert isinstance(command, Branch | Loop)
                drive_from_host(command, self.download, self.execute)
            for region in command.frees:
                self.fill(region, _POISON)
