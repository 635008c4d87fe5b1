"""Seeded random ONNX graphs, each with inputs for several runs.

Values stay near 1 and nothing rounded meets a step function, so any large error is a fault.
"""

import math

import numpy as np

from tests.support import random_layers, random_products
from tests.support.graph_builder import (
    BOOL,
    FLOAT,
    INT,
    Dynamic,
    GraphBuilder,
    broadcast,
    each_run,
    least,
    most,
    product,
    with_dim,
)
from tests.support.random_views import VIEWS, map_to_ints

FEWEST_NODES, MOST_NODES = 5, 30
MOST_ELEMENTS = 3000
LOWEST = float(np.finfo(np.float32).min)


def partner(g, x, dtype, exact=False):
    """A tensor that broadcasts with x: an old one, a constant or a new input."""
    old = [
        y
        for y in g.pool
        if y.dtype == dtype and y.exact >= exact and broadcast(x.shape, y.shape) is not None
    ]
    if old and g.chance(0.6):
        return g.pick(old)
    shape = [dim if g.chance(0.6) else 1 for dim in x.shape][g.between(0, x.rank) // 2 :]
    if g.chance(0.5):
        return g.constant(g.data([dim if isinstance(dim, int) else 1 for dim in shape], dtype))
    return g.input(shape, dtype)


def unary(g, x):
    names = {FLOAT: "Relu Tanh Sigmoid Neg Abs Erf LeakyRelu", INT: "Neg Abs", BOOL: "Not"}
    return g.node(g.pick(names[x.dtype].split()), x)


def binary(g, x):
    names = {FLOAT: "Add Add Sub Mul Max Min", INT: "Add Sub Mul Max Min", BOOL: "And Or Xor"}
    op, y = g.pick(names[x.dtype].split()), partner(g, x, x.dtype)
    if x.dtype != BOOL and g.chance(0.15):
        divisor = g.node("Add", g.node("Abs", y), g.constant(1, x.dtype))
        return g.node("Div" if x.dtype == FLOAT else g.pick(["Div", "Mod"]), x, divisor)
    if op == "Mul" and x.dtype == FLOAT and not y.exact:
        y = g.node("Tanh", y)
    return g.node(op, *[x, y][:: g.pick([1, -1])])


def compare(g, x):
    if not x.exact or x.dtype == BOOL:
        return None
    op = g.pick(["Less", "Greater", "LessOrEqual", "Equal"])
    return g.node(op, x, partner(g, x, x.dtype, exact=True), dtype=BOOL)


def where(g, x):
    if x.dtype == BOOL:
        return None
    condition, y = partner(g, x, BOOL), partner(g, x, x.dtype)
    if broadcast(condition.shape, x.shape, y.shape) is None:
        return None
    return g.node("Where", condition, *[x, y][:: g.pick([1, -1])], dtype=x.dtype)


def cast(g, x):
    if x.dtype == INT and g.chance(0.7):
        return g.cast(g.node("Mod", x, np.int64(3)), FLOAT)
    return g.cast(x, g.pick({FLOAT: [INT], INT: [BOOL], BOOL: [FLOAT, INT]}[x.dtype]))


def some_axes(g, x):
    return sorted(map_to_ints(g.rng.choice(x.rank, g.between(1, min(x.rank, 3)), replace=False)))


def reduced(g, op, x, axes, keep=True):
    shape = [1 if a in axes else d for a, d in enumerate(x.shape) if keep or a not in axes]
    return g.node(op, x, list(axes), shape=shape, keepdims=int(keep))


def reduce(g, x):
    if x.rank == 0 or x.dtype == BOOL:
        return None
    axes = some_axes(g, x)
    length = product(x.shape[axis] for axis in axes)
    names = ["Sum"] + (["Max", "Min"] if least(length) > 0 else [])
    if least(length) > 0 and x.dtype == FLOAT:
        names += ["Mean", "Mean"]
    op = g.pick(names + (["Prod"] if most(length) < 4 and x.dtype == FLOAT else []))
    result = reduced(g, f"Reduce{op}", x, axes, keep=g.chance(0.7))
    if op == "Sum" and x.dtype == FLOAT:
        result = g.node("Mul", result, 1 / max(most(length), 1))
    return g.node("Sub", x, result) if result.rank == x.rank and g.chance(0.4) else result


def scan(g, x):
    if x.rank == 0 or x.dtype == BOOL:
        return None
    axis = g.between(0, x.rank - 1)
    flags = {"exclusive": g.between(0, 1), "reverse": g.between(0, 1)}
    result = g.node("CumSum", x, np.int64(axis), **flags)
    return g.node("Mul", result, 1 / most(x.shape[axis])) if x.dtype == FLOAT else result


def softmax(g, x):
    if g.chance(0.7):
        return g.node(g.pick(["Softmax", "LogSoftmax"]), x, axis=g.between(0, x.rank - 1))
    axes = some_axes(g, x)
    weights = g.node("Exp", g.node("Sub", x, reduced(g, "ReduceMax", x, axes)))
    return g.node("Div", weights, reduced(g, "ReduceSum", weights, axes))


def norm(g, x):
    """A large epsilon keeps a row of nearly equal values from magnifying rounding errors."""
    if x.may_be_empty:
        return None
    if x.rank - 1 in x.static_axes() and g.chance(0.4):
        gain, bias = g.weight(x.shape[-1]), g.weight(x.shape[-1])
        return g.node("LayerNormalization", x, gain, bias, epsilon=0.25)
    axes = some_axes(g, x)
    if g.chance(0.6):
        x = g.node("Sub", x, reduced(g, "ReduceMean", x, axes))
    square = g.node("Pow", x, 2.0) if g.chance(0.5) else g.node("Mul", x, x)
    root = g.node("Sqrt", g.node("Add", reduced(g, "ReduceMean", square, axes), 0.25))
    return g.node("Div", x, root) if g.chance(0.5) else g.node("Mul", g.node("Reciprocal", root), x)


def gelu(g, x):
    if g.chance(0.6):
        curve = g.node("Erf", g.node("Div", x, g.pick([math.sqrt(2)] * 4 + [1.5])))
    else:
        cubic = g.node("Add", x, g.node("Mul", g.node("Pow", x, 3.0), 0.044715))
        curve = g.node("Tanh", g.node("Mul", cubic, math.sqrt(2 / math.pi)))
    factors = [x, g.node("Add", curve, 1.0), 0.5]
    last = factors.pop(g.between(0, 2))
    return g.node("Mul", g.node("Mul", *factors), last)


def multiply(g, a, b):
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    return g.node("MatMul", a, b, shape=(*batch, *a.shape[-2:-1], b.shape[-1]))


def linear(g, x, width=None):
    if x.rank - 1 not in x.static_axes():
        return None
    width = width or g.pick([1, 3, 8, 16, 20])
    result = multiply(g, x, g.weight(x.shape[-1], width, scale=x.shape[-1] ** -0.5))
    return g.node("Add", result, g.weight(width)) if g.chance(0.6) else result


def scaled_linear(g, x):
    y = linear(g, x)
    return y and g.node("Add", g.node("Mul", y, g.weight(y.shape[-1])), g.weight(y.shape[-1]))


def normed_vector(g, x):
    """One row, normalized and projected, as in decoding."""
    if len(x.static_axes()) < x.rank:
        return None
    y = norm(g, g.view("Reshape", x, [1, -1], shape=(1, product(x.shape))))
    return y and linear(g, y)


def swap_last(g, x):
    return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matmul(g, x):
    if x.rank < 2 or x.may_be_empty:
        return None
    if g.chance(0.4):
        y = swap_last(g, g.node("Tanh", x))
    else:
        batch = [g.pick([dim, dim, 1]) for dim in x.shape[g.between(0, x.rank - 2) : -2]]
        y = g.input([*batch, x.shape[-1], g.pick([g.between(1, 9), x.shape[-2]])])
    return g.node("Div", multiply(g, x, y), float(most(x.shape[-1])))


def attention(g, x):
    if x.rank not in (2, 3) or x.rank - 1 not in x.static_axes() or x.may_be_empty:
        return None
    x = g.node("Tanh", x)
    q, k, v = (linear(g, x, 8) for _ in range(3)) if g.chance(0.7) else (x, x, x)
    if q.shape[-1] == 8 and x.rank == 3 and g.chance(0.6):
        split = [g.view("Reshape", t, [0, 0, 2, 4], shape=(*t.shape[:2], 2, 4)) for t in (q, k, v)]
        q, k, v = (g.transpose(t, [0, 2, 1, 3]) for t in split)
    elif g.chance(0.5):  # two heads share their keys
        q, k, v = (g.view("Unsqueeze", t, [0], shape=(1, *t.shape)) for t in (q, k, v))
        q = g.view("Concat", q, g.node("Neg", q), shape=(2, *q.shape[1:]), axis=0)
        k, v = (g.view("Gather", t, [0, 0], shape=(2, *t.shape[1:])) for t in (k, v))
    scores = multiply(g, g.node("Mul", q, 0.5) if g.chance(0.3) else q, swap_last(g, k))
    scores = g.node("Div", scores, math.sqrt(q.shape[-1]))
    for _ in range(g.pick([0, 1, 1, 2, 2])):
        shape = [g.pick([dim, 1]) for dim in scores.shape[-g.pick([2, 2, scores.rank]) :]]
        kind = g.pick(["Add", "Sub", "Mul", "Where", "Where"])
        if kind == "Where":
            sides = [scores, g.pick([LOWEST, -1e9, 0.5])][:: g.pick([1, -1])]
            scores = g.node(kind, g.input(shape, BOOL), *sides, dtype=FLOAT)
        else:
            scores = g.node(
                kind, scores, 0.7 if kind == "Mul" and g.chance(0.5) else g.input(shape)
            )
    return multiply(g, g.node("Softmax", scores, axis=-1), v)


def window_settings(g, x, dilate):
    """Attributes of a convolution or pool that fits x, and the result's spatial dims."""
    rank = x.rank - 2
    kernel = [g.pick([1, 2, 3, 3]) for _ in range(rank)]
    strides, gaps = ([g.pick([1, 1, top]) for _ in range(rank)] for top in (2, dilate))
    pads = [g.between(0, width - 1) for width in kernel * 2]
    space = [
        each_run(lambda n, a, b, k, s, d: (n + a + b - (k - 1) * d - 1) // s + 1, *settings)
        for settings in zip(x.shape[2:], pads, pads[rank:], kernel, strides, gaps)
    ]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": gaps, "pads": pads}
    return attributes, space if min(map(least, space)) > 0 else None


def conv(g, x):
    if x.rank < 3 or 1 not in x.static_axes() or x.may_be_empty or x.rank > 5:
        return None
    if g.chance(0.25):
        amounts = [0, 0] + [g.between(0, 2) for _ in x.shape[2:]]
        shape = [each_run(lambda n, a: n + 2 * a, *pair) for pair in zip(x.shape, amounts)]
        x = g.view("Pad", x, amounts * 2, shape=shape)
    attributes, space = window_settings(g, x, dilate=2)
    if space is None:
        return None
    channels = x.shape[1]
    groups = g.pick([1, 1, 1, channels] + ([2] if channels % 2 == 0 else []))
    filters = groups * g.pick([1, 2] if groups > 2 else [2, 3, 4, 8])
    fan_in = [channels // groups, *attributes["kernel_shape"]]
    weights = [g.weight(filters, *fan_in, scale=math.prod(fan_in) ** -0.5), g.weight(filters)]
    shape = (x.shape[0], filters, *space)
    y = g.node("Conv", x, *weights[: g.between(1, 2)], shape=shape, group=groups, **attributes)
    if g.chance(0.4):
        variance = g.constant(g.rng.uniform(0.5, 2, filters), FLOAT)
        statistics = [g.weight(filters) for _ in range(3)]
        y = g.node("BatchNormalization", y, *statistics, variance, shape=shape)
    return y


def pool(g, x):
    if not 3 <= x.rank <= 5 or x.may_be_empty:
        return None
    if g.chance(0.3):
        return g.node("GlobalAveragePool", x, shape=x.shape[:2] + (1,) * (x.rank - 2))
    attributes, space = window_settings(g, x, dilate=1)
    if g.chance(0.4):
        del attributes["dilations"]
    op = "MaxPool" if "dilations" in attributes else "AveragePool"
    return space and g.node(op, x, shape=(*x.shape[:2], *space), **attributes)


ANY_TYPE = VIEWS | {unary: 4, binary: 10, compare: 2, where: 3, reduce: 6, scan: 2}
FLOAT_ONLY = {softmax: 3, norm: 3, gelu: 1, linear: 4, scaled_linear: 1, matmul: 3}
FLOAT_ONLY |= {normed_vector: 2, attention: 4, conv: 8, pool: 3} | random_layers.FLOAT_ONLY
FLOAT_ONLY |= random_products.FLOAT_ONLY
ANY_TYPE |= random_layers.ANY_TYPE


class RandomGraph(GraphBuilder):
    def __init__(self, seed):
        super().__init__(seed)
        self.dynamic = self.chance(0.6)
        self.empty_run = self.chance(0.25)
        shape = [self.new_dim() for _ in range(self.pick([1, 2, 2, 3, 3, 3, 4, 4]))]
        while most(product(shape)) > MOST_ELEMENTS // 4:
            shape = with_dim(shape, self.between(0, len(shape) - 1), self.between(1, 3))
        self.pool = [self.input(shape, self.pick([FLOAT] * 6 + [INT]))]
        wanted = self.between(FEWEST_NODES, MOST_NODES)
        while len(self.nodes) < wanted:
            self.try_a_move(self.pool[-1] if self.chance(0.7) else self.pick(self.pool))
        read = {name for node in self.nodes for name in node.input}
        self.proto = self.model([x for x in self.pool if x.name not in read or self.chance(0.1)])

    def new_dim(self):
        if not self.dynamic or self.chance(0.6):
            return self.pick([1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 17, 60])
        if self.dim_names and self.chance(0.3):
            return self.pick(self.dim_names)
        last = 0 if self.empty_run and self.chance(0.6) else self.between(2, 4)
        return Dynamic((self.between(5, 9), self.pick([1, 1, 4]), last))

    def try_a_move(self, x, wanted=lambda result: True):
        moves = ANY_TYPE | (FLOAT_ONLY if x.dtype == FLOAT and x.rank else {})
        moves |= {cast: 2 if x.dtype == FLOAT else 12} if x.exact else {}
        odds = np.array(list(moves.values()), float)
        move = list(moves)[self.rng.choice(len(moves), p=odds / odds.sum())]
        parts = self.nodes, self.weights, self.inputs, self.pool
        counts = [len(part) for part in parts]
        result = move(self, x)
        fits = result and result.rank <= 5 and 0 < most(product(result.shape)) <= MOST_ELEMENTS
        if fits and wanted(result) and len(self.nodes) <= MOST_NODES:
            self.pool.append(result)
            return result
        for info in self.inputs[counts[2] :]:
            for feed in self.feeds:
                del feed[info.name]
        for part, count in zip(parts, counts):
            del part[count:]
        return None

    def profile(self):
        """A shape range for each input that covers the runs, tuned for the first."""
        shapes = {name: [feed[name].shape for feed in self.feeds] for name in self.feeds[0]}
        return {
            name: (tuple(map(min, zip(*runs))), runs[0], tuple(map(max, zip(*runs))))
            for name, runs in shapes.items()
        }
