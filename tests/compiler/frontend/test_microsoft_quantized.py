"""ONNX Runtime's quantized operators, with seeded random types, shapes and attributes."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import glassrt
from tests.support.models import SampleReader, assert_matches, check, model, normal, oracle
from tests.support.single_node import Given, at_run_time, integers, node_model, seeds

SIZES = [{"n": 3, "s": 5}, {"n": 1, "s": 7}]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = (np.uint8, np.int8)[seed % 2]

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tensor(self, dims, dtype=None):
        limits = np.iinfo(dtype or self.dtype)
        return integers(dims, limits.min, limits.max + 1, limits.dtype)

    def near_middle(self, shape, reach, dtype=None):
        middle = 128 * ((dtype or self.dtype) == np.uint8)
        return np.asarray(middle + self.rng.integers(-reach, reach, shape), dtype or self.dtype)

    def scale(self, about=0.03, shape=()):
        return np.asarray(about * self.rng.uniform(0.6, 1.6, shape), np.float32)

    def range(self, about=0.03, optional=False):
        """A scale and a zero point: constant, or given at run time."""
        scale, zero = self.scale(about), self.near_middle((), 40)
        forms = [[scale, zero], [scale, zero], [at_run_time(scale), at_run_time(zero)]]
        return self.one(*forms, *[[scale, None]] * optional)

    def weights(self, shape, columns):
        """With their scale and zero point. In 7 bits, since AVX2 saturates pairs of products."""
        dtype, each = self.one(np.int8, self.dtype), self.one((), columns)
        zero = self.near_middle((), 9, dtype) if self.one(0, 1) else self.near_middle((), 1, dtype)
        return self.near_middle(shape, 55, dtype), self.scale(0.01, each), np.full(each, zero)

    def window(self, rank):
        kernel = self.rng.integers(2, 4, rank).tolist()
        padding = self.one(
            {"pads": self.rng.integers(0, 2, 2 * rank).tolist()},
            {"pads": [1] * 2 * rank},
            {"auto_pad": self.one("SAME_UPPER", "SAME_LOWER", "VALID")},
        )
        return {
            "kernel_shape": kernel,
            "strides": self.rng.integers(1, 3, rank).tolist(),
            **padding,
        }

    def image(self, rank, channels_last):
        space = " ".join(["s", "6", "4"][:rank])
        return self.tensor(f"n {space} 4" if channels_last else f"n 4 {space}")


def binary(draw, about):
    a, b = draw.one(("n s 8", "n s 8"), ("n s 8", "8"), ("s 1", "n 1 8"), ("", "n s 8"))
    operands = [draw.tensor(a), *draw.range(), draw.tensor(b), *draw.range(), *draw.range(about)]
    return operands, {}


def unary(draw, about, **attributes):
    return [draw.tensor("n s 9"), *draw.range(0.03, True), *draw.range(about, True)], attributes


def softmax(draw):
    # ONNX Runtime's int8 kernel wraps instead of saturating, so the peaks stay in range.
    result = [
        draw.one(np.float32(1 / 256), draw.scale(0.007)),
        draw.dtype(np.iinfo(draw.dtype).min),
    ]
    attributes = {"opset": draw.one(11, 13), **draw.one({}, {"axis": 1}, {"axis": -1}, {"axis": 2})}
    return [draw.tensor("n s 9"), *draw.range(0.01), *result], attributes


def concat(draw):
    result = draw.range()
    pieces = [draw.tensor("n s 3"), *result, draw.tensor("n s 3"), *draw.range()]
    return result + pieces, {"axis": draw.one(0, 1, -1)}


def where(draw):
    draw.range = lambda: [draw.scale(), draw.near_middle((), 40)]  # ONNX Runtime needs constants
    result = draw.range()
    a = [draw.tensor("n s 8"), *draw.range()]
    b = [draw.tensor(draw.one("n s 8", "8")), *draw.one(result, draw.range())]
    return [integers(draw.one("n s 8", "s 1"), 0, 2, bool), *a, *b, *result], {}


def average_pool(draw):
    rank, last = draw.one(1, 2, 3), draw.one(0, 1)
    flags = {
        "channels_last": last,
        "count_include_pad": draw.one(0, 1),
        "ceil_mode": draw.one(0, 1),
    }
    return [draw.image(rank, last), *draw.range(), *draw.range(0.02)], draw.window(rank) | flags


def global_average_pool(draw):
    last = draw.one(0, 1)
    ranges = [
        *draw.range(),
        *draw.range(
            0.015,
        ),
    ]
    return [draw.image(draw.one(1, 2, 3), last), *ranges], {"channels_last": last}


def max_pool(draw):
    rank = draw.one(1, 2, 3)
    return [draw.image(rank, True)], draw.window(rank) | {"ceil_mode": draw.one(0, 1)}


def conv(draw):
    rank, last, group = draw.one(1, 2, 2, 3), draw.one(0, 1, 1), draw.one(1, 1, 2, 4)
    window = draw.window(rank)
    weights = draw.weights((8, 4 // group, *window["kernel_shape"]), (8,))
    bias = draw.one(None, draw.rng.integers(-999, 999, 8, np.int32))
    ranges = draw.range(), draw.range(0.05)
    operands = [draw.image(rank, last), *ranges[0], *weights, *ranges[1], bias]
    return operands, window | {"channels_last": last, "group": group}


def gemm(draw):
    flip_a, flip_b = draw.one(0, 1), draw.one(0, 1)
    weights = draw.weights((6, 20) if flip_b else (20, 6), (6,))
    c = draw.one(None, *(integers(dims, -999, 999, np.int32) for dims in ("6", "n 6", "n 1", "")))
    a = [draw.tensor("20 n" if flip_a else "n 20"), *draw.range()]
    operands = [*a, *weights, c, *draw.one([], draw.range(0.05))]
    return operands, {"transA": flip_a, "transB": flip_b, "alpha": draw.one(1.0, 0.7)}


def matmul_to_float(draw):
    shape, columns = draw.one(((20, 6), (6,)), ((20, 6), (1, 6)), ((2, 20, 6), (2, 1, 6)))
    b, b_scale, b_zero = draw.weights(shape, columns)
    a_scale, a_zero = draw.range(optional=True)
    optional = [a_zero, draw.one(b_zero, None) if b.dtype == np.int8 else b_zero]
    a = draw.tensor(draw.one("n 2 s 20", "s 20"))
    return [a, b, a_scale, b_scale, *optional, draw.one(None, normal(6))], {}


def dynamic_matmul(draw):
    weights = draw.weights((20, 6), (6,))
    return [draw.one("n s 20", "s 20", "20"), *weights, draw.one(None, normal(6))], {}


def attention(draw):
    draw.dtype = np.uint8
    w, w_scale, w_zero = draw.weights((16, 48), (48,))
    x_scale, x_zero = draw.range(0.01, optional=True)
    past = draw.one(None, "2 n 2 3 8")
    keys = "s+3" if past else "s"
    mask = draw.one(None, integers("n", 1, 5, np.int32), integers(f"n {keys}", 0, 3, np.int32))
    operands = [draw.tensor("n s 16"), w, normal(48), x_scale, w_scale, mask, x_zero, w_zero, past]
    attributes = draw.one({}, {"scale": 0.2}, {"mask_filter_value": -3.0}, {"unidirectional": 1})
    return operands, {"num_heads": 2, "outputs": ["y", "present"][: 1 + bool(past)], **attributes}


def embedding(draw):
    segments = draw.one(0, 1)
    tables = [draw.near_middle(shape, 127) for shape in ((11, 8), (9, 8), (2, 8), (8,), (8,))]
    scales, zeros = [draw.scale() for _ in tables], [draw.near_middle((), 9) for _ in tables]
    if not segments:
        tables[2] = scales[2] = zeros[2] = None
    ids = [integers("n s", 0, 11, np.int32), integers("n s", 0, 2, np.int32) if segments else None]
    mask = draw.one(None, Given("n s", lambda shape, seed: np.tri(*shape, 2, dtype=np.int32)))
    return [*ids, *tables, mask, *scales, *zeros], {"outputs": ["y", "lengths"], "epsilon": 1e-3}


def lstm(draw):
    direction = draw.one("forward", "reverse", "bidirectional")
    count, dtype = 1 + (direction == "bidirectional"), draw.dtype
    each = draw.one((count,), (count, 24))
    w, r = (draw.near_middle((count, width, 24), 60) for width in (5, 6))
    zero = np.full(each, 125 if dtype == np.uint8 else 0, dtype)
    state = draw.one(None, f"{count} n 6")
    bias, peepholes = (draw.one(None, normal(count, size, scale=0.3)) for size in (48, 18))
    ranges = [draw.scale(0.01, each), zero, draw.scale(0.01, each), zero]
    attributes = draw.one({}, {"clip": 0.8}, {"input_forget": 1})
    attributes |= {"direction": direction, "hidden_size": 6, "outputs": ["y", "h", "c"]}
    return ["s n 5", w, r, bias, None, state, state, peepholes, *ranges], attributes


NODES = {
    "QLinearAdd": lambda draw: binary(draw, 0.05),
    "QLinearMul": lambda draw: binary(draw, 0.1),
    "QLinearSigmoid": lambda draw: unary(draw, 0.008),
    "QLinearLeakyRelu": lambda draw: unary(draw, 0.02, **draw.one({}, {"alpha": 0.3})),
    "QLinearSoftmax": softmax,
    "QLinearConcat": concat,
    "QLinearWhere": where,
    "QLinearAveragePool": average_pool,
    "QLinearGlobalAveragePool": global_average_pool,
    "NhwcMaxPool": max_pool,
    "QLinearConv": conv,
    "QGemm": gemm,
    "MatMulIntegerToFloat": matmul_to_float,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "QAttention": attention,
    "QEmbedLayerNormalization": embedding,
    "DynamicQuantizeLSTM": lstm,
}


def drawn(op, seed):
    operands, attributes = NODES[op](Draw(seed))
    opset = attributes.pop("opset", None)
    proto, feeds = node_model(f"com.microsoft.{op}", operands, SIZES, **attributes)
    if opset:
        proto.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return proto, feeds


def assert_same_but_for_ties(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    gaps = abs(got.astype(int) - expected)
    assert gaps.max() <= 1
    assert gaps.sum() <= 1 + got.size // 200


@pytest.mark.parametrize("seed", seeds(quick=1, thorough=12))
@pytest.mark.parametrize("op", NODES)
def test_against_onnx_runtime(op, seed, target):
    proto, feeds = drawn(op, seed)
    expected = oracle(proto, threads=1)  # each thread of an LSTM measures its own range
    engine = glassrt.build(proto, target=target, opt_level=0)
    for feed in feeds:
        got, wanted = engine.run(feed), expected(feed)
        if wanted["y"].dtype.itemsize == 1:
            assert_same_but_for_ties(got["y"], wanted["y"])
        else:
            assert_matches(got, wanted)


def test_an_lstm_stops_at_each_length(target):
    """Padding enters the measured ranges differently, which is worth a step of 8 bits."""
    operands, attributes = lstm(Draw(2))
    operands[4] = integers("n", 1, 5, np.int32)
    proto, (feed, _) = node_model(
        "com.microsoft.DynamicQuantizeLSTM", operands, SIZES, **attributes
    )
    got = glassrt.build(proto, target=target, opt_level=0).run(feed)
    assert_matches(got, oracle(proto)(feed), 2 / 255)


@pytest.mark.parametrize(("axes", "keepdims"), [([1], 0), ([0, -1], 1)])
def test_reduce_mean(axes, keepdims, target):
    """ONNX Runtime has no kernel for it."""
    ranges = [np.float32(0.031), np.uint8(120), np.float32(0.0173), np.uint8(131)]
    operands = [integers("n s 9", 0, 256, np.uint8), *ranges]
    proto, feeds = node_model(
        "com.microsoft.QLinearReduceMean", operands, SIZES, axes=axes, keepdims=keepdims
    )
    engine = glassrt.build(proto, target=target, opt_level=0)
    for feed in feeds:
        mean = ((feed["x0"] - 120.0) * 0.031).mean(tuple(axes), keepdims=bool(keepdims))
        expected = np.clip(np.rint(mean / 0.0173) + 131, 0, 255).astype(np.uint8)
        assert_same_but_for_ties(engine.run(feed)["y"], expected)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type, target):
    codes = np.random.default_rng(0).integers(0, 256, 74, np.uint8)
    attributes = {"K": 21, "N": 7, "block_size": 16, "quant_type": quant_type}
    operands = ["n s 21", codes, abs(normal(10))]
    proto, (feed, _) = node_model("com.microsoft.MatMulBnb4", operands, SIZES, **attributes)
    got = glassrt.build(proto, target=target, opt_level=0).run(feed)
    assert_matches(got, oracle(proto)(feed), 1e-5)


@pytest.mark.parametrize("op", ["QGemm", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
def test_products_take_8_bits(op):
    steps = glassrt.build(drawn(op, 0)[0], target="emulator", opt_level=0).describe()["steps"]
    assert {step["operand_type"] for step in steps if step.get("multiply_adds")} == {"int8"}


def test_a_quantized_residual_block_is_two_kernels(tmp_path, target):
    proto = model(
        """(float[n,16,6,6] x) => (float[n,16,6,6] y) {
            a = Conv<pads=[1,1,1,1]>(x, w)  b = LeakyRelu(a)  c = Conv(b, v)  d = Add(c, x)
            gate = Sigmoid(d)  y = Mul(d, gate) }""",
        w=normal(16, 16, 3, 3, scale=0.1),
        v=normal(16, 16, 1, 1, scale=0.3),
    )
    feed, path = {"x": normal(2, 16, 6, 6)}, tmp_path / "quantized.onnx"
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    form = quantization.QuantFormat.QOperator
    quantization.quantize_static(proto, path, SampleReader([feed]), form, **settings)
    engine = glassrt.build(path, target=target, opt_level=0)
    assert_matches(engine.run(feed), oracle(onnx.load(path))(feed), 1e-3)
    steps = engine.describe()["steps"]
    assert [step["operand_type"] for step in steps] == [None, "int8", "int8"]  # after rounding x


@pytest.mark.parametrize(
    ("op", "position", "operand", "problem"),
    [
        ("QLinearAdd", 1, np.float32([1, 2]), "must be a single number"),
        ("QLinearAdd", 2, np.int8(0), "zero point is int8, but its tensor is uint8"),
        ("QLinearSigmoid", 0, "n s 9", "must be int8 or uint8, not float32"),
        ("QGemm", 0, integers("n s 20", 0, 9, np.uint8), "must be matrices"),
    ],
)
def test_operands_that_do_not_fit(op, position, operand, problem):
    operands, attributes = NODES[op](Draw(0))
    operands[position] = operand
    proto, _ = node_model(f"com.microsoft.{op}", operands, SIZES, **attributes)
    with pytest.raises(glassrt.GlassError, match=problem):
        glassrt.build(proto, target="cpu")


def test_small_measured_scales_keep_their_digits_in_fp16(target):
    """The two scales' product is about 7e-8, the least that FP16 holds."""
    proto = model(
        """(float[n,16] x) => (y) {
            h = MatMul(x, v)  y = com.microsoft.DynamicQuantizeMatMul(h, w, scale) }""",
        v=normal(16, 16, scale=0.003),
        w=Draw(1).near_middle((16, 16), 60),
        scale=3e-4,
    )
    check(proto, {"x": normal(8, 16)}, target=target, precision="fp16")


def test_depthwise_filters_and_pools_read_their_images_in_8_bits(target):
    draw = Draw(0)
    proto = model(
        """(uint8[1,8,9,9] x) => (y) {
            a = QLinearConv(x, s, z, w, ws, wz, s, z)
            b = QLinearConv<group=8, pads=[1,1,1,1]>(a, s, z, d, ws, wz, s, z)
            c = com.microsoft.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(b, s, z, t, z)
            y = com.microsoft.QLinearGlobalAveragePool(c, t, z, t, z) }""",
        w=draw.near_middle((8, 8, 1, 1), 60, np.int8),
        d=draw.near_middle((8, 1, 3, 3), 60, np.int8),
        **{"s": 0.031, "t": 0.0173, "ws": 0.0071, "z": np.uint8(117), "wz": np.int8(0)},
    )
    engine = check(proto, {"x": draw.near_middle((1, 8, 9, 9), 127)}, target=target)
    stored = {x["dtype"] for step in engine.describe()["steps"] for x in step["outputs"]}
    assert stored <= {"int8", "uint8"}
