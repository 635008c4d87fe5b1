"""Attention skips the keys that its mask hides, and gives what ONNX Runtime gives."""

import dataclasses

import numpy as np
import pytest

import glassrt
from glassrt.compiler.codegen.renderer import Spelling
from glassrt.compiler.codegen.triton.renderer import TritonRenderer
from glassrt.compiler.passes import attention_spans
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from tests.support.marks import thorough
from tests.support.masked_attention import (
    KINDS,
    LOWEST,
    MIX,
    POSITIONS,
    PRODUCT,
    attention_feed,
    attention_model,
    visible,
)
from tests.support.models import (
    TOLERANCE,
    assert_matches,
    check,
    model,
    normal,
    oracle,
    step_titles,
)

ADDED = attention_model(f"{PRODUCT} z = Add(a, mask) {MIX}", "float[b, 1, n, m] mask")
PADDED_DECODER = f"""{POSITIONS} causal = LessOrEqual(key, query)
    real = Cast<to=9>(padding) row = Unsqueeze(real, axes12) seen = And(causal, row)
    mask = Where(seen, zero, lowest) {PRODUCT} first = Add(a, mask) w = Softmax(first)
    h = MatMul(w, v) s2 = MatMul(h, t) z = Add(s2, mask) {MIX}"""


def added(seen, fill):
    return np.where(seen, 0, fill).astype(np.float32)


def sources(engine):
    return "".join(kernel["source"] for kernel in engine.describe()["kernels"])


def skips(engine):
    return "inner_trip" in sources(engine)


def emulated(proto, **options):
    return glassrt.build(proto, "fp16", target="emulator", **options)


def profile(queries, keys, **more):
    """From one token up to these lengths."""
    lengths = {"q": queries, "k": keys, "v": keys}
    shapes = {
        name: [(2, 2, n, 24) for n in (1, min(128, most), most)] for name, most in lengths.items()
    }
    return {name: tuple(three) for name, three in (shapes | more).items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask(kind, target):
    feeds = [
        attention_feed(2, n, m, mask=added(visible(kind, n, m), fill))
        for n, m, fill in [(131, 203, LOWEST), (70, 70, -np.inf), (1, 150, -1e9)]
    ]
    engine = check(ADDED, *feeds, target=target)
    assert ["reduce_max" in title for title in step_titles(engine)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "splits", "wide"),
    [
        ("left padding", 1, True),
        ("window", 3, False),
        ("empty rows", 2, True),
        thorough("holes", 3, False),
    ],
)
def test_filled_masks_and_split_keys(kind, splits, wide, kernel_target, tactic_order):
    tactic_order(lambda tactics: [AttentionTactic(32, 32, splits, stages=2)])
    proto = attention_model(f"{PRODUCT} z = Where(seen, a, lowest) {MIX}", "bool[b,1,n,m] seen")
    feed = attention_feed(2, 45, 101, seen=visible(kind, 45, 101))
    engine = check(proto, feed, target=kernel_target, precision="fp16", force_64bit_indices=wide)
    assert skips(engine)
    assert engine.run(feed)["y"].tobytes() == engine.run(feed)["y"].tobytes()


def test_a_key_is_hidden_only_relative_to_its_row(target):
    mask = added(visible("causal", 40, 150), LOWEST)
    rows = mask[0, 0]
    rows[0], rows[1], rows[2] = LOWEST, -65504, -np.inf
    rows[3, :100], rows[3, 100:] = -np.inf, LOWEST
    rows[4, 140], rows[5, 140] = np.nan, np.inf
    rows[6, 149] = 1e9
    rows[7] = normal(150) * 3
    rows[8, :20] = -2
    feed = attention_feed(2, 40, 150, mask=mask)
    expected = oracle(ADDED)(feed)["y"]
    expected[0, :, [2, 4, 5]] = np.nan
    got = glassrt.build(ADDED, target=target, opt_level=0).run(feed)["y"]
    np.testing.assert_allclose(got, expected, atol=2e-3)


