"""Checks the types of the public functions' arguments, so that a wrong one is named."""

from __future__ import annotations

import numbers
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from glassrt.support.errors import GlassError


class Kind(NamedTuple):
    types: Any
    description: str


SWITCH = Kind(int | np.bool_, "True or False")
INTEGER = Kind(numbers.Integral, "an integer")
NUMBER = Kind(numbers.Real, "a number")
TEXT = Kind(str, "a string")
PATH = Kind(str | os.PathLike, "a path")
BY_NAME = Kind(Mapping, "a dict keyed by name")


def optional(kind: Kind) -> Kind:
    return Kind(kind.types | None, kind.description)


def require(kind: Kind, error: type[GlassError], **arguments: Any) -> None:
    for name, given in arguments.items():
        if not isinstance(given, kind.types) or _is_unusable_path(given):
            raise error(f"{name} must be {kind.description}, not {reprlib.repr(given)}")


def is_collection(given: Any) -> bool:
    """Strings and arrays with no dims do not count, although they look iterable."""
    if isinstance(given, str | bytes | bytearray) or getattr(given, "ndim", None) == 0:
        return False
    return isinstance(given, Iterable) and not isinstance(given, type)


def _is_unusable_path(given: Any) -> bool:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(text, str):
        return "\0" in text
    return isinstance(given, os.PathLike)
