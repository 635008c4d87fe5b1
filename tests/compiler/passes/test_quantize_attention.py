"""Attention with its queries and keys in 8 bits."""

import numpy as np
import pytest

import glassrt
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle, relative_error

# The largest code, and the size of a step, for which a calibration finds exactly that grid.
GRIDS = {"int8": (127, 2**-6), "fp8": (7, 2**-2)}
TYPE_NAMES = {"int8": "int8", "fp8": "float8_e4m3fn"}


def on_the_grid_of(precision, feed):
    """With queries and keys that 8 bits hold exactly."""
    most, step = GRIDS[precision]
    exact = {x: (feed[x] / step).round().clip(-most, most) * step for x in "qk"}
    return feed | {name: x.astype(np.float32) for name, x in exact.items()}


def layer(width=24, causal=0):
    proto = model(
        f"""(float[1, n, {4 * width}] q, float[1, n, {2 * width}] k, float[1, n, {2 * width}] v)
            => (y) {{
            [heads] mixed = Attention<q_num_heads=4, kv_num_heads=2, is_causal={causal}>(q, k, v)
            [out] y = MatMul(mixed, w) }}""",
        23,
        w=normal(4 * width, 16, scale=0.1),
    )
    heads = {"q": 4, "k": 2, "v": 2}
    return proto, {x: normal(1, 37, n * width, seed=ord(x)) for x, n in heads.items()}


def multiplied_types(engine):
    return [step["operand_type"] for step in engine.describe()["steps"] if step["operand_type"]]


@pytest.mark.parametrize(("precision", "width", "causal"), [("int8", 24, 1), ("fp8", 160, 0)])
def test_exact_operands_give_the_exact_result(precision, width, causal, target):
    proto, feed = layer(width, causal)
    feed = on_the_grid_of(precision, feed)
    options = {"samples": [feed], "node_precisions": {"heads": precision}, "opt_level": 0}
    engine = glassrt.build(proto, "fp16", target=target, **options)
    assert multiplied_types(engine) == [TYPE_NAMES[precision], "float16"]
    assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE["fp16"] / 4)


@pytest.mark.parametrize(("precision", "loss"), [("int8", 0.03), ("fp8", 0.06)])
def test_other_operands_lose_little_and_survive_a_reload(precision, loss):
    proto, feed = layer()
    options = {"samples": [feed], "node_precisions": {"heads": precision}}
    built = glassrt.build(proto, "fp32", target="cpu", **options)
    got = glassrt.load(built.serialize(), "cpu").run(feed)["y"]
    assert loss / 10 < relative_error(got, oracle(proto)(feed)["y"]) < loss


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"node_precisions": {"*": "int8"}}])
def test_what_is_meant_for_matmuls_leaves_it_in_16_bits(options):
    proto, feed = layer()
    engine = glassrt.build(proto, **{"precision": "fp16"} | options, target="cpu", samples=[feed])
    assert multiplied_types(engine) == ["float16", "int8"]


def test_without_ranges_it_says_so():
    options = {"calibration": "per-token", "node_precisions": {"heads": "int8"}}
    with pytest.warns(glassrt.GlassWarning, match='"heads" has no measured ranges'):
        engine = glassrt.build(layer()[0], "int8", target="cpu", **options)
    assert multiplied_types(engine) == ["float16", "int8"]
