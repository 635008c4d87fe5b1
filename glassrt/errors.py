"""Every expected failure is a GlassError; every notice is a GlassWarning."""

import warnings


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


class GlassWarning(UserWarning):
    """Something worked, but not in the way that the caller may expect."""


def notice(message: str) -> None:
    warnings.warn(message, GlassWarning, stacklevel=3)
