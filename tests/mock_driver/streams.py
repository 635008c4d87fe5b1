"""Streams and events. Work waits in them until something waits for it."""

import threading
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

from glassrt.runtime.device import KernelFault
from tests.mock_driver.card import Card, Failure, require

GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


@dataclass(eq=False)
class Work:
    serial: int
    after: list
    action: object  # None once it has run, outside a graph
    is_kernel: bool = False


@dataclass(eq=False)
class Graph:
    nodes: list = field(default_factory=list)
    origin: object = None
    thread: int | None = None  # whose unsafe calls it forbids while it is captured
    is_global: bool = False  # forbids other threads' too
    invalid: bool = False
    as_body: object = None  # the array through which its conditional node hands it out


@dataclass(eq=False)
class Queue:
    """A stream, or what an event recorded of one."""

    last: list = field(default_factory=list)
    capture: Graph | None = None
    before_capture: list = field(default_factory=list)
    asked_about: list | None = None


class Streams(Card):
    def __init__(self, *args, **card):
        super().__init__(*args, **card)
        self.latest_first = True
        self._implicit_stream = Queue()
        self._pending = []

    def _stream(self, handle):
        require(not self._dead, "ILLEGAL_ADDRESS")
        if int(handle) > 2:
            return self._get("stream", handle)
        self._need_context()
        return self._implicit_stream

    def _queue(self, handle, action, is_kernel=False):
        stream = self._stream(handle)
        require(not (stream.capture and stream.capture.invalid), "STREAM_CAPTURE_INVALIDATED")
        stream.last = [Work(next(self._numbers), stream.last, action, is_kernel)]
        (stream.capture.nodes if stream.capture else self._pending).extend(stream.last)

    def _in_order(self, works, shuffler=None):
        left = sorted(works, key=lambda work: work.serial, reverse=self.latest_first)
        if shuffler:
            shuffler.shuffle(left)
        waiting = set(left)
        while left:
            work = next(work for work in left if waiting.isdisjoint(work.after))
            left.remove(work)
            waiting.remove(work)
            yield work

    def _finish(self, works):
        needed = set(works)
        for work in reversed(self._pending):
            needed.update(work.after if work in needed else ())
        due = [work for work in self._pending if work in needed]
        self._pending = [work for work in self._pending if work not in needed]
        try:
            for work in self._in_order(due):
                action, work.action, work.after = work.action, None, []
                action()
        except (Failure, KernelFault):
            self._dead = True
        require(not self._dead, "ILLEGAL_ADDRESS")

    def _wait_for(self, queue):
        if queue.capture:
            queue.capture.invalid = True
            raise Failure("STREAM_CAPTURE_UNSUPPORTED")
        self._refuse_during_capture()
        self._finish(queue.last)

    def _spoil(self, affects):
        captures = [s.capture for s in self._held["stream"].values() if s.capture]
        for capture in filter(affects, captures):
            capture.invalid = True
            raise Failure("STREAM_CAPTURE_UNSUPPORTED")

    def _refuse_during_capture(self):
        mode, thread = getattr(self._thread, "mode", GLOBAL), threading.get_ident()
        if mode != RELAXED:
            self._spoil(lambda c: c.thread == thread or (c.is_global and mode == GLOBAL))

    def _unsafe_call(self):
        self._need_context()
        self._refuse_during_capture()

    def _wait_to_free(self):
        self._unsafe_call()
        self._finish(self._pending)

    def cuCtxSynchronize(self):
        """It waits for captured streams too, which no mode allows."""
        self._need_context()
        self._spoil(lambda capture: True)
        self._finish(self._pending)

    def _end_context(self, handle):
        self._finish(self._pending)
        super()._end_context(handle)

    def _context_of(self, stream):
        self._stream(stream)
        return self._owners["stream", int(stream)] if int(stream) > 2 else self._contexts[-1]

    def cuStreamGetCtx(self, stream):
        return cu.CUcontext(self._context_of(stream))

    def cuStreamCreate(self, flags):
        self._need_context()
        return cu.CUstream(self._new("stream", Queue()))

    def cuStreamDestroy(self, stream):
        self._drop("stream", stream)

    def cuStreamSynchronize(self, stream):
        self._wait_for(self._stream(stream))

    def cuEventCreate(self, flags):
        self._need_context()
        return cu.CUevent(self._new("event", Queue()))

    def cuEventDestroy(self, event):
        self._drop("event", event)

    def cuEventRecord(self, event, stream):
        self._get("event", event)
        require(self._owners["event", int(event)] == self._context_of(stream), "INVALID_HANDLE")
        event, stream = self._get("event", event), self._stream(stream)
        event.last, event.capture = stream.last, stream.capture

    def cuEventSynchronize(self, event):
        self._wait_for(self._get("event", event))

    def cuEventQuery(self, event):
        """Work is not ready at the first question, and is at the second."""
        event = self._get("event", event)
        if event.asked_about is not event.last and any(work.action for work in event.last):
            event.asked_about = event.last
            raise Failure("NOT_READY")
        self._wait_for(event)

    def cuEventElapsedTime(self, start, end):
        """A microsecond for each piece of work in between."""
        if self.version < 12080 and cu.CUDA_VERSION >= 13000:
            raise RuntimeError('Function "cuEventElapsedTime_v2" not found')
        works = [self._get("event", event).last for event in (start, end)]
        require(not any(work.action for last in works for work in last), "NOT_READY")
        first, second = (max((work.serial for work in last), default=0) for last in works)
        return (second - first) / 1000

    def cuStreamWaitEvent(self, stream, event, flags):
        event, stream = self._get("event", event), self._stream(stream)
        if event.capture and not stream.capture:
            require(event.capture.origin, "INVALID_VALUE")  # that capture is over
            stream.capture, stream.before_capture, stream.last = event.capture, stream.last, []
        if event.capture is not stream.capture and (event.last or event.capture):
            stream.capture.invalid = True
            raise Failure("STREAM_CAPTURE_MERGE" if event.capture else "STREAM_CAPTURE_ISOLATION")
        stream.last = stream.last + event.last
