"""What a server is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    """The counts of replicas and the limits apply to each model."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    frontends: int | None = None
    ray_address: str | None = None
    replicas: int = 1
    max_replicas: int | None = None
    autoscaling: dict[str, Any] = field(default_factory=dict)  # for Ray's AutoscalingConfig
    gpus_per_replica: float | None = None
    cpus_per_replica: float | None = None
    max_batch_size: int | None = None
    batch_wait_ms: float = 2
    max_queue: int = 256
    max_body_mb: float = 64
    timeout: float = 60
    max_sequences: int = 64
    sequence_timeout: float = 60

    @property
    def uses_ray(self) -> bool:
        return self.ray_address is not None or self.replicas != 1 or self.max_replicas is not None

    @property
    def stuck_seconds(self) -> float:
        """A run may include compiling, for an engine that is specialized at first use."""
        return max(300, 2 * self.timeout)

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * (1 << 20))
