"""FP16 engines of FP32 models, on values that 16 bits cannot hold."""

import numpy as np
import pytest

import glassrt
from tests.support.models import check, model, normal

LOWEST = float(np.finfo(np.float32).min)
WEIGHTS = {"w": normal(16, 16, scale=0.25), "u": normal(16, 16, seed=1, scale=0.25)}
WEIGHTS |= {"last": np.array([-1]), "first": np.array([0]), "zero": 0.0, "lowest": LOWEST}


def check_fp16(inputs, body, feed, target, outputs="float[?, ?] y", **weights):
    proto = model(f"({inputs}) => ({outputs}) {{ {body} }}", **WEIGHTS, **weights)
    return check(proto, feed, target=target, precision="fp16")


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(a, a) m = ReduceMean(s, last) r = Sqrt(m) y = Div(a, r)",
        "s = Mul(a, a) m = ReduceSum(s, first) n = ReduceSum(s, last) t = Add(m, n) y = Sqrt(t)",
        "r = Relu(a) s = Mul(r, r) y = MatMul(s, u)",
        "s = Mul(a, a) p = MatMul(s, u) y = Softmax(p)",
    ],
)
def test_squares_do_not_overflow(body, target):
    feed = {"x": normal(16, 16, scale=600)}
    check_fp16("float[n, 16] x", f"a = MatMul(x, w) {body}", feed, target)


def test_a_large_value_keeps_its_range_for_readers_other_than_tensor_cores(target):
    """The matmul reads the part that fits, and the maximum reads all of it."""
    body = """a = MatMul(x, w) e = Exp(a) t = Pad(e, below) part = Slice(t, first, one)
        z = MatMul(part, u) y = ReduceMax(t, last)"""
    x = normal(6, 16, scale=8)
    x[0] /= 8
    outputs = "float[?, ?] y, float[?, ?] z"
    lists = {"one": np.array([1]), "below": np.array([0, 0, 1, 0])}
    check_fp16("float[6, 16] x", body, {"x": x}, target, outputs, **lists)


def hidden_rows(fill):
    mask = np.where(normal(6, 16) > 0, 0, fill).astype(np.float32)
    mask[2] = fill
    return mask


@pytest.mark.parametrize("fill", [LOWEST, -1e9, -1e4, -np.inf])
@pytest.mark.parametrize("source", ["input", "constant", "where"])
def test_masked_softmax_outside_attention(fill, source, target):
    mask = hidden_rows(fill)
    inputs, feed, weights, body = "float[6, 16] x", {"x": normal(6, 16)}, {}, ""
    if source == "input":
        inputs, feed["mask"] = f"{inputs}, float[6, 16] mask", mask
    elif source == "constant":
        weights["mask"] = mask
    else:
        inputs, feed["keep"] = f"{inputs}, bool[6, 16] keep", mask == 0
        body, weights["fill"] = "mask = Where(keep, zero, fill)", fill
    body += " a = MatMul(x, w) s = Add(a, mask) y = Softmax(s)"
    check_fp16(inputs, body, feed, target, **weights)


def test_a_large_value_stays_large_inside_and_after_a_branch(target):
    body = """big = Where(keep, zero, lowest)
        s = If(go) <
            then_branch = yes () => (float[1, 16] p) {
                a = MatMul(x, w) b = Add(a, big) p = ReduceMin(b, first) },
            else_branch = no () => (float[1, 16] q) {
                c = Where(keep, x, lowest) q = ReduceMin(c, first) }>
        d = MatMul(x, u) e = Add(d, s) y = ReduceMin(e, last)"""
    for go in (True, False):
        feed = {"x": normal(6, 16), "keep": hidden_rows(1) == 0, "go": np.array(go)}
        check_fp16("float[6, 16] x, bool[6, 16] keep, bool go", body, feed, target)


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(f, w)",
        "a = MatMul(x, w) b = Add(a, f) m = ReduceMean(b, first) y = Sub(b, m)",
    ],
)
def test_large_integers_survive_a_cast_to_float(body, target):
    feed = {"x": normal(6, 16), "ids": np.arange(96).reshape(6, 16) + 100_000}
    check_fp16("float[6, 16] x, int64[6, 16] ids", f"f = Cast<to=1>(ids) {body}", feed, target)


def test_rotary_angles_are_exact_at_late_positions(target):
    body = "f = Cast<to=1>(positions) angles = MatMul(frequencies, f) y = Cos(angles)"
    frequencies = (1e4 ** -np.linspace(0, 1, 16)).astype(np.float32).reshape(16, 1)
    feed = {"positions": np.arange(5001, 5008).reshape(1, 7)}
    check_fp16("int64[1, n] positions", body, feed, target, frequencies=frequencies)


def test_offsets_from_large_coordinates_keep_their_fractions(target):
    body = "a = MatMul(x, w) p = Add(a, origin) m = ReduceMean(p, first) y = Sub(p, m)"
    origin = np.linspace(1000, 4000, 16, dtype=np.float32)
    check_fp16("float[n, 16] x", body, {"x": normal(6, 16)}, target, origin=origin)


def test_weights_outside_the_range_are_multiplied_in_fp32(target):
    body = "a = MatMul(x, large) y = MatMul(a, tiny)"
    weights = {"large": normal(16, 16, scale=1e6), "tiny": normal(16, 16, seed=1, scale=1e-8)}
    check_fp16("float[n, 16] x", body, {"x": normal(6, 16)}, target, **weights)


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("scores", ["s = Mul(part, third)", "s = Sigmoid(part)", "s = Softmax(a)"])
def test_each_maximum_equals_one_of_its_elements(dtype, scores, target):
    """Whether the elements are stored or computed again, they are rounded as the maximum is."""
    body = f"""a = MatMul(x, w) part = Slice(a, one, end, first) {scores}
        p = ReduceMax(s, last) q = Transpose(p) t = Transpose(s) hit = Equal(t, q)
        f = Cast<to=1>(hit) y = ReduceMax(f, first)"""
    kind = np.dtype("float32" if dtype == "float" else dtype)
    weights = WEIGHTS | {"w": WEIGHTS["w"].astype(kind), "third": kind.type(1 / 3)}
    weights |= {"one": np.array([1]), "end": np.array([99])}
    proto = model(f"({dtype}[n, 16] x) => (float[1, ?] y) {{ {body} }}", **weights)
    engine = glassrt.build(proto, "fp16", target=target, opt_level=0)
    assert engine.run({"x": normal(9, 16, dtype=kind)})["y"].all()


def test_tiny_values_do_not_underflow(target):
    body = "a = MatMul(x, w) s = Mul(a, tiny) m = ReduceMean(s, first) y = Sub(s, m)"
    check_fp16("float[n, 16] x", body, {"x": normal(6, 16)}, target, tiny=1e-7)


def test_a_tiny_bias_leaves_its_layer_in_half_precision(kernel_target):
    body = "p = MatMul(x, w) a = Add(p, bias) r = Relu(a) y = MatMul(r, u)"
    bias = normal(16, scale=1e-6)
    engine = check_fp16("float[n, 16] x", body, {"x": normal(6, 16)}, kernel_target, bias=bias)
    assert [step["operand_type"] for step in engine.describe()["steps"]] == ["float16"] * 2
