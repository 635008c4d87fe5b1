"""DequantizePacked, which ONNX Runtime lacks, against the standard and its reference code."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import glassrt
from glassrt.compiler.frontend.ops.packed import FORMATS
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, step_titles
from tests.support.single_node import at_run_time, node_model


def packed_model(data, **attributes):
    proto, (feed,) = node_model("DequantizePacked", [data], [{}], opset=29, **attributes)
    return proto, feed


@pytest.mark.parametrize("given", [np.asarray, at_run_time])
def test_the_standards_example(given, target):
    scales, q = np.float16([[0.5], [-3]]), np.arange(0, 224, 7, np.uint8).reshape(2, 16)
    data = np.hstack([scales.view(np.uint8), q]).ravel()
    proto, feed = packed_model(given(data), format="gguf:q4_0", shape=[2, 32])
    got = glassrt.build(proto, target=target, opt_level=0).run(feed)["y"]
    expected = scales * (np.float32(np.hstack([q & 15, q >> 4])) - 8)
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs onnx 1.24")
@pytest.mark.parametrize("name", [thorough(name, unless=name == "gguf:q5_k") for name in FORMATS])
def test_formats(name, target):
    elements, size, _ = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    proto, feed = packed_model(at_run_time(data), format=name, shape=[3, 2 * elements])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, feed)
    got = glassrt.build(proto, target=target, opt_level=0).run(feed)["y"]
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs onnx 1.24")
@pytest.mark.parametrize(
    "name", ["q4_0", *map(thorough, ("q1_0", "q2_0", "q3_k", "q5_0", "q6_k", "q8_0", "tq2_0"))]
)
def test_a_matmul_keeps_symmetric_formats_packed(name, target):
    elements, size, _ = FORMATS[f"gguf:{name}"]
    data = np.random.default_rng(0).integers(0, 256, 16 * size, np.uint8) & 0xBF  # finite scales
    text = f"""(float[m,{2 * elements}] x) => (y) {{
        w = DequantizePacked<format="gguf:{name}", shape=[8, {2 * elements}]>(data)
        y = Gemm<transB=1>(x, w) }}"""
    proto, feed = model(text, 29, data=data), {"x": normal(5, 2 * elements)}
    engine = glassrt.build(proto, target=target, opt_level=0)
    assert_matches(engine.run(feed), {"y": ReferenceEvaluator(proto).run(None, feed)[0]})
    assert step_titles(engine) == ["unpack+matmul"]


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("gguf:iq2_xs", [256], "not one of gguf:q1_0"),
        ("gguf:q4_0", [2, 16], "not whole blocks of 32"),
        ("gguf:q4_0", [2, 32], "do not fit the shape"),
    ],
)
def test_refusals(name, shape, problem):
    proto, _ = packed_model(np.zeros(18, np.uint8), format=name, shape=shape)
    with pytest.raises(glassrt.GlassError, match=problem):
        glassrt.build(proto, target="cpu")
