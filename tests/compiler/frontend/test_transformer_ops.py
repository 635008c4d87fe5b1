"""Attention, rotary embedding and the com.microsoft operators against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import glassrt
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles
from tests.support.single_node import Given, at_run_time, check_node, integers, node_model

SIZES = [{"b": 2, "s": 5, "t": 7, "p": 3, "d": 8}, {"b": 1, "s": 19, "t": 2, "p": 0, "d": 6}]
TOKENS = "b s 16"
GAIN, SHIFT, BIAS = (normal(16, seed=seed) for seed in range(3))


def mask(dims, dtype):
    def make(shape, seed):
        allowed = np.random.default_rng(seed).random(shape) < 0.7
        allowed[..., 0] = True
        return allowed.astype(dtype)

    return Given(dims, make)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grouped_causal_attention_with_a_cache(precision, target):
    operands = ["b s 32", TOKENS, TOKENS, mask("b 1 s p+s", bool), "b 2 p 8", "b 2 p 8"]
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "outputs": ["y", "k", "v"]}
    engine = check_node("Attention", operands, SIZES, target, precision, opset=23, **settings)
    assert sum("attention" in title for title in step_titles(engine)) == 1


@pytest.mark.parametrize(
    ("width", "settings"),
    [("8", {"softcap": 1.5}), ("d", {}), ("264", {}), ("8", {"outputs": ["y", "", "", "qk"]})],
)
def test_attention_that_the_fused_kernel_cannot_do(width, settings, target):
    operands = [f"b 2 s {width}", f"b 2 t {width}", "b 2 t 4", "s t"]
    check_node("Attention", operands, SIZES, target, opset=23, **settings)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved, target):
    tables, positions = [normal(30, 2), normal(30, 2, seed=1)], integers("b s", 0, 30)
    settings = {"interleaved": interleaved, "rotary_embedding_dim": 4, "num_heads": 2}
    check_node("RotaryEmbedding", [TOKENS, *tables, positions], SIZES, target, opset=23, **settings)
    op = "com.microsoft.RotaryEmbedding"
    check_node(op, [TOKENS, positions, *tables], SIZES, target, **settings)
    operands = ["b 3 s 4", at_run_time(np.int64([6])), *tables]
    check_node(op, operands, SIZES, target, interleaved=interleaved)


def ends_and_starts(shape, seed):
    return np.int32([4] * (shape[0] // 2) + [1] * (shape[0] // 2))


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        ([], {"unidirectional": 1}),
        ([integers("b", 1, 5, np.int32)], {"scale": 0.2}),
        ([Given("b+b", ends_and_starts)], {}),
        ([mask("b s", np.int32), None, "1 2 s s"], {"mask_filter_value": -3.0}),
        ([mask("b s s", np.int32)], {"qkv_hidden_sizes": [12, 12, 24]}),
        ([mask("b p+s", np.int32), "2 b 2 p 8"], {"unidirectional": 1, "outputs": ["y", "kv"]}),
    ],
)
def test_microsoft_attention(extra, settings, target):
    operands = [TOKENS, normal(16, 48, scale=0.3), normal(48), *extra]
    check_node("com.microsoft.Attention", operands, SIZES, target, num_heads=2, **settings)


@pytest.mark.parametrize(
    ("operands", "settings"),
    [
        (["b t 16", "b t 8", normal(40), mask("b t", np.int32), "b 1 s t"], {}),
        (["b 2 t 8", "b 2 t 8", normal(48)], {"scale": 0.5}),
        (["b t 16", "b t 16", None, integers("b", 1, 3, np.int32)], {}),
        (
            [TOKENS, TOKENS, normal(48), None, None, "b 2 p 8", "b 2 p 8"],
            {"unidirectional": 1, "outputs": ["y", "k", "v"]},
        ),
        (["b t 16", "b t 16", None, None, "b 1 s t"], {"outputs": ["y", "k", "v", "qk"]}),
    ],
)
def test_multi_head_attention(operands, settings, target):
    op = "com.microsoft.MultiHeadAttention"
    check_node(op, [TOKENS, *operands], SIZES, target, num_heads=2, **settings)


def test_packed_multi_head_attention_equals_unpacked(target):
    """ONNX Runtime has the packed forms only on a GPU."""

    def run(operands, *arrays):
        proto, _ = node_model("com.microsoft.MultiHeadAttention", operands, SIZES, num_heads=2)
        feed = {f"x{i}": np.ascontiguousarray(array) for i, array in enumerate(arrays)}
        return glassrt.build(proto, target=target, opt_level=0).run(feed)["y"]

    packed = normal(2, 5, 2, 3, 8)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 16) for i in range(3))
    expected = run([TOKENS] * 3, q, k, v)
    np.testing.assert_allclose(run(["b s 2 3 8"], packed), expected, atol=1e-5)
    pairs = packed[:, :, :, 1:]
    np.testing.assert_allclose(run([TOKENS, "b s 2 2 8"], q, pairs), expected, atol=1e-5)


WITH_SUM = {"outputs": ["y", "", "", "sum"]}
IDS = integers("b s", 0, 20, np.int32)
TABLES = [normal(20, 16, seed=seed) for seed in range(3)]
PADDING = Given("b s", lambda shape, seed: np.int32(np.arange(shape[1]) < [[3], [5]])[: shape[0]])


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        ("Gelu", [TOKENS], {}),
        ("BiasGelu", [TOKENS, BIAS], {}),
        ("FastGelu", [TOKENS, BIAS], {}),
        ("QuickGelu", [TOKENS], {"alpha": 1.3}),
        ("FusedMatMul", ["b 16 s", "b t 16"], {"transA": 1, "transB": 1, "alpha": 0.3}),
        (
            "FusedMatMul",
            ["s b 3 16", "t b 3 16"],
            {"transBatchA": 1, "transBatchB": 1, "transB": 1},
        ),
        ("SkipLayerNormalization", [TOKENS, TOKENS, GAIN, SHIFT, BIAS], WITH_SUM),
        ("SkipLayerNormalization", [TOKENS, "s 16", GAIN], {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS, GAIN, BIAS], WITH_SUM),
        (
            "EmbedLayerNormalization",
            [IDS, IDS, *TABLES, GAIN, SHIFT, PADDING],
            {"outputs": ["y", "lengths", "sum"]},
        ),
        (
            "EmbedLayerNormalization",
            [IDS, None, *TABLES[:2], None, GAIN, SHIFT, None, IDS],
            {"outputs": ["y", "lengths"]},
        ),
    ],
)
def test_microsoft_operators(op, operands, settings, target):
    check_node(f"com.microsoft.{op}", operands, SIZES, target, **settings)


def test_the_biases_of_multi_head_attention_join_one_projection(target):
    proto = model(
        """(float[b, s, 16] x) => (float[b, s, 16] y) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v, bias)
        }""",
        **{name: normal(16, 16, seed=i, scale=0.3) for i, name in enumerate(["wq", "wk", "wv"])},
        bias=normal(48),
    )
    assert len(step_titles(check(proto, {"x": normal(2, 5, 16)}, target=target))) == 2


def test_a_model_that_onnx_runtime_has_optimized(target, tmp_path):
    proto = model(
        """(float[b, 3, 4, 4] x) => (float[b, 16] y) {
            convolved = Conv <pads = [1, 1, 1, 1]> (x, filters)
            clipped = Clip(convolved, low, high)
            tokens = Reshape(clipped, shape)
            turned = Transpose <perm = [0, 2, 1]> (tokens)
            scores = MatMul(tokens, turned)
            small = Mul(scores, high)
            shifted = Add(small, bias)
            gelu = Gelu(shifted)
            total = Add(gelu, tokens)
            normal = LayerNormalization(total, gain, bias)
            pooled = ReduceMean <keepdims = 0> (normal, one)
            linear = Gemm(pooled, head, bias)
            y = LeakyRelu <alpha = 0.3> (linear)
        }""",
        opset=20,
        filters=normal(16, 3, 3, 3),
        head=normal(16, 16),
        shape=np.int64([0, 16, 16]),
        one=np.int64([1]),
        low=-0.2,
        high=0.7,
        gain=GAIN,
        bias=BIAS,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    optimized = onnx.load(tmp_path / "optimized.onnx")
    assert {"FusedConv", "FusedGemm", "FusedMatMul"} <= {n.op_type for n in optimized.graph.node}
    feed = {"x": normal(2, 3, 4, 4)}
    engine = glassrt.build(optimized, target=target, opt_level=0)
    assert_matches(engine.run(feed), oracle(proto)(feed))
