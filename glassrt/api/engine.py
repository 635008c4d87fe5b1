"""An engine: a compiled model, with its weights."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.api.arguments import FILE_OR_BYTES, model_feeds
from glassrt.api.context import Context
from glassrt.api.program_cache import ProgramCache
from glassrt.api.stateful_context import StatefulContext
from glassrt.container import engine_file
from glassrt.plan.signature import TensorSpec
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import ArenaSlot, PlanProgram, RunSettings
from glassrt.support.arguments import PATH, SWITCH, Kind, optional, require
from glassrt.support.errors import EngineFileError, GlassError, InputError, notice
from glassrt.support.progress import showing
from glassrt.tools.describe.plans import describe_tensor
from glassrt.tools.describe.state import describe_state

if TYPE_CHECKING:
    from glassrt.compiler.frontend.model_file import ModelLike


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
            models = FILE_OR_BYTES.types | onnx.ModelProto | SourceModel
            require(Kind(models, "a dict of arrays or a model"), InputError, weights=weights)
            with showing(self._programs.target.progress):
                source = with_weights_of(old, read_model(weights))
        if samples is None:
            chosen = refitting.carried_over(options.precisions, old, source)
        else:
            feeds = model_feeds(samples, source, options, self._programs.target)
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
