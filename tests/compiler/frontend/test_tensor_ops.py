"""Elementwise, reducing, padding and matrix operators, on what ONNX's own tests leave out:
dynamic dims, empty tensors, extreme values and operands given at run time."""

import numpy as np
import pytest

import glassrt
from tests.support.marks import thorough
from tests.support.models import check, model, normal, step_titles

pytestmark = pytest.mark.filterwarnings("error::glassrt.GlassWarning")  # nothing may specialize


def ints(*items):
    return np.array(items, np.int64)


def run(proto, target, precision="fp32", **feed):
    engine = glassrt.build(proto, precision, target=target, opt_level=0)
    return list(engine.run(feed).values())


def test_activations_are_accurate_in_both_tails(target):
    x = np.float32([-200, -30, -1e-6, 0, 1e-6, 30, 200])
    wide = x.astype(np.float64)
    softplus = np.logaddexp(0, wide)
    expected = {
        "Softplus": softplus,
        "Mish": wide * np.tanh(softplus),
        "Elu": np.where(wide < 0, np.expm1(wide), wide),
        "Celu<alpha=2.0>": np.where(wide < 0, 2 * np.expm1(wide / 2), wide),
    }
    for name, wanted in expected.items():
        (y,) = run(model(f"(float[n] x) => (float[n] y) {{ y = {name}(x) }}"), target, x=x)
        np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=1e-37, err_msg=name)


SPELLED_OUT = """peak = ReduceMax(x, last) shifted = Sub(x, peak) terms = Exp(shifted)
    total = ReduceSum(terms, last) log = Log(total) y = Sub(shifted, log)"""


@pytest.mark.parametrize("nodes", ["y = LogSoftmax(x)", SPELLED_OUT], ids=["whole", "spelled out"])
def test_log_softmax_keeps_the_loss_of_a_confident_class(target, nodes):
    x = np.float32([[0, -20, -25], [3, 3, -1]])
    (y,) = run(model(f"(float[n,3] x) => (float[n,3] y) {{ {nodes} }}", last=ints(-1)), target, x=x)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(y, wide - np.logaddexp.reduce(wide, 1, keepdims=True), rtol=1e-5)


def test_integer_power_is_exact_past_53_bits(target):
    pairs = [(3, 39), (-7, 21), (2, 62), (0, 0), (0, 64), (-1, 1001), (-1, -3), (5, -1), (1, -8)]
    proto = model("(int64[n] a, int64[n] b) => (int64[n] y) { y = Pow(a, b) }")
    (y,) = run(proto, target, a=ints(*pairs)[:, 0], b=ints(*pairs)[:, 1])
    assert y.tolist() == [int(a**b) for a, b in pairs]


def test_floored_modulo_gives_zero_the_sign_of_the_divisor(target):
    a, b = np.float32([4, -4, 0, 5, -5]), np.float32([-2, 2, -3, -3, 3])
    proto = model("(float[n] a, float[n] b) => (float[n] y) { y = Mod(a, b) }", opset=28)
    assert run(proto, target, a=a, b=b)[0].tobytes() == np.mod(a, b).tobytes()


@pytest.mark.parametrize("name", ["L1", "L2", "SumSquare", "LogSumExp", "Mean", "Prod", "Min"])
def test_reductions_over_dynamic_axes(target, name):
    text = f"(float[a,3,b] x) => (float[3] y) {{ y = Reduce{name}<keepdims=0>(x, axes) }}"
    feeds = ({"x": normal(*shape, scale=2)} for shape in [(2, 3, 5), (1, 3, 1)])
    check(model(text, axes=ints(-1, 0)), *feeds, target=target)


def test_reductions_do_not_overflow_on_the_way(target):
    half = model("(float16[n] x) => (float16[1] y) { y = ReduceL2(x) }")
    assert run(half, target, x=np.float16([3000, 4000]))[0] == 5000
    mean = model("(int32[n] x) => (int32[1] y) { y = ReduceMean(x) }")
    assert run(mean, target, x=np.int32([2**31 - 1, 2**31 - 3]))[0] == 2**31 - 2
    logs = model("(float[3,2] x) => (float[3,1] y) { y = ReduceLogSumExp(x, one) }", one=ints(1))
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    np.testing.assert_allclose(run(logs, target, x=x)[0][:, 0], np.logaddexp(*x.T), rtol=1e-6)


@pytest.mark.parametrize("kind", ["float", "float16", "double", "int32", "uint32", "int64", "int8"])
def test_argmax_takes_the_first_or_last_of_ties(target, kind):
    dtype = np.dtype({"float": "float32"}.get(kind, kind))
    x = np.random.default_rng(0).integers(-3, 4, (6, 70)).astype(dtype)
    if dtype.kind == "f":
        x[0, [5, 9]], x[1], x[2], x[2, 3] = np.nan, -np.inf, -0.0, 0.0
    proto = model(f"""({kind}[m,n] x) => (int64[m] high, int64[m] low) {{
        high = ArgMax<axis=1, keepdims=0>(x)
        low = ArgMin<axis=-1, keepdims=0, select_last_index=1>(x) }}""")
    high, low = run(proto, target, x=x)
    np.testing.assert_array_equal(high, x.argmax(1))
    np.testing.assert_array_equal(low, 69 - x[:, ::-1].argmin(1))


