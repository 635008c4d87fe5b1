"""Lets the host wait for a run without keeping its stream, which the caller may destroy."""

from __future__ import annotations

from cuda.bindings import driver as cu

from glassrt.runtime.cuda.contexts import CudaContext, pushed
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.streams import new_event


class LastRun:
    def __init__(self, context: CudaContext, own_stream: int) -> None:
        self._context, self._own_stream = context, own_stream
        self._queued = self._captured = False
        with context:
            self._event = new_event()

    def close(self) -> None:
        self._context.release(cu.cuEventDestroy, self._event)

    def queued_on(self, stream: int) -> None:
        """The context has to be current only for an implicit stream."""
        self._queued, self._captured = stream != self._own_stream, False
        if self._queued and cu.cuEventRecord(self._event, stream)[0]:
            self._record_in_another_context(stream)

    def captured(self) -> None:
        """The caller's graph may now run it on any stream."""
        self._captured = True

    def hold_up(self, stream: int) -> None:
        """Makes another stream wait for it. The context must be current."""
        if self._queued:
            check(cu.cuStreamWaitEvent(stream, self._event, 0), "running the engine")

    def wait(self) -> None:
        """Unless it is on our own stream, where what follows is in order anyway."""
        if self._captured:
            self._context.wait_for_all_streams()
        elif self._queued:
            with self._context:
                check(cu.cuEventSynchronize(self._event), "running the engine")
            self._queued = False

    def _record_in_another_context(self, stream: int) -> None:
        """A stream records only its own context's events, but can wait for any."""
        with self._context, pushed(check(cu.cuStreamGetCtx(stream), "running the engine")):
            theirs = new_event()
            try:
                check(cu.cuEventRecord(theirs, stream), "running the engine")
                with self._context:
                    check(cu.cuStreamWaitEvent(self._own_stream, theirs, 0))
                    check(cu.cuEventRecord(self._event, self._own_stream))
            finally:
                cu.cuEventDestroy(theirs)
