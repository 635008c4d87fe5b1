"""The gRPC calls."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from glassrt.serving.frontend import grpc_protocol
from glassrt.serving.frontend.grpc_messages import MESSAGES, SERVICE
from glassrt.serving.frontend.service import Backend, Refusal, Service
from glassrt.serving.protocol import InferRequest
from glassrt.support.errors import GlassError

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_LONGEST_DETAILS = 1500  # they travel in a header, which clients limit
_MOST_STREAMED = 64  # a stream's requests that are under way at once


class GrpcServer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._stream_readers: set[asyncio.Task[None]] = set()
        options = {
            "grpc.so_reuseport": 1,  # several processes may listen at one address
            "grpc.max_receive_message_length": min(service.settings.max_body_bytes, (1 << 31) - 1),
            "grpc.max_send_message_length": -1,
            "grpc.enable_channelz": 0,
        }
        handlers = grpc.method_handlers_generic_handler(SERVICE, self._handlers())
        self._server = grpc.aio.server(handlers=[handlers], options=list(options.items()))

    async def start(self, address: str) -> None:
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise GlassError(f"cannot listen for gRPC on {address}") from None
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        """Each stream ends once it has answered the requests that it has taken."""
        for reader in self._stream_readers:
            reader.cancel()
        await self._server.stop(seconds)

    def _handlers(self) -> dict[str, Any]:
        service, find = self._service, self._find
        idle = service.settings.sequence_timeout
        questions: dict[str, tuple[str, str, Callable[[Any], Any]]] = {
            "ServerLive": ("Empty", "ServerLiveResponse", lambda _: {"live": True}),
            "ServerReady": ("Empty", "ReadyResponse", lambda _: {"ready": service.ready}),
            "ServerMetadata": ("Empty", "ServerMetadataResponse", lambda _: service.metadata()),
            "ModelReady": ("ModelRequest", "ReadyResponse", self._model_ready),
            "ModelMetadata": (
                "ModelRequest",
                "ModelMetadataResponse",
                lambda asked: find(asked).model.metadata(),
            ),
            "ModelConfig": (
                "ModelRequest",
                "ModelConfigResponse",
                lambda asked: {"config": find(asked).model.configuration(idle)},
            ),
            "RepositoryIndex": ("RepositoryIndexRequest", "RepositoryIndexResponse", self._index),
        }
        # On the wire, a unary call is a stream of one. Taken as that, its arrival can time out.
        unary = grpc.stream_unary_rpc_method_handler
        return {
            **{name: unary(functools.partial(self._tell, *how)) for name, how in questions.items()},
            "ModelInfer": unary(self._model_infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._model_stream_infer),
        }

    def _find(self, asked: Any) -> Backend:
        return self._service.find(asked.name, asked.version)

    def _model_ready(self, asked: Any) -> dict[str, bool]:
        try:
            return {"ready": self._find(asked).ready}
        except Refusal:
            return {"ready": False}

    def _index(self, asked: Any) -> dict[str, Any]:
        models = self._service.index()
        return {"models": [one for one in models if one["state"] == "READY" or not asked.ready]}

    async def _tell(
        self, takes: str, gives: str, answer: Callable[[Any], Any], _: Any, context: Any
    ) -> bytes:
        try:
            asked = grpc_protocol.parse(takes, await self._only_message(context))
            return ParseDict(answer(asked), MESSAGES[gives]()).SerializeToString()
        except Refusal as refusal:
            return _refuse(context, refusal)

    async def _model_infer(self, _: Any, context: Any) -> bytes:
        try:
            message, raw = grpc_protocol.parse_infer(await self._only_message(context))
            return (await self._infer(message, raw)).SerializeToString()
        except Refusal as refusal:
            return _refuse(context, refusal)

    async def _only_message(self, context: Any) -> bytes:
        timeout = self._service.settings.timeout
        try:
            async with asyncio.timeout(timeout):
                data = await context.read()
        except TimeoutError:
            raise Refusal(408, f"the request did not arrive within {timeout:g} s") from None
        if data is grpc.aio.EOF:
            raise Refusal(400, "the call has no request")
        return data

    async def _infer(self, message: Any, raw: list[memoryview], after: Any = None) -> Any:
        one = self._service.find(message.model_name, message.model_version)

        async def read() -> tuple[InferRequest, None]:
            return grpc_protocol.read_request(message, raw, *one.model.specs), None

        if after and one.model.has_state:
            await asyncio.wait([after])
        return await self._service.infer(one, read, grpc_protocol.write_response)

    async def _model_stream_infer(self, _: Any, context: Any) -> None:
        """Requests run together, but for those of one sequence. Responses keep their order."""
        room = asyncio.Semaphore(min(_MOST_STREAMED, self._service.settings.max_queue))
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        latest: dict[Any, Any] = {}  # the task of each sequence's last request

        async def answer(data: bytes) -> bytes:
            response, key = MESSAGES["ModelStreamInferResponse"](), None
            try:
                message, raw = grpc_protocol.parse_infer(data)
                response.infer_response.id = message.id
                key = message.model_name, grpc_protocol.sequence_of(message)
                before, latest[key] = latest.get(key), asyncio.current_task()
                response.infer_response.CopyFrom(await self._infer(message, raw, before))
            except Refusal as refusal:
                response.error_message = str(refusal)
            response.infer_response.parameters["triton_final_response"].bool_param = True
            if latest.get(key) is asyncio.current_task():
                del latest[key]
            return response.SerializeToString()

        async def read() -> None:
            try:
                while await room.acquire() and (data := await context.read()) is not grpc.aio.EOF:
                    answers.put_nowait(asyncio.create_task(answer(data)))
            finally:
                answers.put_nowait(None)

        reader = asyncio.create_task(read())
        self._stream_readers.add(reader)
        try:
            while task := await answers.get():
                data = await task
                async with asyncio.timeout(self._service.settings.timeout):
                    await context.write(data)
                room.release()
            if reader.cancelled():
                _refuse(context, Refusal(503, "the server is stopping"))
        except TimeoutError:
            _refuse(context, Refusal(408, "the client is not taking its responses"))
        finally:
            self._stream_readers.remove(reader)
            reader.cancel()
            while not answers.empty():
                if task := answers.get_nowait():
                    task.cancel()


def _refuse(context: Any, refusal: Refusal) -> bytes:
    context.set_code(_CODES[refusal.status])
    context.set_details(
        str(refusal).encode(errors="replace")[:_LONGEST_DETAILS].decode(errors="ignore")
    )
    return b""
