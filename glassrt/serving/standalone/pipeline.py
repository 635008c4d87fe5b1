"""Two batches on a GPU at once, so that the copies of each overlap the other's run."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.api.context import Binding, Context
from glassrt.api.engine import Engine
from glassrt.plan.plan import Plan
from glassrt.plan.signature import TensorSpec
from glassrt.runtime.cuda.arrays import DeviceArray
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.executor import MOST_GRAPHS
from glassrt.runtime.cuda.pinned import PinnedMemory
from glassrt.runtime.cuda.streams import new_event, new_stream
from glassrt.runtime.executor import PlanExecutor, status_in
from glassrt.runtime.program import Shapes
from glassrt.serving.batching import Arrays, BatchRule
from glassrt.support.dtypes import INT64
from glassrt.support.errors import DeviceError, OutOfMemoryError, notice

# Below this, gathering the requests' tensors on the host is quicker than a transfer for each.
_LEAST_OWN_TRANSFER = 1 << 15
_LEAST_BUFFER = 1 << 18
_LARGEST_BUFFER = 256 << 20  # `run` takes larger tensors, and keeps no second copy of them


def suits(engine: Engine) -> bool:
    """Whether the inputs' shapes alone settle a launch, and memory is not being rationed."""
    programs = engine._programs
    if programs.general is None or engine.state or engine.shape_inputs:
        return False
    plain = all(x.shape == x.largest_shape and not x.squeezed for x in engine.outputs)
    return plain and not (
        programs.options.memory_limit or getattr(programs.general, "placement", 0)
    )


class Pipeline:
    """It lasts as long as its process."""

    def __init__(self, engine: Engine, first: Context, sources: Sequence[np.ndarray]) -> None:
        """`sources` is where inputs usually lie. No run of `first` may overlap ours."""
        self._cuda = current(engine.device)
        with self._cuda:
            self._lanes = [Lane(engine, first) for _ in range(2)]
            try:
                for memory in sources:
                    locked = cu.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0)
                    check(locked, f"pinning {memory.nbytes:,} bytes for requests")
            except DeviceError as error:
                notice(f"large inputs will take one more copy: {error}")

    def start(self, requests: Sequence[Arrays], rule: BatchRule | None) -> Lane:
        """Returns at once. The requests' memory is in use until the lane has finished."""
        lane, other = self._lanes[::-1] if self._lanes[0].busy else self._lanes
        joined = rule.batched_inputs if rule and len(requests) > 1 else ()
        pieces = {
            name: [request[name] for request in requests] if name in joined else [array]
            for name, array in requests[0].items()
        }
        with self._cuda:
            lane.start(pieces, other)
        return lane