def test_argmax_of_an_empty_axis_is_an_error(target):
    proto = model("(float[m,n] x) => (int64[m,1] y) { y = ArgMax<axis=1>(x) }")
    with pytest.raises(glassrt.InputError, match="empty"):
        run(proto, target, x=normal(2, 0))


def test_hardmax_flattens_before_opset_13(target):
    proto = model("(float[n,3,4] x) => (float[n,3,4] y) { y = Hardmax(x) }", opset=11)
    check(proto, {"x": normal(2, 3, 4)}, {"x": normal(0, 3, 4)}, target=target)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_takes_amounts_and_value_at_run_time(target, mode):
    proto = model(
        f"""(float[a,b] x, int64[4] pads, float value) => (float[c,d] y) {{
            y = Pad<mode="{mode}">(x, pads, value) }}""",
        opset=19,
    )
    engine = glassrt.build(proto, target=target, opt_level=0)
    x, extra = normal(3, 5), {"constant_values": 7} if mode == "constant" else {}
    for pads in (ints(1, 2, 0, 3), ints(7, 0, 4, 11), ints(0, -2, 1, 2), ints(0, 0, 0, 0)):
        widths = np.maximum(pads, 0).reshape(2, 2).T
        expected = np.pad(x[:, max(-pads[1], 0) :], widths, mode, **extra)
        got = engine.run({"x": x, "pads": pads, "value": np.float32(7)})["y"]
        np.testing.assert_array_equal(got, expected)


def test_a_chain_of_crops_keeps_a_short_formula(target):
    crops = " ".join(f"t{n + 1} = Slice(t{n}, start, end)" for n in range(20))
    proto = model(f"(float[n] t0) => (float[m] t20) {{ {crops} }}", start=ints(2), end=ints(-1))
    engine = glassrt.build(proto, target=target, opt_level=0)
    assert len(str(engine.outputs[0].shape)) < 500
    for x in map(normal, (0, 1, 59, 60, 61, 70)):
        np.testing.assert_array_equal(engine.run({"t0": x})["t20"], x[40 : max(len(x) - 20, 0)])


def test_slice_takes_bounds_and_steps_at_run_time(target):
    proto = model("""(float[n] x, int64[1] a, int64[1] b, int64[1] step) => (float[m] y) {
        y = Slice(x, a, b, , step) }""")
    engine = glassrt.build(proto, target=target, opt_level=0)
    x, far = normal(10), 2**63 - 1
    for a, b, step in [
        (1, 8, 3),
        (-1, -far, -1),
        (8, 2, -4),
        (2, 8, -1),
        (3, far, far),
        (50, 0, -3),
    ]:
        got = engine.run({"x": x, "a": ints(a), "b": ints(b), "step": ints(step)})["y"]
        np.testing.assert_array_equal(got, x[a:b:step])


def test_shape_operands_work_at_run_time(target):
    proto = model("""(float[a,b] x, int64[2] shape, int64[2] times, int64[2] parts, int64[2] crop)
        => (float[c,d] left, float[e,f] right, float[g,h] middle) {
        flat = Reshape(x, shape)
        tiled = Tile(flat, times)
        left, right = Split<axis=1>(tiled, parts)
        middle = CenterCropPad(x, crop) }""")
    names = ("shape", "times", "parts", "crop")
    feeds = [
        {"x": normal(4, 6), **dict(zip(names, ints(*rows)))}
        for rows in ([(-1, 3), (1, 2), (1, 5), (1, 9)], [(0, -1), (2, 1), (6, 0), (7, 3)])
    ]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize(
    ("node", "sizes"),
    [
        ("Reshape(x, sizes)", [3, -1, 0, 2]),
        ("Pad(x, sizes, one)", [0, 0, 1, 20, 0, 0, 1, -1]),
        ('Pad<mode="reflect">(x, sizes)', [0, 0, 1, 2, 0, 0, 1, -1]),
        ("Expand(x, sizes)", [30, 2, 1, 1, 5]),
        thorough("Tile(x, sizes)", [1, 2, 1, 3]),
    ],
)
def test_several_sizes_computed_from_data(target, node, sizes):
    proto = model(
        f"""(float[a,b,c,d] x) => (float[] y) {{
        one = ReduceMax<keepdims=0>(x)
        whole = Cast<to=7>(one)
        sizes = Mul(whole, factors)
        y = {node} }}""",
        factors=ints(*sizes),
    )
    check(proto, {"x": normal(2, 3, 4, 5).clip(-1, 1)}, target=target)


def test_readings_that_exporters_take_from_onnx_runtime(target):
    proto = model(
        """(float[1,n] x) => (float[n] y, float[?] steps) {
        row = Squeeze(x, none)
        y = Slice(row, back, far, , back)
        steps = Range(start, limit, delta) }""",
        none=ints(),
        back=ints(-1),
        far=ints(2**63 - 1),
        start=0.0,
        limit=0.3,
        delta=0.1,
    )
    check(proto, {"x": normal(1, 5)}, target=target)


