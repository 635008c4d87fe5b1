"""Moves of a random graph for larger operators, data-dependent sizes and subgraphs."""

import numpy as np
from onnx import helper

from tests.support.graph_builder import (
    BOOL,
    FLOAT,
    INT,
    Dynamic,
    Tensor,
    each_run,
    least,
    most,
    onnx_type,
    with_dim,
)


def is_image(x):
    return 3 <= x.rank <= 4 and 1 in x.static_axes() and not x.may_be_empty


def group_norm(g, x):
    """As PyTorch exports it, after a convolution."""
    if not is_image(x):
        return None
    groups, ones = g.pick([1, 2, 4]), [1] * (x.rank - 2)
    filters = g.weight(4, x.shape[1], *ones, scale=x.shape[1] ** -0.5)
    x = g.node("Conv", x, filters, shape=with_dim(x.shape, 1, 4))
    rows = g.view("Reshape", x, [0, groups, -1], shape=x.shape)
    parameters = g.weight(groups), g.weight(groups)
    normal = g.node("InstanceNormalization", rows, *parameters, shape=x.shape, epsilon=0.25)
    return g.view("Reshape", normal, g.shape_of(x, 0, x.rank), shape=x.shape)


def upsample(g, x):
    if not is_image(x):
        return None
    shape = (*x.shape[:2], *(each_run(lambda size: 2 * size, dim) for dim in x.shape[2:]))
    twos = [2] * (x.rank - 2)
    if g.chance(0.5):
        filters = g.weight(x.shape[1], 3, *twos, scale=x.shape[1] ** -0.5)
        return g.node("ConvTranspose", x, filters, shape=with_dim(shape, 1, 3), strides=twos)
    scales, no_region = g.constant([1, 1, *twos], FLOAT), Tensor("", FLOAT, ())
    mode = g.pick(["nearest", "linear"])
    if mode == "linear" or g.chance(0.3):
        return g.node("Resize", x, no_region, scales, shape=shape, mode=mode)
    # As in a decoder: enough channels, and a convolution after it.
    ones, threes = [1] * len(twos), [3] * len(twos)
    filters = g.weight(16, x.shape[1], *ones, scale=x.shape[1] ** -0.5)
    x = g.node("Conv", x, filters, shape=with_dim(x.shape, 1, 16))
    x = g.node("Resize", x, no_region, scales, shape=with_dim(shape, 1, 16), mode=mode)
    filters = g.weight(3, 16, *threes, scale=0.1)
    return g.node("Conv", x, filters, g.weight(3), shape=with_dim(shape, 1, 3), pads=ones * 2)


def pixel_shuffle(g, x):
    if not is_image(x) or x.rank != 4:
        return None
    filters = g.weight(32, x.shape[1], 1, 1, scale=x.shape[1] ** -0.5)
    x = g.node("Conv", x, filters, g.weight(32), shape=with_dim(x.shape, 1, 32))
    shape = (x.shape[0], 8, *(each_run(lambda size: 2 * size, dim) for dim in x.shape[2:]))
    return g.view("DepthToSpace", x, shape=shape, blocksize=2, mode=g.pick(["CRD", "CRD", "DCR"]))


def compress(g, x):
    """The result's size is known only on the device."""
    if x.rank == 0 or x.may_be_empty:
        return None
    axis = g.between(0, x.rank - 1)
    keep = g.input([x.shape[axis]], BOOL)
    counts = tuple(int(feed[keep.name].sum()) for feed in g.feeds)
    if not g.dim_names or len(set(counts)) == 1:
        return None
    return g.view("Compress", x, keep, shape=with_dim(x.shape, axis, Dynamic(counts)), axis=axis)


def scatter(g, x):
    axes = [axis for axis in x.static_axes() if x.shape[axis] > 1]
    if x.dtype == BOOL or x.may_be_empty or not axes:
        return None
    axis = g.pick(axes)
    shape = with_dim(x.shape, axis, 1)
    index = g.node("Mod", g.input(shape, INT), np.int64(x.shape[axis]))
    updates, reduction = g.input(shape, x.dtype), g.pick(["none", "add"])
    return g.node(
        "ScatterElements", x, index, updates, shape=x.shape, axis=axis, reduction=reduction
    )


