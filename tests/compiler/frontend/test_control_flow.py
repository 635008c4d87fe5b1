import numpy as np
import pytest

import glassrt
from glassrt.support.errors import GlassWarning
from tests.support.models import check, model, normal, step_titles

INTEGERS = {"zero": np.array([0]), "one": np.array([1])}


def test_if_in_loop_with_captures_and_scan_outputs(target):
    proto = model(
        """(float[n,4] x, int64 trips, bool enter, float bar) => (y, sums) {
            drift = Tanh (x)
            y, sums = Loop (trips, enter, x) <body = b (int64 i, bool go, float[n,4] v)
                    => (bool more, float[n,4] next, float[n,1] row) {
                total = ReduceSum <keepdims = 0> (v)
                low = Less (total, bar)
                next = If (low) <
                    then_branch = t () => (float[n,4] a) { a = Add (v, half) },
                    else_branch = e () => (float[n,4] b) { m = MatMul (v, w) b = Add (m, drift) }
                >
                row = ReduceMean (next, one)
                more = Identity (go)
            }>
        }""",
        w=normal(4, 4, scale=0.2),
        half=0.5,
        one=np.array([1]),
    )
    feeds = [
        {"x": normal(n, 4), "trips": np.array(t), "enter": np.array(True), "bar": np.array(b, "f")}
        for n, t, b in [(3, 6, 4), (3, 2, -100), (1, 66, 100), (3, 1, 0)]
    ]
    engine = check(proto, *feeds, target=target)
    for change in ({"trips": np.array(0)}, {"trips": np.array(-2)}, {"enter": np.array(False)}):
        got = engine.run(feeds[0] | change)
        np.testing.assert_array_equal(got["y"], feeds[0]["x"])
        assert got["sums"].shape == (0, 3, 1)


def test_carried_values_may_swap(target):
    proto = model(
        """(int64[2] a, int64[2] b, int64 trips) => (p, q) {
            p, q = Loop (trips, "", a, b) <body = f (int64 i, bool go, int64[2] u, int64[2] v)
                    => (bool more, int64[2] u2, int64[2] v2) {
                u2 = Identity (v)
                v2 = Add (u, v)
                more = Identity (go)
            }>
        }"""
    )
    feed = {"a": np.array([0, 2]), "b": np.array([1, 1]), "trips": np.array(9)}
    check(proto, feed, target=target)


@pytest.mark.parametrize("trips", ["Shape <end = 1> (x)", "Identity (count)"])
def test_trip_number_as_index_and_slice_bound(target, trips):
    proto = model(
        f"""(float[n,3] x, int64[1] count) => (rows, parts, sums) {{
            trips = {trips}
            rows, parts, sums = Loop (trips, "") <body = b (int64 i, bool go)
                    => (bool more, float[3] row, float[?,3] part, float[1,3] sum) {{
                row = Gather (x, i)
                first = Unsqueeze (i, zero)
                last = Add (first, one)
                part = Slice (x, first, last)
                prefix = Slice (x, zero, last)
                sum = ReduceSum (prefix, zero)
                more = Identity (go)
            }}>
        }}""",
        **INTEGERS,
    )
    check(proto, *({"x": normal(n, 3), "count": np.array([n])} for n in (4, 1, 7)), target=target)


def test_cache_grows_between_trips(target):
    proto = model(
        """(float[2,n,4] cache, float[2,1,4] q, int64 trips) => (keys, last, length) {
            keys, last = Loop (trips, "", cache, q) <body = b (int64 i, bool go, k, v)
                    => (bool more, k2, v2) {
                k2 = Concat <axis = 1> (k, v)
                turned = Transpose <perm = [0, 2, 1]> (k2)
                scores = MatMul (v, turned)
                weights = Softmax (scores)
                mixed = MatMul (weights, k2)
                v2 = Cos (mixed)
                more = Identity (go)
            }>
            length = Shape (keys)
        }"""
    )
    feeds = [
        {"cache": normal(2, n, 4), "q": normal(2, 1, 4), "trips": np.array(trips)}
        for n, trips in [(0, 3), (2, 0), (254, 4), (5, 1)]
    ]
    check(proto, *feeds, target=target)


