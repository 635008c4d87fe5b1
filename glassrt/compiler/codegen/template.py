"""What every kernel template provides."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Value
from glassrt.symbolic import Dim

Sizes = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Tactic:
    """A template's free choices."""

    # Whether it is a Triton template's, which can be streamed and which others are held against.
    portable: ClassVar[bool] = True
    warps: int = 4
    stages: int = 1

    @property
    def takes_norms(self) -> bool:
        """Whether its matmul can also do the norm of a few rows."""
        return False

    @property
    def family(self) -> Hashable:
        """If one of a family needs a guard, the others are taken to need one too."""
        return self

    @property
    def traffic(self) -> float | None:
        """The elements that it loads from L2 for each multiply-add, if that is known."""
        return None


class Template:
    name: str
    # Whether all its accesses go through the writer, which can then tell what a tile touches.
    can_be_sliced = False

    def __init__(self, group: Group, precision: Precision, hardware: Hardware) -> None:
        self.group = group
        self.precision = precision
        self.hardware = hardware

    def tactics(self, sizes: Sizes) -> list[Any]:
        """Candidates for these sizes, the most promising first. Each is right at any size."""
        raise NotImplementedError

    def sample_of(self, tactics: list[Any]) -> Any:
        """One whose source tells this group from others. It is written for every step."""
        return tactics[0]

    def write(self, kernel: TritonWriter, tactic: Any) -> None:
        raise NotImplementedError

    def work(self) -> Dim:
        """Grows with the kernel's running time. Guards choose between variants by it."""
        return sym.upper_bound(sym.product(self.group.shape))

    def tuning_points(self, points: Mapping[str, Sizes]) -> Mapping[str, Sizes]:
        """The low, opt and high sizes for this step, given those of the profile."""
        return points

    def trial_contents(self, sizes: Sizes) -> dict[Value, np.ndarray]:
        """For the tensors that it reads and that must not be zeros or noise when it is timed."""
        return {}


class CandidateSource(Protocol):
    """Offers other ways to run a template's group, which compete with the template's kernels."""

    tactic_type: ClassVar[type[Tactic]]

    def tactics(self, sizes: Sizes) -> list[Any]:
        """The most promising first, and none if it cannot serve the group or would not pay."""

    def leads(self, sizes: Sizes) -> bool:
        """Whether its first tactic is the better guess where nothing is timed."""

    def candidate(self, tactic: Any, state: State) -> Candidate: ...


def size_at(dim: Dim, sizes: Sizes) -> int:
    return max(1, sym.evaluate(sym.upper_bound(dim), sizes))


def power_of_two_above(number: int) -> int:
    return 1 << (max(1, number) - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
