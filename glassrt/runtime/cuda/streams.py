"""Puts commands straight into a stream, which its owner may be capturing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.commands import Branch, CallHost, Loop, Region
from glassrt.runtime.cuda.contexts import THREAD_LOCAL, CudaContext
from glassrt.runtime.cuda.driver import check, has_conditional_nodes, with_edge_data
from glassrt.runtime.cuda.emit import Sink, emit
from glassrt.runtime.cuda.functions import KernelCall
from glassrt.runtime.device import drive_from_host
from glassrt.support.dtypes import DType
from glassrt.support.errors import DeviceError

LEGACY_STREAM = 1


def new_stream() -> int:
    return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def is_capturing(stream: int) -> bool:
    return bool(check(cu.cuStreamIsCapturing(stream)))


def download(stream: int, address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
    array = np.empty(shape, dtype)
    if array.size:
        check(
            cu.cuMemcpyAsync(array.ctypes.data, address, array.nbytes, stream),
            "running the engine",
        )
    check(cu.cuStreamSynchronize(stream), "running the engine")
    return array


class StreamSink(Sink):
    def __init__(self, context: CudaContext, stream: int) -> None:
        self.context, self._stream = context, stream

    def launch(self, call: KernelCall, early: bool = False) -> None:
        config = call.sized(cu.CUlaunchConfig())
        config.hStream = self._stream
        if early:
            config.attrs, config.numAttrs = [_early_launch()], 1
        check(cu.cuLaunchKernelEx(config, call.handle, call.arguments.address, 0), call.doing)

    def copy(self, target: int, source: Region) -> None:
        check(cu.cuMemcpyAsync(target, *source, self._stream), "copying a tensor")

    def clear(self, region: Region) -> None:
        check(cu.cuMemsetD8Async(region.address, 0, region.nbytes, self._stream))

    def beside(self, stream: int) -> StreamSink:
        return StreamSink(self.context, stream)

    def record(self, event: int) -> None:
        check(cu.cuEventRecord(event, self._stream))

    def wait(self, event: int) -> None:
        check(cu.cuStreamWaitEvent(self._stream, event, 0))

    def call_library(self, command: CallHost) -> None:
        if command.capturable:
            command.call(self._stream)
            return
        if is_capturing(self._stream):
            raise DeviceError(
                f'step "{command.name}" cannot be part of a capture: its library waits for the '
                "GPU, allocates, or ignores the stream that it is given"
            )
        # It may use any stream, so nothing else runs beside it.
        check(cu.cuStreamSynchronize(self._stream), "running the engine")
        command.call(self._stream)
        self.context.wait_for_all_streams()

    def decide(self, command: Branch | Loop) -> None:
        if not is_capturing(self._stream):
            read = functools.partial(download, self._stream)
            drive_from_host(command, read, lambda block: emit(block, self))
        elif has_conditional_nodes(self.context.number):
            super().decide(command)
        else:
            raise DeviceError(
                f'step "{command.name}" cannot be part of a capture: this driver has no '
                "conditional nodes (they came with CUDA 12.4), so the host has to read its "
                "condition"
            )

    def graph(self) -> Any:
        return check(cu.cuStreamGetCaptureInfo(self._stream))[2]

    def add_node(self, parameters: Any, doing: str) -> None:
        graph, earlier = check(cu.cuStreamGetCaptureInfo(self._stream))[2:4]
        add, update = map(with_edge_data, ("cuGraphAddNode", "cuStreamUpdateCaptureDependencies"))
        node = check(add(graph, list(earlier), None, len(earlier), parameters), doing)
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        check(update(self._stream, [node], None, 1, replace), doing)

    @contextlib.contextmanager
    def inside(self, body: Any, doing: str) -> Iterator[StreamSink]:
        """A capture inside the caller's, since a library in the body needs a stream."""
        inner = new_stream()
        try:
            check(cu.cuStreamBeginCaptureToGraph(inner, body, None, None, 0, THREAD_LOCAL), doing)
            try:
                yield StreamSink(self.context, inner)
            finally:
                ended = cu.cuStreamEndCapture(inner)
            check(ended, doing)
        finally:
            cu.cuStreamDestroy(inner)


@functools.cache
def _early_launch() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
