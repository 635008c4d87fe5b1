"""Moves of a random graph that rearrange elements. Each returns None where it does not apply."""

from dataclasses import replace

import numpy as np

from tests.support.graph_builder import BOOL, FLOAT, INT, each_run, least, most, product, with_dim

END = 2**63 - 1


def transpose(g, x):
    return g.transpose(x, map_to_ints(g.rng.permutation(x.rank))) if x.rank > 1 else None


def map_to_ints(numbers):
    return [int(number) for number in numbers]


def merge_axes(g, x):
    if x.rank < 2:
        return None
    axis = g.between(0, x.rank - 2)
    shape = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    if x.may_be_empty:
        halves = product(x.shape[: axis + 1]), product(x.shape[axis + 1 :])
        return g.view("Flatten", x, shape=halves, axis=axis + 1)
    if all(isinstance(dim, int) for dim in shape[axis + 1 :]):
        return g.view("Reshape", x, [0] * axis + [-1, *shape[axis + 1 :]], shape=shape)
    parts = g.shape_of(x, 0, axis), [-1], g.shape_of(x, axis + 2, x.rank)
    return g.view("Reshape", x, g.node("Concat", *parts, shape=[len(shape)], axis=0), shape=shape)


def refactor_axes(g, x):
    """Spread the elements of the last static axes over new ones that need not line up."""
    kept = max([g.between(0, x.rank), *(a + 1 for a in range(x.rank) if a not in x.static_axes())])
    size, tail = product(x.shape[kept:]), []
    if kept > 3 or size < 2:
        return None
    for _ in range(g.between(0, min(2, 4 - kept))):
        tail.append(g.pick(d for d in range(1, size + 1) if size % d == 0))
        size //= tail[-1]
    return g.reshape_tail(x, kept, [*tail, size])


def add_or_drop_axis(g, x):
    if 1 in x.shape and g.chance(0.5):
        axis = x.shape.index(1)
        return g.view("Squeeze", x, [axis], shape=x.shape[:axis] + x.shape[axis + 1 :])
    axis = g.between(0, x.rank)
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    return g.view("Unsqueeze", x, [axis], shape=shape) if x.rank < 5 else None


def slice_axis(g, x):
    if x.rank == 0:
        return None
    axis, step = g.between(0, x.rank - 1), g.pick([1, 1, 2, 3, -1, -1, -2])
    start, end = g.pick([0, 0, 1, 2, -2, -3]), g.pick([END, END, -1, 3, 6])
    if step < 0:
        start, end = g.pick([-1, -1, END, 3]), g.pick([-END, -END, 0, -4])
    length = each_run(lambda size: len(range(size)[start:end:step]), x.shape[axis])
    if most(length) == 0 or (least(length) == 0 and not x.may_be_empty and g.chance(0.7)):
        return None
    return g.view("Slice", x, [start], [end], [axis], [step], shape=with_dim(x.shape, axis, length))


def expand(g, x):
    if x.rank > 4:
        return None
    if 1 in x.shape and g.chance(0.7):
        axis, size = x.shape.index(1), g.between(2, 4)
        sizes = list(with_dim([1] * x.rank, axis, size))
        return g.view("Expand", x, sizes, shape=with_dim(x.shape, axis, size))
    return g.view("Expand", x, [2] + [1] * x.rank, shape=(2, *x.shape))


def tile(g, x):
    counts = [g.pick([1, 1, 2]) for _ in x.shape]
    shape = [product(pair) for pair in zip(x.shape, counts)]
    return g.view("Tile", x, counts, shape=shape) if x.rank else None


def concat(g, x):
    if x.rank == 0:
        return None
    axis = g.between(0, x.rank - 1)
    fitting = [
        y
        for y in g.pool
        if (y.dtype, y.rank) == (x.dtype, x.rank)
        and with_dim(y.shape, axis, 0) == with_dim(x.shape, axis, 0)
    ]
    pieces = [x, *(g.pick(fitting or [x]) for _ in range(g.between(0, 2)))]
    if len(pieces) == 1:
        pieces.append(g.input(with_dim(x.shape, axis, g.new_dim()), x.dtype))
    pieces = pieces[:: g.pick([1, -1])]
    length = each_run(lambda *sizes: sum(sizes), *(piece.shape[axis] for piece in pieces))
    exact = all(piece.exact for piece in pieces)
    return g.node("Concat", *pieces, shape=with_dim(x.shape, axis, length), exact=exact, axis=axis)


def pad(g, x):
    if x.rank == 0 or x.dtype == BOOL or x.may_be_empty:
        return None
    amounts = [
        [g.pick([0, 0, 0, 1, 2] + ([-1] if least(d) > 2 else [])) for d in x.shape] for _ in "ab"
    ]
    shape = [each_run(lambda *sizes: sum(sizes), *parts) for parts in zip(x.shape, *amounts)]
    fill = g.constant(g.pick([0, 0, 2]), x.dtype)
    return g.view("Pad", x, amounts[0] + amounts[1], fill, shape=shape)


def gather(g, x):
    axes = [axis for axis, dim in enumerate(x.shape) if least(dim) > 0]
    if not axes or x.rank > 4:
        return None
    axis = g.pick(axes)
    size = least(x.shape[axis])
    if g.chance(0.5):
        index = g.constant(g.rng.integers(-size, size, g.pick([(), (2,), (3,), (2, 2)])))
    else:
        source = g.pick([y for y in g.pool if y.dtype == INT and y.rank < 3] or [None])
        source = source or g.input([g.new_dim()], INT)
        index = g.node("Sub", g.node("Mod", source, np.int64(2 * size)), np.int64(size))
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return g.view("Gather", x, index, shape=shape, axis=axis)


def gather_elements(g, x):
    if x.rank == 0 or x.may_be_empty:
        return None
    axis = g.between(0, x.rank - 1)
    source = g.input(with_dim(x.shape, axis, g.between(1, 3)), INT)
    index = g.node("Mod", source, g.shape_of(x, axis, axis + 1))
    return g.view("GatherElements", x, index, shape=index.shape, axis=axis)


def use_size(g, x):
    """Arithmetic on a dim, whose result becomes data."""
    if x.rank == 0 or x.dtype == BOOL:
        return None
    axis = g.between(0, x.rank - 1)
    size = g.shape_of(x, axis, axis + 1)
    for _ in range(g.between(1, 3)):
        op = g.pick(["Sub", "Sub", "Div", "Mod", "Min", "Max"])
        size = g.node(op, size, [g.between(1, 4)])
    if x.dtype == FLOAT:
        size = g.node("Tanh", g.cast(size, FLOAT))
    return replace(g.node("Add", x, size), exact=x.dtype != FLOAT)


VIEWS = {
    transpose: 5,
    merge_axes: 3,
    refactor_axes: 3,
    add_or_drop_axis: 2,
    slice_axis: 5,
    expand: 2,
    tile: 1,
    concat: 4,
    pad: 3,
    gather: 3,
    gather_elements: 1,
    use_size: 1,
}
