"""Lets one thread take turns at many tasks, each of which waits for work in the background."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Jobs: TypeAlias = Sequence[futures.Future[Any]]
Task: TypeAlias = Generator[Jobs, None, T]  # yields the jobs that it has to wait for


def interleaved(tasks: Iterable[Task[T]], most_jobs: int) -> Iterator[T]:
    """Their results, as they end. The next task starts only when no earlier one can go on, and
    fewer than `most_jobs` are unfinished.
    """
    waiting = list(tasks)[::-1]
    started: dict[Task[T], Jobs] = {}
    while waiting or started:
        started = {task: [x for x in jobs if not x.done()] for task, jobs in started.items()}
        unfinished = {job for jobs in started.values() for job in jobs}
        task = next((task for task, jobs in started.items() if not jobs), None)
        if task is None and waiting and len(unfinished) < most_jobs:
            task = waiting.pop()
        if task is None:
            futures.wait(unfinished, return_when=futures.FIRST_COMPLETED)
            continue
        try:
            started[task] = next(task)
        except StopIteration as end:
            started.pop(task, None)
            yield end.value