def test_while_loop_collects_from_empty_and_shrinks(target):
    proto = model(
        """(float[n] x) => (rest, means) {
            rest, means = Loop ("", yes, x, nothing) <body = b (int64 i, bool go, v, seen)
                    => (bool more, kept, seen2) {
                mean = ReduceMean (v)
                above = Greater (v, mean)
                kept = Compress (v, above)
                seen2 = Concat <axis = 0> (seen, mean)
                size = Size (kept)
                more = Greater (size, two)
            }>
        }""",
        yes=np.array(True),
        nothing=np.zeros(0, np.float32),
        two=np.array(2),
    )
    check(proto, {"x": normal(50)}, {"x": normal(300)}, {"x": normal(2)}, target=target)


def test_nested_loops_where_the_outer_number_counts_the_inner_trips(target):
    proto = model(
        """(float[n] x) => (y, totals) {
            trips = Size (x)
            y, totals = Loop (trips, "", x) <body = outer (int64 i, bool go, v)
                    => (bool more, v2, float total) {
                v2, steps = Loop (i, "", v) <body = inner (int64 j, bool on, u)
                        => (bool again, u2, float item) {
                    item = Gather (x, j)
                    u2 = Add (u, item)
                    again = Identity (on)
                }>
                total = ReduceSum <keepdims = 0> (steps)
                more = Identity (go)
            }>
        }"""
    )
    check(proto, {"x": normal(4)}, {"x": normal(1)}, target=target)


def test_scan_output_that_changes_shape_fails(target):
    proto = model(
        """(int64 trips) => (all) {
            all = Loop (trips, "") <body = b (int64 i, bool go) => (bool more, int64[?] row) {
                row = Range (start, i, step)
                more = Identity (go)
            }>
        }""",
        start=np.array(-1),
        step=np.array(1),
    )
    engine = check(proto, {"trips": np.array(1)}, target=target)
    with pytest.raises(glassrt.GlassError, match="changes its shape"):
        engine.run({"trips": np.array(3)})


def test_scan_with_axes_and_directions(target):
    proto = model("""(float[b,2] s, float[b,t,2] x, float[t,b,2] z) => (last, ys, zs) {
        last, ys, zs = Scan (s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-2, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1, 1], scan_output_directions = [0, 1],
            body = f (float[b,2] h, float[b,2] p, float[b,2] q) => (h2, y, w) {
                m = Mul (h, q)
                h2 = Add (m, p)
                y = Neg (h2)
                w = Identity (m)
            }>
    }""")
    feeds = [
        {"s": normal(b, 2), "x": normal(b, t, 2), "z": normal(t, b, 2)} for b, t in [(3, 5), (1, 1)]
    ]
    check(proto, *feeds, target=target)


def test_opset_8_scan_with_lengths(target):
    proto = model(
        """(int64[b] lengths, float[b,2] s, float[b,4,2] x) => (last, ys) {
            last, ys = Scan (lengths, s, x) <num_scan_inputs = 1, directions = [1],
                body = f (float[2] h, float[2] p) => (float[2] h2, float[2] y) {
                    h2 = Add (h, p)
                    y = Neg (h2)
                }>
        }""",
        opset=8,
    )
    feed = {"lengths": np.array([4, 1, 3]), "s": normal(3, 2), "x": normal(3, 4, 2)}
    check(proto, feed, target=target)


def test_branches_of_different_rank_specialize_by_shape(target):
    proto = model(
        """(float[n,3] x) => (y) {
            rows = Shape <end = 1> (x)
            single = Equal (rows, one)
            y = If (single) <
                then_branch = t () => (a) { a = Squeeze (x, zero) },
                else_branch = e () => (b) { b = Neg (x) }
            >
        }""",
        **INTEGERS,
    )
    with pytest.warns(GlassWarning, match="the other branch"):
        engine = check(proto, {"x": normal(1, 3)}, {"x": normal(4, 3)}, target=target)
    assert "if" not in step_titles(engine)


def test_invalid_branch_fails_only_when_taken(target):
    proto = model(
        """(float[2,3] x, bool c) => (y) {
            y = If (c) <
                then_branch = t () => (a) { a = Reshape (x, wrong) },
                else_branch = e () => (b) { b = Neg (x) }
            >
        }""",
        wrong=np.array([4, 4]),
    )
    engine = check(proto, {"x": normal(2, 3), "c": np.array(False)}, target=target)
    with pytest.raises(glassrt.GlassError, match='Reshape "a"'):
        engine.run({"x": normal(2, 3), "c": np.array(True)})


