"""Mistakes in a plugin."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from glassrt.support.errors import BuildError, DeviceError, GlassError


class PluginError(BuildError):
    """A plugin is missing, cannot be loaded, is declared wrongly, or has no format that works."""


class LibraryError(DeviceError):
    """A plugin's library returned a failure. That alone leaves the GPU usable."""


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
