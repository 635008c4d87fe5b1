"""Every expected failure is a GlassError; every notice is a GlassWarning."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


class GlassError(Exception):
    """A failure with a cause that the message names."""


class ModelError(GlassError):
    """The model is unreadable or invalid."""


class ShapeError(ModelError):
    """An operator's operands do not fit together."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that GlassRT does not implement."""


class InputError(GlassError):
    """The arrays given to an engine do not fit it."""


class BuildError(GlassError):
    """The options are invalid, or no kernel could be made for a step."""


class EngineFileError(GlassError):
    """An engine file cannot be read or written."""


class DeviceError(GlassError):
    """The GPU or its driver is missing, or reported a failure."""


class OutOfMemoryError(DeviceError):
    """The GPU's memory, or the host's pinned memory, ran out. Smaller requests can still run."""


class PluginError(BuildError):
    """A plugin is missing, cannot be loaded, is declared wrongly, or has no format that works."""


class LibraryError(DeviceError):
    """A plugin's library returned a failure. That alone leaves the GPU usable."""


class GlassWarning(UserWarning):
    """Something worked, but not in the way that the caller may expect."""


def notice(message: str) -> None:
    if listener := _listener.get():
        listener(message)
    else:
        warnings.warn(message, GlassWarning, stacklevel=3)


@contextmanager
def notices_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Hands this thread's notices to a function, instead of making warnings of them."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
