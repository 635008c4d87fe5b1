"""Which precision each node gets, and the measurements behind that. Plain data, by ONNX name.

An engine file keeps it, so that a rebuild needs no samples.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
WEIGHT_PRECISIONS = ("int4", "int8", "fp8")
WITH_FP8 = "+fp8"  # after a precision, it asks for `explicit_fp8`
EIGHT_BIT = {"int8": dtypes.INT8, "fp8": dtypes.FLOAT8}
# What holds the values between kernels.
HALF_TYPES = {"bf16": dtypes.BFLOAT16} | dict.fromkeys(("fp16", *EIGHT_BIT), dtypes.FLOAT16)
FP16_MAX = 65504.0


@dataclass(frozen=True)
class Narrowing:
    """A node's results, or its operands, which the builder chose to turn into FP16."""

    node: str
    operands: bool

    def __str__(self) -> str:
        what = "an operand" if self.operands else "a result"
        return f'node "{self.node}": {what} is too large for FP16'


@dataclass(frozen=True)
class Precisions:
    default: str = "fp32"
    # The user's, by node name or wildcard pattern. A later entry wins.
    overrides: dict[str, str] = field(default_factory=dict)
    # Raised to meet a tolerance, by node name. "*" stands for all nodes.
    raised: dict[str, str] = field(default_factory=dict)
    # The largest magnitude that samples gave each node's results, and each input.
    peaks: dict[str, float] = field(default_factory=dict)
    # Where each matmul's or convolution's activation is clipped in 8 bits.
    reaches: dict[str, float] = field(default_factory=dict)
    per_token: bool = False
    explicit_fp8: bool = False  # the model's own FP8 Q/DQ nodes multiply in FP8, in any precision
    error: float | None = None  # on the samples, if a tolerance was given
    # What the build was asked for, which a refit with samples does again.
    calibration: str | None = None
    tolerance: float | None = None
    promote: bool = True  # also whether runs notice what overflows FP16
    # How far refits have moved the weights before each layer since the samples; "*" is for all.
    drifts: dict[str, float] = field(default_factory=dict)
    # The nodes that overflowed in runs, and whether their operands did. "*" stands for all nodes.
    widened: dict[str, bool] = field(default_factory=dict)
    weights: str | None = None  # what the float weights of matmuls are rounded to

    @property
    def half(self) -> DType | None:
        return HALF_TYPES.get(self.default)

    @property
    def watches_overflow(self) -> bool:
        return self.half == dtypes.FLOAT16 and self.promote

    @property
    def uses_8_bits(self) -> bool:
        return self.default in EIGHT_BIT or self.overrides_to_8_bits

    @property
    def overrides_to_8_bits(self) -> bool:
        return not EIGHT_BIT.keys().isdisjoint(self.overrides.values())

    @property
    def uses_fp8(self) -> bool:
        return self.explicit_fp8 or "fp8" in (self.default, *self.overrides.values())

    def override_for(self, origins: Sequence[str]) -> str | None:
        """For a core op that stands for these ONNX nodes."""
        for pattern in reversed(self.overrides):
            if any(matches(name, pattern) for name in origins):
                return self.overrides[pattern]
        return None

    def of(self, origins: Sequence[str]) -> str:
        raised = next((self.raised[name] for name in (*origins, "*") if name in self.raised), None)
        return self.override_for(origins) or raised or self.default

    def of_weights(self, origins: Sequence[str]) -> str | None:
        """A node with a precision of its own keeps its weights as they are."""
        raised = not self.raised.keys().isdisjoint((*origins, "*"))
        return None if raised or self.override_for(origins) else self.weights

    def widening(self, narrowing: Narrowing) -> Precisions:
        operands = narrowing.operands or self.widened.get(narrowing.node, False)
        return replace(self, widened=self.widened | {narrowing.node: operands})

    def widens_operands(self, name: str) -> bool:
        return self.widened.get(name, False) or "*" in self.widened

    def wants_wide_format(self, name: str) -> bool:
        """For a plugin's node."""
        widened = name in self.widened or "*" in self.widened
        return widened or self.override_for([name]) in ("fp32", "tf32")

    def reach_of(self, origins: Sequence[str]) -> float | None:
        return next((self.reaches[name] for name in origins if name in self.reaches), None)


ALL_FP32 = Precisions()


def overflows_fp16(array: np.ndarray) -> np.ndarray:
    """Where it is finite, but would round to an infinity."""
    size = np.abs(array)
    return (size >= 65520) & (size < np.inf)


def matches(name: str, pattern: str) -> bool:
    """Only * and ? are special: node names often have brackets."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
