"""Engines with no kernels, whose outputs are their packed weights."""

import itertools

import ml_dtypes
import numpy as np

from glassrt.container import engine_file
from glassrt.plan import recipes
from glassrt.plan.actions import EXACT_FUNCTIONS
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Buffer, CopyStep, Place, Plan
from glassrt.plan.recipes import Recipe
from glassrt.plan.signature import Signature, TensorSpec
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes
from tests.plan.test_recipes import random_step

FLOATS = [*map(dtypes.by_name, ["float16", "bfloat16", "float32", "float64"])]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL_FLOATS = [*map(dtypes.by_name, [*SMALL_FLOATS, "float8_e8m0fnu", "float4_e2m1fn"])]
SMALL_INTEGERS = [*map(dtypes.by_name, ["int4", "uint4", "int2", "uint2"])]
_ARITY = {"where": 3} | dict.fromkeys(
    ["neg", "abs", "floor", "ceil", "round", "sqrt", "is_nan", "not"], 1
)
_BITWISE = ("and", "or", "xor", "not", "shift_left", "shift_right")


def engine_of(cases, weights):
    """Each case is a recipe and what it should give. The engine gives the bytes of all."""
    plan = Plan(90, Signature([], []), weights=[recipe for recipe, _ in cases])
    for number, (_, expected) in enumerate(cases):
        plan.signature.outputs.append(TensorSpec(str(number), dtypes.UINT8, (expected.nbytes,)))
        for place in (Place.WEIGHT, Place.OUTPUT):
            plan.buffers.append(Buffer(place, dtypes.UINT8, expected.nbytes, number))
        plan.steps.append(CopyStep(name=str(number), reads=[2 * number], writes=[2 * number + 1]))
    contents = engine_file.Contents(SourceModel(b"", weights), BuildOptions.parse(), "sm_90", plan)
    return engine_file.to_bytes(contents)


def chains(count):
    """Of views and copies, with what NumPy gives."""
    rng, weights, cases = np.random.default_rng(0), {}, []
    for number in range(count):
        shape = (3, 37, 70) if number % 10 == 0 else (4, 6, 18)[rng.integers(3) :]
        expected = weights[str(number)] = rng.integers(-99, 99, shape).astype(np.float32)
        recipe = recipes.named(str(number), expected.dtype)
        for _ in range(rng.integers(1, 7)):
            if expected.size < 9000:
                recipe, expected = random_step(rng, recipe, expected)
        cases.append((recipe, expected))
    return cases, weights


def samples(dtype, seed=0):
    """Every code of a small type. Otherwise random bits, ties, and the ends of ranges."""
    rng = np.random.default_rng(seed)
    if dtype == dtypes.BOOL:
        return rng.random(256) < 0.5
    if dtype.itemsize == 1:
        info = ml_dtypes.finfo if dtype in SMALL_FLOATS else ml_dtypes.iinfo
        return (rng.permutation(256) % (1 << info(dtype).bits)).astype(np.uint8).view(dtype)
    bits = rng.integers(256, size=128 * dtype.itemsize, dtype=np.uint8).view(dtype)
    small = rng.integers(-2100, 2100, 120)
    if dtype in INTEGERS:
        ends = np.array([0, 1, 2, 7, 63, 64, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        small = small * 2.0 ** rng.choice([-26, -18, -10, -4, -1, 0], 120)
        ends = np.array([0, 465, 464, np.inf, -np.inf, np.nan, 65519.9, 65520]).astype(dtype)
    return rng.permutation(np.concatenate([bits, small.astype(dtype), ends]))


def _by_python(action, dtype, *operands):
    recipe = Recipe(action, dtype, {}, tuple(map(recipes.literal, operands)))
    return recipe, np.asarray(recipes.pack(recipe, {}))


@np.errstate(all="ignore")
def casts():
    cases, ordinary = [], [*FLOATS, *INTEGERS, dtypes.BOOL]
    pairs = [*itertools.product(ordinary, ordinary)]
    for small in SMALL_FLOATS + SMALL_INTEGERS:
        others = (
            FLOATS[:3] if small in SMALL_FLOATS else [dtypes.FLOAT32, dtypes.INT8, dtypes.UINT8]
        )
        pairs += [pair for other in others for pair in ((small, other), (other, small))]
    for source, target in pairs:
        x = samples(source)
        if source in FLOATS and target in INTEGERS + SMALL_INTEGERS:  # others are undefined
            info = ml_dtypes.iinfo(target)
            x = x[(info.min <= x.astype(float)) & (x.astype(float) < info.max)]
        cases.append(_by_python("cast", target, x))
    cases.append(_by_python("bitcast", dtypes.BFLOAT16, samples(np.dtype("u2"))))
    return cases, {}


@np.errstate(all="ignore")
def functions():
    cases = []
    for name, dtype in itertools.product(EXACT_FUNCTIONS, [*FLOATS, *INTEGERS, dtypes.BOOL]):
        tests = name in ("less", "less_equal", "equal", "is_nan")
        if dtype in FLOATS:
            fits = name not in _BITWISE
        elif dtype in INTEGERS:
            fits = name not in ("floor", "ceil", "round", "sqrt")
        else:
            fits = name in ("and", "or", "xor", "not", "equal", "where")
        if fits:
            operands = [samples(dtype, seed) for seed in range(_ARITY.get(name, 2))]
            operands[:1] = [samples(dtypes.BOOL)] if name == "where" else operands[:1]
            cases.append(_by_python(name, dtypes.BOOL if tests else dtype, *operands))
    return cases, {}


def stored_weights():
    """Those that share bytes, one that is tied, and one that is large enough for threads."""
    weights = {x.name: samples(x)[:255].reshape(5, 51) for x in [*SMALL_INTEGERS, SMALL_FLOATS[-1]]}
    weights["tied"] = weights["large"] = np.arange(2100 * 2001, dtype=np.uint32).reshape(2100, -1)
    cases = [(recipes.named(name, x.dtype), x) for name, x in weights.items() if name != "large"]
    turned = Recipe("transpose", np.dtype("u4"), {"perm": (1, 0)}, (cases.pop()[0],))
    narrowed = Recipe("cast", dtypes.UINT8, {}, (turned,))
    return [*cases, (narrowed, weights["large"].T.astype(np.uint8))], weights


ALL = {"chains": lambda: chains(200), "casts": casts, "functions": functions}
ALL["stored"] = stored_weights
