"""What a build is given: a model, its options, and a target with the means to build for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from glassrt.container.timing_cache import TimingCache
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import KernelStep
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.runtime.commands import HostCode
from glassrt.runtime.target import RunTarget


@dataclass(frozen=True)
class Target(RunTarget):
    cache_folder: Path | None = None
    progress: bool | None = None
    timing_cache: TimingCache | None = None
    plugins: PluginSet = field(default_factory=PluginSet, compare=False)

    def host_code(self, step: KernelStep, code: str) -> HostCode:
        return self.plugins.host_code(step, code)


@dataclass(eq=False)
class Build:
    source: SourceModel
    options: BuildOptions
    target: Target
