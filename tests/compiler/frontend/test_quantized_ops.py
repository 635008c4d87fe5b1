"""Narrow types against ml_dtypes, and integer products against exact NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt import backend
from tests.support.models import check, model, normal

SMALL_FLOATS = [
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]


def cast(x, dtype, target, **attributes):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = onnx.helper.make_node("Cast", ["x"], ["y"], to=to, **attributes)
    return backend.run_node(node, [x], target=target, opt_level=0)[0]


def assert_same_floats(got, expected):
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_every_small_float_and_every_tie_between_two(target, name):
    dtype = getattr(ml_dtypes, name)
    limits = ml_dtypes.finfo(dtype)
    every = np.arange(1 << limits.bits, dtype=np.uint8).view(dtype)
    assert_same_floats(cast(every, np.float32, target), every)

    values = np.unique(every.astype(np.float32))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
    x = np.concatenate([values, ties, *near, np.float32([0, -0.0, 1e-45, 3e38, np.inf, -np.inf])])
    with np.errstate(all="ignore"):
        assert_same_floats(cast(x, dtype, target, saturate=0), x.astype(dtype))
    largest = float(limits.max)
    assert_same_floats(cast(x, dtype, target), x.clip(-largest, largest).astype(dtype))


@pytest.mark.parametrize(
    ("mode", "saturate", "codes"),
    [
        ("up", 1, [0, 0, 1, 127, 128, 128, 254, 254, 255]),
        ("down", 1, [0, 0, 0, 127, 127, 127, 254, 254, 255]),
        ("nearest", 0, [255, 0, 1, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_powers_of_two_round_as_asked(target, mode, saturate, codes):
    x = np.float32([0, 2.0**-127, 1.5 * 2.0**-127, 1, 1.4, 1.5, 3e38, np.inf, np.nan])
    y = cast(x, ml_dtypes.float8_e8m0fnu, target, round_mode=mode, saturate=saturate)
    assert y.view(np.uint8).tolist() == codes


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_small_integers_wrap(target, name):
    dtype, x = getattr(ml_dtypes, name), np.arange(-20, 20)
    limits = ml_dtypes.iinfo(dtype)
    wrapped = (x - limits.min) % (1 << limits.bits) + limits.min
    y = cast(x, dtype, target)
    np.testing.assert_array_equal(y.astype(np.int64), wrapped)
    np.testing.assert_array_equal(cast(y, np.float16, target), wrapped)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_bitcast_of_half_types(target, dtype):
    x = normal(9).astype(dtype)
    for given, wanted in ((x, x.view(np.int16)), (x.view(np.int16), x)):
        to = onnx.helper.np_dtype_to_tensor_dtype(wanted.dtype)
        node = onnx.helper.make_node("BitCast", ["x"], ["y"], to=to)
        (y,) = backend.run_node(node, [given], target=target, opt_level=0)
        assert (y.dtype, y.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_blocked_quantization_with_a_short_last_block(target):
    proto = model(
        """(float[n,7] x, float[n,3] scale, int8[n,3] zero) => (int8[n,7] q, float[n,7] y) {
        q = QuantizeLinear<axis=1, block_size=3>(x, scale, zero)
        y = DequantizeLinear<axis=1, block_size=3>(q, scale, zero) }""",
        opset=21,
    )
    zero = np.int8([[0, 5, -100], [1, 2, 3]])
    feed = {"x": normal(2, 7, scale=30), "scale": abs(normal(2, 3)), "zero": zero}
    check(proto, feed, target=target)


def test_dynamic_quantization(target):
    proto = model("""(float[n,5] x) => (uint8[n,5] y, float scale, uint8 zero) {
        y, scale, zero = DynamicQuantizeLinear(x) }""")
    check(proto, {"x": normal(4, 5)}, {"x": np.zeros((2, 5), np.float32)}, target=target)


def large_bytes(*shape):
    return np.random.default_rng(shape).integers(200, 256, shape, np.uint8)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("inner", "declared"), [(200, "200"), (1024, "1024"), (701, "k")])
def test_integer_matmul_is_exact_past_24_bits(target, precision, inner, declared):
    a, b, zeros = large_bytes(2, 3, inner), large_bytes(inner, 5), np.uint8([0, 1, 2, 3, 255])
    proto = model(
        f"""(uint8[n,3,{declared}] a, uint8[{declared},5] b, uint8 zero) => (int32[n,3,5] y) {{
        y = MatMulInteger(a, b, zero, zeros) }}""",
        zeros=zeros,
    )
    engine = glassrt.build(proto, precision, target=target, opt_level=0)
    y = engine.run({"a": a, "b": b, "zero": np.uint8(3)})["y"]
    np.testing.assert_array_equal(y, (a.astype(np.int64) - 3) @ (b.astype(np.int64) - zeros))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("channels", "group"), [(64, 2), (1, 4)])
def test_integer_convolution_is_exact_past_24_bits(target, precision, channels, group):
    proto = model(
        f"""(uint8[n,{channels * group},h,w] x) => (int32[n,4,?,?] y) {{
        y = ConvInteger<group={group}, pads=[1,0,1,1]>(x, weights, zero) }}""",
        weights=large_bytes(4, channels, 3, 3),
        zero=np.uint8(2),
    )
    check(proto, {"x": large_bytes(1, channels * group, 3, 4)}, target=target, precision=precision)


def test_quantized_convolution_with_a_scale_for_each_filter(target):
    proto = model(
        """(uint8[n,3,h,w] x) => (uint8[n,4,?,?] y) {
        y = QLinearConv<strides=[2,1]>(x, xs, xz, weights, ws, wz, ys, yz, bias) }""",
        weights=normal(4, 3, 2, 2, scale=30).astype(np.int8),
        ws=np.float32([0.01, 0.02, 0.03, 0.3]),
        wz=np.zeros(4, np.int8),
        bias=np.int32([100, -2000, 0, 7]),
        xs=0.05,
        xz=np.uint8(220),
        ys=0.11,
        yz=np.uint8(121),
    )
    check(proto, {"x": large_bytes(2, 3, 5, 4)}, target=target)


@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn", "float8_e8m0fnu"])
def test_narrow_weights_are_moved_saved_and_loaded(target, name, tmp_path):
    dtype = getattr(ml_dtypes, name)
    table = np.random.default_rng(0).choice([1, 2, 4], (20, 6)).astype(np.float32).astype(dtype)
    proto = model(
        """(int64[n] ids) => (float[?,?] y) {
        rows = Gather(table, ids)
        shape = Shape(rows)
        filled = ConstantOfShape(shape)
        both = Concat<axis=0>(rows, filled)
        padded = Pad(both, pads, four)
        turned = Transpose(padded)
        y = Cast<to=1>(turned) }""",
        opset=25,
        table=table,
        pads=np.int64([0, 1, 0, 0]),
        four=np.float32(4).astype(dtype),
    )
    two = onnx.numpy_helper.from_array(np.float32([2]).astype(dtype))
    proto.graph.node[2].attribute.append(onnx.helper.make_attribute("value", two))
    glassrt.build(proto, target=target, opt_level=0).save(tmp_path / "narrow.engine")
    y = glassrt.load(tmp_path / "narrow.engine", target).run({"ids": np.int64([19, 3])})["y"]
    both = np.vstack([table[[19, 3]].astype(np.float32), np.full((2, 6), 2)])
    np.testing.assert_array_equal(y, np.pad(both, [(0, 0), (1, 0)], constant_values=4).T)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_quantize_dequantize_model(target, precision):
    proto = model(
        """(float[n,32] x) => (float[n,16] y) {
        q = QuantizeLinear(x, scale, zero)
        left = DequantizeLinear(q, scale, zero)
        right = DequantizeLinear<axis=0, block_size=16>(weights, scales)
        y = MatMul(left, right) }""",
        opset=21,
        scale=0.02,
        zero=np.int8(3),
        weights=normal(32, 16, scale=3).clip(-8, 7).astype(ml_dtypes.int4),
        scales=abs(normal(2, 16)),
    )
    check(proto, {"x": normal(5, 32)}, target=target, precision=precision)
