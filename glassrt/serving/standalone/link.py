"""A front end's connection to an engine's process."""

from __future__ import annotations

import asyncio
import itertools
import time
from typing import Any, NamedTuple

import numpy as np

from glassrt.serving.frontend.service import NO_ROOM
from glassrt.serving.metrics import Counters
from glassrt.serving.models import Model
from glassrt.serving.protocol import InferRequest
from glassrt.serving.runner import DIED, Failure, Reply, queue_is_full
from glassrt.serving.shared_memory import Arena, Block
from glassrt.serving.standalone import wire
from glassrt.serving.standalone.polling import Poller


class _Pending(NamedTuple):
    message: wire.Infer
    blocks: list[Block]
    answer: asyncio.Future[Reply | Failure]


class Link(asyncio.Protocol):
    """The supervisor keeps the socket open, so requests wait in it while an engine restarts."""

    def __init__(
        self,
        model: Model,
        counters: Counters,
        health: wire.Health,
        arena: Arena,
        path: str,
        frontend: int,
        max_queue: int,
        poller: Poller | None,
    ) -> None:
        self._poller = poller
        self.model, self.counters, self._health, self._arena = model, counters, health, arena
        self._path, self._frontend = path, frontend
        self._most_queued = max_queue + model.held_requests
        self._types = {spec.name: spec.dtype for spec in model.specs[1]}
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._transport: Any = None
        self._connecting: Any = None
        self._closed = False

    @property
    def running(self) -> int:
        return int(self._health.running)

    @property
    def ready(self) -> bool:
        return self._health.running

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, self._path)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.abort()

    async def infer(self, request: InferRequest, block: Block | None) -> Reply | Failure:
        if (queued := self.counters.queued) >= self._most_queued:
            return queue_is_full(self.model.name)
        if self._poller and not queued:
            self._poller.stay_awake()
        blocks, inputs = [block.hold()] if block else [], {}
        for name, array in request.inputs.items():
            offset = self._arena.offset_of(array) if block else None
            if offset is None:
                if not (own := self._arena.take(array.nbytes)):
                    _release(blocks)
                    return Failure(503, NO_ROOM)
                np.ndarray(array.shape, array.dtype, own.view)[...] = array
                blocks.append(own)
                offset = own.offset
            inputs[name] = array.shape, offset
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        step = request.step if self.model.has_state else None
        message = wire.Infer(number, inputs, list(request.outputs), step, time.monotonic())
        self._pending[number] = _Pending(message, blocks, answer)
        self._send(message)
        self.counters.enqueued(1)
        try:
            return await answer
        except asyncio.CancelledError:
            self._send(wire.Cancel(number))
            raise
        finally:
            self.counters.enqueued(-1)

    def connection_made(self, transport: Any) -> None:
        self._transport, self._frames = transport, wire.Frames(wire.FROM_ENGINE)
        self._left_in_order = False
        self._send(wire.Hello(self._frontend))
        for number, pending in list(self._pending.items()):
            if pending.answer.done():
                _release(self._pending.pop(number).blocks)
            else:
                self._send(pending.message)

    def data_received(self, data: bytes) -> None:
        for answers in self._frames.feed(data):
            if answers is None:
                self._left_in_order = True
                self._transport.abort()
            for done in answers or ():
                self._finish(done)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if not self._left_in_order:  # any of them may be what killed it
            for number in list(self._pending):
                self._finish(wire.Done(number, DIED))
        if not self._closed:
            self._connecting = asyncio.create_task(self.connect())

    def _send(self, message: Any) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(wire.frame(message))

    def _finish(self, done: wire.Done) -> None:
        message, blocks, answer = self._pending.pop(done.id)
        _release(blocks)
        if done.run:  # here, because the request that carries it may have been cancelled
            self.counters.ran(done.run, 0)
        if not answer.done():
            outputs = {
                name: np.ndarray(shape, self._types[name], data)
                for name, (shape, data) in zip(message.outputs, done.outputs)
            }
            answer.set_result(done.failure or Reply(outputs, done.waited))


def _release(blocks: list[Block]) -> None:
    for block in blocks:
        block.release()
