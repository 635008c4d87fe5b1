"""The progress bar of a build."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


class Progress:
    """Draws on standard error; by default only if that is a terminal."""

    def __init__(self, show: bool | None) -> None:
        self._show = bool(sys.stderr and sys.stderr.isatty()) if show is None else show
        self._bars: Any = None

    def stage(self, title: str) -> Callable[[int, int], None]:
        """A function to call with the work done and the total. Its first call adds the bar."""
        task = None

        def advance(done: int, total: int) -> None:
            nonlocal task
            if self._show:
                task = self._started().add_task(title) if task is None else task
                self._bars.update(task, completed=done, total=total)

        return advance

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _started(self) -> Any:
        if self._bars is None:
            from rich import console, progress

            columns = (
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
            )
            self._bars = progress.Progress(
                "{task.description}", *columns, console=console.Console(stderr=True)
            )
            self._bars.start()
        return self._bars
