"""Suits Python's settings to a thread that computes, while others feed worker processes."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

# A thread waits this long for Python's lock after each system call. The default is 5 ms.
_SWITCH_SECONDS = 2e-4
# New objects between collections. Most that a build makes are freed at once, or last to its end.
_YOUNG_OBJECTS = 50_000

_in_force = threading.Lock()


@contextlib.contextmanager
def busy_python() -> Iterator[None]:
    """They are the whole process's, so only the first to enter changes and restores them."""
    with contextlib.ExitStack() as restore:
        if _in_force.acquire(blocking=False):
            restore.callback(_in_force.release)
            restore.callback(sys.setswitchinterval, sys.getswitchinterval())
            restore.callback(gc.set_threshold, *gc.get_threshold())
            sys.setswitchinterval(_SWITCH_SECONDS)
            if gc.get_threshold()[0]:  # else the program has turned collections off
                gc.set_threshold(_YOUNG_OBJECTS)
        yield
