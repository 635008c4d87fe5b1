"""Models of one GroupQueryAttention, and decoders in the form that onnxruntime-genai writes."""

import numpy as np
import onnx
from onnx import helper

from tests.support.models import model, normal

INPUTS = [
    "query",
    "key",
    "value",
    "past_key",
    "past_value",
    "seqlens_k",
    "total",
    "cos",
    "sin",
    "position_ids",
    "bias",
    "sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "query_seqlens",
]
HEADS, KEY_HEADS, WIDTH = 4, 2, 16
_DYNAMIC_AXES = {
    **dict.fromkeys(("query", "key", "value", "position_ids"), ("batch", "tokens")),
    **dict.fromkeys(("past_key", "past_value"), ("batch", None, "past")),
    **dict.fromkeys(("seqlens_k", "query_seqlens"), ("batch",)),
    "bias": (None, None, "tokens", "keys"),
}


def attention_feed(tokens, past, lengths, dtype=np.float32, **others):
    """`lengths` count each sequence's tokens after the run. An input of None is left out."""
    batch = len(lengths)
    feed = {
        "query": normal(batch, tokens, HEADS * WIDTH, dtype=dtype),
        "key": normal(batch, tokens, KEY_HEADS * WIDTH, seed=1, dtype=dtype),
        "value": normal(batch, tokens, KEY_HEADS * WIDTH, seed=2, dtype=dtype),
        "past_key": normal(batch, KEY_HEADS, past, WIDTH, seed=3, dtype=dtype),
        "past_value": normal(batch, KEY_HEADS, past, WIDTH, seed=4, dtype=dtype),
        "seqlens_k": np.int32(lengths) - 1,
        "total": np.array(max(lengths), np.int32),
    }
    return {name: x for name, x in (feed | others).items() if x is not None}


def attention_model(feed, **attributes):
    def declared(name, x):
        names = (*_DYNAMIC_AXES.get(name, ()), *[None] * x.ndim)
        shape = [axis if axis and size else size for axis, size in zip(names, x.shape)]
        shape = [axis or size for axis, size in zip(names, x.shape)] if "past" in name else shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    inputs = [name if name in feed else "" for name in INPUTS]
    while not inputs[-1]:
        inputs.pop()
    outputs = ["y", "present_key", "present_value", "scores"][: 3 + ("qk_output" in attributes)]
    heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    node = helper.make_node(
        "GroupQueryAttention", inputs, outputs, domain="com.microsoft", **heads | attributes
    )
    graph = helper.make_graph(
        [node],
        "attention",
        [declared(name, x) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def rotary_tables(pairs, positions=64, dtype=np.float32):
    angles = np.arange(positions)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    return {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}


def genai_decoder(layers=2, dtype=np.float32):
    """A Llama of 64 channels and 48 words."""
    real, hidden = {np.float32: "float", np.float16: "float16"}[dtype], HEADS * WIDTH
    shapes = {"words": (48, hidden), "head": (hidden, 48)}
    caches = [f"{kind}{layer}" for layer in range(layers) for kind in ("key", "value")]
    text = """
        counts = ReduceSum<keepdims=0>(attention_mask, ones)
        last = Sub(counts, ones)
        seqlens_k = Cast<to=6>(last)
        mask_shape = Shape(attention_mask)
        mask_length = Gather(mask_shape, one)
        total = Cast<to=6>(mask_length)
        x0 = Gather(words, input_ids)
        normal0 = SimplifiedLayerNormalization<epsilon=1e-5>(x0, gain0)"""
    for n in range(layers):
        text += f"""
            qkv{n} = MatMul(normal{n}, w_qkv{n})
            mixed{n}, present_key{n}, present_value{n} = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={KEY_HEADS}, do_rotary=1>
                (qkv{n}, "", "", past_key{n}, past_value{n}, seqlens_k, total, cos, sin)
            out{n} = MatMul(mixed{n}, w_out{n})
            inner{n}, "", "", half{n} = com.microsoft.SkipSimplifiedLayerNormalization
                <epsilon=1e-5>(x{n}, out{n}, gain_inner{n})
            gate{n} = MatMul(inner{n}, w_gate{n})
            up{n} = MatMul(inner{n}, w_up{n})
            open{n} = Sigmoid(gate{n})
            silu{n} = Mul(gate{n}, open{n})
            gated{n} = Mul(silu{n}, up{n})
            down{n} = MatMul(gated{n}, w_down{n})
            normal{n + 1}, "", "", x{n + 1} = com.microsoft.SkipSimplifiedLayerNormalization
                <epsilon=1e-5>(half{n}, down{n}, gain{n + 1})"""
        shapes |= {
            f"w_qkv{n}": (hidden, (HEADS + 2 * KEY_HEADS) * WIDTH),
            f"w_out{n}": (hidden, hidden),
            **dict.fromkeys((f"w_gate{n}", f"w_up{n}"), (hidden, 96)),
            f"w_down{n}": (96, hidden),
        }
    gains = ["gain0", *(x for n in range(layers) for x in (f"gain_inner{n}", f"gain{n + 1}"))]
    weights = {
        name: normal(*shape, seed=seed, scale=0.125, dtype=dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    weights |= {x: 1 + normal(hidden, seed=n, scale=0.2, dtype=dtype) for n, x in enumerate(gains)}
    pasts = ", ".join(f"{real}[batch,{KEY_HEADS},past,{WIDTH}] past_{x}" for x in caches)
    return model(
        f"""(int64[batch,tokens] input_ids, int64[batch,keys] attention_mask, {pasts})
            => (logits, {", ".join(f"present_{x}" for x in caches)}) {{
            {text}
            logits = MatMul(normal{layers}, head) }}""",
        ones=np.int64([1]),
        one=np.int64(1),
        **weights,
        **rotary_tables(WIDTH // 2, dtype=dtype),
    )


def decoder_feed(tokens, past, layers=2, batch=1, dtype=np.float32):
    caches = [f"past_{kind}{layer}" for layer in range(layers) for kind in ("key", "value")]
    return {
        "input_ids": np.random.default_rng(tokens).integers(48, size=(batch, tokens)),
        "attention_mask": np.ones((batch, past + tokens), np.int64),
        **{
            name: normal(batch, KEY_HEADS, past, WIDTH, seed=seed, dtype=dtype)
            for seed, name in enumerate(caches)
        },
    }
