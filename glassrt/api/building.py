"""Building an engine from a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassrt.api.arguments import checked_target, model_feeds
from glassrt.api.engine import Engine
from glassrt.api.program_cache import ProgramCache
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.options import DEFAULT_OPT_LEVEL, BuildOptions
from glassrt.plan.wildcards import expand_wildcards
from glassrt.support.arguments import SWITCH, require
from glassrt.support.errors import BuildError
from glassrt.support.progress import showing

if TYPE_CHECKING:
    from glassrt.compiler.frontend.model_file import ModelLike


def build(
    model: ModelLike,
    precision: str = "fp32",
    shapes: Mapping[str, Any] | None = None,
    target: str = "auto",
    *,
    example_inputs: Any = None,
    weight_precision: str | None = None,
    device: int = 0,
    io_dtypes: Mapping[str, Any] | None = None,
    io_layouts: Mapping[str, str] | None = None,
    opt_level: int = DEFAULT_OPT_LEVEL,
    cache_dir: str | Path | None = None,
    progress: bool | None = None,
    force_64bit_indices: bool = False,
    timing_cache: TimingCache | None = None,
    refittable: bool = False,
    plugins: Iterable[Any] | None = None,
    check_plugins: bool = True,
    extra_outputs: Iterable[str] | None = None,
    node_precisions: Mapping[str, str] | None = None,
    samples: Any = None,
    calibration: str | None = None,
    calibration_cache: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    promote: bool = True,
    memory_limit: int | str | None = None,
    tactic_sources: Iterable[str] | str | None = None,
    state: Mapping[str, str] | str | None = None,
) -> Engine:
    """Compile an ONNX model (a path, bytes or a ModelProto), a Module or an ExportedProgram.

    precision: fp32, tf32, fp16, bf16, int8 or fp8.
    shapes: for each input, one shape or (low, opt, high). Other dynamic dims stay unbounded.
        Names may have * and ?.
    target: auto, cuda, cpu, emulator, or sm_80, sm_90... to build with no GPU.
    example_inputs: for a Module, a tuple of its arguments or a dict of them by name.
    weight_precision: int4, int8 or fp8, to round the float weights of matmuls and keep them packed.
    io_dtypes: another float type for named inputs and outputs.
    io_layouts: "channels_last" for named inputs and outputs. Only their strides change.
    opt_level: 0 times nothing; 5 times the most candidates.
    progress: whether to draw a progress bar; by default, on a terminal.
    timing_cache: gives timings, before the cache folder does, and receives those that were used.
    refittable: has no effect, because every engine can be refitted.
    plugins: Plugin objects, Python files and shared libraries.
    check_plugins: False builds without running the plugins, for a debug run to look at them.
    extra_outputs: names of the model's tensors, to have as outputs after its own.
    node_precisions: other precisions for nodes, by name or by a pattern with * and ?.
    samples: typical inputs, as dicts of arrays, .npz files or a folder of them. They show
        the ranges of values, and plugins are checked on them.
    calibration: for int8 and fp8: max, percentile, entropy, or per-token, which needs no samples.
    calibration_cache: a file that keeps what samples showed, and can stand in for them.
    tolerance: the relative error allowed on the samples. Sensitive layers get more bits.
    promote: whether values that outgrow FP16, on the samples or in a run, are kept in FP32.
    memory_limit: GPU bytes for the weights and one context, or a text such as "14GiB". By default,
        what the GPU has free. Large tensors that do not fit are streamed from the host.
    tactic_sources: the libraries that may compete with our kernels: "cublaslt", "cudnn", or an
        empty list. By default, those that are installed.
    state: the inputs that are the last run's outputs, as {input: output}, or "auto" to go by
        their names. They stay in the context.
    """
    from glassrt.compiler.calibration.choice import Request, choose_precisions
    from glassrt.compiler.calibration.samples import PluginSamples
    from glassrt.compiler.frontend.inputs import declared_inputs
    from glassrt.compiler.frontend.model_file import graph_of, read_model
    from glassrt.compiler.frontend.pytorch import is_pytorch_model
    from glassrt.compiler.frontend.state_names import state_pairs

    options = BuildOptions.parse(
        precision,
        shapes,
        io_dtypes,
        opt_level,
        force_64bit_indices,
        io_layouts,
        extra_outputs,
        weight_precision=weight_precision,
        node_precisions=node_precisions,
        memory_limit=memory_limit,
        tactic_sources=tactic_sources,
    )
    require(SWITCH, BuildError, refittable=refittable, check_plugins=check_plugins)
    request = Request((), calibration, calibration_cache, tolerance, promote)
    interface = None
    if is_pytorch_model(model):
        from glassrt.compiler.frontend.pytorch.modules import read_pytorch

        model, profiles, interface = read_pytorch(model, example_inputs, options.shapes)
        options = dataclasses.replace(options, shapes=profiles)
    elif example_inputs is not None:
        raise BuildError(f"example_inputs are for a PyTorch Module, not {type(model).__name__}")
    with showing(progress):
        source = read_model(model)
    names = [declared.name for declared in declared_inputs(graph_of(source))]
    options = dataclasses.replace(options, shapes=expand_wildcards(options.shapes, names))
    outputs = [info.name for info in graph_of(source).output]
    options = dataclasses.replace(options, state=state_pairs(state, names, outputs))
    here = checked_target(target, device, cache_dir, progress, plugins, timing_cache)
    given = here.plugins
    given.check = check_plugins
    if samples is not None:
        given.samples = model_feeds(samples, source, options, here)
    if not isinstance(samples, PluginSamples):
        request.samples = given.samples
    with showing(progress):
        chosen = choose_precisions(source, options, here, request)
    engine = Engine(
        ProgramCache(source, dataclasses.replace(options, precisions=chosen), here, None)
    )
    given.samples = []  # they would not fit what the engine may compile later
    if interface is not None:
        engine._interface, engine.metadata["pytorch"] = interface, interface.to_json()
    return engine
