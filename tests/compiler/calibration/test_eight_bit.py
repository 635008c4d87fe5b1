"""INT8 and FP8: models that are already quantized, and plain ones that are calibrated."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import glassrt
from glassrt.compiler.calibration.histogram import Histogram
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.runtime.target import gpu_architecture
from tests.support.marks import thorough
from tests.support.models import SampleReader, assert_matches, model, normal, oracle, relative_error

# One rounding to 8 bits costs about 1% in INT8 and 2.5% in FP8, and each layer has two.
LOSS = {"int8": 0.05, "fp8": 0.1}


def residual_net():
    proto = model(
        """(float[n,3,12,11] x) => (y) {
            stem = Conv<pads=[1,1,1,1]>(x, w0, b)  a = Relu(stem)
            narrow = Conv(a, w1)  r = Relu(narrow)
            wide = Conv<pads=[1,1,1,1]>(r, w2, b)  sum = Add(wide, a)  c = Relu(sum)
            down = Conv<strides=[2,2], pads=[1,0,1,1]>(c, w3)  d = Relu(down)
            pooled = GlobalAveragePool(d)  flat = Flatten(pooled)
            y = Gemm<transB=1>(flat, w4) }""",
        **{
            f"w{number}": normal(*shape, scale=np.prod(shape[1:]) ** -0.5)
            for number, shape in enumerate(
                [(32, 3, 3, 3), (24, 32, 1, 1), (32, 24, 3, 3), (48, 32, 3, 3), (10, 48)]
            )
        },
        b=normal(32, scale=0.1),
    )
    return proto, [{"x": normal(2, 3, 12, 11, seed=seed)} for seed in range(5)]


def feed_forward():
    proto = model(
        """(float[n,t,48] x) => (y) {
            normed = LayerNormalization(x, g)  up = MatMul(normed, w0)  h = Add(up, b)
            active = Gelu(h)  down = MatMul(active, w1)  y = Add(down, normed) }""",
        20,
        g=1 + normal(48, scale=0.1),
        w0=normal(48, 112, scale=0.15),
        b=normal(112, scale=0.1),
        w1=normal(112, 48, scale=0.1),
    )
    return proto, [{"x": normal(2, 37, 48, seed=seed)} for seed in range(5)]


def kernel_names(engine):
    return [step["tactic"].split(":")[0] for step in engine.describe()["steps"]]


def build(proto, precision, target, **options):
    try:
        return glassrt.build(proto, precision, target=target, **{"opt_level": 0} | options)
    except glassrt.BuildError as error:
        if "has no FP8" not in str(error):
            raise
        pytest.skip(str(error))


def error_of(engine, proto, feed):
    return relative_error(engine.run(feed)["y"], oracle(proto)(feed)["y"])


@pytest.mark.parametrize("precision", LOSS)
def test_per_token_scales_do_not_underflow(precision, target):
    proto = model(
        "(float[18,64] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }",
        w=normal(64, 64, scale=0.01),
    )
    engine = build(proto, precision, target, calibration="per-token")
    assert error_of(engine, proto, {"x": normal(18, 64, scale=0.1)}) < LOSS[precision]


@pytest.mark.parametrize("make", [residual_net, feed_forward])
@pytest.mark.parametrize(
    ("precision", "calibration"),
    [("int8", method) for method in ("max", "percentile", "entropy", "per-token")]
    + [("fp8", None), ("fp8", "per-token")],
)
def test_plain_models(make, precision, calibration, target):
    proto, (feed, *samples) = make()
    samples = None if calibration == "per-token" else samples
    engine = build(proto, precision, target, samples=samples, calibration=calibration)
    assert 1e-3 < error_of(engine, proto, feed) < LOSS[precision]
    if target != "cpu":
        heavy = [name for name in kernel_names(engine) if name.startswith(("conv", "matmul"))]
        assert all(name.endswith(precision) for name in heavy[make is residual_net :])


def test_activations_stay_in_8_bits_between_convolutions():
    proto, feeds = residual_net()
    steps = build(proto, "int8", "emulator", samples=feeds).describe()["steps"]
    written = [[item.split("[")[0] for item in step["writes"]] for step in steps]
    assert written[1:4] == [["int8"]] * 3


def test_other_ranges_need_no_other_kernels():
    proto, feeds = residual_net()
    first, second = (build(proto, "int8", "emulator", samples=feed) for feed in feeds[:2])
    assert first.describe()["kernels"] == second.describe()["kernels"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_rounding_is_to_even_before_the_zero_point(dtype, target):
    x = np.float32([0.25, 0.75, 1.25, -0.25, -0.75, 1e9, -1e9, np.inf, -np.inf, 63.3, 0.3, -0.0])
    proto = model("(float[12] x) => (y) { y = QuantizeLinear(x, s, z) }", s=0.5, z=dtype(3))
    assert_matches(build(proto, "fp32", target).run({"x": x}), oracle(proto)({"x": x}))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("choice", [{}, {"splits": 2}, {"tma": 2}, {"tma": 2, "resident": 1}])
def test_tactics_agree_with_plain_arithmetic(precision, choice, kernel_target, tactic_order):
    tactic_order(lambda tactics: [ContractionTactic(64, 64, 32, stages=3, **choice)])
    w0, w1, x = normal(128, 192), normal(192, 80), normal(150, 128)
    proto = model("(float[150,128] x) => (y) { h = MatMul(x, w0) y = MatMul(h, w1) }", w0=w0, w1=w1)
    engine = build(proto, precision, kernel_target, samples={"x": x}, calibration="max")

    def rounded(a, largest):
        if precision == "int8":
            return np.clip(np.rint(a * (127 / largest)), -128, 127) * (largest / 127)
        steps = np.clip(a * (448 / largest), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        return steps.astype(np.float32) * (largest / 448)

    h = rounded(x, abs(x).max()) @ rounded(w0, abs(w0).max(0))
    y = rounded(h, abs(x @ w0).max()) @ rounded(w1, abs(w1).max(0))
    assert_matches(engine.run({"x": x}), {"y": y}, LOSS[precision] / 10)


@pytest.mark.parametrize(("channels", "resident"), [(32, 0), (32, 1), (96, 1)])
def test_the_tma_loads_a_residual(channels, resident, kernel_target, tactic_order):
    choice = ContractionTactic(64, 64, 32, tma=3, resident=resident, stages=3)
    tactic_order(lambda tactics: [choice])
    proto = model(
        """(float[2,16,13,11] x) => (y) {
            a = Conv(x, w0)  narrow = Conv(a, w1)  wide = Conv(narrow, w2)
            sum = Add(wide, a)  r = Relu(sum)  y = Conv(r, w1) }""",
        w0=normal(80, 16, 1, 1, scale=0.25),
        w1=normal(channels, 80, 1, 1, scale=0.1),
        w2=normal(80, channels, 1, 1, scale=0.1),
    )
    feed = {"x": normal(2, 16, 13, 11)}
    engine, simulated = (build(proto, "int8", t, samples=feed) for t in (kernel_target, "cpu"))
    assert any("matrix3.store" in kernel["source"] for kernel in engine.describe()["kernels"])
    assert error_of(engine, proto, feed) < LOSS["int8"]
    assert_matches(engine.run(feed), simulated.run(feed), LOSS["int8"] / 10)


def test_calibrated_int8_rounds_to_even_and_saturates(target):
    proto = model("(float[1,16] x) => (y) { y = MatMul(x, w) }", w=np.eye(16, dtype=np.float32))
    engine = build(proto, "int8", target, samples={"x": np.full((1, 16), 127, np.float32)})
    x = [
        0.5,
        1.5,
        2.5,
        -0.5,
        -1.5,
        3.4,
        -3.6,
        126.6,
        128,
        -129,
        1e30,
        np.inf,
        -np.inf,
        np.nan,
        7,
        0,
    ]
    wanted = [0, 2, 2, 0, -2, 3, -4, 127, 127, -128, 127, 127, -128, 0, 7, 0]
    np.testing.assert_allclose(engine.run({"x": np.float32([x])})["y"], [wanted], 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_tuner_accepts_8_bit_candidates(precision):
    proto, (feed, *samples) = feed_forward()
    shapes = {"x": [(1, 1, 48), (8, 128, 48), (8, 128, 48)]}
    engine = build(proto, precision, "cuda", samples=samples, shapes=shapes, opt_level=2)
    assert error_of(engine, proto, feed) < LOSS[precision]
    tried = [trial for step in engine.describe()["steps"] for trial in step["tried"]]
    assert tried
    assert [trial for trial in tried if trial.get("failure")] == []


@pytest.mark.parametrize("make", [residual_net, feed_forward])
@pytest.mark.parametrize(
    ("precision", "architecture"), [thorough("int8", "sm_86"), ("int8", "sm_90"), ("fp8", "sm_90")]
)
def test_compiles(make, precision, architecture):
    proto, feeds = make()
    engine = glassrt.build(proto, precision, target=architecture, samples=feeds)
    assert any(name.endswith(precision) for name in kernel_names(engine))


INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
SCHEMES = {
    "asymmetric": {},
    "symmetric by channel": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "unsigned": {"activation_type": UINT8, "weight_type": UINT8},
    "operators": {"quant_format": quantization.QuantFormat.QOperator},
    "dynamic": {"weight_type": UINT8},
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_models_that_onnx_runtime_quantized(scheme, precision, target, tmp_path):
    proto, (feed, *samples) = residual_net()
    options = SCHEMES[scheme]
    if scheme == "dynamic":
        quantization.quantize_dynamic(proto, tmp_path / "q.onnx", **options)
    else:
        only = {"op_types_to_quantize": ["Conv"]} if scheme == "operators" else {}
        quantization.quantize_static(
            proto, tmp_path / "q.onnx", SampleReader(samples), **options | only
        )
    quantized = onnx.load(tmp_path / "q.onnx")
    engine = build(quantized, precision, target)
    assert error_of(engine, quantized, feed) < 1e-2  # a tie may fall on the other step
    if target != "cpu":
        assert "conv" not in kernel_names(engine)
        assert kernel_names(engine).count("conv_int8") >= 4


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_model_quantized_to_fp8(precision, target):
    float8 = ml_dtypes.float8_e4m3fn
    proto = model(
        """(float[n,64] x) => (y) {
            q = QuantizeLinear(x, s, zero)  a = DequantizeLinear(q, s)
            b = DequantizeLinear<axis=1>(w, scales)  y = MatMul(a, b) }""",
        21,
        s=0.01,
        zero=np.zeros((), float8),
        w=normal(64, 24, scale=50).astype(float8),
        scales=abs(normal(24, scale=0.01)),
    )
    engine = build(proto, precision, target)
    assert error_of(engine, proto, {"x": normal(19, 64)}) < 1e-2
    assert ("matmul_fp8" in kernel_names(engine)) == (precision == "fp8" and target != "cpu")


def long_fp8_sum(op):
    """Sums of 16,384 positive products, over which a short accumulator's losses add up."""
    shapes = {"MatMul": ((128, 16384), (16384, 64)), "Conv": ((1, 1024, 11, 11), (64, 1024, 4, 4))}
    rng, float8 = np.random.default_rng(0), ml_dtypes.float8_e4m3fn
    x, w = (rng.random(shape).astype(float8) for shape in shapes[op])
    inputs, feed = f"(float{list(x.shape)} x) => (y)", {"x": x.astype(np.float32)}
    proto = model(
        f"""{inputs} {{ q = QuantizeLinear(x, s, zero)  a = DequantizeLinear(q, s)
            b = DequantizeLinear(w, s)  y = {op}(a, b) }}""",
        21,
        s=1.0,
        zero=np.zeros((), float8),
        w=w,
    )
    plain = model(f"{inputs} {{ y = {op}(x, w) }}", w=w.astype(np.float32))
    return proto, feed, oracle(plain)(feed)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.parametrize(("depth", "tma"), [(32, 0), (64, 0), (128, 1), (256, 0), (256, 1)])
