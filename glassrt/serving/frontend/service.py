"""What HTTP and gRPC have in common: the models, the timeout, the statuses and the metrics."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from glassrt.serving.batching import Arrays
from glassrt.serving.metrics import CLIENT_LEFT, Counters
from glassrt.serving.models import Model
from glassrt.serving.protocol import VERSION, InferRequest
from glassrt.serving.runner import Failure, Reply
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import Block
from glassrt.serving.tensors import quoted
from glassrt.support.errors import InputError
from glassrt.version import __version__

T = TypeVar("T")
NO_ROOM = "the server's memory for requests is full"


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # HTTP's, from which gRPC's follows


class Backend(Protocol):
    """A model's replicas."""

    model: Model
    counters: Counters

    @property
    def running(self) -> int: ...

    @property
    def ready(self) -> bool: ...

    async def infer(self, request: InferRequest, block: Block | None) -> Reply | Failure:
        """The inputs may lie in `block`. Cancelling the call frees its place in the queue."""


class Service:
    def __init__(self, backends: Sequence[Backend], settings: Settings) -> None:
        self.backends, self.settings = backends, settings
        self._by_name = {one.model.name: one for one in backends}

    @property
    def ready(self) -> bool:
        return all(one.ready for one in self.backends)

    def metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "sequence"]
        return {"name": "glassrt", "version": __version__, "extensions": extensions}

    def index(self) -> list[dict[str, str]]:
        states = {n: "READY" if one.ready else "UNAVAILABLE" for n, one in self._by_name.items()}
        return [{"name": n, "version": VERSION, "state": s} for n, s in states.items()]

    def find(self, name: str, version: str | None) -> Backend:
        if name not in self._by_name:
            raise Refusal(404, f"unknown model {quoted(name)}; there are {[*self._by_name]}")
        if version and version != VERSION:
            raise Refusal(404, f'model "{name}" has version {VERSION}, not {quoted(version)}')
        return self._by_name[name]

    async def infer(
        self,
        one: Backend,
        read: Callable[[], Awaitable[tuple[InferRequest, Block | None]]],
        write: Callable[[str, InferRequest, Arrays], T],
    ) -> T:
        """Raises Refusal."""
        counters, timeout, started = one.counters, self.settings.timeout, time.monotonic()
        request, status = None, CLIENT_LEFT
        counters.began()
        try:
            try:
                async with asyncio.timeout(timeout):
                    request, block = await read()
                    one.model.check_sequence(request)
                    reply = await one.infer(request, block)
                if isinstance(reply, Failure):
                    raise Refusal(reply.status, reply.message)
                response = write(one.model.name, request, reply.outputs)
            except InputError as error:
                raise Refusal(400, str(error)) from None
            except TimeoutError:
                if request is None:
                    raise Refusal(408, f"the body did not arrive within {timeout:g} s") from None
                raise Refusal(504, f"no replica answered within {timeout:g} s") from None
            except Refusal:
                raise
            except Exception as error:
                raise Refusal(500, f"the server failed: {error!r}") from None
            status = 200
        except Refusal as refusal:
            status = refusal.status
            if status == 500:
                print(f"error: {one.model.name}: {str(refusal)!r}", file=sys.stderr)
            raise
        finally:
            counters.ended(status)
        counters.answered(time.monotonic() - started, reply.waited)
        if reply.run:
            counters.ran(reply.run, reply.replica)
        return response