def test_large_scores_outweigh_a_mask_of_ten_thousand(target):
    feed = attention_feed(2, 20, 150, mask=added(visible("right padding", 20, 150), -1e4))
    feed["q"], feed["k"][:, :, 140] = abs(feed["q"]), 1e4
    check(ADDED, feed, target=target)


@pytest.mark.parametrize("splits", [1, 2])
def test_hidden_blocks_are_not_read(splits, kernel_target, tactic_order):
    """A weight of 0 times a value of NaN would be NaN."""
    tactic_order(lambda tactics: [AttentionTactic(32, 32, splits, stages=2)])
    feed = attention_feed(2, 64, 320, mask=added(visible("window", 64, 320), LOWEST))
    expected = oracle(ADDED)(feed)["y"][:, :, :32]
    for name in "kv":  # the first 32 queries see keys 187 to 289
        feed[name][:, :, :160] = np.nan
    feed["v"][0, :, 288:] = np.nan
    engine = glassrt.build(ADDED, "fp16", target=kernel_target, opt_level=0)
    got = engine.run(feed)["y"]
    assert np.isnan(got[0, :, 32:]).all()
    assert_matches({"y": got[:, :, :32]}, {"y": expected}, TOLERANCE["fp16"])


def with_spans_changed(monkeypatch, change):
    original = attention_spans._of_masks
    monkeypatch.setattr(attention_spans, "_of_masks", lambda *a: change(original(*a)))


def test_plain_rows_do_not_read_the_mask(target, monkeypatch):
    with_spans_changed(monkeypatch, lambda s: dataclasses.replace(s, plain=s.first >= 0))
    seen = visible("window", 70, 150)
    feed = attention_feed(2, 70, 150, mask=added(seen, LOWEST))
    expected = oracle(ADDED)(feed)
    feed["mask"] += normal(*seen.shape)
    assert_matches(glassrt.build(ADDED, target=target, opt_level=0).run(feed), expected)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("far", [1000, 2**31 - 200])
def test_spans_beyond_the_keys_touch_no_memory(
    far, splits, kernel_target, monkeypatch, tactic_order
):
    tactic_order(lambda tactics: [AttentionTactic(32, 32, splits, stages=2)])
    with_spans_changed(
        monkeypatch, lambda s: dataclasses.replace(s, first=s.first - far, end=s.end + far)
    )
    mask = added(visible("holes", 37, 75), -np.inf)
    mask[0] = 0
    check(ADDED, attention_feed(2, 37, 75, mask=mask), target=kernel_target)


BY_POSITION = {
    "causal": "seen = LessOrEqual(key, query) mask = Where(seen, zero, minus_inf) z = Add(a, mask)",
    "strictly causal": "seen = Less(key, query) z = Where(seen, a, lowest)",
    "window": """back = Sub(query, key) late = Less(back, i0) old = GreaterOrEqual(back, window)
        hide = Or(late, old) mask = Where(hide, lowest, zero) z = Add(a, mask)""",
    "masked fill": "hide = Greater(key, query) z = Where(hide, minus_inf, a)",
    "PyTorch's is_causal": """size = Concat<axis=0>(qs, ks) all = Expand(one, size)
        seen = Trilu<upper=0>(all) hide = Equal(seen, zero) z = Where(hide, minus_inf, a)""",
    "multiplied": """seen = LessOrEqual(key, query) flag = Cast<to=1>(seen) hide = Sub(one, flag)
        mask = Mul(hide, lowest) z = Add(a, mask)""",
    "triangle": """size = Concat<axis=0>(qs, ks) all = Expand(minus_inf, size)
        mask = Trilu(all, i1) z = Add(a, mask)""",
}


@pytest.mark.parametrize("spelling", BY_POSITION)
def test_masks_from_positions_need_no_launch(spelling, target):
    body = f"{POSITIONS} {PRODUCT} {BY_POSITION[spelling]} {MIX}"
    feeds = [attention_feed(1, n, m) for n, m in [(131, 131), (1, 90), (70, 150), (40, 9)]]
    engine = check(attention_model(body, window=np.int64(50)), *feeds, target=target)
    assert len(step_titles(engine)) == 1
    assert target == "cpu" or skips(engine)


