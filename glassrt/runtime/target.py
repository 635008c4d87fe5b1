"""Where a plan runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from glassrt.plan.plan import KernelStep
from glassrt.runtime.commands import HostCode
from glassrt.runtime.device import Allocator, Device
from glassrt.support.errors import DeviceError

OLDEST_ARCHITECTURE = 70
_OLDEST_DRIVER = 12000  # for cubins from CUDA 12's assembler
_allocator: ContextVar[Allocator | None] = ContextVar("allocator", default=None)


@contextlib.contextmanager
def allocating_with(allocator: Allocator | None) -> Iterator[None]:
    """The engines that this thread builds or loads meanwhile keep their weights in its memory."""
    token = _allocator.set(allocator)
    try:
        yield
    finally:
        _allocator.reset(token)


@dataclass(frozen=True)
class RunTarget:
    name: str  # cuda, cpu, emulator, or sm_NN: a GPU that need not be here
    architecture: int = 0
    device: int = 0
    emulator: type[Device] = Device  # which runs kernels and host code on the host's memory
    allocator: Allocator | None = field(default_factory=_allocator.get, kw_only=True, compare=False)

    def host_code(self, step: KernelStep, code: str) -> HostCode:
        raise NotImplementedError

    @property
    def memory(self) -> str:
        """Whose memory an engine on this target uses."""
        return f"GPU {self.device}" if self.architecture else self.name


def gpu_architecture(device: int) -> int:
    try:
        from glassrt.runtime.cuda.driver import gpu_properties, version_text
    except ImportError:
        raise DeviceError("no GPU can be used without the cuda-bindings package") from None
    gpu = gpu_properties(device)
    if gpu.architecture < OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"the {gpu.name} is sm_{gpu.architecture}; "
            f"GlassRT needs sm_{OLDEST_ARCHITECTURE} or newer"
        )
    if gpu.driver < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version_text(gpu.driver)}, and cannot load "
            "GlassRT's kernels; install driver 525 or newer"
        )
    return gpu.architecture