def test_sequences(target):
    proto = model(
        """(float[n,5] x, int64 at, bool c) => (joined, picked, length) {
            parts = SplitToSequence <axis = 1> (x, two)
            fewer = SequenceErase (parts)
            picked = SequenceAt (fewer, at)
            more = SequenceInsert (fewer, x, minus_one)
            chosen = If (c) <
                then_branch = t () => (seq(float[?,?]) a) { a = Identity (more) },
                else_branch = e () => (seq(float[?,?]) b) { b = Identity (parts) }
            >
            mapped = SequenceMap (chosen) <
                body = f (float[?,?] v) => (float[?,?] r) { r = Relu (v) }
            >
            joined = ConcatFromSequence <axis = -1> (mapped)
            length = SequenceLength (mapped)
        }""",
        two=np.array(2),
        minus_one=np.array(-1),
    )
    feeds = [{"x": normal(3, 5), "at": np.array(at), "c": np.array(at > 0)} for at in (1, -2)]
    check(proto, *feeds, target=target)


def test_loop_that_builds_a_sequence_stays_a_loop(target):
    proto = model("""(float[n,2] x) => (y) {
        empty = SequenceEmpty ()
        trips = Shape <end = 1> (x)
        rows = Loop (trips, "", empty) <body = b (int64 i, bool go, seq(float[2]) s)
                => (bool more, seq(float[2]) s2) {
            row = Gather (x, i)
            bent = Tanh (row)
            s2 = SequenceInsert (s, bent)
            more = Identity (go)
        }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (rows)
    }""")
    engine = check(proto, {"x": normal(3, 2)}, {"x": normal(5, 2)}, target=target)
    assert "while" in step_titles(engine)


def test_loop_whose_sequence_mixes_ranks_is_unrolled():
    proto = model(
        """(float[2] x) => (y) {
        start = SequenceConstruct (x)
        all = Loop (trips, "", start) <body = b (int64 i, bool go, s) => (bool more, s2) {
            old = SequenceAt (s, i)
            new = Unsqueeze (old, zero)
            s2 = SequenceInsert (s, new)
            more = Identity (go)
        }>
        y = SequenceAt (all, trips)
    }""",
        trips=np.array(3),
        **INTEGERS,
    )
    y = glassrt.build(proto, target="cpu").run({"x": normal(2)})["y"]
    np.testing.assert_array_equal(y, normal(2).reshape(1, 1, 1, 2), strict=True)


def test_optionals(target):
    proto = model("""(float[n] x) => (has, lacks, y) {
        full = Optional (x)
        has = OptionalHasElement (full)
        lacks = OptionalHasElement ()
        y = OptionalGetElement (full)
    }""")
    check(proto, {"x": normal(3)}, target=target)


def test_sizes_chosen_by_sizes_are_known_before_the_run(target):
    proto = model(
        """(float[n,6] x) => (y) {
            rows = Shape <end = 1> (x)
            single = Equal (rows, one)
            shape = If (single) <
                then_branch = t () => (a) { a = Identity (folded) },
                else_branch = e () => (b) { b = Shape (x) }
            >
            y = Reshape (x, shape)
        }""",
        one=np.array([1]),
        folded=np.array([2, -1]),
    )
    engine = check(proto, {"x": normal(1, 6)}, {"x": normal(4, 6)}, target=target)
    assert engine.context().output_shapes({"x": (1, 6)}) == {"y": (2, 3)}


def test_loop_survives_saving(target, tmp_path):
    proto = model("""(float[t,2] x, float[2] s) => (last, all) {
        last, all = Scan (s, x) <num_scan_inputs = 1,
            body = f (h, p) => (h2, y) { h2 = Add (h, p) y = Neg (h2) }>
    }""")
    glassrt.build(proto, target=target, opt_level=0).save(tmp_path / "scan.engine")
    x = normal(5, 2)
    got = glassrt.load(tmp_path / "scan.engine", target=target).run({"x": x, "s": x[0] * 0})
    np.testing.assert_array_equal(got["all"], -np.cumsum(x, 0))
