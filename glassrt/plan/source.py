"""An engine's ONNX model and weights, in a form that can be held without the onnx package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SourceModel:
    graph: bytes  # a serialized ModelProto whose larger tensors are references into `weights`
    weights: Mapping[str, np.ndarray]