class _Buffer:
    """Room for one input or output, on the GPU and in pinned memory."""

    def __init__(self, number: int, spec: TensorSpec, nbytes: int) -> None:
        if nbytes > _LARGEST_BUFFER:
            raise OutOfMemoryError(f'"{spec.name}" is too large to be held twice')
        self.nbytes = max(_LEAST_BUFFER, 1 << (nbytes - 1).bit_length())
        self._number, self._dtype = number, spec.dtype
        self.device = DeviceArray(number, spec.dtype, (self.nbytes // spec.dtype.itemsize,))
        self._pinned: PinnedMemory | None = None

    def host(self, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
        """An array and its address."""
        self._pinned = self._pinned or PinnedMemory(self._number, self.nbytes)
        return self._pinned.array(0, self._dtype, shape), self._pinned.address


class Lane:
    """A stream, a context and buffers, for one batch at a time."""

    def __init__(self, engine: Engine, first: Context) -> None:
        self._engine, self._cuda = engine, current(engine.device)
        # Runs never overlap, so they share an arena. Each context has its own record of faults.
        self._context = engine.context(share_arena_with=first)
        self._stream, self._computed, self._copied = new_stream(), new_event(), new_event()
        self._inputs: dict[str, _Buffer] = {}
        self._outputs: dict[str, _Buffer] = {}
        self._bindings: OrderedDict[Any, tuple[Binding, Shapes]] = OrderedDict()
        self._results: dict[str, np.ndarray] = {}
        self._words: PinnedMemory | None = None
        self._status: tuple[Plan, np.ndarray] | None = None
        self.busy = False

    def start(self, pieces: dict[str, list[np.ndarray]], other: Lane) -> None:
        shapes = {
            name: (sum(map(len, own)), *own[0].shape[1:]) if len(own) > 1 else own[0].shape
            for name, own in pieces.items()
        }
        binding, output_shapes = self._binding(shapes, other)
        stream = self._stream
        try:
            for name, own in pieces.items():
                self._upload(self._inputs[name], shapes[name], own)
            if other.busy:
                check(cu.cuStreamWaitEvent(stream, other._computed, 0))
            binding.launch(stream)
            check(cu.cuEventRecord(self._computed, stream))
            for name, shape in output_shapes.items():
                buffer = self._outputs[name]
                self._results[name], address = buffer.host(shape)
                if nbytes := self._results[name].nbytes:
                    check(cu.cuMemcpyDtoHAsync(address, buffer.device.address, nbytes, stream))
            self._fetch_status()
            check(cu.cuEventRecord(self._copied, stream))
        except BaseException:
            cu.cuStreamSynchronize(stream)  # nothing may go on reading the requests
            raise
        self.busy = True

    def is_done(self) -> bool:
        """Also if it has failed."""
        with self._cuda:
            return cu.cuEventQuery(self._copied)[0] != cu.CUresult.CUDA_ERROR_NOT_READY

    def finish(self) -> Arrays:
        """Waits, and raises the run's fault. The outputs last until the lane starts again."""
        self.busy = False
        with self._cuda:
            check(cu.cuEventSynchronize(self._copied), "running the engine")
        if self._status and status_in(*self._status):
            self._context.result_shapes()
        return self._results

    def _fetch_status(self) -> None:
        """With the outputs, since a copy of its own could end up behind the other lane's run."""
        assert self._context._last
        executor = self._context._executor(self._context._last)
        assert isinstance(executor, PlanExecutor)
        self._status, nbytes = None, 8 * executor.words
        if executor.plan.faults:
            if self._words is None or self._words.nbytes < nbytes:
                self._words = PinnedMemory(self._engine.device, nbytes)
            check(cu.cuMemcpyDtoHAsync(self._words.address, executor.state, nbytes, self._stream))
            self._status = executor.plan, self._words.array(0, INT64, (executor.words,))

    def _upload(self, buffer: _Buffer, shape: tuple[int, ...], pieces: list[np.ndarray]) -> None:
        if len(pieces) > 1 and pieces[0].nbytes < _LEAST_OWN_TRANSFER:
            pieces = [np.concatenate(pieces, out=buffer.host(shape)[0])]
        target = buffer.device.address
        for piece in pieces:
            if piece.size:
                check(cu.cuMemcpyHtoDAsync(target, piece.ctypes.data, piece.nbytes, self._stream))
                target += piece.nbytes

    def _binding(self, shapes: Shapes, other: Lane) -> tuple[Binding, Shapes]:
        engine = self._engine
        key = engine._programs.generation, *(shapes[spec.name] for spec in engine.inputs)
        if key not in self._bindings:
            # Binding may move memory that the other lane's run is using.
            check(cu.cuStreamSynchronize(other._stream), "running the engine")
            output_shapes = self._context.output_shapes(shapes)
            inputs = self._arrays(self._inputs, engine.inputs, shapes)
            outputs = self._arrays(self._outputs, engine.outputs, output_shapes)
            self._bindings[key] = self._context.bind(inputs, outputs), output_shapes
            if len(self._bindings) > MOST_GRAPHS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def _arrays(
        self, buffers: dict[str, _Buffer], specs: Sequence[TensorSpec], shapes: Shapes
    ) -> dict[str, DeviceArray]:
        for spec in specs:
            nbytes = math.prod(shapes[spec.name]) * spec.dtype.itemsize
            if spec.name not in buffers or buffers[spec.name].nbytes < nbytes:
                buffers[spec.name] = _Buffer(self._engine.device, spec, nbytes)
                self._bindings.clear()  # they have the old address
        return {x.name: buffers[x.name].device.trimmed(shapes[x.name]) for x in specs}
