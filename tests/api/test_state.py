"""State that a context keeps, against ONNX Runtime with the state carried by hand."""

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.frontend.state_names import state_pairs
from tests.support.command_line import glassrt_command
from tests.support.group_query import attention_feed, attention_model, decoder_feed, genai_decoder
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, model, normal, step_titles
from tests.support.stateful_models import (
    HEADS,
    HIDDEN,
    SPELLINGS,
    WIDTH,
    Reference,
    decoder,
    decoder_reference,
    decoder_shapes,
    scattering_decoder,
    tokens,
)
from zoo import zoo


def build(proto, target, precision="fp32", state="auto", **options):
    return glassrt.build(proto, precision, target=target, opt_level=0, state=state, **options)


def follow(context, reference, feeds, precision="fp32"):
    for feed in feeds:
        assert_matches(context.run(feed), reference.run(feed), TOLERANCE[precision])
    state = {name: x.astype(reference.state[name].dtype) for name, x in context.state.items()}
    assert_matches(state, reference.state, TOLERANCE[precision])


def conversation(batch, *counts, start=0):
    return [tokens(batch, n, start + end) for n, end in zip(counts, np.cumsum(counts))]


def in_place(engine):
    return [entry["in_place"] for entry in engine.describe()["state"]]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_cache_grows_in_place_from_the_prompt_on(target, spelling):
    proto = decoder(spelling)
    engine = build(proto, target, shapes=decoder_shapes(12, spelling))
    assert [x.name for x in (*engine.inputs, *engine.outputs)] == ["ids", "mask", "logits"]
    assert all(in_place(engine))
    context = engine.context()
    follow(context, decoder_reference(proto, engine, 2), conversation(2, 4, 1, 1, 3))
    context.reset_state()
    assert context.state == {}
    follow(context, decoder_reference(proto, engine, 1), conversation(1, 2, 1))


def test_the_projection_writes_the_new_rows_in_half_precision(target):
    proto = decoder()
    engine = build(proto, target, "fp16", shapes=decoder_shapes(12))
    assert [entry["dtype"] for entry in engine.describe()["state"]] == ["float16"] * 2
    (writer,) = (title for title in step_titles(engine) if "write_rows" in title)
    assert "matmul" in writer and not any("concat" in title for title in step_titles(engine))
    follow(engine.context(), decoder_reference(proto, engine, 2), conversation(2, 4, 1), "fp16")


def test_io_dtypes_choose_the_type_of_a_pair(target):
    proto = decoder()
    engine = build(proto, target, io_dtypes={"past_key": "fp16", "present_value": "fp16"})
    assert [entry["dtype"] for entry in engine.describe()["state"]] == ["float16"] * 2
    assert all(in_place(engine))
    follow(engine.context(), decoder_reference(proto, engine, 2), conversation(2, 4, 1), "fp16")


@pytest.mark.parametrize("name", ["past + tokens", "past + 1", "?"])
def test_the_mask_follows_the_state_whatever_its_size_is_called(name):
    proto = decoder(mask_length=name)
    engine = build(proto, "cpu")
    assert str(engine.inputs[1].shape[1]) == "past + tokens"
    follow(engine.context(), decoder_reference(proto, engine, 2), conversation(2, 4, 1, 2))


def test_a_run_that_fails_leaves_the_state_as_it_was(target):
    proto = decoder()
    engine = build(proto, target, shapes=decoder_shapes(6))
    context, reference = engine.context(), decoder_reference(proto, engine, 2)
    follow(context, reference, conversation(2, 4))
    failures = {
        'full: "past_key" has the length 4, and this run would make that 7': tokens(2, 3, 7),
        r'"mask" has shape \[2, 4\], but the state\'s length is 4': tokens(2, 1, 4),
        r"has the shape \[2, 2, n, 16\], but these inputs need \[1, 2, n, 16\]": tokens(1, 1, 5),
        "out of range": tokens(2, 1, 5) | {"ids": np.full((2, 1), 99)},
        '"past_key" is state': tokens(2, 1, 5) | reference.state | {"past_value": None},
    }
    for message, feed in failures.items():
        with pytest.raises(glassrt.InputError, match=message):
            context.run({name: x for name, x in feed.items() if x is not None})
    follow(context, reference, conversation(2, 2, start=4))


