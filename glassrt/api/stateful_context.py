"""The context of an engine that was built with `state`."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from glassrt.api.context import Binding, Context
from glassrt.api.kept_state import KeptState
from glassrt.plan.signature import Sizes, TensorSpec, check_names
from glassrt.plan.state import DOES_NOT_FIT, State
from glassrt.runtime.device_arrays import DeviceView, address_of
from glassrt.runtime.executor import PlanExecutor
from glassrt.runtime.host_arrays import as_host_array
from glassrt.runtime.program import Executor, OutOfRoom, Program, RunSettings, Shapes
from glassrt.runtime.state import DeviceState, HostState
from glassrt.support import dtypes
from glassrt.support.errors import InputError

if TYPE_CHECKING:
    from glassrt.api.engine import Engine

T = TypeVar("T")


class StatefulContext(Context):
    def __init__(self, engine: Engine, settings: RunSettings) -> None:
        memory = HostState() if settings.debug or engine.target == "cpu" else DeviceState()
        this = weakref.proxy(self)
        self._kept = KeptState(engine._programs.signature.state, memory, lambda: this._wait())
        self._after: list[int] | None = None  # the lengths that the run under way leaves
        self._launched: tuple[Sequence[Any], Sizes] | None = None
        super().__init__(engine, dataclasses.replace(settings, state=memory))

    @property
    def state(self) -> dict[str, np.ndarray]:
        self._require_open()
        return self._kept.contents()

    def reset_state(self, values: Mapping[str, Any] | None = None) -> None:
        self._require_open()
        if not values:
            self._kept.reset()
            return
        signature = self._engine._programs.signature
        specs = [TensorSpec(x.input, x.dtype, x.shape) for x in self._state.tensors]
        check_names(specs, values, "state tensor")
        arrays = {
            x.name: as_host_array(values[x.name], x.name, dtypes.compute_type(x.dtype))
            for x in specs
        }
        self._kept.fill(self._state, arrays, signature.typical_sizes() | self._kept.rooms)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = super().run(inputs)
        if self._kept.memory.commits:
            self._kept.lengths = self._after
        return results

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Binding:
        """One array, as both an input and its paired output, is used in place of that state."""
        self._split(inputs, outputs)
        return Binding(self, inputs, outputs)

    def result_shapes(self) -> Shapes:
        try:
            return super().result_shapes()
        except InputError as error:
            self._kept.lengths = None
            if DOES_NOT_FIT not in str(error) or self._last is None or self._launched is None:
                raise
            try:  # the host can tell more than the kernel
                self._kept.admit(self._last.signature, *self._launched)
            except OutOfRoom as shortage:
                raise self._explain(self._last, shortage) from None
            raise

    def time(self, inputs: Mapping[str, Any], runs: int = 100) -> list[float]:
        with self._kept.memory.without_commits():
            return super().time(inputs, runs)

    def time_steps(self, inputs: Mapping[str, Any], runs: int = 10) -> dict[str, float]:
        with self._kept.memory.without_commits():
            return super().time_steps(inputs, runs)

    def close(self) -> None:
        super().close()
        self._kept.memory, self._launched = HostState(), None

    @property
    def _state(self) -> State:
        general = self._engine._programs.general
        assert general is not None
        return general.signature.state

    def _wait(self) -> None:
        for executor in self._executors.values():
            if isinstance(executor, PlanExecutor):
                executor.wait()

    def _accept(self, inputs: Mapping[str, Any], in_place: bool) -> dict[str, Any]:
        for name in self._engine.state.keys() & (inputs if isinstance(inputs, Mapping) else ()):
            raise InputError(
                f'"{name}" is state, which the context keeps; leave it out, or set it with '
                "reset_state(values)"
            )
        return super()._accept(inputs, in_place)

    def _resolve(self, *arguments: Any) -> tuple[Program, Sizes]:
        program, sizes = super()._resolve(*arguments)
        first = {symbol.key: symbol.hint for symbol in program.signature.state.capacities}
        return program, sizes | first | self._kept.rooms

    def _grow(self, program: Program, shortage: OutOfRoom) -> None:
        super()._grow(program, shortage)
        if any(symbol.key == shortage.capacity for symbol in self._state.capacities):
            self._kept.rooms[shortage.capacity] = self._capacities[program, shortage.capacity]

    def _retrying(
        self, inputs: Mapping[str, Any], action: Callable[[Executor, list[Any], Sizes], T]
    ) -> T:
        def admitted(executor: Executor, arrays: list[Any], sizes: Sizes) -> T:
            assert self._last is not None
            self._after = self._kept.admit(self._last.signature, arrays, sizes)
            self._kept.lengths = None  # until the run is known to have ended well
            return action(executor, arrays, sizes)

        was_in_use = self._kept.in_use
        try:
            return super()._retrying(inputs, admitted)
        except InputError:
            self._kept.in_use = was_in_use
            raise

    def _launcher(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> tuple[Program, Callable[[int], None]]:
        kept, rooms = self._kept, dict(self._kept.rooms)
        given, results, own = self._split(inputs, outputs)
        arrays = self._accept(given, in_place=True)
        program, sizes = self._resolve_arrays(arrays)
        signature, views = program.signature, list(arrays.values())
        slots = signature.state.slots(sizes)
        borrowed = {
            position: self._borrowed(TensorSpec(tensor.input, *slot), own[tensor.input], outputs)
            for position, (tensor, slot) in enumerate(zip(signature.state.tensors, slots))
            if tensor.input in own
        }
        with kept.memory.borrowing(borrowed):
            queue = self._bind_arrays(program, arrays, results, sizes)
        # The device checks all but the size of an input that is shorter than the state's room.
        short = any(
            spec.follows_state and any(np.less(view.shape, spec.largest_shape_at(sizes)))
            for spec, view in zip(signature.inputs, views)
        )
        counts = short or isinstance(kept.memory, HostState) or self._engine.target == "emulator"
        grown: list[Callable[[int], None]] = []

        def launch(stream: int) -> None:
            if rooms != kept.rooms:
                grown[:] = grown or [self._launcher(inputs, outputs)[1]]
                return grown[0](stream)
            after = None
            if counts:
                try:
                    after = kept.admit(signature, views, sizes)
                except OutOfRoom as shortage:
                    self._grow(program, shortage)
                    return launch(stream)
            else:
                kept.settle(slots)
                kept.unwatched = True
            kept.lengths, self._launched = None, (views, sizes)
            if borrowed:
                with kept.memory.borrowing(borrowed):
                    queue(stream)
            else:
                queue(stream)
            kept.lengths = after

        return program, launch

    def _split(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The ordinary inputs and outputs, and the caller's own state."""
        pairs = self._engine.state
        if not isinstance(inputs, Mapping) or not isinstance(outputs, Mapping):
            raise InputError("the inputs and the outputs must be dicts keyed by name")
        for old, new in pairs.items():
            if (old in inputs) != (new in outputs):
                raise InputError(f'give one array for both "{old}" and "{new}", or leave both out')
        given = {name: x for name, x in inputs.items() if name not in pairs}
        results = {name: x for name, x in outputs.items() if name not in pairs.values()}
        check_names(self._engine.inputs, given, "input")
        check_names(self._engine.outputs, results, "output")
        return given, results, {name: x for name, x in inputs.items() if name in pairs}

    def _borrowed(self, spec: TensorSpec, given: Any, outputs: Mapping[str, Any]) -> Any:
        paired = self._engine.state[spec.name]
        array, other = (self._array(spec, x, in_place=True) for x in (given, outputs[paired]))
        if _place_of(array) != _place_of(other):
            raise InputError(f'"{spec.name}" and "{paired}" are state, so they must be one array')
        if isinstance(array, DeviceView):
            usable = array.suits_kernels
        else:
            usable = array.flags.c_contiguous and array.flags.writeable
        if array.shape != spec.shape or not usable:
            raise InputError(
                f'the array for the state "{spec.name}" must be dense, aligned and writable, with '
                f"the shape {list(spec.shape)}"
            )
        if isinstance(array, DeviceView) and self._settings.debug:
            raise InputError(
                f'a debug context keeps its state on the host; leave out "{spec.name}"'
            )
        return array


def _place_of(array: np.ndarray | DeviceView) -> tuple[Any, ...]:
    return address_of(array), array.shape, array.strides
