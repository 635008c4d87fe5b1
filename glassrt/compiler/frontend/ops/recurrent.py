"""RNN, GRU and LSTM: one loop over time for both directions. Inputs are projected before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    softplus,
    softsign,
    thresholded_relu,
)
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.registry import onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.ops.loops import Trip
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.symbolic import Dim

# A trip of a loop costs as much as several kernels, so each takes this many steps.
_STEPS_PER_TRIP = 8

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (partial(ops.pointwise, "tanh"), ()),
    "sigmoid": (partial(ops.pointwise, "sigmoid"), ()),
    "affine": (lambda a, b, x: x * a + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: leaky_relu(x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda a, x: thresholded_relu(x, alpha=a), (1.0,)),
    "scaledtanh": (lambda a, b, x: ops.pointwise("tanh", x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "elu": (lambda a, x: elu(x, alpha=a), (1.0,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# Multiplies activations by weights. A layer has one for its input, and one for its state.
Product = Callable[[Value, Value], Value]
_IN_FLOATS = (ops.matmul, ops.matmul)


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Value]
    settings: tuple[float, ...]

    def __call__(self, x: Value) -> Value:
        return self.function(*self.settings, x)


@dataclass
class Cell:
    """A layer's recurrence. Its tensors, and those that it takes, begin with the direction."""

    size: Dim
    weights: Value  # [directions, gates * size, size]
    bias: Value  # [directions, 1, gates * size]
    functions: list[list[Activation]]  # for each direction
    clip: float | None
    multiply: Product

    def gate(self, x: Value, number: int, count: int = 1) -> Value:
        return ops.slice_axis(x, -1, number * self.size, count * self.size)

    def recur(self, h: Value, gate: int, count: int = 1) -> Value:
        """The recurrence of `count` gates, with its bias."""
        weights = self.gate(ops.transpose(self.weights, [0, 2, 1]), gate, count)
        return self.multiply(h, weights) + self.gate(self.bias, gate, count)

    def activate(self, function: int, x: Value, clipped: bool = True) -> Value:
        if clipped and self.clip is not None:
            x = ops.minimum(ops.maximum(x, -self.clip), self.clip)
        first, last = self.functions[0][function], self.functions[-1][function]
        if first == last:
            return first(x)
        return ops.where(ops.iota(2, 0, x.rank) < 1, first(x), last(x))


# From a cell, its projected input and its states, to the next states. The first is the output.
Step = Callable[..., list[Value]]


