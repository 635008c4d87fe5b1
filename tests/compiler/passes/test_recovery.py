"""Norms, GELU and attention are found in each spelling, and things that resemble them are not."""

import numpy as np
import pytest

import glassrt
from tests.support.models import (
    TOLERANCE,
    assert_matches,
    check,
    model,
    normal,
    oracle,
    step_titles,
)

LOWEST = float(np.finfo(np.float32).min)


def ops_in(engine):
    return {op for title in step_titles(engine) for op in title.split("+")}


def on_rows(body, dtype="float", **numbers):
    """`body` makes y from x, both [n, 24]."""
    header = f"({dtype}[n, 24] x) => ({dtype}[n, 24] y)"
    return model(f"{header} {{ {body} }}", last=np.array([-1]), **numbers)


ROWS = [{"x": normal(5, 24, scale=2) + 1}, {"x": normal(1, 24)}]
CENTER = "m = ReduceMean(x, last) c = Sub(x, m)"
ROOT = "v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e)"
NORM_NUMBERS = {"eps": 1e-5, "one": 1.0, "two": 2.0, "width": 24.0, "share": 1 / 24, "root": -0.5}
NORMS = {
    "layer norm by pow": f"{CENTER} s = Pow(c, two) {ROOT} y = Div(c, r)",
    "layer norm by reciprocal": f"{CENTER} s = Mul(c, c) {ROOT} i = Reciprocal(r) y = Mul(i, c)",
    "layer norm centered twice": f"{CENTER} d = Sub(x, m) s = Mul(d, d) {ROOT} y = Div(c, r)",
    "layer norm by sums": """t = ReduceSum(x, last) m = Div(t, width) c = Sub(x, m) s = Mul(c, c)
        u = ReduceSum(s, last) v = Mul(u, share) e = Add(eps, v) r = Sqrt(e) y = Div(c, r)""",
    "rms norm": f"s = Pow(x, two) {ROOT} i = Div(one, r) y = Mul(x, i)",
    "rms norm by pow": """s = Mul(x, x) f = ReduceMean<keepdims=0>(s, last) v = Unsqueeze(f, last)
        e = Add(v, eps) i = Pow(e, root) y = Mul(x, i)""",
}
NOT_NORMS = {
    "of other values": f"a = Relu(x) s = Mul(a, a) {ROOT} y = Div(x, r)",
    "epsilon outside": """s = Mul(x, x) v = ReduceMean(s, last) r = Sqrt(v) e = Add(r, one)
        y = Div(x, e)""",
    "wrong count": "s = Mul(x, x) u = ReduceSum(s, last) v = Div(u, two) r = Sqrt(v) y = Div(x, r)",
}
WIDE = "w = Cast<to=1>(x)"
HALF_NORMS = {
    "all in float32": f"{WIDE} s = Pow(w, two) {ROOT} n = Div(w, r) y = Cast<to=10>(n)",
    "statistics in float32": f"""{WIDE} s = Pow(w, two) {ROOT} i = Reciprocal(r)
        h = Cast<to=10>(i) y = Mul(x, h)""",
    "variance in float32": f"""{CENTER} w = Cast<to=1>(c) s = Mul(w, w) {ROOT}
        h = Cast<to=10>(r) y = Div(c, h)""",
}


@pytest.mark.parametrize("spelling", NORMS)
def test_norm_is_recovered(spelling, target):
    engine = check(on_rows(NORMS[spelling], **NORM_NUMBERS), *ROWS, target=target)
    assert step_titles(engine) == ["normalize"]


@pytest.mark.parametrize("spelling", NOT_NORMS)
def test_near_miss_of_a_norm_is_left_alone(spelling, target):
    engine = check(on_rows(NOT_NORMS[spelling], **NORM_NUMBERS), *ROWS, target=target)
    assert "normalize" not in ops_in(engine) and len(step_titles(engine)) == 1


def check_half(proto, feed, target):
    engine = glassrt.build(proto, target=target, opt_level=0)
    assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE["fp16"])
    return engine


@pytest.mark.parametrize("spelling", HALF_NORMS)
def test_norm_is_recovered_through_casts(spelling, target):
    proto = on_rows(HALF_NORMS[spelling], "float16", **NORM_NUMBERS)
    engine = check_half(proto, {"x": normal(5, 24, scale=400, dtype=np.float16)}, target)
    assert ops_in(engine) - {"cast"} == {"normalize"}


