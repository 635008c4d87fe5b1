"""Lets the host learn of a fault without waiting for the GPU, or copying from it."""

from __future__ import annotations

import ctypes

from glassrt.plan.plan import FIRST_FAULT, Fault, Plan
from glassrt.runtime.device import HostMemory
from glassrt.runtime.program import Overflow
from glassrt.support.errors import InputError


def error_for(fault: Fault) -> InputError:
    return Overflow(fault.narrowing) if fault.narrowing else InputError(fault.message)


class Alarm:
    """A word of pinned memory, which kernels write only at a fault. With none, it stays silent."""

    def __init__(self, plan: Plan, memory: HostMemory | None) -> None:
        self._faults, self._memory = plan.faults, memory
        self.address = memory.address if memory else 0
        self._word = ctypes.c_int32.from_address(self.address) if memory else ctypes.c_int32()
        self._word.value = 0

    def is_alive(self) -> bool:
        return self._memory is not None and self._memory.is_alive()

    def take(self) -> InputError | None:
        """The latest fault since the previous call. A lack of room is left to `result_sizes`."""
        status = self._word.value
        if not status:
            return None
        self._word.value = 0
        fault = self._faults[FIRST_FAULT - status]
        return error_for(fault) if fault.capacity is None else None
