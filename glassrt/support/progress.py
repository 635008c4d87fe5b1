"""Progress bars. They are drawn on standard error; by default only if that is a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

# Fewer bytes than this pass too quickly to be worth a bar.
LEAST_BYTES_SHOWN = 128 << 20

_wanted: ContextVar[bool | None] = ContextVar("progress wanted", default=None)
_listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)
_counter: ContextVar[_Counter | None] = ContextVar("progress counter", default=None)


class Progress:
    def __init__(self, show: bool | None, in_bytes: bool = False) -> None:
        self._show = bool(sys.stderr and sys.stderr.isatty()) if show is None else show
        self._in_bytes = in_bytes
        self._bars: Any = None

    def stage(self, title: str) -> Callable[[int, int | None], None]:
        """A function to call with the work done and the total. Its first call adds the bar."""
        task = None

        def advance(done: int, total: int | None) -> None:
            nonlocal task
            if total and not self._in_bytes and (listener := _listener.get()):
                listener(title, done, total)
            if self._show:
                task = self._started().add_task(title, total=total) if task is None else task
                self._bars.update(task, completed=done, total=total)

        return advance

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _started(self) -> Any:
        if self._bars is None:
            from rich import console, progress

            sizes = progress.DownloadColumn(binary_units=True)
            count = sizes if self._in_bytes else progress.MofNCompleteColumn()
            columns = progress.BarColumn(), count, progress.TimeElapsedColumn()
            self._bars = progress.Progress(
                "{task.description}",
                *columns,
                console=console.Console(stderr=True),
                redirect_stdout=not self._in_bytes,
            )
            self._bars.start()
        return self._bars


class _Counter(NamedTuple):
    bars: Progress
    add: Callable[[int], None]


@contextlib.contextmanager
def showing(show: bool | None) -> Iterator[None]:
    """Whether this thread's work on weights draws bars."""
    token = _wanted.set(show)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextlib.contextmanager
def reported_to(listener: Callable[[str, int, int], None]) -> Iterator[None]:
    """It gets the title, the steps done and the total of this thread's stages, bars or not."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def counting_bytes(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar that appears once the work proves long.

    It counts what `advance` is told in this thread, and what the yielded function is told in any.
    """
    outer = _counter.get()
    bars = outer.bars if outer else Progress(_wanted.get(), in_bytes=True)
    draw, done, lock = bars.stage(title), 0, threading.Lock()

    def count(nbytes: int) -> None:
        nonlocal done
        with lock:
            done += nbytes
            if (total or done) >= LEAST_BYTES_SHOWN:
                draw(min(done, total or done), total)

    token = _counter.set(_Counter(bars, count))
    try:
        yield count
        if done >= LEAST_BYTES_SHOWN:
            draw(total or done, total or done)
    finally:
        _counter.reset(token)
        if outer is None:
            bars.close()


def advance(nbytes: int) -> None:
    if counter := _counter.get():
        counter.add(nbytes)