def test_long_fp8_sums_are_kept_in_fp32(op, depth, tma, tactic_order):
    if depth > 128 and gpu_architecture(0) != 90:
        pytest.skip("only Hopper is given such deep tiles")
    tactic_order(lambda _: [ContractionTactic(64, 64, depth, stages=3, tma=tma)])
    proto, feed, expected = long_fp8_sum(op)
    engine = build(proto, "fp8", "cuda")
    assert any(name.endswith("_fp8") for name in kernel_names(engine))
    assert_matches(engine.run(feed), expected, 2e-3)


@pytest.mark.parametrize(("op", "card"), [("MatMul", "sm_89"), ("Conv", "sm_90")])
def test_fp8_kernels_ask_for_short_sums(op, card):
    engine = glassrt.build(long_fp8_sum(op)[0], "fp8", target=card)
    source = "".join(kernel["source"] for kernel in engine.describe()["kernels"])
    limits = re.findall(r"max_num_imprecise_acc=(\d+)", source)
    assert len(limits) == source.count("tl.dot(") > 0
    assert max(map(int, limits)) <= 128


def test_ranges_are_never_made_up():
    with pytest.raises(glassrt.BuildError, match="needs the ranges"):
        glassrt.build(feed_forward()[0], "int8", target="cpu")


