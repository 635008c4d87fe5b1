"""The benchmark. Each context has a stream for inputs, one for kernels and one for outputs."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from glassrt import trt
from glassrt.plan.signature import TensorSpec
from glassrt.support.errors import InputError
from glassrt.trt.devices import device_of, host_array
from glassrt.trt.prepared import byte_strides
from glassrt.trt.trtexec.flags import Options

_PROFILE_ROUNDS = 10
_RUNS_IN_A_ROUND = 5


class Run(NamedTuple):
    """Milliseconds since the benchmark began."""

    enqueue_start: float
    enqueue_end: float
    h2d_start: float
    h2d_end: float
    compute_start: float
    compute_end: float
    d2h_start: float
    d2h_end: float

    @property
    def enqueue(self) -> float:
        return self.enqueue_end - self.enqueue_start

    @property
    def h2d(self) -> float:
        return self.h2d_end - self.h2d_start

    @property
    def compute(self) -> float:
        return self.compute_end - self.compute_start

    @property
    def d2h(self) -> float:
        return self.d2h_end - self.d2h_start

    @property
    def latency(self) -> float:
        return self.h2d + self.compute + self.d2h


class _Buffer:
    """A tensor's memory on the device, and its mirror on the host."""

    def __init__(self, device: Any, spec: TensorSpec, shape: tuple[int, ...]) -> None:
        self.spec = spec
        self.nbytes = math.prod(shape) * spec.dtype.itemsize
        self.memory, self.mirror = device.allocate(self.nbytes), device.allocate_pinned(self.nbytes)
        strides = byte_strides(spec, shape)
        self.on_device = device.array(self.memory.address, spec.dtype, shape, strides)

    def on_host(self, shape: tuple[int, ...]) -> np.ndarray:
        return host_array(
            self.mirror.address, self.spec.dtype, shape, byte_strides(self.spec, shape)
        )


class Lane:
    """A context with its buffers and streams. Use it with the device activated."""

    def __init__(
        self, engine: trt.ICudaEngine, arrays: Mapping[str, np.ndarray], options: Options
    ) -> None:
        self._device = device = device_of(engine.glassrt_engine)
        self._copies = not options["noDataTransfers"]
        self._streams = [device.new_stream() for _ in range(3)]
        depth = 1 if options["exposeDMA"] else 2
        self._events = [
            [device.new_event(options["useSpinWait"]) for _ in range(6)] for _ in range(depth)
        ]
        self._next_events = itertools.cycle(self._events)
        self._pending: deque[tuple[float, float, list[Any]]] = deque()

        self.context = engine.glassrt_engine.context(graphs=not options["noCudaGraph"])
        self.context.run(arrays)  # makes room for sizes that the data decides
        bounds = self.context.output_shapes({n: x.shape for n, x in arrays.items()}, arrays)
        self._inputs = [_Buffer(device, s, arrays[s.name].shape) for s in engine._inputs.values()]
        specs = engine.glassrt_engine.outputs
        self._outputs = [_Buffer(device, spec, bounds[spec.name]) for spec in specs]
        for buffer, array in zip(self._inputs, arrays.values()):
            buffer.on_host(array.shape)[...] = array
        self._upload(self._streams[1])
        device.synchronize(self._streams[1])
        self._binding = self.context.bind(
            *({b.spec.name: b.on_device for b in side} for side in (self._inputs, self._outputs))
        )
        self._binding.launch(self._streams[1])  # captures the graph
        self._shapes = self.context.result_shapes()
        for buffer in self._outputs:  # only as much as the data fills is copied back
            buffer.nbytes = math.prod(self._shapes[buffer.spec.name]) * buffer.spec.dtype.itemsize

    @property
    def is_full(self) -> bool:
        return len(self._pending) == len(self._events)

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def enqueue(self, zero: float) -> None:
        """As in trtexec, runs share their buffers: each copies the same data."""
        device, events, (into, compute, out) = self._device, next(self._next_events), self._streams
        if self._copies:
            device.record(events[0], into)
            self._upload(into)
            device.record(events[1], into)
            device.order_after(events[1], compute)
        device.record(events[2], compute)
        start = time.perf_counter()
        self._binding.launch(compute)
        end = time.perf_counter()
        device.record(events[3], compute)
        if self._copies:
            device.order_after(events[3], out)
            device.record(events[4], out)
            self._download(out)
            device.record(events[5], out)
        self._pending.append(((start - zero) * 1e3, (end - zero) * 1e3, events))

    def collect(self, zero: Any) -> Run:
        """Waits for the oldest run."""
        enqueue_start, enqueue_end, events = self._pending.popleft()
        used = events if self._copies else events[2:4]
        self._device.wait(used[-1])
        times = [self._device.milliseconds(zero, event) for event in used]
        if not self._copies:
            times = [times[0]] * 3 + [times[1]] * 3
        return Run(enqueue_start, enqueue_end, *times)

    def outputs(self) -> dict[str, np.ndarray]:
        """Raises the fault of the last run, if it had one."""
        self.context.result_shapes()
        self._download(self._streams[1])
        self._device.synchronize(self._streams[1])
        return {b.spec.name: b.on_host(self._shapes[b.spec.name]).copy() for b in self._outputs}

    def close(self) -> None:
        self._device.release(self._streams, list(itertools.chain(*self._events)))
        self.context.close()

    def _upload(self, stream: int) -> None:
        for b in self._inputs:
            if b.nbytes:
                self._device.upload(b.memory.address, b.mirror.address, b.nbytes, stream)

    def _download(self, stream: int) -> None:
        for b in self._outputs:
            if b.nbytes:
                self._device.download(b.mirror.address, b.memory.address, b.nbytes, stream)


