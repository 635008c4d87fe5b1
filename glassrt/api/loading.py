"""Opening a saved engine, and rebuilding it where that is needed."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from glassrt.api.arguments import FILE_OR_BYTES, checked_target
from glassrt.api.engine import Engine
from glassrt.api.program_cache import ProgramCache
from glassrt.compiler.target import Target
from glassrt.container import engine_file
from glassrt.container.old_plans import OLD_FAULTS
from glassrt.plan.options import BuildOptions, parse_memory_limit
from glassrt.plan.plan import Plan
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import PlanProgram
from glassrt.runtime.streaming.budget import can_fit
from glassrt.support.arguments import SWITCH, require
from glassrt.support.errors import BuildError, EngineFileError, GlassError, notice
from glassrt.support.progress import showing


def load(
    path: str | os.PathLike[str] | bytes,
    target: str = "auto",
    rebuild: bool = True,
    *,
    device: int = 0,
    cache_dir: str | Path | None = None,
    progress: bool | None = None,
    plugins: Iterable[Any] | None = None,
    memory_limit: int | str | None = None,
) -> Engine:
    """Open a saved engine. If it was built for something else, it is rebuilt with a notice.

    path: a file, or the bytes of `serialize`.
    target: as for `build`, or "stored" for whatever the file was built for.
    plugins: needed for those that are shared libraries, and for all if the engine is rebuilt.
    memory_limit: as for `build`, in place of the one that the engine was built with.
    """
    require(FILE_OR_BYTES, EngineFileError, path=path)
    require(SWITCH, BuildError, rebuild=rebuild)
    with showing(progress):
        if isinstance(path, bytes | bytearray | memoryview):
            label, stored = "the engine", engine_file.from_bytes(bytes(path))
        else:
            label, stored = str(path), engine_file.read(Path(path))
    wanted = stored.built_for if str(target).lower() == "stored" else target
    here = checked_target(wanted, device, cache_dir, progress, plugins)
    needed = f"sm_{here.architecture}" if here.architecture else here.name
    reason = stored.stale or (
        None if needed == stored.built_for else f"was built for {stored.built_for}"
    )
    limit = parse_memory_limit(memory_limit) or stored.options.memory_limit
    options = dataclasses.replace(stored.options, memory_limit=limit)
    if limit and rebuild and stored.plan and not stored.options.memory_limit and not reason:
        reason = None if can_fit(stored.plan, limit) else "was built without a memory limit"
    if stored.plan and here.name == "cuda" and not reason:
        from glassrt.runtime.cuda.driver import is_too_new

        if any(is_too_new(kernel.cubin, device) for kernel in stored.plan.kernels):
            reason = "has kernels for CUDA 13, which this driver cannot load"
    if reason and not rebuild:
        raise EngineFileError(f"{label} {reason}, and running it on {needed} needs rebuild=True")
    if reason:
        here.plugins.require(stored.options.plugins, f"rebuilding it for {needed} needs that")
        notice(f"{label} {reason}; rebuilding it for {needed}")
    plan = None if reason else stored.plan
    if plan and plan.outdated and rebuild:
        with showing(progress):
            plan = _renewed(plan, stored.source, options, here, label)
    elif plan and plan.outdated:
        notice(f"{label} {OLD_FAULTS}. Load it with rebuild=True, and save it again")
    with showing(progress):
        ready = PlanProgram(plan, stored.source, here, limit) if plan else None
    for library in here.plugins.tensorrt_libraries if ready else ():
        notice(f"{library}: built for TensorRT's C++ ABI, and the engine does not need it")
    programs = ProgramCache(stored.source, options, here, ready)
    programs.may_rebuild = bool(rebuild)
    return Engine(programs, stored.metadata)


def _renewed(
    plan: Plan, source: SourceModel, options: BuildOptions, target: Target, label: str
) -> Plan:
    """With this release's kernels and the old plan's tactics."""
    try:
        from glassrt.compiler.pipeline import replan

        target.plugins.require(options.plugins, "rebuilding it needs that")
        plan = replan(source, options, target, plan)
    except (ImportError, GlassError) as error:
        notice(f"{label} {OLD_FAULTS}. It cannot be rebuilt here: {error}")
    else:
        notice(f"{label} is from an earlier release, so it was rebuilt; save it to keep that")
    return plan
