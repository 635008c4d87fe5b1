"""Models with sizes that their data decides, as speech models have: few kernels, exact sizes."""

import numpy as np
import pytest

import glassrt
from tests.support.models import check, model, normal, step_titles

NUMBERS = {"zero": 0, "one": 1, "axis": [1], "two": [2], "bar": 0.0}


def count(engine, word):
    return sum(word in title for title in step_titles(engine))


def positions(name, mask="up"):
    return f"{name}_rows = NonZero({mask})  {name} = Transpose({name}_rows)"


@pytest.mark.parametrize("inner", [(), (2,)])
def test_reading_and_assigning_through_one_mask(target, inner):
    shape = ",".join(["n", "3", *map(str, inner)])
    proto = model(
        f"""(float[n,3] m, float[{shape}] x, float[{shape}] z) => (y) {{
        up = Greater(m, bar)  {positions("p")}  {positions("q")}  {positions("r")}
        a = GatherND(x, p)  b = GatherND(z, q)  new = Mul(a, b)  y = ScatterND(x, r, new) }}""",
        **NUMBERS,
    )
    masks = [normal(4, 3), -abs(normal(2, 3)), abs(normal(1, 3)), normal(0, 3)]
    shapes = [(*m.shape, *inner) for m in masks]
    feeds = [{"m": m, "x": normal(*s), "z": normal(*s, seed=1)} for m, s in zip(masks, shapes)]
    engine = check(proto, *feeds, target=target)
    assert [count(engine, word) for word in ("definedim", "check", "scatter")] == [1, 0, 0]


def test_positions_from_a_mask_of_another_shape(target):
    proto = model(
        f"""(float[2,3] m, float[3,n] x) => (y) {{ up = Greater(m, bar)  {positions("p")}
        old = GatherND(x, p)  new = Neg(old)  y = ScatterND(x, p, new) }}""",
        **NUMBERS,
    )
    everywhere = abs(normal(2, 3))
    engine = check(proto, {"m": everywhere, "x": normal(3, 4)}, target=target)
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"m": everywhere, "x": normal(3, 2)})


def assignment(columns, size=5):
    """As PyTorch exports x[:, columns] = new."""
    return model(
        f"""(float[n,{size},2] x, float[n,{len(columns)},2] new) => (y) {{
        size = Shape<end=1>(x)  n = Squeeze(size)  counted = Range(zero, n, one)
        rows = Unsqueeze(counted, axis)  grid = Add(rows, columns)  shape = Shape(grid)
        i = Expand(rows, shape)  j = Expand(columns, shape)
        i1 = Unsqueeze(i, two)  j1 = Unsqueeze(j, two)  both = Concat<axis=2>(i1, j1)
        y = ScatterND(x, both, new) }}""",
        columns=columns,
        **NUMBERS,
    )


@pytest.mark.parametrize(
    "columns, fuses",
    [([0], True), ([-1], True), ([1, 2, 3], True), ([-2, -1], True), ([-1, 0], False)],
)
def test_assigning_to_a_slice(target, columns, fuses):
    feeds = [{"x": normal(n, 5, 2), "new": normal(n, len(columns), 2)} for n in (3, 1)]
    engine = check(assignment(columns), *feeds, target=target)
    assert (len(step_titles(engine)) == 1) == fuses


@pytest.mark.parametrize(
    "columns, fuses",
    [
        ([0, 2, 4], True),
        ([-5, -3, -1], True),
        ([1, 4], True),
        ([0, 2], False),
        ([2, 4], False),
        ([5, 3, 1], False),
        ([0, 1, 4], False),
    ],
)
def test_assigning_in_steps_fuses_if_they_span_the_axis(target, columns, fuses):
    feeds = [{"x": normal(n, 6, 2), "new": normal(n, len(columns), 2)} for n in (3, 1, 0)]
    engine = check(assignment(columns, size=6), *feeds, target=target)
    assert (len(step_titles(engine)) == 1) == fuses


def test_assigning_beyond_the_end_fails():
    engine = glassrt.build(assignment([4, 5]), target="cpu")
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"x": normal(1, 5, 2), "new": normal(1, 2, 2)})


def test_checks_of_a_count_share_a_kernel_and_report_the_first_failure(target):
    proto = model(
        """(float[n] x) => (y) { up = Greater(x, bar)  kept = Compress(x, up)
        row = Unsqueeze(kept, axes)  ["same"] a = Conv<pads=[1,1]>(row, w)
        ["again"] b = Conv<pads=[1,1]>(a, w)  ["shorter"] c = Conv(b, w)  y = Conv(c, w) }""",
        w=normal(1, 1, 3),
        axes=[0, 1],
        **NUMBERS,
    )
    engine = check(proto, {"x": normal(30)}, target=target)
    assert count(engine, "check") == 1
    for value, node in (([-1], "same"), ([1, 1], "shorter")):
        with pytest.raises(glassrt.InputError, match=node):
            engine.run({"x": np.float32(value)})


