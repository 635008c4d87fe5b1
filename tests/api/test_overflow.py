"""Values that the builder chose to narrow, and that turn out too large for FP16."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.support.errors import notices_to
from tests.engines import FOLDER, TALL, ramp
from tests.support.command_line import glassrt_command
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle

pytestmark = pytest.mark.filterwarnings("error::glassrt.GlassWarning")

WEIGHTS = {
    "w": normal(32, 32, scale=40),
    "v": normal(32, 32, seed=1, scale=0.2),
    "g": np.ones(32, np.float32),
    "f": normal(16, 16, 3, 3, scale=40),
}
NORMED = "h = MatMul(x, w)  n = LayerNormalization(h, g)  y = MatMul(n, v)"
LARGE, HUGE = normal(70, 32, scale=1e3), normal(70, 32, scale=1e6)


def graph(body, inputs="float[rows,32] x"):
    used = {name: array for name, array in WEIGHTS.items() if re.search(rf"\b{name}\b", body)}
    return model(f"({inputs}) => (y) {{ {body} }}", **used)


def build(proto, target, precision="fp16", **options):
    return glassrt.build(proto, precision, target=target, opt_level=0, **options)


def run_and_match(engine, proto, feed, tolerance=TOLERANCE["fp16"]):
    """Gives the notices."""
    notices = []
    with notices_to(notices.append):
        assert_matches(engine.run(feed), oracle(proto)(feed), tolerance)
    return notices


OVERFLOWING = {
    "a stored product": (graph(NORMED), {"x": LARGE}, "h"),
    "a single row": (graph(NORMED), {"x": LARGE[:1]}, "h"),
    "an input": (graph("y = MatMul(x, v)"), {"x": HUGE}, "y"),
    "an input of one row": (graph("y = MatMul(x, v)", "float[1,32] x"), {"x": HUGE[:1]}, "y"),
    "what would end finite": (
        graph("h = MatMul(x, w)  m = MatMul(h, v)  y = Softsign(m)"),
        {"x": LARGE},
        "h",
    ),
    "a convolution": (
        graph("c = Conv<pads=[1,1,1,1]>(x, f)  r = Relu(c)  y = Conv(r, f)", "float[1,16,9,9] x"),
        {"x": normal(1, 16, 9, 9, scale=1e3)},
        "r",
    ),
    "attention's values": (
        graph(
            "t = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, x)",
            "float[2,35,32] q, float[2,35,32] x",
        ),
        {"q": normal(2, 35, 32, scale=0.3), "x": HUGE.reshape(2, 35, 32)},
        None,
    ),
    "a branch": (
        graph(
            f"""y = If(c) <then_branch = a () => (t) {{ {NORMED.replace("y =", "t =")} }},
                           else_branch = b () => (e) {{ e = Neg(x) }}>""",
            "float[rows,32] x, bool c",
        ),
        {"x": LARGE, "c": np.array(True)},
        "h",
    ),
    "a loop's third trip": (
        graph(
            """y = Loop(trips, , x) <body = b (int64 i, bool go, float[rows,32] s) => (on, next) {
                on = Identity(go)  next = MatMul(s, w) }>""",
            "float[rows,32] x, int64 trips",
        ),
        {"x": normal(9, 32, scale=10), "trips": np.array(3)},
        "next",
    ),
    "rows that the data picks": (
        graph(
            "k = Compress<axis=0>(x, keep)  " + NORMED.replace("(x,", "(k,"),
            "float[70,32] x, bool[70] keep",
        ),
        {"x": LARGE, "keep": np.arange(70) % 3 > 0},
        "h",
    ),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_run_widens_what_overflowed(name, target):
    proto, feed, node = OVERFLOWING[name]
    engine = build(proto, target)
    notices = run_and_match(engine, proto, feed, 1e-2)
    assert "too large for FP16" in notices[0]
    assert node is None or engine.describe()["widened"][0] == node
    assert not run_and_match(engine, proto, feed, 1e-2)


def test_only_what_overflowed_is_widened(kernel_target):
    proto = graph(NORMED)
    engine = build(proto, kernel_target)
    run_and_match(engine, proto, {"x": LARGE})
    types = [step["writes"][0].split("[")[0] for step in engine.describe()["steps"]]
    assert types == ["float32", "float16", "float32"]


@pytest.mark.parametrize(
    "options",
    [{"samples": {"x": normal(9, 32)}}, {"precision": "int8", "calibration": "per-token"}],
    ids=["smaller samples", "int8"],
)
def test_other_builds_widen_too(options, target):
    proto = graph(NORMED)
    assert run_and_match(build(proto, target, **options), proto, {"x": LARGE}, 3e-2)


@pytest.mark.parametrize("tma", [0, 2])
@pytest.mark.parametrize("rows", [1, 70])
def test_the_limit_is_exact(rows, tma, target, tactic_order):
    """Only finite values that round to an infinity count, in any lane of a tile."""
    tile = ContractionTactic(64, 32, 32, stages=2, tma=tma)
    tactic_order(lambda tactics: [tile] if rows > 1 else [])
    proto = model(
        f"(float[{rows},32] x, float[{rows},32] z) => (y) "
        "{ m = MatMul(x, v)  h = Add(m, z)  y = MatMul(h, v) }",
        v=WEIGHTS["v"],
    )
    x, engine = np.zeros((rows, 32), np.float32), build(proto, target)

    def with_last(value, column=31):
        z = normal(rows, 32)
        z[-1, column] = value
        return {"x": x, "z": z}

    for value in (65504, -65519.9, np.inf, -np.inf, np.nan):
        assert not run_and_match(engine, proto, with_last(value))
    feed = with_last(-65520)
    feed["z"][0, 30] = np.inf  # in the same pair, if there is one row
    assert run_and_match(engine, proto, feed)
    assert run_and_match(build(proto, target), proto, with_last(65520, column=0))


def test_lanes_outside_a_tensor_do_not_count(target):
    """Past the last row the product is 0, which the epilogue turns into 1e5."""
    proto = model(
        "(float[5,32] x) => (y) { m = MatMul(x, eye)  c = Sub(m, a)  d = Sub(c, a)  h = Mul(d, b) "
        " y = MatMul(h, eye) }",
        eye=np.eye(32, dtype=np.float32),
        a=200.0,
        b=np.linspace(250, 255, 32, dtype=np.float32),
    )
    x = np.full((5, 32), 399, np.float32)
    assert not run_and_match(build(proto, target), proto, {"x": x})


def test_fp16_that_was_asked_for_overflows_as_before(target):
    own = model(
        "(float16[rows,32] x) => (y) { h = MatMul(x, w)  y = MatMul(h, w) }",
        w=WEIGHTS["w"].astype(np.float16),
    )
    engines = [
        build(own, target),
        build(graph(NORMED), target, promote=False),
        build(graph(NORMED), target, node_precisions={"h": "fp16"}),
    ]
    for engine in engines:
        x = LARGE.astype(engine.inputs[0].dtype)
        assert not np.isfinite(engine.run({"x": x})["y"]).all()
        assert not engine.describe()["widened"]


def test_a_long_chain_of_overflows_ends():
    layers = "  ".join(f"m{n + 1} = MatMul(m{n}, e)" for n in range(24))
    proto = model(f"(float[9,32] m0) => (m24) {{ {layers} }}", e=np.eye(32, dtype=np.float32))
    notices = run_and_match(build(proto, "cpu"), proto, {"m0": HUGE[:9]})
    assert len(notices) < 24 and "all values" in notices[-1]


def test_threads_that_overflow_together_all_get_their_answer():
    proto = graph(NORMED)
    engine = build(proto, "cpu")
    with ThreadPoolExecutor(4) as pool:
        notices = pool.map(lambda _: run_and_match(engine, proto, {"x": LARGE}), range(8))
    assert sum(map(len, notices)) == 1


def test_a_debug_run_widens_too(target):
    proto, notices = graph(NORMED), []
    with notices_to(notices.append):
        got = build(proto, target).run({"x": LARGE}, debug=True)
    assert_matches(got, oracle(proto)({"x": LARGE}), TOLERANCE["fp16"])
    assert "too large for FP16" in notices[0]


def test_a_saved_engine_keeps_what_was_widened(any_gpu):
    proto = graph(NORMED)
    engine = build(proto, "cuda")
    fixed = glassrt.load(engine.serialize(), rebuild=False)
    with pytest.raises(glassrt.InputError, match=r'node "h".*rebuild=True.*samples'):
        fixed.run({"x": LARGE})
    assert not run_and_match(fixed, proto, {"x": LARGE / 1e3})
    assert run_and_match(engine, proto, {"x": LARGE})
    assert not run_and_match(glassrt.load(engine.serialize(), rebuild=False), proto, {"x": LARGE})


def test_with_no_compiler_an_overflow_is_an_error(mock_gpu, monkeypatch):
    mock_gpu()
    engine = glassrt.load(build(graph(NORMED), "cuda").serialize())
    monkeypatch.setitem(sys.modules, "glassrt.compiler.pipeline", None)
    with pytest.raises(glassrt.InputError, match=r'node "h".*needs a rebuild.*samples'):
        engine.run({"x": LARGE})


def test_an_engine_from_before_the_checks_is_rebuilt_with_them(any_gpu, untimed):
    with pytest.warns(glassrt.GlassWarning, match="rebuil"):
        engine = glassrt.load(FOLDER / "format-1-plan-2.engine")
    notices = run_and_match(engine, TALL, {"x": ramp(1, 16, 96, 32) * 1e6})
    assert any("too large for FP16" in text for text in notices)


def test_equal_layers_share_a_kernel_and_proofs_spare_checks():
    layers = "  ".join(f"m{n + 1} = MatMul(m{n}, v)" for n in range(6))
    proto = graph(
        f"{layers}  n = LayerNormalization(m6, g)  p = MatMul(n, w)  y = Softmax(p)",
        "float[64,32] m0",
    )
    plan = build(proto, "emulator")._programs.general.plan
    assert len({step.variants[0].kernels[0] for step in plan.steps[2:6]}) == 1
    watched = {fault.narrowing.node for fault in plan.faults}
    assert watched == {f"m{n + 1}" for n in range(6)}


def test_a_model_that_the_command_line_builds_for_its_inputs_is_widened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph(NORMED), "m.onnx")
    np.savez("x.npz", x=LARGE)
    run = ["run", "m.onnx", "--precision", "fp16", "--target", "cpu", "-i", "x.npz", "-o", "y.npz"]
    done = glassrt_command(*run)
    assert 'node "h": a result is too large for FP16' in done.err
    assert_matches(dict(np.load("y.npz")), oracle(graph(NORMED))({"x": LARGE}), TOLERANCE["fp16"])
    assert glassrt_command(*run, "--no-promote", "--json").json["outputs"][0]["not_finite"]
