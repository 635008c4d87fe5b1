import itertools

import pytest

import glassrt
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.matrix_vector import VectorTactic
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, check, model, normal, oracle
from tests.support.template_models import MODELS


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "wide"), [("fp32", False), ("fp16", False), ("fp16", True)])
def test_template_matches_onnx_runtime(name, precision, wide, target):
    proto, feed = MODELS[name]()
    engine = check(proto, feed, target=target, precision=precision, force_64bit_indices=wide)
    if wide and target != "cpu":
        assert all("64-bit" in step["tactic"] for step in engine.describe()["steps"])


@pytest.mark.parametrize("name", ["matmul", "conv", "attention-added-mask", "layer-norm"])
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_other_precisions(name, precision, target):
    check(*MODELS[name](), target=target, precision=precision)


@pytest.mark.parametrize("name", ["transpose", "layer-norm", "scan", "matmul", "conv", "attention"])
@pytest.mark.parametrize("rank", [1, 3, 7, -1])
def test_later_tactics_are_right_too(name, rank, kernel_target, tactic_order):
    tactic_order(lambda tactics: [tactics[rank % len(tactics)]])
    proto, feed = MODELS[name]()
    shapes = {name: array.shape for name, array in feed.items()}
    check(proto, feed, target=kernel_target, precision="fp16", shapes=shapes)


@pytest.mark.parametrize("splits", [2, 3])
def test_split_sums_repeat_bit_for_bit(splits, kernel_target, tactic_order):
    tactic_order(lambda tactics: [ContractionTactic(16, 32, 64, splits, stages=3)])
    proto, feed = MODELS["matmul-deep"]()
    engine = check(proto, feed, target=kernel_target, precision="fp16")
    assert f"split {splits}" in engine.describe()["steps"][0]["tactic"]
    assert len({engine.run(feed)["y"].tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "name", [thorough("attention"), thorough("attention-added-mask"), "attention-filled-mask"]
)
@pytest.mark.parametrize(("splits", "wide"), [(2, False), (7, True)])
def test_attention_over_shares_of_the_keys(name, splits, wide, kernel_target, tactic_order):
    tactic_order(lambda tactics: [AttentionTactic(16, 32, splits, stages=2)])
    proto, feed = MODELS[name]()
    feed["keep"][0, :, :5, :100] = False  # some shares see no key at all
    options = {"precision": "fp16", "force_64bit_indices": wide}
    engine = check(proto, feed, target=kernel_target, **options)
    assert f"split {splits}" in engine.describe()["steps"][-1]["tactic"]
    assert len({engine.run(feed)["y"].tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("depth", [32, 128])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_matrix_vector_serves_few_rows_and_tiles_the_rest(
    depth, precision, kernel_target, tactic_order
):
    tactic_order(lambda tactics: [VectorTactic(8, depth)])
    proto, feed = MODELS["matmul"]()
    feeds = [{name: array[:rows] for name, array in feed.items()} for rows in (1, 3, 70)]
    engine = check(proto, *feeds, target=kernel_target, precision=precision)
    first, *_, last = (variant["tactic"] for variant in engine.describe()["steps"][0]["variants"])
    assert "matrix-vector" in first
    assert "matrix-vector" not in last


@pytest.mark.parametrize(
    ("tma", "resident", "splits", "n"),
    [(1, 0, 2, 64), (2, 0, 1, 64), (2, 1, 1, 64), (2, 1, 1, 96), (1, 0, 1, 48), (2, 2, 1, 128)],
)
@pytest.mark.parametrize("wide", [False, True])
def test_tma_tactics(tma, resident, splits, n, wide, kernel_target, tactic_order):
    choice = {"tma": tma, "resident": resident, "splits": splits}
    choice |= {"m": 64, "n": n, "k": 64, "warps": 4, "stages": 3, "halves": n == 128}
    tactic_order(lambda tactics: [ContractionTactic(**choice)])
    proto = model(
        """(float[n,128] x) => (y) {
            h = MatMul(x, a)  r = Relu(h)  g = MatMul(r, b)  y = MatMul(g, c) }""",
        a=normal(128, 200, scale=0.1),
        b=normal(200, 72, scale=0.1),
        c=normal(72, 24),
    )
    rows = 150 if kernel_target == "emulator" else 15001
    options = {"precision": "fp16", "force_64bit_indices": wide}
    engine = check(proto, {"x": normal(rows, 128)}, target=kernel_target, **options)
    if engine.describe()["architecture"] in (None, "sm_90"):
        assert any(".load([" in kernel["source"] for kernel in engine.describe()["kernels"])


@pytest.mark.parametrize("tma", [1, 2])
def test_tma_with_rows_that_the_data_counts(tma, kernel_target, tactic_order):
    tactic_order(lambda tactics: [ContractionTactic(64, 64, 64, tma=tma, stages=2)])
    proto = model(
        """(float[n,64] x, bool[n] keep) => (y) {
            kept = Compress<axis=0>(x, keep)  h = MatMul(kept, w)
            r = Relu(h)  y = MatMul(r, w) }""",
        w=normal(64, 64, scale=0.2),
    )
    feeds = [{"x": normal(150, 64), "keep": normal(150) > limit} for limit in (-9, 0, 9)]
    engine = check(proto, *feeds, target=kernel_target, precision="fp16")
    assert "TMA" in engine.describe()["steps"][-1]["tactic"]


def test_an_output_that_later_steps_read_is_stored_once(kernel_target):
    proto = model(
        """(float[n,16] past, float[1,16] x) => (present, y) {
            present = Concat<axis=0>(past, x)  y = MatMul(present, w) }""",
        w=normal(16, 24),
    )
    feed = {"past": normal(9, 16), "x": normal(1, 16)}
    for options in ({}, {"precision": "fp16", "io_dtypes": {"present": "fp16"}}):
        engine = glassrt.build(proto, target=kernel_target, opt_level=0, **options)
        assert len(engine.describe()["steps"][0]["writes"]) == 1
        results = {name: x.astype("float32") for name, x in engine.run(feed).items()}
        assert_matches(results, oracle(proto)(feed), TOLERANCE[options.get("precision", "fp32")])


def test_each_side_of_an_if(target):
    proto = model(
        """(float[n,4] x) => (y) {
            total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)  t = Tanh(x)
            picked = If(positive) <
                then_branch = a () => (wide) { wide = Concat<axis=1>(t, x) },
                else_branch = b () => (narrow) { narrow = MatMul(t, w) }>
            y = Softmax<axis=1>(picked) }""",
        zero=0.0,
        w=normal(4, 3),
    )
    feeds = [{"x": abs(normal(n, 4)) * sign} for n, sign in itertools.product((5, 2), (1, -1))]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize(
    ("precision", "architecture"),
    [("fp32", "sm_86"), ("fp16", "sm_90"), thorough("fp32", "sm_90"), thorough("fp16", "sm_86")],
)
@pytest.mark.parametrize("name", MODELS)
def test_template_compiles(name, precision, architecture):
    engine = glassrt.build(MODELS[name]()[0], precision, target=architecture)
    limit = {"sm_86": 99, "sm_90": 227}[architecture] << 10
    assert all(kernel["shared_bytes"] <= limit for kernel in engine.describe()["kernels"])
    assert all(
        kernel.cubin.startswith(b"\x7fELF") for kernel in engine._programs.general.plan.kernels
    )
