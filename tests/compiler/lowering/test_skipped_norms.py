"""With few rows, the matmuls after a norm do its work, and it has no launch."""

import dataclasses

import numpy as np
import pytest

import glassrt
from glassrt.compiler import pipeline
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.compiler.templates.normed_operand import NORMED_LABEL
from glassrt.plan.plan import KernelStep, Trial, walk
from tests.support.group_query import decoder_feed, genai_decoder
from tests.support.models import TOLERANCE, assert_matches, check, model, normal, oracle

SHAPES = {"x": ((1, 1, 40), (1, 16, 40), (2, 32, 40))}
LAYER_NORM = "n = LayerNormalization(h, gain, bias)"


def block(rest=f"{LAYER_NORM} y = MatMul(n, w)", outputs="y", width=96, **weights):
    """The norm comes third, since the first two steps of a plan may have to reset its status."""
    return model(
        f"""(float[batch,rows,40] x) => ({outputs}) {{
            a = MatMul(x, w_a)
            b = MatMul(a, w_b)
            h = Add(b, offset)
            {rest} }}""",
        w_a=normal(40, 24, scale=0.2),
        w_b=normal(24, width, scale=0.2),
        offset=3.0,
        gain=1 + normal(width, scale=0.3),
        bias=normal(width, seed=1),
        w=normal(width, 40, scale=0.1),
        **weights,
    )


def rows(count, batch=1):
    return {"x": normal(batch, count, 40)}


def variants_for(engine, feed):
    plan = engine._programs.general.plan
    sizes = plan.signature.typical_sizes()
    for spec in plan.signature.inputs:
        sizes |= {str(dim): size for dim, size in zip(spec.shape, feed[spec.name].shape)}
    return [step.variant_for(sizes) for step in walk(plan.steps) if isinstance(step, KernelStep)]


def skips(engine, feed):
    return any(not variant.launches for variant in variants_for(engine, feed))


@pytest.mark.parametrize(
    "precision", ["fp16", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("fp32", "bf16"))]
)
def test_few_rows_skip_the_norm_and_many_keep_it(precision, kernel_target, tmp_path):
    feeds = [rows(1), rows(2, batch=2), rows(5)]
    engine = check(block(), *feeds, target=kernel_target, precision=precision, shapes=SHAPES)
    assert [skips(engine, feed) for feed in feeds] == [True, True, False]
    engine.save(tmp_path / "block.engine")
    loaded = glassrt.load(tmp_path / "block.engine", target=kernel_target)
    assert skips(loaded, feeds[0])
    assert_matches(loaded.run(feeds[0]), engine.run(feeds[0]), 0)


def test_the_norms_operand_outlives_other_steps_before_the_last_reader(kernel_target):
    proto = block(
        f"""{LAYER_NORM}
        p = MatMul(n, w)
        q = MatMul(p, w_q)
        r = MatMul(q, w)
        flat = Flatten<axis=2>(n)
        late = MatMul(flat, w_late)
        y = Add(r, late)""",
        w_q=normal(40, 96, scale=0.2),
        w_late=normal(96, 40, seed=1, scale=0.1),
    )
    shapes = {"x": ((1, 1, 40), (1, 16, 40), (1, 32, 40))}
    engine = check(proto, rows(3), target=kernel_target, shapes=shapes)
    assert sum(NORMED_LABEL in variant.tactic for variant in variants_for(engine, rows(3))) == 2


def test_a_head_on_the_last_token_skips_the_norm_of_a_whole_prompt(kernel_target):
    rest = f"{LAYER_NORM} last = Gather<axis=1>(n, end) y = MatMul(last, w)"
    proto = block(rest, end=np.int64(-1))
    assert skips(check(proto, rows(9, batch=2), target=kernel_target, shapes=SHAPES), rows(9, 2))


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        ("y = MatMul(n, w)", "y, n"),
        ("p = MatMul(n, w) y = MatMul(p, w_a) z = Softmax<axis=1>(n)", "y, z"),
        ("p = MatMul(n, square) y = Add(p, n)", "y"),
    ],
)
def test_a_norm_that_something_else_reads_is_kept(rest, outputs):
    proto = block(f"{LAYER_NORM} {rest}", outputs, square=normal(96, 96, scale=0.1))
    assert not skips(check(proto, rows(1), target="emulator", shapes=SHAPES), rows(1))


def test_a_loops_state_is_not_overwritten_before_its_norm_is_read(kernel_target):
    """The next state takes the buffer of this one, as soon as the norm has read that."""
    proto = block(
        """y = Loop(trips, "", h) <body = trip (int64 i, bool go, float[batch,rows,96] state)
            => (bool more, float[batch,rows,96] next) {
                more = Identity(go)
                n = LayerNormalization(state, gain, bias)
                next = MatMul(n, square) }>""",
        trips=np.int64(2),
        square=normal(96, 96, scale=0.1),
    )
    check(proto, rows(1), target=kernel_target, shapes=SHAPES)


