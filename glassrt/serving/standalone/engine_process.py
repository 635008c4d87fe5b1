"""The process that runs one engine. After a CUDA fault it exits, and the supervisor replaces it.

It has one busy thread. While a GPU runs a batch, that thread answers the one before, and takes in
and copies the one after.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import os
import select
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassrt.api.engine import Engine
from glassrt.api.loading import load
from glassrt.serving.metrics import CLIENT_LEFT
from glassrt.serving.runner import Answer, Failure, Runner, gpu_failed
from glassrt.serving.shared_memory import PINNED_BYTES
from glassrt.serving.signals import ignore_signals
from glassrt.serving.standalone import wire
from glassrt.serving.standalone.batch_queue import BatchQueue, Job
from glassrt.serving.standalone.children import run_as_child
from glassrt.serving.standalone.layout import EngineSlot, Layout

if TYPE_CHECKING:
    from glassrt.serving.standalone.pipeline import Lane, Pipeline

# A short run is polled without a pause, as CUDA's own waits do. A pause costs a long one little.
_SPIN_SECONDS, _POLL_SECONDS = 0.01, 0.0002
_SOCKET_BYTES = 1 << 22
_LAST_REPLIES_SECONDS = 2


class _Peer:
    """A front end."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.socket, self.frames = connection, wire.Frames(wire.TO_ENGINE)
        self.arena: Any = None
        # What the socket has no room for goes by a thread, so that runs wait for no front end.
        self._writer = ThreadPoolExecutor(1)
        self._backlog: Future[None] | None = None
        self._closed = False

    def send(self, message: Any) -> None:
        if self._closed:
            return
        data = memoryview(wire.frame(message))
        if self._backlog is None or self._backlog.done():
            with contextlib.suppress(OSError):
                data = data[self.socket.send(data, socket.MSG_DONTWAIT) :]
        if data:
            self._backlog = self._writer.submit(self.socket.sendall, data)

    def close(self) -> None:
        self._closed = True
        self._writer.submit(self.socket.close)
        self._writer.shutdown(wait=False)


class _Flight(NamedTuple):
    jobs: list[Job]
    lane: Lane
    started: float