GELU_NUMBERS = {"half": 0.5, "one": 1.0, "three": 3.0, "root": 2**0.5, "inverse": 0.5**0.5}
GELU_NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "cap": 2000.0}
ERF = "d = Div(x, root) e = Erf(d) p = Add(e, one)"
TANH = "t = Tanh(u) p = Add(one, t) h = Mul(half, x) y = Mul(h, p)"
GELUS = {
    "half last": (f"{ERF} m = Mul(x, p) y = Mul(m, half)", "gelu"),
    "half first": (f"h = Mul(x, half) {ERF} y = Mul(h, p)", "gelu"),
    "multiplied out": (
        "d = Mul(x, inverse) e = Erf(d) h = Mul(x, half) m = Mul(h, e) y = Add(m, h)",
        "gelu",
    ),
    "tanh by pow": (
        f"c = Pow(x, three) s = Mul(c, cubic) a = Add(x, s) u = Mul(a, slope) {TANH}",
        "gelu_tanh",
    ),
    "tanh factored": (
        f"c = Mul(x, cubic) s = Mul(c, x) a = Add(s, one) b = Mul(x, slope) u = Mul(b, a) {TANH}",
        "gelu_tanh",
    ),
    "another slope": (f"u = Mul(x, slope) {TANH}", None),
    "capped": (f"{ERF} c = Min(x, cap) m = Mul(c, p) y = Mul(m, half)", None),
}


@pytest.mark.parametrize("spelling", GELUS)
def test_gelu_is_recovered_by_what_it_computes(spelling, target):
    body, function = GELUS[spelling]
    large = {"x": normal(2, 24, scale=3000)}
    engine = check(on_rows(body, **GELU_NUMBERS), *ROWS, large, target=target)
    assert step_titles(engine) == [function] if function else "gelu" not in str(ops_in(engine))


def test_softmax_is_recovered(target):
    body = "m = ReduceMax(x, last) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, last) y = Div(e, s)"
    assert step_titles(check(on_rows(body), *ROWS, target=target)) == ["softmax"]


def attention_model(body, dtype="float", key_heads=4):
    inputs = f"""{dtype}[b, 4, n, 8] q, {dtype}[b, {key_heads}, m, 8] k,
        {dtype}[b, {key_heads}, m, 8] v, bool[b, 1, n, m] keep, float[b, 1, 1, m] bias"""
    lists = {"two": [2], "twice": [1, 1, 2, 1, 1], "heads": [0, 4, -1, 8], "zero_axis": [0]}
    numbers = {"scale": 0.35, "lowest": LOWEST, "minus_inf": -np.inf, "zero": 0.0}
    text = f"({inputs}) => ({dtype}[b, 4, n, 8] y) {{ {body} }}"
    return model(text, **numbers, **{name: np.array(x) for name, x in lists.items()})


def attention_feed(dtype=np.float32, key_heads=4, hide_a_row=False):
    keep = normal(2, 1, 5, 19) > -0.5
    keep[0, 0, 1] = not hide_a_row
    return {
        "q": normal(2, 4, 5, 8, dtype=dtype),
        "k": normal(2, key_heads, 19, 8, dtype=dtype),
        "v": normal(2, key_heads, 19, 8, seed=1, dtype=dtype),
        "keep": keep,
        "bias": normal(2, 1, 1, 19),
    }


