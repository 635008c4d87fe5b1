"""Reductions, scans and softmax in every type, on special values, against NumPy."""

import numpy as np
import pytest

import glassrt
from tests.support.models import model

TYPES = {"int8": np.int8, "uint8": np.uint8, "int32": np.int32, "uint32": np.uint32}
TYPES |= {"int64": np.int64, "uint64": np.uint64, "double": np.float64, "float": np.float32}
# Unrolled, held in one tile, and looped over.
SHAPES = {"short": "3, 4", "resident": "3, 70", "looped": "3, n"}


def run(body, outputs, name, shape, x, target):
    results = ", ".join(f"{name}[?, ?] {output}" for output in outputs)
    text = f"({name}[{shape}] x) => ({results}) {{ {body} }}"
    proto = model(text, axes=np.array([1]), axis=np.array(1))
    return glassrt.build(proto, target=target, opt_level=0).run({"x": x}).values()


def length_of(form):
    return {"short": 4, "resident": 70, "looped": 300}[form]


@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("name", [name for name in TYPES if "int" in name])
def test_integers_are_exact_over_their_whole_range(name, form, target):
    dtype, limits = TYPES[name], np.iinfo(TYPES[name])
    x = np.random.default_rng(0).integers(limits.min, limits.max, (3, length_of(form)), dtype)
    x[1], x[2] = limits.min, limits.max
    body = """a = ReduceMax(x, axes) b = ReduceMin(x, axes) c = ReduceSum(x, axes)
        d = ReduceProd(x, axes) e = CumSum(x, axis)"""
    ufuncs = [np.maximum, np.minimum, np.add, np.multiply]
    expected = [f.reduce(x, 1, dtype, keepdims=True) for f in ufuncs] + [x.cumsum(1, dtype)]
    for got, wanted in zip(run(body, "abcde", name, SHAPES[form], x, target), expected):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("name", ["float", "double"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_spread_as_in_numpy(special, name, form, target):
    x = np.random.default_rng(0).standard_normal((3, length_of(form))).astype(TYPES[name])
    x[1, 2], x[2] = special, special
    body = """a = ReduceMax(x, axes) b = ReduceMin(x, axes) c = ReduceMean(x, axes)
        d = CumSum(x, axis) e = Softmax(x)"""
    with np.errstate(invalid="ignore"):
        expected = [f(x, 1, keepdims=True) for f in (np.max, np.min, np.mean)] + [x.cumsum(1)]
        weights = np.exp(x - expected[0])
        expected.append(weights / weights.sum(1, keepdims=True))
    tolerance = 100 * np.finfo(x.dtype).eps
    for got, wanted in zip(run(body, "abcde", name, SHAPES[form], x, target), expected):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)


def test_rows_that_turn_out_empty_give_each_reductions_identity(target):
    body = """a = ReduceMax(x, axes) b = ReduceMin(x, axes) c = ReduceSum(x, axes)
        d = ReduceProd(x, axes)"""
    results = run(body, "abcd", "float", "3, n", np.zeros((3, 0), np.float32), target)
    for got, identity in zip(results, [-np.inf, np.inf, 0, 1]):
        np.testing.assert_array_equal(got, np.full((3, 1), identity))
