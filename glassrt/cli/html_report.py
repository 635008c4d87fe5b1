"""Times the steps for glassrt inspect --html and --against."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt.api.engine import Engine
from glassrt.cli.array_arguments import name_inputs, read_inputs
from glassrt.cli.bench import steady_context
from glassrt.cli.random_inputs import complete_shapes, random_array
from glassrt.runtime.target import gpu_architecture
from glassrt.support.array_files import restore_dtype
from glassrt.support.errors import GlassError, InputError, notice
from glassrt.tools.report import Times, report_of

_RUNS = {"cuda": 7, "cpu": 3}


def measured_report(
    engine: Engine, title: str, inputs: Sequence[str] | None, measure: bool, device: int
) -> dict[str, Any]:
    times = Times(f"Times were not measured: {_why_not(engine.target, measure)}.")
    if measure and engine.target in _RUNS:
        times = _measure(engine, inputs, _RUNS[engine.target])
    # Described after the run, which is when an engine that specializes gets its steps.
    return report_of(engine.describe(), title, times, device)


def runs_here(target: str, device: int) -> bool:
    """Whether this machine's GPU is the one that a plan for `target`, such as sm_90, needs."""
    try:
        return target == f"sm_{gpu_architecture(device)}"
    except GlassError:
        return False


def _why_not(target: str, measure: bool) -> str:
    if not measure:
        return "--no-measure was given"
    if target == "emulator":
        return "the emulator's speed says nothing about a GPU's"
    return f"this is a plan for {target}, and it did not run on such a GPU"


def _measure(engine: Engine, arguments: Sequence[str] | None, runs: int) -> Times:
    """At the typical shapes, which the floors and the memory are given for."""
    specs, random = {spec.name: spec for spec in engine.inputs}, np.random.default_rng(0)
    given = name_inputs(read_inputs(arguments), list(specs))
    unranked = [name for name, spec in specs.items() if not spec.has_rank]
    if missing := [name for name in unranked if name not in given]:
        note = f'Times were not measured: the model gives no rank for "{missing[0]}". Use -i.'
        notice(note)
        return Times(note)
    shapes = complete_shapes(engine.inputs, {name: given[name].shape for name in unranked})
    for name, array in given.items():
        if name not in specs:
            raise InputError(f'unknown input "{name}"; the model\'s inputs are {list(specs)}')
        if array.shape != shapes[name]:
            raise InputError(
                f'input "{name}" has shape {list(array.shape)}, but the report is for the typical '
                f"shape, {list(shapes[name])}; give a model and --shape to change that"
            )
    arrays = {name: restore_dtype(array, specs[name].dtype) for name, array in given.items()}
    made_up = [name for name in specs if name not in given]
    try:
        arrays |= {name: random_array(specs[name], shapes[name], random) for name in made_up}
        with steady_context(engine, arrays) as context:
            times = context.time_steps(arrays, runs)
            run = statistics.median(context.time(arrays, runs))
    except InputError as error:
        if not made_up:
            raise
        note = f"Times were not measured: random inputs were refused ({error}). Give some with -i."
        notice(note)
        return Times(note)
    kind = "the given" if not made_up else "partly random" if given else "random"
    note = f"Times are what each step adds to a run: medians of {runs}, on {kind} inputs."
    return Times(note, times, run)
