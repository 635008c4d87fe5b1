"""Starts the engines' processes and the front ends, replaces those that end, and stops them."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from glassrt.serving import resources
from glassrt.serving.frontend.listening import DRAIN_SECONDS, Reservation
from glassrt.serving.isolation import socket_folder
from glassrt.serving.metrics import Table
from glassrt.serving.models import Model, Prepared
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import SharedFile, arena_file
from glassrt.serving.standalone.children import Child
from glassrt.serving.standalone.layout import EngineSlot, Layout
from glassrt.serving.standalone.wire import Health
from glassrt.support.errors import GlassError
from glassrt.support.files import explaining

_RESTART_SECONDS = 1  # the least time between two starts of one process


def serve(
    engines: Iterator[Prepared],
    devices: Sequence[int],
    frontends: int,
    settings: Settings,
    reservation: Reservation,
    announce: Callable[[list[Model]], None],
) -> None:
    """Until it is interrupted."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(socket_folder())
        slots = [
            _slot(next(engines), folder / str(number), device, stack)
            for number, device in enumerate(devices)
        ]
        arenas = [arena_file(settings.max_body_bytes) for _ in range(frontends)]
        table = Table.create(len(slots), frontends, 1)
        layout = Layout(settings, reservation.ports, slots, arenas, table)
        for file in layout.shared_files:
            stack.callback(file.close)
        supervisor = _Supervisor(layout)
        stack.callback(supervisor.stop)
        supervisor.start(reservation)
        announce([slot.model for slot in slots])
        supervisor.watch()


def _slot(prepared: Prepared, stem: Path, device: int, stack: contextlib.ExitStack) -> EngineSlot:
    """The engine goes into a file of our own, so that a restart loads the same one."""
    file, path = stem.with_suffix(".engine"), str(stem.with_suffix(".socket"))
    with explaining(f"cannot write {file}"):
        file.write_bytes(prepared.engine)
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    health = SharedFile.create(Health.NBYTES)
    return EngineSlot(prepared.model, file, device, path, listener.fileno(), health)


class _Supervisor:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        shared = [file.descriptor for file in layout.shared_files]
        threads = resources.engine_threads(layout.settings, len(layout.engines))
        self._engines = {
            Child(
                f'the replica of "{slot.model.name}"',
                f"{__package__}.engine_process",
                (layout, number),
                [*shared, slot.listener],
                threads,
            ): Health(slot.health)
            for number, slot in enumerate(layout.engines)
        }
        module, one_thread = f"{__package__}.frontend_process", {"OPENBLAS_NUM_THREADS": "1"}
        self._frontends = [
            Child("a front end", module, (layout, number), shared, one_thread)
            for number in range(len(layout.arenas))
        ]
        self._started: dict[Child, float] = {}

    def start(self, reservation: Reservation) -> None:
        for child in [*self._engines, *self._frontends]:
            self._start(child)
        for child in self._started:
            child.hear()
        reservation.hand_over()
        for child in self._frontends:
            child.tell("listen")
        for child in self._frontends:
            child.hear()

    def watch(self) -> None:
        stuck_seconds, looked = self._layout.settings.stuck_seconds, time.monotonic()
        while True:
            pipes = {child.pipe: child for child in self._started}
            for pipe in wait(pipes, timeout=1):
                child = pipes[pipe]  # type: ignore[index]
                try:
                    child.hear()
                except GlassError as error:
                    self._replace(child, str(error))
            # If this process has not been running either, the whole server was paused.
            before, looked = looked, time.monotonic()
            for child, health in self._engines.items():
                if health.running and before - health.last_seen > stuck_seconds:
                    self._replace(child, f"{child.label} was in one run for {stuck_seconds:g} s")

    def stop(self) -> None:
        """The front ends go first, once they have answered what they hold."""
        frontends = [child for child in self._frontends if child in self._started]
        deadline = time.monotonic() + DRAIN_SECONDS + 2
        for child in frontends:
            child.process.terminate()
        for child in frontends:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
        for child in self._started:
            child.kill()

    def _start(self, child: Child) -> None:
        child.start()
        self._started[child] = time.monotonic()

    def _replace(self, child: Child, why: str) -> None:
        print(f"error: {why}; starting another", file=sys.stderr)
        child.kill()
        if child in self._engines:
            self._engines[child].report(False)
        time.sleep(max(0, self._started[child] + _RESTART_SECONDS - time.monotonic()))
        self._start(child)
        if child in self._frontends:
            child.tell("listen")