PRODUCT = "t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t)"
WEIGHTED = "p = Softmax(z) y = MatMul(p, v)"
ATTENTIONS = {
    "plain": f"{PRODUCT} z = Mul(s, scale) {WEIGHTED}",
    "scaled operands": f"""a = Mul(q, scale) t = Transpose<perm=[0, 1, 3, 2]>(k) u = Div(t, scale)
        z = MatMul(a, u) {WEIGHTED}""",
    "bias before scale": f"{PRODUCT} a = Add(bias, s) z = Mul(a, scale) {WEIGHTED}",
    "lowest by where": f"{PRODUCT} a = Where(keep, s, lowest) z = Add(a, bias) {WEIGHTED}",
    "masked fill": f"{PRODUCT} hide = Not(keep) z = Where(hide, lowest, s) {WEIGHTED}",
    "added lowest": f"{PRODUCT} a = Where(keep, zero, lowest) z = Add(s, a) {WEIGHTED}",
    "minus infinity": f"{PRODUCT} z = Where(keep, s, minus_inf) {WEIGHTED}",
    "guarded": f"""{PRODUCT} a = Where(keep, zero, minus_inf) z = Add(s, a) p = Softmax(z)
        bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)""",
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention_is_recovered_and_hidden_rows_keep_their_meaning(spelling, precision, target):
    feeds = attention_feed(), attention_feed(hide_a_row=True)
    proto = attention_model(ATTENTIONS[spelling])
    engine = check(proto, *feeds, target=target, precision=precision)
    assert "attention" in ops_in(engine) and not ops_in(engine) & {"softmax", "matmul"}


def test_grouped_query_attention_reads_keys_in_place(target):
    repeat = "{0}1 = Unsqueeze({0}, two) {0}2 = Expand({0}1, twice) {0}3 = Reshape({0}2, heads)"
    body = f"""{repeat.format("k")} {repeat.format("v")} t = Transpose<perm=[0, 1, 3, 2]>(k3)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v3)"""
    engine = check(attention_model(body, key_heads=2), attention_feed(key_heads=2), target=target)
    assert step_titles(engine) == ["attention"]


NARROWED = "p = Softmax(z) h = Cast<to=10>(p) y = MatMul(h, v)"
HALF_ATTENTIONS = {
    "softmax in float32": f"{PRODUCT} w = Cast<to=1>(s) z = Add(w, bias) {NARROWED}",
    "product in float32": f"""a = Cast<to=1>(q) c = Cast<to=1>(k)
        t = Transpose<perm=[0, 1, 3, 2]>(c) s = MatMul(a, t) z = Mul(s, scale) {NARROWED}""",
}


@pytest.mark.parametrize("spelling", HALF_ATTENTIONS)
def test_attention_is_recovered_through_casts(spelling, target):
    proto = attention_model(HALF_ATTENTIONS[spelling], "float16")
    assert step_titles(check_half(proto, attention_feed(np.float16), target)) == ["attention"]


@pytest.mark.parametrize(
    "body",
    [
        f"{PRODUCT} p = Softmax<axis=2>(s) y = MatMul(p, v)",
        f"{PRODUCT} z = Sub(bias, s) {WEIGHTED}",
        f"{PRODUCT} z = Div(scale, s) {WEIGHTED}",
        f"{PRODUCT} z = Mul(s, bias) {WEIGHTED}",
    ],
)
def test_near_miss_of_attention_is_left_alone(body, target):
    feed = attention_feed()
    feed["q"], feed["k"] = np.abs(feed["q"]), np.abs(feed["k"])
    assert "attention" not in ops_in(check(attention_model(body), feed, target=target))


def test_a_mask_that_layers_share_is_computed_once(target):
    body = f"""mask = Where(keep, zero, lowest) {PRODUCT} z = Add(s, mask) p = Softmax(z)
        h = MatMul(p, v) s2 = MatMul(h, t) z2 = Add(s2, mask) p2 = Softmax(z2) y = MatMul(p2, v)"""
    shapes = {name: array.shape for name, array in attention_feed().items()}
    engine = check(attention_model(body), attention_feed(), target=target, shapes=shapes)
    assert step_titles(engine) == ["where", "attention", "attention"]


def test_folded_mask_that_hides_nothing_disappears(target):
    body = f"""{PRODUCT} rows = GreaterOrEqual(positions, first) a = Where(rows, zero, minus_inf)
        z = Add(s, a) {WEIGHTED}"""
    inputs = ", ".join(f"float[1, 2, 40, 8] {name}" for name in "qkv")
    numbers = {"positions": np.arange(40).reshape(40, 1), "first": np.array(0), "zero": 0.0}
    proto = model(
        f"({inputs}) => (float[1, 2, 40, 8] y) {{ {body} }}", minus_inf=-np.inf, **numbers
    )
    feed = {name: normal(1, 2, 40, 8, seed=seed) for seed, name in enumerate("qkv")}
    assert check(proto, feed, target=target).describe()["weight_bytes"] == 0