def arg_max(g, x):
    if x.rank == 0 or x.dtype == BOOL or not x.exact or x.may_be_empty:
        return None
    axis = g.between(0, x.rank - 1)
    return g.node("ArgMax", x, shape=with_dim(x.shape, axis, 1), dtype=INT, axis=axis)


def mirror(g, x):
    if x.rank == 0 or x.dtype == BOOL or x.may_be_empty:
        return None
    amounts = [g.between(0, min(2, least(dim) - 1)) for dim in x.shape]
    shape = [each_run(lambda size, a: size + 2 * a, *pair) for pair in zip(x.shape, amounts)]
    return g.view("Pad", x, amounts * 2, shape=shape, mode=g.pick(["reflect", "edge"]))


def through_another_type(g, x):
    """Arithmetic in a type that holds every value exactly, or wraps them the same everywhere."""
    if x.dtype == BOOL:
        return None
    dtype = np.dtype(g.pick(["float64"] if x.dtype == FLOAT else ["int32", "int8", "uint8"]))
    y = g.cast(x, dtype)
    y = g.node(g.pick(["Add", "Max"]), y, g.constant(3, dtype))
    result = g.cast(y, x.dtype)
    return g.node("Abs", result)


def wide_concat(g, x):
    if x.rank == 0 or most(x.shape[-1]) > 3:
        return None
    shape = with_dim(x.shape, x.rank - 1, each_run(lambda size: 34 * size, x.shape[-1]))
    return g.node("Concat", *[x] * 34, shape=shape, exact=x.exact, axis=-1)


def subgraph(g, build, inputs=()):
    """The nodes that `build` adds, as a graph of their own, and its last output."""
    start, pooled = len(g.nodes), len(g.pool)
    outputs = [g.view("Identity", x, shape=x.shape) for x in build()]
    nodes = g.nodes[start:]
    del g.nodes[start:], g.pool[pooled:]  # in place, since a move that fails is undone so too
    infos = [
        [
            helper.make_tensor_value_info(x.name, onnx_type(x.dtype), [None] * x.rank)
            for x in tensors
        ]
        for tensors in (inputs, outputs)
    ]
    return helper.make_graph(nodes, "inner", *infos), outputs[-1]


def after_moves(g, x, fits):
    for _ in range(4):
        x = g.try_a_move(x, fits) or x
    return x


def branch(g, x):
    def side():
        return [after_moves(g, x, lambda y: (y.dtype, y.rank) == (x.dtype, x.rank))]

    condition = g.input([], BOOL)
    (yes, a), (no, b) = subgraph(g, side), subgraph(g, side)
    taken = Dynamic(tuple(bool(feed[condition.name]) for feed in g.feeds))
    shape = [
        each_run(lambda c, m, n: m if c else n, taken, *dims) for dims in zip(a.shape, b.shape)
    ]
    attributes = {"then_branch": yes, "else_branch": no}
    return g.node("If", condition, shape=shape, dtype=x.dtype, **attributes)


def loop(g, x):
    number, go_on = Tensor(g.fresh_name(), INT, ()), Tensor(g.fresh_name(), BOOL, ())
    carried = Tensor(g.fresh_name(), x.dtype, x.shape, exact=x.dtype != FLOAT)

    def body():
        return [go_on, after_moves(g, carried, lambda y: (y.dtype, y.shape) == (x.dtype, x.shape))]

    graph, _ = subgraph(g, body, [number, go_on, carried])
    return g.node("Loop", np.int64(2), np.True_, x, shape=x.shape, dtype=x.dtype, body=graph)


ANY_TYPE = {compress: 3, scatter: 1, arg_max: 1, mirror: 1, through_another_type: 1}
ANY_TYPE |= {wide_concat: 0.5, branch: 1, loop: 0.5}
FLOAT_ONLY = {group_norm: 2, upsample: 2, pixel_shuffle: 2}
