"""Attention, rotary embedding, the cache update and quantization, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from glassrt import trt
from tests.support.models import normal
from tests.trt.layers.support import check, constant, out, run, with_inputs

pytestmark = pytest.mark.usefixtures("each_target")
SOFTMAX, Causal = trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind
PACKED = trt.AttentionIOForm.PACKED_NHD


def attention(q, k, v, allowed=True, bias=0, weigh=lambda weights: weights):
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = np.where(allowed, np.exp(q @ k.swapaxes(-1, -2) + bias), 0)
    return (weigh(scores / scores.sum(-1, keepdims=True)) @ v).astype(np.float32)


def causal(q, k, kind):
    queries, keys = q.shape[-2], k.shape[-2]
    return np.tri(
        queries, keys, {"NONE": keys, "UPPER_LEFT": 0}.get(kind.name, keys - queries), bool
    )


def heads(batch, queries, keys):
    return (
        normal(batch, 4, queries, 8, scale=0.5),
        normal(batch, 2, keys, 8, seed=1),
        normal(batch, 2, keys, 8, seed=2),
    )


@pytest.mark.parametrize("kind", Causal)
def test_attention_applies_no_scale(kind):
    def layers(n, q, k, v, bias, allowed):
        plain, added, masked = (n.add_attention_v2(q, k, v, SOFTMAX, kind) for _ in range(3))
        return out(plain), out(added, mask=bias), out(masked, mask=allowed)

    def reference(q, k, v, bias, allowed):
        seen = causal(q, k, kind)
        return (
            attention(q, k, v, seen),
            attention(q, k, v, seen, bias),
            attention(q, k, v, seen & allowed),
        )

    def feed(batch, queries, keys):
        allowed = (np.arange(keys) != 1).reshape(1, 1, 1, keys)
        return *heads(batch, queries, keys), normal(batch, 1, queries, keys, seed=3), allowed

    check(layers, reference, feed(2, 3, 5), feed(1, 4, 4))


def test_attention_without_softmax_and_with_quantized_weights():
    def layers(n, q, k, v):
        rounded = n.add_attention(q, k, v, SOFTMAX, True)
        rounded.normalization_quantize_scale = constant(n, 1 / 16, np.float32)
        bare = n.add_attention(q, k, v, trt.AttentionNormalizationOp.NONE, False)
        return out(bare), out(rounded, normalization_quantize_to_type=trt.int8)

    def reference(q, k, v):
        rounded = attention(
            q, k, v, causal(q, k, Causal.UPPER_LEFT), 0, lambda w: np.round(w * 16) / 16
        )
        return q @ k.repeat(2, 1).swapaxes(2, 3) @ v.repeat(2, 1), rounded

    check(layers, reference, heads(2, 3, 5), heads(1, 2, 2))


@pytest.mark.parametrize("packed", ["", "q", "kv", "q kv"])
def test_attention_over_sequences_of_several_lengths(packed):
    q, k, v = heads(2, 3, 5)
    queries, keys = ([2, 3] if "q" in packed else [3, 3]), [5, 4]

    def pack(items):
        return np.concatenate([item.swapaxes(0, 1) for item in items])

    qs, ks, vs = (
        [item[:, :n] for item, n in zip(*pair)] for pair in ((q, queries), (k, keys), (v, keys))
    )
    expected = [attention(*x, causal(*x[:2], Causal.LOWER_RIGHT)) for x in zip(qs, ks, vs)]

    def layers(n, *inputs):
        layer = n.add_attention_v2(*inputs, SOFTMAX, Causal.LOWER_RIGHT)
        layer.key_value_lengths = constant(n, [0, 5, 9] if "kv" in packed else keys, np.int32)
        if "q" in packed:
            layer.query_form, layer.query_lengths = PACKED, constant(n, [0, 2, 5], np.int32)
        return out(layer, key_value_form=PACKED) if "kv" in packed else out(layer)

    feed = (pack(qs) if "q" in packed else q, *((pack(ks), pack(vs)) if "kv" in packed else (k, v)))
    check(layers, lambda *_: pack(expected) if "q" in packed else np.stack(expected), feed)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    angles = normal(9, 2)

    def layers(n, x, positions):
        tables = constant(n, np.cos(angles)), constant(n, np.sin(angles))
        return out(with_inputs(n.add_rotary_embedding(x, *tables, interleaved, 4), i3=positions))

    def reference(x, positions):
        first, second = (
            (np.s_[..., 0:4:2], np.s_[..., 1:4:2])
            if interleaved
            else (np.s_[..., :2], np.s_[..., 2:4])
        )
        turned, y = (x[first] + 1j * x[second]) * np.exp(1j * angles[positions][:, None]), x.copy()
        y[first], y[second] = turned.real, turned.imag
        return y

    check(layers, reference, *((normal(1, 2, n, 6), np.arange(n)[None] + 3) for n in (4, 1)))


def test_the_cache_takes_packed_tokens():
    def layers(n, cache, new, starts, bounds):
        layer = n.add_kv_cache_update(cache, new, starts, trt.KVCacheMode.LINEAR)
        return out(layer, update_form=PACKED, update_lengths=bounds)

    def reference(cache, new, starts, bounds):
        cache = cache.copy()
        for row, start, a, b in zip(cache, starts, bounds, bounds[1:]):
            row[:, start : start + b - a] = new[a:b].swapaxes(0, 1)
        return cache

    cases = [(4, [1, 2], [0, 1, 4]), (3, [0, 4], [0, 0, 2])]
    feeds = [
        (normal(2, 2, 6, 4), normal(n, 2, 4, seed=1), *(np.array(x, np.int32) for x in rest))
        for n, *rest in cases
    ]
    check(layers, reference, *feeds)


@pytest.mark.parametrize(("limit", "alpha", "beta"), [(np.inf, 1, 0), (1, 1.7, 1)])
def test_a_mixture_of_experts(limit, alpha, beta):
    matrices = normal(3, 4, 6), normal(3, 4, 6, seed=1), normal(3, 6, 4, scale=0.2)
    biases = [normal(3, matrix.shape[2], seed=seed) for seed, matrix in enumerate(matrices)]

    def layers(n, *inputs):
        layer = n.add_moe(*inputs)
        layer.set_gated_weights(*(constant(n, x) for x in matrices), trt.MoEActType.SILU)
        layer.set_gated_biases(*(constant(n, x) for x in biases))
        layer.set_swiglu_params(limit, alpha, beta)
        return out(layer)

    def reference(x, selected, scores):
        y = np.zeros_like(x)
        for place, expert in np.ndenumerate(selected):
            gate, up = (x[place[:2]] @ matrices[i][expert] + biases[i][expert] for i in (0, 1))
            gate, up = gate.clip(max=limit), up.clip(-limit, limit)
            hidden = gate / (1 + np.exp(-alpha * gate)) * (up + beta)
            y[place[:2]] += scores[place] * (hidden @ matrices[2][expert] + biases[2][expert])
        return y

    def feed(tokens):
        selected = np.arange(4 * tokens, dtype=np.int32).reshape(2, tokens, 2) % 3
        return normal(2, tokens, 4), selected, normal(2, tokens, 2)

    check(layers, reference, feed(3), feed(1))


def rounded(x, dtype):
    if dtype in (trt.int8, trt.int4):
        limits = ml_dtypes.iinfo(trt.nptype(dtype))
        return np.round(x).clip(int(limits.min), int(limits.max))
    largest = float(ml_dtypes.finfo(trt.nptype(dtype)).max)
    return x.clip(-largest, largest).astype(trt.nptype(dtype)).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        (None, (), -1),
        (trt.int8, (4,), 1),
        (trt.fp8, (1, 1, 6), -1),
        (trt.int4, (1, 2, 6), -1),
        (trt.fp4, (1, 2, 2), -1),
    ],
)
def test_quantize_and_dequantize(dtype, shape, axis):
    scale = np.abs(normal(12, scale=0.1))[: np.prod(shape, dtype=int)].reshape(shape) + np.float32(
        0.01
    )
    spread = scale.reshape(1, -1, 1) if scale.ndim < 3 else scale
    spread = spread.repeat(4 // spread.shape[1], 1).repeat(6 // spread.shape[2], 2)

    def layers(n, x):
        scales = constant(n, scale)
        narrow = n.add_quantize(x, scales, dtype) if dtype else n.add_quantize(x, scales)
        if dtype == trt.int8:  # a weakly typed network's zero points are floats
            narrow.set_input(2, constant(n, np.zeros_like(scale)))
        assert out(narrow, axis=axis).dtype == (dtype or trt.int8)
        return out(n.add_dequantize(out(narrow), scales), axis=axis)

    check(
        layers,
        lambda x: rounded(x / spread, dtype or trt.int8) * spread,
        normal(2, 4, 6),
        normal(3, 4, 6),
    )


def test_packed_int4_weights(script):
    values, n = np.arange(-8, 8), script.network
    packed = ((values[::2] & 15) | (values[1::2] << 4)).astype(np.uint8)
    weights = n.add_constant((2, 8), trt.Weights(trt.int4, packed.ctypes.data, 16))
    wide = n.add_dequantize(out(weights), constant(n, [[1, 2], [3, 4]], np.float32), trt.float16)
    x = n.add_input("x", trt.float16, (1, 1))
    engine = script.build(out(n.add_elementwise(x, out(wide), trt.ElementWiseOperation.SUM)))
    assert run(engine, np.zeros((1, 1), np.float16))[0].ravel().tolist() == list(
        values * np.arange(1, 5).repeat(4)
    )


@pytest.mark.parametrize(
    ("dtype", "scale_type"), [(trt.fp4, trt.fp8), (trt.fp8, trt.e8m0), (trt.fp8, trt.float32)]
)
def test_dynamic_quantize(dtype, scale_type):
    unit = np.float32(0.125 if scale_type == trt.fp8 else 1)

    def layers(n, x):
        layer = n.add_dynamic_quantize(x, 1, 16, dtype, scale_type)
        scales = layer.get_output(1)
        if scale_type == trt.fp8:
            layer.set_input(1, constant(n, unit))
            scales = out(n.add_dequantize(scales, constant(n, unit), trt.float32))
        return out(n.add_dequantize(out(layer), scales, trt.float32))

    def reference(x):
        blocks = x.reshape(len(x), 2, 16)
        scales = np.abs(blocks).max(2, keepdims=True) / np.float32(6 if dtype == trt.fp4 else 448)
        if scale_type == trt.e8m0:
            scales = 2 ** np.ceil(np.log2(scales))
        scales = rounded(scales / unit, trt.fp8) * unit if scale_type == trt.fp8 else scales
        return (rounded(blocks / scales, dtype) * scales).reshape(x.shape)

    check(layers, reference, normal(3, 32), normal(1, 32, seed=1))
