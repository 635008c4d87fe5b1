"""Loops, conditionals and assertions, against Python's own."""

import numpy as np
import pytest

import glassrt
from glassrt import trt
from tests.support.models import normal
from tests.trt.layers.support import check, constant, out, run, with_inputs

pytestmark = pytest.mark.usefixtures("each_target")
Op, Limit, Kind = trt.ElementWiseOperation, trt.TripLimit, trt.LoopOutput


def apply(n, name, a, b):
    b = (
        b
        if isinstance(b, trt.ITensor)
        else constant(n, np.full([1] * len(a.shape), b), trt.nptype(a.dtype))
    )
    return out(n.add_elementwise(a, b, Op[name]))


def size_of(n, x, axis):
    return out(n.add_gather(out(n.add_shape(x)), constant(n, axis), 0))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrent_cell(reverse):
    matrix = normal(3, 3, scale=0.5)

    def layers(n, x, first):
        loop, length = n.add_loop(), size_of(n, x, 1)
        loop.add_trip_limit(length, Limit.COUNT)
        state, plain = loop.add_recurrence(first), trt.MatrixOperation.NONE
        mixed = out(n.add_matrix_multiply(out(state), plain, constant(n, matrix), plain))
        total = apply(n, "SUM", mixed, out(loop.add_iterator(x, 1, reverse)))
        new = out(n.add_activation(total, trt.ActivationType.TANH))
        state.set_input(1, new)
        rows = loop.add_loop_output(new, Kind.REVERSE if reverse else Kind.CONCATENATE, 1)
        return out(loop.add_loop_output(out(state), Kind.LAST_VALUE)), out(
            with_inputs(rows, i1=length)
        )

    def reference(x, state):
        rows = np.zeros_like(x)
        for step in range(x.shape[1])[:: -1 if reverse else 1]:
            rows[:, step] = state = np.tanh(state @ matrix + x[:, step])
        return state, rows

    feeds = [(normal(2, steps, 3), normal(2, 3, seed=1)) for steps in (4, 1, 6)]
    assert check(layers, reference, *feeds) == [(2, 3), (2, -1, 3)]


def test_a_while_loop_asks_before_each_trip():
    def layers(n, start, steps):
        loop = n.add_loop()
        total, step = loop.add_recurrence(start), out(loop.add_iterator(steps))
        loop.add_trip_limit(constant(n, 4, np.int32), Limit.COUNT)
        loop.add_trip_limit(apply(n, "LESS", apply(n, "SUM", out(total), step), 10), Limit.WHILE)
        total.set_input(1, apply(n, "SUM", out(total), step))
        seen = with_inputs(loop.add_loop_output(out(total), Kind.CONCATENATE), i1=constant(n, 5))
        return out(loop.add_loop_output(out(total), Kind.LAST_VALUE)), out(seen)

    def reference(total, steps):
        seen = np.zeros(5, np.int32)
        for trip, step in enumerate(steps):
            if total + step >= 10:
                break
            seen[trip], total = total, total + step
        return total, seen

    steps = np.array([1, 2, 3, 1], np.int32)
    check(layers, reference, *((np.array(start, np.int32), steps) for start in (5, 9, -20)))


def test_loops_and_conditionals_nest():
    def layers(n, x):
        outer, inner, choice = n.add_loop(), n.add_loop(), n.add_if_conditional()
        outer.add_trip_limit(size_of(n, x, 0), Limit.COUNT)
        total, row = outer.add_recurrence(constant(n, 0, np.float32)), out(outer.add_iterator(x))
        inner.add_trip_limit(constant(n, 3), Limit.COUNT)
        partial, item = (
            inner.add_recurrence(constant(n, 1, np.float32)),
            out(inner.add_iterator(row)),
        )
        choice.set_condition(apply(n, "GREATER", item, 0))
        entered = out(choice.add_input(out(partial)))
        chosen = choice.add_output(
            apply(n, "PROD", entered, item), apply(n, "SUB", entered, out(total))
        )
        partial.set_input(1, out(chosen))
        last = out(inner.add_loop_output(out(partial), Kind.LAST_VALUE))
        total.set_input(1, apply(n, "SUM", out(total), last))
        return out(outer.add_loop_output(out(total), Kind.LAST_VALUE))

    def reference(x):
        total = np.float32(0)
        for row in x:
            partial = np.float32(1)
            for item in row:
                partial = partial * item if item > 0 else partial - total
            total = total + partial
        return total

    check(layers, reference, normal(4, 3), normal(2, 3, seed=1))


def test_only_the_chosen_branch_runs_and_its_shape_counts():
    def layers(n, x, indices, flag):
        choice = n.add_if_conditional()
        choice.set_condition(flag)
        inside = out(choice.add_input(x))
        picked = out(n.add_gather(inside, indices, 0))
        return out(choice.add_output(picked, inside)), out(
            choice.add_output(x, apply(n, "PROD", inside, 2))
        )

    def reference(x, indices, flag):
        return (x[indices], x) if flag else (x, 2 * x)

    feeds = [(normal(4, 3), np.array([place, 0]), np.array(place < 4)) for place in (3, 99)]
    assert check(layers, reference, *feeds) == [(-1, 3), (4, 3)]


def test_assertions_fail_with_their_messages(script):
    n = script.network
    x = n.add_input("x", trt.float32, (-1,))
    n.add_assertion(apply(n, "GREATER", size_of(n, x, 0), 1), "too short")
    loop = n.add_loop()
    loop.add_trip_limit(size_of(n, x, 0), Limit.COUNT)
    item = out(loop.add_iterator(x))
    n.add_assertion(apply(n, "LESS", item, 5), "too large").name = "limit"
    engine = script.build(
        out(with_inputs(loop.add_loop_output(item, Kind.REVERSE), i1=size_of(n, x, 0)))
    )
    assert run(engine, np.array([1, 2], np.float32))[0].tolist() == [2, 1]
    for values, problem in (([1], "too short"), ([1, 7], "limit.*too large")):
        with pytest.raises(glassrt.GlassError, match=problem):
            run(engine, np.array(values, np.float32))


def test_a_malformed_loop_names_its_layer(script):
    n, problems = script.network, script.logger.take
    x, loop = n.add_input("x", trt.float32, (2,)), n.add_loop()
    state = loop.add_recurrence(x)
    loop.name, state.name = "sum", "state"
    assert script.build(out(loop.add_loop_output(out(state), Kind.LAST_VALUE))) is None
    assert '"sum": it has no trip limit' in problems()
    assert loop.add_trip_limit(constant(n, 2), Limit.COUNT)
    assert loop.add_trip_limit(constant(n, 2), Limit.COUNT) is None
    assert script.build() is None
    assert '"state": its input 1 has not been set' in problems()
    state.set_input(1, out(n.add_concatenation([x, out(state)])))
    assert script.build() is None
    assert '"state": it starts as float32[2], but its next value is float32[4]' in problems()
    state.set_input(1, inside := apply(n, "SUM", out(state), x))
    assert run(script.build(), np.ones(2, np.float32))[0].tolist() == [3, 3]
    n.mark_output(inside)
    assert script.build() is None
    assert 'is inside "sum"' in problems()
