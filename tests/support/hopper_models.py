"""Models for Hopper's kernels, at sizes that no tile divides. Each comes with its feeds.

Inputs are FP16 in the engine, since TMA loads operands as they lie. The largest feed of each gives
a persistent program several tiles.
"""

import numpy as np

import glassrt
from tests.support import projection_models
from tests.support.masked_attention import LOWEST, MIX, POSITIONS, PRODUCT, visible
from tests.support.models import model, normal
from tests.support.volume_models import conv_then_norm, filters, image, same


def build(proto, feeds, target, precision="fp16", **options):
    """With inputs as TMA takes them, and tuned for the first feed."""
    floats = [name for name, x in feeds[0].items() if x.dtype == np.float32 and name != "mask"]
    images = [name for name in floats if any(node.op_type == "Conv" for node in proto.graph.node)]
    points = {name: np.array([feed[name].shape for feed in feeds]) for name in feeds[0]}
    return glassrt.build(
        proto,
        precision,
        {name: (x.min(0).tolist(), x[0].tolist(), x.max(0).tolist()) for name, x in points.items()},
        target,
        io_dtypes=dict.fromkeys(floats, precision),
        io_layouts=dict.fromkeys(images, "channels_last"),
        opt_level=0,
        **options,
    )


def rounded(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float16).astype(np.float32)


def linear(depth, width, body="y = Add(p, bias)", inputs="", **weights):
    text = f"(float[n, {depth}] x {inputs}) => (y) {{ p = MatMul(x, w)  {body} }}"
    return model(text, 20, w=normal(depth, width, scale=depth**-0.5), bias=normal(width), **weights)


def residual(depth, width):
    body = "q = Add(p, bias)  g = Gelu(q)  y = Add(g, r)"
    feeds = [{"x": rounded(n, depth), "r": rounded(n, width, seed=1)} for n in (19001, 65, 1)]
    return linear(depth, width, body, f", float[n, {width}] r"), feeds


def functions(*names):
    """On values where each is smooth, so that the product's rounding does not show."""
    body = "s = Sigmoid(p)  h = Mul(s, half)"
    body += "".join(f"  f{op} = {op}({'h, s' if op in ('Pow', 'Div') else 'h'})" for op in names)
    body += f"  y = Sum({', '.join(f'f{op}' for op in names)})"
    return linear(72, 32, body, half=0.5), [{"x": rounded(301, 72)}]


def lookup():
    body = """wide = Cast<to=7>(ids)  rest = Mod(wide, three)  first = Equal(rest, one)
        row = Gather(table, rest)  m = Max(p, row)  y = Where(first, m, bias)"""
    numbers = {"three": np.int64(3), "one": np.int64(1), "table": normal(3)}
    feed = {"x": rounded(301, 72), "ids": np.arange(-150, 151, dtype=np.int32)[:, None]}
    return linear(72, 64, body, ", int32[n, 1] ids", **numbers), [feed]


def batched():
    proto = model(
        """(float[b, 3, n, 40] x, float[b, 3, m, 40] z) => (y) {
            t = Transpose<perm=[0, 1, 3, 2]>(z)  p = MatMul(x, t)  y = Relu(p) }"""
    )
    sizes = (17, 301, 200), (1, 70, 33)
    return proto, [
        {"x": rounded(b, 3, n, 40), "z": rounded(b, 3, m, 40, seed=1)} for b, n, m in sizes
    ]


def concatenated():
    proto = model(
        """(float[n, 48] x, float[n, 144] z) => (y) {
            both = Concat<axis=1>(x, z)  y = MatMul(both, w) }""",
        w=normal(192, 96, scale=0.1),
    )
    return proto, [{"x": rounded(333, 48), "z": rounded(333, 144)}]


def convolution(rank, channels, size, attributes, *shapes):
    text = f"({image(channels, rank)} x) => (y) {{ c = Conv<{attributes}>(x, w, b)  y = Relu(c) }}"
    proto = model(text, w=filters(96, channels, rank, size), b=normal(96))
    return proto, [{"x": rounded(n, channels, *space)} for n, *space in shapes]


