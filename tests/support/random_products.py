"""Moves of a random graph that take a product's columns apart, or put its operand together."""

from tests.support.graph_builder import with_dim


def project(g, x, columns):
    weights = g.weight(x.shape[-1], columns, scale=x.shape[-1] ** -0.5)
    return g.node("MatMul", x, weights, shape=(*x.shape[:-1], columns))


def can_project(x):
    return isinstance(x.shape[-1], int) and x.shape[-1] > 0


def cut(g, x, start, end, step=1, axis=-1):
    """As x[..., start:end:step], for bounds that lie inside."""
    axis %= x.rank
    shape = with_dim(x.shape, axis, len(range(start, end, step)))
    return g.view("Slice", x, [start], [-999 if end < 0 else end], [axis], [step], shape=shape)


def join(g, pieces, axis=-1):
    axis %= pieces[0].rank
    shape = with_dim(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return g.node("Concat", *pieces, shape=shape, axis=axis)


def two_parts(g, x):
    n = x.shape[-1]
    half = n // 2
    if g.chance(0.3):
        return cut(g, x, 0, 2 * half, 2), cut(g, x, 1, 2 * half, 2)
    return cut(g, x, 0, half), cut(g, x, n - half, n)


def gated(g, x):
    if not can_project(x):
        return None
    width = g.pick([1, 3, 8, 16, 24, 40])
    if g.chance(0.5):
        gate, up = project(g, x, width), project(g, x, width)
    else:
        gate, up = two_parts(g, project(g, x, 2 * width + g.chance(0.1)))
    return g.node("Mul", g.node("Tanh", gate), up)


def rotated(g, x):
    """Some heads of a product, and perhaps only some of their columns."""
    if not can_project(x):
        return None
    width, heads, before = g.pick([2, 6, 8, 16, 64]), g.between(1, 2), g.between(0, 1)
    product = project(g, x, (before + heads) * width + g.pick([0, 0, 0, 1, width]))
    flat = cut(g, product, before * width, (before + heads) * width)
    y = g.reshape_tail(flat, x.rank - 1, [heads, width])
    if width == 64 or g.chance(0.2):
        y = g.node("LayerNormalization", y, g.weight(width), epsilon=0.25)
    turning = g.pick([width, width, 2, 4]) if width > 4 else width
    part = cut(g, y, 0, turning)
    if g.chance(0.2):
        turned = cut(g, part, turning - 1, -1, -1)
    else:
        a, b = two_parts(g, part)
        turned = join(g, [g.node("Neg", b), a])
    result = g.node("Add", part, g.node("Mul", turned, g.weight(turning, scale=0.5)))
    if g.chance(0.5):
        g.pool.append(cut(g, product, 0, g.between(1, product.shape[-1])))
    return result if turning == width else join(g, [result, cut(g, y, turning, width)])


def by_pieces(g, x):
    """A concat that grows, as in a dense block, or a sum that is a product over a concat."""
    if not can_project(x):
        return None
    if g.chance(0.3):
        terms = [project(g, g.node("Tanh", project(g, x, 64)), 5) for _ in range(2)]
        return g.node("Add", *terms)
    pieces = [project(g, x, 16), project(g, x, g.pick([16, 32]))]
    for _ in range(g.between(1, 4)):
        whole = join(g, pieces)
        pieces.append(project(g, g.node("Relu", whole) if g.chance(0.5) else whole, 16))
    return pieces[-1]


def rejoined(g, x):
    axes = [axis for axis in x.static_axes() if x.shape[axis] > 2]
    if not axes:
        return None
    axis = g.pick(axes)
    size, middle = x.shape[axis], g.between(1, x.shape[axis] - 2)
    parts = cut(g, x, 0, middle, axis=axis), cut(g, x, middle + g.chance(0.3), size, axis=axis)
    return join(g, parts, axis)


FLOAT_ONLY = {gated: 2, rotated: 4, by_pieces: 2, rejoined: 1}
