"""Sequences whose length only a run knows. None of these may compile after its build."""

import numpy as np
import pytest

import glassrt
from tests.support.marks import thorough
from tests.support.models import check, model, normal, step_titles

pytestmark = pytest.mark.filterwarnings("error::glassrt.GlassWarning")
NUMBERS = {"zero": [0], "one": [1], "last": -1, "first": 0, "half": 0.5, "nothing": 0.0}
JOIN = "y = ConcatFromSequence<axis=0>(all)"
ROW = "row = Gather(x, i)"
PREFIX = "at = Unsqueeze(i, zero)  end = Add(at, one)  part = Slice(x, zero, end)"
EMPTY, ONE_ROW = "SequenceEmpty()", "SequenceConstruct(top)"


def looping(body, after=JOIN, start=EMPTY):
    """`body` makes the sequence t from s, and `after` makes y from all."""
    text = f"""(float[n,3] x, int64 trips) => (y) {{
        top = Gather(x, first)  start = {start}
        all = Loop(trips, "", start) <body = b (int64 i, bool go, seq(float) s)
            => (bool more, seq(float) t) {{ more = Identity(go)  {body} }}>
        {after} }}"""
    return model(text.replace("seq(float)", "seq(float[])"), **NUMBERS)


def feeds(*counts):
    return [{"x": normal(n + 1, 3), "trips": np.array(n)} for n in counts]


def when_positive(then, otherwise):
    return f"""{ROW}  total = ReduceSum<keepdims=0>(row)  up = Greater(total, nothing)
        t = If(up) <then_branch = a () => (seq(float) p) {{ p = {then} }},
                    else_branch = c () => (seq(float) q) {{ q = {otherwise} }}>"""


APPEND_ROW = f"{ROW}  t = SequenceInsert(s, row)"
APPEND_PREFIX = f"{PREFIX}  t = SequenceInsert(s, part)"
LOOPS = {
    "stacked on the last axis": (APPEND_ROW, "y = ConcatFromSequence<axis=-1, new_axis=1>(all)"),
    "after an item": (APPEND_ROW, JOIN, ONE_ROW),
    "after a longer item": (
        "row = Slice(x, zero, one)  t = SequenceInsert(s, row)",
        JOIN,
        "SequenceConstruct(x)",
    ),
    "two shapes in a trip": (
        f"{ROW}  u = SequenceInsert(s, row)  w = Slice(row, zero, one)  t = SequenceInsert(u, w)",
    ),
    "growing items": (APPEND_PREFIX,),
    "one of the growing items": (APPEND_PREFIX, "y = SequenceAt(all, last)"),
    "reads its last item": (
        f"{ROW}  old = SequenceAt(s, last)  new = Add(old, row)  t = SequenceInsert(s, new)",
        JOIN,
        ONE_ROW,
    ),
    "reads all of itself": (
        f"""{ROW}  u = SequenceInsert(s, row)  whole = ConcatFromSequence<axis=0, new_axis=1>(u)
        mean = ReduceMean<keepdims=0>(whole, zero)  t = SequenceInsert(s, mean)""",
    ),
    "prepends": (f"{ROW}  t = SequenceInsert(s, row, first)",),
    "erases": (f"{ROW}  u = SequenceInsert(s, row)  t = SequenceErase(u, first)", JOIN, ONE_ROW),
    "appends at times": (when_positive("SequenceInsert(s, row)", "Identity(s)"),),
    "starts anew at times": (when_positive("SequenceConstruct(row)", "SequenceInsert(s, row)"),),
    "nested": (
        """t = Loop(i, "", s) <body = inner (int64 j, bool on, seq(float) u)
            => (bool again, seq(float) v) {
            again = Identity(on)  row = Gather(x, j)  v = SequenceInsert(u, row) }>""",
        JOIN,
        ONE_ROW,
    ),
    "length": (when_positive("SequenceInsert(s, row)", "Identity(s)"), "y = SequenceLength(all)"),
    "mapped": (
        APPEND_PREFIX,
        """sums = SequenceMap(all, top) <body = f (float[?,3] v, float[3] w) => (float[?,3] r) {
            r = Add(v, w) }>
        y = ConcatFromSequence<axis=0>(sums)""",
    ),
}
QUICK = ("after an item", "growing items", "appends at times")


@pytest.mark.parametrize("name", LOOPS)
def test_loops_over_sequences(name):
    engine = check(looping(*LOOPS[name]), *feeds(5, 2, 70), target="cpu")
    assert "while" in step_titles(engine)


@pytest.mark.parametrize("name", [thorough(name, unless=name in QUICK) for name in LOOPS])
def test_their_kernels(name, kernel_target):
    check(looping(*LOOPS[name]), *feeds(5, 2), target=kernel_target)


def test_appending_copies_nothing_and_has_no_limit():
    engine = check(looping(APPEND_ROW), *feeds(1500), target="cpu")
    titles = step_titles(engine)
    assert any("write_row" in title for title in titles)
    assert not any("concat" in title for title in titles)


def test_no_trip_leaves_the_sequence_as_it_was(target):
    check(looping(APPEND_ROW, JOIN, ONE_ROW), *feeds(0), target=target)


@pytest.mark.parametrize(
    "after, problem",
    [
        ("y = ConcatFromSequence<axis=1>(all)", "differ in size on axis 0"),
        ("y = SequenceAt(all, trips)", "out of range"),
        ("fewer = SequenceErase(all, trips)  y = SequenceLength(fewer)", "out of range"),
    ],
)
def test_misuse_fails_the_run(after, problem):
    engine = glassrt.build(looping(APPEND_PREFIX, after), target="cpu")
    with pytest.raises(glassrt.InputError, match=problem):
        engine.run(*feeds(3))


def test_items_are_compared_by_their_own_sizes_after_an_erase():
    after = "fewer = SequenceErase(all)  y = ConcatFromSequence<axis=0, new_axis=1>(fewer)"
    check(looping(APPEND_PREFIX, after), *feeds(2), target="cpu")


def test_a_split_of_any_length(target):
    proto = model(
        """(float[2,n] x, int64 at) => (y, item) {
        parts = SplitToSequence<axis=1>(x)  fewer = SequenceErase(parts, at)
        item = SequenceAt(fewer, at)  y = ConcatFromSequence<axis=0>(fewer) }"""
    )
    check(proto, *({"x": normal(2, n), "at": np.array(-2)} for n in (3, 6)), target=target)


def test_a_short_loop_over_a_pyramid_keeps_its_shapes_known():
    proto = model(
        """(float[2,3] a, float[4,5] b) => (y) {
        levels = SequenceConstruct(a, b)  trips = SequenceLength(levels)  start = SequenceEmpty()
        all = Loop(trips, "", start) <body = f (int64 i, bool go, seq(float[]) s)
            => (bool more, seq(float[]) t) {
            more = Identity(go)  level = SequenceAt(levels, i)  bent = Tanh(level)
            t = SequenceInsert(s, bent) }>
        y = SequenceAt(all, first) }""",
        **NUMBERS,
    )
    engine = check(proto, {"a": normal(2, 3), "b": normal(4, 5)}, target="cpu")
    assert engine.outputs[0].shape == (2, 3)