@pytest.mark.parametrize("length", [300, 4096])
def test_the_causal_attribute_leaves_no_mask(length):
    proto = attention_model("y = Attention<is_causal=1>(q, k, v)", opset=23)
    engine = emulated(proto, shapes=dict.fromkeys("qkv", (1, 2, length, 24)))
    assert len(step_titles(engine)) == 1
    assert skips(engine) and "masked_trip" not in sources(engine)
    scores = 2 * length * (length + 1) // 2
    assert engine.describe()["steps"][0]["multiply_adds"] == scores * 2 * 24


@pytest.mark.parametrize("kind", ["window", "holes"])
def test_the_spans_of_a_constant_mask_are_folded(kind, target):
    mask = added(visible(kind, 260, 270)[:1], -1e9)
    proto = attention_model(f"{PRODUCT} z = Add(a, mask) {MIX}", mask=mask)
    feed = attention_feed(1, 260, 270)
    shapes = {name: x.shape for name, x in feed.items()}
    engine = check(proto, feed, target=target, precision="fp16", shapes=shapes)
    assert step_titles(engine) == ["attention"]
    if target != "cpu":
        assert skips(engine) and ("masked_trip" in sources(engine)) == (kind == "holes")


def test_layers_share_one_launch_and_no_mask_is_stored(target):
    proto = attention_model(PADDED_DECODER, "int64[b, m] padding")
    feeds = [
        attention_feed(2, n, m, padding=np.int64(np.arange(m) >= [[0], [first]]))
        for n, m, first in [(75, 75, 40), (1, 76, 40)]
    ]
    engine = check(proto, *feeds, target=target)
    assert ["attention" in title for title in step_titles(engine)] == [False, True, True]
    if target != "cpu":
        assert len(engine.describe()["steps"][0]["writes"]) == 3


@pytest.mark.parametrize(
    ("queries", "keys", "expected"), [(128, 128, False), (1, 4096, False), (512, 512, True)]
)
def test_short_attention_gains_no_launch(queries, keys, expected):
    mask = [(2, 1, min(n, queries), min(n, keys)) for n in (1, 128, 9999)]
    engine = emulated(ADDED, shapes=profile(queries, keys, mask=mask))
    assert skips(engine) == expected
    assert len(step_titles(engine)) == 1 + expected


SLOPES = "far = Cast<to=1>(key) alibi = Mul(slopes, far) b2 = Add(a, alibi)"
PER_HEAD = {
    "added": (f"{SLOPES} z = Add(b2, mask)", True),
    "filled": (f"{SLOPES} seen = Equal(mask, zero) z = Where(seen, b2, lowest)", True),
    "no mask": (f"{SLOPES} z = Identity(b2)", False),
    "a mask for each head": ("b2 = Add(a, own) z = Add(b2, mask)", False),
}


@pytest.mark.parametrize("spelling", PER_HEAD)
def test_a_shared_mask_is_found_in_a_bias_for_each_head(spelling, target):
    body, expected = PER_HEAD[spelling]
    slopes = np.float32([0.5, 0.01]).reshape(2, 1, 1)
    inputs = "float[b, 1, n, m] mask, float[b, 2, n, m] own"
    proto = attention_model(f"{POSITIONS} {PRODUCT} {body} {MIX}", inputs, slopes=slopes)
    seen = visible("left padding", 50, 140)
    own = added(np.concatenate([seen, ~seen], 1), LOWEST)
    feed = attention_feed(2, 50, 140, mask=added(seen, LOWEST), own=own)
    engine = check(proto, feed, target=target)
    assert target == "cpu" or skips(engine) == expected


def test_heads_that_are_merged_with_the_batch(target):
    proto = model(
        f"""(float[6,n,24] q, float[6,m,24] k, float[6,m,24] v, float[2,1,n,m] mask) => (y) {{
            t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  whole = Shape(s)
            tail = Shape<start=1>(s)
            split = Concat<axis=0>(heads, tail)  apart = Reshape(s, split)  a = Add(apart, mask)
            z = Reshape(a, whole) {MIX} }}""",
        heads=np.array([2, 3]),
    )
    feed = {name: x[0] for name, x in attention_feed(1, 40, 140, heads=6).items()}
    engine = check(proto, feed | {"mask": added(visible("window", 40, 140), LOWEST)}, target=target)
    assert target == "cpu" or skips(engine)


