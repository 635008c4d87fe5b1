"""The rarer attributes and inputs of the com.microsoft operators, against ONNX Runtime."""

import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, normal, oracle
from tests.support.single_node import Given, at_run_time, check_node, integers, node_model

ATTENTION, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
ROTARY, EMBED = "com.microsoft.RotaryEmbedding", "com.microsoft.EmbedLayerNormalization"
LENGTHS = [{"s": 3, "t": 5}, {"s": 5, "t": 3}, {"s": 1, "t": 4}, {"s": 4, "t": 4}]
PRESENT = ["y", "k", "v"]
TOKENS = ["2 4 16"] * 3
PROJECTED = ["2 4 16", normal(16, 48, scale=0.3), normal(48)]


def numbers(*values):
    return at_run_time(np.int32(values))


def run(op, operands, target, **details):
    proto, (feed,) = node_model(op, operands, [{}], **details)
    return glassrt.build(proto, target=target, opt_level=0).run(feed)


def expected(op, operands, **details):
    proto, (feed,) = node_model(op, operands, [{}], **details)
    return oracle(proto)(feed)


@pytest.mark.parametrize("past", [None, "2 2 3 8"])
def test_causal_attention_over_unequal_lengths(past, target):
    operands = ["2 s 16", "2 t 16", "2 t 16", None, None, None, past, past]
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": PRESENT}
    check_node(MULTI_HEAD, operands, LENGTHS, target, **settings)


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (numbers(2, 3, 1, 2, 5, 1, 2, 5), {}),
        (None, {"unidirectional": 2}),
        (numbers(0, 3), {"mask_filter_value": -np.inf}),
        (numbers([0, 0, 1, 1], [1, 0, 1, 0]), {"mask_filter_value": -np.inf, "unidirectional": 1}),
    ],
)
def test_masks(mask, settings, target):
    check_node(MULTI_HEAD, [*TOKENS, None, mask], [{}], target, num_heads=2, **settings)
    check_node(ATTENTION, [*PROJECTED, mask], [{}], target, num_heads=2, **settings)


def test_one_engine_takes_each_form_of_a_mask_of_lengths(target):
    mask = Given("m", lambda shape, seed: np.int32([3, 4, 1, 2, 7, 0, 3, 7])[: shape[0]])
    sizes = [{"m": size} for size in (2, 4, 8)]
    check_node(ATTENTION, [*PROJECTED, mask], sizes, target, num_heads=2)


def test_a_mask_of_one_column_hides_nothing(target):
    check_node(ATTENTION, [*PROJECTED, numbers([0], [1])], [{}], target, num_heads=2)


@pytest.mark.parametrize("beams", [None, numbers([[0, 1, 0, 1, 0, 0], [1, 1, 0, 0, 0, 0]])])
def test_a_cache_of_fixed_length(beams, target):
    pytest.importorskip("onnxruntime", "1.32")  # 1.30 gets this form of cache wrong
    filled = Given("1", lambda shape, seed: np.int32([3]))
    operands = [*["2 s 16"] * 3, None, None, None, "2 2 6 8", "2 2 6 8", filled, beams]
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": PRESENT}
    check_node(MULTI_HEAD, operands, [{"s": 1}, {"s": 2}], target, **settings)


@pytest.mark.parametrize("filled", [-1, 3])
def test_a_cache_that_is_too_short_is_an_error(filled, target):
    operands = [*TOKENS, None, None, None, "2 2 6 8", "2 2 6 8", numbers(filled)]
    with pytest.raises(glassrt.GlassError, match="past_sequence_length does not fit the cache"):
        run(MULTI_HEAD, operands, target, num_heads=2, outputs=PRESENT)


def test_attention_with_a_shared_buffer_equals_that_with_a_growing_cache(target):
    """ONNX Runtime has the shared buffer only on a GPU."""
    buffer, settings = normal(2, 2, 2, 9, 8), {"num_heads": 2, "outputs": ["y", "present"]}
    settings["unidirectional"] = 1
    wanted = expected(ATTENTION, [*PROJECTED, None, buffer[:, :, :, :3]], **settings)
    wanted["present"] = np.concatenate([wanted["present"], buffer[:, :, :, 7:]], 3)
    operands = [*PROJECTED, None, at_run_time(buffer), None, numbers(3)]
    got = run(ATTENTION, operands, target, past_present_share_buffer=1, **settings)
    assert_matches(got, wanted)


