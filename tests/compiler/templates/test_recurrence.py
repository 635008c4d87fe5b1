"""Recurrent layers that are one kernel."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glassrt
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.templates.hopper import recurrence as hopper
from tests.support.marks import thorough
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles

WIDTH = 8
LAYERS = {
    "LSTM": (4, 'direction = "bidirectional"'),
    "GRU": (3, 'direction = "reverse", linear_before_reset = 1'),
    "RNN": (1, 'direction = "bidirectional", activations = ["Tanh", "Softsign"]'),
}


def layer(kind, size, steps="t", batch="n"):
    gates, attributes = LAYERS[kind]
    count, rows = 1 + ("bidirectional" in attributes), gates * size
    weights = {"w": normal(count, rows, WIDTH, scale=0.3), "bias": normal(count, 2 * rows)}
    weights["r"] = normal(count, rows, size, scale=0.7 / size**0.5)
    inputs, outputs = "", ""
    if kind == "LSTM":
        inputs, outputs, weights["p"] = ", h, p", ", c", normal(count, 3 * size, scale=0.3)
    return model(
        f"""(float[{steps},{batch},{WIDTH}] x, int32[{batch}] lengths,
            float[{count},{batch},{size}] h) => (y, last{outputs}) {{
            y, last{outputs} = {kind} <hidden_size = {size}, {attributes}>
                (x, w, r, bias, lengths, h{inputs}) }}""",
        **weights,
    )


def feed(kind, size, steps, batch):
    count = 1 + ("bidirectional" in LAYERS[kind][1])
    lengths = (steps - np.arange(batch, dtype=np.int32)) % (steps + 1)
    return {"x": normal(steps, batch, WIDTH), "lengths": lengths, "h": normal(count, batch, size)}


def with_each_tactic(monkeypatch, build, wanted=lambda tactic: True):
    """Calls `build` once for each of the recurrence's tactics."""
    choose, number, count = Autotuner.choose, 0, 1

    def forced(self, choices):
        nonlocal count
        for choice in choices:
            if choice.timed and choice.step.template.name == "recurrence":
                own = list(filter(wanted, choice.tactics))
                count = len(own)
                choice.tactics.sort(key=lambda tactic: tactic not in own[number : number + 1])
        choose(self, choices)

    monkeypatch.setattr(Autotuner, "choose", forced)
    while number < count:
        (step,) = [x for x in build().describe()["steps"] if "recurrence" in x["name"]]
        assert not step["tried"]  # so the tactic has compiled
        number += 1


@pytest.mark.parametrize(
    ("kind", "size", "batch", "precision"),
    [
        ("LSTM", 20, 2, "fp16"),
        ("GRU", 17, 1, "bf16"),
        ("RNN", 136, 1, "fp32"),
        thorough("GRU", 130, 19, "fp32"),
        thorough("LSTM", 40, 35, "fp16"),
    ],
)
def test_every_tactic(kernel_target, kind, size, batch, precision, monkeypatch):
    proto, given = layer(kind, size, 3, batch), feed(kind, size, 3, batch)
    with_each_tactic(
        monkeypatch, lambda: check(proto, given, target=kernel_target, precision=precision)
    )


def test_one_engine_takes_any_sizes(target):
    feeds = [feed("LSTM", 6, steps, batch) for steps, batch in ((1, 1), (5, 18), (2, 3))]
    engine = check(layer("LSTM", 6), *feeds, target=target, precision="fp16")
    assert "cast+recurrence" in step_titles(engine) and "while" not in step_titles(engine)


def test_no_times_leave_the_first_states(target):
    proto = model(
        """(float[t,2,3] x, float[1,2,4] h) => (y, last) {
            y, last = RNN <hidden_size = 4> (x, w, r, "", "", h) }""",
        w=normal(1, 4, 3),
        r=normal(1, 4, 4),
    )
    given = {"x": normal(0, 2, 3), "h": normal(1, 2, 4)}
    got = glassrt.build(proto, target=target, opt_level=0).run(given)
    assert got["y"].shape == (0, 1, 2, 4)
    np.testing.assert_array_equal(got["last"], given["h"])


def test_a_state_that_outgrows_fp16_is_widened(kernel_target):
    """It grows tenfold at each time."""
    proto = model(
        """(float[8,1,4] x) => (last) {
            y, last = RNN <hidden_size = 4, activations = ["Relu"]> (x, w, r) }""",
        w=np.eye(4, dtype=np.float32)[None],
        r=10 * np.eye(4, dtype=np.float32)[None],
    )
    with pytest.warns(glassrt.GlassWarning, match="too large for FP16"):
        check(proto, {"x": np.ones((8, 1, 4), np.float32)}, target=kernel_target, precision="fp16")


def test_a_nan_stays_in_its_row(target):
    """With all its bits set, it is what Hopper's kernel takes for a state that is not there yet."""
    proto, given = layer("GRU", 8), feed("GRU", 8, 4, 2)
    expected = oracle(proto)(given)
    given["h"] = given["h"].copy()
    given["h"].view(np.int32)[:, 1] = -1
    got = glassrt.build(proto, "fp16", target=target, opt_level=0).run(given)
    assert np.isnan(got["last"][:, 1]).all()
    assert_matches({"last": got["last"][:, 0]}, {"last": expected["last"][:, 0]}, 5e-3)


@pytest.mark.parametrize(
    ("target", "precision", "tactic"),
    [
        ("sm_90", "fp16", "Hopper"),
        thorough("sm_90", "bf16", "Hopper"),
        thorough("sm_90", "fp32", "tile"),
        thorough("sm_75", "fp16", "tile"),
        thorough("sm_86", "fp16", "tile"),
    ],
)
def test_it_compiles(target, precision, tactic):
    steps = glassrt.build(layer("LSTM", 100, 9, 5), precision, target=target).describe()["steps"]
    (step,) = [x for x in steps if "recurrence" in x["name"]]
    assert f": {tactic}" in step["tactic"] and not step["tried"]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "size", "batch"), [("LSTM", 512, 32), ("GRU", 300, 3)])
def test_blocks_that_do_not_start_together_give_the_same_bits(kind, size, batch, monkeypatch):
    proto, given = layer(kind, size, 40, batch), feed(kind, size, 40, batch)
    together = check(proto, given, target="cuda", precision="fp16").run(given)
    monkeypatch.setattr(hopper, "_PATIENCE", 0)
    engine = glassrt.build(proto, "fp16", target="cuda", opt_level=0)
    for _ in range(5):
        np.testing.assert_equal(dict(engine.run(given)), dict(together))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_contexts_share_the_gpu(precision):
    proto, given = layer("LSTM", 512, 64, 16), feed("LSTM", 512, 64, 16)
    engine = check(proto, given, target="cuda", precision=precision)
    alone = dict(engine.run(given))
    with ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(engine.run, [given] * 64):
            np.testing.assert_equal(dict(outputs), alone)
