"""RNN, GRU and LSTM: one kernel or one loop for both directions, after the inputs' projection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.ops.recurrent_cells import Cell, chosen_activations, gates_of
from glassrt.compiler.frontend.registry import onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import ancestors, on_device
from glassrt.ir.ops.loops import Trip
from glassrt.ir.ops.recurrence import Recurrence, UnitFormula, UnitInputs
from glassrt.support import dtypes
from glassrt.symbolic import Dim

# A trip of a loop costs as much as several kernels, so each takes this many steps.
_STEPS_PER_TRIP = 8
_MOST_UNROLLED = 2  # steps, which are quicker as kernels of their own
_LARGEST_IN_ONE_KERNEL = 1024
# The one kernel loads the weights again for each so many rows, and a matmul's tiles are larger.
_ROWS_FOR_ONE_PASS = 32
_MOST_WEIGHTS_LOADED = 6 << 20

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# Multiplies activations by weights. A layer has one for its input, and one for its state.
Product = Callable[[Value, Value], Value]
_IN_FLOATS = (ops.matmul, ops.matmul)


# From a cell, its projected input and its states, to the next states. The first is the output.
Step = Callable[..., list[Value]]


@dataclass
class _Layer:
    step: Step
    cell: Callable[..., Cell]
    gates: int
    backwards: list[bool]
    projected: Value  # [times, batch, directions, gates * size]
    weights: Value  # [directions, gates * size, size]
    bias: Value  # [directions, 1, gates * size]
    peepholes: Value | None  # [directions, 1, 3 * size]
    lengths: Value | None  # [batch, 1]
    starts: list[Value]  # each [directions, batch, size]


def run_layer(
    step: Step,
    gates: int,
    functions: list[str],
    tensors: Sequence[Any],
    initial: Sequence[Value | None],
    products: tuple[Product, Product] = _IN_FLOATS,
    one_product: bool = True,  # whether a step multiplies only once
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Value, ...]:
    x, w, r, bias, lengths, peepholes = tensors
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

    chosen = chosen_activations(functions * count, activations, activation_alpha, activation_beta)
    each = len(functions)
    cell = partial(Cell, functions=[chosen[d * each :][:each] for d in range(count)], clip=clip)
    project, multiply = products
    projected = project(x, ops.transpose(ops.reshape(w, (count * gates * size, width)), [1, 0]))
    projected += ops.reshape(input_bias, (count * gates * size,))
    projected = ops.reshape(projected, (steps, batch, count, gates * size))
    if peepholes is not None:
        peepholes = ops.reshape(peepholes, (count, 1, 3 * size))
    layer = _Layer(step, cell, gates, backwards, projected, r, own_bias, peepholes, lengths, starts)
    if one_product and products is _IN_FLOATS and _suits_one_kernel(layer):
        y, *finals = _in_one_kernel(layer)
    else:
        y, *finals = _in_a_loop(layer, multiply)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends with states of zero
        finals = [ops.where(lengths > 0, state, 0) for state in finals]
    last = [ops.move_axis(state, 0, layout) for state in finals]
    return (ops.move_axis(y, 2, 0) if layout else y, *last)


def _suits_one_kernel(layer: _Layer) -> bool:
    steps, batch, _, _ = layer.projected.shape
    size = layer.weights.shape[2]
    if not isinstance(size, int) or not 0 < size <= _LARGEST_IN_ONE_KERNEL:
        return False
    if on_device(steps, batch) or batch == 0 or layer.projected.dtype == dtypes.FLOAT64:
        return False
    passes = sym.hint(sym.ceildiv(batch, _ROWS_FOR_ONE_PASS))
    affordable = passes <= 1 or passes * sym.hint(layer.weights.size) <= _MOST_WEIGHTS_LOADED
    return affordable and not (isinstance(steps, int) and steps <= _MOST_UNROLLED)


def _in_one_kernel(layer: _Layer) -> list[Value]:
    count, _, size = layer.weights.shape
    tables = [layer.bias] if layer.peepholes is None else [layer.bias, layer.peepholes]
    constants = ops.reshape(ops.concat(tables, 2), (count, layer.gates + 3 * len(tables[1:]), size))

    def unit(inputs: UnitInputs[Value]) -> list[Value]:
        own = [product + bias for product, bias in zip(inputs.products, inputs.constants)]
        cell = layer.cell(lambda *_: own, inputs.constants[layer.gates :], inputs.backwards)
        return layer.step(cell, inputs.given, *inputs.states)

    formula = UnitFormula(unit, layer.gates, sym.hint(constants.shape[1]), len(layer.starts))
    lengths = [] if layer.lengths is None else [ops.transpose(layer.lengths, [1, 0])]
    weights = ops.copy(layer.weights) if layer.weights.inputs else layer.weights
    others = weights, *map(_stored, [*layer.starts, constants, *lengths])
    y, *finals = apply_many(Recurrence(formula, tuple(layer.backwards)), layer.projected, *others)
    return [ops.move_axis(y, 2, 1), *finals]


def _stored(x: Value) -> Value:
    """The kernel must not compute an operand from anything whose size the device counts."""
    counts = any(on_device(*(s.expr for s in node.symbols)) for node in ancestors([x]))
    return ops.copy(x) if counts else x


def _in_a_loop(layer: _Layer, multiply: Product) -> list[Value]:
    backwards, lengths, starts = layer.backwards, layer.lengths, layer.starts
    projected = ops.move_axis(layer.projected, 2, 1)
    steps, count, batch, _ = projected.shape
    size = layer.weights.shape[2]

    def recur(h: Value, first: int, gates: int) -> list[Value]:
        weights, bias = (
            ops.slice_axis(x, -1, first * size, gates * size)
            for x in (ops.transpose(layer.weights, [0, 2, 1]), layer.bias)
        )
        return gates_of(multiply(h, weights) + bias, gates, size)

    peepholes = [] if layer.peepholes is None else gates_of(layer.peepholes, 3, size)
    cell = layer.cell(recur, peepholes, ops.iota(2, 0, 3) > 0)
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
            new = layer.step(cell, gates_of(column(given, offset, 0), layer.gates, size), *states)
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
    if lengths is not None:
        y = ops.where(ops.iota(steps, 0, y.rank) < lengths, y, 0)
    return [y, *finals]


def _in_time_order(log: Value, direction: int, steps: Dim, backwards: bool) -> Value:
    rows = ops.slice_axis(log, 1, direction, 1)
    return ops.slice_axis(rows, 0, steps - 1 if backwards else 0, steps, -1 if backwards else 1)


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
    def step(cell: Cell, given: Sequence[Value], h: Value) -> list[Value]:
        return [cell.activate(0, cell.recur(h, 0, 1)[0] + given[0])]

    return run_layer(step, 1, ["tanh"], (x, w, r, bias, lengths, None), [initial_h], **options)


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
    def step(cell: Cell, given: Sequence[Value], h: Value) -> list[Value]:
        own = cell.recur(h, 0, 3 if linear_before_reset else 2)
        update, reset = (cell.activate(0, own[i] + given[i]) for i in (0, 1))
        memory = reset * own[2] if linear_before_reset else cell.recur(reset * h, 2, 1)[0]
        return [(1 - update) * cell.activate(1, memory + given[2]) + update * h]

    tensors, functions = (x, w, r, bias, lengths, None), ["sigmoid", "tanh"]
    one_product = bool(linear_before_reset)
    return run_layer(step, 3, functions, tensors, [initial_h], _IN_FLOATS, one_product, **options)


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
    def step(cell: Cell, given: Sequence[Value], h: Value, c: Value) -> list[Value]:
        # The gates are input, output, forget and cell.
        totals = [own + part for own, part in zip(cell.recur(h, 0, 4), given)]

        def gate(number: int, seen: Value) -> Value:
            part = totals[number]
            if cell.peepholes:
                part += cell.peepholes[number] * seen
            return cell.activate(0, part)

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * cell.activate(1, totals[3])
        return [gate(1, c) * cell.activate(2, c, clipped=False), c]

    tensors = (*tensors, peepholes)
    return run_layer(step, 4, ["sigmoid", "tanh", "tanh"], tensors, initial, products, **options)
