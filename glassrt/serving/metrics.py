"""The server's Prometheus metrics.

Each front end counts in its own row of a shared table, so it needs no lock, and any of them can
give the sums.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.serving.runner import Run
from glassrt.serving.shared_memory import SharedFile

if TYPE_CHECKING:
    from glassrt.serving.frontend.service import Backend

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CLIENT_LEFT = 499  # nginx's status; it appears only here
_SECONDS = [round(scale * 10.0**power, 6) for power in range(-4, 2) for scale in (1, 2.5, 5)]
_SIZES = [float(1 << power) for power in range(9)]
_HISTOGRAMS = {
    "request_seconds": ("From a successful request to its response", _SECONDS),
    "batch_wait_seconds": ("A request's wait in the replica", _SECONDS),
    "compute_seconds": ("One run of the engine, with its copies", _SECONDS),
    "batch_requests": ("Requests in one run", _SIZES),
    "batch_rows": ("Rows in one run", _SIZES),
}

# The columns: two gauges, the statuses, each histogram's buckets and sum, and the replicas' runs.
_IN_FLIGHT, _QUEUED = 0, 1
_STATUSES = {s: 2 + n for n, s in enumerate((200, 400, 408, 413, 415, CLIENT_LEFT, 500, 503, 504))}
*_starts, _RUNS = itertools.accumulate(
    (len(bounds) + 2 for _, bounds in _HISTOGRAMS.values()), initial=2 + len(_STATUSES)
)
_FIRST_BUCKET = dict(zip(_HISTOGRAMS, _starts))


@dataclass(frozen=True)
class Table:
    file: SharedFile
    shape: tuple[int, int, int]  # models, front ends and columns

    @classmethod
    def create(cls, models: int, frontends: int, replicas: int) -> Table:
        # A replica that is being replaced keeps its rank for a while.
        columns = _RUNS + 2 * replicas
        return cls(
            SharedFile.create(8 * models * frontends * columns), (models, frontends, columns)
        )

    def counters(self, frontend: int) -> list[Counters]:
        """For each model."""
        table = np.frombuffer(self.file.map(), np.float64).reshape(self.shape)
        return [Counters(rows, frontend) for rows in table]


class Counters:
    """One model's, as one front end sees them."""

    def __init__(self, rows: np.ndarray, frontend: int) -> None:
        self.rows = rows
        self._own: Any = rows[frontend].data  # a memoryview's items are quicker than an array's
        self._queued: Any = rows[:, _QUEUED].data

    def forget_requests(self) -> None:
        """Those of a front end that has died."""
        self._own[_IN_FLIGHT] = self._own[_QUEUED] = 0

    @property
    def queued(self) -> float:
        """The requests that all front ends have given to the engine's process."""
        return sum(self._queued)

    def enqueued(self, change: int) -> None:
        self._own[_QUEUED] += change

    def began(self) -> None:
        self._own[_IN_FLIGHT] += 1

    def ended(self, status: int) -> None:
        self._own[_IN_FLIGHT] -= 1
        self._own[_STATUSES[status]] += 1

    def answered(self, seconds: float, waited: float) -> None:
        self._observe("request_seconds", seconds)
        self._observe("batch_wait_seconds", waited)

    def ran(self, run: Run, replica: int) -> None:
        self._own[min(_RUNS + replica, len(self._own) - 1)] += 1
        self._observe("compute_seconds", run.seconds)
        self._observe("batch_requests", run.requests)
        if run.rows is not None:
            self._observe("batch_rows", run.rows)

    def _observe(self, name: str, value: float) -> None:
        first, bounds = _FIRST_BUCKET[name], _HISTOGRAMS[name][1]
        self._own[first + bisect.bisect_left(bounds, value)] += 1
        self._own[first + len(bounds) + 1] += value


def page(backends: Sequence[Backend]) -> bytes:
    from prometheus_client import generate_latest

    collector: Any = _Collector(backends)
    return generate_latest(collector)


@dataclass
class _Collector:
    backends: Sequence[Backend]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        def family(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            return kind(f"glassrt_{name}", meaning, labels=["model", *labels])

        counter, gauge = core.CounterMetricFamily, core.GaugeMetricFamily
        in_flight = family(gauge, "requests_in_flight", "Infer requests not yet answered")
        requests = family(counter, "requests", "Infer requests, by HTTP status", "status")
        runs = family(counter, "batches", "Runs of the engine, by replica", "replica")
        replicas = family(gauge, "replicas", "Replicas that are running")
        most_rows = family(gauge, "max_batch_rows", "The most rows joined; 0 if batching is off")
        histograms = {
            name: family(core.HistogramMetricFamily, name, meaning)
            for name, (meaning, _) in _HISTOGRAMS.items()
        }
        for one in self.backends:
            model, rule, sums = one.model.name, one.model.batching, one.counters.rows.sum(0)
            in_flight.add_metric([model], sums[_IN_FLIGHT])
            replicas.add_metric([model], one.running)
            most_rows.add_metric([model], rule.most_rows if rule else 0)
            for status, column in _STATUSES.items():
                if sums[column] or status == 200:
                    requests.add_metric([model, str(status)], sums[column])
            for rank in np.flatnonzero(sums[_RUNS:]):
                runs.add_metric([model, str(rank)], sums[_RUNS + rank])
            for name, (_, bounds) in _HISTOGRAMS.items():
                *counts, total = sums[_FIRST_BUCKET[name] :][: len(bounds) + 2]
                buckets = zip([*map(str, bounds), "+Inf"], itertools.accumulate(counts))
                histograms[name].add_metric([model], list(buckets), total)
        yield from (in_flight, requests, runs, *histograms.values(), replicas, most_rows)
