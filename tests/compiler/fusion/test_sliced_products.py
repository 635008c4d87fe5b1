"""Gated MLPs, rotary embedding, norms of heads and activations on slices, in a matmul's kernel."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import glassrt
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.renderer import Spelling
from glassrt.compiler.codegen.triton.renderer import TritonRenderer
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.pipeline import plan_schedule
from glassrt.compiler.templates.contraction_tactics import (
    ContractionTactic,
    Problem,
    ranked_tactics,
)
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.plan.options import BuildOptions
from tests.api.test_overflow import run_and_match
from tests.compiler.calibration.test_eight_bit import LOSS, build
from tests.runtime.test_streaming import KIB, run_streamed
from tests.support.marks import thorough
from tests.support.models import (
    SampleReader,
    assert_matches,
    check,
    model,
    normal,
    oracle,
    step_titles,
)
from tests.support.projection_models import DEPTH, MODELS, feed, rotary, two_projections

FEEDS = [feed(2, 37), feed(1, 1)]
TABLES = ("mul+cos", "mul+sin")
PROBLEM = Problem(1, 1, 1, 1, run=64, itemsize=2, passes=1, can_split=True, plain_operands=2)


def groups_of(proto):
    options = BuildOptions()
    return plan_schedule(import_model(read_model(proto), options, None).graph, options).groups


def after_the_tables(engine):
    return [title for title in step_titles(engine) if title not in TABLES]


def shapes_of(arrays):
    return {name: array.shape for name, array in arrays.items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_product_holds_the_columns_that_meet(name):
    make, distance, head = MODELS[name]
    last = groups_of(make())[-1]
    assert last.title.startswith("matmul")
    assert (last.takes_slices, last.pair_distance, last.head_width) == (True, distance, head)


@pytest.mark.parametrize("precision", ["fp32", thorough("fp16"), thorough("bf16")])
@pytest.mark.parametrize("name", MODELS)
def test_one_kernel_matches_onnx_runtime(name, precision, target):
    engine = check(MODELS[name][0](), *FEEDS, target=target, precision=precision)
    assert len(after_the_tables(engine)) == 1


TACTICS = {
    "narrow": ContractionTactic(16, 32, 32, stages=2),
    "split": ContractionTactic(64, 64, 32, splits=2, stages=2),
    "TMA": ContractionTactic(64, 128, 64, tma=2, stages=2),
    "two accumulators": ContractionTactic(64, 192, 64, tma=2, stages=2),
    "persistent": ContractionTactic(64, 128, 64, tma=2, resident=1, halves=True, stages=2),
    "vector": VectorTactic(8, 32),
}
IN_CI = ("swiglu", "activation", "halves-packed", "halves-rms", "neighbours")


def suits(tactic, distance, head):
    if isinstance(tactic, VectorTactic):
        return not head
    return tactic.suits(dataclasses.replace(PROBLEM, pair_distance=distance, head_width=head))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        thorough(name, kind, unless=name in IN_CI)
        for name, (_, distance, head) in MODELS.items()
        for kind, tactic in TACTICS.items()
        if suits(tactic, distance, head)
    ],
)
def test_every_kind_of_tactic(name, kind, kernel_target, tactic_order):
    tactic_order(lambda tactics: [TACTICS[kind]])
    given = feed(1, 3 if kind == "vector" else 67)
    options = {"precision": "fp16", "shapes": shapes_of(given)}
    engine = check(MODELS[name][0](), given, target=kernel_target, **options)
    assert str(TACTICS[kind]) in engine.describe()["steps"][-1]["tactic"]


@pytest.mark.parametrize("architecture", [75, 86, 90])
@pytest.mark.parametrize(("itemsize", "passes"), [(1, 1), (2, 1), (4, 3)])
@pytest.mark.parametrize(("n", "distance", "head"), [(6, 3, 0), (128, 64, 128), (192, 1, 64)])
def test_some_tactic_always_suits(n, distance, head, itemsize, passes, architecture):
    sizes = {"n": n, "k": 4096, "itemsize": itemsize, "passes": passes, "two_stages": itemsize == 1}
    problem = dataclasses.replace(PROBLEM, pair_distance=distance, head_width=head, **sizes)
    assert ranked_tactics(problem, Hardware.typical(architecture))


@pytest.mark.parametrize("architecture", ["sm_90", thorough("sm_86")])
@pytest.mark.parametrize("name", ["swiglu", "neighbours-rms"])
def test_it_compiles(name, architecture):
    engine = glassrt.build(MODELS[name][0](), "fp16", shapes_of(feed(1, 70)), architecture)
    assert len(after_the_tables(engine)) == 1


@pytest.mark.parametrize(
    ("spelling", "width", "norm", "length"),
    [("halves", 128, "rms", 1), ("neighbours", 24, "layer", 37), ("strided", 80, "rms", 70)],
)
def test_a_norm_that_needs_its_own_kernel_rotates_there(spelling, width, norm, length, target):
    given = feed(1, length)
    engine = check(rotary(spelling, width, norm), given, target=target, shapes=shapes_of(given))
    starts = [title.split("+")[0] for title in after_the_tables(engine)]
    assert starts[:3] == ["matmul", "normalize", "normalize"]
    assert starts[3:] in ([], ["copy"])  # of the values


@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_rotary_embedding_operator(interleaved, target):
    text = f"""(float[b, s, {DEPTH}] x, int64[b, s] at) => (y) {{ q = MatMul(x, w)
        y = RotaryEmbedding<num_heads=3, interleaved={interleaved}>(q, cos, sin, at) }}"""
    proto = model(text, 23, w=normal(DEPTH, 72), cos=normal(50, 12), sin=normal(50, 12, seed=1))
    given = {"x": FEEDS[0]["x"], "at": np.arange(74).reshape(2, 37) % 50}
    assert len(step_titles(check(proto, given, target=target))) == 1


def test_a_norm_folds_into_a_gated_matrix_vector_product(target):
    text = """(float[1, 40] x) => (y) { n = LayerNormalization(x, gain) g = MatMul(n, wg)
        a = Tanh(g) u = MatMul(n, wu) y = Mul(a, u) }"""
    proto = model(text, gain=normal(40), wg=normal(40, 24), wu=normal(40, 24, seed=1))
    assert len(step_titles(check(proto, {"x": normal(1, 40)}, target=target))) == 1


def test_modulations_share_one_product_and_cost_no_pass(target):
    layer = """s{0} = Sigmoid(c) a{0} = Mul(c, s{0}) m{0} = MatMul(a{0}, w{0})
        u{0} = Unsqueeze(m{0}, axis)
        shift{0}, scale{0}, gate{0} = Split<axis=-1, num_outputs=3>(u{0})
        l{0} = LayerNormalization(x{0}, gain) more{0} = Add(scale{0}, one) p{0} = Mul(l{0}, more{0})
        q{0} = Add(p{0}, shift{0}) r{0} = MatMul(q{0}, v) g{0} = Mul(gate{0}, r{0})
        x{1} = Add(x{0}, g{0})"""
    body = " ".join(layer.format(number, number + 1) for number in range(2))
    weights = {"w0": normal(16, 24), "w1": normal(16, 24, seed=1), "v": normal(8, 8)}
    text = f"(float[n, 16] c, float[n, s, 8] x0) => (x2) {{ {body} }}"
    proto = model(text, axis=np.array([1]), gain=normal(8), one=1.0, **weights)
    engine = check(proto, {"c": normal(2, 16), "x0": normal(2, 7, 8)}, target=target)
    assert [len(step["writes"]) for step in engine.describe()["steps"]] == [1] * 6


@pytest.mark.parametrize("name", ["swiglu", "halves-rms"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_in_8_bits(name, precision, target):
    proto = MODELS[name][0]()
    engine = build(proto, precision, target, samples=FEEDS)
    assert_matches(engine.run(FEEDS[0]), oracle(proto)(FEEDS[0]), LOSS[precision])
    assert [title.split("+")[0] for title in after_the_tables(engine)] == ["quantize", "matmul"]


def test_projections_that_onnx_runtime_quantized_share_a_kernel(target, tmp_path):
    options = {"extra_options": {"WeightSymmetric": True}, "op_types_to_quantize": ["MatMul"]}
    path = tmp_path / "q.onnx"
    quantization.quantize_static(two_projections(40), path, SampleReader(FEEDS), **options)
    proto = onnx.load(path)
    engine = build(proto, "fp32", target)
    # A tie may fall on the other step.
    assert_matches(engine.run(FEEDS[0]), oracle(proto)(FEEDS[0]), 1e-2)
    assert len(step_titles(engine)) == 2


GATED = """(float[n, 32] x) => (y) { g = MatMul(x, wg) a = Relu(g) u = MatMul(x, wu)
    h = Mul(a, u) y = MatMul(h, wd) }"""
SLICED = """(float[n, 32] x) => (y) { p = MatMul(x, both) g, u = Split<axis=-1, num_outputs=2>(p)
    h = Relu(g) m = MatMul(h, wd) k = MatMul(u, wd) y = Add(m, k) }"""
WEIGHTS = {name: normal(32, 32, seed=seed) for seed, name in enumerate(["wg", "wu", "wd"])}


@pytest.mark.parametrize(("text", "scale"), [(GATED, 100), (SLICED, 1e4)], ids=["gated", "sliced"])
def test_an_overflow_is_noticed_and_mended(text, scale, target):
    proto = model(text, both=normal(32, 64), **WEIGHTS)
    engine = build(proto, "fp16", target)
    assert not run_and_match(engine, proto, {"x": normal(70, 32)})
    assert run_and_match(engine, proto, {"x": normal(70, 32, scale=scale)})


def test_columns_that_a_slice_leaves_out_cannot_overflow(kernel_target):
    text = """(float[n, 32] x) => (y, z) { p = MatMul(x, w) a, z = Split<axis=-1>(p, sizes)
        h = Relu(a) y = MatMul(h, wd) }"""
    w = normal(32, 45) * np.where(np.arange(45) < 32, 1, 1e4).astype(np.float32)
    proto = model(text, w=w, sizes=np.array([32, 13]), wd=WEIGHTS["wd"])
    engine = build(proto, "fp16", kernel_target)
    assert not run_and_match(engine, proto, {"x": normal(70, 32, scale=10)})


@pytest.mark.parametrize("name", ["geglu", "halves-rms"])
def test_compare_passes_a_right_engine(name, target):
    proto = MODELS[name][0]()
    engine = build(proto, "fp16", target)
    assert glassrt.compare(engine, FEEDS[0]).passed
    wrong = {key: x + 1 for key, x in oracle(proto)(FEEDS[0]).items()}
    assert not glassrt.compare(engine, FEEDS[0], wrong).passed


def test_compare_names_a_gated_kernel_that_is_wrong(kernel_target, monkeypatch, tmp_path):
    proto = model(GATED.replace("Relu", "Sinh"), **{k: w / 8 for k, w in WEIGHTS.items()})
    monkeypatch.setitem(TritonRenderer.spellings, "sinh", Spelling("{0} * 3.0"))
    result = glassrt.compare(build(proto, "fp32", kernel_target), {"x": normal(70, 32)})
    assert (result.culprit.cause, sorted(result.culprit.nodes)) == ("kernel", list("aghu"))
    part = onnx.load(result.extract(tmp_path) / "model.onnx")
    assert sorted(node.op_type for node in part.graph.node) == ["MatMul", "MatMul", "Mul", "Sinh"]


@pytest.mark.filterwarnings("ignore:to stay within")
@pytest.mark.parametrize("name", ["swiglu", "activation", "neighbours"])
def test_in_slabs(name, kernel_target):
    run_streamed(MODELS[name][0](), feed(1, 1500), 700 * KIB, kernel_target)


@pytest.mark.parametrize("wide", [False, True])
def test_steps_that_read_small_slices_of_one_tensor_are_tuned_as_one(
    wide, kernel_target, monkeypatch
):
    chosen, choose = [], Autotuner.choose
    monkeypatch.setattr(Autotuner, "choose", lambda x, new: chosen.extend(new) or choose(x, new))
    starts = (0, 32, 208)
    body = " ".join(
        f"s{n} = Slice(x, from{n}, to{n}, axis) m{n} = MatMul(a{n}, w) y{n} = Add(m{n}, s{n})"
        for n in starts
    )
    inputs = ", ".join(f"float[3,8] a{n}" for n in starts)
    bounds = {f"from{n}": np.array([n]) for n in starts}
    bounds |= {f"to{n}": np.array([n + 24]) for n in starts}
    proto = model(
        f"(float[3,240] x, {inputs}) => (y0, y32, y208) {{ {body} }}",
        w=normal(8, 24),
        axis=np.array([1]),
        **bounds,
    )
    feed = {"x": normal(3, 240)} | {f"a{n}": normal(3, 8) + n / 100 for n in starts}
    described = check(proto, feed, target=kernel_target, force_64bit_indices=wide).describe()
    assert (len(described["steps"]), len(described["kernels"])) == (3, 1)
    assert [choice.uses for choice in chosen if choice.timed] == [3]


def test_slices_that_are_operands_are_tuned_apart():
    """Hopper's kernel has a batched operand's start in its source, unlike Triton's."""
    body = " ".join(f"y{n} = Attention(s{n}, w, w)" for n in range(4))
    proto = model(
        "(float16[2,4,16384,128] x, float16[2,4,1024,128] w) => (y0, y1, y2, y3) {"
        f"s0, s1, s2, s3, s4, s5, s6, s7 = Split<axis=2, num_outputs=8>(x) {body} }}",
        23,
    )
    steps = glassrt.build(proto, "fp16", target="sm_90").describe()["steps"]
    assert ["Hopper" in step["tactic"] for step in steps] == [True] * 4
