"""Finds the first step of an engine that goes wrong.

Each step is computed again in NumPy from the operands that it really had. That separates its own
faults from those that it inherits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.compiler.calibration import simulation
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.calibration.simulation import relative_error
from glassrt.compiler.evaluator import Evaluator, PreparedSchedule
from glassrt.compiler.fusion import Schedule
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Node, Value
from glassrt.ir.ops.elementwise import Cast, Copy
from glassrt.ir.ops.linear import Contraction
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.quantized import Dequantize, holds_8_bits
from glassrt.plan.precisions import ALL_FP32
from glassrt.support import dtypes
from glassrt.tools.compare.stepping import Stepped, Stored

_CAUSES = {
    "overflow": "its values do not fit their type; in FP32 they would",
    "kernel": "its kernel computes something other than its nodes do",
    "rounding": "rounding errors, its own and earlier ones, first pass the limit here",
}


@dataclass(frozen=True)
class Culprit:
    step: str
    nodes: list[str]
    cause: str  # overflow, kernel or rounding
    error: float
    # The role, dtype, shape, min, max and count of NaN and infinite elements of each tensor.
    tensors: list[dict[str, Any]]

    @property
    def explanation(self) -> str:
        return _CAUSES[self.cause]


class Investigator:
    def __init__(
        self, schedule: Schedule, reference: PreparedSchedule, feed: Feed, limit: float
    ) -> None:
        """`reference` is the simplified graph in FP32, whose values lie as the engine's do."""
        self._schedule, self._limit = schedule, limit
        self._unrounded = dataclasses.replace(
            schedule, precision=Precision(schedule.graph, ALL_FP32)
        )
        self._exact = PreparedSchedule(self._unrounded, reference.signature, reference.emulator)
        self._rounding = PreparedSchedule(schedule, reference.signature, reference.emulator)
        self._twins: dict[Hashable, np.ndarray | None] = {}
        simulation.run(reference, feed, self._remember)

    def first_culprit(self, steps: Iterable[Stepped]) -> Culprit | None:
        """A fault is named before any drift, which may well pass the limit and shrink again."""
        drifted = None
        for step in steps:
            inner: list[tuple[Value, np.ndarray]] = []
            self._again(self._exact, step, inner)
            computed = step.read | dict(inner)
            exact = {value: computed[_before_io_dtype(value, computed)] for value in step.written}
            error = _largest_error(step.written, exact)
            if error > self._limit:
                predicted = self._again(self._rounding, step, [])
                if _largest_error(step.written, predicted) > self._limit:
                    return self._culprit(step, "kernel", error, exact)
                if np.isinf(error):
                    return self._culprit(step, "overflow", error, exact)
            drift = max(error, self._drift(inner))
            if drifted is None and drift > self._limit:
                drifted = self._culprit(step, "rounding", drift, exact)
        return drifted

    def _remember(self, node: Node, _: Any, results: Sequence[np.ndarray]) -> None:
        key = _twin_key(node, results[0])
        if key is not None:
            self._twins[key] = None if key in self._twins else results[0]

    def _drift(self, inner: list[tuple[Value, np.ndarray]]) -> float:
        for value, array in reversed(inner):
            twin = self._twins.get(_twin_key(value.node, array))
            if twin is not None:
                return relative_error(array, twin)
        return 0.0

    def _again(
        self, program: PreparedSchedule, step: Stepped, inner: list[tuple[Value, np.ndarray]]
    ) -> Stored:
        executor = Evaluator(
            program, lambda node, _, results: inner.extend(zip(node.outputs, results))
        )
        executor.sizes = dict(step.sizes)
        return executor.run_group(step.group, program.schedule, step.read)

    def _culprit(self, step: Stepped, cause: str, error: float, exact: Stored) -> Culprit:
        storage = self._schedule.storage
        tensors = [_summary("reads", x, storage(value)) for value, x in step.read.items()]
        for value, array in step.written.items():
            tensors.append(_summary("writes", array, storage(value)))
            tensors.append(_summary("should write", exact[value], exact[value].dtype))
        return Culprit(step.name, step.group.origins, cause, error, tensors)


def _before_io_dtype(value: Value, computed: Stored) -> Value:
    """An output can overflow in the type that the caller chose for it."""
    while isinstance(value.op, Copy | Cast) and not value.node.origins:
        if value.inputs[0] not in computed:
            break
        value = value.inputs[0]
    return value


def _largest_error(got: Stored, expected: Stored) -> float:
    return max(
        relative_error(*(_defined_part(value, each[value]) for each in (got, expected)))
        for value in got
    )


def _defined_part(value: Value, array: np.ndarray) -> np.ndarray:
    return array.sum(1) if isinstance(value.op, PartialMoments) else array


def _twin_key(node: Node, result: np.ndarray) -> Hashable | None:
    """The same for a value whatever the precision of the graph that it is in."""
    value: Value = node.output
    if not node.origins or not dtypes.is_float(value.dtype):
        return None
    scales_sums = isinstance(node.op, Dequantize) and not holds_8_bits(value)
    if isinstance(node.op, Contraction) and node.inputs[0].dtype.itemsize == 1:
        return None
    kind = "product" if scales_sums or isinstance(node.op, Contraction) else node.op.name
    return node.origins[-1], kind, result.shape


def _summary(role: str, array: np.ndarray, dtype: dtypes.DType) -> dict[str, Any]:
    numbers = array.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    return {
        "role": role,
        "dtype": dtype.name,
        "shape": list(array.shape),
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "not_finite": array.size - finite.size,
    }