@pytest.mark.parametrize("tiles", [False, True])
def test_over_packed_weights(tiles, kernel_target, monkeypatch):
    choose = Autotuner.choose

    def preferring(self, choices):
        for choice in choices:
            choice.tactics.sort(
                key=lambda x: isinstance(getattr(x, "product", x), VectorTactic) == tiles
            )
        choose(self, choices)

    monkeypatch.setattr(Autotuner, "choose", preferring)
    proto = block(
        f"""{LAYER_NORM}
        y = com.microsoft.MatMulNBits<K=128, N=48, bits=4, block_size=32>(n, codes, scales)""",
        width=128,
        codes=np.random.default_rng(0).integers(256, size=(48, 4, 16), dtype=np.uint8),
        scales=normal(48 * 4, scale=0.02),
    )
    engine = check(proto, rows(1), rows(2), target=kernel_target, shapes=SHAPES)
    assert (skips(engine, rows(1)), skips(engine, rows(2))) == (True, not tiles)


@pytest.mark.parametrize(("together", "skipped"), [(3.9, True), (4.1, False)])
def test_it_has_to_beat_both_kernels_together(together, skipped, monkeypatch):
    choose = Autotuner.choose

    def timed(self, choices):
        choose(self, choices)
        for choice in choices:
            time = together if NORMED_LABEL in choice.winner.label else 2.0
            choice.trials = [Trial(choice.point, choice.winner.label, time)]

    monkeypatch.setattr(Autotuner, "choose", timed)
    engine = glassrt.build(block(), target="emulator", shapes=SHAPES)
    assert skips(engine, rows(1)) == skipped


def test_debug_runs_and_comparisons(monkeypatch):
    proto, feed = block(), rows(1)
    engine = glassrt.build(proto, target="emulator", shapes=SHAPES)
    assert_matches(engine.context(debug=True).run(feed), oracle(proto)(feed))

    # A fault in the kernel that has taken the norm over is laid at its own step.
    plan = engine._programs.general.plan
    (number,) = variants_for(engine, feed)[-1].kernels
    wrong = plan.kernels[number].source.replace("tl.rsqrt(", "2 * tl.rsqrt(")
    finish = pipeline.finish_plan

    def spoiled(*arguments):
        plan = finish(*arguments)
        plan.kernels[number] = dataclasses.replace(plan.kernels[number], source=wrong)
        return plan

    monkeypatch.setattr(pipeline, "finish_plan", spoiled)
    report = glassrt.compare(glassrt.build(proto, target="emulator", shapes=SHAPES), feed)
    assert report.culprit.step == plan.steps[-1].name


def test_a_token_takes_five_launches_a_layer(kernel_target):
    def with_state(layers, target):
        proto = genai_decoder(layers, np.float16)
        state = {x.name: x.name.replace("past", "present") for x in proto.graph.input[2:]}
        shapes = {"input_ids": ((1, 1), (1, 16), (1, 16))}
        return proto, glassrt.build(proto, "fp16", shapes, target, opt_level=0, state=state)

    (proto, engine), (_, shorter) = with_state(2, kernel_target), with_state(1, "emulator")
    feed, context = decoder_feed(1, 5, dtype=np.float16), engine.context()
    context.reset_state({name: feed[name] for name in engine.state})
    got = context.run({spec.name: feed[spec.name] for spec in engine.inputs})
    assert_matches(got, {"logits": oracle(proto)(feed)["logits"]}, TOLERANCE["fp16"])
    counts = [sum(len(x.launches) for x in variants_for(e, feed)) for e in (engine, shorter)]
    assert counts[0] - counts[1] == 5


def test_weights_that_an_exporter_has_widened_are_stored_in_fp16(target):
    exact = normal(128, 128, scale=0.1, dtype=np.float16)
    proto = model(
        """(float16[n,128] x) => (y) {
            a = MatMul(x, half) b = Cast<to=1>(a) c = MatMul(b, exact) y = MatMul(c, finer) }""",
        half=np.eye(128, dtype=np.float16),
        exact=exact.astype(np.float32),
        finer=normal(128, 128, seed=1, scale=0.1),
    )
    feeds = [{"x": normal(count, 128, dtype=np.float16)} for count in (1, 9)]
    engine = check(proto, *feeds, target=target)
    if target != "cpu":
        assert engine.describe()["weight_bytes"] == (2 + 2 + 4) * 128 * 128
