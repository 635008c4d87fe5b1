"""What a step has to do, whatever its tactic. Its least possible time follows from that."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """At the typical sizes."""

    multiply_adds: int  # in matmuls, convolutions and attention
    operand_type: str | None  # what those multiply, such as float16 or tf32x3
    moved_bytes: int  # if each element that it needs is read once, and each result written once
    layout: str  # of its results: linear or channels_last
