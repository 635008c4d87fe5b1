"""Attention is one step in each exporter's spelling, shares its keys, and says why it is not."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from tests.support.masked_attention import (
    LOWEST,
    MIX,
    PRODUCT,
    attention_feed,
    attention_model,
    visible,
)
from tests.support.models import check, model, normal, step_titles

NUMBERS = {"start": np.array([0]), "last": np.array([3]), "cap": 3.0, "half_lowest": -65504.0}


def assert_fused(engine):
    steps = [s for s in engine.describe()["steps"] if {"scores", "mix"} & set(s["nodes"])]
    assert [s for s in steps if "attention" in s["name"]]
    assert not any(op in title for title in step_titles(engine) for op in ("softmax", "matmul"))


def left_padded(queries, keys, fill=LOWEST):
    return np.where(visible("left padding", queries, keys), 0, fill).astype(np.float32)


MASKINGS = {
    "added": "z = Add(a, mask)",
    "sliced": "ks = Shape<start=2, end=3>(k) part = Slice(mask, start, ks, last) z = Add(a, part)",
    "where": "seen = Equal(mask, zero) z = Where(seen, a, lowest)",
    "masked fill": "hide = Less(mask, zero) z = Where(hide, lowest, a)",
    "clamped": "twice = Add(mask, mask) c = Add(a, twice) z = Max(c, lowest)",
    "clamped to FP16": "c = Add(a, mask) z = Max(half_lowest, c)",
    "clipped": "c = Add(a, mask) d = Max(c, half_lowest) z = Min(d, one)",
    "capped": "c = Div(a, cap) d = Tanh(c) e = Mul(d, cap) z = Add(e, mask)",
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_whose_keys_have_a_name_of_their_own(masking, target):
    body = f"{PRODUCT} {MASKINGS[masking]} {MIX}"
    proto = attention_model(body, "float[b, 1, n, total] mask", **NUMBERS)
    feeds = [attention_feed(2, n, m, mask=left_padded(n, m)) for n, m in [(21, 70), (1, 1)]]
    if masking == "sliced":
        feeds.append(attention_feed(2, 5, 9, mask=left_padded(5, 12)))
    feeds.append(attention_feed(2, 5, 9, mask=normal(2, 1, 5, 1)))
    assert_fused(check(proto, *feeds, target=target))


@pytest.mark.parametrize(
    "dims", ["rows, 1, queries, total", "1, heads, 1, total", "queries, total"]
)
def test_a_mask_whose_dims_all_have_names_of_their_own(dims, target):
    proto = attention_model(f"{PRODUCT} z = Add(a, mask) {MIX}", f"float[{dims}] mask")
    names = dims.split(", ")

    def feed(batch, queries, **sizes):
        shape = [sizes.get(name, 1) for name in names]
        return attention_feed(batch, queries, 19, mask=normal(*shape))

    whole = {"rows": 2, "heads": 2, "queries": 7, "total": 19}
    feeds = [
        {**feed(2, 7), "mask": normal(*[whole.get(name, 1) for name in names])},
        {**feed(1, 1), "mask": normal(*[whole.get(name, 1) for name in names])},
        feed(2, 7),
    ]
    assert_fused(check(proto, *feeds, target=target))


@pytest.mark.parametrize("least", [0, 1, 5])
def test_a_cache_and_a_mask_over_the_total_length(least, target):
    proto = model(
        f"""(float[1,2,n,24] q, float[1,2,n,24] new, float[1,2,past,24] old, float[1,1,n,T] mask)
            => (y) {{ k = Concat<axis=2>(old, new)  v = Neg(k)
            {PRODUCT} z = Add(a, mask) {MIX} }}""",
        scale=0.2,
    )
    feed = {
        "q": normal(1, 2, 9, 24),
        "new": normal(1, 2, 9, 24, seed=1),
        "old": normal(1, 2, 30, 24),
    }
    shapes = {"mask": [(1, 1, 1, least), (1, 1, 9, 39), (1, 1, 300, 600)]} if least else {}
    engine = check(proto, feed | {"mask": left_padded(9, 39)[:1]}, target=target, shapes=shapes)
    assert_fused(engine)


def test_one_key_that_the_mask_stretches_over_the_values(target):
    proto = model(
        f"""(float[1,2,n,24] q, float[1,2,m,24] k, float[1,2,total,24] v, float[n,total] mask)
            => (y) {{ {PRODUCT} z = Add(a, mask) {MIX} }}""",
        scale=0.2,
    )
    feeds = [
        attention_feed(1, 5, 9, mask=normal(5, 9)) | {"k": normal(1, 2, m, 24)} for m in (9, 1)
    ]
    assert_fused(check(proto, *feeds, target=target))


def test_heads_merged_with_the_batch_and_a_mask_with_its_own_names(target):
    proto = model(
        """(float[b,2,n,24] q, float[b,2,m,24] k, float[b,2,m,24] v, float[r,1,n2,m2] mask) => (y) {
            bs = Shape<end=1>(q)  ns = Shape<start=2, end=3>(q)  ms = Shape<start=2, end=3>(k)
            all = Mul(bs, two)  q_shape = Concat<axis=0>(all, ns, width)
            k_shape = Concat<axis=0>(all, ms, width)  flat = Concat<axis=0>(all, ns, ms)
            split = Concat<axis=0>(bs, two, ns, ms)
            q3 = Reshape(q, q_shape)  k3 = Reshape(k, k_shape)  v3 = Reshape(v, k_shape)
            t = Transpose<perm=[0,2,1]>(k3)  [scores] s = MatMul(q3, t)  apart = Reshape(s, split)
            a = Add(apart, mask)  z = Reshape(a, flat)  p = Softmax(z)
            [mix] y = MatMul(p, v3) }""",
        two=np.array([2]),
        width=np.array([24]),
    )
    masks = left_padded(9, 40), normal(1, 1, 1, 40)
    assert_fused(check(proto, *(attention_feed(2, 9, 40, mask=x) for x in masks), target=target))


@pytest.mark.parametrize("causal", [0, 1])
def test_the_softcap_attribute(causal, target):
    proto = attention_model(f"y = Attention<softcap=1.5, is_causal={causal}>(q, k, v)", opset=23)
    assert step_titles(check(proto, attention_feed(1, 70, 70), target=target))[0].endswith(
        "attention"
    )


REPEATS = {
    "expand": "X1 = Unsqueeze(X, two) X2 = Expand(X1, thrice) X3 = Reshape(X2, six)",
    "tile": "X1 = Unsqueeze(X, two) X2 = Tile(X1, thrice) X3 = Reshape(X2, six)",
    "gather": "X3 = Gather<axis=1>(X, each)",
    "concat": "X1 = Unsqueeze(X, two) X2 = Concat<axis=2>(X1, X1, X1) X3 = Reshape(X2, six)",
    "heads after tokens": """X0 = Transpose<perm=[0, 2, 1, 3]>(X) X1 = Gather<axis=2>(X0, each)
        X3 = Transpose<perm=[0, 2, 1, 3]>(X1)""",
    "then scaled": "X1 = Gather<axis=1>(X, each) X3 = Add(X1, one)",
}
_SHARED = """t = Transpose<perm=[0, 1, 3, 2]>(k3) s = MatMul(q, t) a = Mul(s, scale)
    z = Add(a, mask) p = Softmax(z) y = MatMul(p, v3)"""


def grouped_model(repeat, each=(0, 0, 0, 1, 1, 1)):
    body = f"{repeat.replace('X', 'k')} {repeat.replace('X', 'v')} {_SHARED}"
    lists = {"two": [2], "thrice": [1, 1, 3, 1, 1], "six": [0, 6, -1, 24], "each": each}
    lists = {name: np.array(items) for name, items in lists.items()}
    return attention_model(body, "float[b, 1, n, m] mask", heads=6, key_heads=2, **lists)


def check_one_token(proto, target, **more):
    feed = attention_feed(2, 1, 70, heads=6, key_heads=2, **more)
    shapes = {name: x.shape for name, x in feed.items()}
    return check(proto, feed, target=target, precision="fp16", shapes=shapes).describe()["steps"]


@pytest.mark.parametrize("spelling", REPEATS)
def test_heads_that_share_keys_are_rows_of_one_tile(spelling, kernel_target):
    steps = check_one_token(
        grouped_model(REPEATS[spelling]), kernel_target, mask=left_padded(1, 70)
    )
    assert "3 heads together" in steps[-1]["tactic"]
    assert len(steps) == 1 or spelling == "then scaled"
    assert all(step["moved_bytes"] <= 2 * (2 * 2 * 70 * 24) * (4 + 2) for step in steps[:-1])


def test_heads_that_take_turns_do_not_share_a_tile(kernel_target):
    proto = grouped_model(REPEATS["gather"], each=(0, 1, 0, 1, 0, 1))
    assert (
        "together"
        not in check_one_token(proto, kernel_target, mask=left_padded(1, 70))[-1]["tactic"]
    )


def test_the_attention_operator_shares_its_keys(kernel_target):
    proto = attention_model("y = Attention(q, k, v)", heads=6, key_heads=2, opset=23)
    (step,) = check_one_token(proto, kernel_target)
    assert "3 heads together" in step["tactic"]


@pytest.mark.parametrize(("splits", "wide"), [(1, False), (2, True)])
def test_heads_together_at_any_number_of_queries(splits, wide, kernel_target, tactic_order):
    tactic_order(lambda tactics: [AttentionTactic(32, 32, splits, heads=3, stages=2)])
    sizes = [(23, 75), (1, 40)]
    feeds = [
        attention_feed(2, n, m, heads=6, key_heads=2, mask=left_padded(n, m)) for n, m in sizes
    ]
    proto = grouped_model(REPEATS["expand"])
    check(proto, *feeds, target=kernel_target, precision="fp16", force_64bit_indices=wide)


def test_heads_together_compile(tactic_order):
    tactic_order(lambda tactics: [AttentionTactic(16, 64, 4, heads=3, stages=2)])
    engine = glassrt.build(grouped_model(REPEATS["expand"]), "fp16", target="sm_90", opt_level=0)
    assert "split 4, 3 heads together" in engine.describe()["steps"][-1]["tactic"]


UNFUSED = {
    'mul "gate" is neither a constant scale nor a mask': f"[gate] z = Mul(a, mask) {MIX}",
    'softmax "softmax" gives weights that something else reads too': """[softmax] p = Softmax(a)
        h = MatMul(p, v) most = ReduceMax(p) y = Add(h, most)""",
    'add "masking" gives scores that something else reads too': """[masking] z = Add(a, mask)
        p = Softmax(z) h = MatMul(p, v) most = ReduceMax(z) y = Add(h, most)""",
    'softmax "softmax" does not run along the keys': """[softmax] p = Softmax<axis=2>(a)
        y = MatMul(p, v)""",
    'mul "heads" is no scale': "p = Softmax(a) [heads] w = Mul(p, mask) y = MatMul(w, v)",
    'matmul "mix" has heads of width 264': """p = Softmax(a) wide = Tile(v, eleven)
        [mix] y = MatMul(p, wide)""",
}


def reasons(proto, target):
    steps = glassrt.build(proto, target=target).describe()["steps"]
    found = [(s["name"], x) for s in steps for x in s["fusion_stopped"] if "attention is not" in x]
    assert all("softmax" in name for name, _ in found)
    return [reason for _, reason in found]


@pytest.mark.parametrize("target", ["cpu", "emulator"])
@pytest.mark.parametrize("reason", UNFUSED)
def test_an_unfused_attention_says_why(reason, target):
    inputs, eleven = "float[b, 1, n, m] mask", np.array([1, 1, 1, 11])
    (found,) = reasons(
        attention_model(f"{PRODUCT} {UNFUSED[reason]}", inputs, eleven=eleven), target
    )
    assert found.startswith(f"attention is not fused: {reason}")


def test_an_unfused_attention_operator_says_why():
    body = "[layer] h, , , scores = Attention(q, k, v) most = ReduceMax(scores) y = Add(h, most)"
    (found,) = reasons(attention_model(body, opset=23), "cpu")
    assert '"layer"' in found and found.endswith("has its scores as an output")


def test_a_softmax_between_layers_is_no_attention():
    body = "s = MatMul(q, w) p = Softmax<axis=1>(s) y = MatMul(p, w)"
    assert not reasons(attention_model(body, w=normal(24, 24)), "cpu")
