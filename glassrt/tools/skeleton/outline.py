"""What is known about an operator before its plugin is written."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from glassrt.plugins.attributes import REQUIRED
from glassrt.plugins.formats import Format

# What the skeletons use themselves, and the words of C++ that Python does not reserve.
_TAKEN = """np tl triton plugin random at BLOCK grid launch reference sample kernel call SOURCE
types Plugin
Triton Cuda Attribute ceildiv maximum attributes size auto case catch char const default delete do
double enum explicit export extern friend goto inline long namespace new operator private protected
public register short signed sizeof static struct switch template this throw true false typedef
typename union unsigned using virtual void volatile"""


@dataclass
class Outline:
    op_type: str
    inputs: dict[str, str | None]  # names that are safe in source, with their patterns
    outputs: dict[str, str | None]
    formats: list[Format]
    attributes: dict[str, tuple[str, Any]] = field(default_factory=dict)  # kind and default
    examples: dict[str, Any] = field(default_factory=dict)  # of attributes' values, for the test
    optional: set[str] = field(default_factory=set)
    guessed: bool = False  # whether the shapes need a look

    @property
    def stem(self) -> str:
        """The op type as a file's name: MSDeformAttention becomes ms_deform_attention."""
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", self.op_type)
        stem = identifier(words.lower()[:80], ())
        return stem if stem.endswith("plugin") else f"{stem.rstrip('_')}_plugin"


def bare_outline(op_type: str) -> Outline:
    formats = [Format.parse(text, 2) for text in ("fp32", "fp16")]
    return Outline(op_type, {"x": "..."}, {"y": "..."}, formats)


def required(kind: str) -> tuple[str, Any]:
    return kind, REQUIRED


def is_free(name: str) -> bool:
    taken = keyword.iskeyword(name) or name in _TAKEN.split() or name in ("int", "float", "bool")
    return name.isascii() and name.isidentifier() and not taken


def identifier(text: str, used: Iterable[str]) -> str:
    name = re.sub(r"\W+", "_", str(text), flags=re.ASCII).strip("_") or "tensor"
    name = f"n{name}" if name[0].isdigit() else name
    others = set(used)
    while (
        not is_free(name)
        or hasattr(builtins, name)
        or {name, f"{name}_size"} & others
        or name.removesuffix("_size") in others
    ):
        name += "_"
    return name
