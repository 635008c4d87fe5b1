"""The GPUs and the cores that replicas and front ends get."""

from __future__ import annotations

import math
import os
from typing import Any

from glassrt.serving.settings import Settings
from glassrt.support.errors import GlassError


def replica_resources(settings: Settings, target: str, models: int, gpus: float) -> dict[str, Any]:
    """`gpus` is how many Ray has. A cluster may get more, but a local Ray never will."""
    cpus = 1 if settings.cpus_per_replica is None else settings.cpus_per_replica
    share = settings.gpus_per_replica
    if target != "cuda":
        return {"num_cpus": cpus, "num_gpus": 0}
    if settings.ray_address:
        return {"num_cpus": cpus, "num_gpus": share or 1}
    if not gpus:
        raise GlassError("the driver has a GPU, but Ray found none; check that nvidia-smi works")
    replicas = models * settings.most_replicas
    # Ray counts in ten-thousandths, and a replica never spans two GPUs.
    share = share or (10_000 // math.ceil(replicas / gpus)) / 10_000
    if replicas > gpus * (10_000 // max(1, round(share * 10_000))):
        raise GlassError(
            f"{replicas} replicas with {share:g} of a GPU each do not fit on {gpus:g}; "
            "lower --gpus-per-replica, or leave it out"
        )
    return {"num_cpus": cpus, "num_gpus": share}


def local_cpus(settings: Settings, models: int) -> int:
    """Ray's CPUs are only a count. A local Ray gets enough to start every replica."""
    return models * settings.most_replicas * math.ceil(settings.cpus_per_replica or 1)


def local_threads(settings: Settings, models: int) -> dict[str, str]:
    """Shares the cores among replicas. Ray would give NumPy as many threads as a replica's CPUs."""
    if settings.cpus_per_replica is not None or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, _cores() // (models * settings.most_replicas)))}


def engine_threads(settings: Settings, models: int) -> dict[str, str]:
    """The same without Ray."""
    if settings.cpus_per_replica is None or "OMP_NUM_THREADS" in os.environ:
        return local_threads(settings, models)
    return {"OMP_NUM_THREADS": str(max(1, int(settings.cpus_per_replica)))}


def devices(settings: Settings, target: str, models: int) -> list[int]:
    """Without Ray, each model's GPU. They take turns."""
    if target != "cuda":
        return [0] * models
    from cuda.bindings import driver as cu

    from glassrt.runtime.cuda.driver import check

    gpus = check(cu.cuDeviceGetCount())
    replica_resources(settings, target, models, gpus)  # refuses shares that do not fit
    return [number % gpus for number in range(models)]


def frontends(settings: Settings, target: str) -> int:
    """A GPU answers more requests than one event loop can take in. A CPU needs the cores itself."""
    return settings.frontends or (min(8, max(1, _cores() // 2)) if target == "cuda" else 1)


def check_target(target: str, settings: Settings) -> None:
    if settings.gpus_per_replica and target != "cuda":
        raise GlassError(f"--gpus-per-replica was given, but the target is {target}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
