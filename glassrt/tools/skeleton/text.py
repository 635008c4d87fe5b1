"""What skeletons are written with. Text from a model or a YAML file enters only as a literal."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

from glassrt.tools.skeleton.outline import Outline

ABOUT = "It builds and runs as it is, and fills its outputs with zeros. Each TODO is yours."
GUESS = "TODO: these shapes are a guess. Sizes with one name must be equal."
_WIDTH = 100


def literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    plain = isinstance(value, str) and value.isascii() and value.isprintable()
    return json.dumps(value) if plain else ascii(value)


def listed(start: str, items: Iterable[str], end: str, indent: int = 0) -> str:
    """On one line if that fits, and else with one item on each."""
    items, margin = list(items), " " * indent
    if len(line := f"{margin}{start}{', '.join(items)}{end}") <= _WIDTH:
        return line
    return "\n".join([margin + start, *(f"{margin}    {item}," for item in items), margin + end])


def input_entries(outline: Outline) -> dict[str, str | None]:
    return {
        name + ("?" if name in outline.optional else ""): x for name, x in outline.inputs.items()
    }
