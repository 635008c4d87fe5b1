"""Reads the arguments that several of the public calls share."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from glassrt.compiler.target import Target
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.options import BuildOptions
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.support.arguments import PATH, SWITCH, Kind, optional, require
from glassrt.support.errors import BuildError
from glassrt.targets import resolve_target

FILE_OR_BYTES = Kind(PATH.types | bytes | bytearray | memoryview, "a path or an engine's bytes")


def model_feeds(
    samples: Any, source: SourceModel, options: BuildOptions, target: Target
) -> list[Any]:
    """All of the model's inputs. State that a sample leaves out is that before a first run."""
    from glassrt.compiler.calibration.samples import read_samples
    from glassrt.compiler.frontend.declared import input_specs
    from glassrt.compiler.pipeline import import_for

    with_state = import_for(source, options, target).signature if options.state else None
    return read_samples(samples, input_specs(source, options), with_state)


def checked_target(
    name: str,
    device: int,
    cache_dir: str | Path | None,
    progress: bool | None,
    plugins: Any,
    timing_cache: TimingCache | None = None,
) -> Target:
    require(optional(PATH), BuildError, cache_dir=cache_dir)
    require(optional(SWITCH), BuildError, progress=progress)
    here = resolve_target(name, device, cache_dir, progress, timing_cache)
    return dataclasses.replace(here, plugins=PluginSet(plugins))
