"""Attention under each kind of mask, spelled as exporters spell it."""

import numpy as np

from tests.support.models import model, normal

LOWEST = float(np.finfo(np.float32).min)
WIDTH = 24
PRODUCT = "t = Transpose<perm=[0, 1, 3, 2]>(k) [scores] s = MatMul(q, t) a = Mul(s, scale)"
MIX = "[softmax] p = Softmax(z) [mix] y = MatMul(p, v)"
# `key` is [keys], and `query` is [queries, 1]: the queries are the last of the keys.
POSITIONS = """ks = Shape<start=2, end=3>(k)  qs = Shape<start=2, end=3>(q)
    m = Squeeze(ks)  n = Squeeze(qs)  past = Sub(m, n)
    key = Range(i0, m, i1)  rows = Range(past, m, i1)  query = Unsqueeze(rows, axis1)"""
NUMBERS = {
    "scale": 0.2,
    "zero": 0.0,
    "one": 1.0,
    "lowest": LOWEST,
    "minus_inf": -np.inf,
    "i0": np.int64(0),
    "i1": np.int64(1),
    "axis1": np.array([1]),
    "axes12": np.array([1, 2]),
}


def attention_model(body, inputs="", heads=2, key_heads=None, opset=18, **weights):
    operands = [f"float[b, {heads}, n, {WIDTH}] q"]
    operands += [f"float[b, {key_heads or heads}, m, {WIDTH}] {name}" for name in "kv"]
    text = f"({', '.join(filter(None, [*operands, inputs]))}) => (y) {{ {body} }}"
    return model(text, opset, **NUMBERS | weights)


def attention_feed(batch, queries, keys, heads=2, key_heads=None, **more):
    return {
        "q": normal(batch, heads, queries, WIDTH, seed=2),
        "k": normal(batch, key_heads or heads, keys, WIDTH),
        "v": normal(batch, key_heads or heads, keys, WIDTH, seed=1),
        **more,
    }


def visible(kind, queries, keys):
    """Which keys each query sees, for a batch of two."""
    key, query = np.arange(keys), np.arange(keys - queries, keys)[:, None]
    causal = key <= query
    holes = np.random.default_rng(0).random((queries, keys)) < 0.7
    pairs = {
        "causal": (causal, causal),
        "left padding": (causal & (key >= keys - queries // 2), causal & (key >= 5)),
        "right padding": (key < keys // 3, key < keys - 1),
        "window": (causal & (key > query - 70), abs(key - query) < 3),
        "holes": (causal & holes, causal & ((key < 9) | (key > query - 40))),
        "empty rows": (causal & (query % 7 > 0), key < 0),
        "documents": (key // 50 == query // 50, key // 50 == (keys - 1 - query) // 50),
    }
    return np.stack([np.broadcast_to(x, (1, queries, keys)) for x in pairs[kind]])


KINDS = ["causal", "left padding", "right padding", "window", "holes", "empty rows", "documents"]
