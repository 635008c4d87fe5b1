"""The memory that holds a context's state. It belongs to no program, so it outlives a rebuild."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt.plan.plan import aligned
from glassrt.plan.state import Slot, State
from glassrt.runtime.commands import Region
from glassrt.runtime.device import Arena, Device
from glassrt.runtime.device_arrays import DeviceView, address_of


class StateMemory(ABC):
    """It starts as zeros. Its contents keep their meaning only while the slots stay the same."""

    def __init__(self) -> None:
        self.borrowed: Mapping[int, Any] = {}  # the caller's arrays, in place of some slots
        self.commits = True
        self.captured = False  # whether a graph of the caller's depends on its layout

    @contextlib.contextmanager
    def borrowing(self, arrays: Mapping[int, Any]) -> Iterator[None]:
        self.borrowed = arrays
        try:
            yield
        finally:
            self.borrowed = {}

    @contextlib.contextmanager
    def without_commits(self) -> Iterator[None]:
        before, self.commits = self.commits, False
        try:
            yield
        finally:
            self.commits = before

    def lengths(self, state: State, slots: Sequence[Slot]) -> list[int]:
        return [int(self.read(slots, n)) for n in range(len(state.tensors), len(slots))]

    def contents(self, state: State, slots: Sequence[Slot]) -> dict[str, np.ndarray]:
        """Copies, as the model's inputs would be."""
        lengths, found = self.lengths(state, slots), {}
        for position, tensor in enumerate(state.tensors):
            length = None if tensor.length is None else lengths[tensor.length]
            shape = tensor.with_length(slots[position].shape, length)
            found[tensor.input] = corner(self.read(slots, position), shape).copy()
        return found

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def read(self, slots: Sequence[Slot], position: int) -> np.ndarray: ...

    @abstractmethod
    def write(self, slots: Sequence[Slot], position: int, array: np.ndarray) -> None:
        """The array has the slot's type and shape."""


class HostState(StateMemory):
    """For the cpu target and for debug runs."""

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[tuple[int, Slot], np.ndarray] = {}

    def arrays(self, slots: Sequence[Slot]) -> list[np.ndarray]:
        return [
            self.borrowed[n] if n in self.borrowed else self._array(n, slot)
            for n, slot in enumerate(slots)
        ]

    def clear(self) -> None:
        self._arrays.clear()

    def read(self, slots: Sequence[Slot], position: int) -> np.ndarray:
        return self._array(position, slots[position]).copy()

    def write(self, slots: Sequence[Slot], position: int, array: np.ndarray) -> None:
        self._array(position, slots[position])[...] = array

    def _array(self, position: int, slot: Slot) -> np.ndarray:
        if (position, slot) not in self._arrays:
            self._arrays[position, slot] = np.zeros(slot.shape, slot.dtype)
        return self._arrays[position, slot]


class DeviceState(StateMemory):
    """It lies in an arena, whose addresses stay valid for CUDA graphs when it grows."""

    def __init__(self) -> None:
        super().__init__()
        self.device: Device  # that of the newest executor
        self._arena: Arena | None = None
        self._used = Region(0, 0)

    @property
    def key(self) -> Hashable:
        """All that commands depend on, besides the sizes."""
        return self.commits, *((n, address_of(x)) for n, x in self.borrowed.items())

    def addresses(self, slots: Sequence[Slot]) -> list[int]:
        # From the last slot up, so that the lengths never move, and borrowed tensors need no room.
        nbytes = [aligned(math.prod(shape) * dtype.itemsize) for dtype, shape in slots]
        ends = list(itertools.accumulate(reversed(nbytes)))[::-1]
        self._reserve(max((end for n, end in enumerate(ends) if n not in self.borrowed), default=0))
        return [
            address_of(self.borrowed[n]) if n in self.borrowed else self._used.address + end - size
            for n, (end, size) in enumerate(zip(ends, nbytes))
        ]

    def clear(self) -> None:
        self._zero(self._used)

    def read(self, slots: Sequence[Slot], position: int) -> np.ndarray:
        return self.device.download(self.addresses(slots)[position], *slots[position])

    def write(self, slots: Sequence[Slot], position: int, array: np.ndarray) -> None:
        self.device.upload(self.addresses(slots)[position], array)
        self.device.execute([])

    def _reserve(self, nbytes: int) -> None:
        old = self._used
        if nbytes > old.nbytes:
            self._arena = self._arena or self.device.new_arena()
            self._used = Region(self._arena.reserve(nbytes), nbytes)
            kept = old.nbytes if self._used.address == old.address else 0  # the emulator's moves
            self._zero(Region(self._used.address + kept, nbytes - kept))

    def _zero(self, region: Region) -> None:
        if region.nbytes:
            self.device.fill(region, 0)
            self.device.execute([])


def corner(array: Any, shape: Sequence[int]) -> Any:
    """The part of a host array or a DeviceView that lies inside the shape."""
    if isinstance(array, DeviceView):
        return dataclasses.replace(array, shape=tuple(map(min, array.shape, shape)))
    return array[(*map(slice, shape), ...)]


def resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut, or filled up with zeros, on each axis."""
    if array.shape == shape:
        return array
    result, part = np.zeros(shape, array.dtype), corner(array, shape)
    corner(result, part.shape)[...] = part
    return result