def test_with_no_profile_the_room_grows(target, monkeypatch):
    monkeypatch.setattr("glassrt.compiler.frontend.state_shapes._first_room", lambda after: 4)
    proto = decoder()
    engine = build(proto, target)
    follow(engine.context(), decoder_reference(proto, engine, 2), conversation(2, 3, 1, 1, 7))


def test_an_overflow_widens_the_cache_and_keeps_its_rows(target):
    table = normal(11, HIDDEN)
    table[10] *= 3000
    proto = decoder(table=table, wv=normal(HIDDEN, HIDDEN, scale=20), wq=np.zeros((32, 32), "f"))
    engine = build(proto, target, "fp16", shapes=decoder_shapes(8))
    context, reference = engine.context(), decoder_reference(proto, engine, 1)
    follow(context, reference, [tokens(1, 2, 2) | {"ids": np.array([[1, 2]])}], "fp16")
    with pytest.warns(glassrt.GlassWarning, match="FP32"):
        follow(context, reference, [tokens(1, 1, 3) | {"ids": np.array([[10]])}], "fp16")
    assert context.state["past_value"].dtype == np.float32


def scatter_feed(at, count):
    at = np.array(at)
    ids = tokens(len(at), count, int(at.sum()) + count)["ids"]
    return {"ids": ids, "at": at, "lengths": np.minimum(at + count, 8)}


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_each_sequence_is_scattered_at_its_own_position(target, mode):
    proto = scattering_decoder(mode=mode)
    engine = build(proto, target)
    assert all(in_place(engine))
    zeros = np.zeros((2, HEADS, 8, WIDTH), np.float32)
    context = engine.context()
    reference = Reference(proto, engine.state, **dict.fromkeys(engine.state, zeros))
    follow(context, reference, [scatter_feed([0, 0], 4), scatter_feed([4, 2], 2)])
    if mode == "circular":
        follow(context, reference, [scatter_feed([7, 4], 2)])
        return
    with pytest.raises(glassrt.InputError, match="does not fit the cache"):
        context.run(scatter_feed([1, 7], 2))
    follow(context, reference, [scatter_feed([6, 4], 2)])


def test_group_query_attention_grows_in_place_with_rows_of_different_lengths(target):
    proto = genai_decoder()
    engine = build(proto, target)
    assert all(in_place(engine)) and not engine.shape_inputs
    titles, tensors = step_titles(engine), engine.describe()["tensors"]
    writers = [n for x in tensors if x["name"] in engine.state for n in x["written_by"]]
    assert len(set(writers)) == 2 and all("matmul" in titles[n] for n in writers)
    first = decoder_feed(5, 0, batch=2)
    reference = Reference(proto, engine.state, **{name: first[name] for name in engine.state})
    context = engine.context()
    for count, total in ((5, 5), (1, 6), (1, 7)):
        mask = (np.arange(total) < [[total], [total - 2]]).astype(np.int64)
        feed = {"input_ids": tokens(2, count, total)["ids"], "attention_mask": mask}
        assert_matches(context.run(feed), reference.run(feed))


@pytest.mark.parametrize("past", [0, 8], ids=["growing", "fixed"])
def test_the_host_does_not_read_a_total_length_that_is_an_input(target, past):
    proto = attention_model(attention_feed(3, past, [3]))
    shapes = {"past_*": (1, 2, past, 16)} if past else {}
    engine = build(proto, target, shapes=shapes)
    assert all(in_place(engine)) and not engine.shape_inputs
    zeros = np.zeros((1, 2, past, 16), np.float32)
    reference = Reference(proto, engine.state, **dict.fromkeys(engine.state, zeros))
    without = dict.fromkeys(engine.state)
    feeds = [attention_feed(n, 0, [total], **without) for n, total in ((3, 3), (1, 4), (2, 6))]
    follow(engine.context(), reference, feeds)


