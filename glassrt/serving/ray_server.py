"""The server on Ray Serve. The command's own process is its one front end."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from glassrt.serving import cluster, resources
from glassrt.serving.frontend import listening
from glassrt.serving.frontend.listening import Ports, Reservation
from glassrt.serving.frontend.service import Service
from glassrt.serving.isolation import environment
from glassrt.serving.metrics import Counters, Table
from glassrt.serving.models import Model, ModelFile, prepare_each, prepare_in_subprocess
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import Arena, arena_file
from glassrt.serving.signals import ignore_signals, interrupt_on_signals
from glassrt.support.errors import notice


def serve(
    files: list[ModelFile],
    target: str,
    settings: Settings,
    reservation: Reservation,
    announce: Callable[[Ports, str, list[Model]], None],
) -> None:
    start, ports = _on_cluster if settings.ray_address else _locally, reservation.ports
    label = f"{socket.gethostname()}-{ports.host}-{ports.http}"
    counters = Table.create(len(files), 1, settings.most_replicas).counters(0)
    with start(files, target, settings, label, counters) as (target, deployed), _counting(deployed):
        reservation.hand_over()
        service, arena = Service(deployed, settings), Arena(arena_file(settings.max_body_bytes))
        ready = functools.partial(announce, ports, target, [one.model for one in deployed])
        listening.run(listening.answer_until_signalled(service, arena, ports, ready))
        ignore_signals()


@contextlib.contextmanager
def _locally(
    files: list[ModelFile], target: str, settings: Settings, label: str, counters: list[Counters]
) -> Iterator[Any]:
    count = len(files)
    engines = list(prepare_each(files, target, settings, prepare_in_subprocess))
    with (
        environment(resources.local_threads(settings, count)),
        cluster.local_ray(num_cpus=resources.local_cpus(settings, count)),
    ):
        import ray

        from glassrt.serving import deployment

        interrupt_on_signals()
        gpus = ray.cluster_resources().get("GPU", 0)
        asked = resources.replica_resources(settings, target, count, gpus)
        stored = [(prepared.model, ray.put(prepared.engine)) for prepared in engines]
        engines.clear()
        with deployment.applications(label, shared=False) as prefix:
            yield target, deployment.deploy(stored, counters, prefix, settings, asked)


@contextlib.contextmanager
def _on_cluster(
    files: list[ModelFile], target: str, settings: Settings, label: str, counters: list[Counters]
) -> Iterator[Any]:
    assert settings.ray_address
    with cluster.joined_ray(settings.ray_address):
        import ray

        from glassrt.serving import deployment

        interrupt_on_signals()
        deployment.autoscaling_of(settings)  # a mistake in it shows before the builds
        gpus = ray.cluster_resources().get("GPU", 0)
        if target == "auto":
            target = "cuda" if gpus or settings.gpus_per_replica else "cpu"
            if target == "cpu":
                notice("using the CPU: the cluster has no GPU")
        resources.check_target(target, settings)
        asked = resources.replica_resources(settings, target, len(files), gpus)
        prepare = functools.partial(deployment.prepare_on_cluster, gpus=asked["num_gpus"])
        with deployment.applications(label, shared=True) as prefix:
            engines = prepare_each(files, target, settings, prepare)
            stored = [(prepared.model, ray.put(prepared.engine)) for prepared in engines]
            yield target, deployment.deploy(stored, counters, prefix, settings, asked)


@contextlib.contextmanager
def _counting(deployed: Sequence[Any]) -> Iterator[None]:
    """Keeps the counts of running replicas up to date."""
    from glassrt.serving.deployment import count_replicas

    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(0.5):
            count_replicas(deployed)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join(2)
