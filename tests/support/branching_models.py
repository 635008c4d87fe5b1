"""Models with branches that do not depend on each other. Each comes with a feed."""

import itertools

import numpy as np

from tests.support.models import model, normal


def chain(name, source, length):
    """Text in which `name` is `source` after that many layers."""
    names = [source, *(f"{name}{n}" for n in range(1, length)), name]
    return " ".join(
        f"p_{y} = MatMul({x}, w_{name})  {y} = Tanh(p_{y})" for x, y in itertools.pairwise(names)
    )


def weights(*names, width=16):
    return {f"w_{x}": normal(width, width, seed=ord(x), scale=width**-0.5) for x in names}


def towers(rows=8, width=16, length=4):
    proto = model(
        f"""(float[n, {width}] x, float[n, {width}] z) => (y) {{
            {chain("a", "x", length)}  {chain("b", "z", length)}
            t = Transpose(b)  y = MatMul(a, t) }}""",
        **weights("a", "b", width=width),
    )
    return proto, {"x": normal(rows, width), "z": normal(rows, width, seed=1)}


def heads(rows=8):
    """A trunk, from which heads leave at several depths."""
    proto = model(
        f"""(float[n, 16] x) => (a, b, c) {{
            {chain("t", "x", 2)}  s = Softmax(t)  {chain("a", "s", 4)}
            {chain("u", "t", 2)}  r = Softmax(u)  {chain("b", "r", 3)}  {chain("c", "u", 4)} }}""",
        **weights(*"tuabc"),
    )
    return proto, {"x": normal(rows, 16)}


def inception(channels=8, size=6, blocks=2):
    text, source, filters = "", "x", {}
    for block in range(blocks):
        ends = []
        for branch, sizes in enumerate([(1,), (1, 3, 3), (1, 3, 3, 3), (3, 1, 3)]):
            value = source
            for layer, side in enumerate(sizes):
                name, width = f"v{block}{branch}{layer}", channels * (4 if layer == 0 else 1)
                shape, scale = (channels, width, side, side), (2 / width) ** 0.5 / side
                filters[f"w_{name}"] = normal(*shape, seed=len(filters), scale=scale)
                text += f' c_{name} = Conv<auto_pad="SAME_UPPER">({value}, w_{name})'
                text, value = f"{text} {name} = Relu(c_{name})", name
            ends.append(value)
        source = "y" if block == blocks - 1 else f"block{block}"
        text += f" {source} = Concat<axis=1>({', '.join(ends)})"
    proto = model(f"(float[1, {4 * channels}, {size}, {size}] x) => (y) {{ {text} }}", **filters)
    return proto, {"x": normal(1, 4 * channels, size, size)}


def lookups():
    """Either tower can report an index that is out of range."""
    proto = model(
        f"""(int64[8] i, int64[8] j) => (a, b) {{
            x = Gather(table, i)  p = Softmax(x)  {chain("a", "p", 4)}
            z = Gather(table, j)  q = Softmax(z)  {chain("b", "q", 4)} }}""",
        table=normal(8, 16),
        **weights("a", "b"),
    )
    return proto, {"i": np.arange(8), "j": np.arange(8)[::-1].copy()}


def selection():
    """Branches on both sides of a count that the data decides, and of an If."""
    proto = model(
        f"""(float[8, 16] x, float[8, 16] z, bool[8] keep, bool go) => (kept, c, d) {{
            {chain("a", "x", 4)}  {chain("b", "z", 4)}  kept = Compress<axis=0>(a, keep)
            e = If(go) <then_branch = yes () => (float[8, 16] m) {{ m = MatMul(a, w_b) }},
                        else_branch = no () => (float[8, 16] n) {{ n = Softmax(b) }}>
            s = Softmax(e)  {chain("c", "s", 4)}  {chain("d", "e", 4)} }}""",
        **weights(*"abcd"),
    )
    feed = {"x": normal(8, 16), "z": normal(8, 16, seed=1), "keep": np.arange(8) % 3 > 0}
    return proto, feed | {"go": np.array(True)}
