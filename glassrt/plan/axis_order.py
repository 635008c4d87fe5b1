"""Views of an input or output with its axes in the order of memory, or in the model's."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassrt.plan.signature import TensorSpec


def as_stored(spec: TensorSpec, array: Any) -> Any:
    return array.transpose(spec.order) if spec.order else array


def as_in_model(spec: TensorSpec, stored: Any) -> Any:
    return stored.transpose(np.argsort(spec.order).tolist()) if spec.order else stored


def as_squeezed(spec: TensorSpec, result: Any) -> Any:
    """A dense NumPy array or DeviceArray, without the axes that a Squeeze drops in this run."""
    shape = spec.without_squeezed(result.shape)
    if shape == result.shape:
        return result
    return result.reshape(shape) if isinstance(result, np.ndarray) else result.trimmed(shape)