def run_layer(
    step: Step,
    gates: int,
    functions: list[str],
    tensors: Sequence[Any],
    initial: Sequence[Value | None],
    products: tuple[Product, Product] = _IN_FLOATS,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Value, ...]:
    x, w, r, bias, lengths = tensors
    require_known("direction", direction, _BACKWARDS)
    backwards, problem = _BACKWARDS[direction], "the operands do not fit together"
    count, size = len(backwards), r.shape[-1] if hidden_size is None else hidden_size
    x = ops.move_axis(x, layout, 0)
    steps, batch, width = x.shape
    w = ops.relabel(w, (count, gates * size, width), problem)
    r = ops.relabel(r, (count, gates * size, size), problem)
    if bias is None:
        bias = ops.full((count, 2 * gates * size), 0, x.dtype)
    bias = ops.reshape(bias, (count, 2, gates * size))
    input_bias, own_bias = (ops.slice_axis(bias, 1, i, 1) for i in range(2))
    if lengths is not None:
        lengths = ops.reshape(ops.cast(lengths, dtypes.INT64), (batch, 1))
        ops.check((lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
    starts = [
        ops.full((count, batch, size), 0, x.dtype)
        if state is None
        else ops.relabel(ops.move_axis(state, layout, 0), (count, batch, size), problem)
        for state in initial
    ]

    chosen = _activations(functions * count, activations, activation_alpha, activation_beta)
    each = len(functions)
    project, recur = products
    cell = Cell(size, r, own_bias, [chosen[d * each :][:each] for d in range(count)], clip, recur)
    projected = project(x, ops.transpose(ops.reshape(w, (count * gates * size, width)), [1, 0]))
    projected += ops.reshape(input_bias, (count * gates * size,))
    projected = ops.move_axis(ops.reshape(projected, (steps, batch, count, gates * size)), 2, 1)
    few = isinstance(steps, int) and 0 < steps <= _STEPS_PER_TRIP  # which need no loop
    together = sym.hint(steps) if few else _STEPS_PER_TRIP
    sign = ops.constant([-1 if b else 1 for b in backwards])
    start = ops.dims_tensor([steps - 1 if b else 0 for b in backwards], (count,))

    def trip(number: Value, states: list[Value]) -> Trip:
        # What needs the trip's number is stored first, so that its steps have two kernels each.
        done = number * together + ops.iota(together, 0, 2)
        times = start + sign * done
        given = ops.gather(projected, times, ops.iota(count), strict=False)
        given = given if few else ops.copy(given)
        live = None if sym.modulo(steps, together) == 0 else ops.unsqueeze(done < steps, 2, 3)
        if lengths is not None:
            within = ops.unsqueeze(times, 2, 3) < lengths
            live = within if live is None else live & within
        live = live if live is None else ops.copy(live)
        rows = []
        for offset in range(together):
            new = step(cell, column(given, offset, 0), *states)
            if live is not None:
                new = [ops.where(column(live, offset, 0), a, b) for a, b in zip(new, states)]
            states = new
            rows.append(states[0])
        return Trip(states, [ops.stack(rows, 0)])

    trips = sym.ceildiv(steps, together)
    if few:
        finals, (log,), _ = trip(ops.constant(0, dtypes.INT64), starts)
    else:
        finals, (log,) = ops.loop(trip, starts, trips)
    log = ops.reshape(log, (trips * together, count, batch, size))
    y = ops.concat([_in_time_order(log, d, steps, b) for d, b in enumerate(backwards)], 1)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends with states of zero
        y = ops.where(ops.iota(steps, 0, y.rank) < lengths, y, 0)
        finals = [ops.where(lengths > 0, state, 0) for state in finals]
    last = [ops.move_axis(state, 0, layout) for state in finals]
    return (ops.move_axis(y, 2, 0) if layout else y, *last)


def _in_time_order(log: Value, direction: int, steps: Dim, backwards: bool) -> Value:
    rows = ops.slice_axis(log, 1, direction, 1)
    return ops.slice_axis(rows, 0, steps - 1 if backwards else 0, steps, -1 if backwards else 1)


def _activations(
    defaults: list[str], names: list[str] | None, alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Alphas and betas go, in order, to the functions that take them."""
    if names and len(names) < len(defaults):
        raise ModelError(f"it needs {len(defaults)} activations, not {len(names)}")
    given = iter(alphas), iter(betas)
    found: list[Activation] = []
    for name in names or defaults:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"unknown activation {name!r}")
        function, settings = _ACTIVATIONS[name.lower()]
        found.append(Activation(function, tuple(next(it, d) for it, d in zip(given, settings))))
    return found


@onnx_op("RNN", since=7, attributes_of=run_layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    def step(cell: Cell, given: Value, h: Value) -> list[Value]:
        return [cell.activate(0, cell.recur(h, 0) + given)]

    return run_layer(step, 1, ["tanh"], (x, w, r, bias, lengths), [initial_h], **options)


@onnx_op("GRU", since=7, attributes_of=run_layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    def step(cell: Cell, given: Value, h: Value) -> list[Value]:
        own = cell.recur(h, 0, 3 if linear_before_reset else 2)
        update, reset = (cell.activate(0, cell.gate(own, i) + cell.gate(given, i)) for i in (0, 1))
        memory = reset * cell.gate(own, 2) if linear_before_reset else cell.recur(reset * h, 2)
        return [(1 - update) * cell.activate(1, memory + cell.gate(given, 2)) + update * h]

    tensors = x, w, r, bias, lengths
    return run_layer(step, 3, ["sigmoid", "tanh"], tensors, [initial_h], **options)


@onnx_op("LSTM", since=7, attributes_of=run_layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    tensors, initial = (x, w, r, bias, lengths), [initial_h, initial_c]
    return run_lstm(tensors, initial, peepholes, input_forget, _IN_FLOATS, **options)


def run_lstm(
    tensors: Sequence[Any],
    initial: Sequence[Value | None],
    peepholes: Value | None,
    input_forget: int,
    products: tuple[Product, Product],
    **options: Any,
) -> tuple[Value, ...]:
    def step(cell: Cell, given: Value, h: Value, c: Value) -> list[Value]:
        own = cell.recur(h, 0, 4)  # input, output, forget, cell

        def total(number: int) -> Value:
            return cell.gate(own, number) + cell.gate(given, number)

        def gate(number: int, seen: Value) -> Value:
            part = total(number)
            if peepholes is not None:
                part += cell.gate(peepholes, number) * seen
            return cell.activate(0, part)

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * cell.activate(1, total(3))
        return [gate(1, c) * cell.activate(2, c, clipped=False), c]

    if peepholes is not None:
        directions, _, size = tensors[2].shape
        peepholes = ops.reshape(peepholes, (directions, 1, 3 * size))
    return run_layer(step, 4, ["sigmoid", "tanh", "tanh"], tensors, initial, products, **options)
