"""What a step has to do, whatever its tactic. Its least possible time follows from that."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Work:
    """At the typical sizes."""

    multiply_adds: int  # in matmuls, convolutions and attention
    operand_type: str | None  # what those multiply, such as float16 or tf32x3
    moved_bytes: int  # if each element that it needs is read once, and each result written once
    layout: str  # of its results: linear or channels_last


def describe_work(work: Work | None) -> dict[str, Any]:
    """Steps that only copy or branch have none."""
    return dataclasses.asdict(work) if work else dict.fromkeys(Work.__dataclass_fields__)
