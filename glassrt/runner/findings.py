"""What can be found wrong with a step, and the report of it."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.plan.lines import SourceLine
from glassrt.support.dtypes import DType
from glassrt.support.errors import GlassError


class Kind(enum.StrEnum):
    READ = "out-of-bounds read"
    WRITE = "out-of-bounds write"
    ACCESS = "out-of-bounds access"  # a guard page does not say which
    MODIFIED = "modified input"
    UNWRITTEN = "unwritten output"
    UNINITIALIZED = "uninitialized read"
    NAN = "NaN"
    HANG = "hang"
    FAULT = "fault"
    WRONG = "wrong result"


@dataclass(frozen=True)
class StepTensor:
    """One buffer of a step."""

    buffer: int
    name: str  # the plugin's name for it, where there is a plugin
    role: str  # input, output, updated, workspace or state
    dtype: DType
    shape: tuple[int, ...]  # in the order of memory
    model_name: str = ""
    axes: tuple[int, ...] = ()  # where each of the model's axes is in memory, if elsewhere
    whole: bool = False  # whether the step has to write all of it
    noise: bool = False  # whether it is filled with random numbers, in place of contents
    cold: bool = False  # whether it has several copies, so that timing never finds it in a cache

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, flat: np.ndarray) -> np.ndarray:
        """With the model's order of axes."""
        return flat.reshape(self.shape).transpose(self.shown(range(len(self.shape))))

    def shown(self, items: Sequence[int]) -> list[int]:
        """A shape or an index, in the model's order of axes."""
        return [int(items[axis]) for axis in self.axes or range(len(items))]

    def __str__(self) -> str:
        layout = " channels_last" if self.axes else ""
        return f"{self.dtype}{self.shown(self.shape)}{layout}"


@dataclass
class Finding:
    kind: str  # one of Kind
    detail: str
    buffer: int | None = None
    line: SourceLine | None = None
    advice: str = ""

    def __str__(self) -> str:
        place = f", at {self.line}" if self.line else ""
        return f"{self.kind}: {self.detail}{place}"


def out_of_bounds(tensor: StepTensor, verb: str, element: int) -> Finding:
    if 0 <= element < tensor.size:
        detail = f'it {verb} element {element} of its input "{tensor.name}"'
        return Finding(Kind.MODIFIED, detail, tensor.buffer)
    detail = f'it {verb} element {element} of "{tensor.name}", which has {tensor.size}'
    return Finding(Kind.READ if verb == "read" else Kind.WRITE, detail, tensor.buffer)


class DebugError(GlassError):
    """What a debug run found. `tensor`, `file`, `line` and `reproducer` may be None."""

    kind: str
    node: str
    tensor: str | None
    file: str | None
    line: int | None
    reproducer: Path | None

    @classmethod
    def of(
        cls,
        finding: Finding,
        node: str,
        subject: str,
        tensors: Sequence[StepTensor],
        reproducer: Path | None = None,
        closing: Sequence[str] = (),
    ) -> DebugError:
        error = cls("\n".join([*report(finding, subject, tensors), *closing]))
        error.kind, error.node, error.reproducer = str(finding.kind), node, reproducer
        error.tensor = next((t.name for t in tensors if t.buffer == finding.buffer), None)
        error.file, error.line = finding.line[:2] if finding.line else (None, None)
        return error

    def as_json(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("kind", "node", "tensor", "file", "line")}
        return facts | {
            "reproducer": self.reproducer and str(self.reproducer),
            "message": str(self),
        }


def report(finding: Finding, subject: str, tensors: Sequence[StepTensor]) -> list[str]:
    lines = [f"{finding.kind} in {subject}: {finding.detail}"]
    if finding.line:
        lines.append(f"  at {finding.line}")
    shown = [tensor for tensor in tensors if tensor.role != "state"]
    names = [
        t.name if t.model_name in ("", t.name) else f'{t.name} ("{t.model_name}")' for t in shown
    ]
    for tensor, name in zip(shown, names):
        mark = "  <--" if tensor.buffer == finding.buffer else ""
        lines.append(f"  {tensor.role:<9} {name:<{max(map(len, names))}}  {tensor}{mark}")
    return [*lines, finding.advice] if finding.advice else lines
