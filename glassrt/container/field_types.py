"""Holds dataclasses that came from a file against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

Test = Callable[[Any], bool]


def check_fields(item: Any) -> None:
    """Raises TypeError. A dataclass inside it is checked only for its class."""
    cls: type = type(item)
    for name, fits in _field_tests(cls):
        if not fits(getattr(item, name)):
            raise TypeError(f'"{name}" of a {cls.__name__} has the wrong type')


@functools.cache
def _field_tests(cls: type) -> list[tuple[str, Test]]:
    hints = typing.get_type_hints(cls)
    return [(field.name, _test_for(hints[field.name])) for field in dataclasses.fields(cls)]


def _test_for(hint: Any) -> Test:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        choices = list(map(_test_for, arguments))
        return lambda x: any(fits(x) for fits in choices)
    if origin is dict and arguments:
        fits = _test_for(arguments[1])
        return lambda x: isinstance(x, dict) and all(map(fits, x.values()))
    if origin in (list, tuple) and arguments:  # JSON does not tell the two apart
        parts = [_test_for(argument) for argument in arguments if argument is not ...]
        if len(parts) == 1:
            return lambda x: isinstance(x, list | tuple) and all(map(parts[0], x))
        return lambda x: (
            isinstance(x, list | tuple)
            and len(x) == len(parts)
            and all(fits(part) for fits, part in zip(parts, x))
        )
    if origin is float:
        return lambda x: isinstance(x, int | float)
    if origin is Any or not isinstance(origin, type):
        return lambda x: True
    return lambda x: isinstance(x, origin)
