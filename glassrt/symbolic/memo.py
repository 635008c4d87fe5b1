"""Remembers the results of algebra. The candidates of a step repeat nearly all of each other's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[[Any, Any], Any])

_MOST_RESULTS = 1 << 16
_UNKNOWN = object()
_results: dict[Hashable, Any] = {}


def remembered(function: F) -> F:
    """For a pure function of two dims.

    Equal dims may have symbols with other bounds, so only the same object has the same `identity`.
    """

    @functools.wraps(function)
    def recall(a: Any, b: Any) -> Any:
        left = a if type(a) is int else getattr(a, "identity", None)
        right = b if type(b) is int else getattr(b, "identity", None)
        if left is None or right is None or (left is a and right is b):
            return function(a, b)
        result = _results.get(key := (function, left, right), _UNKNOWN)
        if result is _UNKNOWN:
            if len(_results) >= _MOST_RESULTS:
                _results.clear()
            result = _results[key] = function(a, b)
        return result

    return cast(F, recall)


class cached_property(Generic[T]):
    """Without the locks of Python 3.11's, on which two threads that walk dims could deadlock."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        value = vars(instance)[self._function.__name__] = self._function(instance)
        return value
