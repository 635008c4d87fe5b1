"""GroupQueryAttention, held against ONNX Runtime attribute by attribute."""

import ml_dtypes
import numpy as np
import pytest

import glassrt
from glassrt.compiler.autotune import autotuner
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from tests.support.group_query import (
    HEADS,
    KEY_HEADS,
    WIDTH,
    attention_feed,
    attention_model,
    decoder_feed,
    genai_decoder,
    rotary_tables,
)
from tests.support.models import TOLERANCE, assert_matches, check, normal, oracle, step_titles

# New tokens, the past's length, and each sequence's length afterwards.
RUNS = [
    (5, 0, [5, 2]),  # a first prompt, one of whose rows is padded
    (1, 5, [6, 3]),  # a token, with a growing past
    (3, 4, [7]),  # a later prompt
    (4, 20, [4, 3]),  # the same three, in a past of a fixed size
    (1, 20, [18, 1]),
    (2, 20, [19]),
]
ROTARY = {"do_rotary": 1}
SINK = {"sink": normal(HEADS, scale=2)}


def packed(tokens, past, lengths):
    query = normal(len(lengths), tokens, (HEADS + 2 * KEY_HEADS) * WIDTH)
    return {"query": query, "key": None, "value": None, **rotary_tables(8)}


def positions(tokens, past, lengths):
    ids = np.random.default_rng(0).integers(40, size=(len(lengths), tokens))
    return {"position_ids": ids, **rotary_tables(8)}


def biased(tokens, past, lengths):
    return {"bias": normal(1, HEADS, tokens, max(lengths)), **SINK}