@pytest.mark.parametrize(("turning", "past"), [(0, 0), (4, 3)])
def test_do_rotary_equals_rotary_embedding_before_attention(turning, past, target):
    """ONNX Runtime has `do_rotary` only on a GPU."""
    x, cache, half = normal(2, 4, 16), normal(2, 2, 2, past, 8), (turning or 8) // 2
    q, k, v = np.split(x @ PROJECTED[1] + PROJECTED[2], 3, -1)
    angles = np.float32(np.arange(9)[:, None] / 10000 ** (np.arange(half) / half))
    tables = [np.int64([past]), np.cos(angles), np.sin(angles)]
    settings = {"num_heads": 2, "rotary_embedding_dim": turning}
    q, k = (expected(ROTARY, [at_run_time(t), *tables], **settings)["y"] for t in (q, k))
    operands = [at_run_time(q), k, v, None, None, None, *map(at_run_time, cache)]
    y, *present = expected(MULTI_HEAD, operands, num_heads=2, outputs=PRESENT).values()
    operands = [at_run_time(x), *PROJECTED[1:], None, at_run_time(cache)]
    got = run(ATTENTION, operands, target, do_rotary=1, outputs=["y", "kv"], **settings)
    assert_matches(got, {"y": y, "kv": np.stack(present)})


@pytest.mark.parametrize(
    ("x", "width", "settings"),
    [
        ("2 3 32", 8, {"rotary_embedding_dim": 8, "num_heads": 2}),
        ("2 2 3 16", 8, {"rotary_embedding_dim": 4, "num_heads": 2, "interleaved": 1}),
        ("2 3 32", 4, {"scale": 2.0, "is_packed_batching": 1, "interleaved": 2}),
    ],
)
def test_rotary_embedding(x, width, settings, target):
    operands = [x, integers("2 3", 0, 9), normal(9, width), f"9 {width}"]
    check_node(ROTARY, operands, [{}], target, **settings)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        (ROTARY, ["1 2 8", at_run_time(np.int64([[0, -1]])), "9 4", "9 4"]),
        (EMBED, [numbers([0, -1]), None, "5 8", "5 8", None, "8", "8"]),
    ],
)
def test_a_negative_id_is_out_of_range(op, operands, target):
    with pytest.raises(glassrt.GlassError, match="out of range"):
        run(op, operands, target)


def test_tokens_without_segment_ids_are_of_the_first_segment(target):
    operands = [numbers([1, 4, 2]), None, "5 8", "5 8", "2 8", "8", "8"]
    check_node(EMBED, operands, [{}], target, outputs=["y", "lengths"])


@pytest.mark.parametrize(
    "activation",
    [
        *("Celu", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh"),
        *("Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
    ],
)
def test_the_activations_of_fused_gemm(activation):
    settings = {"activation_alpha": 0.7, "activation_beta": 0.4, "activation_gamma": 1.3}
    operands = ["3 4", "4 5", "5"]
    check_node("com.microsoft.FusedGemm", operands, [{}], "cpu", activation=activation, **settings)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", [0.1]), ("LeakyRelu", [0.3]), ("Clip", [-0.3, 0.4]), ("HardSigmoid", [0.3, 0.4])],
)
def test_the_activations_of_fused_conv_follow_the_residual(activation, parameters):
    settings = {"activation": activation, "activation_params": parameters}
    operands = ["1 2 4 4", "3 2 3 3", "3", "1 3 2 2"]
    check_node("com.microsoft.FusedConv", operands, [{}], "cpu", **settings)


def test_fused_conv_with_silu():
    operands = ["1 2 4 4", "3 2 3 3"]
    y = expected("Conv", operands)["y"]
    got = run("com.microsoft.FusedConv", operands, "cpu", activation="Silu")
    assert_matches(got, {"y": y / (1 + np.exp(-y))})