def test_the_commands_take_state(tmp_path):
    onnx.save(decoder(), path := tmp_path / "decoder.onnx")
    flags = "--state", "auto", "--shape", "past_*=1x2x0x16:1x2x4x16:1x2x9x16", "--target", "cpu"
    flags += "--shape", "ids=1x1:1x2:1x4"
    built = glassrt_command("build", path, "-o", tmp_path / "decoder.engine", *flags)
    assert "A context keeps 2 tensors as state" in built.out
    timed = glassrt_command("bench", tmp_path / "decoder.engine", "--runs", "12", "--json").json
    assert timed["shapes"] == {"ids": [1, 2], "mask": [1, 6]}
    (logits,) = glassrt_command("run", path, "--random", "--json", *flags).json["outputs"]
    assert logits["shape"] == [1, 2, 11]
    refused = glassrt_command("exec", f"--loadEngine={tmp_path / 'decoder.engine'}")
    assert refused.status == 1 and "built with state" in refused.err


@pytest.mark.parametrize("host", ["cpu", "emulator"])
def test_one_array_can_be_both_an_input_and_its_output(host):
    proto = scattering_decoder()
    engine = build(proto, host)
    own = {name: normal(2, HEADS, 8, WIDTH, seed=len(name)) for name in engine.state}
    reference = Reference(proto, engine.state, **{name: x.copy() for name, x in own.items()})
    feed, logits = scatter_feed([4, 2], 1), np.empty((2, 1, 11), np.float32)
    outputs = {"logits": logits} | {engine.state[name]: x for name, x in own.items()}
    engine.context().enqueue(feed | own, outputs)
    assert_matches({"logits": logits}, reference.run(feed))
    assert_matches(own, reference.state)
    with pytest.raises(glassrt.InputError, match="must be one array"):
        engine.context().bind(feed | own, outputs | {"key_cache_out": own["key_cache"].copy()})


STREAMING = model(
    """(float[time,batch,4] x, float[1,batch,8] h0, float[1,batch,8] c0,
        float[seen,batch,4] cached_frames, int64[1] frames) => (y, before, hn, cn,
        new_cached_frames, new_frames) {
        y, hn, cn = LSTM<hidden_size=8>(x, w, r, "", "", h0, c0)
        before = Identity(h0)
        joined = Concat<axis=0>(cached_frames, x)
        new_cached_frames = Slice(joined, last, end, axis)
        time = Shape<end=1>(x)  new_frames = Add(frames, time) }""",
    w=normal(1, 32, 4),
    r=normal(1, 32, 8, scale=0.3),
    last=np.array([-5]),
    end=np.array([1 << 62]),
    axis=np.array([0]),
)


def test_a_streaming_model_keeps_its_recurrent_state_a_window_and_a_count(target):
    engine = build(STREAMING, target)
    assert list(engine.state) == ["h0", "c0", "cached_frames", "frames"]
    zeros = np.zeros((1, 2, 8), np.float32)
    initial = {"cached_frames": np.zeros((0, 2, 4), np.float32), "frames": np.array([0])}
    reference = Reference(STREAMING, engine.state, h0=zeros, c0=zeros, **initial)
    follow(engine.context(), reference, [{"x": normal(n, 2, 4)} for n in (3, 1, 4)])


def test_tensors_that_swap_places_get_each_others_old_values(target):
    proto = model(
        "(float[3] x, float[3] a, float[3] b) => (p, q) { p = Identity(b) q = Add(a, x) }"
    )
    pairs, zeros = {"a": "p", "b": "q"}, np.zeros(3, np.float32)
    feeds = [{"x": normal(3, seed=seed)} for seed in range(3)]
    context = build(proto, target, state=pairs).context()
    follow(context, Reference(proto, pairs, a=zeros, b=zeros), feeds)


def test_a_merged_decoder_keeps_the_cache_that_it_does_not_return(target):
    proto = model(
        """(float[batch,n,4] x, float[batch,frames,4] audio, bool[1] use_cache,
            float[batch,past,4] past_self, float[batch,kept,4] past_cross)
            => (y, present_self, present_cross) {
            y, present_self, present_cross = If(use_cache) <
            then_branch = a () => (float[] y1, float[] s1, float[] c1) {
                s1 = Concat<axis=1>(past_self, x)  c1 = Identity(none)
                both1 = Concat<axis=1>(s1, past_cross)  y1 = ReduceSum(both1, one) },
            else_branch = b () => (float[] y2, float[] s2, float[] c2) {
                s2 = Identity(x)  c2 = Tanh(audio)
                both2 = Concat<axis=1>(s2, c2)  y2 = ReduceSum(both2, one) }> }""",
        none=np.zeros((0, 1, 4), np.float32),
        one=np.array([1]),
    )
    shapes = {"past_*": ((2, 0, 4), (2, 2, 4), (2, 6, 4)), "x": ((2, 1, 4), (2, 1, 4), (2, 4, 4))}
    context = build(proto, target, shapes=shapes).context()
    audio, seen = normal(2, 5, 4), []
    for step, count in enumerate((2, 1, 3)):
        seen.append(normal(2, count, 4))
        feed = {"x": seen[-1], "audio": audio * (step == 0), "use_cache": np.array([step > 0])}
        wanted = np.concatenate([*seen, np.tanh(audio)], 1).sum(1, keepdims=True)
        assert_matches(context.run(feed), {"y": wanted})
    with pytest.raises(glassrt.InputError, match='"past_self" is full'):
        context.run(feed)
    assert_matches(context.state, {"past_self": np.hstack(seen), "past_cross": np.tanh(audio)})


