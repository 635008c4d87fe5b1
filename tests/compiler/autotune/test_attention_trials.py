"""Attention is timed on spans and sizes like those of real runs."""

import ml_dtypes
import numpy as np
import pytest

import glassrt
from glassrt.compiler import pipeline as compiler
from glassrt.compiler.autotune.tactic_workload import TacticWorkload
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from glassrt.plan.options import BuildOptions
from tests.compiler.autotune.test_tuning import autotuner_for
from tests.support.group_query import decoder_feed, genai_decoder
from tests.support.masked_attention import (
    MIX,
    NUMBERS,
    POSITIONS,
    PRODUCT,
    attention_model,
    visible,
)
from tests.support.models import model

ADDED = f"{PRODUCT} z = Add(a, mask) {MIX}"
TACTICS = [AttentionTactic(128, 64, stages=2), AttentionTactic(64, 128, 2, stages=2)]


def trial(proto, shapes, target, tactics, point="opt"):
    """The digests of the candidates' outputs, and their trials."""
    options = BuildOptions.parse("fp16", shapes)
    imported, found = import_model(read_model(proto), options), []

    def choose(choices):
        for choice in choices:
            (choice.winner,) = choice.candidates(1)
            if "attention" in choice.step.step.name and choice.point == point and choice.timed:
                workload = TacticWorkload(choice, list(map(choice.make, tactics)))
                found.extend([*autotuner.measure([workload]), workload])

    with autotuner_for(target) as autotuner:
        builder = compiler.start_plan(imported, options, autotuner.hardware)
        compiler.finish_plan(builder, options, choose)
    trials, workload = found
    assert [trial.failure for trial in trials] == [None] * len(tactics)
    contents = workload._case(workload.candidates[0]).contents
    return [contents[n] for n, buffer in enumerate(workload.buffers) if buffer["role"] == "given"]


def shapes_of(queries, keys):
    return {"q": (1, 2, queries, 24), "k": (1, 2, keys, 24), "v": (1, 2, keys, 24)}


def test_spans_that_the_run_computes_are_causal(kernel_target):
    proto = attention_model(ADDED, "float[1, 1, n, m] mask")
    shapes = shapes_of(256, 300) | {"mask": (1, 1, 256, 300)}
    first, end, plain = trial(proto, shapes, kernel_target, TACTICS)
    assert not first.any() and plain.all()
    np.testing.assert_array_equal(end, np.arange(45, 301))


def with_result_in(dtype):
    text = f"""(float[1,2,n,24] q, float[1,2,m,24] k, float[1,2,m,24] v) => (codes) {{
        {PRODUCT} z = Identity(a) {MIX} codes = QuantizeLinear(y, step, zero) }}"""
    return model(text, 21, scale=0.2, step=0.01, zero=np.zeros((), dtype))


def test_a_result_in_8_bits_has_digits_to_compare(kernel_target):
    (step,) = trial(with_result_in(np.int8), shapes_of(128, 2500), kernel_target, TACTICS)
    spread_of_a_mean = 12**-0.5 / 50  # of 2,500 numbers between -0.5 and 0.5
    assert 10 < spread_of_a_mean / step.item() < 127 / 4


def test_candidates_agree_on_a_result_in_fp8(kernel_target):
    proto = with_result_in(ml_dtypes.float8_e4m3fn)
    assert trial(proto, shapes_of(128, 2500), kernel_target, TACTICS) == []


def test_constant_spans_are_the_real_ones(kernel_target):
    seen = visible("window", 256, 300)[0, 0].copy()
    seen[:9, 20] = False  # these rows are not plain
    proto = attention_model(ADDED, mask=np.where(seen, 0, -1e9).astype(np.float32))
    first, end, _ = trial(proto, shapes_of(256, 300), kernel_target, TACTICS)
    np.testing.assert_array_equal(first, seen.argmax(1))
    np.testing.assert_array_equal(end, np.arange(45, 301))


def test_candidates_that_ignore_the_spans_agree_with_the_others(kernel_target):
    proto = attention_model(ADDED, "float[1, 1, n, m] mask")
    points = [shapes_of(n, n) | {"mask": (1, 1, n, n)} for n in (70, 70, 300)]
    shapes = {name: [point[name] for point in points] for name in points[0]}
    trial(proto, shapes, kernel_target, [TACTICS[0], AttentionTactic(64, 64, all_keys=True)])


@pytest.mark.parametrize("profiled", [False, True])
def test_one_token_after_a_long_past_has_a_variant_of_its_own(profiled):
    proto = model(
        """(float[1,8,n,64] q, float[1,2,n,64] k, float[1,2,n,64] v, float[1,2,past,64] old_k,
            float[1,2,past,64] old_v) => (y, new_k, new_v) {
            y, new_k, new_v = Attention<is_causal=1>(q, k, v, , old_k, old_v) }""",
        23,
    )
    shapes = {"q": [(1, 8, n, 64) for n in (1, 128, 2048)]}
    shapes |= {"old_k": [(1, 2, past, 64) for past in (0, 128, 2048)]}
    engine = glassrt.build(proto, "fp16", target="emulator", shapes=shapes if profiled else None)
    step = engine._programs.general.plan.steps[-1]
    assert "4 heads together" in step.variant_for({"n": 1, "past": 2047}).tactic
    assert "together" not in step.variant_for({"n": 128, "past": 0}).tactic


def test_the_spans_of_few_queries_take_no_long_loop():
    proto = model(
        f"""(float[1,2,n,24] q, float[1,2,n,24] new, float[1,2,past,24] old, bool[past] seen)
            => (y) {{ k = Concat<axis=2>(old, new)  v = Neg(k)  size = Shape<start=2, end=3>(q)
            own = Expand(true, size)  row = Concat<axis=0>(seen, own)  {POSITIONS}
            causal = LessOrEqual(key, query)  both = And(causal, row)  {PRODUCT}
            z = Where(both, a, lowest)  {MIX} }}""",
        **NUMBERS | {"true": np.array(True)},
    )
    plan = glassrt.build(proto, "fp16", target="emulator")._programs.general.plan
    (step,) = [step for step in plan.steps if "less_equal" in step.name]
    assert "tile 1x2048" in step.variant_for({"n": 1, "past": 2047}).tactic


def test_a_cache_is_timed_when_it_is_full(kernel_target):
    shapes = {name: x.shape for name, x in decoder_feed(20, 30).items()}
    lengths = trial(genai_decoder(), shapes, kernel_target, TACTICS)
    assert sorted(x.item() for x in lengths if x.size == 1) == [30, 49]
