"""SIGINT and SIGTERM, which stop a server at any stage."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)


def interrupt_on_signals() -> None:
    """The first signal unwinds the stack. Later ones must not cut the cleaning up short."""

    def interrupt(*_: object) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    for number in SIGNALS:
        signal.signal(number, interrupt)


@contextlib.contextmanager
def until_signalled() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in SIGNALS}
    interrupt_on_signals()
    try:
        yield
    except KeyboardInterrupt:
        pass
    except SystemExit as stop:
        if stop.code != signal.SIGTERM:  # what the handler that `ray.init` installs exits with
            raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
