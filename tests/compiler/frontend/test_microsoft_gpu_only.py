"""Operators that ONNX Runtime runs only on a GPU, against what they replace, or against NumPy."""

import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.single_node import at_run_time, check_node, integers, node_model

SIZES = [{"n": 3, "s": 5}, {"n": 1, "s": 2}]
MS = "com.microsoft"


def check_as(op, operands, reference, target, sizes=SIZES, **attributes):
    """`reference` takes the node's operands as arrays, and returns its outputs."""
    proto, feeds = node_model(f"{MS}.{op}", operands, sizes, **attributes)
    engine = glassrt.build(proto, target=target, opt_level=0)
    for feed in feeds:
        arrays = [feed.get(f"x{i}", operand) for i, operand in enumerate(operands)]
        results = reference(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        assert_matches(engine.run(feed), dict(zip(attributes.get("outputs", "y"), results)))


def standard(op, *arrays, **attributes):
    operands = [at_run_time(np.ascontiguousarray(x)) for x in arrays]
    proto, (feed,) = node_model(op, operands, [{}], **attributes)
    return oracle(proto)(feed)["y"]


def first(x):
    return np.moveaxis(x, -1, 1)


def last(x):
    return np.moveaxis(x, 1, -1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("channels_last", "activation"), [(1, 0), (0, 1)])
def test_group_norm(channels_last, activation, target):
    def reference(x, gamma, beta):
        y = standard("GroupNormalization", first(x) if channels_last else x, gamma, beta, **norm)
        y = y * sigmoid(y) if activation else y
        return last(y) if channels_last else y

    norm = {"num_groups": 3, "epsilon": 0.1}
    operands = ["n s 4 12" if channels_last else "n 12 s 4", normal(12), normal(12, seed=1)]
    flags = {"channels_last": channels_last, "activation": activation}
    check_as("GroupNorm", operands, reference, target, groups=3, epsilon=0.1, **flags)


@pytest.mark.parametrize(
    ("skip", "bias"), [("n s 4 12", normal(12, seed=2)), ("n 1 1 12", None), ("n 12", normal(12))]
)
def test_skip_group_norm(skip, bias, target):
    def reference(x, gamma, beta, skip, bias):
        total = (
            x + (skip[:, None, None] if skip.ndim == 2 else skip) + (0 if bias is None else bias)
        )
        y = last(standard("GroupNormalization", first(total), gamma, beta, num_groups=4))
        return y * sigmoid(y), total

    operands = ["n s 4 12", normal(12), normal(12, seed=1), skip, bias]
    check_as("SkipGroupNorm", operands, reference, target, groups=4, activation=1, outputs="ys")


@pytest.mark.parametrize(
    ("dims", "kernel", "window"),
    [
        ("n s 7 4", (2, 3, 2), {"pads": [1, 0, 0, 2], "strides": [1, 2], "group": 2}),
        ("n s 4", (3, 4), {"auto_pad": "SAME_LOWER", "kernel_shape": [3], "strides": [2]}),
    ],
)
def test_channels_last_convolutions(dims, kernel, window, target):
    def plain(x, w, bias):
        return last(standard("Conv", first(x), first(w), bias, **window))

    w, bias = normal(6, *kernel), normal(6)
    check_as("NhwcConv", [dims, w, bias], plain, target, **window)
    check_as(
        "NhwcFusedConv",
        [dims, first(w), bias],
        lambda x, *_: plain(x, w, bias).clip(-1, 2),
        target,
        activation="Clip",
        activation_params=[-1.0, 2.0],
        **window,
    )


def test_fused_biases(target):
    def gated(x, bias):
        linear, gate = np.split(x + bias, 2, -1)
        return linear * standard("Gelu", gate)

    def projected(x, w, bias):
        return standard("Gelu", x @ w + bias, approximate="tanh")

    check_as("BiasSplitGelu", ["n s 12", normal(12)], gated, target)
    check_as("GemmFastGelu", ["n s 5", normal(5, 6), normal(6)], projected, target)
    for op in ("BiasAdd", "BiasDropout"):
        check_as(op, ["n s 6", normal(6), "n s 6"], lambda x, bias, skip: x + bias + skip, target)


@pytest.mark.parametrize(("bias", "inner"), [("n 1 1 s", 1), ("1 2 3 s", 0), ("3 s", 0)])
def test_bias_softmax(bias, inner, target):
    def reference(x, bias):
        return standard("Softmax", x + bias)

    check_as("BiasSoftmax", ["n 2 3 s", bias], reference, target, axis=3, is_inner_broadcast=inner)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric, target):
    check_node(f"{MS}.CDist", ["n 8", "s 8"], SIZES, target, metric=metric)


@pytest.mark.parametrize("bidirectional", [0, 1])
def test_relative_position_bias(bidirectional, target):
    # The least distance in each of T5's buckets, from transformers' T5Attention.
    edges = [*range(8), 8, 12, 16, 23, 32, 46, 64, 91]
    if not bidirectional:
        edges = [*range(16), 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]

    def reference(table, queries, keys):
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        distance = abs(ahead) if bidirectional else np.maximum(-ahead, 0)
        buckets = np.searchsorted(edges, distance, "right") - 1 + 16 * bidirectional * (ahead > 0)
        return table.reshape(2, 32)[None, :, buckets]

    operands = [normal(32, 2), *[at_run_time(np.array(140))] * 2]
    attributes = {"max_distance": 128, "is_bidirectional": bidirectional}
    check_as("RelativePositionBias", operands, reference, target, [{}], **attributes)


