"""A server's life: prepare the engines, start Ray and the replicas, answer HTTP, and stop."""

from __future__ import annotations

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from glassrt.serving import cluster, resources
from glassrt.serving.isolation import environment
from glassrt.serving.models import Model, ModelFile, Prepared, prepare_in_subprocess
from glassrt.serving.settings import Settings
from glassrt.support.errors import GlassError, notice
from glassrt.support.files import cause_of, explaining
from glassrt.targets import resolve_target

Announce = Callable[[str, str, list[Model]], None]  # the URL, the target and the models
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_SECONDS = 20
_IDLE_CONNECTION_SECONDS = 75  # longer than load balancers keep theirs


def serve(files: list[ModelFile], target: str, settings: Settings, announce: Announce) -> None:
    """Returns after SIGINT or SIGTERM. It empties `files`, to free their weights."""
    with _until_signalled(), _bound(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        start = _on_cluster if settings.ray_address else _locally
        with start(files, target, settings, f"{socket.gethostname()}-{host}-{port}") as started:
            target, deployed = started
            with explaining(f"cannot listen on port {port}"):
                listener.listen(2048)
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            announce(url, target, [one.model for one in deployed])
            _answer_http(listener, deployed, settings)


@contextlib.contextmanager
def _locally(files: list[ModelFile], target: str, settings: Settings, label: str) -> Iterator[Any]:
    target, count = resolve_target(target).name, len(files)
    _check_target(target, settings)
    engines = []
    while files:
        engines.append(_told(prepare_in_subprocess(files.pop(0), target, settings.max_batch_size)))
    with (
        environment(resources.local_threads(settings, count)),
        cluster.local_ray(num_cpus=resources.local_cpus(settings, count)),
    ):
        import ray

        from glassrt.serving import deployment

        _interrupt_on_signals()
        gpus = ray.cluster_resources().get("GPU", 0)
        asked = resources.replica_resources(settings, target, count, gpus)
        stored = [(prepared.model, ray.put(prepared.engine)) for prepared in engines]
        engines.clear()
        with deployment.applications(label, shared=False) as prefix:
            yield target, deployment.deploy(stored, prefix, settings, asked)


@contextlib.contextmanager
def _on_cluster(
    files: list[ModelFile], target: str, settings: Settings, label: str
) -> Iterator[Any]:
    assert settings.ray_address
    with cluster.joined_ray(settings.ray_address):
        import ray

        from glassrt.serving import deployment

        _interrupt_on_signals()
        deployment.autoscaling_of(settings)  # a mistake in it shows before the builds
        gpus = ray.cluster_resources().get("GPU", 0)
        if target == "auto":
            target = "cuda" if gpus or settings.gpus_per_replica else "cpu"
            if target == "cpu":
                notice("using the CPU: the cluster has no GPU")
        _check_target(target, settings)
        asked = resources.replica_resources(settings, target, len(files), gpus)

        def store(file: ModelFile) -> tuple[Model, Any]:
            rows, share = settings.max_batch_size, asked["num_gpus"]
            prepared = _told(deployment.prepare_on_cluster(file, target, rows, share))
            return prepared.model, ray.put(prepared.engine)

        with deployment.applications(label, shared=True) as prefix:
            stored = [store(files.pop(0)) for _ in range(len(files))]
            yield target, deployment.deploy(stored, prefix, settings, asked)


def _check_target(target: str, settings: Settings) -> None:
    if settings.gpus_per_replica and target != "cuda":
        raise GlassError(f"--gpus-per-replica was given, but the target is {target}")


def _told(result: Prepared | GlassError) -> Prepared:
    if isinstance(result, GlassError):
        raise result
    for message in result.notices:
        notice(message)
    return result


def _answer_http(listener: socket.socket, deployed: Sequence[Any], settings: Settings) -> None:
    """On a signal, uvicorn stops accepting, finishes what it has, and raises the signal again."""
    import uvicorn

    from glassrt.serving.deployment import count_replicas
    from glassrt.serving.endpoints import Endpoints

    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(0.5):
            count_replicas(deployed)

    config = uvicorn.Config(
        Endpoints(deployed, settings).application(),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        uvicorn.Server(config).run([listener])
    finally:
        stopped.set()
        watcher.join(2)


def _bound(host: str, port: int) -> socket.socket:
    """Bound before the build, so that a port in use shows at once. It listens only when ready."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        with contextlib.ExitStack() as unless_bound:
            listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            unless_bound.pop_all()
    except (OSError, UnicodeError) as error:
        raise GlassError(f"cannot listen on {host}, port {port}: {cause_of(error)}") from None
    return listener


def _interrupt_on_signals() -> None:
    """The first signal unwinds the stack. Later ones must not cut the cleaning up short."""

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)


@contextlib.contextmanager
def _until_signalled() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    _interrupt_on_signals()
    try:
        yield
    except KeyboardInterrupt:
        pass
    except SystemExit as stop:
        if stop.code != signal.SIGTERM:  # what the handler that `ray.init` installs exits with
            raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
