"""The kernels for sm_90 in CUDA C++. Without such a card they are only compiled."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import glassrt
from glassrt.compiler.autotune import nvrtc
from glassrt.compiler.autotune.digest import majority
from glassrt.compiler.codegen.cuda.renderer import CudaRenderer
from glassrt.compiler.codegen.triton.renderer import TritonRenderer
from glassrt.compiler.lowering import variants
from glassrt.compiler.templates.hopper import attention, matmul, matmul_tactics
from glassrt.compiler.templates.hopper.decoding import HopperDecoding
from glassrt.compiler.templates.hopper.few_rows import HopperFewRows
from glassrt.ir.functions import FUNCTIONS
from glassrt.support import dtypes
from tests.compiler.calibration.test_eight_bit import LOSS, long_fp8_sum, residual_net
from tests.compiler.passes.test_quantize_attention import TYPE_NAMES, on_the_grid_of
from tests.support import hopper_models
from tests.support.hopper_models import ATTENTIONS, PRODUCTS, linear, rounded
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, normal, oracle, relative_error
from tests.support.stateful_models import decoder, decoder_reference, decoder_shapes, tokens

MODELS = PRODUCTS | ATTENTIONS
# Each picks some of a step's Hopper tactics, of which the most split and widest is taken.
SCHEDULES = {
    "cooperative": lambda t: (t.groups, t.pingpong, t.cluster) == (2, False, (2, 1)),
    "ping-pong": lambda t: t.pingpong and (t.blocks, t.cluster) == (2, (1, 2)),
    "three": lambda t: (t.groups, t.cluster) == (3, (1, 1)),
    "large": lambda t: (t.blocks, t.cluster) == (3, (2, 1)),
}


@pytest.fixture
def preferring(monkeypatch):
    """Makes a Hopper tactic the first, at any size, in each step that has one."""
    monkeypatch.setattr(matmul, "_LEAST_WORK", 0)
    monkeypatch.setattr(matmul_tactics, "_STEPS_OF_LARGE_TILE", 0)
    monkeypatch.setattr(matmul, "ranked_tactics", matmul_tactics.ranked_tactics.__wrapped__)
    monkeypatch.setattr(attention, "_LEAST_SCORES", 0)

    def install(schedule):
        def tactics_of(sources, tactics, sizes):
            own = [source for source in sources if getattr(source, "applies", False)]
            own = [
                source for source in own if not isinstance(source, HopperDecoding | HopperFewRows)
            ]
            if own and isinstance(own[0], attention.HopperAttention):
                found = list(own[0].possible_tactics())
                middle = [x for x in found if x.groups < found[-1].groups] or found
                paired = own[0].clustered(found[len(found) // 3])
                choices = found[0], middle[-1], replace(found[-1], persistent=False), paired
                return [dict(zip(SCHEDULES, choices))[schedule], *tactics]
            found = own[0].tactics(sizes) if own else []
            chosen = sorted(filter(SCHEDULES[schedule], found), key=lambda t: (-t.splits, -t.n))
            return [*(chosen or found)[:1], *tactics]

        monkeypatch.setattr(variants, "with_tactics_of", tactics_of)

    return install


def build(proto, feeds, target, precision="fp16"):
    engine = hopper_models.build(proto, feeds, target, precision)
    assert hopper_steps(engine), [step["tactic"] for step in engine.describe()["steps"]]
    return engine


def hopper_steps(engine):
    return [step for step in engine.describe()["steps"] if "Hopper" in step["tactic"]]


def source_of(engine):
    return engine.describe()["kernels"][hopper_steps(engine)[0]["kernel"]]["source"]


def assert_right(engine, proto, feeds, precision="fp16"):
    types = {spec.name: spec.dtype for spec in engine.inputs}
    expected = oracle(proto)
    for feed in feeds:
        given = {name: x.astype(types[name]) for name, x in feed.items()}
        first, second = engine.run(given), engine.run(given)
        assert_matches(first, expected(feed), TOLERANCE[precision] / 4)
        assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(name, schedule, hopper, preferring):
    preferring(schedule)
    proto, feeds = MODELS[name]()
    assert_right(build(proto, feeds, "cuda"), proto, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["long-sum", "conv-moments"])
def test_from_the_last_tile(name, schedule, hopper, preferring, monkeypatch):
    def all_backwards(planned):
        for group in planned.groups:
            group.backwards = True
        return planned

    monkeypatch.setattr("glassrt.compiler.pipeline.alternate_directions", all_backwards)
    test_matches_onnx_runtime(name, schedule, hopper, preferring)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["residual", "conv", "causal"])
def test_bf16(name, hopper, preferring):
    preferring("cooperative")
    proto, feeds = MODELS[name]()
    assert_right(build(proto, feeds, "cuda", "bf16"), proto, feeds, "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits(precision, schedule, hopper, preferring):
    preferring(schedule)
    proto, feeds = residual_net()
    shapes = {"x": feeds[0]["x"].shape}
    engine = glassrt.build(proto, precision, shapes, "cuda", samples=feeds, opt_level=0)
    assert any(precision in step["tactic"] for step in hopper_steps(engine))
    error = relative_error(engine.run(feeds[0])["y"], oracle(proto)(feeds[0])["y"])
    assert error < LOSS[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_long_fp8_sums_are_kept_in_fp32(op, hopper, preferring):
    preferring("cooperative")
    proto, feed, expected = long_fp8_sum(op)
    engine = glassrt.build(proto, "fp8", target="cuda", opt_level=0)
    assert "fp8" in hopper_steps(engine)[0]["tactic"]
    assert_matches(engine.run(feed), expected, 2e-3)


@pytest.mark.gpu
def test_an_overflow_is_noticed(hopper, preferring):
    preferring("cooperative")
    proto = linear(64, 96, "y = LayerNormalization(p, bias)")
    feed = {"x": rounded(200, 64)}
    engine = build(proto, [feed], "cuda")
    feed["x"][131] = 60000
    with pytest.warns(glassrt.GlassWarning, match="FP16"):
        assert_right(engine, proto, [feed])


@pytest.mark.gpu
def test_large_scores_keep_their_digits(hopper, preferring):
    preferring("three")
    proto, (_, feed, _) = ATTENTIONS["width-64"]()
    feed["q"], feed["k"] = feed["q"] * 4096, feed["k"] * 4096
    assert_right(build(proto, [feed], "cuda"), proto, [feed])


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rise", [6, 14, 200, -200])
def test_scores_may_rise_far_above_the_earlier_ones(rise, schedule, hopper, preferring):
    """In some rows only. Earlier peaks serve a rise of 6, and at 200 its weights are infinite."""
    preferring(schedule)
    proto, (feed, *_) = ATTENTIONS["width-64"]()
    feed = {name: x[:, :2].copy() for name, x in feed.items()}
    feed["q"][..., 0], feed["k"][..., 0] = np.arange(397) % 41 == 3, 0
    feed["k"][:, 0, 300:, 0] = 8 * rise
    feed["k"][:, 1, :, 0] = np.arange(534) // 64 * 8 * rise
    assert_right(build(proto, [feed], "cuda"), proto, [feed])


def with_scores_in(precision, name, target):
    proto, (feed, *_) = ATTENTIONS[name]()
    feed = on_the_grid_of(precision, feed)
    options = {"samples": [feed], "node_precisions": {"*": precision}}
    engine = hopper_models.build(proto, [feed], target, **options)
    assert [step["operand_type"] for step in hopper_steps(engine)] == [TYPE_NAMES[precision]]
    return engine, proto, [feed]


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["width-80", "causal", "holes", "shared-keys"])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_scores_in_8_bits(precision, name, schedule, hopper, preferring):
    preferring(schedule)
    assert_right(*with_scores_in(precision, name, "cuda"))


@pytest.mark.parametrize(("precision", "form"), [("int8", "s32.s8.s8"), ("fp8", "f32.e4m3.e4m3")])
def test_scores_in_8_bits_compile(precision, form, preferring):
    preferring("three")
    assert form in source_of(with_scores_in(precision, "causal", "sm_90")[0])


QUICK = (
    "long-sum",
    "odd-columns",
    "lookup",
    "conv-moments",
    "neighbours-rms",
    "rotary-96",
    "holes",
)


@pytest.mark.parametrize("name", [thorough(name, unless=name in QUICK) for name in MODELS])
def test_compiles_and_keeps_a_triton_variant(name, preferring):
    preferring("cooperative" if "long-sum" in name else "ping-pong")
    engine = build(*MODELS[name](), "sm_90")
    for step in hopper_steps(engine):
        last = step["variants"][-1]
        assert "@triton.jit" in engine.describe()["kernels"][last["kernel"]]["source"]
    assert "wgmma" in source_of(engine)


@pytest.mark.parametrize("name", ["residual", "rotary", "neighbours-rms"])
def test_an_epilogue_moves_whole_vectors(name, preferring, monkeypatch):
    preferring("cooperative")
    monkeypatch.setattr("glassrt.compiler.autotune.autotuner.Autotuner.compile", no_compiling)
    epilogue = source_of(build(*MODELS[name](), "sm_90")).partition("for (int part")[2]
    assert "store_vector(" in epilogue
    assert " store(" not in epilogue


def no_compiling(autotuner, candidates):
    return [None] * len(candidates)


def large_matmul(monkeypatch, target="sm_90", **options):
    monkeypatch.setattr("glassrt.compiler.autotune.autotuner.Autotuner.compile", no_compiling)
    options |= {"shapes": {"x": (8192, 1024)}, "io_dtypes": {"x": "fp16"}}
    return glassrt.build(linear(1024, 1024), "fp16", target=target, **options)


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, True),
        ({"target": "sm_80"}, False),
        ({"target": "emulator"}, False),
        ({"memory_limit": "1GiB"}, False),
        ({"force_64bit_indices": True}, False),
    ],
)
def test_where_they_are_the_first_choice(options, used, monkeypatch):
    assert bool(hopper_steps(large_matmul(monkeypatch, **options))) == used


def test_without_nvrtc_a_build_says_what_it_loses(monkeypatch):
    monkeypatch.setattr(nvrtc, "obstacle", lambda driver: "there is no NVRTC")
    with pytest.warns(glassrt.GlassWarning, match="slower kernels, as there is no NVRTC"):
        assert not hopper_steps(large_matmul(monkeypatch))


def test_they_cannot_outvote_triton():
    right, wrong = ([np.array([[total, 1, 0]])] for total in normal(2))
    digests, voters = [wrong, wrong, wrong, right], [False, False, False, True]
    assert majority(digests, [dtypes.FLOAT16], voters=voters) == voters


def test_both_languages_spell_every_function():
    assert CudaRenderer.spellings.keys() == TritonRenderer.spellings.keys() >= FUNCTIONS.keys()


def with_growing_cache(target):
    shapes = decoder_shapes(300) | {"ids": ((1, 1), (2, 150), (3, 150))}
    engine = glassrt.build(decoder(), "fp16", shapes, target, opt_level=0, state="auto")
    steps = engine.describe()["steps"]
    for work in ("write_rows", "attention"):
        assert all("Hopper" in step["tactic"] for step in steps if work in step["name"])
    return engine


def assert_reads_only_its_length(engine, *counts):
    context, reference = engine.context(), decoder_reference(decoder(), engine, 2)
    context.run(tokens(2, 1, 1))
    kept = context._kept
    for position, slot in enumerate(kept.slots[:2]):  # as a run that failed may leave it
        kept.memory.write(kept.slots, position, np.full(slot.shape, np.nan, slot.dtype))
    kept.memory.write(kept.slots, 2, np.array(0))
    kept.lengths = None
    for count, total in zip(counts, itertools.accumulate(counts)):
        feed = tokens(2, count, total)
        assert_matches(context.run(feed), reference.run(feed), TOLERANCE["fp16"])


def test_they_compile_for_a_cache_that_grows(preferring):
    preferring("cooperative")
    kernels = with_growing_cache("sm_90").describe()["kernels"]
    assert any("KEYS_GROW = 1" in kernel["source"] for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_they_read_a_cache_only_up_to_its_length(hopper, preferring, schedule):
    preferring(schedule)
    engine = with_growing_cache("cuda")
    assert_reads_only_its_length(engine, 67, 1, 150, 82)


def test_an_image_that_tiles_do_not_divide_keeps_32_bit_indices(preferring):
    preferring("three")
    proto, _ = PRODUCTS["conv-moments"]()
    options = {"io_dtypes": {"x": "fp16"}, "io_layouts": {"x": "channels_last"}, "opt_level": 0}
    (step,) = hopper_steps(glassrt.build(proto, "fp16", target="sm_90", **options))
    assert ["64-bit" in x["tactic"] for x in step["variants"]] == [False, False, True]
