"""Where an engine is built for and runs."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from glassrt.container.timing_cache import TimingCache
from glassrt.plugins.loading import PluginSet
from glassrt.support.errors import BuildError, DeviceError, notice

_OLDEST_ARCHITECTURE = 70
_OLDEST_DRIVER = 12000  # for cubins from CUDA 12's assembler


@dataclass(frozen=True)
class Target:
    name: str  # cuda, cpu, emulator, or sm_NN: a GPU that need not be here
    architecture: int = 0
    device: int = 0
    # For any building that this target has to do.
    cache_folder: Path | None = None
    progress: bool | None = None
    timing_cache: TimingCache | None = None
    plugins: PluginSet = field(default_factory=PluginSet, compare=False)

    @property
    def memory(self) -> str:
        """Whose memory an engine on this target uses."""
        return f"GPU {self.device}" if self.architecture else self.name

    @classmethod
    def resolve(
        cls,
        name: str,
        device: int = 0,
        cache_dir: str | Path | None = None,
        progress: bool | None = None,
        timing_cache: TimingCache | None = None,
    ) -> Target:
        name = str(name).lower()
        architecture = 0
        if not isinstance(device, int) or device < 0:
            raise BuildError(f"device must be a GPU's number, not {device!r}")
        if not isinstance(timing_cache, TimingCache | None):
            raise BuildError(f"timing_cache must be a TimingCache, not {type(timing_cache)}")
        if name in ("auto", "cuda"):
            try:
                architecture, name = gpu_architecture(device), "cuda"
            except DeviceError as error:
                if name == "cuda" or device != 0:
                    raise
                notice(f"using the CPU: {error}")
                name = "cpu"
        elif match := re.fullmatch(r"sm_?(\d{2,3})a?", name):
            architecture, name = int(match[1]), f"sm_{match[1]}"
        elif name not in ("cpu", "emulator"):
            raise BuildError(f"unknown target {name!r}; choose auto, cuda, cpu, emulator or sm_NN")
        if _OLDEST_ARCHITECTURE <= architecture < 80:
            notice(
                f"generated kernels use no tensor cores on sm_{architecture} (Triton uses them "
                "from sm_80 on), so matmul, convolution and attention are several times slower "
                "than this GPU allows"
            )
        folder = Path(cache_dir) if cache_dir else None
        return cls(name, architecture, device, folder, progress, timing_cache)


def gpu_architecture(device: int) -> int:
    try:
        from glassrt.runtime.cuda.driver import gpu_properties, version_text
    except ImportError:
        raise DeviceError("no GPU can be used without the cuda-bindings package") from None
    gpu = gpu_properties(device)
    if gpu.architecture < _OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"the {gpu.name} is sm_{gpu.architecture}; "
            f"GlassRT needs sm_{_OLDEST_ARCHITECTURE} or newer"
        )
    if gpu.driver < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version_text(gpu.driver)}, and cannot load "
            "GlassRT's kernels; install driver 580 or newer"
        )
    return gpu.architecture
