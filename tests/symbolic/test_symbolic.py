"""Every simplification, proof and bound of dims, against plain integer arithmetic."""

import itertools
import operator
import os
import random

import numpy as np
import pytest

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import Code, SourceWriter
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.symbolic import Source
from glassrt.symbolic.algebra import recombine
from glassrt.symbolic.indexing import ravel, reindex, unravel

SEEDS = range(*map(int, os.environ.get("GLASSRT_SEEDS", "0:5").split(":")))
EXPRESSIONS_PER_SEED = 60

N = sym.symbol("n")
M = sym.symbol("m", low=1, high=9)
V = sym.symbol("v", Source.VALUE, None, None)
COUNT = sym.symbol("count", Source.DEVICE, 0, N + 2)
SHIFT = sym.symbol("shift", Source.DEVICE, -3, 4)
ROW = sym.symbol("row", Source.INDEX, 0, M - 1)
LANE = sym.symbol("lane", Source.INDEX, 0, 3)
ITEM = sym.symbol("item", Source.INDEX, 0, COUNT)
SYMBOLS = [N, M, V, COUNT, SHIFT, ROW, LANE, ITEM]

# Each operation on dims, beside the same on ints.
ARITHMETIC = [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)] + [
    (sym.minimum, min),
    (sym.maximum, max),
    (sym.less, lambda a, b: int(a < b)),
    (sym.equal, lambda a, b: int(a == b)),
]
DIVISIONS = [
    (sym.floordiv, operator.floordiv),
    (sym.modulo, operator.mod),
    (sym.ceildiv, lambda a, b: -(-a // b)),
]


def random_point(rng):
    """Values for all symbols, often at the ends of their ranges."""
    values = {}
    for dim in SYMBOLS:
        atom = dim.atom
        low = -20 if atom.low is None else atom.low
        high = 20 if atom.high is None else sym.evaluate(atom.high, values)
        values[atom.key] = rng.choice([low, high, rng.randint(low, high), rng.randint(low, high)])
    return values


class Formulas:
    """Makes random dims, each with the values that it must have at some points."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.points = [random_point(self.rng) for _ in range(24)]

    def values(self, dim):
        return [sym.evaluate(dim, point) for point in self.points]

    def make(self, depth=4):
        rng = self.rng
        if depth == 0 or rng.random() < 0.1:
            leaf = rng.choice(SYMBOLS) * rng.choice([1, 1, 2, 4, 6])
            leaf = leaf if rng.random() < 0.7 else rng.randint(-4, 12)
            return leaf, self.values(leaf)
        a, a_values = self.make(depth - 1)
        if rng.random() < 0.4:
            b = rng.choice([2, 2, 3, 4, 6, 8, 12, M, 2 * M, N + 1, M * (N + 1), COUNT + 1])
            b_values, (on_dims, on_ints) = self.values(b), rng.choice(DIVISIONS)
        else:
            b, b_values = self.make(rng.randint(0, depth - 1))
            on_dims, on_ints = rng.choice(ARITHMETIC)
        return on_dims(a, b), list(map(on_ints, a_values, b_values))

    def __iter__(self):
        return (self.make(self.rng.randint(1, 4)) for _ in range(EXPRESSIONS_PER_SEED))


@pytest.fixture(params=SEEDS)
def formulas(request):
    return Formulas(request.param)


def test_simplified_dims_keep_their_values_and_lie_in_their_spans(formulas):
    for dim, values in formulas:
        assert formulas.values(dim) == values, dim
        low, high = sym.span(dim)
        assert low <= min(values) and max(values) <= high, dim


def test_what_is_proved_is_true(formulas):
    proofs = 0
    for a, a_values in formulas:
        near_misses = [(n, [n] * len(a_values)) for n in (min(a_values) + 1, max(a_values) - 1)]
        for b, b_values in [formulas.make(2), formulas.make(1), *near_misses]:
            for x, y, xs, ys in ((a, b, a_values, b_values), (b, a, b_values, a_values)):
                if sym.provably_le(x, y):
                    proofs += 1
                    assert all(map(operator.le, xs, ys)), (x, y)
    assert proofs > 10


@pytest.mark.parametrize("source", [Source.INDEX, Source.DEVICE])
def test_bounds_hold_and_are_free_of_their_source(formulas, source):
    for dim, values in formulas:
        low, high = sym.lower_bound(dim, source), sym.upper_bound(dim, source)
        assert all(s.source is not source for s in sym.symbols_in(low, high)), dim
        assert all(map(operator.le, formulas.values(low), values)), (dim, low)
        assert all(map(operator.le, values, formulas.values(high))), (dim, high)


def test_exact_quotients_multiply_back(formulas):
    for dim, values in formulas:
        for divisor in (2, M, 2 * N + 2):
            assert formulas.values(sym.exact_quotient(dim * divisor, divisor)) == values
            quotient = sym.exact_quotient(dim, divisor)
            assert quotient is None or formulas.values(quotient * divisor) == values


def test_substitution_is_evaluation_in_two_stages(formulas):
    for dim, _ in formulas:
        inner, inner_values = formulas.make(2)
        moved = [{**point, "v": v} for point, v in zip(formulas.points, inner_values)]
        expected = [sym.evaluate(dim, point) for point in moved]
        assert formulas.values(sym.substitute(dim, {V.atom: inner})) == expected, (dim, inner)


def test_recombining_keeps_values(formulas):
    for dim, _ in formulas:
        first, second = (formulas.rng.choice([2, 3, 4, M]) for _ in range(2))
        rest, low = sym.divide(dim, first)
        high, middle = sym.divide(rest, second)
        weights = formulas.rng.choice([(1, first, first * second), (2, 2 * first, 5), (1, 3, 6)])
        mixed = sum(part * weight for part, weight in zip((low, middle, high), weights))
        assert formulas.values(recombine(mixed)) == formulas.values(mixed), mixed


class TritonInt(int):
    """Division rounds toward zero."""

    def __floordiv__(self, other):
        return TritonInt(abs(int(self)) // int(other) * (-1 if int(self) < 0 else 1))

    def __mod__(self, other):
        return self - self // other * other

    def __rfloordiv__(self, other):
        return TritonInt(other) // self

    def __rmod__(self, other):
        return TritonInt(other) % self

    def to(self, dtype):
        return self


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "lt"):
    _method = getattr(int, f"__{_name}__")
    setattr(TritonInt, f"__{_name}__", lambda a, b, method=_method: TritonInt(method(a, b)))


class Language:
    int32 = int64 = None
    minimum = staticmethod(lambda a, b: TritonInt(min(a, b)))
    maximum = staticmethod(lambda a, b: TritonInt(max(a, b)))


class TritonSource(SourceWriter):
    renderer = TritonWriter.renderer


def test_kernel_source_computes_the_same(formulas):
    for dim, values in formulas:
        writer = TritonSource(wide=False)
        writer.device_dim = lambda symbol: Code(symbol.name)
        for index in (ROW, LANE, ITEM):
            writer.declare(index.atom.name, Code(index.atom.name), index.atom.high + 1)
        writer.line(f"result = {writer.format(dim).text}")
        source = "\n".join(line for block in writer.blocks for line in block.lines)
        code = compile(source, "kernel", "exec")
        for point, value in zip(formulas.points, values):
            known = {key.lstrip("%"): n for key, n in point.items()}
            known |= {name: sym.evaluate(d, point) for (d, _), name in writer.host_dims.items()}
            names = {name: TritonInt(n) for name, n in known.items()}
            exec(code, {"tl": Language}, names)
            assert names["result"] == value, source


def regrouped(rng, factors):
    """A shape whose dims are products of the factors, in order or not, and some ones."""
    factors = rng.sample(factors, len(factors)) if rng.random() < 0.4 else factors
    shape = []
    for factor in factors:
        if shape and rng.random() < 0.4:
            shape[-1] = shape[-1] * factor
        else:
            shape += ([1] if rng.random() < 0.2 else []) + [factor]
    return shape + ([1] if rng.random() < 0.2 else [])


@pytest.mark.parametrize("seed", SEEDS)
def test_index_maps_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(25):
        factors = [rng.choice([2, 2, 3, N, M, N + 1]) for _ in range(rng.randint(1, 4))]
        old, new = regrouped(rng, factors), regrouped(rng, factors)
        index = tuple(sym.symbol(f"i{a}", Source.INDEX, 0, size - 1) for a, size in enumerate(old))
        moved, flat = reindex(index, old, new), ravel(index, old)
        maps = [*moved, *unravel(flat, new), flat, ravel(moved, new), *reindex(moved, new, old)]
        sizes = {"n": rng.randint(1, 3), "m": rng.randint(1, 3)}
        old_shape, new_shape = ([sym.evaluate(d, sizes) for d in shape] for shape in (old, new))
        for offset, at in enumerate(np.ndindex(*old_shape)):
            point = sizes | {position.atom.key: i for position, i in zip(index, at)}
            there = np.unravel_index(offset, new_shape)
            expected = [*there, *there, offset, offset, *at]
            assert [sym.evaluate(dim, point) for dim in maps] == expected, (old, new)


def test_broadcast_sizes_agree_with_numpy():
    other = sym.symbol("other")
    for dims in itertools.permutations([1, N, other, sym.minimum(N, 1), 3], 3):
        size = sym.broadcast(sym.broadcast(*dims[:2]), dims[2])
        for point in ({"n": n, "other": o} for n in (0, 1, 3) for o in (0, 1, 3)):
            sizes = {sym.evaluate(dim, point) for dim in dims}
            if len(sizes - {1}) <= 1:
                assert (sym.evaluate(size, point),) == np.broadcast_shapes(*sizes)
                assert sym.span(size)[0] <= sym.evaluate(size, point) <= sym.span(size)[1]


def test_contiguous_accesses_look_contiguous():
    flat = sym.symbol("flat", Source.INDEX, 0, N * M * 12 - 1)
    assert ravel(unravel(flat, (N, M, 3, 4)), (N, M, 3, 4)) == flat
    assert reindex((ITEM, ROW, LANE), (COUNT + 1, M, 4), (COUNT + 1, 4 * M)) == (
        ITEM,
        4 * ROW + LANE,
    )


def test_what_is_remembered_of_an_index_holds_only_for_its_own_bounds():
    extents = [4, 9, *(sym.symbol("n", high=high) for high in (4, 9))]
    below_four = [sym.floordiv(sym.index("i", extent), 4) == 0 for extent in extents]
    assert below_four == [True, False, True, False]
