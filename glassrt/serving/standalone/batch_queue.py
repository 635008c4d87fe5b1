"""The requests that wait for an engine, and when each batch of them starts."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from glassrt.serving.batching import Arrays, BatchRule
from glassrt.serving.standalone.wire import Infer


class Job:
    __slots__ = ("inputs", "key", "message", "peer", "rows")

    def __init__(self, peer: Any, message: Infer, inputs: Arrays, rule: BatchRule | None) -> None:
        self.peer, self.message, self.inputs = peer, message, inputs
        self.key: Hashable | None = rule.key(inputs) if rule else None
        self.rows = rule.rows(inputs) if rule and self.key is not None else 0


class BatchQueue:
    def __init__(self, rule: BatchRule | None, wait_seconds: float) -> None:
        self._most_rows, self._wait_seconds = rule.most_rows if rule else 1, wait_seconds
        self.jobs: list[Job] = []  # the oldest first
        self._clients = 0

    @property
    def deadline(self) -> float:
        """When the oldest request stops waiting for others."""
        return self.jobs[0].message.sent + self._wait_seconds if self.jobs else math.inf

    def answering(self, count: int) -> None:
        """The clients of so many requests are about to be answered, and may soon send more."""
        self._clients = count + len(self.jobs)

    def take(self, now: float, idle: bool) -> list[Job]:
        """The next batch, or none if it should wait. `idle` is whether nothing is running."""
        if not self.jobs:
            return []
        first = self.jobs[0]
        if first.key is None:
            return [self.jobs.pop(0)]
        batch, others, room, full = [], [], self._most_rows, False
        for position, job in enumerate(self.jobs):
            if job.key != first.key:
                others.append(job)
            elif job.rows > room:
                others.append(job)
                full = True
            else:
                batch.append(job)
                room -= job.rows
                if not room:
                    others += self.jobs[position + 1 :]
                    full = True
                    break
        # An idle engine waits only when it has several requests, and fewer than it just had.
        worth_waiting = not idle or (not others and 1 < len(batch) < self._clients)
        if worth_waiting and not full and now < self.deadline:
            return []
        self.jobs = others
        return batch
