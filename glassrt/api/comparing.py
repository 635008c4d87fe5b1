"""Holding an engine against its model, or against expected outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.api.arguments import model_feeds
from glassrt.api.engine import Engine
from glassrt.plan.signature import TensorSpec, check_names
from glassrt.support.arguments import BY_NAME, NUMBER, PATH, Kind, optional, require
from glassrt.support.errors import InputError

if TYPE_CHECKING:
    from glassrt.tools.compare.comparison import Comparison


def compare(
    engine: Engine,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Any] | None = None,
    max_error: float | None = None,
) -> Comparison:
    """`expected` has some or all of the outputs. `max_error` defaults by the engine's precision."""
    from glassrt.compiler.calibration.samples import read_samples
    from glassrt.tools.compare.comparison import compare_outputs

    require(Kind(Engine, "an Engine"), InputError, engine=engine)
    require(Kind(Mapping | np.ndarray | PATH.types, BY_NAME.description), InputError, inputs=inputs)
    require(optional(BY_NAME), InputError, expected=expected)
    require(optional(NUMBER), InputError, max_error=max_error)
    programs = engine._programs
    if engine.state:
        (feed,) = model_feeds([inputs], programs.source, programs.options, programs.target)
    else:
        (feed,) = read_samples([inputs], engine.inputs)
    with engine.context() as context:
        context.reset_state({name: feed[name] for name in engine.state})
        context.seed(0)  # as the reference is
        got = context.run({spec.name: feed[spec.name] for spec in engine.inputs})
        got |= {engine.state[name]: array for name, array in context.state.items()}
    if expected is not None:
        outputs = [TensorSpec(name, x.dtype, x.shape) for name, x in got.items()]
        check_names(outputs, dict.fromkeys(got) | dict(expected), "output")
    general = programs.general if context._last is programs.general else None
    return compare_outputs(programs, general, feed, got, expected, max_error)
