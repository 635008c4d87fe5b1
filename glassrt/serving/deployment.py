"""Models as Ray Serve applications. Routing, queueing, restarts and scaling are all Ray's."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.config import AutoscalingConfig
from ray.serve.exceptions import BackPressureError, RayServeException

from glassrt.serving.metrics import Counters
from glassrt.serving.models import Model, ModelFile, prepare
from glassrt.serving.protocol import InferRequest
from glassrt.serving.replica import Replica
from glassrt.serving.router import OneAtATimeRouter
from glassrt.serving.runner import DIED, Failure, Reply, queue_is_full
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import Block
from glassrt.support.errors import GlassError, notice

_LOGGING: Any = {"log_level": "WARNING", "enable_access_log": False}
# By default, Ray looks again for a replica with room after as much as half a second.
_ROUTING: Any = {"request_router_class": OneAtATimeRouter, "max_backoff_s": 0.1}
_PATIENCE_SECONDS = 45


@dataclass
class Deployed:
    model: Model
    counters: Counters
    application: str
    handle: Any
    scales_to_zero: bool
    running: int = 0

    @property
    def ready(self) -> bool:
        return self.running > 0 or self.scales_to_zero

    async def infer(self, request: InferRequest, block: Block | None) -> Reply | Failure:
        # Ray reads the arrays later, when a cancelled request's block may be another's.
        inputs = {name: array.copy() for name, array in request.inputs.items()}
        response = self.handle.remote(dataclasses.replace(request, inputs=inputs))
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return Failure(503, "Ray cancelled the request")
        except BackPressureError:
            return queue_is_full(self.model.name)
        except RayActorError:
            return DIED
        except RayTaskError as error:
            return Failure(500, f"the replica failed: {error.cause!r}")
        except (RayError, RayServeException) as error:
            return Failure(503, f"no replica could answer: {_last_line(str(error))}")


def prepare_on_cluster(file: ModelFile, target: str, most_rows: int | None, gpus: float) -> Any:
    """On a node with a GPU like the replicas', which this machine need not have."""
    task = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=1, max_retries=0)(prepare)
    result = task.remote(file, target, most_rows)
    if gpus and not ray.wait([result], timeout=_PATIENCE_SECONDS)[0]:
        notice(f"{file.name} is still building, or waiting for a free GPU; see `ray status`")
    try:
        return ray.get(result)
    except RayError as error:
        return GlassError(f"{file.name}: the build failed on the cluster: {_last_line(str(error))}")


def autoscaling_of(settings: Settings, held: int = 8) -> AutoscalingConfig | None:
    if settings.max_replicas is None:
        return None
    limits: Any = {"min_replicas": settings.replicas, "max_replicas": settings.max_replicas}
    known = AutoscalingConfig.model_fields.keys() - limits.keys()
    for key in settings.autoscaling.keys() - known:
        raise GlassError(f"--autoscaling has no setting {key!r}; choose from {sorted(known)}")
    try:
        # A replica is busy enough when it has one full batch.
        usual = {"target_ongoing_requests": held / 2, "initial_replicas": settings.replicas or 1}
        return AutoscalingConfig(**(limits | usual | settings.autoscaling))
    except (ValueError, TypeError) as error:
        raise GlassError(f"--autoscaling: {error}") from None


@contextlib.contextmanager
def applications(label: str, shared: bool) -> Iterator[str]:
    """Gives the prefix of this server's applications. A `shared` cluster is left as it was found,
    but for any applications that a killed server at the same address left there."""
    prefix = f"glassrt-{_plain(label)}-"

    def delete() -> None:
        for name in serve.status().applications:
            if name.startswith(prefix):
                serve.delete(name)

    # A filter, because Serve sets its logger's level again. Clients are told of these warnings.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    was_running = _serve_is_running()
    if was_running:
        delete()
    try:
        yield prefix
    finally:
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            if shared and _serve_is_running():
                delete()
                if not was_running and not serve.status().applications:
                    serve.shutdown()  # or whoever uses Serve next would get no HTTP proxies


def deploy(
    models: Sequence[tuple[Model, Any]],
    counters: Sequence[Counters],
    prefix: str,
    settings: Settings,
    resources: dict[str, Any],
) -> list[Deployed]:
    """Each model comes with a reference to its engine. Returns once all replicas have started."""
    targets = [
        serve.RunTarget(
            _application(model, stored, settings, resources),
            name=f"{prefix}{number}",
            route_prefix=None,
        )
        for number, (model, stored) in enumerate(models)
    ]
    # Clients are served by this process. A cluster's own proxies are left as they are.
    if not _serve_is_running():
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
    handles = serve.run_many(targets, wait_for_applications_running=False)
    deployed = [
        Deployed(model, own, target.name, handle, scales_to_zero=settings.replicas == 0)
        for (model, _), own, target, handle in zip(models, counters, targets, handles)
    ]
    patience = time.monotonic() + _PATIENCE_SECONDS
    for one in deployed:
        while (status := serve.status().applications[one.application]).status != "RUNNING":
            why = " ".join(d.message for d in status.deployments.values()) or status.message
            if status.status == "DEPLOY_FAILED":
                raise GlassError(f"{one.model.name}: a replica could not start: {_last_line(why)}")
            if time.monotonic() > patience:
                notice(f"still waiting for the replicas of {one.model.name}. {why}")
                patience += _PATIENCE_SECONDS
            time.sleep(0.1)
        # A handle connects at its first call, which would block the event loop for a while.
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            one.handle.remote(None).result(timeout_s=_PATIENCE_SECONDS)
    count_replicas(deployed)
    return deployed


def count_replicas(deployed: Sequence[Deployed]) -> None:
    try:
        statuses = serve.status().applications
    except (RayError, RayServeException):
        return  # replicas go on answering while Ray restarts its controller
    for one in deployed:
        status = statuses.get(one.application)
        states = [d.replica_states for d in status.deployments.values()] if status else []
        one.running = sum(n for s in states for state, n in s.items() if state == "RUNNING")


def _application(model: Model, stored: Any, settings: Settings, resources: dict[str, Any]) -> Any:
    held = model.held_requests
    scaling = autoscaling_of(settings, held)
    count: Any = {"autoscaling_config": scaling} if scaling else {"num_replicas": settings.replicas}
    deployment = serve.deployment(
        name=_plain(model.name),
        ray_actor_options=resources,
        max_ongoing_requests=held,
        max_queued_requests=settings.max_queue,
        request_router_config=_ROUTING,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=_LOGGING,
        **count,
    )
    return deployment(Replica).bind(model, [stored], settings)


def _serve_is_running() -> bool:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def _plain(name: str) -> str:
    """Ray puts these names in file names and identifiers."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:100]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
