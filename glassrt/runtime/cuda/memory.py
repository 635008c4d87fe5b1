"""How much memory a GPU has room for."""

from __future__ import annotations

from cuda.bindings import driver as cu

from glassrt.runtime.cuda.contexts import allowed_during_capture, current
from glassrt.runtime.cuda.driver import check, gpu_properties, what_is_free
from glassrt.support.errors import OutOfMemoryError


def require_capacity(number: int, nbytes: int) -> None:
    """For sizes that come from inputs, and may be more than the driver's arguments can hold."""
    if nbytes > gpu_properties(number).memory_bytes:
        with current(number):
            raise OutOfMemoryError(
                f"out of memory: these shapes need {nbytes:,} bytes{what_is_free()}"
            )


def spare_bytes(number: int, most: int) -> int:
    """How much may be taken ahead of need, without starving what is needed."""
    return min(most, free_memory(number) // 4)


def free_memory(number: int) -> int:
    with current(number), allowed_during_capture():
        return int(check(cu.cuMemGetInfo())[0])
