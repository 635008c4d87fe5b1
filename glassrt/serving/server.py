"""A server's life: take the ports, prepare the engines, answer until a signal comes, and stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from glassrt.serving import resources
from glassrt.serving.frontend.listening import Ports, bound
from glassrt.serving.models import Model, ModelFile, prepare_each, prepare_in_subprocess
from glassrt.serving.settings import Settings
from glassrt.serving.signals import until_signalled
from glassrt.targets import resolve_target

Announce = Callable[[Ports, str, list[Model]], None]  # with the target


def serve(files: list[ModelFile], target: str, settings: Settings, announce: Announce) -> None:
    """Returns after SIGINT or SIGTERM. It empties `files`, to free their weights."""
    with until_signalled(), _reserved(settings) as ports:
        if not settings.ray_address:
            target = resolve_target(target).name
            resources.check_target(target, settings)
        if settings.uses_ray:
            from glassrt.serving import ray_server

            ray_server.serve(files, target, settings, ports, announce)
            return
        from glassrt.serving.standalone import supervisor

        devices = resources.devices(settings, target, len(files))
        supervisor.serve(
            prepare_each(files, target, settings, prepare_in_subprocess),
            devices,
            resources.frontends(settings, target),
            settings,
            ports,
            lambda models: announce(ports, target, models),
        )


@contextlib.contextmanager
def _reserved(settings: Settings) -> Iterator[Ports]:
    """Bound before the build, so that a port in use shows at once. Front ends listen later."""
    with contextlib.ExitStack() as stack:
        host, http = stack.enter_context(bound(settings.host, settings.port)).getsockname()[:2]
        grpc = settings.grpc_port
        if grpc is not None:
            grpc = stack.enter_context(bound(host, grpc)).getsockname()[1]
        yield Ports(host, http, grpc)