def quantized(bits, channels):
    def inputs(tokens, past, lengths):
        codes = np.random.default_rng(0).integers(
            256, size=(2, len(lengths), KEY_HEADS, past, WIDTH * bits // 8), dtype=np.uint8
        )
        keys, values = codes.view(np.int8) if bits == 8 else codes
        scale = np.float32(np.linspace(3, 5, channels) / 2**bits)
        scale = scale.reshape(1, KEY_HEADS, 1, WIDTH) if channels > 1 else scale
        return {"past_key": keys, "past_value": values, "k_scale": scale, "v_scale": scale * 2}

    mode = "PER_CHANNEL" if channels > 1 else "PER_TENSOR"
    return {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}, inputs


FORMS = {
    "plain": ({}, {}),
    "packed": (ROTARY, packed),
    "interleaved": (ROTARY | {"rotary_interleaved": 1}, rotary_tables(8)),
    "position ids": (ROTARY, positions),
    "window": ({"local_window_size": 2, "scale": 0.4, "softcap": 1.5}, SINK),
    "smooth": ({"smooth_softmax": 1}, {}),
    "not causal": ({"causal": 0}, {}),
    "bias": ({"local_window_size": 3}, biased),
    "scores": ({"qk_output": 1, "softcap": 2.0, "local_window_size": 3}, biased),
    "weights": ({"qk_output": 2}, SINK),
    "int8": quantized(8, 1),
    "int8 channels": quantized(8, KEY_HEADS * WIDTH),
    "int4": quantized(4, 1),
    "int4 channels": quantized(4, KEY_HEADS * WIDTH),
}
_ALWAYS_WITH_KERNELS = ("packed", "window", "bias")


def feeds_for(inputs, runs=RUNS):
    return [attention_feed(*run, **(inputs(*run) if callable(inputs) else inputs)) for run in runs]


def check_form(form, runs, target):
    attributes, inputs = FORMS[form]
    feeds = feeds_for(inputs, runs)
    proto = attention_model(feeds[0], **attributes)
    engine, expected_for = glassrt.build(proto, "fp32", target=target, opt_level=0), oracle(proto)
    for feed in feeds:
        got, expected = engine.run(feed), expected_for(feed)
        # ONNX Runtime's own kernels disagree about the window of a query that is padding.
        if "local_window_size" in attributes:
            real = np.arange(feed["query"].shape[1]) <= feed["seqlens_k"][:, None]
            for outputs in (got, expected):
                for name in outputs.keys() & {"y", "scores"}:
                    outputs[name] = np.moveaxis(outputs[name], -2, 1)[real]
        assert_matches(got, expected)


@pytest.mark.parametrize("form", FORMS)
def test_each_attribute(form):
    check_form(form, RUNS, "cpu")


@pytest.mark.parametrize(
    "form",
    [
        x if x in _ALWAYS_WITH_KERNELS else pytest.param(x, marks=pytest.mark.thorough)
        for x in FORMS
    ],
)
def test_each_attribute_in_kernels(form, kernel_target):
    check_form(form, [RUNS[0], RUNS[2], RUNS[4]], kernel_target)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_part_of_each_head_turns_in_fp16(interleaved):
    tables = rotary_tables(8, dtype=np.float16)
    feeds = [attention_feed(*run, dtype=np.float16, **tables) for run in RUNS[1:3]]
    for feed in feeds:  # one head of 32
        for name in ("past_key", "past_value"):
            feed[name] = feed[name].reshape(len(feed[name]), 1, -1, 2 * WIDTH)
    heads = {"num_heads": 2, "kv_num_heads": 1, "rotary_interleaved": interleaved}
    check(attention_model(feeds[0], **ROTARY, **heads), *feeds, target="cpu", precision="fp16")


def test_without_a_past(target):
    feed = attention_feed(4, 0, [4, 2], past_key=None, past_value=None, **rotary_tables(8))
    check(attention_model(feed, **ROTARY), feed, target=target)


def test_without_new_keys_it_reads_another_layers_cache(target):
    def inputs(tokens, past, lengths):
        nothing = normal(len(lengths), 0, KEY_HEADS * WIDTH)
        return {"key": nothing, "value": nothing, **rotary_tables(8)}

    feeds = feeds_for(inputs, [(3, 3, [3, 2]), (1, 6, [6, 4])])
    check(attention_model(feeds[0], **ROTARY), *feeds, target=target)


def test_padded_chunks(target):
    valid = np.int32([2, 0, 3])
    feed = attention_feed(3, 9, [6, 2, 3], query_seqlens=valid, **rotary_tables(8))
    proto = attention_model(feed, **ROTARY, local_window_size=4)
    got, expected = glassrt.build(proto, "fp32", target=target).run(feed), oracle(proto)(feed)
    for outputs in (got, expected):  # the padding's results are unspecified
        outputs["y"] = outputs["y"][np.arange(3) < valid[:, None]]
    assert_matches(got, expected)


@pytest.mark.parametrize("capacity", [3, pytest.param(5, marks=pytest.mark.thorough)])
def test_a_sliding_cache(capacity, target):
    runs = [(2, capacity, [2]), (1, capacity, [6, 3, 8, 10]), (7, capacity, [13])]
    feeds = feeds_for(lambda *run: biased(*run) | rotary_tables(8), runs)
    proto = attention_model(feeds[0], **ROTARY, local_window_size=3, sliding_window_cache=1)
    engine, expected_for = glassrt.build(proto, "fp32", target=target), oracle(proto)
    for feed in feeds:
        got, expected = engine.run(feed), expected_for(feed)
        total, at_once = feed["seqlens_k"] + 1, capacity - 2
        resident = total - at_once * np.ceil((total - capacity).clip(0) / at_once)
        kept = np.arange(capacity)[:, None] < resident.reshape(-1, 1, 1, 1)
        for outputs in (got, expected):  # the other rows are unspecified
            for name in ("present_key", "present_value"):
                outputs[name] = np.where(kept, outputs[name], 0)
        assert_matches(got, expected)


def test_norms_of_queries_and_keys():
    """ONNX Runtime has them only on a GPU, so it gets heads that NumPy has normalized."""
    plain = attention_feed(3, 4, [7], **rotary_tables(8))
    feed = plain | {"q_norm": normal(WIDTH), "k_norm": normal(WIDTH, seed=1)}
    for name, epsilon in (("query", 0.5), ("key", 0.1)):
        heads = plain[name].reshape(-1, WIDTH)
        heads = heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon)
        plain[name] = (heads * feed[f"{name[0]}_norm"]).reshape(plain[name].shape)
    proto = attention_model(feed, **ROTARY, qk_norm_epsilon=0.5, k_norm_epsilon=0.1)
    got = glassrt.build(proto, "fp32", target="cpu").run(feed)
    assert_matches(got, oracle(attention_model(plain, **ROTARY))(plain))


def test_a_cache_in_float8(target):
    """Likewise, it gets keys and values that NumPy has rounded."""
    float8, scale = ml_dtypes.float8_e4m3fn, np.float32([0.25])
    given = attention_feed(2, 4, [6])
    codes = {x: (given[x] / scale).astype(float8) for x in given if x.endswith(("key", "value"))}
    plain = given | {name: x.astype(np.float32) * scale for name, x in codes.items()}
    feed = given | {x: codes[x] for x in ("past_key", "past_value")}
    feed |= {"k_scale": scale, "v_scale": scale}
    got = glassrt.build(attention_model(feed, **quantized(8, 1)[0]), "fp32", target=target).run(
        feed
    )
    got |= {x: got[x].astype(np.float32) * scale for x in ("present_key", "present_value")}
    assert_matches(got, oracle(attention_model(plain))(plain))


