"""The one place where TensorRT's precision settings become a precision of ours.

A flag only permits a precision, so a build takes the fastest permitted one that exists.
"""

from __future__ import annotations

from collections.abc import Collection

# Why a setting has no effect. The keys in capitals are the names of builder flags.
WITHOUT_EFFECT = {
    "INT8": "GlassRT has no INT8 kernels",
    "FP8": "GlassRT has no FP8 kernels",
    "INT4": "GlassRT has no INT4 kernels",
    "FP4": "GlassRT has no FP4 kernels",
    "calibration": "GlassRT has no INT8 kernels, so nothing is calibrated and no cache is written",
    "layer precision": (
        "an engine has one precision, within which sums, norms and softmax are computed in FP32"
    ),
}
STRONGLY_TYPED = "the model's own types bind in a strongly typed network"
_FASTEST_FIRST = {"FP16": "fp16", "BF16": "bf16", "TF32": "tf32"}


def choose(settings: Collection[str], strongly_typed: bool) -> tuple[str, dict[str, str]]:
    """The precision for these flags and settings, and why any of them has no effect."""
    idle = {name: why for name, why in WITHOUT_EFFECT.items() if name in settings}
    if strongly_typed:
        idle |= {name: STRONGLY_TYPED for name in ("FP16", "BF16") if name in settings}
    permitted = (p for name, p in _FASTEST_FIRST.items() if name in settings and name not in idle)
    return next(permitted, "fp32"), idle