def test_gated_relative_position_bias(target):
    def reference(query, query_bias, positions, w, bias, gain):
        heads = (query + query_bias).reshape(*query.shape[:2], 2, 4).swapaxes(1, 2)
        update, reset = (
            sigmoid(x.sum(-1, keepdims=True)) for x in np.split(heads @ w + bias, 2, -1)
        )
        return (update * (reset * gain - 1) + 2) * positions

    operands = ["n s 8", normal(8), "1 2 s s", normal(4, 6), normal(6), normal(1, 2, 1, 1)]
    check_as("GatedRelativePositionBias", operands, reference, target, num_heads=2)


@pytest.mark.parametrize(
    ("packed", "padded"),
    [
        ("PackedAttention<num_heads=2>(t, w, b,", "Attention<num_heads=2>(x, w, b,"),
        (
            "PackedMultiHeadAttention<num_heads=2>(t, t, t, b,",
            "MultiHeadAttention<num_heads=2>(x, x, x, b,",
        ),
    ],
)
def test_packing_mode(packed, padded, target):
    inputs, weights = (
        "(float[n,s,16] x, int32[n] lengths)",
        {"w": normal(16, 48) / 4, "b": normal(48)},
    )
    proto = model(
        f"""{inputs} => (y, offsets, bounds, most) {{
            t, offsets, bounds, most = {MS}.RemovePadding(x, lengths)
            u = {MS}.{packed} offsets, bounds)
            y = {MS}.RestorePadding(u, offsets) }}""",
        **weights,
    )
    feed = {"x": normal(3, 4, 16), "lengths": np.int32([1, 4, 2])}
    y = oracle(model(f"{inputs} => (y) {{ y = {MS}.{padded} lengths) }}", **weights))(feed)["y"]
    expected = {
        "y": y * (np.arange(4) < feed["lengths"][:, None])[..., None],
        "offsets": np.int32([[0, 4, 5, 6], [7, 8, 9, 1], [2, 3, 10, 11]]),
        "bounds": np.int32([0, 1, 5, 7]),
        "most": np.int32([4]),
    }
    assert_matches(glassrt.build(proto, target=target, opt_level=0).run(feed), expected)


def steps(dims):
    return integers(dims, -128, 128, np.int8)


def to_int8(x, scale):
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


def by_column(w):
    return w.T.reshape(w.shape).copy()


X, Y = np.float32(0.0213), np.float32(0.0371)
WEIGHTS = [to_int8(normal(16, 16, seed=seed), 0.03) for seed in range(3)]
PER_COLUMN = abs(normal(16, scale=0.005))


def test_ordered_operators(target):
    def gelu(x, *_):
        return to_int8(standard("Gelu", x * X, approximate="tanh"), Y)

    def norm(x, _, gamma, beta, __):
        return to_int8(standard("LayerNormalization", x * X, gamma, beta), Y)

    def product(a, *others):
        bias, c, _ = others[-3:]
        return to_int8(a * X @ (WEIGHTS[0] * PER_COLUMN) + bias + c * X, Y)

    x, rows = steps("n s 16"), {"order_input": 1, "order_output": 1}
    check_as("QuantizeWithOrder", ["n s 16", X], to_int8, target, **rows)
    check_as("DequantizeWithOrder", [x, X], np.multiply, target, to=1, **rows)
    check_as("QOrderedGelu", [x, X, Y], gelu, target)
    check_as("QOrderedLayerNormalization", [x, X, normal(16), normal(16, seed=1), Y], norm, target)
    operands = [x, X, by_column(WEIGHTS[0]), PER_COLUMN, Y, normal(16), x, X]
    check_as("QOrderedMatMul", operands, product, target, order_A=1, order_B=0, order_Y=1)


def test_ordered_attention(target):
    def rounded(x, scale):
        return to_int8(x, scale) * scale

    def reference(x, *others):
        q, k, v = (
            rounded(x * X @ (w * PER_COLUMN) + bias, Y).reshape(*x.shape[:2], 2, 8).swapaxes(1, 2)
            for w, bias in zip(WEIGHTS, biases)
        )
        scores = rounded(q @ k.swapaxes(2, 3), scales[0]) / np.float32(8**0.5)
        shares = standard("Softmax", np.where(others[-1][:, None, None], scores, -1e4))
        return to_int8(rounded(shares, scales[1]) @ v, scales[2]).swapaxes(1, 2).reshape(x.shape)

    biases, scales = list(normal(3, 16)), list(np.float32([0.117, 0.00791, 0.0293]))
    weights = [*map(by_column, WEIGHTS), *[PER_COLUMN] * 3, *biases]
    operands = [steps("2 4 16"), X, Y, Y, Y, *weights, *scales, np.tri(2, 4, 2, np.int32)]
    orders = {"order_input": 1, "order_weight": 0, "order_output": 1}
    check_as("QOrderedAttention", operands, reference, target, [{}], num_heads=2, **orders)


def test_tiled_orders_are_refused():
    proto, _ = node_model(
        f"{MS}.QuantizeWithOrder", ["4 32", X], [{}], order_input=1, order_output=2
    )
    with pytest.raises(glassrt.UnsupportedError, match="order 2 is not supported"):
        glassrt.build(proto, target="cpu")
