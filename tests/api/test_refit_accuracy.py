"""What samples showed of the old weights is not trusted for new ones."""

import dataclasses

import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, model, normal, oracle

TEXT = """(float[8, 32] x) => (y) {
    a = MatMul (x, w)
    normed = LayerNormalization (a, gamma, beta)
    more = Add (normed, a)
    shifted = Add (more, bias)
    h = Relu (shifted)
    y = MatMul (h, v)
}"""
FEED = {"x": normal(8, 32)}
ZEROS = np.zeros(32, np.float32)
OLD = {"w": normal(32, 32, seed=1) / 6, "v": normal(32, 32, seed=2) / 6}
OLD |= {"gamma": ZEROS + 1, "beta": ZEROS, "bias": ZEROS}
LARGE = {
    "larger": {"w": OLD["w"] * 4},
    "smaller": {"w": OLD["w"] / 50, "gamma": OLD["gamma"] / 50},
    "one filter": {"w": OLD["w"] * np.where(np.arange(32) == 3, 8, 1).astype(np.float32)},
    "bias": {"bias": ZEROS + 6},
    "norm scale": {"gamma": OLD["gamma"] * 4},
    "norm shift": {"beta": ZEROS + 6},
}
SMALL = {"w": OLD["w"] * 1.02, "bias": ZEROS + 0.01, "v": OLD["v"] * 0.98}


def built(precision="int8", target="cpu", changed=None, **options):
    proto = model(TEXT, **OLD | (changed or {}))
    return glassrt.build(proto, precision, target=target, samples=[FEED], opt_level=0, **options)


