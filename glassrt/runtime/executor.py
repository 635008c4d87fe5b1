"""Runs a plan on a device: lays out memory, moves host arrays, and reports what kernels found."""

from __future__ import annotations

import functools
import itertools
import statistics
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import (
    COUNTER_SLOTS,
    EARLY_STATUS,
    FIRST_FAULT,
    KernelStep,
    Place,
    Plan,
    aligned,
)
from glassrt.plan.signature import Sizes, TensorSpec
from glassrt.runtime.alarm import Alarm, error_for
from glassrt.runtime.commands import Clear, Command, Region, commands_for, in_list_order
from glassrt.runtime.device import Arena, Device
from glassrt.runtime.generator import Generator
from glassrt.runtime.program import LoadedPlan, OutOfRoom, RunSettings
from glassrt.runtime.state import DeviceState, resized
from glassrt.runtime.streaming.layout import Layout
from glassrt.runtime.streaming.streamer import Streamer
from glassrt.runtime.tensorrt_plugins import for_new_context
from glassrt.support import dtypes
from glassrt.support.errors import DeviceError, InputError


def room_for(spec: TensorSpec, sizes: Sizes) -> int:
    """Bytes, with any device dims at their upper bounds."""
    return max(0, sym.evaluate(spec.most_elements, sizes)) * spec.dtype.itemsize


def with_room(spec: TensorSpec, array: np.ndarray, sizes: Sizes) -> np.ndarray:
    """An input as it is stored."""
    return resized(array, spec.largest_shape_at(sizes)) if spec.follows_state else array


