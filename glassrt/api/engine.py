"""Building, saving and loading engines."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.api.context import Context
from glassrt.api.program_cache import ProgramCache
from glassrt.api.stateful_context import StatefulContext
from glassrt.compiler.target import Target
from glassrt.container import engine_file
from glassrt.container.old_plans import OLD_FAULTS
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.options import DEFAULT_OPT_LEVEL, BuildOptions, parse_memory_limit
from glassrt.plan.plan import Plan
from glassrt.plan.signature import TensorSpec, check_names
from glassrt.plan.source import SourceModel
from glassrt.plan.wildcards import expand_wildcards
from glassrt.plugins.loading import PluginSet
from glassrt.runtime.program import ArenaSlot, PlanProgram, RunSettings
from glassrt.runtime.streaming.budget import can_fit
from glassrt.support.arguments import BY_NAME, NUMBER, PATH, SWITCH, Kind, optional, require
from glassrt.support.errors import BuildError, EngineFileError, GlassError, InputError, notice
from glassrt.support.progress import showing
from glassrt.targets import resolve_target
from glassrt.tools.describe.plans import describe_tensor
from glassrt.tools.describe.state import describe_state

if TYPE_CHECKING:
    from glassrt.compiler.frontend.model_file import ModelLike
    from glassrt.tools.compare.comparison import Comparison

_FILE_OR_BYTES = Kind(PATH.types | bytes | bytearray | memoryview, "a path or an engine's bytes")


class Engine:
    """A compiled model. Make one with `build` or `load`. Any number of threads may use it."""

    def __init__(self, programs: ProgramCache, metadata: dict[str, Any] | None = None) -> None:
        self.metadata = metadata or {}  # the caller's own JSON-ready data, saved with the engine
        self._programs = programs
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        self._idle: list[Context] = []
        self._closed = False
        self._interface: Any = None  # of a PyTorch model, with its own classes for the results
        self._module_call: Callable[..., Any] | None = None

    @property
    def target(self) -> str:
        return self._programs.target.name

    @property
    def device(self) -> int:
        return self._programs.target.device

    @property
    def inputs(self) -> list[TensorSpec]:
        return self._programs.signature.inputs

    @property
    def outputs(self) -> list[TensorSpec]:
        return self._programs.signature.outputs

    @property
    def shape_inputs(self) -> list[str]:
        """The inputs whose elements are sizes, ranks or axes, which the host reads before a run."""
        return self._programs.shape_inputs

    @property
    def state(self) -> dict[str, str]:
        """The output for each input that stays in a context. Neither is listed above."""
        return dict(self._programs.options.state)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Read-only arrays by ONNX name, as the model has them."""
        from glassrt.compiler.frontend.weights import weights_of

        return weights_of(self._programs.source)

    def refit(self, weights: Mapping[str, Any] | ModelLike, samples: Any = None) -> None:
        """Take new weights: some, by ONNX name, or all, from another file of the same model.

        samples: as for `build`. Ranges and a tolerance are measured on them again. Without them,
            8-bit layers whose ranges may have moved run in FP16.

        Nothing is tuned. If the weights are refused, the engine stays as it was.
        """
        import onnx

        from glassrt.compiler.calibration import refitting
        from glassrt.compiler.frontend.model_file import read_model
        from glassrt.compiler.frontend.weights import with_weights, with_weights_of

        self._require_open()
        old, options = self._programs.source, self._programs.options
        if isinstance(weights, Mapping):
            source = with_weights(old, weights)
        else:
            models = _FILE_OR_BYTES.types | onnx.ModelProto | SourceModel
            require(Kind(models, "a dict of arrays or a model"), InputError, weights=weights)
            with showing(self._programs.target.progress):
                source = with_weights_of(old, read_model(weights))
        if samples is None:
            chosen = refitting.carried_over(options.precisions, old, source)
        else:
            feeds = _feeds(samples, source, options, self._programs.target)
            chosen = refitting.measured_again(source, options, self._programs.target, feeds)
        with showing(self._programs.target.progress):
            self._programs.refit(source, dataclasses.replace(options, precisions=chosen))
        if samples is None and (moved := options.precisions.reaches.keys() - chosen.reaches.keys()):
            notice(
                f"the new weights may have moved the 8-bit ranges of {len(moved)} of the layers. "
                "Those now run in FP16, which is slower; a refit with samples calibrates them again"
            )

    def run(self, inputs: Mapping[str, Any], debug: bool = False) -> dict[str, Any]:
        """Run and wait. Host arrays give NumPy arrays, and GPU arrays give DeviceArrays."""
        self._require_no_state()
        if debug:
            with self.context(debug=True) as debugger:
                return debugger.run(inputs)
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.context()
            # The engine owns this one; a strong reference back would delay freeing its memory.
            context._engine = weakref.proxy(self)  # type: ignore[assignment]
        try:
            return context.run(inputs)
        finally:
            self._idle.append(context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on PyTorch's tensors, in place and on the current stream, as the model was called."""
        self._require_no_state()
        if self._module_call is None:
            from glassrt.api.pytorch.module_call import ModuleCall

            self._module_call = ModuleCall(self, self._interface)
        return self._module_call(args, kwargs)

    def context(
        self,
        graphs: bool = True,
        *,
        share_arena_with: Context | None = None,
        nvtx: bool = False,
        debug: bool = False,
        reproducer_dir: str | Path | None = None,
    ) -> Context:
        """A context of its own lets a thread or a stream run at the same time as others.

        graphs: False launches kernels one by one, instead of as a CUDA graph.
        share_arena_with: a context, of any engine on this device, that never runs at the same time.
        nvtx: launch step by step, each inside an NVTX range.
        debug: run step by step in another process, between guards. A finding is a DebugError.
        reproducer_dir: where a debug run puts its reproducer; by default, the temporary folder.
        """
        self._require_open()
        require(SWITCH, GlassError, graphs=graphs, nvtx=nvtx, debug=debug)
        require(Kind(Context | None, "a Context"), GlassError, share_arena_with=share_arena_with)
        require(optional(PATH), GlassError, reproducer_dir=reproducer_dir)
        slot = ArenaSlot()
        if share_arena_with is not None:
            share_arena_with._require_open()
            other = share_arena_with._engine
            if other._programs.target.memory != self._programs.target.memory:
                raise GlassError("contexts can share an arena only on one device")
            slot = share_arena_with._settings.slot
        folder = Path(reproducer_dir) if reproducer_dir else None
        return self._new_context(RunSettings(graphs, nvtx, slot, bool(debug), folder))

    def _new_context(self, settings: RunSettings) -> Context:
        self._require_open()
        context = (StatefulContext if self.state else Context)(self, settings)
        self._contexts.add(context)
        return context

    def describe(self) -> dict[str, Any]:
        target = self._programs.target
        return {
            "target": target.name,
            "architecture": f"sm_{target.architecture}" if target.architecture else None,
            "precision": self._programs.options.precision,
            "weight_precision": self._programs.options.precisions.weights,
            "raised": dict(self._programs.options.precisions.raised),
            "widened": list(self._programs.options.precisions.widened),
            "error_on_samples": self._programs.options.precisions.error,
            "inputs": list(map(describe_tensor, self.inputs)),
            "outputs": list(map(describe_tensor, self.outputs)),
            "state": describe_state(self._programs.signature),
        } | self._programs.describe()

    def save(self, path: str | os.PathLike[str]) -> None:
        """An existing file is replaced only once the new one is whole."""
        require(PATH, EngineFileError, path=path)
        with showing(self._programs.target.progress):
            engine_file.write(Path(path), self._contents())

    def serialize(self) -> bytes:
        """What `save` would write."""
        with showing(self._programs.target.progress):
            return engine_file.to_bytes(self._contents())

    def close(self) -> None:
        """Free the GPU memory of the engine and of all its contexts."""
        self._closed = True
        for context in list(self._contexts):
            context.close()
        self._programs.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise GlassError("the engine is closed")

    def _require_no_state(self) -> None:
        if self._programs.options.state:
            raise GlassError("this engine has state, which a context keeps: use context().run")

    def _contents(self) -> engine_file.Contents:
        programs, target = self._programs, self._programs.target
        built_for = f"sm_{target.architecture}" if target.architecture else target.name
        compiled = isinstance(programs.general, PlanProgram) and target.architecture
        plan = programs.general.plan if compiled else None  # type: ignore[union-attr]
        used = programs.options.plugins | target.plugins.used
        return engine_file.Contents(
            programs.source,
            dataclasses.replace(programs.options, plugins=used),
            built_for,
            plan,
            self.metadata,
        )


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
    here = _target(target, device, cache_dir, progress, plugins, timing_cache)
    given = here.plugins
    given.check = check_plugins
    if samples is not None:
        given.samples = _feeds(samples, source, options, here)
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
    require(_FILE_OR_BYTES, EngineFileError, path=path)
    require(SWITCH, BuildError, rebuild=rebuild)
    with showing(progress):
        if isinstance(path, bytes | bytearray | memoryview):
            label, stored = "the engine", engine_file.from_bytes(bytes(path))
        else:
            label, stored = str(path), engine_file.read(Path(path))
    wanted = stored.built_for if str(target).lower() == "stored" else target
    here = _target(wanted, device, cache_dir, progress, plugins)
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


def compare(
    engine: Engine,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Any] | None = None,
    max_error: float | None = None,
) -> Comparison:
    """`expected` has some or all of the outputs. `max_error` defaults by the engine's precision."""
    from glassrt.compiler.calibration.samples import read_samples
    from glassrt.tools.compare.comparison import compare_outputs

    require(Kind(Engine, "an Engine"), InputError, engine=engine)
    require(Kind(Mapping | np.ndarray | PATH.types, BY_NAME.description), InputError, inputs=inputs)
    require(optional(BY_NAME), InputError, expected=expected)
    require(optional(NUMBER), InputError, max_error=max_error)
    programs = engine._programs
    if engine.state:
        (feed,) = _feeds([inputs], programs.source, programs.options, programs.target)
    else:
        (feed,) = read_samples([inputs], engine.inputs)
    with engine.context() as context:
        context.reset_state({name: feed[name] for name in engine.state})
        context.seed(0)  # as the reference is
        got = context.run({spec.name: feed[spec.name] for spec in engine.inputs})
        got |= {engine.state[name]: array for name, array in context.state.items()}
    if expected is not None:
        outputs = [TensorSpec(name, x.dtype, x.shape) for name, x in got.items()]
        check_names(outputs, dict.fromkeys(got) | dict(expected), "output")
    general = programs.general if context._last is programs.general else None
    return compare_outputs(programs, general, feed, got, expected, max_error)


def _feeds(samples: Any, source: SourceModel, options: BuildOptions, target: Target) -> list[Any]:
    """All of the model's inputs. State that a sample leaves out is that before a first run."""
    from glassrt.compiler.calibration.samples import read_samples
    from glassrt.compiler.frontend.declared import input_specs
    from glassrt.compiler.pipeline import import_for

    with_state = import_for(source, options, target).signature if options.state else None
    return read_samples(samples, input_specs(source, options), with_state)


def _target(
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
