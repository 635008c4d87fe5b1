"""Reads a plan of format 2 into today's classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glassrt.plan.plan import Plan, Slicing


def old_classes() -> dict[str, Callable[..., Any]]:
    """What to make of the classes that have changed."""
    return {
        "Slicing": lambda turn, turns, **fields: Slicing(turn, turns, **fields),
        "Plan": lambda **fields: Plan(**fields, outdated=True),
    }
