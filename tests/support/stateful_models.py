"""Small models with state, in the spellings that exporters use."""

import numpy as np

from tests.support.models import model, normal, oracle

HEADS, WIDTH, VOCABULARY = 2, 16, 11
HIDDEN = HEADS * WIDTH

_PROJECTIONS = """
    x = Gather(table, ids)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0,2,1,3]>(v1)"""
_MASKED_SCORES = """
    tokens = Shape<start=1, end=2>(ids)  n = Squeeze(tokens)
    all = Shape<start=3, end=4>(kt)  m = Squeeze(all)  first = Sub(m, n)
    rows = Range(first, m, one)  row = Unsqueeze(rows, second)  columns = Range(zero, m, one)
    causal = LessOrEqual(columns, row)
    wide = Unsqueeze(mask, middle)  real = Cast<to=9>(wide)  seen = And(causal, real)
    bias = Where(seen, nothing, lowest)
    scores = MatMul(q, kt)  masked = Add(scores, bias)  weights = Softmax(masked)
    a = MatMul(weights, values)"""
_HEAD = "b = Transpose<perm=[0,2,1,3]>(a)  c = Reshape(b, flat)  logits = MatMul(c, wo)"
_CACHE = f"float[batch,{HEADS},past,{WIDTH}]"
_PAIR = f"{_CACHE} past_key, {_CACHE} past_value", "present_key, present_value"

_SPELLINGS = {
    "concat": (
        *_PAIR,
        """present_key = Concat<axis=2>(past_key, k)  present_value = Concat<axis=2>(past_value, v)
        kt = Transpose<perm=[0,1,3,2]>(present_key)  values = Identity(present_value)"""
        + _MASKED_SCORES,
    ),
    "transposed": (
        *_PAIR,
        """old = Transpose<perm=[0,1,3,2]>(past_key)  new = Transpose<perm=[0,1,3,2]>(k)
        kt = Concat<axis=3>(old, new)  present_key = Transpose<perm=[0,1,3,2]>(kt)
        values = Concat<axis=2>(past_value, v)  present_value = Identity(values)"""
        + _MASKED_SCORES,
    ),
    "stacked": (
        f"float[2,batch,{HEADS},past,{WIDTH}] past_0",
        "present_0",
        """old_k = Gather(past_0, zero)  old_v = Gather(past_0, one)
        keys = Concat<axis=2>(old_k, k)  values = Concat<axis=2>(old_v, v)
        kt = Transpose<perm=[0,1,3,2]>(keys)
        keys1 = Unsqueeze(keys, front)  values1 = Unsqueeze(values, front)
        present_0 = Concat<axis=0>(keys1, values1)"""
        + _MASKED_SCORES,
    ),
    "attention": (
        *_PAIR,
        """wide = Unsqueeze(mask, middle)  tokens = Shape<start=1, end=2>(ids)
        shape = Concat<axis=0>(second, second, tokens, second)  each = Expand(wide, shape)
        real = Cast<to=9>(each)
        a, present_key, present_value =
            Attention<is_causal=1>(q, k, v, real, past_key, past_value)""",
    ),
}
SPELLINGS = list(_SPELLINGS)


def _weights(scale=1.0):
    return {
        "table": normal(VOCABULARY, HIDDEN),
        "wq": normal(HIDDEN, HIDDEN, seed=1, scale=0.1),
        "wk": normal(HIDDEN, HIDDEN, seed=2, scale=0.2),
        "wv": normal(HIDDEN, HIDDEN, seed=3, scale=0.2 * scale),
        "wo": normal(HIDDEN, VOCABULARY, scale=0.2),
        "heads": np.array([0, 0, HEADS, WIDTH]),
        "flat": np.array([0, 0, HIDDEN]),
        "zero": np.array(0),
        "one": np.array(1),
        "front": np.array([0]),
        "second": np.array([1]),
        "middle": np.array([1, 2]),
        "nothing": 0.0,
        "lowest": -1e30,
    }


def decoder(spelling="concat", mask_length="total", **weights):
    inputs, outputs, body = _SPELLINGS[spelling]
    text = f"""(int64[batch,tokens] ids, int64[batch,total] mask, {inputs})
        => (logits, {outputs}) {{ {_PROJECTIONS} {body} {_HEAD} }}"""
    proto = model(text, opset=23, **_weights() | weights)
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = mask_length
    return proto


def decoder_shapes(room, spelling="concat"):
    lead = (2,) if spelling == "stacked" else ()
    points = (1, 0), (2, 4), (3, room)
    return {
        "ids": ((1, 1), (2, 3), (3, 8)),
        "past_*": tuple((*lead, batch, HEADS, past, WIDTH) for batch, past in points),
    }


def scattering_decoder(room=8, mode="linear"):
    """Each sequence has its own position in a cache of a fixed size."""
    cache = f"float[batch,{HEADS},{room},{WIDTH}]"
    text = f"""(int64[batch,tokens] ids, int64[batch] at, int64[batch] lengths,
            {cache} key_cache, {cache} value_cache) => (logits, key_cache_out, value_cache_out) {{
        {_PROJECTIONS}
        key_cache_out = TensorScatter<mode="{mode}">(key_cache, k, at)
        value_cache_out = TensorScatter<mode="{mode}">(value_cache, v, at)
        a = Attention(q, key_cache_out, value_cache_out, "", "", "", lengths)
        {_HEAD} }}"""
    return model(text, opset=24, **_weights())


def tokens(batch, count, total, seed=0):
    """The rows of the batch have different lengths: row b starts with b tokens of padding."""
    mask = (np.arange(total) >= np.arange(batch)[:, None]).astype(np.int64)
    mask[:, 0] = 1
    ids = np.random.default_rng([seed, total]).integers(0, VOCABULARY, (batch, count))
    return {"ids": ids, "mask": mask}


class Reference:
    """ONNX Runtime, with each run's outputs carried to the next by hand."""

    def __init__(self, proto, pairs, **initial):
        self.oracle, self.pairs, self.state = oracle(proto), pairs, initial

    def run(self, feed):
        outputs = self.oracle(feed | self.state)
        self.state = {old: outputs.pop(new) for old, new in self.pairs.items()}
        return outputs


def decoder_reference(proto, engine, batch):
    lead = (2,) if len(engine.state) == 1 else ()
    empty = np.zeros((*lead, batch, HEADS, 0, WIDTH), np.float32)
    return Reference(proto, engine.state, **dict.fromkeys(engine.state, empty))