def test_fp8_is_refused_on_a_card_without_it():
    with pytest.raises(glassrt.BuildError, match="sm_86 has no FP8"):
        glassrt.build(feed_forward()[0], "fp8", target="sm_86", calibration="per-token")


def test_a_cache_or_a_saved_engine_stands_in_for_samples(tmp_path):
    proto, (feed, *samples) = feed_forward()
    cache = tmp_path / "ranges.json"
    first = build(proto, "int8", "cpu", samples=samples, calibration_cache=cache)
    second = build(proto, "int8", "cpu", calibration_cache=cache)
    for engine in (second, glassrt.load(first.serialize(), "cpu")):
        assert engine.run(feed)["y"].tobytes() == first.run(feed)["y"].tobytes()

    before = json.loads(cache.read_text())
    build(proto, "int8", "cpu", samples=samples[:1], calibration_cache=cache)
    assert json.loads(cache.read_text())["reaches"] != before["reaches"]
    with pytest.raises(glassrt.BuildError, match="no entropy calibration"):
        build(proto, "int8", "cpu", calibration_cache=cache, calibration="entropy")
    with pytest.raises(glassrt.BuildError, match="another model"):
        build(residual_net()[0], "int8", "cpu", calibration_cache=cache)
    cache.write_text(cache.read_text()[:-20])
    with pytest.raises(glassrt.BuildError, match="damaged"):
        build(proto, "int8", "cpu", calibration_cache=cache)


def test_tensorrts_calibration_cache(tmp_path):
    proto, (feed, *_) = feed_forward()
    scale = np.array(4 / 127, ">f4").tobytes().hex()
    text = f"TRT-8600-EntropyCalibration2\r\nnormed: {scale}\r\nactive: {scale}\r\n"
    (tmp_path / "cache").write_text(text)
    engine = build(proto, "int8", "emulator", calibration_cache=tmp_path / "cache")
    assert kernel_names(engine).count("matmul_int8") == 2
    assert error_of(engine, proto, feed) < LOSS["int8"]


def test_clipping_ignores_rare_outliers():
    histogram, values = Histogram(), normal(200_000)
    histogram.add(values)
    histogram.add(np.float32([60, np.inf, 0]))
    assert histogram.reach("max") == 60
    assert histogram.reach("percentile") == pytest.approx(np.percentile(abs(values), 99.99), 0.02)
    assert 3 < histogram.reach("entropy") < 8