def skip_connection():
    proto = model(
        f"""({image(32, 2)} x, {image(80, 2)} z) => (y) {{
            both = Concat<axis=1>(x, z)  y = Conv<{same(2)}>(both, w) }}""",
        w=filters(72, 112, 2),
    )
    return proto, [{"x": rounded(3, 32, 13, 10), "z": rounded(3, 80, 13, 10)}]


def residual_block(rank, window, channels, skips, *shapes, count=96):
    """A convolution, plus a shortcut's over the concatenated `skips`."""
    inputs = {"x": channels} | {f"z{number}": width for number, width in enumerate(skips)}
    declared = ", ".join(f"{image(width, rank)} {name}" for name, width in inputs.items())
    proto = model(
        f"""({declared}) => (y) {{
            both = Concat<axis=1>({", ".join(list(inputs)[1:])})  s = Conv(both, shortcut, a)
            c = Conv<{window}>(x, w, b)  y = Add(s, c) }}""",
        w=filters(count, channels, rank),
        shortcut=filters(count, sum(skips), rank, 1),
        a=normal(count),
        b=normal(count, seed=1),
    )
    return proto, [
        {x: rounded(n, width, *space, seed=width) for x, width in inputs.items()}
        for n, *space in shapes
    ]


def separable(channels, width, stride, *shapes, windows="Conv<group={channels}, {at}>(e, taps, b)"):
    """The windows come third, since the first two steps of a plan may have to reset its status."""
    at = f"kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[{stride}, {stride}]"
    proto = model(
        f"""({image(16, 2)} x) => (y) {{
            p = Conv(x, first)  q = Relu(p)  c = Conv(q, wide)  e = Relu(c)
            d = {windows.format(channels=channels, at=at)}  r = Relu(d)  y = Conv(r, narrow) }}""",
        first=filters(16, 16, 2, 1),
        wide=filters(channels, 16, 2, 1),
        taps=filters(channels, 1, 2),
        b=normal(channels),
        narrow=filters(width, channels, 2, 1),
    )
    return proto, [{"x": rounded(n, 16, *space)} for n, *space in shapes]


def normalized_image():
    """The last feed's tiles would span two images, so a Triton variant takes it."""
    sizes = (7, 64, 96), (1, 16, 48), (2, 9, 11)
    feeds = [{"x": rounded(n, 32, h, w)} for n, h, w in sizes]
    return conv_then_norm(2, channels=32, count=72, offset=5.0), feeds


def sliced(proto):
    feeds = [projection_models.feed(*sizes) for sizes in ((3, 2111), (1, 70))]
    return proto, [{name: rounded(*x.shape) for name, x in feed.items()} for feed in feeds]


