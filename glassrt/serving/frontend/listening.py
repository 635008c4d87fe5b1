"""A front end's ports, and its event loop."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glassrt.serving.signals import SIGNALS
from glassrt.support.errors import GlassError
from glassrt.support.files import cause_of

if TYPE_CHECKING:
    from glassrt.serving.frontend.service import Service
    from glassrt.serving.shared_memory import Arena

DRAIN_SECONDS = 20
_BACKLOG = 2048


@dataclass(frozen=True)
class Ports:
    host: str  # numeric
    http: int
    grpc: int | None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Reservation:
    """Ports are bound before the build, so that one in use shows at once."""

    def __init__(self, host: str, http: int, grpc: int | None) -> None:
        with contextlib.ExitStack() as stack:
            host, http = stack.enter_context(bound(host, http)).getsockname()[:2]
            if grpc is not None:
                grpc = stack.enter_context(bound(host, grpc)).getsockname()[1]
            self.ports, self.close = Ports(host, http, grpc), stack.pop_all().close

    def hand_over(self) -> None:
        """Front ends share their ports, and would share them with another server just as well."""
        self.close()
        for port in filter(None, [self.ports.http, self.ports.grpc]):
            bound(self.ports.host, port).close()


def bound(host: str, port: int, shared: bool = False) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        with contextlib.ExitStack() as unless_bound:
            listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if shared:  # the kernel then spreads the connections
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind(address)
            unless_bound.pop_all()
    except (OSError, UnicodeError) as error:
        raise GlassError(f"cannot listen on {host}, port {port}: {cause_of(error)}") from None
    return listener


def run(main: Coroutine[Any, Any, None]) -> None:
    import uvloop

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main)


async def answer_until_signalled(
    service: Service, arena: Arena, ports: Ports, listening: Callable[[], None]
) -> None:
    """After SIGINT or SIGTERM, it stops accepting, and finishes what it has."""
    from glassrt.serving.frontend.connection import Connections
    from glassrt.serving.frontend.endpoints import Endpoints

    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    for number in SIGNALS:
        loop.add_signal_handler(number, signalled.set)
    connections = Connections(Endpoints(service).handle, arena, service.settings)
    listener = bound(ports.host, ports.http, shared=True)
    http = await loop.create_server(connections.new, sock=listener, backlog=_BACKLOG)
    grpc = None
    if ports.grpc:
        from glassrt.serving.frontend import grpc_service

        grpc = grpc_service.GrpcServer(service)
        await grpc.start(ports.address(ports.grpc))
    deadlines = asyncio.create_task(connections.enforce_deadlines())
    listening()

    await signalled.wait()
    http.close()
    draining = [asyncio.create_task(connections.drain())]
    if grpc:
        draining.append(asyncio.create_task(grpc.stop(DRAIN_SECONDS - 0.5)))
    await asyncio.wait(draining, timeout=DRAIN_SECONDS)
    deadlines.cancel()
