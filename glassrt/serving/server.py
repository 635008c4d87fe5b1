"""A server's life: take the ports, prepare the engines, answer until a signal comes, and stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from glassrt.serving import resources
from glassrt.serving.frontend.listening import Ports, Reservation
from glassrt.serving.models import Model, ModelFile, prepare_each, prepare_in_subprocess
from glassrt.serving.settings import Settings
from glassrt.serving.signals import until_signalled
from glassrt.targets import resolve_target

Announce = Callable[[Ports, str, list[Model]], None]  # with the target


def serve(files: list[ModelFile], target: str, settings: Settings, announce: Announce) -> None:
    """Returns after SIGINT or SIGTERM. It empties `files`, to free their weights."""
    reservation = Reservation(settings.host, settings.port, settings.grpc_port)
    with until_signalled(), contextlib.closing(reservation):
        if not settings.ray_address:
            target = resolve_target(target).name
            resources.check_target(target, settings)
        if settings.uses_ray:
            from glassrt.serving import ray_server

            ray_server.serve(files, target, settings, reservation, announce)
            return
        from glassrt.serving.standalone import supervisor

        devices = resources.devices(settings, target, len(files))
        supervisor.serve(
            prepare_each(files, target, settings, prepare_in_subprocess),
            devices,
            resources.frontends(settings, target),
            settings,
            reservation,
            lambda models: announce(reservation.ports, target, models),
        )
