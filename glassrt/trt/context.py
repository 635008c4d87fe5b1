"""Runs an engine on raw addresses."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.api.context import Context
from glassrt.runtime.alarm import Alarm
from glassrt.runtime.program import ArenaSlot, RunSettings, Shapes
from glassrt.support.errors import GlassError, InputError
from glassrt.trt.allocators import arena_for
from glassrt.trt.basics import Dims, PointsToRelease8, Scoped
from glassrt.trt.debug_tensors import DebugTensors
from glassrt.trt.devices import device_of
from glassrt.trt.interfaces import IOutputAllocator, IProfiler
from glassrt.trt.logs import ILogger, fail
from glassrt.trt.prepared import Prepared, element_strides, is_counted
from glassrt.trt.profiles import is_within
from glassrt.trt.recording import Recording

if TYPE_CHECKING:
    from glassrt.trt.engine import ICudaEngine

_MOST_KEPT = 64
_ALIGNMENT = 512
_LARGEST_SHAPE_TENSOR = 64


class IExecutionContext(DebugTensors, Recording, PointsToRelease8, Scoped):
    # These have no effect.
    debug_sync = False
    device_memory = 0
    nvtx_verbosity = None
    persistent_cache_limit = 0
    temporary_allocator = None

    def __init__(self, engine: ICudaEngine) -> None:
        super().__init__()
        self.engine = engine
        self.name = engine.name
        self.profiler: IProfiler | None = None
        self.enqueue_emits_profile = True
        self._logger = engine._logger
        settings = RunSettings(slot=ArenaSlot(arena_for(engine.glassrt_engine)), alarm=True)
        self._context = engine.glassrt_engine._new_context(settings)
        self._device = device_of(engine.glassrt_engine)
        weakref.finalize(self, _log_last_faults, self._context, self._logger)
        self._addresses = dict.fromkeys(engine._specs, 0)
        self._allocators: dict[str, IOutputAllocator] = {}
        self._prepared: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._captured: set[Prepared] = set()  # the script's graphs read their copies of values
        self._input_consumed = 0
        self._bounds: OrderedDict[Hashable, Shapes] = OrderedDict()
        self._last: Prepared | None = None
        self._ready: Prepared | None = None  # the last, while launching it is all there is to do
        programs = engine.glassrt_engine._programs
        unknown = programs.general is None  # its signature has only what the model declares
        self._counted = {n for n, spec in engine._outputs.items() if unknown or is_counted(spec)}
        self._decided_by_shapes = (
            set() if engine._shape_inputs else engine._outputs.keys() - self._counted
        )
        self._can_run_out_of_room = unknown or bool(programs.signature.capacities)
        # TensorRT takes more inputs for shape tensors than we do, and has those on the host.
        self._maybe_on_host = [
            spec.name
            for spec in engine._inputs.values()
            if spec.name in engine._shape_inputs or (spec.dtype.kind == "i" and len(spec.shape) < 2)
        ]
        self._select(0)

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        if not self.engine._has_profile(profile_index, self._logger):
            return False
        if profile_index != self._profile:
            self._select(profile_index)
        return True

    def set_input_shape(self, name: str, shape: Iterable[int]) -> bool:
        shape = tuple(shape)
        if self._shapes.get(name) == shape:
            return True
        if not self.engine._has_input(name, self._logger):
            return False
        sizes, dims = Dims(shape), self.engine._inputs[name].shape
        limits = self.engine._profiles[self._profile]["shapes"].get(name)
        if limits and not is_within(sizes, limits):
            takes = f"profile {self._profile} takes {limits[0]} to {limits[2]}"
            return fail(self._logger, f'"{name}" cannot have shape {list(sizes)}: {takes}')
        fits = all(n == dim if isinstance(dim, int) else n >= 0 for n, dim in zip(sizes, dims))
        if not fits or (len(sizes) != len(dims) and self.engine._inputs[name].has_rank):
            takes = f"the engine takes {list(dims)}"
            return fail(self._logger, f'"{name}" cannot have shape {list(sizes)}: {takes}')
        self._shapes[name] = tuple(sizes)
        self._ready = self._last = None
        return True

    def get_tensor_shape(self, name: str) -> Dims | None:
        """A size that the data decides is -1 until a run, which this then waits for."""
        if name in self._shapes:
            return Dims(self._shapes[name])
        if self._last is not None and name in self._decided_by_shapes:
            return Dims(self._last.shapes[name])
        declared = self.engine.get_tensor_shape(name)
        if name not in self.engine._outputs or self._unset():
            return declared
        try:
            if name in self._counted and self._last is not None:
                return Dims(self._context.result_shapes()[name])
            bounds = self._output_bounds(self._host_values(0))[name]
        except GlassError as error:
            fail(self._logger, error)
            return declared
        spec = self.engine._outputs[name]
        known = [a == b for a, b in zip(spec.shape, spec.largest_shape)]
        if all(known):
            return Dims(bounds)
        return Dims(size if is_known else -1 for size, is_known in zip(bounds, known))

    def get_tensor_strides(self, name: str) -> Dims | None:
        shape = self.get_tensor_shape(name)
        return None if shape is None else Dims(element_strides(self.engine._specs[name], shape))

    def get_max_output_size(self, name: str) -> int:
        try:
            if name not in self.engine._outputs:
                raise InputError(f'"{name}" is not one of the outputs {list(self.engine._outputs)}')
            return self._nbytes(name, self._output_bounds(self._host_values(0)))
        except GlassError as error:
            fail(self._logger, error)
            return -1

    def infer_shapes(self) -> list[str]:
        """The inputs that the outputs' shapes still wait for."""
        return self._unset()

    @property
    def all_binding_shapes_specified(self) -> bool:
        return len(self._shapes) == len(self.engine._inputs)

    @property
    def all_shape_inputs_specified(self) -> bool:
        return self.engine._shape_inputs.isdisjoint(self._unset())

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        address = 0 if memory is None else int(memory)
        if self._addresses.get(name) != address:
            if name not in self.engine._names:
                return fail(
                    self._logger,
                    f'there is no tensor "{name}"; the engine has {self.engine._names}',
                )
            self._addresses[name] = address
            self._ready = None
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses[name] if self.engine._spec(name, self._logger) else 0

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if name not in self.engine._outputs:
            outputs = list(self.engine._outputs)
            return fail(self._logger, f'"{name}" is not one of the outputs {outputs}')
        if output_allocator is None:
            self._allocators.pop(name, None)
        else:
            self._allocators[name] = output_allocator
        self._ready = None
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    def set_input_consumed_event(self, event: Any) -> bool:
        """It is recorded at the end of each run."""
        self._input_consumed = int(event or 0)
        return True

    def get_input_consumed_event(self) -> int:
        return self._input_consumed

    def set_aux_streams(self, aux_streams: Sequence[Any]) -> None:
        """No effect: a context uses one stream."""

    def set_device_memory(self, memory: Any, size: int) -> None:
        """No effect: the context has memory of its own."""

    def update_device_memory_size_for_shapes(self) -> int:
        return self.engine.device_memory_size

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return self._take(bindings) and self.execute_async_v3(0) and self._finish()

    def execute_async_v3(self, stream_handle: Any) -> bool:
        stream = 0 if stream_handle is None else int(stream_handle)
        try:
            if self._ready is None:
                self._run(stream)
            else:
                self._ready.launch(stream)
            if self._input_consumed and self._device.is_gpu:
                with self._device.activated():
                    self._device.record(self._input_consumed, stream)
        except GlassError as error:
            return fail(self._logger, error)
        self._log_earlier_faults()
        return self.profiler is None or not self.enqueue_emits_profile or self.report_to_profiler()

    def report_to_profiler(self) -> bool:
        if self.profiler is None or self._last is None:
            return fail(self._logger, "reporting needs a profiler, and a run with these shapes")
        if not self._finish():
            return False
        try:
            microseconds = self._last.step_times
        except GlassError as error:
            return fail(self._logger, error)
        for name, time in microseconds.items():
            self.profiler.report_layer_time(name, time / 1e3)
        return True

    def _take(self, bindings: Sequence[Any]) -> bool:
        names, bindings = self.engine._names, list(bindings)
        if len(bindings) != len(names):
            return fail(self._logger, f"{len(bindings)} bindings were given for {names}")
        return all(map(self.set_tensor_address, names, bindings))

    def _finish(self) -> bool:
        try:
            self._context.result_shapes()
        except GlassError as error:
            return fail(self._logger, error)
        self._log_earlier_faults()
        return True

    def _log_earlier_faults(self) -> None:
        """Of runs that the script waited for by itself. They do not count against this call."""
        for alarm in self._context._alarms:
            _log_fault(alarm, self._logger)

    def _select(self, profile: int) -> None:
        self._profile = profile
        self._shapes: Shapes = {
            name: tuple(Dims(spec.shape))
            for name, spec in self.engine._inputs.items()
            if all(isinstance(dim, int) for dim in spec.shape)
        }
        self._given_values: dict[str, np.ndarray] = {}
        self._ready = self._last = None

    def _unset(self) -> list[str]:
        def lacks_values(name: str) -> bool:
            given = self._addresses[name] or name in self._given_values
            return name in self.engine._shape_inputs and not given

        return [n for n in self.engine._inputs if n not in self._shapes or lacks_values(n)]

    def _host_values(self, stream: int) -> dict[str, np.ndarray]:
        """The inputs that are read anew for each run: sizes, and whatever lies on the host."""
        if (self._maybe_on_host or not self.all_binding_shapes_specified) and self._unset():
            raise InputError(f"the shapes or values of {self._unset()} have not been set")
        values = dict(self._given_values)
        for name in self._maybe_on_host:
            address, shape = self._addresses[name], self._shapes[name]
            if name in values or not address:
                continue
            small = math.prod(shape) <= _LARGEST_SHAPE_TENSOR
            if name in self.engine._shape_inputs or (small and not self._device.can_reach(address)):
                dtype = self.engine._inputs[name].dtype
                values[name] = self._device.read(address, dtype, shape, stream)
        for name, limits in self.engine._profiles[self._profile]["values"].items():
            if name in values and not is_within(given := values[name].ravel().tolist(), limits):
                takes = f"profile {self._profile} takes {limits[0]} to {limits[2]}"
                raise InputError(f'"{name}" cannot have the values {given}: {takes}')
        return values

    def _key(self, values: dict[str, np.ndarray]) -> Hashable:
        return *self._shapes.items(), *((name, x.tobytes()) for name, x in values.items())

    def _output_bounds(self, values: dict[str, np.ndarray]) -> Shapes:
        key = self._key(values)
        if key not in self._bounds:
            with self._device.beside_capture():
                _keep(self._bounds, key, self._context.output_shapes(self._shapes, values))
        return self._bounds[key]

    def _nbytes(self, name: str, shapes: Shapes) -> int:
        return math.prod(shapes[name]) * self.engine._outputs[name].dtype.itemsize

    def _run(self, stream: int) -> None:
        values = self._host_values(stream)
        bounds = self._output_bounds(values)
        for name, allocator in self._allocators.items():
            self._allocate(name, allocator, max(1, self._nbytes(name, bounds)), stream)
        with self._device.beside_capture():
            self._last = self._prepare(values, bounds, stream)

        # As in TensorRT, the host waits where it has to learn a size that the data decides.
        waits = self._can_run_out_of_room or not self._counted.isdisjoint(self._allocators)
        waits |= self._is_listening and not self._counted.isdisjoint(self._debugged)
        try:
            self._last.launch(stream)
            shapes = (
                self._context.result_shapes()
                if waits and not self._device.is_capturing(stream)
                else bounds
            )
        except InputError as error:
            if not self._made_room(error, values, bounds):
                raise
            return self._run(stream)
        for name, allocator in self._allocators.items():
            allocator.notify_shape(name, Dims(shapes[name]))
        if self._is_listening:
            self._tell_listener(shapes | self._shapes, values, stream)
        elif not (values or waits or self._allocators):
            self._ready = self._last

    def _prepare(self, values: dict[str, np.ndarray], bounds: Shapes, stream: int) -> Prepared:
        for name in self.engine._hidden:
            self._make_debug_room(name, self._nbytes(name, bounds))
        key = self._key(values), *self._addresses.values()
        if key not in self._prepared:
            shapes = bounds | self._shapes
            prepared = Prepared(self._context, self.engine, shapes, self._addresses, values, stream)
            _keep(self._prepared, key, prepared)
        self._prepared.move_to_end(key)
        if values and self._device.is_capturing(stream):
            self._captured.add(self._prepared[key])
        return self._prepared[key]

    def _allocate(self, name: str, allocator: IOutputAllocator, nbytes: int, stream: int) -> None:
        request = name, self._addresses[name], nbytes, _ALIGNMENT
        memory = allocator.reallocate_output_async(*request, stream)
        if memory is None or not int(memory):
            raise InputError(f'the output allocator gave no memory for "{name}" ({nbytes} bytes)')
        self._addresses[name] = int(memory)

    def _made_room(self, error: InputError, values: dict[str, np.ndarray], old: Shapes) -> bool:
        """Whether the run failed for want of room, which the next one will have."""
        if "has made room" not in str(error):
            return False
        self._bounds.clear()
        self._prepared.clear()
        self._last = None
        new = self._output_bounds(values)
        scripts = self._counted - {*self._allocators, *self.engine._hidden}
        outgrown = [name for name in scripts if new[name] != old[name]]
        if outgrown:
            self._addresses |= dict.fromkeys(outgrown, 0)  # the next run would write past them
            raise InputError(
                f"the data needs more room for {outgrown}: set their addresses to buffers of "
                "get_max_output_size bytes and run again, or set an output allocator"
            ) from None
        return True


def _log_fault(alarm: Alarm, logger: ILogger) -> None:
    if error := alarm.take():
        fail(logger, f"the outputs of a run that was queued earlier are wrong: {error}")


def _log_last_faults(context: Context, logger: ILogger) -> None:
    for alarm in context._alarms:
        if alarm.is_alive():
            _log_fault(alarm, logger)


def _keep(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > _MOST_KEPT:
        cache.popitem(last=False)
