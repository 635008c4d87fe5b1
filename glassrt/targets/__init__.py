"""The cpu and emulator targets, and the choice between them and a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from glassrt.compiler.target import Target
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.options import BuildOptions
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import PlanProgram, Program
from glassrt.runtime.target import OLDEST_ARCHITECTURE, gpu_architecture
from glassrt.support.errors import BuildError, DeviceError, notice
from glassrt.support.progress import showing
from glassrt.targets.emulator import EmulatorDevice


def resolve_target(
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
    if OLDEST_ARCHITECTURE <= architecture < 80:
        notice(
            f"generated kernels use no tensor cores on sm_{architecture} (Triton uses them "
            "from sm_80 on), so matmul, convolution and attention are several times slower "
            "than this GPU allows"
        )
    folder = Path(cache_dir) if cache_dir else None
    return Target(name, architecture, device, EmulatorDevice, folder, progress, timing_cache)


def compile_program(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
    refuted: frozenset[str] = frozenset(),
) -> Program:
    """Raises SpecializationNeeded if more inputs have to be `fixed`."""
    from glassrt.compiler.lowering.account import History
    from glassrt.compiler.pipeline import cpu_schedule, import_for, make_plan
    from glassrt.ir.origins import noting_removals
    from glassrt.targets.cpu import CpuProgram

    with showing(target.progress):
        if target.name == "cpu":
            model = import_for(source, options, target, fixed, refuted)
            with noting_removals() as removals:
                schedule = cpu_schedule(model.graph, options)
            history = History(model.nodes, removals)
            return CpuProgram(schedule, model.signature, target.emulator, history)
        plan = make_plan(source, options, target, fixed, refuted)
        return PlanProgram(plan, source, target, options.memory_limit)
