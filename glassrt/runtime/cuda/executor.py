"""Runs a plan on a GPU, as cached CUDA graphs, on the caller's arrays where they allow it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.plan.plan import Plan, walk
from glassrt.plan.signature import Sizes, TensorSpec
from glassrt.runtime.commands import Command, StridedCopy
from glassrt.runtime.cuda.arrays import DeviceArray, gather_into, scatter_from
from glassrt.runtime.cuda.contexts import allowed_during_capture
from glassrt.runtime.cuda.device import CudaDevice
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.emit import emit
from glassrt.runtime.cuda.functions import support_functions
from glassrt.runtime.cuda.graphs import Graph, Replayable, replayable
from glassrt.runtime.cuda.memory import spare_bytes
from glassrt.runtime.cuda.pinned import PinnedMemory
from glassrt.runtime.cuda.shortage import giving_back_on_shortage
from glassrt.runtime.cuda.streams import LEGACY_STREAM, StreamSink, is_capturing
from glassrt.runtime.device_arrays import DeviceView
from glassrt.runtime.executor import PlanExecutor, room_for, with_room
from glassrt.runtime.program import LoadedPlan, RunSettings
from glassrt.runtime.state import corner
from glassrt.runtime.streaming.layout import Layout
from glassrt.support import dtypes
from glassrt.support.errors import DeviceError, InputError, OutOfMemoryError

MOST_GRAPHS = 64
_LARGEST_EAGER_ARENA = 1 << 30
_LARGEST_SPARE_ARENA = 128 << 20
_LARGEST_SPARE_STAGING = 16 << 20
_LARGEST_PINNED = 256 << 20  # larger arrays go through the driver's own staging


class _Run:
    """The commands for one set of sizes and addresses, and their graph once it is needed."""

    def __init__(self, commands: list[Command]) -> None:
        self.commands = commands
        self.graph: Replayable | None = None


class CudaExecutor(PlanExecutor):
    device: CudaDevice

    def __init__(self, plan: Plan, loaded: LoadedPlan, number: int, settings: RunSettings) -> None:
        assert isinstance(loaded.device, CudaDevice)
        with loaded.device.current:  # where the kernels are, whatever this thread has
            device = CudaDevice(number)
        super().__init__(plan, loaded, device, settings)
        self._graphs = settings.graphs
        self._annotate = _nvtx_ranges() if settings.nvtx else None
        self._pinned: PinnedMemory | None = None
        self._runs: OrderedDict[Hashable, _Run] = OrderedDict()
        self.streamer.before_moving = self._runs.clear
        if any(step.blocks for step in walk(plan.steps)):
            support_functions(device.current)  # loading is not allowed during a capture
        # So that the first run, or capture, allocates nothing, and a larger shape seldom does.
        self.reserve_arena(
            plan.signature.typical_sizes(), spare_bytes(number, _LARGEST_EAGER_ARENA)
        )
        self.reserve_arena(
            plan.signature.largest_sizes(), spare_bytes(number, _LARGEST_SPARE_ARENA)
        )

    def close(self) -> None:
        self._runs.clear()
        self._pinned = None
        super().close()

    @giving_back_on_shortage
    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        if all(isinstance(array, np.ndarray) for array in inputs):
            return self._run_on_host_arrays(inputs, sizes)
        specs = self.plan.signature.outputs
        with self.device.current:
            results = [
                DeviceArray(self.device.number, s.dtype, s.stored(s.largest_shape_at(sizes)))
                for s in specs
            ]
        self._wait_for(inputs)
        views = [self._on_device(array, position, sizes) for position, array in enumerate(inputs)]
        self.bind(views, [result.view for result in results], sizes)(self.device.stream)
        final = self.result_sizes()
        return [x.trimmed(spec.stored(spec.shape_at(final))) for x, spec in zip(results, specs)]

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        views: list[DeviceView] = [*inputs, *outputs]
        if state := self.plan.signature.state:
            with self.device.current, allowed_during_capture():  # it waits for new memory's zeros
                self._kept.addresses(state.slots(sizes))
        inputs, ahead = self._with_room(inputs, sizes)
        places = ((view.address, view.strides) for view in (*inputs, *outputs))
        key = (self._kept.key, *sizes.values(), *places)
        run = self._cached(key, lambda: self._commands_in_place(inputs, outputs, sizes))

        queued_on = self.device.last_run.queued_on

        def launch(stream: int, keep_alive: object = views) -> None:
            self.last_sizes = sizes
            if ahead:
                self._copy_ahead(ahead, stream)
            if isinstance(run.graph, Graph) and run.graph.launch_if_simple(stream):
                queued_on(stream)
            else:
                self._launch(run, stream)

        return launch

    def wait(self) -> None:
        self.device.last_run.wait()
        with self.device.current:
            check(cu.cuStreamSynchronize(self.device.stream), "running the engine")

    def result_sizes(self) -> Sizes:
        self.wait()
        return super().result_sizes()

    def stage(self, inputs: Sequence[Any], sizes: Sizes, layout: Layout | None = None) -> list[int]:
        self._wait_for(inputs)
        addresses = self.staging_addresses(sizes, layout)
        for spec, array, address in zip(self.plan.signature.inputs, inputs, addresses):
            if isinstance(array, DeviceView):
                room = spec.stored(spec.largest_shape_at(sizes))
                self.device.execute([gather_into(spec.name, address, corner(array, room), room)])
            else:
                self.device.upload(address, with_room(spec, array, sizes))
        return addresses

    def execute(self, sizes: Sizes, addresses: Sequence[int], layout: Layout | None = None) -> None:
        key = self._kept.key, layout and layout.placement, *sizes.values()
        run = self._cached(key, lambda: self.commands(sizes, addresses, layout))
        self._launch(run, self.device.stream)

    def _run_on_host_arrays(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        """Pinned memory mirrors the staging area, so all inputs go in one copy, and all outputs."""
        offsets = self.staging_offsets(sizes)
        if self.streamer.layout(sizes, offsets[-1]):
            return super().run(inputs, sizes)
        specs = self.plan.signature.outputs
        base = self._arenas[1].reserve(offsets[-1])
        *addresses, end = (base + offset for offset in offsets)
        outputs, middle = addresses[len(inputs) :], base + offsets[len(inputs)]
        needed = end - base + 8 * self.words
        if needed > _LARGEST_PINNED:
            return super().run(inputs, sizes)
        self._wait_for(inputs)
        if self._pinned is None or self._pinned.nbytes < needed:
            self._pinned = None  # first, so that both are never held
            with self.device.current:
                self._pinned = self._pin(needed)
        pinned, stream = self._pinned, self.device.stream
        for spec, address, array in zip(self.plan.signature.inputs, addresses, inputs):
            if spec.follows_state:
                room = spec.largest_shape_at(sizes)
                part = corner(array, room)
                corner(pinned.array(address - base, array.dtype, room), part.shape)[...] = part
            else:
                pinned.array(address - base, array.dtype, array.shape)[...] = array

        def fetch(*parts: tuple[int, int, int]) -> None:
            for offset, address, nbytes in (part for part in parts if part[2]):
                check(cu.cuMemcpyDtoHAsync(pinned.address + offset, address, nbytes, stream))
            check(cu.cuStreamSynchronize(stream), "running the engine")

        with self.device.current:
            if middle > base:
                check(cu.cuMemcpyHtoDAsync(base, pinned.address, middle - base, stream))
            self.last_sizes = sizes
            self.execute(sizes, addresses)
            # Where data decides the sizes, the counts come first: the bounds may be far larger.
            counted = any(spec.shape != spec.largest_shape for spec in specs)
            whole = (middle - base, middle, 0 if counted else end - middle)
            fetch((end - base, self.state, 8 * self.words), whole)
            final = self.sizes_after(pinned.array(end - base, dtypes.INT64, (self.words,)))
            results = [
                pinned.array(a - base, s.dtype, s.stored(s.shape_at(final)))
                for s, a in zip(specs, outputs)
            ]
            if counted:
                fetch(*((a - base, a, result.nbytes) for a, result in zip(outputs, results)))
        return [result.copy() for result in results]

    def _pin(self, needed: int) -> PinnedMemory:
        """Allocating takes milliseconds, so a small profile gets all its room at once."""
        largest = self.plan.signature.largest_sizes()
        number, wanted, most = self.device.number, needed, self.staging_offsets(largest)[-1]
        if most <= spare_bytes(number, _LARGEST_SPARE_STAGING) and self.streamer.fits(0, most):
            self.staging_addresses(largest)
            wanted = max(needed, most + 8 * self.words)
        with contextlib.suppress(OutOfMemoryError):  # all above `needed` is room to spare
            return PinnedMemory(number, 1 << (wanted - 1).bit_length())
        return PinnedMemory(number, needed)

    def _on_device(self, array: Any, position: int, sizes: Sizes) -> DeviceView:
        if isinstance(array, DeviceView):
            return array
        array = with_room(self.plan.signature.inputs[position], array, sizes)
        dense, address = np.asarray(array, order="C"), self.staging_addresses(sizes)[position]
        self.device.upload(address, dense)
        return DeviceView(address, dense.dtype, dense.shape, dense.strides, None, None)

    def _with_room(
        self, inputs: Sequence[DeviceView], sizes: Sizes
    ) -> tuple[list[DeviceView], list[StridedCopy]]:
        """An input that grows with the state is copied outside the graph, so that stays valid."""
        views, copies = list(inputs), []
        for position, spec in enumerate(self.plan.signature.inputs):
            if spec.follows_state:
                room = spec.largest_shape_at(sizes)
                views[position] = view = corner(views[position], room)
                if view.shape != room:
                    address = self.staging_addresses(sizes)[position]
                    copies.append(gather_into(spec.name, address, view, room))
                    strides = copies[-1].target_strides
                    views[position] = DeviceView(address, view.dtype, room, strides, None, None)
        return views, copies

    def _copy_ahead(self, copies: Sequence[StridedCopy], stream: int) -> None:
        with self.device.current:
            if is_capturing(stream):
                raise InputError(
                    f'"{copies[0].name}" grows with the state, so for a graph that is replayed '
                    "it must be as long as the state can get"
                )
            emit(copies, StreamSink(self.device.current, stream))

    def _wait_for(self, inputs: Sequence[Any]) -> None:
        """GPU arrays were ordered before the legacy stream, or name a stream of their own."""
        streams = {a.pending_stream or LEGACY_STREAM for a in inputs if isinstance(a, DeviceView)}
        self.device.last_run.wait()
        if streams:
            with self.device.current:
                for stream in streams:
                    cu.cuStreamSynchronize(stream)

    @giving_back_on_shortage
    def _commands_in_place(
        self, inputs: Sequence[DeviceView], outputs: Sequence[DeviceView], sizes: Sizes
    ) -> list[Command]:
        """Arrays that kernels cannot use as they are go through the engine's own buffers."""
        specs = self.plan.signature.inputs + self.plan.signature.outputs
        before: list[Command] = []
        after: list[Command] = []
        addresses = []
        for position, (spec, view) in enumerate(zip(specs, [*inputs, *outputs])):
            is_output = position >= len(inputs)
            if view.suits_kernels and not (is_output and any(map(view.overlaps, inputs))):
                addresses.append(view.address)
                continue
            support_functions(self.device.current)
            addresses.append(self.staging_addresses(sizes)[position])
            if is_output:
                after.append(
                    scatter_from(spec.name, addresses[-1], _written_part(view, spec, sizes))
                )
            else:
                before.append(gather_into(spec.name, addresses[-1], view))
        return before + self.commands(sizes, addresses, self.streamer.layout(sizes, None)) + after

    def _cached(self, key: Hashable, make: Callable[[], list[Command]]) -> _Run:
        if key not in self._runs:
            self._runs[key] = _Run(make())
            if len(self._runs) > MOST_GRAPHS:
                self._runs.popitem(last=False)
        self._runs.move_to_end(key)
        return self._runs[key]

    def _launch(self, run: _Run, stream: int) -> None:
        context = self.device.current
        with context:
            # A graph cannot be launched into a capture, so there the caller's graph gets the steps.
            capturing = is_capturing(stream)
            if self._annotate:  # a range marks a launch by the host, which a graph has only one of
                for command in run.commands:
                    with self._annotate(command.name, domain="glassrt"):
                        emit([command], StreamSink(context, stream))
            elif capturing or not (self._graphs and run.commands):
                emit(run.commands, StreamSink(context, stream))
            else:
                run.graph = run.graph or replayable(context, run.commands)
                run.graph.launch(stream)
            if capturing:
                self.device.last_run.captured()
                self._kept.captured = True
            else:
                self.device.last_run.queued_on(stream)


def _nvtx_ranges() -> Callable[..., Any]:
    try:
        import nvtx
    except ImportError:
        raise DeviceError("NVTX ranges need the nvtx package: pip install nvtx") from None
    return nvtx.annotate


def _written_part(view: DeviceView, spec: TensorSpec, sizes: Sizes) -> DeviceView:
    """The array for a data-dependent result is dense, and may be larger than needed."""
    if spec.shape == spec.largest_shape:
        return view
    count = min(view.size, room_for(spec, sizes) // view.dtype.itemsize)
    return dataclasses.replace(view, shape=(count,), strides=(view.dtype.itemsize,))