def copy_results(results: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """A result smaller than its array, as data-dependent ones are, fills it from the start."""
    for result, output in zip(results, outputs):
        if result.shape == output.shape:
            output[...] = result
        else:
            output.flat[: result.size] = result.ravel()


def status_in(plan: Plan, state: np.ndarray) -> int:
    return int(max(state[0], state[EARLY_STATUS]) if plan.resets_status else state[0])


def sizes_in_state(plan: Plan, sizes: Sizes, state: np.ndarray) -> Sizes:
    """The sizes with the device dims that the state words give. Raises the fault, if one is set."""
    status, counts = status_in(plan, state), state[1:].tolist()
    sizes = sizes | dict(zip(map(str, plan.device_dims), counts))
    if status:
        fault = plan.faults[FIRST_FAULT - status]
        if fault.capacity is not None:
            raise OutOfRoom(str(fault.capacity), sizes[str(fault.dim)])
        raise error_for(fault)
    return sizes


class PlanExecutor:
    def __init__(
        self, plan: Plan, loaded: LoadedPlan, device: Device, settings: RunSettings
    ) -> None:
        self.plan = plan
        self.loaded = loaded
        self.device = device
        self.last_sizes: Sizes | None = None
        self.words = plan.state_words
        nbytes = aligned(8 * self.words) + 4 * plan.counter_slots
        try:
            self._host_code = for_new_context(loaded.host_code, plan, device)
            self.alarm = Alarm(plan, device.pin(4) if settings.alarm and plan.faults else None)
            settings.slot.arena = settings.slot.arena or device.new_arena()
            self._arenas = [settings.slot.arena, device.new_arena()]  # for steps, and for staging
            self._generator = settings.generator
            if plan.signature.is_random:  # now, since a capture allows no allocation
                self._generator.address_on(device)
            self.state = device.allocate(nbytes + 4)  # with an alarm that nobody hears
        except DeviceError:
            device.close()
            raise
        self._kept = settings.state if isinstance(settings.state, DeviceState) else DeviceState()
        self._kept.device = device
        self.streamer = Streamer(plan, device, self._arenas, settings.memory_limit)
        self._bookkeeping = Region(self.state, nbytes)
        self._counters = self.state + aligned(8 * self.words)
        device.fill(self._bookkeeping, 0)
        device.execute([])
        self._release = weakref.finalize(self, _release, device, self.state, self._arenas)
        self._release.atexit = False

    def close(self) -> None:
        self._release()
        self._host_code = {}
        self.alarm = Alarm(self.plan, None)
        self._generator = Generator(0)  # lets go of its memory
        self._kept = DeviceState()
        self.streamer.close()

    def wait(self) -> None:
        """For the last launch."""

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        layout = self._staged_layout(sizes)
        addresses = self.stage(inputs, sizes, layout)
        self.last_sizes = sizes
        self.execute(sizes, addresses, layout)
        final = self.result_sizes()
        return [
            self.device.download(address, spec.dtype, spec.stored(spec.shape_at(final)))
            for spec, address in zip(self.plan.signature.outputs, addresses[len(inputs) :])
        ]

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        return lambda stream: copy_results(self.run(inputs, sizes), outputs)

    def result_sizes(self) -> Sizes:
        if self.last_sizes is None:
            raise InputError("nothing has been run yet")
        if not self.plan.faults and not self.plan.device_dims:
            return self.last_sizes
        return self.sizes_after(self.device.download(self.state, dtypes.INT64, (self.words,)))

    def sizes_after(self, state: np.ndarray) -> Sizes:
        """The last run's sizes with its device dims, given its state words. Raises its fault."""
        assert self.last_sizes is not None
        if status_in(self.plan, state):
            self.device.fill(self._bookkeeping, 0)
            self.device.execute([])
            self.alarm.take()
        return sizes_in_state(self.plan, self.last_sizes, state)

    def time(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> list[float]:
        return self.device.time(self._staged_commands(inputs, sizes), runs, cold=False)

    def time_steps(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> dict[str, float]:
        """What each step adds to those before it. Timers in between would undo their overlap."""
        commands = in_list_order(self._staged_commands(inputs, sizes))
        totals = [
            statistics.median(self.device.time(commands[:count], runs, cold=False))
            for count in range(len(commands) + 1)
        ]
        added: dict[str, float] = {}
        for command, before, after in zip(commands, totals, totals[1:]):
            if not isinstance(command, Clear):
                added[command.name] = added.get(command.name, 0.0) + after - before
        return {name: max(0.0, time) for name, time in added.items()}

    def _staged_layout(self, sizes: Sizes) -> Layout | None:
        """Where everything lies if it does not all fit the GPU, inputs and outputs included."""
        return self.streamer.layout(sizes, self.staging_offsets(sizes)[-1])

    def _staged_commands(self, inputs: Sequence[Any], sizes: Sizes) -> list[Command]:
        layout = self._staged_layout(sizes)
        return self.commands(sizes, self.stage(inputs, sizes, layout), layout)

    def staging_addresses(self, sizes: Sizes, layout: Layout | None = None) -> list[int]:
        """The engine's own place for each input and output."""
        if layout:
            return layout.staging_addresses()
        return self.reserve_staging(self.staging_offsets(sizes))

    def reserve_staging(self, offsets: Sequence[int]) -> list[int]:
        base = self._arenas[1].reserve(offsets[-1])
        return [base + offset for offset in offsets[:-1]]

    def staging_offsets(self, sizes: Sizes) -> list[int]:
        """Of each input and output, and of the end."""
        specs = self.plan.signature.inputs + self.plan.signature.outputs
        return [0, *itertools.accumulate(aligned(room_for(spec, sizes)) for spec in specs)]

    def stage(self, inputs: Sequence[Any], sizes: Sizes, layout: Layout | None = None) -> list[int]:
        addresses = self.staging_addresses(sizes, layout)
        for spec, address, array in zip(self.plan.signature.inputs, addresses, inputs):
            self.device.upload(address, with_room(spec, array, sizes))
        return addresses

    def reserve_arena(self, sizes: Sizes, most_bytes: int) -> None:
        """Unless those sizes need more than that."""
        nbytes = self.plan.arena_layout(sizes)[1]
        if nbytes <= most_bytes and self.streamer.fits(nbytes, 0):
            self._arenas[0].reserve(nbytes)

    def execute(self, sizes: Sizes, addresses: Sequence[int], layout: Layout | None = None) -> None:
        self.device.execute(self.commands(sizes, addresses, layout))

    def regions(
        self, sizes: Sizes, addresses: Sequence[int], layout: Layout | None = None
    ) -> Callable[[int], Region]:
        """Where each buffer lies. `addresses` are those of the inputs, then the outputs."""
        offsets, total = self.plan.arena_layout(sizes)
        arena = 0 if layout else self._arenas[0].reserve(total)
        first_output = len(self.plan.signature.inputs)
        kept = self._kept.addresses(self.plan.signature.state.slots(sizes))

        @functools.cache
        def region_of(number: int) -> Region:
            buffer = self.plan.buffers[number]
            match buffer.place:
                case Place.ARENA:
                    address = layout.address(number) if layout else arena + offsets[number]
                case Place.WEIGHT:
                    address = self.loaded.weights[buffer.position]
                case Place.INPUT | Place.OUTPUT:
                    address = addresses[
                        buffer.position + first_output * (buffer.place is Place.OUTPUT)
                    ]
                case Place.STATE:
                    address = self.state + 8 * buffer.position
                case Place.KEPT:
                    address = kept[buffer.position]
                case Place.COUNTERS:
                    address = self._counters + 4 * COUNTER_SLOTS * buffer.position
                case Place.GENERATOR:
                    address = self._generator.address_on(self.device)
                case Place.ALARM:
                    address = self.alarm.address or self.state + self._bookkeeping.nbytes
            return Region(address, buffer.nbytes(sizes))

        return region_of

    def commands(
        self, sizes: Sizes, addresses: Sequence[int], layout: Layout | None = None
    ) -> list[Command]:
        sizes = sym.FrozenValues(sizes)
        assert self.plan.signature.can_index(sizes)
        region_of = self.regions(sizes, addresses, layout)
        commands = commands_for(
            self.plan,
            sizes,
            region_of,
            self.loaded.functions,
            self.state,
            self._host_code,
            layout.placement.streamed if layout else (),
        )
        commands = layout.in_slabs(in_list_order(commands)) if layout else commands
        if not self._kept.commits:
            last = {x.name for x in self.plan.steps if isinstance(x, KernelStep) and x.commits}
            commands = [command for command in commands if command.name not in last]
        # A fault that nobody asked about must not stay set. A step with no work has no command.
        leading = [[x.name for x in each[:2]] for each in (commands, self.plan.steps)]
        if self.plan.faults and not (self.plan.resets_status and leading[0] == leading[1]):
            return [Clear("clear faults", self._bookkeeping), *commands]
        return commands


def _release(device: Device, state: int, arenas: list[Arena]) -> None:
    device.free(state)  # first, because it waits for the work in flight
    arenas.clear()
    device.close()
