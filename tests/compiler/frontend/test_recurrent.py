import numpy as np
import pytest

import glassrt
from glassrt.compiler.frontend.ops import recurrent
from tests.support.marks import thorough
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, attributes, steps="t", lengths="lengths"):
    count, rows = 1 + ("bidirectional" in attributes), GATES[kind] * 5
    weights = {"w": (count, rows, 3), "r": (count, rows, 5), "bias": (count, 2 * rows)}
    more_inputs, more_outputs = "", ""
    if kind == "LSTM":
        more_inputs, more_outputs, weights["p"] = ", h, p", ", c", (count, 15)
    return model(
        f"""(float[{steps},?,3] x, int32[?] lengths, float[?,?,5] h) => (y, last{more_outputs}) {{
            y, last{more_outputs} = {kind} <hidden_size = 5, {attributes}>
                (x, w, r, bias, {lengths}, h{more_inputs})
        }}""",
        **{name: normal(*shape, scale=0.5) for name, shape in weights.items()},
    )


@pytest.fixture
def in_a_loop(monkeypatch):
    """As wide layers and large batches are."""
    monkeypatch.setattr(recurrent, "_LARGEST_IN_ONE_KERNEL", 0)


def feed(steps, lengths, directions=1):
    batch = len(lengths)
    return {
        "x": normal(steps, batch, 3),
        "lengths": np.array(lengths, np.int32),
        "h": normal(directions, batch, 5),
    }


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", 'direction = "bidirectional", activations = ["Softsign", "Relu"], clip = 1.5'),
        ("GRU", 'direction = "reverse", clip = 0.7'),
        ("GRU", 'direction = "bidirectional", linear_before_reset = 1'),
        ("LSTM", 'direction = "bidirectional", clip = 0.6'),
        (
            "LSTM",
            'input_forget = 1, activations = ["HardSigmoid", "Elu", "ScaledTanh"], '
            "activation_alpha = [0.3, 0.8, 1.2], activation_beta = [0.4, 0.9]",
        ),
    ],
)
@pytest.mark.parametrize("looped", [False, thorough(True)])
def test_layer_with_sequence_lengths(target, kind, attributes, looped, request):
    if looped:
        request.getfixturevalue("in_a_loop")
    count = 1 + ("bidirectional" in attributes)
    feeds = feed(4, [4, 2, 0], count), feed(1, [1], count)
    check(layer(kind, attributes), *feeds, target=target)


def test_single_step_needs_no_loop(target):
    engine = check(layer("LSTM", "layout = 0", 1, '""'), feed(1, [1, 1]), target=target)
    assert "while" not in step_titles(engine)


def test_half_precision(target):
    proto = layer("LSTM", "layout = 0", lengths='""')
    check(proto, feed(6, [6, 6]), target=target, precision="fp16")


def test_batch_first_layout(target):
    given = feed(3, [3, 2], directions=2)
    expected = oracle(layer("GRU", 'direction = "bidirectional"'))(given)
    proto = layer("GRU", 'direction = "bidirectional", layout = 1')
    got = glassrt.build(proto, target=target, opt_level=0).run(
        given | {name: given[name].swapaxes(0, 1) for name in ("x", "h")}
    )
    assert_matches({"y": np.moveaxis(got["y"], 0, 2), "last": got["last"].swapaxes(0, 1)}, expected)


@pytest.mark.parametrize("steps", ["t", 5, thorough(16), thorough(19)])
@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_sequences_that_take_several_trips(in_a_loop, target, steps, lengths):
    proto = layer("LSTM", 'direction = "bidirectional"', steps, lengths)
    counts = (8, 9) if steps == "t" else (steps,)
    check(proto, *(feed(n, [n, n - 2], 2) for n in counts), target=target)


def test_a_step_takes_two_kernels_for_both_directions(in_a_loop):
    proto = layer("LSTM", 'direction = "bidirectional"')
    titles = step_titles(glassrt.build(proto, target="emulator"))
    first = titles.index("matmul+add", titles.index("while"))
    assert titles[first:][:16:2] == ["matmul+add"] * 8


@pytest.mark.parametrize("looped", [False, True])
def test_the_cell_keeps_small_changes_in_half_precision(target, looped, request):
    """The cell starts at 1, and each step adds less than half of FP16's spacing there."""
    if looped:
        request.getfixturevalue("in_a_loop")
    gates = np.repeat(np.float32([30, 30, 30, 4e-4, 0, 0, 0, 0]), 4)[None]
    proto = model(
        """(float[t,1,4] x) => (c) {
            y, h, c = LSTM <hidden_size = 4> (x, w, w, b, "", one, one) }""",
        w=np.zeros((1, 16, 4), np.float32),
        b=gates,
        one=np.ones((1, 1, 4), np.float32),
    )
    given = {"x": normal(24, 1, 4)}
    got = glassrt.build(proto, "fp16", target=target, opt_level=0).run(given)
    assert_matches(got, oracle(proto)(given), 1e-3)
