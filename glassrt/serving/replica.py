"""What Ray Serve runs in each replica: one engine, behind Ray's batching."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

from glassrt.api.loading import load
from glassrt.serving.batching import Arrays
from glassrt.serving.isolation import keep_replica_on_loopback
from glassrt.serving.models import Model
from glassrt.serving.protocol import InferRequest
from glassrt.serving.runner import Answer, Failure, Reply, Runner
from glassrt.serving.settings import Settings

_LAST_REPLIES_SECONDS = 0.5


class Replica:
    def __init__(self, model: Model, stored: list[Any], settings: Settings) -> None:
        """`stored` holds a reference to the engine's bytes, which Ray fetches once for a node."""
        keep_replica_on_loopback()
        self._model, self._stuck_seconds = model, settings.stuck_seconds
        self._engine = load(ray.get(stored[0]), **model.load_keywords)
        self._runner = Runner(self._engine, model.batching, settings)
        # The event loop stays free to take requests and health checks while the engine runs.
        self._thread = ThreadPoolExecutor(1)
        self._held = 0
        batch: Any = self._run_batch
        batch.set_max_batch_size(model.requests_per_batch)
        batch.set_batch_wait_timeout_s(settings.batch_wait_ms / 1000)

    async def __call__(self, request: InferRequest | None) -> Reply | Failure | None:
        """None only makes the connection."""
        if request is None:
            return None
        arrived, runner = time.monotonic(), self._runner
        self._held += 1
        try:
            if self._model.has_state:
                result = await self._run(runner.run_step, request.inputs, request.step, arrived)
            elif self._model.batching and self._held > 1:
                result = await self._run_batch(request.inputs)
            else:
                (result,) = await self._run(runner.run, [request.inputs])
        finally:
            self._held -= 1
        if isinstance(result, Failure):
            return result
        outputs = {name: result.outputs[name] for name in request.outputs}
        rank = serve.get_replica_context().rank
        return Reply(outputs, result.started - arrived, result.run, rank.rank if rank else 0)

    async def check_health(self) -> None:
        since = self._runner.busy_since
        if self._runner.fault:  # one that nobody was left waiting for
            raise RuntimeError(self._runner.fault)
        if since is not None and time.monotonic() - since > self._stuck_seconds:
            raise RuntimeError(f"a run has taken more than {self._stuck_seconds:g} s")

    @serve.batch
    async def _run_batch(self, requests: list[Arrays]) -> list[Answer | Failure]:
        return await self._run(self._runner.run, requests)

    async def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._thread, work, *arguments)
        if self._runner.fault:
            # Ray stops routing to a dead replica at once, and to a sick one after three checks.
            loop.call_later(_LAST_REPLIES_SECONDS, os._exit, 1)
        return results
