"""Turns exceptions in a plugin's Python code into errors."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from glassrt.support.errors import GlassError, PluginError


@contextlib.contextmanager
def running_code_of(what: str, file: str) -> Iterator[None]:
    """Turns an exception in a plugin's Python code into an error that gives the line."""
    try:
        yield
    except GlassError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        place = f" at {file}:{lines[-1]}" if lines else ""
        raise PluginError(f"{what} failed{place}: {type(error).__name__}: {error}") from error
