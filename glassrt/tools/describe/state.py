"""Describes the tensors that a context keeps."""

from __future__ import annotations

import math
from typing import Any

from glassrt.plan.signature import Signature


def describe_state(signature: Signature) -> list[dict[str, Any]]:
    state = signature.state
    return [
        {
            "input": tensor.input,
            "output": tensor.output,
            "dtype": slot.dtype.name,
            "shape": list(slot.shape),
            "axis": tensor.axis,
            "in_place": tensor.in_place,
            "bytes": math.prod(slot.shape) * slot.dtype.itemsize,
        }
        for tensor, slot in zip(state.tensors, state.slots(signature.typical_sizes()))
    ]