PRODUCTS = {
    "residual": lambda: residual(200, 288),
    "ragged-columns": lambda: residual(64, 104),
    "odd-columns": lambda: residual(136, 77),
    "powers": lambda: functions("Pow", "Log", "Exp", "Sqrt", "Div", "Erf", "Abs"),
    "angles": lambda: functions("Sin", "Atan", "Tanh", "Neg"),
    "lookup": lookup,
    "batched": batched,
    "long-sum": lambda: (linear(3048, 96), [{"x": rounded(n, 3048)} for n in (150, 1, 20001)]),
    "conv-long-sum": lambda: convolution(2, 256, 3, same(2), (2, 9, 11)),
    "concatenated": concatenated,
    "conv": lambda: convolution(2, 64, 3, same(2), (9, 57, 43), (1, 3, 2)),
    "conv-1x1": lambda: convolution(2, 72, 1, "group=1", (2, 19, 11)),
    "conv-strided": lambda: convolution(
        2, 40, 3, "strides=[2,3], dilations=[1,2], pads=[0,2,1,0]", (5, 31, 47)
    ),
    "conv-1d": lambda: convolution(1, 136, 5, "strides=[2], pads=[3,1]", (3, 1001)),
    "conv-3d": lambda: convolution(3, 32, 3, "strides=[2,1,1], pads=[1,0,1,1,1,0]", (2, 9, 7, 12)),
    "conv-concatenated": skip_connection,
    "conv-shortcut": lambda: residual_block(2, same(2), 128, (192, 64), (9, 57, 43), (1, 1, 2)),
    "conv-shortcut-uneven": lambda: residual_block(
        3, "dilations=[1,2,1], pads=[2,1,0,0,3,2]", 48, (80,), (2, 5, 7, 12)
    ),
    "conv-moments": normalized_image,
    "swiglu": lambda: sliced(projection_models.two_projections(160)),
    "geglu": lambda: sliced(projection_models.one_projection(256)),
    "alternating-gates": lambda: sliced(projection_models.alternating_gates(48)),
    "activation-on-a-slice": lambda: sliced(projection_models.activation_on_a_slice(72, 200)),
    "rotary": lambda: sliced(projection_models.rotary("halves", 128)),
    "rotary-partial": lambda: sliced(projection_models.rotary("halves", 128, turned=64)),
    "rotary-96": lambda: sliced(projection_models.rotary("halves", 96, packed=True)),
    "rotary-quarter": lambda: sliced(projection_models.rotary("halves", 128, "rms", turned=32)),
    "rotary-rms": lambda: sliced(projection_models.rotary("halves", 64, "rms")),
    "neighbours-rms": lambda: sliced(projection_models.rotary("neighbours", 128, "rms")),
    "neighbours-layer": lambda: sliced(projection_models.rotary("neighbours", 64, "layer")),
    "strided-rotary": lambda: sliced(projection_models.rotary("strided", 40)),
}


def attention(width, masking="z = Identity(a)", inputs="", value_width=None, **masks):
    """`masks` make an input from the numbers of queries and keys."""
    value_width = value_width or width
    proto = model(
        f"""(float[2, h, n, {width}] q, float[2, h, m, {width}] k, float[2, h, m, {value_width}] v
            {inputs}) => (y) {{ {PRODUCT} {masking} {MIX} }}""",
        scale=width**-0.5,
        lowest=LOWEST,
        cap=2.0,
        i0=np.int64(0),
        i1=np.int64(1),
        axis1=np.array([1]),
    )
    feeds = [
        {
            "q": rounded(2, heads, n, width, seed=2),
            "k": rounded(2, heads, m, width),
            "v": rounded(2, heads, m, value_width, seed=1),
        }
        | {name: make(n, m) for name, make in masks.items()}
        for heads, n, m in ((37, 397, 534), (1, 70, 77), (2, 1, 1))
    ]
    return proto, feeds


def added_mask(kind, fill):
    def mask(n, m):
        return np.where(visible(kind, n, m), 0, fill).astype(np.float32)

    return attention(64, "z = Add(a, mask)", ", float[2, 1, n, m] mask", mask=mask)


def shared_keys():
    proto = model(
        """(float[b, n, 384] q, float[b, m, 128] k, float[b, m, 128] v) => (y) {
            y = Attention<q_num_heads=6, kv_num_heads=2, is_causal=1>(q, k, v) }""",
        23,
    )
    sizes = (("q", 384), ("k", 128), ("v", 128))
    return proto, [{x: rounded(3, 411, n, seed=ord(x)) for x, n in sizes}]


ATTENTIONS = {
    **{f"width-{n}": lambda n=n: attention(n) for n in (24, 40, 64, 80, 128, 160, 256)},
    "other-value-width": lambda: attention(192, value_width=128),
    "causal": lambda: attention(
        128, f"{POSITIONS} seen = LessOrEqual(key, query)  z = Where(seen, a, lowest)"
    ),
    "window": lambda: added_mask("window", LOWEST),
    "holes": lambda: added_mask("holes", -65504),
    "empty-rows": lambda: added_mask("empty rows", LOWEST),
    "bias": lambda: attention(
        32, "z = Add(a, bias)", ", float[n, m] bias", bias=lambda n, m: rounded(n, m)
    ),
    "softcap": lambda: attention(64, "d = Div(a, cap)  c = Tanh(d)  z = Mul(c, cap)"),
    "shared-keys": shared_keys,
}
