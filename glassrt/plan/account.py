"""What became of each ONNX node. It is for people and tools, and no run needs it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


class Reason(enum.StrEnum):
    """Why no step computes a node."""

    UNUSED = "unused"
    NEVER_RUN = "never run"
    INLINED = "inlined"
    CONSTANT = "constant"
    SIZES = "sizes"
    ONLY_MEASURED = "only measured"
    UNCHANGED = "unchanged"
    VIEW = "view"
    DUPLICATE = "duplicate"
    BYPASSED = "bypassed"


@dataclass
class NodeRecord:
    """The steps that compute a node name it among their `nodes`."""

    name: str
    op_type: str
    outputs: list[str]
    sources: list[str]  # the inputs that no node makes: the model's own, and its weights
    reason: str | None = None  # one of Reason
    same_as: str | None = None  # the node that is computed in place of a duplicate
    weights: list[int] = field(default_factory=list)  # the buffers that it is folded into
    readers: list[int] = field(default_factory=list)  # the records that read it, if it has a reason


@dataclass
class BufferRecord:
    buffer: int
    node: str | None = None  # whose result it holds, perhaps in another layout
    packing: str | None = None  # its part of a packed weight, such as "int4 codes" or "scales"


@dataclass
class Account:
    nodes: list[NodeRecord]
    buffers: list[BufferRecord]
