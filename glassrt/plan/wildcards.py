"""Options that are given for each input take * and ? in names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

from glassrt.plan.precisions import matches

T = TypeVar("T")


def expand_wildcards(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """A whole name wins, and then the last pattern. What matches nothing stays, to be refused."""
    expanded: dict[str, T] = {}
    for pattern, value in given.items():
        if pattern not in names:
            found = [name for name in names if matches(name, pattern)]
            expanded |= dict.fromkeys(found or [pattern], value)
    return expanded | {name: value for name, value in given.items() if name in names}
