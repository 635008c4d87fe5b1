"""The random operators: their distributions, and when their numbers repeat."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt.ir.philox import random_bits
from tests.support.gpu_arrays import gpu_copy
from tests.support.marks import thorough
from tests.support.models import model, normal, step_titles

X = {"x": np.full((2, 300), 0.25, np.float32)}
NOISE = "(float[2,n] x) => (y) { y = RandomNormalLike(x) }"
EVERY_OPERATOR = """(float[2,n] x) => (a, b, c, d, e, f, g, kept) {
    a = RandomNormalLike<mean=1.0, scale=2.0>(x)
    b = RandomUniformLike<dtype=11, low=-1.0, high=3.0>(x)
    c = RandomNormal<shape=[3], dtype=11, seed=1.0>()
    d = RandomUniform<shape=[2,5], dtype=10>()
    e = Bernoulli<dtype=9>(x)
    f = Multinomial<sample_size=3, dtype=7>(x)
    g, kept = Dropout(x, ratio, training) }"""
NESTED_LOOPS = """(int64 n) => (y) {
    y = Loop(n, "") <body = outer (int64 i, bool c) => (c, rows) {
        rows = Loop(n, "") <body = inner (int64 j, bool d) => (d, row) {
            row = RandomUniform<shape=[4], dtype=11>() }> }> }"""


def seeded(proto, target="cpu", seed=5, precision="fp32", **settings):
    context = glassrt.build(proto, precision, target=target, opt_level=0).context(**settings)
    context.seed(seed)
    return context


def samples(node, x, **weights):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    proto = model(f"({kind}[a,b] x) => (y) {{ y = {node} }}", opset=22, **weights)
    return seeded(proto).run({"x": x})["y"]


def assert_same(got, expected):
    for name, wanted in expected.items():
        assert got[name].dtype == wanted.dtype
        np.testing.assert_allclose(got[name], wanted, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    "key, low, high, bits",
    [  # from the known answers that its authors publish with Random123
        (0, 0, 0, 0xE169C58D6627E8D5),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, 0x41C83B0E408F276D),
        (0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E, 0x94FDCCEBD16CFE09),
    ],
)
def test_the_generator_is_philox(key, low, high, bits):
    assert random_bits(*np.uint64([key, low, high]).view(np.int64)).view(np.uint64) == bits


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "node, cdf",
    [
        ("RandomNormalLike<mean=1.0, scale=2.0>", lambda y: (1 + math.erf((y - 1) / 8**0.5)) / 2),
        ("RandomUniformLike<low=-1.0, high=3.0>", lambda y: (y + 1) / 4),
        ("RandomUniformLike<low=-3e38, high=3e38>", lambda y: (y + 3e38) / 6e38),
    ],
)
def test_distributions(node, cdf, dtype):
    y = samples(f"{node}(x)", np.zeros((2, 20000), dtype))
    assert y.dtype == dtype
    shares = np.reshape([cdf(float(each)) for each in y.flat], y.shape)
    gaps = np.sort(shares, None) - np.linspace(0, 1, y.size)
    assert abs(gaps).max() < 1.95 / math.sqrt(y.size)  # Kolmogorov's test, at 0.1%
    assert abs(np.corrcoef(shares)[0, 1]) < 0.03
    assert abs(np.corrcoef(shares[0, 1:], shares[0, :-1])[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_never_gives_the_upper_end(dtype):
    y = samples("RandomUniformLike(x)", np.zeros((2, 20000), dtype)).astype(np.float32)
    assert 0 <= y.min() < 0.01 and 0.99 < y.max() < 1


def test_bernoulli_gives_one_with_its_probability():
    y = samples("Bernoulli(x)", np.float32([[0], [0.25], [1]]).repeat(20000, 1))
    assert not y[0].any() and abs(y[1].mean() - 0.25) < 0.01 and y[2].all()


def test_multinomial_follows_the_softmax():
    logits = np.log(np.float32([[1, 2, 7, 1], [5, 1, 4, 1]])) + np.float32([[0], [1e3]])
    logits[0, 3] = logits[1, 1] = -np.inf
    y = samples("Multinomial<sample_size=20000>(x)", logits)
    assert y.dtype == np.int32
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / 20000
    np.testing.assert_allclose(shares, [[0.1, 0.2, 0.7, 0], [0.5, 0, 0.4, 0.1]], 0.06)


def test_dropout_trains_when_told_to(target):
    text = "(float[2,n] x, float r, bool t) => (y, kept) { y, kept = Dropout(x, r, t) }"
    context, feed = seeded(model(text), target), {"x": normal(2, 1000), "r": np.float32(0.25)}
    y, kept = context.run(feed | {"t": np.array(True)}).values()
    assert abs(kept.mean() - 0.75) < 0.04
    np.testing.assert_allclose(y, feed["x"] * kept / 0.75, 1e-6)
    y, kept = context.run(feed | {"t": np.array(False)}).values()
    assert kept.all() and (y == feed["x"]).all()
    with pytest.raises(glassrt.InputError, match="ratio"):
        context.run(feed | {"t": np.array(True), "r": np.float32(1)})


def test_every_target_draws_the_same_numbers(kernel_target):
    proto = model(EVERY_OPERATOR, ratio=0.5, training=True)
    here, on_cpu = seeded(proto, kernel_target, 2**64 - 3), seeded(proto, seed=2**64 - 3)
    for _ in range(2):
        assert_same(here.run(X), on_cpu.run(X))


def test_a_seed_repeats_a_series_of_runs(target):
    context = seeded(model(NOISE), target)
    first, second = (context.run(X)["y"] for _ in range(2))
    assert (first != second).all()
    context.seed(5)
    assert (context.run(X)["y"] == first).all() and (context.run(X)["y"] == second).all()
    context.seed(6)
    assert (context.run(X)["y"] != first).all()


def test_only_a_node_with_a_seed_repeats_by_itself():
    proto = model("""(float[2,n] x) => (a, b, c, d) {
        a = RandomNormalLike<seed=3.0>(x)  b = RandomNormalLike<seed=3.0>(x)
        c = RandomNormalLike(x)  d = RandomNormalLike(x) }""")
    one, other = (glassrt.build(proto, target="cpu") for _ in range(2))
    first, again, second = one.run(X), other.run(X), one.run(X)
    assert [np.array_equal(first[name], again[name]) for name in "abcd"] == [1, 1, 0, 0]
    rows = np.reshape([*first.values(), *second.values()], (8, -1))
    assert abs(np.corrcoef(rows) - np.eye(8)).max() < 0.3


def test_each_call_of_a_function_and_each_item_of_a_sequence_draws_anew():
    proto = model("""(float[2,n] x) => (y) {
        ["same"] a = local.Noise(x)  ["same"] b = local.Noise(x)
        items = SequenceConstruct(x, x)
        mapped = SequenceMap(items) <body = each (item) => (z) { z = RandomNormalLike(item) }>
        c = ConcatFromSequence<axis=0>(mapped)
        y = Concat<axis=0>(a, b, c) }""")
    function = (
        '<domain: "local", opset_import: ["": 18]> Noise (x) => (y) { y = RandomNormalLike(x) }'
    )
    proto.functions.append(onnx.parser.parse_function(function))
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert len(set(seeded(proto).run(X)["y"][:, 0])) == 8


def test_each_trip_of_nested_loops_draws_anew(target):
    context, feed = seeded(model(NESTED_LOOPS), target), {"n": np.array(3)}
    runs = [context.run(feed) for _ in range(2)]
    assert len(np.unique([run["y"] for run in runs])) == 2 * 3 * 3 * 4
    assert_same(runs[0], seeded(model(NESTED_LOOPS)).run(feed))


def test_noise_shares_a_kernel_with_its_reader():
    text = """(float[2,n] x, float[n,n] w) => (y) {
        p = MatMul(x, w)  noise = RandomNormalLike<scale=0.1>(p)  y = Add(p, noise) }"""
    first, second = step_titles(glassrt.build(model(text), target="cpu"))
    assert first == "next_run" and {"matmul", "random_normal"} <= set(second.split("+"))


def test_a_run_that_needs_more_room_keeps_its_numbers(target):
    proto = model(
        """() => (u, y) { u = RandomUniform<shape=[1], low=2000.0, high=2040.0>()
        n = Cast<to=7>(u)  zeros = ConstantOfShape(n)  y = RandomNormalLike(zeros) }"""
    )
    context = seeded(proto, target)
    with_growth = [context.run({}) for _ in range(2)]
    context.seed(5)
    for expected in with_growth:
        assert_same(context.run({}), expected)


def test_a_run_that_is_widened_keeps_its_numbers(target):
    proto = model(
        """(float[4,16] x) => (y, noise) { noise = RandomUniformLike(x)
        a = Add(x, noise)  p = MatMul(a, w)  y = MatMul(p, w) }""",
        w=np.ones((16, 16), np.float32),
    )
    context, exact = seeded(proto, target, precision="fp16"), seeded(proto)
    small, large = ({"x": np.full((4, 16), each, np.float32)} for each in (1, 3e4))
    with pytest.warns(glassrt.GlassWarning, match="FP32"):
        for feed in (small, large, small):
            assert (context.run(feed)["noise"] == exact.run(feed)["noise"]).all()


def test_compare_gives_the_reference_the_same_numbers(target):
    engine = glassrt.build(model(NOISE), target=target, opt_level=0)
    assert glassrt.compare(engine, X).passed


def test_compare_finds_a_wrong_kernel_behind_noise(monkeypatch):
    from glassrt.compiler.codegen.renderer import Spelling
    from glassrt.compiler.codegen.triton.renderer import TritonRenderer

    monkeypatch.setitem(TritonRenderer.spellings, "sinh", Spelling("{0} * 1.5"))
    proto = model("(float[2,n] x) => (y) { z = RandomNormalLike(x)  y = Sinh(z) }")
    culprit = glassrt.compare(glassrt.build(proto, target="emulator"), X).culprit
    assert culprit.cause == "kernel" and "sinh" in culprit.step


@pytest.mark.parametrize("target", ["cpu", thorough("emulator")])
def test_a_debug_run_draws_the_same_numbers(target):
    with seeded(model(NOISE), target, debug=True) as context:
        plain = seeded(model(NOISE))
        for _ in range(2):
            assert_same(context.run(X), plain.run(X))


def test_graphs_draw_anew_at_each_replay(any_gpu):
    from tests.runtime.test_cuda_threads import capturing, check, cu

    engine = glassrt.build(model(NOISE), target="cuda", opt_level=0)
    context = glassrt.load(engine.serialize(), rebuild=False).context()
    context.seed(5)
    plain, graphs, y = seeded(model(NOISE)), [], gpu_copy(X["x"])
    binding = context.bind({"x": gpu_copy(X["x"])}, {"y": y})
    with capturing(graphs) as stream:
        binding.launch(stream)
    launches = [lambda: binding.launch(stream), lambda: check(cu.cuGraphLaunch(graphs[0], stream))]
    for launch in launches * 2:
        launch()
        check(cu.cuStreamSynchronize(stream))
        assert_same({"y": y.numpy()}, plain.run(X))
    assert_same(context.run(X), plain.run(X))
    context.seed(5)
    launches[1]()
    check(cu.cuStreamSynchronize(stream))
    assert_same({"y": y.numpy()}, seeded(model(NOISE)).run(X))


@pytest.mark.thorough
def test_the_autotuner_times_kernels_that_draw(any_gpu, tmp_path):
    engine = glassrt.build(model(NOISE), shapes={"x": (2, 300)}, opt_level=1, cache_dir=tmp_path)
    context = engine.context()
    context.seed(5)
    assert engine.target == "cuda"
    assert_same(context.run(X), seeded(model(NOISE)).run(X))


@pytest.mark.thorough
def test_hoppers_epilogue_can_draw():
    proto = model(
        """(float[4096,256] x) => (y) {
        p = MatMul(x, w)  noise = RandomNormalLike(p)  y = Add(p, noise) }""",
        w=normal(256, 4096),
    )
    engine = glassrt.build(proto, "fp16", target="sm_90", io_dtypes={"x": "fp16"})
    kernels = engine._programs.general.plan.kernels
    assert any(k.language == "cuda" and "= random_bits(" in k.source for k in kernels)


@pytest.mark.parametrize(
    "node, problem",
    [
        ("RandomNormal<shape=[2], dtype=7>()", "floating-point"),
        ("RandomUniform<shape=[-2]>()", "negative"),
        ("Multinomial<dtype=1>(x)", "int32 or int64"),
        ("Multinomial<sample_size=-1>(x)", "samples"),
    ],
)
def test_bad_nodes_are_refused(node, problem):
    with pytest.raises(glassrt.ModelError, match=problem):
        samples(node, X["x"])


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1", None, True])
def test_bad_seeds_are_refused(seed):
    with pytest.raises(glassrt.InputError, match="seed"):
        seeded(model(NOISE), seed=seed)
