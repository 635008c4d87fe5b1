"""The server's Prometheus metrics. Replicas report with their replies, so one page has them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from glassrt.serving.deployment import Deployed
from glassrt.serving.replica import Reply

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = [scale * 10.0**power for power in range(-4, 2) for scale in (1, 2.5, 5)]
_SIZES = [1 << power for power in range(9)]


class Metrics:
    def __init__(self, models: Sequence[Deployed]) -> None:
        self._registry = CollectorRegistry()

        def make(kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
            labels = ("model", *labels)
            return kind(name, meaning, labels, "glassrt", registry=self._registry, **more)

        def seconds(name: str, meaning: str) -> Any:
            return make(Histogram, name, meaning, buckets=[round(s, 6) for s in _SECONDS])

        self.in_flight = make(Gauge, "requests_in_flight", "Infer requests not yet answered")
        self._requests = make(Counter, "requests", "Infer requests, by HTTP status", "status")
        self._batches = make(Counter, "batches", "Runs of the engine, by replica", "replica")
        self._latency = seconds("request_seconds", "From a successful request to its response")
        self._waited = seconds("batch_wait_seconds", "A request's wait in the replica")
        self._compute = seconds("compute_seconds", "One run of the engine, with its copies")
        self._joined = make(Histogram, "batch_requests", "Requests in one run", buckets=_SIZES)
        self._rows = make(Histogram, "batch_rows", "Rows in one run", buckets=_SIZES)
        replicas = make(Gauge, "replicas", "Replicas that are running")
        most_rows = make(Gauge, "max_batch_rows", "The most rows joined; 0 if batching is off")
        for one in models:
            name, rule = one.model.name, one.model.batching
            replicas.labels(name).set_function(lambda one=one: one.running)
            most_rows.labels(name).set(rule.most_rows if rule else 0)
            self._requests.labels(name, 200)
            for metric in (self.in_flight, self._latency, self._compute, self._joined):
                metric.labels(name)

    def record(self, model: str, reply: Reply, seconds: float) -> None:
        self._requests.labels(model, reply.status).inc()
        if reply.waited is not None:
            self._latency.labels(model).observe(seconds)
            self._waited.labels(model).observe(reply.waited)
        if reply.run is not None:
            self._batches.labels(model, reply.replica).inc()
            self._compute.labels(model).observe(reply.run.seconds)
            self._joined.labels(model).observe(reply.run.requests)
            if reply.run.rows is not None:
                self._rows.labels(model).observe(reply.run.rows)

    def page(self) -> bytes:
        return generate_latest(self._registry)
