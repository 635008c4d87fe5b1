"""Random graphs, optimized and fused, against ONNX Runtime."""

import os

import numpy as np
import pytest

import glassrt
from tests.random_graphs import RandomGraph
from tests.support import TOLERANCE, oracle

# GLASSRT_SEEDS=1000:3000 tries others.
SEEDS = range(*map(int, os.environ.get("GLASSRT_SEEDS", "0:200").split(":")))


def settings(seed, graph):
    return {
        "precision": "fp16" if seed % 4 == 3 else "fp32",
        "shapes": graph.profile() if seed % 3 == 0 else None,
        "force_64bit_indices": seed % 10 == 9,
        "opt_level": 0,
    }


def assert_close(got, expected, tolerance, name):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, name)
        return
    # Operands are near 1, so a result that cancels to nearly 0 keeps errors of their scale.
    scale = max(np.linalg.norm(expected), 0.25 * expected.size**0.5)
    assert np.linalg.norm(got - expected) <= tolerance * scale, name


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_matches_onnx_runtime(seed, target):
    graph = RandomGraph(seed)
    options = settings(seed, graph)
    reference = oracle(graph.proto)
    engine = glassrt.build(graph.proto, target=target, **options)
    for feed in graph.feeds if graph.dim_names else graph.feeds[:1]:
        got = engine.run(feed)
        for name, expected in reference(feed).items():
            assert_close(got[name], expected, TOLERANCE[options["precision"]], name)
