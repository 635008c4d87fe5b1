"""MatMulNBits and GatherBlockQuantized against ONNX Runtime, and the trt domain against NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt.support.errors import GlassError
from tests.support.marks import thorough
from tests.support.models import assert_matches, check, model, normal, step_titles
from tests.support.packed_models import OPSET, random_codes

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def random_bytes(*shape):
    return random_codes("uint8", *shape)


def is_packed(engine):
    return any("unpack" in title for title in step_titles(engine))


def n_bits(k=80, n=12, bits=4, block=32, zeros=None, groups=None, dtype=np.float32, **changed):
    count = -(-k // block)
    tensors = {
        "b": random_bytes(n, count, block * bits // 8),
        "scales": normal(n, count, scale=2.0**-bits, dtype=dtype),
        "zeros": {
            None: None,
            "bytes": random_bytes(n, -(-count * bits // 8)),
            "floats": normal(n, count, seed=1, dtype=dtype) + (1 << bits - 1),
        }[zeros],
        "groups": groups,
        "bias": normal(n, dtype=dtype),
    }
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block}
    for name, value in changed.items():
        (tensors if name in tensors else attributes)[name] = value
    names = ", ".join('""' if x is None else name for name, x in tensors.items())
    written = ", ".join(f"{name}={value}" for name, value in attributes.items())
    kind = "float" if dtype == np.float32 else "float16"
    text = f"({kind}[b,s,{k}] x) => (y) {{ y = com.microsoft.MatMulNBits<{written}>(x, {names}) }}"
    return model(text, **{name: x for name, x in tensors.items() if x is not None})


@pytest.mark.parametrize(
    "settings",
    [
        {"zeros": "bytes"},
        {"zeros": "floats", "k": 17, "block": 16},
        {"bits": 8, "zeros": "bytes", "block": 128},
        {"bits": 2, "zeros": "bytes", "block": 16},
        thorough({"bits": 2, "k": 256, "block": 64}),
        thorough({"bits": 8, "n": 1, "accuracy_level": 1}),
    ],
    ids=str,
)
def test_matmul_n_bits(settings, target):
    k = settings.get("k", 80)
    feeds = [{"x": normal(*rows, k)} for rows in ((1, 1), (2, 9), (1, 0))]
    assert is_packed(check(n_bits(**settings), *feeds, target=target))


def test_matmul_n_bits_in_fp16(target):
    proto, feed = n_bits(zeros="bytes", dtype=np.float16), {"x": normal(1, 7, 80, dtype=np.float16)}
    assert is_packed(check(proto, feed, target=target, precision="fp16"))


@pytest.mark.parametrize("balanced", [True, False])
def test_channels_in_any_order_of_groups(balanced, target):
    """GPTQ's activation order stays packed. Groups of unequal sizes cannot."""
    groups = np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    groups[:20] = groups[:20] * balanced
    proto = n_bits(96, zeros="floats", groups=groups)  # ONNX Runtime would ignore packed ones
    assert is_packed(check(proto, {"x": normal(1, 5, 96)}, target=target)) == balanced


def test_weights_that_are_inputs(target):
    proto = n_bits(zeros="bytes")
    feed = {x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer}
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims)
        for x in proto.graph.initializer
    )
    del proto.graph.initializer[:]
    check(proto, feed | {"x": normal(1, 5, 80)}, target=target)


def test_an_omitted_projection_gives_its_bias(target):
    engine = glassrt.build(n_bits(b=random_bytes(0, 3, 16)), target=target)
    got = engine.run({"x": normal(2, 3, 80)})["y"]
    np.testing.assert_array_equal(got, np.broadcast_to(normal(12), (2, 3, 12)))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"K": 81}, "K is 81"),
        ({"block_size": 24}, "power of two"),
        ({"b": random_bytes(12, 3, 8)}, "B does not have the size"),
        ({"scales": normal(12, 2)}, "scales does not have the size"),
        ({"bias": normal(11)}, "bias does not have the size"),
        ({"weight_prepacked": 1}, "prepacked"),
    ],
)
def test_bad_n_bits_nodes_are_named(changed, message):
    with pytest.raises(GlassError, match=f"MatMulNBits.*{message}"):
        glassrt.build(n_bits(**changed), target="cpu")