def test_no_keys_and_no_queries(target):
    feeds = [attention_feed(2, n, m, mask=normal(2, 1, n, m)) for n, m in [(3, 0), (0, 5)]]
    check(ADDED, *feeds, target=target)


@pytest.mark.parametrize("architecture", ["sm_90", thorough("sm_75")])
def test_skipping_compiles(architecture):
    proto = attention_model(PADDED_DECODER, "int64[b, m] padding")
    assert skips(glassrt.build(proto, "fp16", target=architecture, opt_level=0))


def test_few_keys_do_not_wait_for_their_spans(kernel_target):
    feeds = [
        attention_feed(2, 9, m, mask=added(visible("window", 9, m), LOWEST)) for m in (128, 129)
    ]
    shapes = profile(300, 300, mask=[(2, 1, n, n) for n in (1, 128, 300)])
    engine = check(ADDED, *feeds, target=kernel_target, precision="fp16", shapes=shapes)
    short, *_, long = (variant["tactic"] for variant in engine.describe()["steps"][-1]["variants"])
    assert "all keys" in short and "all keys" not in long


def test_keys_that_the_data_counts(target):
    body = f"""k = Compress<axis=2>(every, wanted) v = Neg(k) {POSITIONS} {PRODUCT}
        seen = LessOrEqual(key, query) row = Compress<axis=0>(own, wanted)
        mask = Where(seen, row, lowest) z = Add(a, mask) {MIX}"""
    inputs = "float[1,2,260,24] q, float[1,2,300,24] every, bool[300] wanted, float[300] own"
    proto = attention_model(body)
    del proto.graph.input[:]
    proto.graph.input.extend(model(f"({inputs}) => (y) {{ y = Neg(q) }}").graph.input)
    feed = {"q": normal(1, 2, 260, 24), "every": normal(1, 2, 300, 24)}
    feed |= {"wanted": normal(300) > -0.2, "own": added(np.arange(300) > 70, LOWEST)}
    engine = check(proto, feed, target=target)
    assert target == "cpu" or skips(engine)


def test_a_comparison_finds_no_fault_in_the_spans(kernel_target, monkeypatch):
    monkeypatch.setitem(TritonRenderer.spellings, "sinh", Spelling("{0} * 1.5"))
    body = f"{PADDED_DECODER.replace('] y =', '] o =')} total = Softmax(o) [last] y = Sinh(total)"
    proto = attention_model(body, "int64[b, m] padding")
    feed = attention_feed(1, 40, 140, padding=np.int64(np.arange(140) >= [[109]]))
    engine = glassrt.build(proto, "fp16", target=kernel_target, opt_level=0)
    culprit = glassrt.compare(engine, feed).culprit
    assert (culprit.cause, culprit.nodes) == ("kernel", ["total", "last"])


def test_a_mask_that_is_looked_up_is_stored_first(target, monkeypatch):
    """As DETR resizes its mask of pixels, which has a hole in each row of a padded image."""
    monkeypatch.setattr(attention_spans, "_LONG", 0)
    proto = model(
        f"""(float[1, 2, 40, 16] q, float[1, 2, 40, 16] k, float[1, 2, 40, 16] v, bool[200] pixels)
            => (y) {{ some = Gather(pixels, picked)  seen = Gather(some, turned)
            mask = Where(seen, zero, lowest)
            {PRODUCT} z = Add(a, mask) {MIX} }}""",
        picked=np.arange(40) ** 2 // 8,
        turned=np.arange(40) * 7 % 40,
        scale=0.25,
        zero=0.0,
        lowest=LOWEST,
    )
    feed = {name: normal(1, 2, 40, 16, seed=ord(name)) for name in "qkv"}
    engine = check(proto, feed | {"pixels": np.arange(200) % 7 < 5}, target=target)
    assert step_titles(engine)[-1] == "attention"
