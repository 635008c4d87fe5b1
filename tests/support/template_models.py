"""One or more small models for each kernel template, at sizes that no tile divides."""

import numpy as np

from tests.support.models import model, normal


def _conv(x, w, attributes="", tail="y = Relu(c)"):
    shape = ",".join(["n", str(x[1]), *"def"[: len(x) - 2]])
    text = f"(float[{shape}] x) => (y) {{ c = Conv{attributes}(x, w, b) {tail} }}"
    return model(text, w=normal(*w, scale=0.2), b=normal(w[0])), {"x": normal(*x)}


def _unary(body, shape, dims=None, outputs="y", **weights):
    dims = ",".join(map(str, shape)) if dims is None else dims
    return model(f"(float[{dims}] x) => ({outputs}) {{ {body} }}", **weights), {"x": normal(*shape)}


def _attention(masking, width=24, **extra):
    text = f"""(float[b,3,s,{width}] q, float[b,3,t,{width}] k, float[b,3,t,40] v,
        bool[b,1,s,t] keep) => (y) {{
        kt = Transpose<perm=[0,1,3,2]>(k)  raw = MatMul(q, kt)  scaled = Mul(raw, scale)
        {masking}  p = Softmax<axis=-1>(masked)  y = MatMul(p, v) }}"""
    feed = {
        "q": normal(2, 3, 37, width),
        "k": normal(2, 3, 150, width),
        "v": normal(2, 3, 150, 40),
        "keep": normal(2, 1, 37, 150) > -0.5,
    }
    return model(text, scale=0.2, **extra), feed


def _matmul(rows, inner, columns):
    text = f"""(float[n,{inner}] x, float[n,{columns}] r) => (y) {{
        p = MatMul(x, w)  q = Add(p, b)  s = Gelu(q)  y = Add(s, r) }}"""
    proto = model(text, 20, w=normal(inner, columns, scale=inner**-0.5), b=normal(columns))
    return proto, {"x": normal(rows, inner), "r": normal(rows, columns, seed=1)}


MODELS = {
    "pointwise": lambda: _unary(
        "a = Mul(x, w)  b = Tanh(a)  y = Div(b, c)", (7, 33, 13), "n,m,13", w=normal(13), c=3.0
    ),
    "transpose": lambda: _unary(
        "t = Transpose<perm=[0,2,1]>(x)  y = Abs(t)", (3, 37, 70), "n,m,70"
    ),
    "concat-slice-pad": lambda: _unary(
        "a = Slice(x, s, e, ax, st)  c = Concat<axis=1>(a, x)  y = Pad(c, p, f)",
        (5, 19),
        "n,m",
        **{"s": [-2], "e": [0], "ax": [1], "st": [-3], "p": [1, 2, 0, -1], "f": 0.5},
    ),
    "gather": lambda: (
        model("(int64[n,m] i) => (y) { y = Gather(w, i) }", w=normal(50, 21)),
        {"i": np.arange(-17, 18).reshape(5, 7)},
    ),
    "layer-norm": lambda: _unary(
        "y = LayerNormalization(x, g, b)", (11, 77), "n,77", g=normal(77), b=normal(77, seed=1)
    ),
    "softmax-of-any-length": lambda: _unary("y = Softmax(x)", (5, 301), "n,m"),
    "column-reductions": lambda: _unary(
        """y = ReduceMean(x, a)  z = ReduceMax(x, a)  t = Mul(x, h)  e = Exp(t)
        p = ReduceProd<keepdims=0>(e, a)""",
        (3, 67, 21),
        outputs="y, z, p",
        a=[1],
        h=0.1,
    ),
    "long-reduction": lambda: _unary("t = Abs(x)  y = ReduceSum(t, a)", (2, 40003), a=[1]),
    "long-norm": lambda: _unary("y = LayerNormalization(x, g)", (2, 40003), g=normal(40003)),
    "scan": lambda: _unary("y = CumSum(x, a)", (3, 301), "n,m", a=np.int64(1)),
    "matmul": lambda: _matmul(70, 83, 45),
    "matmul-one-row": lambda: _matmul(1, 40, 45),
    "norm-into-vector": lambda: _unary(
        "s = Add(x, far)  n = LayerNormalization(s, g, b)  p = MatMul(n, w)  y = Relu(p)",
        (1, 1, 83),
        **{"far": 200.0, "g": normal(83), "b": normal(83, seed=1), "w": normal(83, 45)},
    ),
    "matmul-deep": lambda: _matmul(19, 768, 40),
    "batched-matmul": lambda: (
        model("(float[b,3,m,k] x, float[b,1,k,n] z) => (y) { y = MatMul(x, z) }"),
        {"x": normal(2, 3, 19, 35), "z": normal(2, 1, 35, 21)},
    ),
    "conv": lambda: _conv((2, 32, 9, 11), (20, 32, 3, 3), "<pads=[1,1,1,1]>"),
    "conv-strided-dilated": lambda: _conv(
        (2, 8, 13, 11), (19, 8, 3, 2), "<pads=[2,0,1,1], strides=[2,1], dilations=[2,3]>"
    ),
    "conv-stem": lambda: _conv((2, 3, 21, 18), (10, 3, 7, 7), "<pads=[3,3,3,3], strides=[2,2]>"),
    "conv-grouped": lambda: _conv((1, 12, 7, 9), (18, 4, 3, 3), '<group=3, auto_pad="SAME_LOWER">'),
    "conv-1d": lambda: _conv((2, 5, 37), (7, 5, 4), "<strides=[3]>"),
    "conv-3d": lambda: _conv((1, 8, 5, 6, 7), (9, 8, 3, 3, 3), "<pads=[1,1,1,1,1,1]>"),
    "depthwise-and-pool": lambda: _conv(
        (2, 6, 11, 9),
        (12, 1, 3, 3),
        "<group=6, pads=[1,1,1,1]>",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
    ),
    "attention": lambda: _attention("masked = Identity(scaled)"),
    "attention-added-mask": lambda: _attention(
        "bias = Where(keep, zero, low)  masked = Add(scaled, bias)", zero=0.0, low=-3.4028234e38
    ),
    "attention-filled-mask": lambda: _attention(
        "masked = Where(keep, scaled, low)", width=32, low=-np.inf
    ),
    "nonzero-into-matmul": lambda: _unary(
        """s = ReduceSum<keepdims=0>(x, a)  hit = Greater(s, zero)  at = NonZero(hit)
        pairs = Transpose(at)  kept = GatherND(x, pairs)  y = MatMul(kept, w)""",
        (3, 23, 5),
        "3,n,5",
        outputs="y, at",
        a=[2],
        zero=0.0,
        w=normal(5, 19),
    ),
}
