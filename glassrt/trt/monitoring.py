"""Reports a build's stages to a script's progress monitor, which may cancel it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from glassrt.support.errors import BuildError
from glassrt.support.progress import reported_to

_BUILD = "Building engine"


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        """False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


class _Cancelled(BaseException):
    """Like Ctrl-C, it passes the handlers that would go on to another candidate."""


class _Phases:
    def __init__(self, monitor: IProgressMonitor) -> None:
        self._monitor = monitor
        self._stage: tuple[str, int] | None = None
        self._done = self._own_done = 0

    def advance(self, title: str, done: int, total: int) -> None:
        if (title, total) != self._stage or done <= self._done:
            self.finish_stage()
            self._monitor.phase_start(title, _BUILD, total)
            self._stage, self._done = (title, total), 0
        for step in range(self._done, done):
            self._complete(title, step)
        self._done = done
        if done == total:
            self.finish_stage()

    def finish_stage(self) -> None:
        stage, self._stage = self._stage, None
        if stage:
            self._monitor.phase_finish(stage[0])

    def own_step(self) -> None:
        self.finish_stage()
        self._complete(_BUILD, self._own_done)
        self._own_done += 1

    def _complete(self, phase: str, step: int) -> None:
        going_on = self._monitor.step_complete(phase, step)
        if going_on is not None and not going_on:
            raise _Cancelled


@contextlib.contextmanager
def monitored(monitor: IProgressMonitor | None) -> Iterator[None]:
    """A build has two steps: getting the network ready, which is done by now, and compiling it."""
    if monitor is None:
        yield
        return
    phases = _Phases(monitor)
    monitor.phase_start(_BUILD, None, 2)
    try:
        phases.own_step()
        with reported_to(phases.advance):
            yield
        phases.own_step()
    except _Cancelled:
        raise BuildError("the build was cancelled by its progress monitor") from None
    finally:
        phases.finish_stage()
        monitor.phase_finish(_BUILD)
