"""Views of an input or output with its axes in the order of memory, or in the model's."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassrt.plan.signature import TensorSpec


def as_stored(spec: TensorSpec, array: Any) -> Any:
    return array.transpose(spec.order) if spec.order else array


def as_in_model(spec: TensorSpec, stored: Any) -> Any:
    return stored.transpose(np.argsort(spec.order).tolist()) if spec.order else stored
