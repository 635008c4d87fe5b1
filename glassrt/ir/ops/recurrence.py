"""A whole recurrent layer: at each time, one product of its state, and then pointwise work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from glassrt.ir.apply import evaluate_op
from glassrt.ir.graph import Node, Op, Role, TensorType, Value, ancestors
from glassrt.ir.ops.views import placeholder
from glassrt.support import dtypes

T = TypeVar("T")


class UnitInputs(NamedTuple, Generic[T]):
    """What one hidden unit's next states follow from."""

    backwards: T
    products: Sequence[T]  # of the first state with the weights, for each gate
    given: Sequence[T]  # for each gate
    constants: Sequence[T]
    states: Sequence[T]

    def flat(self) -> list[T]:
        return [self.backwards, *self.products, *self.given, *self.constants, *self.states]


class UnitFormula:
    """Pointwise ops on float32 scalars."""

    def __init__(
        self,
        build: Callable[[UnitInputs[Value]], Sequence[Value]],
        gates: int,
        constants: int,
        states: int,
    ) -> None:
        counts = gates, gates, constants, states
        scalars = ([placeholder(dtypes.FLOAT32, ()) for _ in range(n)] for n in counts)
        self.inputs = UnitInputs(placeholder(dtypes.BOOL, ()), *scalars)
        self.outputs = list(build(self.inputs))
        self.nodes: list[Node] = ancestors(self.outputs)

    def evaluate(self, inputs: UnitInputs[np.ndarray]) -> list[np.ndarray]:
        known = dict(zip(self.inputs.flat(), inputs.flat(), strict=True))
        for node in self.nodes:
            if node.output not in known:
                operands = [known[x] for x in node.inputs]
                (known[node.output],) = evaluate_op(node.op, operands, [node.output.dtype])
        return [known[x] for x in self.outputs]


class Operands(NamedTuple, Generic[T]):
    given: T  # [times, batch, directions, gates * size]
    weights: T  # [directions, gates * size, size]
    initial: Sequence[T]  # each [directions, batch, size]
    constants: T  # [directions, constants, size]
    lengths: T | None  # [1, batch]


@dataclass(frozen=True)
class Recurrence(Op):
    """Gives the first state at all times, [times, batch, directions, size], and the last states.

    Beyond a sequence's length, its states stay as they are, and its results are zero.
    """

    role = Role.OPAQUE
    foldable = False
    formula: UnitFormula
    backwards: tuple[bool, ...]  # for each direction; of two, the second is

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        end = 2 + len(self.formula.outputs)
        lengths = inputs[end + 1] if len(inputs) > end + 1 else None
        return Operands(inputs[0], inputs[1], inputs[2:end], inputs[end], lengths)

    def infer(self, *inputs: Value) -> list[TensorType]:
        given, weights, initial, _, _ = self.operands(inputs)
        log = TensorType(given.dtype, (*given.shape[:3], weights.shape[2]))
        return [log, *(state.type for state in initial)]

    def evaluate(self, *arrays: np.ndarray) -> list[np.ndarray]:
        given, weights, states, constants, lengths = self.operands(arrays)
        steps, batch, count, _ = given.shape
        gates, directions = len(self.formula.inputs.products), np.arange(count)
        backwards = np.array(self.backwards)
        log = np.zeros((steps, batch, count, weights.shape[2]), given.dtype)
        for step in range(steps):
            times = np.where(backwards, steps - 1 - step, step)
            inputs = UnitInputs(
                backwards[:, None, None],
                np.split(states[0] @ weights.swapaxes(1, 2), gates, -1),
                np.split(given[times, :, directions], gates, -1),
                list(constants.swapaxes(0, 1)[:, :, None]),
                states,
            )
            live = True if lengths is None else (times[:, None] < lengths)[..., None]
            states = [np.where(live, *x) for x in zip(self.formula.evaluate(inputs), states)]
            log[times, :, directions] = np.where(live, states[0], 0)
        return [log, *states]