def lookup(attributes, data, scales, zeros=None):
    more = {} if zeros is None else {"zeros": zeros}
    node = f"GatherBlockQuantized<{attributes}>(data, ids, {', '.join(['scales', *more])})"
    text = f"(int64[b,s] ids) => (y) {{ y = com.microsoft.{node} }}"
    return model(text, 23, data=data, scales=scales, **more)


LOOKUPS = {
    "int4": ("block_size=16", ("int4", 20, 40), (20, 3), ("int4", 20, 3)),
    "uint4": ("block_size=32", ("uint4", 20, 64), (20, 2), None),
    "bytes": ("block_size=16", ("uint8", 20, 24), (20, 3), ("uint8", 20, 2)),
    "2-bit": ("block_size=16, bits=2", ("uint8", 20, 8), (20, 2), None),
    "8-bit": ("block_size=16, bits=8", ("uint8", 20, 32), (20, 2), ("uint8", 20, 2)),
    "columns": ("block_size=16, gather_axis=1, quantize_axis=0", ("int4", 32, 20), (2, 20), None),
    "across": ("block_size=16, quantize_axis=0", ("uint4", 20, 6), (2, 6), ("uint4", 2, 6)),
    "middle": ("block_size=16, gather_axis=-1", ("int4", 2, 18, 20), (2, 2, 20), None),
    "fp8": ("block_size=0", ("float8_e4m3fn", 20, 24), (1, 1), None),
    "fnuz": ("block_size=0", ("float8_e4m3fnuz", 20, 24), (20, 1), None),
    "shared": ("block_size=16", ("float8_e5m2", 20, 32), (1, 2), None),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_gather_block_quantized(name, target):
    attributes, data, scales, zeros = LOOKUPS[name]
    proto = lookup(attributes, random_codes(*data), normal(*scales), zeros and random_codes(*zeros))
    feed = {"ids": np.array([[0, 19, -1, -20], [17, 20, -21, 3]])}
    assert is_packed(check(proto, feed, target=target)) == (name != "fnuz")


def test_a_tied_table_is_held_once_and_checks_its_indices(target):
    codes, scales = random_codes("int4", 512, 64), normal(512, 2)
    text = """(int64[s] ids) => (y) { t = DequantizeLinear<axis=1, block_size=32>(codes, scales)
        h = Gather(t, ids) y = Gemm<transB=1>(h, t) }"""
    proto = model(text, 21, codes=codes, scales=scales)
    engine = check(proto, {"ids": np.array([5, -1, 300])}, target=target)
    assert engine.describe()["weight_bytes"] <= 1.05 * (codes.size / 2 + scales.nbytes)
    with pytest.raises(GlassError, match="out of range"):
        engine.run({"ids": np.array([512])})


def test_a_nan_among_fp8_weights_is_kept(target):
    codes = random_codes("float8_e4m3fn", 32, 8)
    codes[3, 2] = np.nan
    text = "(float[m,32] x) => (y) { w = DequantizeLinear(codes, s) y = MatMul(x, w) }"
    check(model(text, 21, codes=codes, s=0.5), {"x": normal(2, 32)}, target=target)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
@pytest.mark.parametrize("symmetric", [False, thorough(True)])
def test_what_onnx_runtimes_quantizer_writes(form, symmetric, target):
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    text = "(int64[1,s] ids) => (y) { h = Gather(t, ids) a = MatMul(h, w) y = MatMul(a, v) }"
    plain = model(text, 21, t=normal(50, 96), w=normal(96, 80), v=normal(80, 24))
    settings = {"quant_format": QuantFormat[form], "op_types_to_quantize": ("MatMul", "Gather")}
    if form == "QDQ":
        settings["op_types_to_quantize"] = ("MatMul",)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        plain, block_size=32, is_symmetric=symmetric, **settings
    )
    quantizer.process()
    engine = check(quantizer.model.model, {"ids": np.array([[3, 49, 0]])}, target=target)
    assert all("unpack" in title for title in step_titles(engine) if "matmul" in title)


def trt_model(body, k, **tensors):
    proto = model(f"(float[m,{k}] x) => (y) {{ {body} }}", OPSET, **tensors)
    proto.opset_import.add(domain="trt", version=1)
    return proto


def rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


def block_peaks(x, block):
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], block), -1)
    return np.repeat(peaks, block, -1)[..., : x.shape[-1]]


def through_nvfp4(x, unit):
    scales = rounded(block_peaks(x, 16) / np.float32(6) / unit, E4M3) * unit
    return rounded(x / np.where(scales == 0, 1, scales), E2M1) * scales


def through_mxfp8(x):
    scales = np.exp2(np.ceil(np.log2(np.maximum(block_peaks(x, 32) / 448, 2.0**-126))))
    return rounded(x / scales, E4M3) * scales


def check_against(proto, x, expected, target, precision="fp32"):
    engine = glassrt.build(proto, precision, target=target, opt_level=0)
    assert_matches(engine.run({"x": x}), {"y": expected.astype(np.float32)})
    return engine


def with_empty_block(k):
    x = normal(5, k)
    x[1, :32] = 0
    return x


def test_nvfp4_as_pytorch_exports_it(target):
    body = """q, s = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, unit)
        scales = DequantizeLinear(s, unit) a = DequantizeLinear<axis=-1, block_size=16>(q, scales)
        b = trt.TRT_FP4QDQ<block_size=16>(w) y = Gemm<transB=1>(a, b)"""
    x, w, unit = with_empty_block(72), normal(8, 72), np.float32(0.001)
    expected = through_nvfp4(x, unit) @ through_nvfp4(w, np.abs(w).max() / 6 / 448).T
    assert is_packed(check_against(trt_model(body, 72, w=w, unit=unit), x, expected, target))


@pytest.mark.parametrize("finished", [False, True])
def test_mxfp8(finished, target):
    """ModelOpt's script replaces the float weights by codes, with exponents in bytes."""
    body = """q, s = trt.TRT_MXFP8DynamicQuantize<axis=-1, block_size=32, output_dtype=17>(x)
        a = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>(q, s)
        b = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>(w, scale)
        y = Gemm<transB=1>(a, b)"""
    x, w, scale = with_empty_block(64), normal(8, 64), 1.0
    floats = through_mxfp8(w)
    if finished:
        w, scale = random_codes("float8_e4m3fn", 8, 64), 120 + random_bytes(8, 2) % 4
        floats = w.astype(np.float32) * np.repeat(np.exp2(scale - 127.0), 32, 1)
    proto = trt_model(body, 64, w=w, scale=scale)
    assert is_packed(check_against(proto, x, through_mxfp8(x) @ floats.T, target))


@pytest.mark.parametrize(
    "nodes",
    [
        "d = trt.DequantizeLinear<axis=-1, block_size=32>(w, s)",
        "q = trt.TRT_INT4QuantizeLinear(w, s) d = trt.TRT_INT4DequantizeLinear(q, s)",
    ],
)
def test_int4_weights_that_are_still_floats_with_a_row_for_each_block(nodes, target):
    x, w = normal(3, 64), normal(16, 32)
    s = np.abs(w).max(1, keepdims=True) / 7
    body = f"{nodes} b = Reshape(d, shape) y = Gemm<transB=1>(x, b)"
    proto = trt_model(body, 64, w=w, s=s, shape=np.array([8, 64]))
    assert is_packed(check_against(proto, x, x @ (np.rint(w / s) * s).reshape(8, 64).T, target))


def test_fp8_layers_multiply_in_fp8_when_asked(target):
    body = """q = trt.TRT_FP8QuantizeLinear(x, s) a = trt.TRT_FP8DequantizeLinear(q, s)
        b = trt.TRT_FP8DequantizeLinear<axis=1>(w, t) y = MatMul(a, b)"""
    x, w, t = normal(3, 64), random_codes("float8_e4m3fn", 64, 16), abs(normal(16))
    proto = trt_model(body, 64, s=2.0**-8, w=w.view(np.uint8), t=t)
    expected = rounded(x * 256, E4M3) / 256 @ (w.astype(np.float32) * t)
    assert is_packed(check_against(proto, x, expected, target))
    engine = glassrt.build(proto, "fp32+fp8", target=target, opt_level=0)
    assert_matches(engine.run({"x": x}), {"y": expected}, 1e-3)
    assert not is_packed(engine)
