"""A GPU, in the CUDA context that is current at first, with a stream of our own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cu

from glassrt.plan.plan import Kernel
from glassrt.runtime.commands import Command, Region
from glassrt.runtime.cuda.arena import GrowingArena
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check, gpu_properties, milliseconds_between
from glassrt.runtime.cuda.emit import emit
from glassrt.runtime.cuda.functions import Function
from glassrt.runtime.cuda.graphs import Replayable, replayable
from glassrt.runtime.cuda.last_run import LastRun
from glassrt.runtime.cuda.memory import free_memory
from glassrt.runtime.cuda.pinned import StreamingMemory
from glassrt.runtime.cuda.streams import StreamSink, download, new_stream
from glassrt.runtime.device import Device
from glassrt.support.dtypes import DType

_TIMED_IN_ONE_GO = 64


class CudaDevice(Device):
    def __init__(self, number: int) -> None:
        self.number = number
        self.current = current(number)
        self._flush = Region(0, 0)
        with self.current:
            self.stream = new_stream()
        self.last_run = LastRun(self.current, self.stream)

    def close(self) -> None:
        self.free(self._flush.address)
        self.last_run.close()
        self.current.release(cu.cuStreamDestroy, self.stream)

    def allocate(self, nbytes: int) -> int:
        with self.current:
            return int(check(cu.cuMemAlloc(max(nbytes, 1)), f"allocating {nbytes:,} bytes"))

    def free(self, address: int) -> None:
        if address:
            self.current.release(cu.cuMemFree, address)

    def new_arena(self) -> GrowingArena:
        with self.current:
            return GrowingArena(self.number)

    def pin(self, nbytes: int) -> StreamingMemory:
        with self.current:
            return StreamingMemory(self.number, nbytes)

    def free_bytes(self) -> int:
        with self.current:
            return free_memory(self.number)

    def wait_for_all_streams(self) -> None:
        self.current.wait_for_all_streams()

    def upload(self, address: int, array: np.ndarray) -> None:
        # From pageable memory, the call returns only once the driver has taken the data.
        dense = np.asarray(array, order="C")
        if dense.size:
            with self.current:
                check(cu.cuMemcpyAsync(address, dense.ctypes.data, dense.nbytes, self.stream))

    def download(self, address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        with self.current:
            return download(self.stream, address, dtype, shape)

    def fill(self, region: Region, byte: int) -> None:
        if region.nbytes:
            with self.current:
                check(cu.cuMemsetD8Async(region.address, byte, region.nbytes, self.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self.current:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def load(self, kernel: Kernel) -> Function:
        with self.current:
            return Function.load(kernel)

    def unload(self, function: Function) -> None:
        self.current.release(cu.cuModuleUnload, function.module)

    def execute(self, commands: Sequence[Command]) -> None:
        with self.current:
            emit(commands, StreamSink(self.current, self.stream))
            check(cu.cuStreamSynchronize(self.stream), "running the engine")

    def time(self, commands: Sequence[Command], runs: int, cold: bool) -> list[float]:
        """Runs are queued behind other work, so that the host's launch time does not count."""
        if not self._flush.nbytes:
            nbytes = 2 * gpu_properties(self.number).l2_bytes
            self._flush = Region(self.allocate(nbytes), nbytes)
        times: list[float] = []
        with self.current:
            graph = replayable(self.current, commands) if commands else None
            events = [check(cu.cuEventCreate(0)) for _ in range(2 * min(runs, _TIMED_IN_ONE_GO))]
            try:
                while len(times) < runs:
                    times += self._time_batch(graph, events[: 2 * (runs - len(times))], cold)
            finally:
                for event in events:
                    cu.cuEventDestroy(event)
        return times

    def _time_batch(
        self, graph: Replayable | None, events: list[object], cold: bool
    ) -> list[float]:
        self.fill(self._flush, 0)
        if graph:
            graph.launch(self.stream)
        pairs = list(zip(events[::2], events[1::2]))
        for start, end in pairs:
            if cold:
                self.fill(self._flush, 0)
            check(cu.cuEventRecord(start, self.stream))
            if graph:
                graph.launch(self.stream)
            check(cu.cuEventRecord(end, self.stream))
        check(cu.cuStreamSynchronize(self.stream), "timing")
        return [1000 * milliseconds_between(start, end) for start, end in pairs]
