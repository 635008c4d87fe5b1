"""Raises the precision of the most sensitive layers until the samples' error fits a tolerance."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from glassrt.compiler.calibration import simulation
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.fusion import schedule_graph
from glassrt.compiler.passes import specialize
from glassrt.compiler.passes.quantize import why_not_quantized
from glassrt.compiler.passes.quantize_weights import can_quantize_weights
from glassrt.ir import Graph, Role
from glassrt.plan.precisions import EIGHT_BIT, HALF_TYPES, Precisions
from glassrt.plan.signature import Signature
from glassrt.support.errors import BuildError

# A GPU sums in another order than this simulation, and so rounds a little differently.
MARGIN = 0.95
_PROBES = 2  # samples that rank the layers; all of them judge the result


class Budget:
    def __init__(self, graph: Graph, signature: Signature, feeds: Sequence[Feed]) -> None:
        """`graph` is simplified, but not yet specialized."""
        self._graph, self._signature, self._feeds = graph, signature, feeds
        reference = simulation.program_in_fp32(graph, signature)
        self._answers = [simulation.run(reference, feed) for feed in feeds]
        self._layers = [n for n in graph.all_nodes() if n.op.role is Role.ANCHOR and n.origins]

    def meet(self, tolerance: float, start: Precisions) -> tuple[Precisions, float]:
        """The precisions, and the error that remains."""
        limit, current = tolerance * MARGIN, start
        free = [n for n in self._layers if not start.override_for(n.origins or ())]
        if start.default in EIGHT_BIT:
            quantized = [n.origins[0] for n in free if n.origins and not why_not_quantized(n)]
            current = self._raise_some(current, quantized, "fp16", limit)
        if start.weights:
            rounded = [n.origins[0] for n in free if n.origins and can_quantize_weights(n)]
            current = self._raise_some(current, rounded, start.default, limit)
        if start.default in HALF_TYPES:
            names = [node.origins[0] for node in free if node.origins]
            current = self._raise_some(current, names, "fp32", limit)
        error = self._error(current)
        # NumPy has no TF32 to try, and its digits are FP16's.
        if error > limit or start.default == "tf32":
            current = dataclasses.replace(start, raised={"*": "fp32"})
            error = self._error(current)
        if error > tolerance:
            raise BuildError(
                f"the error is {error:.1e} even in FP32, over the tolerance of {tolerance:.1e}"
                + (", with the precisions that were set for nodes" if start.overrides else "")
            )
        return current, error

    def _raise_some(
        self, start: Precisions, names: list[str], precision: str, limit: float
    ) -> Precisions:
        def raising(chosen: Sequence[str]) -> Precisions:
            raised = start.raised | dict.fromkeys(chosen, precision)
            return dataclasses.replace(start, raised=raised)

        names = list(dict.fromkeys(names))
        if self._error(start) <= limit:
            return start
        if self._error(raising(names)) > limit:
            return raising(names)
        # A layer's sensitivity is the error when it alone keeps the lower precision.
        alone = {name: raising([other for other in names if other != name]) for name in names}
        names.sort(key=lambda name: -self._error(alone[name], _PROBES))

        def fits(count: int) -> bool:
            return self._error(raising(names[:count])) <= limit

        return raising(names[: bisect.bisect_left(range(len(names)), True, key=fits)])

    def _error(self, precisions: Precisions, count: int | None = None) -> float:
        """The worst output's, over all the samples together."""
        schedule = schedule_graph(specialize(self._graph, precisions), precisions)
        program = PreparedSchedule(schedule, self._signature)
        results = [simulation.run(program, feed) for feed in self._feeds[:count]]
        pairs = zip(zip(*results), zip(*self._answers[:count]))
        return max(simulation.relative_error(_joined(got), _joined(want)) for got, want in pairs)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])
