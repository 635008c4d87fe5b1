"""The kernels for packed weights, against ONNX Runtime on the same weights as floats."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.matrix_vector import VectorTactic
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle, step_titles
from tests.support.packed_models import KINDS, OPSET, Weights, random_codes, with_twin

# Rows that lead to each kind of kernel, and how its tactic begins.
FORMS = {"vector": (1, "matrix-vector"), "tile": (19, "tile"), "expanded": (515, "expanded")}


def check_twins(twins, feed, target, precision="fp32", **options):
    packed, plain = twins
    shapes = {name: array.shape for name, array in feed.items()}
    engine = glassrt.build(packed, precision, shapes, target, opt_level=0, **options)
    tolerance = {"fp32": 1e-5, "fp16": 2e-3}.get(precision, TOLERANCE[precision])
    assert_matches(engine.run(feed), oracle(plain)(feed), tolerance)
    return engine


def layer(k, n, *layout):
    text = f"(float[m,{k}] x) => (y) {{ p = MatMul(x, w) q = Add(p, bias) y = Relu(q) }}"
    return with_twin(text, Weights("w", k, n, *layout), bias=normal(n))


def tactic_of(engine):
    return engine.describe()["steps"][-1]["tactic"].partition(": ")[2]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_has_its_exact_value(kind, form, target):
    codes, rows = random_codes(kind, 128, 24), FORMS[form][0]
    text = "(float[m,128] x) => (y) { w = DequantizeLinear(codes, one) y = MatMul(x, w) }"
    proto = model(text, OPSET, codes=codes, one=1.0)
    engine = glassrt.build(proto, "fp16", {"x": (rows, 128)}, target, opt_level=0)
    for first in range(0, 128, 11 if rows == 1 else rows):
        picked = (first + np.arange(rows)) % 128
        got = engine.run({"x": np.eye(128, dtype=np.float32)[picked]})["y"]
        np.testing.assert_array_equal(got, codes.astype(np.float32)[picked])
    assert target == "cpu" or tactic_of(engine).startswith(FORMS[form][1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("precision", "k", "layout"),
    [
        ("fp32", 200, ("int4", 32, True)),
        ("fp16", 200, ("uint4", 16, True)),
        ("fp16", 77, ("int8", 0, True)),
        ("bf16", 288, ("uint2", 96, False)),
        thorough("fp32", 640, ("float8_e4m3fn", 512, False)),
        thorough("fp32", 9, ("uint8", None, True)),
        thorough("fp32", 100, ("int2", 8, True)),
        thorough("tf32", 96, ("float4_e2m1fn", 24, False)),
    ],
)
def test_blocks_zeros_and_ragged_edges(precision, k, layout, form, target):
    engine = check_twins(layer(k, 43, *layout), {"x": normal(FORMS[form][0], k)}, target, precision)
    assert "unpack" in step_titles(engine)[-1]


@pytest.mark.parametrize(
    "tactic",
    [
        VectorTactic(16, 128),
        ContractionTactic(16, 32, 64, 2, stages=3),
        ContractionTactic(32, 64, 128, 4, stages=3),
    ],
    ids=str,
)
@pytest.mark.parametrize("wide", [False, thorough(True)])
def test_sums_in_several_parts(tactic, wide, kernel_target, tactic_order):
    tactic_order(lambda tactics: [tactic])
    twins, feed = layer(416, 40, "uint4", 32, True), {"x": normal(3, 416)}
    engine = check_twins(twins, feed, kernel_target, force_64bit_indices=wide)
    assert tactic_of(engine).startswith(str(tactic))


def test_scales_that_are_stored_in_fp16(kernel_target):
    twins = layer(1024, 256, "uint4", 16, True)
    engine = check_twins(twins, {"x": normal(5, 1024)}, kernel_target, "fp16")
    assert engine.describe()["weight_bytes"] <= 1024 * 256 * 3 // 4 + 2048


@pytest.mark.parametrize("typical", [1, 16])
def test_one_engine_serves_any_number_of_rows(typical, kernel_target):
    packed, plain = layer(64, 32)
    shapes = {"x": [(1, 64), (typical, 64), (600, 64)]}
    engine = glassrt.build(packed, "fp16", shapes, kernel_target, opt_level=0)
    for feed in ({"x": normal(rows, 64)} for rows in (1, 3, 5, 70, 600, 2)):
        assert_matches(engine.run(feed), oracle(plain)(feed), 2e-3)
    tactics = [variant["tactic"] for variant in engine.describe()["steps"][0]["variants"]]
    assert [tactic.split()[0] for tactic in tactics[:3]] == ["matrix-vector,", "tile", "expanded"]


def test_only_a_prompt_takes_room_for_expanded_weights(kernel_target):
    shapes = {"x": [(1, 256), (1, 256), (600, 256)]}
    engine = glassrt.build(layer(256, 256)[0], "fp16", shapes, kernel_target, opt_level=0)
    assert engine.describe()["arena_bytes"] < 256 * 256


def test_rows_that_the_data_counts(kernel_target):
    text = """(float[520,64] x, bool[520] keep) => (y) {
        kept = Compress<axis=0>(x, keep) y = MatMul(kept, w) }"""
    twins = with_twin(text, Weights("w", 64, 16))
    feed = {"x": normal(520, 64), "keep": normal(520) > 2}
    assert tactic_of(check_twins(twins, feed, kernel_target, "fp16")).startswith("expanded")


def test_inside_a_branch(kernel_target):
    w = Weights("w", 64, 16)
    text = """(float[m,64] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (p) { NODE p = MatMul(x, w) },
        else_branch = b () => (q) { q = Identity(x) }> }"""
    packed = model(text.replace("NODE", w.text), OPSET, **w.tensors)
    twins = packed, model(text.replace("NODE", ""), w=w.floats)
    feed = {"x": normal(515, 64), "c": np.array(True)}
    assert "unpack+matmul" in step_titles(check_twins(twins, feed, kernel_target))


@pytest.mark.thorough
def test_within_a_memory_limit(kernel_target):
    with pytest.warns(UserWarning, match="run in slabs"):
        check_twins(layer(64, 16), {"x": normal(4000, 64)}, kernel_target, memory_limit="1MiB")


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_matrices(form, target):
    codes, scales = random_codes("int4", 3, 64, 16), abs(normal(3, 2, 16))
    text = "(float[3,m,64] x) => (y) { w = DequantizeLinear<axis=1, block_size=32>(codes, scales)"
    packed = model(text + " y = MatMul(x, w) }", OPSET, codes=codes, scales=scales)
    floats = codes.astype(np.float32) * np.repeat(scales, 32, 1)
    plain = model("(float[3,m,64] x) => (y) { y = MatMul(x, w) }", w=floats)
    engine = check_twins((packed, plain), {"x": normal(3, FORMS[form][0], 64)}, target)
    assert "unpack" in step_titles(engine)[0]


def gated_mlp(k=64, n=72):
    text = f"""(float[m,{k}] x) => (y) {{ h = LayerNormalization(x, gain, shift)
        g = MatMul(h, wg) s = Sigmoid(g) a = Mul(g, s) u = MatMul(h, wu) y = Mul(a, u) }}"""
    matrices = (Weights(name, k, n, "uint4", 32, True) for name in ("wg", "wu"))
    return with_twin(text, *matrices, gain=normal(k), shift=normal(k, seed=1))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("k", [thorough(64), 80])
def test_a_gated_pair_is_one_kernel_and_a_vector_takes_its_norm_along(k, form, target):
    engine = check_twins(gated_mlp(k), {"x": normal(FORMS[form][0], k) + 3}, target)
    assert len(step_titles(engine)) == (1 if form == "vector" else 2)


def test_only_siblings_of_one_format_merge(target):
    text = "(float[m,64] x) => (q, k, v) { q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) }"
    matrices = Weights("a", 64, 32), Weights("b", 64, 8), Weights("c", 64, 8, "int8", 0)
    engine = check_twins(with_twin(text, *matrices), {"x": normal(5, 64)}, target)
    assert sum("matmul" in title for title in step_titles(engine)) == 2


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("block", [0, 32])
def test_weights_beyond_the_range_of_fp16(size, block, target):
    weights = Weights("w", 64, 16, "int4", block)
    weights.tensors["w_scales"] *= np.float32(size)
    weights.floats = weights.floats * np.float32(size)
    twins = with_twin("(float[m,64] x) => (y) { y = MatMul(x, w) }", weights)
    check_twins(twins, {"x": normal(5, 64)}, target, "fp16")


@pytest.mark.parametrize("form", FORMS)
def test_an_activation_that_overflows_fp16_is_widened(form, kernel_target):
    with pytest.warns(UserWarning):
        check_twins(layer(64, 16), {"x": normal(FORMS[form][0], 64) * 1e6}, kernel_target, "fp16")


@pytest.mark.parametrize(
    ("architecture", "precision", "form"),
    [
        *(("sm_90", "fp16", form) for form in FORMS),
        *(
            thorough(architecture, precision, form)
            for architecture in ("sm_75", "sm_80", "sm_90", "sm_120")
            for precision in ("fp32", "bf16")
            for form in FORMS
        ),
    ],
)
def test_they_compile(architecture, precision, form):
    shapes = {"x": (FORMS[form][0], 1024)}
    engine = glassrt.build(gated_mlp(1024, 1024)[0], precision, shapes, architecture)
    assert tactic_of(engine).startswith(FORMS[form][1])
    assert not engine._programs.general.plan.steps[-1].trials  # no better tactic failed


@pytest.mark.gpu
def test_each_of_the_first_tactics_on_a_gpu(tactic_order):
    """The emulator stands in for the assembly, and cannot run Hopper's matmul."""
    twins, chosen = gated_mlp(1024, 1024), [0]
    tactic_order(lambda tactics: [tactics[chosen[0] % len(tactics)]])
    for rows, chosen[0] in ((rows, rank) for rows in (2, 16, 2048) for rank in range(6)):
        check_twins(twins, {"x": normal(rows, 1024)}, "cuda", "fp16")