class Trace(NamedTuple):
    warm_up_runs: int
    runs: list[Run]
    outputs: dict[str, np.ndarray]


def benchmark(engine: trt.ICudaEngine, arrays: Mapping[str, np.ndarray], options: Options) -> Trace:
    device = device_of(engine.glassrt_engine)
    with device.activated(), contextlib.ExitStack() as cleanup:
        lanes = [
            cleanup.enter_context(contextlib.closing(Lane(engine, arrays, options)))
            for _ in range(options["infStreams"])
        ]
        time.sleep(options["sleepTime"] / 1e3)
        stream, zero = device.new_stream(), device.new_event(True)
        cleanup.callback(device.release, [stream], [zero])
        device.record(zero, stream)
        device.wait(zero)
        warm_up_runs, runs = _run(lanes, zero, options)
        if not runs:
            raise InputError("the benchmark was interrupted before it had timed a run")
        return Trace(warm_up_runs, sorted(runs, key=lambda run: run.h2d_start), lanes[0].outputs())


def _run(lanes: list[Lane], zero: Any, options: Options) -> tuple[int, list[Run]]:
    warm_up, idle = options["warmUp"], options["idleTime"] / 1e3
    fewest, duration = max(1, options["iterations"]) * len(lanes), options["duration"] * 1e3
    start = time.perf_counter()
    warm_up_runs, runs = 0, []

    def collect(lane: Lane) -> None:
        nonlocal warm_up_runs
        run = lane.collect(zero)
        if run.h2d_start < warm_up:
            warm_up_runs += 1
        else:
            runs.append(run)

    try:
        while len(runs) < fewest or runs[-1].d2h_end - runs[0].h2d_start < duration:
            for lane in lanes:
                lane.enqueue(start)
            for lane in lanes:
                if lane.is_full:
                    collect(lane)
            if idle:
                time.sleep(idle)
    except KeyboardInterrupt:
        if duration != math.inf:  # an endless benchmark has no other way to end
            raise
    for lane in lanes:
        while lane.is_busy:
            collect(lane)
    return warm_up_runs, runs


def profile(
    engine: trt.ICudaEngine, arrays: Mapping[str, np.ndarray], options: Options
) -> dict[str, list[float]]:
    """Milliseconds for each layer, in each of several rounds that end with --duration."""
    times: dict[str, list[float]] = {}
    deadline = time.perf_counter() + options["duration"]
    with engine.glassrt_engine.context() as context:
        for _ in range(_PROFILE_ROUNDS):
            for name, microseconds in context.time_steps(arrays, _RUNS_IN_A_ROUND).items():
                times.setdefault(name, []).append(microseconds / 1e3)
            if time.perf_counter() > deadline:
                break
    return times
