"""Holds an engine against its model, unoptimized and in FP32, or against saved outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from glassrt.compiler import pipeline as compiler
from glassrt.compiler.calibration import simulation
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.calibration.simulation import relative_error
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.passes import simplify
from glassrt.compiler.target import Build
from glassrt.plan.axis_order import as_in_model, as_squeezed
from glassrt.plan.options import BuildOptions
from glassrt.plan.signature import Sizes
from glassrt.runtime.host_arrays import as_numpy
from glassrt.runtime.program import PlanProgram, Program
from glassrt.support.arguments import PATH, require
from glassrt.support.array_files import restore_dtype
from glassrt.support.errors import GlassError, InputError
from glassrt.support.files import explaining
from glassrt.tools.compare import stepping
from glassrt.tools.compare.blame import Culprit, Investigator

# Relative L2 error of an output.
MAX_ERRORS = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.2, "fp8": 0.2}
WEIGHT_ERRORS = {"int8": 5e-2, "fp8": 0.2, "int4": 0.5}


def default_max_error(options: BuildOptions) -> float:
    return max(
        MAX_ERRORS[options.precision], WEIGHT_ERRORS.get(options.precisions.weights or "", 0)
    )


@dataclass
class Comparison:
    max_error: float
    errors: dict[str, float]  # by output; infinite where shapes, NaNs or infinities differ
    culprit: Culprit | None = None
    note: str | None = None  # why a mismatch has no culprit
    _run: tuple[Build, Feed] | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        return all(error <= self.max_error for error in self.errors.values())

    def extract(self, folder: str | os.PathLike[str]) -> Path:
        """Write the culprit's nodes as a model, with their FP32 inputs, into a new subfolder."""
        from glassrt.tools.debugging import isolating, reproducer

        require(PATH, InputError, folder=folder)
        if self.culprit is None or self._run is None:
            raise GlassError("no step went wrong, so there is nothing to extract")
        build, feed = self._run
        in_fp32, options = Build(build.source, BuildOptions(), build.target), build.options
        small, _ = isolating.isolate(in_fp32, feed, self.culprit.nodes)
        precision, small.weight_precision = options.precision_as_given, options.precisions.weights
        again = ["glassrt", "compare", "model.onnx", "--input", "inputs.npz"]
        again += small.precision_flags(precision, "inputs.npz")
        if self.max_error != default_max_error(options):
            again += ["--max-error", str(self.max_error)]
        for info in small.model.graph.output if self.culprit.cause == "overflow" else ():
            if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                again += ["--io-dtype", f"{info.name}=fp16"]  # as the whole engine stored it
        if small.plugin_files:  # a build's checks would drop the format that goes wrong
            again += [*small.plugin_flags, "--no-check-plugins"]
        report = [f'step "{self.culprit.step}": {self.culprit.explanation}', shlex.join(again)]
        with explaining(f"cannot write into {folder}"):
            return reproducer.write(small, report, build.target.name, precision, Path(folder))[0]


def compare_outputs(
    build: Build,
    program: Program | None,
    feed: Feed,
    got: Mapping[str, np.ndarray],
    expected: Mapping[str, Any] | None,
    max_error: float | None,
) -> Comparison:
    """`program` gave `got` for `feed`. It is None if it was specialized for those inputs."""
    limit = default_max_error(build.options) if max_error is None else max_error
    if not limit >= 0:
        raise InputError(f"max_error must be a number from 0 up, not {max_error!r}")
    if expected is not None:
        if not expected:
            raise InputError("there are no expected outputs to compare with")
        answers = {name: _numbers(name, x, got[name].dtype) for name, x in expected.items()}
    else:
        answers = _reference_outputs(build, feed)
    errors = {name: _error(got[name], answers[name]) for name in answers}
    result = Comparison(limit, errors, _run=(build, feed))
    if result.passed:
        return result
    answers = answers if expected is None else _reference_outputs(build, feed)
    if all(_error(got[name], answers[name]) <= limit for name in errors):
        result.note = "the engine matches its model in FP32, so the expected outputs do not"
    else:
        result.culprit, result.note = _investigate(build, program, feed, answers, limit)
    return result


def _numbers(name: str, given: Any, dtype: np.dtype) -> np.ndarray:
    """An expected output, in its own type."""
    with contextlib.suppress(BufferError, TypeError, ValueError, RuntimeError):
        array = restore_dtype(as_numpy(given), dtype)
        if np.can_cast(array.dtype, np.float64, "same_kind"):
            return array
    raise InputError(f'the expected output "{name}" is not an array of real numbers')


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    """Integers count the share of their elements that differ."""
    if got.dtype.kind in "biu" and got.shape == expected.shape:
        return float(np.mean(got != expected)) if got.size else 0.0
    return relative_error(got, expected)


def _reference_outputs(build: Build, feed: Feed) -> dict[str, np.ndarray]:
    options = _with_wide_outputs(build.options, feed)
    tried: list[frozenset[str]] = [frozenset()]
    while True:
        model = simulation.import_for([feed], build.source, options, build.target, tried[-1])
        program = simulation.program_in_fp32(model.graph, model.signature, build.target.emulator)
        try:
            return _outputs_of(program, feed)
        except InputError as error:
            tried.append(model.signature.guess_again(error, tried))


def _with_wide_outputs(options: BuildOptions, feed: Feed) -> BuildOptions:
    """A reference must not overflow in a 16-bit output, as the engine may."""
    kept = {name: dtype for name, dtype in options.io_dtypes.items() if name in feed}
    return dataclasses.replace(options, io_dtypes=kept)


def _outputs_of(program: PreparedSchedule, feed: Feed) -> dict[str, np.ndarray]:
    return {
        spec.name: as_in_model(spec, as_squeezed(spec, x))
        for spec, x in zip(program.signature.outputs, simulation.run(program, feed))
    }


def _investigate(
    build: Build, program: Program | None, feed: Feed, answers: Mapping[str, Any], limit: float
) -> tuple[Culprit | None, str | None]:
    if program is None:
        return None, "an engine that is specialized for its inputs cannot be followed step by step"
    options = build.options
    if options.state:
        return None, "to follow it step by step, build the engine without state"
    model = compiler.import_for(build.source, _with_wide_outputs(options, feed), build.target)
    simplified = simplify(model.graph, dataclasses.replace(options.precisions, default="fp32"))
    reference = simulation.program_in_fp32(simplified, model.signature, build.target.emulator)
    if any(_error(x, answers[name]) > limit for name, x in _outputs_of(reference, feed).items()):
        return None, "the graph's rewrites change the result even in FP32, before any kernel"

    if isinstance(program, PreparedSchedule):
        schedule, steps_for = program.schedule, functools.partial(stepping.cpu_steps, program)
    else:
        assert isinstance(program, PlanProgram)
        graph = compiler.import_for(build.source, options, build.target).graph
        schedule = compiler.plan_schedule(graph, options)
        titles = [step.name.rpartition(" #")[0] for step in program.plan.steps]
        if titles != [group.title for group in schedule.groups]:
            return None, "its steps are not those of a fresh build; build it again, or use the cpu"
        steps_for = functools.partial(stepping.plan_steps, program, schedule)
    investigator = Investigator(schedule, reference, feed, limit)

    def search(inputs: list[np.ndarray], sizes: Sizes) -> Culprit | None:
        with contextlib.closing(steps_for(inputs, sizes)) as steps:
            return investigator.first_culprit(steps)

    culprit = simulation.with_room(search, program.signature, feed)
    return culprit, None if culprit else "each step is right when the steps run one at a time"
