"""What front ends and an engine's process tell each other. Inputs stay in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from glassrt.serving.runner import Failure, Run
from glassrt.serving.sequences import Step
from glassrt.serving.shared_memory import SharedFile

_PREFIX = 8  # the bytes of a frame's length
Shape = tuple[int, ...]


class Hello(msgspec.Struct, array_like=True, tag=0):
    frontend: int


class Infer(msgspec.Struct, array_like=True, tag=1, gc=False):
    id: int
    inputs: dict[str, tuple[Shape, int]]  # with each one's offset in the front end's arena
    outputs: list[str]
    step: Step | None
    sent: float  # by time.monotonic


class Cancel(msgspec.Struct, array_like=True, tag=2):
    id: int


class Done(msgspec.Struct, array_like=True, gc=False):
    """Every Infer gets one, even a cancelled one. Only then is its memory free."""

    id: int
    failure: Failure | None = None
    outputs: list[tuple[Shape, bytes]] = []
    waited: float = 0
    run: Run | None = None


TO_ENGINE = msgspec.msgpack.Decoder(Hello | Infer | Cancel)
# None says that the process is leaving, and has run nothing that it has not answered.
FROM_ENGINE = msgspec.msgpack.Decoder(list[Done] | None)
_ENCODER = msgspec.msgpack.Encoder()


def frame(message: Any) -> bytearray:
    data = bytearray(_PREFIX)
    _ENCODER.encode_into(message, data, _PREFIX)
    data[:_PREFIX] = (len(data) - _PREFIX).to_bytes(_PREFIX, "little")
    return data


class Frames:
    def __init__(self, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        self._decoder, self._unread = decoder, bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _PREFIX + int.from_bytes(unread[:_PREFIX], "little")):
            with memoryview(unread)[_PREFIX:end] as content:
                message = self._decoder.decode(content)
            del unread[:end]
            yield message


class Health:
    """What an engine's process shows the others. It may be too busy, or too dead, to be asked."""

    NBYTES = 16

    def __init__(self, file: SharedFile) -> None:
        self._values: Any = memoryview(file.map()).cast("d")

    @property
    def running(self) -> bool:
        return bool(self._values[0])

    @property
    def last_seen(self) -> float:
        """By time.monotonic. It falls behind while a run has not ended."""
        return self._values[1]

    def report(self, running: bool, last_seen: float = 0) -> None:
        self._values[1], self._values[0] = last_seen, running
