"""What Ray Serve runs in each replica: one engine, behind Ray's batching."""

from __future__ import annotations

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve

from glassrt.api.engine import load
from glassrt.serving import protocol
from glassrt.serving.batching import Arrays
from glassrt.serving.isolation import keep_replica_on_loopback
from glassrt.serving.models import Model
from glassrt.serving.protocol import Body
from glassrt.serving.runner import Answer, Failure, Run, Runner
from glassrt.serving.settings import Settings
from glassrt.support.errors import InputError

_LAST_REPLIES_SECONDS = 0.5
# A run may include compiling, for an engine that is specialized at first use.
_LEAST_STUCK_SECONDS = 300


@dataclass(frozen=True)
class Reply:
    status: int
    body: Body
    replica: int | None = None
    waited: float | None = None
    run: Run | None = None

    @classmethod
    def error(cls, status: int, message: str) -> Reply:
        return cls(status, Body(json.dumps({"error": message}).encode()))


def requests_per_batch(model: Model) -> int:
    return min(model.batching.most_rows, 128) if model.batching else 1


class Replica:
    def __init__(self, model: Model, stored: list[Any], settings: Settings) -> None:
        """`stored` holds a reference to the engine's bytes, which Ray fetches once for a node."""
        keep_replica_on_loopback()
        self._name = model.name
        self._engine = load(ray.get(stored[0]), **model.load_keywords)
        self._runner = Runner(self._engine, model.batching)
        self._stuck_seconds = max(_LEAST_STUCK_SECONDS, 2 * settings.timeout)
        # The event loop stays free to take requests and health checks while the engine runs.
        self._thread = ThreadPoolExecutor(1)
        self._batched = model.batching is not None
        batch: Any = self._run_batch
        batch.set_max_batch_size(requests_per_batch(model))
        batch.set_batch_wait_timeout_s(settings.batch_wait_ms / 1000)

    async def __call__(self, body: Body) -> Reply:
        try:
            request = protocol.read_request(body, self._engine.inputs, self._engine.outputs)
        except InputError as error:
            return Reply.error(400, str(error))
        arrived = time.monotonic()
        if self._batched:
            result = await self._run_batch(request.inputs)
        else:
            (result,) = await self._run([request.inputs])
        if isinstance(result, Failure):
            return Reply.error(result.status, result.message)
        response = protocol.write_response(self._name, request, result.outputs)
        rank = serve.get_replica_context().rank
        return Reply(
            200, response, rank.rank if rank else None, result.started - arrived, result.run
        )

    async def check_health(self) -> None:
        since = self._runner.busy_since
        if self._runner.fault:  # one that nobody was left waiting for
            raise RuntimeError(self._runner.fault)
        if since is not None and time.monotonic() - since > self._stuck_seconds:
            raise RuntimeError(f"a run has taken more than {self._stuck_seconds:g} s")

    @serve.batch
    async def _run_batch(self, requests: list[Arrays]) -> list[Answer | Failure]:
        return await self._run(requests)

    async def _run(self, requests: list[Arrays]) -> list[Answer | Failure]:
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._thread, self._runner.run, requests)
        if self._runner.fault:
            # Ray stops routing to a dead replica at once, and to a sick one after three checks.
            loop.call_later(_LAST_REPLIES_SECONDS, os._exit, 1)
        return results
