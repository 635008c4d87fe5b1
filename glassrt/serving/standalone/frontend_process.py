"""A process that answers HTTP and gRPC. A server may have several, on the same ports."""

from __future__ import annotations

import contextlib
import gc
import importlib
import resource
from multiprocessing.connection import Connection

from glassrt.serving.frontend import listening
from glassrt.serving.frontend.service import Service
from glassrt.serving.shared_memory import Arena
from glassrt.serving.standalone.children import run_as_child
from glassrt.serving.standalone.layout import Layout
from glassrt.serving.standalone.link import Link
from glassrt.serving.standalone.polling import Poller
from glassrt.serving.standalone.wire import Health


def main(orders: tuple[Layout, int], supervisor: Connection) -> None:
    layout, number = orders
    with contextlib.suppress(ValueError, OSError):  # the usual limit is 1,024 connections
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for module in ["endpoints", *["grpc_service"] * bool(layout.ports.grpc)]:
        importlib.import_module(f"glassrt.serving.frontend.{module}")  # while the engines load
    gc.freeze()  # or each full collection would pause the requests to look at every module
    supervisor.send(None)
    supervisor.recv()
    listening.run(_serve(layout, number, supervisor))


async def _serve(layout: Layout, number: int, supervisor: Connection) -> None:
    arena, settings = Arena(layout.arenas[number]), layout.settings
    # Only a machine with cores to spare has several front ends.
    poller = Poller() if len(layout.arenas) > 1 else None
    links = [
        Link(
            x.model,
            counters,
            Health(x.health),
            arena,
            x.socket_path,
            number,
            settings.max_queue,
            poller,
        )
        for x, counters in zip(layout.engines, layout.table.counters(number))
    ]
    for link in links:
        link.counters.forget_requests()
        await link.connect()
    await listening.answer_until_signalled(
        Service(links, settings), arena, layout.ports, lambda: supervisor.send(None)
    )
    for link in links:
        link.close()


if __name__ == "__main__":
    run_as_child(main)
