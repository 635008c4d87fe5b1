"""Host memory for streamed steps, whose copies take a stream for each direction."""

from __future__ import annotations

from cuda.bindings import driver as cu

from glassrt.runtime.cuda.contexts import allowed_during_capture, current
from glassrt.runtime.cuda.pinned import PinnedMemory
from glassrt.runtime.cuda.streams import new_event, new_stream


class StreamingMemory(PinnedMemory):
    """With the streams and events that its copies need. They must outlive any capture."""

    def __init__(self, number: int, nbytes: int) -> None:
        context = current(number)
        with context, allowed_during_capture():
            super().__init__(number, nbytes)
            self.streams = [new_stream() for _ in range(2)]
            self.events = [int(new_event()) for _ in range(6)]
        context.release_with(self, cu.cuStreamDestroy, *self.streams)
        context.release_with(self, cu.cuEventDestroy, *self.events)
