"""`weight_precision`, and what packed weights take on the GPU and in an engine file."""

import shlex

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt.support.errors import BuildError, GlassWarning
from tests.support import projection_models
from tests.support.command_line import glassrt_command
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, oracle, relative_error, step_titles
from tests.support.packed_models import Weights, with_twin

# What rounding normal weights costs one layer. Each block's plain range gives INT4 0.078.
ERRORS = {"int8": 0.008, "fp8": 0.03, "int4": 0.076}


def linear(w):
    kind = "float" if w.dtype == np.float32 else "float16"
    return model(f"({kind}[m,{len(w)}] x) => (y) {{ [layer] y = MatMul(x, w) }}", w=w)


def weights_in(engine):
    return engine.run({"x": np.eye(engine.inputs[0].shape[1], dtype=engine.inputs[0].dtype)})["y"]


def mlp(first=None):
    text = """(float[m,64] x) => (y) { [up] h = MatMul(x, a) r = Relu(h)
        [middle] g = Gemm(r, b, bias) s = Tanh(g) [down] y = MatMul(s, c) }"""
    a = normal(64, 96, scale=0.1) if first is None else first
    return model(text, a=a, b=normal(96, 64, scale=0.1), bias=normal(64), c=normal(64, 32))


def packed_nodes(engine):
    steps = engine.describe()["steps"]
    return {step["nodes"][0] for step in steps if "unpack" in step["name"]}


@pytest.mark.parametrize(
    ("name", "dtype", "largest"), [("int8", np.int8, 127), ("fp8", ml_dtypes.float8_e4m3fn, 448)]
)
def test_8_bits_have_a_scale_for_each_column(name, dtype, largest, target):
    w = normal(70, 24) * np.logspace(-3, 3, 24, dtype=np.float32)
    scales = np.abs(w).max(0) / np.float32(largest)
    steps = np.rint(w / scales) if name == "int8" else w / scales
    engine = glassrt.build(linear(w), target=target, weight_precision=name, opt_level=0)
    np.testing.assert_allclose(weights_in(engine), steps.astype(dtype) * scales, 1e-6)


def test_int4_beats_the_plain_range_of_each_block(target):
    w = normal(128, 48) * np.logspace(-6, 6, 48, dtype=np.float32)
    got = weights_in(glassrt.build(linear(w), target=target, weight_precision="int4", opt_level=0))
    blocks = w.reshape(4, 32, 48)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, 1, keepdims=True) / 15
    plain = (np.rint((blocks - low) / step) * step + low).reshape(w.shape)
    sizes = np.abs(w).max(0)
    assert relative_error(got / sizes, w / sizes) < 0.97 * relative_error(plain / sizes, w / sizes)
    assert all(len(set(block)) <= 16 for block in got.T.reshape(-1, 32))


@pytest.mark.parametrize("name", ERRORS)
def test_zeros_constants_and_tiny_blocks_survive(name):
    w = normal(75, 8)
    w[:, 0], w[:, 1], w[:32, 2], w[32:, 3], w[:, 4] = 0, -3, 0, 1e-9, w[:, 4] * 1e-3 + 5
    got = weights_in(glassrt.build(linear(w), target="cpu", weight_precision=name))
    assert not got[:, 0].any()
    assert all(relative_error(a, b) < 1.4 * ERRORS[name] for a, b in zip(got.T, w.T))


@pytest.mark.parametrize(
    "name",
    [
        "swiglu",
        "halves-rms",
        *map(thorough, sorted(projection_models.MODELS.keys() - {"swiglu", "halves-rms"})),
    ],
)
@pytest.mark.parametrize("rows", [(1, 1), (2, 35), thorough((2, 260))], ids=str)
def test_fusion_is_what_it_is_with_float_weights(name, rows, kernel_target):
    proto, feed = projection_models.MODELS[name][0](), projection_models.feed(*rows)
    options = {"shapes": {key: x.shape for key, x in feed.items()}, "opt_level": 0}
    plain = glassrt.build(proto, "fp16", target="cpu", **options)
    engine, simulated = (
        glassrt.build(proto, "fp16", target=each, weight_precision="int8", **options)
        for each in (kernel_target, "cpu")
    )
    assert len(step_titles(engine)) == len(step_titles(plain))
    assert packed_nodes(engine)
    assert_matches(engine.run(feed), simulated.run(feed), 2e-3)
    assert_matches(engine.run(feed), oracle(proto)(feed), 2 * ERRORS["int8"])


def test_a_node_with_a_precision_of_its_own_keeps_its_weights():
    options = {"weight_precision": "int4", "node_precisions": {"down": "fp16"}}
    engine = glassrt.build(mlp(), "fp16", target="cpu", **options)
    assert packed_nodes(engine) == {"up", "middle"}
    assert engine.describe()["weight_precision"] == "int4"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_tolerance_leaves_the_worst_layer_in_floats(precision, target):
    a = normal(64, 96, scale=0.1)
    a[0] = 8  # outliers, on a channel that the samples leave at zero
    feed = {"x": normal(16, 64) * (np.arange(64) > 0)}
    options = {"weight_precision": "int8", "samples": feed, "tolerance": 0.03, "opt_level": 0}
    with pytest.warns(GlassWarning, match=f"1 in {precision}"):
        engine = glassrt.build(mlp(a), precision, target=target, **options)
    assert packed_nodes(engine) == {"middle", "down"}
    assert_matches(engine.run(feed), oracle(mlp(a))(feed), 0.03)


