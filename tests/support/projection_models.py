"""Projections with work on slices of their columns, in the spellings that exporters have."""

import numpy as np

from tests.support.models import model, normal

DEPTH = 64  # of x[b, s, DEPTH], which every model reads


def _weights(columns, seed=0):
    return normal(DEPTH, columns, seed=seed, scale=DEPTH**-0.5)


def _model(body, outputs="y", opset=20, **constants):
    """A list of integers is written in place, as {1, -1}."""
    lists = {}
    while "{" in body:
        start, end = body.index("{"), body.index("}")
        name = f"list{len(lists)}"
        lists[name] = np.array([int(number) for number in body[start + 1 : end].split(",")])
        body = body[:start] + name + body[end + 1 :]
    inputs = f"float[b, s, {DEPTH}] x, float[s, 1] t"
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **lists, **constants)


def feed(batch, length):
    return {"x": normal(batch, length, DEPTH), "t": normal(length, 1)}


def two_projections(width):
    body = "g = MatMul(x, wg) s1 = Sigmoid(g) a = Mul(g, s1) u = MatMul(x, wu) y = Mul(a, u)"
    return _model(body, wg=_weights(width), wu=_weights(width, 1))


def one_projection(width):
    body = """p = MatMul(x, w) q = Add(p, bias) u, g = Split<axis=-1, num_outputs=2>(q)
        a = Gelu(g) y = Mul(u, a)"""
    return _model(body, w=_weights(2 * width), bias=normal(2 * width))


def alternating_gates(width):
    body = """p = MatMul(x, w) g = Slice(p, {0}, {9999}, {-1}, {2})
        u = Slice(p, {1}, {9999}, {-1}, {2}) a = Tanh(g) y = Mul(a, u)"""
    return _model(body, w=_weights(2 * width))


def activation_on_a_slice(kept, activated):
    body = f"""p = MatMul(x, w) q = Add(p, bias)
        z, m = Split<axis=-1>(q, {{{kept}, {activated}}}) y = Gelu(m)"""
    return _model(body, "y, z", w=_weights(kept + activated), bias=normal(kept + activated))


# Each makes X_out of X, which is [b, heads, s, WIDTH]. The tables are [s, WIDTH] and [s, HALF].
_BLENDED = "X_c = Mul(X, cos) X_s = Mul(X_turned, sin) X_out = Add(X_c, X_s)"
ROTATIONS = {
    "halves": """X_a = Slice(X, {0}, {HALF}, {-1}) X_b = Slice(X, {HALF}, {9999}, {-1})
        X_n = Neg(X_b) X_turned = Concat<axis=-1>(X_n, X_a) """
    + _BLENDED,
    "neighbours": """X_p = Reshape(X, {0, 0, 0, HALF, 2})
        X_a, X_b = Split<axis=-1, num_outputs=2>(X_p) X_n = Neg(X_b)
        X_j = Concat<axis=-1>(X_n, X_a) X_turned = Reshape(X_j, {0, 0, 0, WIDTH}) """
    + _BLENDED,
    "flipped": """X_p = Reshape(X, {0, 0, 0, HALF, 2}) X_f = Slice(X_p, {-1}, {-9}, {-1}, {-1})
        X_turned = Reshape(X_f, {0, 0, 0, WIDTH}) """
    + _BLENDED,
    "strided": """X_a = Slice(X, {0}, {9999}, {-1}, {2}) X_b = Slice(X, {1}, {9999}, {-1}, {2})
        X_ac = Mul(X_a, half_cos) X_bs = Mul(X_b, half_sin) X_re = Sub(X_ac, X_bs)
        X_as = Mul(X_a, half_sin) X_bc = Mul(X_b, half_cos) X_im = Add(X_as, X_bc)
        X_out = Concat<axis=-1>(X_re, X_im)""",
    "assigned": """X_a = Slice(X, {0}, {9999}, {-1}, {2}) X_b = Slice(X, {1}, {9999}, {-1}, {2})
        X_ac = Mul(X_a, half_cos) X_bs = Mul(X_b, half_sin) X_re = Sub(X_ac, X_bs)
        X_as = Mul(X_a, half_sin) X_bc = Mul(X_b, half_cos) X_im = Add(X_as, X_bc)
        X_old = Transpose<perm=[3, 1, 2, 0]>(X) X_l = Transpose<perm=[3, 1, 2, 0]>(X_re)
        X_r = Transpose<perm=[3, 1, 2, 0]>(X_im) X_one = ScatterND(X_old, evens, X_l)
        X_both = ScatterND(X_one, odds, X_r) X_out = Transpose<perm=[3, 1, 2, 0]>(X_both)""",
    "matrices": """X_p = Reshape(X, {0, 0, 0, HALF, 1, 2})
        X_a, X_b = Split<axis=-1, num_outputs=2>(X_p)
        X_l = Reshape(cos, {0, HALF, 2, 1}) X_r = Reshape(sin, {0, HALF, 2, 1})
        X_c = Mul(X_l, X_a) X_s = Mul(X_r, X_b) X_j = Add(X_c, X_s)
        X_out = Reshape(X_j, {0, 0, 0, WIDTH})""",
}
NORMS = {
    None: "X_normed = Identity(X_heads)",
    "layer": "X_normed = LayerNormalization(X_heads, gain, shift)",
    "rms": """X_sq = Mul(X_heads, X_heads) X_m = ReduceMean(X_sq, {-1}) X_e = Add(X_m, epsilon)
        X_root = Sqrt(X_e) X_d = Div(X_heads, X_root) X_normed = Mul(X_d, gain)""",
}