def test_state_moves_between_contexts_and_survives_timing_saving_and_debugging(target):
    proto = decoder()
    built = build(proto, target, shapes=decoder_shapes(12))
    engine = glassrt.load(built.serialize(), target=target)
    first, reference = engine.context(), decoder_reference(proto, engine, 2)
    follow(first, reference, conversation(2, 4))
    assert len(first.time(tokens(2, 1, 5), runs=2)) == 2
    second = engine.context(debug=True)
    second.reset_state(first.state)
    follow(second, reference, conversation(2, 1, 1, start=4))
    assert first.state["past_key"].shape[2] == 4
    with pytest.raises(glassrt.InputError, match="must be as long as the tensors that grow"):
        first.reset_state(second.state | {"past_value": first.state["past_value"]})
    with pytest.raises(glassrt.GlassError, match=r"use context\(\).run"):
        engine.run(tokens(2, 1, 1))


def test_compare_and_samples_start_from_the_first_state():
    feed = tokens(2, 4, 4)
    engine = build(decoder(), "cpu", "fp16", samples=[feed])
    comparison = glassrt.compare(engine, feed)
    assert comparison.passed
    assert list(comparison.errors) == ["logits", "present_key", "present_value"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.3.decoder.value", "present.3.decoder.value"),
        ("past_key_self_1", "present_key_self_1"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("in_n_layer_self_k_cache", "out_n_layer_self_k_cache"),
        ("cache_last_channel_len", "cache_last_channel_next_len"),
        ("att_cache", "r_att_cache"),
        ("input_states_1", "output_states_1"),
        ("state", "stateN"),
        ("h", "new_h"),
    ],
)
def test_the_exporters_names_are_paired(old, new):
    inputs = [
        "input",
        "input_ids",
        "hidden_states",
        "key_self_1",
        old,
        "past_key_values.9.encoder.key",
    ]
    outputs = ["output", "output_ids", "hidden_states_out", new]
    assert state_pairs("auto", inputs, outputs) == {old: new}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "yes"}, "'auto' or a dict"),
        ({"state": {"past_key": "present"}}, 'names the output "present"'),
        ({"state": {"past_key": "logits"}}, '"logits" is'),
        ({"shapes": {"past_*": (1, HEADS, 5, WIDTH), "ids": (1, 1)}}, "give it a range"),
        ({"memory_limit": "1GiB"}, "needs a range of shapes"),
    ],
)
def test_state_that_cannot_work_is_refused(options, message):
    with pytest.raises(glassrt.BuildError, match=message):
        build(decoder(), "cpu", **options)


@pytest.mark.parametrize("name", ["llama-3.2-1b-small", thorough("gpt2")])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_zoos_decoders_match_onnx_runtime_step_by_step(name, place):
    proto, feed = zoo.make(name), zoo.inputs(name, batch=2, sequence=12, past=0)
    engine = build(proto, place)
    assert all(in_place(engine))
    reference = Reference(proto, engine.state, **{name: feed[name] for name in engine.state})
    feeds = [
        {
            "input_ids": feed["input_ids"][:, start:end],
            "attention_mask": feed["attention_mask"][:, :end],
            "position_ids": feed["position_ids"][:, start:end],
        }
        for start, end in ((0, 9), (9, 10), (10, 11), (11, 12))
    ]
    follow(engine.context(), reference, feeds, "fp32" if name == "gpt2" else "fp16")