class EngineLoop:
    def __init__(self, engine: Engine, slot: EngineSlot, layout: Layout) -> None:
        self._rule, settings = slot.model.batching, layout.settings
        self._runner = Runner(engine, self._rule, settings)
        self._queue = BatchQueue(self._rule, settings.batch_wait_ms / 1000)
        self._types = {spec.name: spec.dtype for spec in engine.inputs}
        self._arenas = [np.frombuffer(file.map(), np.uint8) for file in layout.arenas]
        self._health = wire.Health(slot.health)
        self._listener = socket.socket(fileno=slot.listener)
        self._peers: dict[socket.socket, _Peer] = {}
        self._flights: collections.deque[_Flight] = collections.deque()
        self._landed = 0.0
        self._pipeline: Pipeline | None = None
        if engine.target == "cuda":
            from glassrt.serving.standalone import pipeline

            if pipeline.suits(engine):
                sources = [arena[:PINNED_BYTES] for arena in self._arenas]
                self._pipeline = pipeline.Pipeline(engine, self._runner.context, sources)
        self._health.report(True, time.monotonic())

    def run(self) -> None:
        """Until the GPU fails."""
        patience = 0.0
        while not self._runner.fault:
            self._receive(patience)
            patience = 0
            now, flights = time.monotonic(), self._flights
            self._health.report(True, flights[0].started if flights else now)
            if flights and flights[0].lane.is_done():
                self._land()
            elif len(flights) < 2 and (jobs := self._queue.take(now, idle=not flights)):
                self._start(jobs)
            else:
                patience = self._patience(now)
                self._runner.expire_sequences(now)
        self._leave()

    def _patience(self, now: float) -> float:
        """How long to wait for a request, when there is nothing else to do."""
        if self._flights:
            return 0 if now - self._flights[0].started < _SPIN_SECONDS else _POLL_SECONDS
        if now - self._landed < _SPIN_SECONDS:  # waking up would delay a client's next request
            return 0
        return min(1, max(0, self._queue.deadline - now))

    def _receive(self, seconds: float) -> None:
        for ready in select.select([self._listener, *self._peers], [], [], seconds)[0]:
            if ready is self._listener:
                connection = self._listener.accept()[0]
                self._peers[connection] = _Peer(connection)
                continue
            peer, data = self._peers[ready], b""
            with contextlib.suppress(ConnectionError):
                data = ready.recv(1 << 16)
            if not data:
                self._queue.jobs = [job for job in self._queue.jobs if job.peer is not peer]
                self._peers.pop(ready).close()
            for message in peer.frames.feed(data):
                self._accept(peer, message)

    def _accept(self, peer: _Peer, message: Any) -> None:
        if isinstance(message, wire.Infer):
            inputs = {
                name: np.ndarray(shape, self._types[name], peer.arena, offset)
                for name, (shape, offset) in message.inputs.items()
            }
            self._queue.jobs.append(Job(peer, message, inputs, self._rule))
        elif isinstance(message, wire.Hello):
            peer.arena = self._arenas[message.frontend]
        else:
            for job in self._queue.jobs:
                if job.peer is peer and job.message.id == message.id:
                    self._queue.jobs.remove(job)
                    peer.send([wire.Done(message.id, Failure(CLIENT_LEFT, "cancelled"))])
                    break

    def _start(self, jobs: list[Job]) -> None:
        if self._pipeline is None:
            return self._run_and_wait(jobs)
        started = time.monotonic()
        try:
            lane = self._pipeline.start([job.inputs for job in jobs], self._rule)
        except Exception as error:
            return self._recover(jobs, error)
        return self._flights.append(_Flight(jobs, lane, started))

    def _land(self) -> None:
        jobs, lane, started = self._flights.popleft()
        try:
            outputs = lane.finish()
        except Exception as error:
            return self._recover(jobs, error)
        # The time that it stood behind the previous batch is not its own.
        started, self._landed = max(started, self._landed), time.monotonic()
        return self._answer(jobs, self._runner.answers([x.inputs for x in jobs], outputs, started))

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """A launch can only fail as a whole. A run can widen a value, or find the bad request."""
        self._runner.judge(error)
        while self._flights:
            self._land()
        if self._runner.fault:
            self._answer(jobs, [gpu_failed(self._runner.fault)] * len(jobs))
        else:
            self._run_and_wait(jobs)

    def _run_and_wait(self, jobs: list[Job]) -> None:
        first = jobs[0]
        if first.message.step:
            step, sent = first.message.step, first.message.sent
            self._answer(jobs, [self._runner.run_step(first.inputs, step, sent)])
        else:
            self._answer(jobs, self._runner.run_group([job.inputs for job in jobs]))

    def _answer(self, jobs: Sequence[Job], results: Sequence[Answer | Failure]) -> None:
        if self._runner.fault:
            self._health.report(False)
        elif self._rule and not self._flights:
            self._receive(0)
        self._queue.answering(len(jobs))
        answers = collections.defaultdict(list)
        for job, result in zip(jobs, results):
            message = job.message
            if isinstance(result, Failure):
                done = wire.Done(message.id, result)
            else:
                arrays = map(result.outputs.__getitem__, message.outputs)
                outputs = [(array.shape, array.tobytes()) for array in arrays]
                done = wire.Done(
                    message.id, None, outputs, result.started - message.sent, result.run
                )
            answers[job.peer].append(done)
        for peer, own in answers.items():
            peer.send(own)

    def _leave(self) -> None:
        """The front ends hang up, and send what is still waiting to the next process."""
        self._health.report(False)
        for peer in self._peers.values():
            peer.send(None)
        left, deadline = list(self._peers), time.monotonic() + _LAST_REPLIES_SECONDS
        while left and (seconds := deadline - time.monotonic()) > 0:
            for ready in select.select(left, [], [], seconds)[0]:
                with contextlib.suppress(ConnectionError):
                    if ready.recv(1 << 16):
                        continue
                left.remove(ready)


def main(orders: tuple[Layout, int], supervisor: Connection) -> None:
    ignore_signals()  # a service manager signals every process, and requests are still in flight
    layout, number = orders
    slot = layout.engines[number]
    engine = load(slot.file, device=slot.device, **slot.model.load_keywords)
    loop = EngineLoop(engine, slot, layout)
    gc.freeze()  # or each full collection would pause the requests to look at the whole plan
    supervisor.send(None)
    loop.run()
    os._exit(1)  # freeing memory can hang on a GPU that has failed


if __name__ == "__main__":
    run_as_child(main)