@pytest.mark.parametrize("length", [0, 7])
def test_a_length_that_the_cache_cannot_hold(length, target):
    feed = attention_feed(1, 6, [length], total=np.array(6, np.int32))
    with pytest.raises(glassrt.InputError, match="seqlens_k"):
        glassrt.build(attention_model(feed), "fp32", target=target).run(feed)


@pytest.mark.parametrize(
    ("attributes", "inputs", "cause"),
    [
        ({}, {"value": None}, "key and value"),
        ({"kv_num_heads": 3}, {}, "not a multiple"),
        (ROTARY, {}, "cos_cache"),
        ({"causal": 0, "local_window_size": 2}, {}, "causal"),
        ({"sliding_window_cache": 1}, {}, "local_window_size"),
        ({"k_quant_type": "PER_TENSOR"}, {}, "k_scale"),
    ],
)
def test_a_bad_node_names_its_fault(attributes, inputs, cause):
    proto = attention_model(attention_feed(1, 2, [3], **inputs), **attributes)
    with pytest.raises(glassrt.ModelError, match=cause):
        glassrt.build(proto, "fp32", target="cpu")


def test_a_decoders_layers_share_their_checks_and_fuse_their_rotations(target):
    engine = check(genai_decoder(), decoder_feed(5, 0), decoder_feed(1, 5), target=target)
    titles = step_titles(engine)
    assert sum("check" in title for title in titles) == 1
    assert sum("attention" in title for title in titles) == 2
    turning = [title for title in titles if "concat" in title]
    assert len(turning) == 2 and all("matmul" in title for title in turning)


def test_sinks_count_once_where_many_programs_share_the_keys(kernel_target, tactic_order):
    tactic_order(lambda tactics: [AttentionTactic(16, 16, splits=11, heads=2, warps=1)])
    feed = attention_feed(1, 200, [190], **SINK)
    engine = check(attention_model(feed), feed, target=kernel_target)
    assert "split 11" in engine.describe()["steps"][-1]["tactic"]


def test_one_token_fills_the_gpu_after_any_past(monkeypatch):
    monkeypatch.setattr(autotuner, "EMULATED_HARDWARE", Hardware.typical(90))
    feed = attention_feed(1, 1, [1], np.float16)
    shapes = {
        x: [(1, n, feed[x].shape[2]) for n in (1, 512, 512)] for x in ("query", "key", "value")
    }
    shapes["past_*"] = [(1, KEY_HEADS, n, WIDTH) for n in (0, 512, 32768)]
    shapes["seqlens_k"] = (1,)
    plan = glassrt.build(attention_model(feed), "fp16", shapes, "emulator")._programs.general.plan
    (step,) = (step for step in plan.steps if "attention" in step.name)
    for past, splits in ((2047, 8), (32767, 32)):
        sizes = plan.signature.typical_sizes() | {"tokens": 1, "past": past}
        assert f"split {splits}, 2 heads together" in step.variant_for(sizes).tactic


def test_a_cache_of_8_bits_is_kept_and_read_as_it_is(target):
    attributes, inputs = FORMS["int8 channels"]
    (feed,) = feeds_for(inputs, [(1, 20, [21])])
    proto = attention_model(feed, **attributes)
    state = {"past_key": "present_key", "past_value": "present_value"}
    engine = glassrt.build(proto, "fp16", target=target, state=state, opt_level=0)
    context = engine.context()
    context.reset_state({name: feed[name] for name in state})
    got = context.run({spec.name: feed[spec.name] for spec in engine.inputs})
    assert_matches(got, {"y": oracle(proto)(feed)["y"]}, TOLERANCE["fp16"])
    assert [title for title in step_titles(engine) if "dequantize" in title] == [
        "dequantize+attention"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["packed", "window", "bias", "int8 channels"])
def test_a_prompt_and_a_token_compile(form):
    attributes, inputs = FORMS[form]
    feeds = feeds_for(inputs, [(1, 0, [1]), (1024, 1024, [2048])])
    shapes = {x: [feeds[n][x].shape for n in (0, 1, 1)] for x in feeds[0]}
    engine = glassrt.build(attention_model(feeds[1], **attributes), "fp16", shapes, "sm_90")
    assert not any(step["tried"] for step in engine.describe()["steps"])  # so none has failed