def rotary(spelling, width, norm=None, turned=None, packed=False):
    """Three heads of queries, and one of keys and of values. The tables come after the products.

    Only the first `turned` columns of a head rotate. `packed` makes it one projection.
    """
    sizes = {"q": 3 * width, "k": width, "v": width}
    weights = {f"w{x}": _weights(n, seed) for seed, (x, n) in enumerate(sizes.items())}
    body = " ".join(f"{x}_flat = MatMul(x, w{x})" for x in sizes)
    if packed:
        weights = {"w": np.concatenate(list(weights.values()), 1)}
        cuts = ", ".join(map(str, sizes.values()))
        body = f"p = MatMul(x, w) q_flat, k_flat, v_flat = Split<axis=-1>(p, {{{cuts}}})"
    part = turned or width
    for prefix in ("", "half_"):
        body += f""" {prefix}angles = Mul(t, {prefix}rates)
            {prefix}cos = Cos({prefix}angles) {prefix}sin = Sin({prefix}angles)"""
    for x in "qk":
        steps = f"""X_heads = Reshape(X_flat, {{0, 0, -1, {width}}}) {NORMS[norm]}
            X_whole = Transpose<perm=[0, 2, 1, 3]>(X_normed)
            X = Slice(X_whole, {{0}}, {{{part}}}, {{-1}}) {ROTATIONS[spelling]}
            X_rest = Slice(X_whole, {{{part}}}, {{9999}}, {{-1}})
            X_all = Concat<axis=-1>(X_out, X_rest) """
        steps = steps.replace("HALF", str(part // 2)).replace("WIDTH", str(part))
        body += " " + steps.replace("X", x)
    constants = {"rates": normal(part), "half_rates": normal(part // 2), "epsilon": 1e-5}
    constants |= {"gain": normal(width), "shift": normal(width, seed=1)}
    constants |= {"evens": np.arange(0, part, 2)[:, None], "odds": np.arange(1, part, 2)[:, None]}
    return _model(body, "q_all, k_all, v_flat", **weights, **constants)


# With the pair distance and the head width that each one's matmul gets.
MODELS = {
    "swiglu": (lambda: two_projections(136), 136, 0),
    "swiglu-narrow": (lambda: two_projections(8), 8, 0),
    "geglu": (lambda: one_projection(75), 75, 0),
    "geglu-whole-tiles": (lambda: one_projection(256), 256, 0),
    "alternating-gates": (lambda: alternating_gates(50), 1, 0),
    "activation": (lambda: activation_on_a_slice(72, 201), 0, 0),
    "activation-whole-tiles": (lambda: activation_on_a_slice(128, 256), 0, 0),
    "halves": (lambda: rotary("halves", 64), 32, 0),
    "halves-packed": (lambda: rotary("halves", 96, packed=True), 48, 0),
    "halves-partial": (lambda: rotary("halves", 48, turned=16), 8, 0),
    "halves-rms": (lambda: rotary("halves", 64, "rms"), 32, 64),
    "neighbours": (lambda: rotary("neighbours", 24), 1, 0),
    "neighbours-rms": (lambda: rotary("neighbours", 128, "rms"), 1, 128),
    "neighbours-layer": (lambda: rotary("neighbours", 64, "layer", packed=True), 1, 64),
    "flipped": (lambda: rotary("flipped", 16), 1, 0),
    "strided": (lambda: rotary("strided", 40), 1, 0),
    "assigned": (lambda: rotary("assigned", 24), 1, 0),
    "matrices": (lambda: rotary("matrices", 32), 1, 0),
}
