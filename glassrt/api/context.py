"""A context runs an engine: it has its own arena and CUDA graphs, and shares the weights."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from glassrt.plan.axis_order import as_in_model, as_squeezed, as_stored
from glassrt.plan.options import as_shape
from glassrt.plan.signature import TOO_LARGE_TO_INDEX, Sizes, TensorSpec, check_names
from glassrt.runtime.alarm import Alarm
from glassrt.runtime.device import Device
from glassrt.runtime.device_arrays import DeviceView, is_device_array, view_of
from glassrt.runtime.executor import PlanExecutor
from glassrt.runtime.generator import Generator
from glassrt.runtime.host_arrays import as_host_array
from glassrt.runtime.program import Executor, OutOfRoom, Overflow, Program, RunSettings, Shapes
from glassrt.support.errors import BuildError, GlassError, InputError

if TYPE_CHECKING:
    from glassrt.api.engine import Engine

T = TypeVar("T")
_LARGEST_CAPACITY = 1 << 36


def _all_stored(specs: Sequence[TensorSpec], arrays: Iterable[Any]) -> list[Any]:
    """Executors see each array with its axes in the order of the engine's memory."""
    return list(map(as_stored, specs, arrays))


class Binding:
    """Checked inputs and outputs, ready to launch. It keeps the arrays alive."""

    def __init__(
        self, context: Context, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> None:
        self._context = context
        self._programs = context._engine._programs
        self._arrays = dict(inputs), dict(outputs)
        self._prepare()

    def launch(self, stream: int = 0) -> None:
        """Queue a run on the stream, and return at once."""
        self._context._require_open()
        if self._generation != self._programs.generation:
            self._prepare()
        self._context._last = self._program
        try:
            self._launch(stream)
        except OutOfRoom as shortage:
            raise self._context._explain(self._program, shortage) from None

    def _prepare(self) -> None:
        self._program, self._launch = self._context._launcher(*self._arrays)
        self._generation = self._programs.generation


class Context:
    """For one thread at a time. Runs of one context must not overlap: they share its arena."""

    def __init__(self, engine: Engine, settings: RunSettings) -> None:
        self._engine = engine
        self._settings = dataclasses.replace(settings, generator=Generator())
        self._executors: dict[Program, Executor] = {}
        self._capacities: dict[tuple[Program, str], int] = {}
        self._last: Program | None = None
        self._indexable: tuple[Program, Sizes] | None = None  # the last that was found to be so
        self._bound: weakref.WeakSet[Program] = weakref.WeakSet()
        self._alarms: list[Alarm] = []  # the executors', if the settings ask for them
        self._closed = False
        if engine._programs.general is not None:
            self._executor(engine._programs.general)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run and wait. Host arrays give NumPy arrays, and GPU arrays give DeviceArrays."""
        results = self._retrying(
            inputs, lambda executor, arrays, sizes: executor.run(arrays, sizes)
        )
        assert self._last is not None
        return {
            spec.name: as_in_model(spec, as_squeezed(spec, x))
            for spec, x in zip(self._last.signature.outputs, results)
        }

    def output_shapes(
        self, input_shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any] | None = None
    ) -> Shapes:
        """Upper bounds where data decides. `values` has any inputs whose elements are sizes."""

        def read(name: str) -> np.ndarray:
            if name not in (values or {}):
                raise InputError(
                    f'the output shapes depend on the elements of "{name}"; pass values='
                )
            dtype = next(spec.dtype for spec in self._engine.inputs if spec.name == name)
            return as_host_array((values or {})[name], name, dtype)

        check_names(self._engine.inputs, input_shapes, "input")
        try:
            shapes = {name: as_shape(name, given) for name, given in input_shapes.items()}
        except BuildError as error:
            raise InputError(str(error)) from None
        program, sizes = self._resolve(shapes, read)
        return {spec.name: spec.largest_shape_at(sizes) for spec in program.signature.outputs}

    def result_shapes(self) -> Shapes:
        """The outputs' true shapes. Waits for the last run, and raises the fault if it had one."""
        if self._last is None:
            raise InputError("nothing has been run yet")
        try:
            sizes = self._executor(self._last).result_sizes()
        except OutOfRoom as shortage:
            raise self._explain(self._last, shortage) from None
        return {s.name: s.without_squeezed(s.shape_at(sizes)) for s in self._last.signature.outputs}

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Binding:
        """Check the arrays once. The elements of inputs that are sizes are read now."""
        check_names(self._engine.inputs, inputs, "input")
        check_names(self._engine.outputs, outputs, "output")
        return Binding(self, inputs, outputs)

    def enqueue(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int = 0
    ) -> None:
        """Queue a run on the stream, and return at once."""
        self.bind(inputs, outputs).launch(stream)

    def time(self, inputs: Mapping[str, Any], runs: int = 100) -> list[float]:
        """Microseconds that each of several runs takes on the device, copies left out."""
        self.run(inputs)
        return self._retrying(inputs, lambda executor, *call: executor.time(*call, runs))

    def time_steps(self, inputs: Mapping[str, Any], runs: int = 10) -> dict[str, float]:
        """Median microseconds that each top-level step adds to a run."""
        self.run(inputs)
        return self._retrying(inputs, lambda executor, *call: executor.time_steps(*call, runs))

    def seed(self, seed: int) -> None:
        """Restart the model's random numbers. The same seed gives the same series of runs."""
        self._require_open()
        if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 1 << 64:
            raise InputError(f"the seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        self._settings.generator.restart(int(seed), self._any_device())

    @property
    def state(self) -> dict[str, np.ndarray]:
        """Copies of the state's tensors, by input name. There are none before the first run."""
        return {}

    def reset_state(self, values: Mapping[str, Any] | None = None) -> None:
        """Start over: with no state, or with all its tensors as `state` gave them."""
        check_names([], values or {}, "state tensor")

    def close(self) -> None:
        self._closed = True
        while self._executors:
            self._executors.popitem()[1].close()
        self._alarms = []
        self._settings = RunSettings()  # lets go of the arena

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise GlassError("the context, or its engine, is closed")

    def _any_device(self) -> Device | None:
        executors = self._executors.values()
        return next((x.device for x in executors if isinstance(x, PlanExecutor)), None)

    def _launcher(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> tuple[Program, Callable[[int], None]]:
        arrays = self._accept(inputs, in_place=True)
        program, sizes = self._resolve_arrays(arrays)
        return program, self._bind_arrays(program, arrays, outputs, sizes)

    def _bind_arrays(
        self, program: Program, arrays: dict[str, Any], outputs: Mapping[str, Any], sizes: Sizes
    ) -> Callable[[int], None]:
        results = [
            self._output(spec, outputs[spec.name], sizes) for spec in program.signature.outputs
        ]
        self._bound.add(program)
        return self._executor(program).bind(
            _all_stored(program.signature.inputs, arrays.values()),
            _all_stored(program.signature.outputs, results),
            sizes,
        )

    def _executor(self, program: Program) -> Executor:
        self._require_open()
        if program not in self._executors:
            self._executors = {p: e for p, e in self._executors.items() if self._may_run(p)}
            self._executors[program] = self._new_executor(program)
            alarms = (x.alarm for x in self._executors.values() if isinstance(x, PlanExecutor))
            self._alarms = [alarm for alarm in alarms if alarm.address]
        return self._executors[program]

    def _may_run(self, program: Program) -> bool:
        """A graph that the caller captured still runs the program from before a widening."""
        programs = self._engine._programs
        return program in programs or (program in programs.outgrown and program in self._bound)

    def _new_executor(self, program: Any) -> Executor:
        if not self._settings.debug:
            return program.executor(self._settings)
        if self._engine.target == "cpu":
            from glassrt.tools.debugging.cpu_run import CpuDebugger

            return CpuDebugger(program, self._engine._programs, self._settings)
        from glassrt.tools.debugging.plan_run import PlanDebugger

        return PlanDebugger(program, self._engine._programs, self._settings)

    def _retrying(
        self, inputs: Mapping[str, Any], action: Callable[[Executor, list[Any], Sizes], T]
    ) -> T:
        arrays = self._accept(inputs, in_place=False)
        overflows = 0
        tried: list[frozenset[str]] = [frozenset()]
        while True:
            self._last, sizes = self._resolve_arrays(arrays, tried[-1])
            try:
                return action(
                    self._executor(self._last),
                    _all_stored(self._last.signature.inputs, arrays.values()),
                    sizes,
                )
            except OutOfRoom as shortage:
                self._grow(self._last, shortage)
            except Overflow as overflow:
                self._engine._programs.widen(self._last, overflow.narrowing, overflows)
                overflows += 1
            except InputError as error:
                tried.append(self._last.signature.guess_again(error, tried))
            if self._last.signature.is_random:
                self._settings.generator.take_back_run(self._any_device())

    def _grow(self, program: Program, shortage: OutOfRoom) -> None:
        if shortage.needed > _LARGEST_CAPACITY:
            raise InputError(f"the data asks for a dim of {shortage.needed}")
        self._capacities[program, shortage.capacity] = 1 << (shortage.needed - 1).bit_length()

    def _explain(self, program: Program, shortage: OutOfRoom) -> InputError:
        self._grow(program, shortage)
        return InputError(
            f"a size that the data decides reached {shortage.needed}, more than it had room for. "
            "The context has made room: ask for output_shapes, and enqueue again."
        )

    def _accept(self, inputs: Mapping[str, Any], in_place: bool) -> dict[str, Any]:
        self._require_open()
        check_names(self._engine.inputs, inputs, "input")
        return {s.name: self._array(s, inputs[s.name], in_place) for s in self._engine.inputs}

    def _array(self, spec: TensorSpec, given: Any, in_place: bool) -> np.ndarray | DeviceView:
        on_gpu = self._engine.target not in ("cpu", "emulator")
        if is_device_array(given):
            if not on_gpu:
                raise InputError(
                    f'"{spec.name}" is on a GPU, but the target is {self._engine.target}'
                )
            array: Any = view_of(given, spec.name, None if in_place else 0)
            if array.device not in (None, self._engine.device):
                raise InputError(
                    f'"{spec.name}" is on GPU {array.device}, not {self._engine.device}'
                )
        elif not in_place:
            return as_host_array(given, spec.name, spec.dtype)
        elif on_gpu or not isinstance(given, np.ndarray):
            kind = "GPU array" if on_gpu else "NumPy array"
            raise InputError(f'"{spec.name}" must be a {kind} here; `run` takes any array')
        else:
            array = given
        if array.dtype != spec.dtype:
            raise InputError(f'"{spec.name}" is {array.dtype}, but the engine has {spec.dtype}')
        return array

    def _output(self, spec: TensorSpec, given: Any, sizes: Sizes) -> np.ndarray | DeviceView:
        array, shape = self._array(spec, given, in_place=True), spec.largest_shape_at(sizes)
        if spec.shape == spec.largest_shape:
            fits = array.shape == shape
        else:  # the result is written densely from the start
            dense = array.contiguous if isinstance(array, DeviceView) else array.flags.c_contiguous
            fits = dense and array.size >= math.prod(shape)
        if not fits:
            raise InputError(
                f'output "{spec.name}" needs shape {list(shape)}, not {list(array.shape)}'
            )
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InputError(f'the array for output "{spec.name}" is read-only')
        return array

    def _resolve_arrays(
        self, arrays: dict[str, Any], refuted: frozenset[str] = frozenset()
    ) -> tuple[Program, Sizes]:
        def read(name: str) -> np.ndarray:
            if isinstance(arrays[name], np.ndarray):
                return arrays[name]
            # Reading the GPU's copy would mean a wait, which a capture does not allow.
            if (known := getattr(arrays[name].owner, "_host_copy", None)) is not None:
                return known
            from glassrt.runtime.cuda.arrays import to_host

            # The caller may be writing it on any stream.
            return to_host(arrays[name], self._engine.device, wait_for_all=True)

        return self._resolve({name: array.shape for name, array in arrays.items()}, read, refuted)

    def _resolve(
        self,
        shapes: Shapes,
        read: Callable[[str], np.ndarray],
        refuted: frozenset[str] = frozenset(),
    ) -> tuple[Program, Sizes]:
        program, sizes = self._engine._programs.select(shapes, read, refuted)
        for capacity in program.signature.capacities:
            (symbol,) = capacity.symbols
            sizes[symbol.key] = self._capacities.get((program, symbol.key), symbol.hint)
        if program.signature.index_limits and self._indexable != (program, sizes):
            if not program.signature.can_index(sizes):
                return self._resolve(shapes, read, refuted | {TOO_LARGE_TO_INDEX})
            self._indexable = program, dict(sizes)
        return program, sizes
