"""What each replica asks of Ray."""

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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"OMP_NUM_THREADS": str(max(1, (cores or 1) // (models * settings.most_replicas)))}