def test_equal_steps_over_different_counts_share_their_kernels():
    def kernels(*names):
        nodes = (
            f"{x}_up = Greater({x}, bar)  {x}_kept = Compress({x}, {x}_up)  {x}_y = Exp({x}_kept)"
            for x in names
        )
        inputs, outputs = (", ".join(map(f.format, names)) for f in ("float[{0}_n] {0}", "{}_y"))
        proto = model(f"({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", **NUMBERS)
        return len(glassrt.build(proto, target="emulator").describe()["kernels"])

    assert kernels("a", "b", "c") == kernels("a")


def test_convolutions_with_one_tap_merge(target):
    proto = model(
        "(float[1,8,n] x) => (q, k) { q = Conv(x, a, bias)  k = Conv(x, b) }",
        a=normal(8, 8, 1),
        b=normal(16, 8, 1),
        bias=normal(8),
    )
    assert count(check(proto, {"x": normal(1, 8, 5)}, target=target), "matmul") == 1


def speaker():
    """Predicts a number of frames, and makes that many rows."""
    return model(
        """(float[4,16] x) => (y) { ["predict"] logs = MatMul(x, w)  rounded = Ceil(logs)
        total = ReduceSum<keepdims=0>(rounded)  frames = Cast<to=7>(total)
        steps = Range(zero, frames, one)  rows = Mod(steps, four)  spread = Gather(x, rows)
        ["speak"] y = MatMul(spread, v) }""",
        w=np.full((16, 16), 1 / 16, np.float32),
        v=normal(16, 16),
        four=4,
        **NUMBERS,
    )


def operand_types(engine):
    steps = (step for step in engine.describe()["steps"] if "matmul" in step["name"])
    return [step["operand_type"] for step in steps]


def test_what_is_rounded_into_a_size_stays_in_fp32(target):
    feed = {"x": np.full((4, 16), 1.0001, np.float32)}  # FP16 would give half as many frames
    engine = check(speaker(), feed, target=target, precision="fp16")
    assert operand_types(engine) == ["tf32x3", "float16"]


def test_the_user_may_still_ask_for_fp16():
    engine = glassrt.build(speaker(), "fp16", target="cpu", node_precisions={"predict": "fp16"})
    assert operand_types(engine) == ["float16", "float16"]


def test_a_model_whose_work_comes_before_the_size_stays_in_fp16():
    proto = model(
        """(float[4,16] x) => (y) { logs = MatMul(x, w)  total = ReduceMax<keepdims=0>(logs)
        frames = Cast<to=7>(total)  y = Range(zero, frames, one) }""",
        w=normal(16, 16),
        **NUMBERS,
    )
    assert operand_types(glassrt.build(proto, "fp16", target="cpu")) == ["float16"]


def test_kernels_with_64_bit_indices_wait_until_a_run_needs_them(kernel_target, monkeypatch):
    monkeypatch.setattr("glassrt.compiler.codegen.writer.MAX_32BIT_EXTENT", 1 << 14)
    proto = model(
        """(float[n] x) => (y) { most = ReduceMax<keepdims=0>(x)  count = Cast<to=7>(most)
        steps = Range(zero, count, one)  y = Neg(steps) }""",
        **NUMBERS,
    )
    engine = check(proto, {"x": np.float32([5])}, {"x": np.float32([3000])}, target=kernel_target)
    assert "64-bit" not in str(engine.describe())
    for x in (np.float32([20000]), np.full(20000, 3, np.float32)):
        loaded = glassrt.load(engine.serialize(), kernel_target)
        with pytest.warns(glassrt.GlassWarning, match="64-bit indices") as notices:
            for _ in range(2):
                np.testing.assert_array_equal(loaded.run({"x": x})["y"], -np.arange(x[0]))
        assert len(notices) == 1


@pytest.mark.parametrize(
    "text",
    [
        "up = Greater(x, bar)  kept = Compress(x, up)  m = Softmax(kept)  y = Reshape(m, shape)",
        """y = If(c) <then_branch = t () => (z) { m = Softmax(x)  z = Reshape(m, shape) },
                      else_branch = e () => (b) { b = ConstantOfShape(shape) }>""",
        """y = Loop(one, c) <body = b (int64 i, bool go) => (more, z) {
            more = Identity(go)  m = Softmax(x)  z = Reshape(m, shape) }>""",
    ],
    ids=["count", "if", "loop"],
)
def test_a_reshape_that_fails_its_check_touches_no_memory(kernel_target, text):
    proto = model(f"(float[n] x, bool c) => (y) {{ {text} }}", shape=[2, 3], **NUMBERS)
    engine = check(proto, {"x": abs(normal(6)), "c": np.array(True)}, target=kernel_target)
    for n in (2, 40):
        with pytest.raises(glassrt.InputError, match="does not have the size"):
            engine.run({"x": abs(normal(n)), "c": np.array(True)})


def test_a_pitch_that_adds_up_to_a_phase_stays_in_fp32():
    proto = model(
        """(float[500,16] x) => (y) { pitch = MatMul(x, w)  phase = CumSum(pitch, zero)
        wave = Sin(phase)  y = MatMul(wave, v) }""",
        w=normal(16, 16),
        v=normal(16, 64),
        **NUMBERS,
    )
    engine = check(proto, {"x": normal(500, 16)}, target="cpu", precision="fp16")
    assert operand_types(engine) == ["tf32x3", "float16"]