def error_of(engine, changed):
    expected = oracle(model(TEXT, **OLD | changed))(FEED)["y"]
    return np.linalg.norm(engine.run(FEED)["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.025), ("fp8", 0.06)])
@pytest.mark.parametrize("change", LARGE)
def test_a_large_change_gives_up_the_ranges_that_it_moves(precision, limit, change):
    engine = built(precision)
    with pytest.warns(glassrt.GlassWarning, match="ranges of 1 of the layers"):
        engine.refit(LARGE[change])
    assert error_of(engine, LARGE[change]) < limit


def test_a_layer_that_was_asked_to_be_int8_stays_accurate():
    engine = built("fp16", node_precisions={"y": "int8"})
    with pytest.warns(glassrt.GlassWarning, match="run in FP16"):
        engine.refit(LARGE["larger"])
    assert error_of(engine, LARGE["larger"]) < 0.01


@pytest.mark.filterwarnings("ignore:the new weights")
def test_kernels_follow_the_ranges(kernel_target):
    engine = built(target=kernel_target)
    engine.run(FEED)
    engine.refit(LARGE["larger"])
    assert error_of(engine, LARGE["larger"]) < 0.025
    engine.refit(LARGE["bias"], samples=[FEED])
    assert error_of(engine, LARGE["larger"] | LARGE["bias"]) < 0.025


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("changed", "tolerance"), [(SMALL, 0.03), ({"v": OLD["v"] * -9}, None)])
def test_a_change_that_leaves_the_ranges_keeps_the_steps(changed, tolerance):
    engine = built(tolerance=tolerance)
    steps = engine.describe()["steps"]
    engine.refit(changed)
    assert engine.describe()["steps"] == steps
    assert engine.describe()["error_on_samples"] is None
    assert error_of(engine, changed) < 0.025


@pytest.mark.filterwarnings("ignore:the new weights")
def test_small_changes_add_up_across_files():
    engine = built()
    for count in range(1, 41):
        changed = {"w": OLD["w"] * 1.04**count}
        engine.refit(changed)
        engine = glassrt.load(engine.serialize(), "cpu")
    assert error_of(engine, changed) < 0.025


@pytest.mark.filterwarnings("ignore:for the tolerance", "ignore:the new weights")
@pytest.mark.parametrize(
    "options", [{}, {"calibration": "entropy"}, {"calibration": "per-token"}, {"tolerance": 0.009}]
)
def test_samples_give_what_a_build_gives(options):
    engine = glassrt.load(built(**options).serialize(), "cpu")
    engine.refit({"w": OLD["w"] * 1.1})
    engine.refit(LARGE["larger"], samples=[FEED])
    fresh = built(changed=LARGE["larger"], **options)
    assert engine.describe() == fresh.describe()
    assert engine.run(FEED)["y"].tobytes() == fresh.run(FEED)["y"].tobytes()


@pytest.mark.parametrize("kept", [0.03, None])
def test_a_tolerance_needs_samples_for_a_large_change(kept):
    engine = built(tolerance=0.03)
    options = engine._programs.options
    precisions = dataclasses.replace(options.precisions, tolerance=kept)  # files may lack it
    engine._programs.options = dataclasses.replace(options, precisions=precisions)
    before = engine.serialize()
    with pytest.raises(glassrt.InputError, match="Give refit samples"):
        engine.refit(LARGE["larger"])
    assert engine.serialize() == before


def test_a_file_with_other_node_names_keeps_the_precisions():
    engine, other = built(), model(TEXT, **OLD)
    before = engine.run(FEED)["y"]
    for number, node in enumerate(other.graph.node):
        node.name = f"renamed{number}"
    engine.refit(other)
    assert engine.run(FEED)["y"].tobytes() == before.tobytes()


@pytest.mark.filterwarnings("error")
def test_a_quantized_model_follows_its_own_scales():
    text = """(float[8, 32] x) => (y) {
        q = QuantizeLinear (x, step, zero)
        a = DequantizeLinear (q, step, zero)
        b = DequantizeLinear (w, scale)
        y = MatMul (a, b)
    }"""
    old = {"w": (OLD["w"] * 100).astype(np.int8), "zero": np.int8(0)}
    old |= {"step": np.float32(0.03), "scale": np.float32(0.01)}
    changed = {"step": np.float32(0.01), "scale": np.float32(0.5)}
    engine = glassrt.build(model(text, **old), "int8", target="cpu")
    engine.refit(changed)
    expected = oracle(model(text, **old | changed))(FEED)["y"]
    np.testing.assert_allclose(engine.run(FEED)["y"], expected, rtol=2e-3, atol=1e-3)


ONES = ZEROS + 1
CENTRED = OLD["w"] - OLD["w"].mean(0)
# The nodes that make h, the inputs' mean, the old weights, and a change of less than 5%.
MAGNIFIED = {
    "exp": ("a = MatMul(x, w)  h = Exp(a)", 0, {"w": OLD["w"] * 3}, {"w": OLD["w"] * 3.135}),
    "threshold": (
        "a = Gemm(x, w, b)  h = Relu(a)",
        0,
        {"w": OLD["w"], "b": ZEROS - 2.5},
        {"w": OLD["w"] * 1.045},
    ),
    "running mean": (
        "h = BatchNormalization(x, ones, zeros, mean, ones)",
        100,
        {"ones": ONES, "zeros": ZEROS, "mean": ONES * 100},
        {"mean": ONES * 96},
    ),
    "cancelling terms": ("h = MatMul(x, w)", 30, {"w": CENTRED}, {"w": CENTRED + 0.004}),
}


@pytest.mark.parametrize("case", MAGNIFIED)
def test_a_small_change_that_a_node_magnifies_gives_up_the_range(case):
    nodes, mean, old, change = MAGNIFIED[case]
    text, feed = f"(float[8,32] x) => (y) {{ {nodes}  y = MatMul(h, v) }}", {"x": FEED["x"] + mean}
    proto = model(text, v=OLD["v"], **old)
    engine = glassrt.build(
        proto, "fp16", target="cpu", samples=[feed], node_precisions={"y": "int8"}
    )
    with pytest.warns(glassrt.GlassWarning, match="run in FP16"):
        engine.refit(change)
    assert_matches(engine.run(feed), oracle(model(text, v=OLD["v"], **old | change))(feed), 0.01)
