"""Holds the outputs against those of --loadRefOutputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from glassrt import trt
from glassrt.support.errors import GlassError
from glassrt.trt.trtexec.flags import Options, UsageError
from glassrt.trt.trtexec.inputs import from_file
from glassrt.trt.trtexec.log import Log
from glassrt.trt.trtexec.values import for_name, matches


def check_flags(engine: trt.ICudaEngine, options: Options, log: Log) -> None:
    """Before the benchmark, so that a mistake costs no time."""
    names = [name for name in engine if name in engine._outputs]
    for pattern, path in options["loadRefOutputs"].items():
        if not any(matches(pattern, name) for name in names):
            raise UsageError(f'--loadRefOutputs names "{pattern}", but the outputs are {names}')
        if not path.exists():
            raise UsageError(f"--loadRefOutputs: there is no file {path}")
    for name in filter(options.given.__contains__, ("atol", "rtol", "accuracyThreshold")):
        if not options["loadRefOutputs"]:
            log.warning(f"--{name} has no effect without --loadRefOutputs")
        elif name != "accuracyThreshold" and options["accuracyAlgorithm"] != "l0":
            raise UsageError(f"--{name} goes only with --accuracyAlgorithm=l0")


def check_outputs(
    engine: trt.ICudaEngine, outputs: Mapping[str, np.ndarray], options: Options, log: Log
) -> None:
    """With no threshold, any loss fails."""
    failed, threshold = [], options["accuracyThreshold"]
    for name, got in outputs.items():
        if path := for_name(options["loadRefOutputs"], name):
            loss = _loss(got, from_file(engine._specs[name], got.shape, path), options)
            passed = loss == 0 or loss < threshold
            log.info(
                f"Accuracy loss for tensor {name} ({options['accuracyAlgorithm']}): "
                f"{loss:.6f}{'' if passed else ' [FAIL]'}"
            )
            failed += [] if passed else [name]
    if failed:
        raise GlassError(f"Accuracy validation failed: {failed} differ from the reference")


def _loss(got: np.ndarray, expected: np.ndarray, options: Options) -> float:
    """A NaN or an infinity agrees only with its like."""
    ours, theirs = (x.astype(np.float64).ravel() for x in (got, expected))
    if options["accuracyAlgorithm"] == "l0":
        close = np.isclose(ours, theirs, options["rtol"], options["atol"], equal_nan=True)
        return np.count_nonzero(~close) / max(1, close.size)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if same.all():
        return 0.0
    ours, theirs = (np.where(same & ~np.isfinite(x), 0, x) for x in (ours, theirs))
    with np.errstate(all="ignore"):
        gaps = np.abs(ours - theirs)
        cosine = ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs))
        losses = {"l1": gaps.mean(), "l2": (gaps**2).mean(), "lInf": gaps.max(), "cos": 1 - cosine}
    return float(np.maximum(losses[options["accuracyAlgorithm"]], 0))
