"""Settles the precisions for new weights, since what samples showed held for the old ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from glassrt.compiler.calibration.budget import MARGIN
from glassrt.compiler.calibration.choice import Request, choose_precisions
from glassrt.compiler.calibration.drift import WeightChange
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.target import Target
from glassrt.plan.options import BuildOptions
from glassrt.plan.precisions import Precisions
from glassrt.plan.source import SourceModel
from glassrt.support.errors import InputError

# Clipping the top twentieth of a range costs about as much as rounding to 8 bits does.
_RANGE_HOLDS = 0.05
# Beyond this, other layers may be the sensitive ones.
_TOLERANCE_HOLDS = 0.25
_LEAST_TOLERANCE = 1e-6


def measured_again(
    source: SourceModel, options: BuildOptions, target: Target, samples: Sequence[Feed]
) -> Precisions:
    """What a build of the new weights would choose."""
    old = _with_its_request(options.precisions)
    request = Request(samples, old.calibration, None, old.tolerance, old.promote)
    start = dataclasses.replace(old, raised={}, peaks={}, reaches={}, drifts={}, error=None)
    return choose_precisions(
        source, dataclasses.replace(options, precisions=start), target, request
    )


def carried_over(precisions: Precisions, old: SourceModel, new: SourceModel) -> Precisions:
    """With no samples. A layer whose range may have moved loses it, and so runs in FP16."""
    if not precisions.reaches and precisions.tolerance is None and precisions.error is None:
        return precisions
    change = WeightChange(old, new, precisions.peaks)
    if not change:
        return precisions
    precisions = _with_its_request(precisions)
    drifts = {
        layer: precisions.drifts.get(layer, 0.0) + change.before(layer, reach)
        for layer, reach in precisions.reaches.items()
    }
    drifts = {layer: drift for layer, drift in drifts.items() if drift <= _RANGE_HOLDS}
    reaches = {layer: precisions.reaches[layer] for layer in drifts}
    if precisions.tolerance is not None and "*" not in precisions.raised:
        drifts["*"] = precisions.drifts.get("*", 0.0) + change.largest()
        if drifts["*"] > _TOLERANCE_HOLDS:
            raise InputError(
                f"the engine keeps a tolerance of {precisions.tolerance:.2g}, and its weights "
                f"would have changed by more than {_TOLERANCE_HOLDS:.0%} since that was measured. "
                "Give refit samples to measure it again"
            )
    return dataclasses.replace(precisions, reaches=reaches, drifts=drifts, error=None)


def _with_its_request(precisions: Precisions) -> Precisions:
    """A file may have only the outcome of its calibration and its tolerance."""
    calibration, tolerance = precisions.calibration, precisions.tolerance
    if calibration is None and precisions.uses_8_bits:
        calibration = "per-token" if precisions.per_token else "max"
    if tolerance is None and precisions.error is not None:
        tolerance = max(precisions.error / MARGIN, _LEAST_TOLERANCE)
    return dataclasses.replace(precisions, calibration=calibration, tolerance=tolerance)