def test_squeeze_keeps_a_dynamic_batch_that_the_next_node_needs(target):
    proto = model(
        "(float[n,4,1,1] x) => (float[n,2] y) { rows = Squeeze(x) y = Gemm(rows, w) }",
        w=normal(4, 2),
    )
    check(proto, {"x": normal(3, 4, 1, 1)}, {"x": normal(5, 4, 1, 1)}, target=target)


def test_rearranging_operators_with_dynamic_dims(target):
    proto = model(
        """(float[n,8,h,w] x, int64[n] lengths, int64 k)
        => (float[?,?,?,?] a, float[?,?,?,?] b, float[?,?,?,?] c, float[?,?,?,?] d, float[?,?] e) {
        a = DepthToSpace<blocksize=2, mode="CRD">(x)
        b = SpaceToDepth<blocksize=2>(x)
        c = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)
        d = Trilu<upper=0>(x, k)
        e = OneHot<axis=0>(lengths, k, values) }""",
        values=np.float32([-1, 3]),
    )
    feeds = (
        {"x": normal(2, 8, 4, 6), "lengths": ints(3, 8), "k": np.array(4)},
        {"x": normal(1, 8, 2, 2), "lengths": ints(1), "k": np.array(2)},
    )
    check(proto, *feeds, target=target)


EINSUMS = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 4), (2, 3, 6, 4)],
    "bqc,bchw->bqhw": [(2, 3, 4), (2, 4, 5, 2)],
    "ij,jk,kl->li": [(3, 4), (4, 5), (5, 2)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "iji,jk->ik": [(3, 4, 3), (4, 2)],
    "ab,cd->ca": [(2, 3), (4, 5)],
    "aB , B": [(2, 3), (3,)],
    "ij,ij->": [(2, 3), (2, 3)],
    "ik,kj->ij": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EINSUMS)
def test_einsum(target, equation):
    feed = {f"x{i}": normal(*shape, seed=i) for i, shape in enumerate(EINSUMS[equation])}
    inputs = (
        f"float[{','.join('1' if n == 1 else '?' for n in x.shape)}] {name}"
        for name, x in feed.items()
    )
    proto = model(f"""({", ".join(inputs)}) => (float[] y) {{
        y = Einsum<equation="{equation}">({", ".join(feed)}) }}""")
    expected = np.einsum(equation, *feed.values())
    np.testing.assert_allclose(run(proto, target, **feed)[0], expected, atol=1e-5, strict=True)


def test_einsum_is_one_matmul():
    proto = model("""(float[b,16,32] q, float[b,32,8,8] image) => (float[b,16,8,8] y) {
        y = Einsum<equation="bqc,bchw->bqhw">(q, image) }""")
    (title,) = step_titles(glassrt.build(proto, target="emulator"))
    assert "matmul" in title


def test_determinant_pivots_and_survives_singular_matrices(target):
    x = normal(4, 5, 5)
    x[0], x[1, :, 0], x[2, 0, 0] = np.eye(5)[::-1], 0, 0
    (y,) = run(model("(float[n,5,5] x) => (float[n] y) { y = Det(x) }"), target, x=x)
    np.testing.assert_allclose(y, np.linalg.det(x.astype(np.float64)), rtol=1e-4)


def test_integer_gemm(target):
    a, b, c = ints([2**40, 1], [3, 4]), ints([2**20, 1], [1, 3]), ints(5, 7)
    proto = model("""(int64[2,2] a, int64[2,2] b, int64[2] c) => (int64[2,2] y) {
        y = Gemm<alpha=2.0, transB=1>(a, b, c) }""")
    np.testing.assert_array_equal(run(proto, target, a=a, b=b, c=c)[0], 2 * a @ b.T + c)


def test_cross_entropy_with_dynamic_dims(target):
    proto = model(
        """(float[n,5,t] x, int64[n,t] labels) => (float y) {
        y = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, labels, weights) }""",
        weights=np.float32([1, 2, 3, 4, 5]),
    )
    feed = {"x": normal(2, 5, 3, scale=50), "labels": ints([0, -100, 4], [2, 2, -100])}
    engine = check(proto, feed, target=target)
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run(feed | {"labels": ints([0, 5, 4], [2, 2, 1])})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf(target, mode):
    proto = model(f"""(int32[b,n] x) => (float[b,5] y) {{
        y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=3, max_skip_count=1,
            ngram_counts=[0,2,6], ngram_indexes=[4,1,0,3,2], pool_int64s=[0,2, 1,1, 2,0, 0,1,2],
            weights=[0.5,1.5,2.5,3.5,4.5]>(x) }}""")
    tokens = np.random.default_rng(0).integers(0, 3, (2, 30), np.int32)
    check(proto, {"x": tokens}, {"x": tokens[:, :2].copy()}, target=target)
