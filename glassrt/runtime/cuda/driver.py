"""Calls into the CUDA driver, with failures as DeviceErrors."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from glassrt.runtime.device import KernelFault
from glassrt.support.errors import DeviceError, OutOfMemoryError

# An illegal address, a timeout, an assertion, and the other ways in which a kernel dies.
KERNEL_FAULTS = frozenset([700, 702, 710, *range(714, 720), 721])
_OUT_OF_MEMORY = 2
_NO_DEVICE = 100
# An invalid image, none for this GPU, invalid PTX, and PTX that is too new.
_REFUSED_CODE = frozenset([200, 209, 218, 222])
_CUDA_13 = 13000
_CUDA_13_ELF = 8  # the ABI version of its cubins. CUDA 12 has that one only from sm_100 on
_TIMING_DRIVER = 12080  # cuda-bindings 13 knows only the cuEventElapsedTime that came with it
CANNOT_TIME = (
    "timing needs NVIDIA driver 570 (CUDA 12.8) or newer, or else cuda-bindings 12: "
    "pip install 'cuda-bindings<13'"
)


def check(returned: tuple[Any, ...], doing: str = "") -> Any:
    """What a cuda-bindings call gave after its status."""
    if returned[0]:
        status = cu.CUresult(returned[0])
        name = status.name.removeprefix("CUDA_ERROR_").lower().replace("_", " ")
        message = f"CUDA error {int(status)} ({name})"
        if doing:
            message += f" while {doing}"
        if int(status) == _OUT_OF_MEMORY:
            raise OutOfMemoryError(message + what_is_free())
        if int(status) in _REFUSED_CODE and (found := driver_version()) < _CUDA_13:
            message += (
                f"; the driver is for CUDA {version_text(found)}, and this kernel may need "
                "NVIDIA driver 580 (CUDA 13.0) or newer"
            )
        raise (KernelFault if int(status) in KERNEL_FAULTS else DeviceError)(message)
    return returned[1] if len(returned) == 2 else returned[1:]


def with_edge_data(name: str) -> Any:
    """The form of a graph's call that takes edge data. Only CUDA 13 gives it the plain name."""
    return getattr(cu, f"{name}_v2" if cu.CUDA_VERSION < _CUDA_13 else name)


def is_too_new(cubin: bytes, number: int) -> bool:
    """Whether it shows that CUDA 13 assembled it, while the driver is for CUDA 12."""
    gpu = gpu_properties(number)
    return gpu.driver < _CUDA_13 and gpu.architecture < 100 and cubin[8:9] >= bytes([_CUDA_13_ELF])


def driver_version() -> int:
    return int(check(cu.cuDriverGetVersion()))


def version_text(driver: int) -> str:
    return f"{driver // 1000}.{driver % 1000 // 10}"


def what_is_free() -> str:
    """On the current context's GPU. With no context, the driver does not say."""
    failed, *found = cu.cuMemGetInfo()
    return "" if failed else f"; the GPU has {found[0]:,} of its {found[1]:,} bytes free"


@dataclass(frozen=True)
class GpuProperties:
    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int
    memory_bytes: int
    l2_bytes: int
    driver: int


@functools.cache
def gpu_properties(number: int) -> GpuProperties:
    try:
        check(started := cu.cuInit(0))
    except DeviceError as error:
        absent = started[0] == _NO_DEVICE
        cause = "no NVIDIA GPU was found" if absent else "the NVIDIA driver could not start"
        raise DeviceError(f"{cause}: {error}") from None
    except Exception:  # cuda-bindings has raised several kinds for a missing libcuda
        raise DeviceError("no NVIDIA driver was found") from None
    count = check(cu.cuDeviceGetCount())
    if number >= count:
        raise DeviceError(f"there is no GPU {number}; this machine shows {count}")
    device = check(cu.cuDeviceGet(number))

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(key, device)))

    return GpuProperties(
        check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        int(check(cu.cuDeviceTotalMem(device))),
        attribute("L2_CACHE_SIZE"),
        driver_version(),
    )


def has_conditional_nodes(number: int) -> bool:
    return gpu_properties(number).driver >= 12040


def has_programmatic_edges() -> bool:
    return driver_version() >= 12030


def can_time() -> bool:
    return cu.CUDA_VERSION < _CUDA_13 or driver_version() >= _TIMING_DRIVER


def milliseconds_between(start: Any, end: Any) -> float:
    if not can_time():
        raise DeviceError(CANNOT_TIME)
    return check(cu.cuEventElapsedTime(start, end))