def test_compare_allows_for_the_rounding_and_can_find_it(target, tmp_path, monkeypatch):
    engine = glassrt.build(mlp(), target=target, weight_precision="int4", opt_level=0)
    feed = {"x": normal(8, 64)}
    assert glassrt.compare(engine, feed).passed
    result = glassrt.compare(engine, feed, max_error=0.01)
    assert (result.culprit.cause, result.culprit.nodes[0]) == ("rounding", "up")
    monkeypatch.chdir(folder := result.extract(tmp_path))
    _, *command = shlex.split((folder / "report.txt").read_text().splitlines()[1])
    assert glassrt_command(*command, "--target", "cpu").status == 1


def test_refit_and_load_round_the_new_weights(target, tmp_path):
    new, feed = normal(64, 96, seed=1, scale=0.2), {"x": normal(5, 64)}
    engine, fresh = (
        glassrt.build(proto, "fp16", {"x": (5, 64)}, target, weight_precision="int4", opt_level=0)
        for proto in (mlp(), mlp(new))
    )
    engine.refit({"a": new})
    engine.save(tmp_path / "model.engine")
    for each in (engine, glassrt.load(tmp_path / "model.engine", target)):
        np.testing.assert_array_equal(each.run(feed)["y"], fresh.run(feed)["y"])
    np.testing.assert_array_equal(engine.weights["a"], new)


def test_refit_takes_new_codes(target):
    text = "(float[m,64] x) => (y) { y = MatMul(x, w) }"
    old, new = Weights("w", 64, 32), Weights("other", 64, 32)
    engine = glassrt.build(with_twin(text, old)[0], target=target, opt_level=0)
    engine.refit(dict(zip(old.tensors, new.tensors.values())))
    np.testing.assert_allclose(weights_in(engine), new.floats, 1e-6)


@pytest.mark.thorough
def test_a_loaded_plan_packs_the_same_words_without_compiling(mock_gpu):
    mock_gpu()
    proto, feed = linear(normal(160, 120)), {"x": normal(2, 160)}
    engine = glassrt.build(proto, target="cuda", weight_precision="int4", opt_level=0)
    loaded = glassrt.load(engine.serialize(), "cuda", rebuild=False)
    np.testing.assert_array_equal(loaded.run(feed)["y"], engine.run(feed)["y"])
    assert_matches(loaded.run(feed), oracle(proto)(feed), 0.1)


@pytest.mark.thorough
def test_the_autotuner_finds_that_the_candidates_agree(mock_gpu):
    mock_gpu()
    shapes = {"x": (2, 128)}
    options = {"weight_precision": "int8", "opt_level": 1}
    engine = glassrt.build(linear(normal(128, 32)), "fp16", shapes, "cuda", **options)
    trials = engine._programs.general.plan.steps[0].trials
    assert {trial.tactic.split()[0] for trial in trials} == {"tile", "matrix-vector,"}
    assert not any(trial.failure for trial in trials)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        (("uint4", 32, True), "fp16"),
        thorough(("uint4", 16, True), "fp32"),
        thorough(("int4", 128, False), "fp32"),
        thorough(("float4_e2m1fn", 16, False), "bf16"),
        thorough(("int8", 0, True), "fp16"),
        thorough(("float8_e4m3fn", None, False), "fp16"),
    ],
    ids=str,
)
def test_a_quantized_model_keeps_its_size(layout, precision):
    text = "(float[1,2048] x) => (y) { y = MatMul(x, w) }"
    proto = with_twin(text, Weights("w", 2048, 1024, *layout))[0]
    engine = glassrt.build(proto, precision, target="sm_90")
    assert engine.describe()["weight_bytes"] <= 1.15 * proto.ByteSize()
    assert len(engine.serialize()) <= 1.3 * proto.ByteSize()


@pytest.mark.parametrize(("name", "bits"), [("int4", 5), thorough("int8", 8), thorough("fp8", 8)])
def test_the_file_holds_a_plain_models_weights_once(name, bits):
    proto = linear(normal(2048, 1024, dtype=np.float16))
    engine = glassrt.build(proto, "fp16", {"x": (1, 2048)}, "sm_90", weight_precision=name)
    assert engine.describe()["weight_bytes"] <= 1.01 * 2048 * 1024 * bits / 8
    assert len(engine.serialize()) <= 1.1 * proto.ByteSize()


def test_what_cannot_be_obeyed_is_said():
    with pytest.raises(BuildError, match="unknown weight_precision 'int3'"):
        glassrt.build(mlp(), target="cpu", weight_precision="int3")
    with pytest.raises(BuildError, match="already rounds weights"):
        glassrt.build(mlp(), "int8", target="cpu", weight_precision="int4")
    with pytest.warns(GlassWarning, match="no matmul with constant weights"):
        glassrt.build(linear(normal(4, 4)), target="cpu", weight_precision="int4")


def test_the_command_line(tmp_path):
    onnx.save(mlp(), path := tmp_path / "model.onnx")
    flags = ["--target", "cpu", "--weight-precision", "INT4"]
    assert glassrt_command("build", path, "-o", tmp_path / "x.engine", *flags).status == 0
    assert "fp32 with int4 weights" in glassrt_command("inspect", tmp_path / "x.engine").out
    assert glassrt_command("inspect", tmp_path / "x.engine", *flags).status == 2
