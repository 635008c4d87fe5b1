"""Random graphs, optimized and fused, against ONNX Runtime."""

import importlib
import itertools
import os

import numpy as np
import pytest

import glassrt
from glassrt.compiler.fusion import Kind, demand, joining
from glassrt.compiler.fusion.grouping import _Grouper
from glassrt.compiler.passes import attention_spans, long_rows, summed_products
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.compiler.templates import attention, windows
from glassrt.ir import Role
from tests.support.models import TOLERANCE, oracle
from tests.support.random_graphs import RandomGraph

# GLASSRT_SEEDS=1000:3000 tries others.
SEEDS = range(*map(int, os.environ.get("GLASSRT_SEEDS", "0:200").split(":")))
legalize = importlib.import_module(
    "glassrt.compiler.passes.legalize"
)  # the package has a function so named
LEAST_SIZES = {
    place: getattr(*place)
    for place in [
        (long_rows, "_LARGE_GROUP"),
        (legalize, "_LARGE_IMAGE"),
        (demand, "LARGE_OPERAND"),
        (windows, "_LEAST_SHARE"),
        (attention_spans, "_LONG"),
        (summed_products, "_LEAST_RESULTS"),
        (attention, "FEW_KEYS"),
        (joining, "_FEWEST_ROWS_FOR_HEADS"),
    ]
}


def settings(seed, graph, monkeypatch):
    """Some seeds get the rewrites and tactics that only large tensors would."""
    for module, name in LEAST_SIZES:
        monkeypatch.setattr(module, name, LEAST_SIZES[module, name] * (seed % 2))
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
def test_random_graph_matches_onnx_runtime(seed, target, monkeypatch):
    graph = RandomGraph(seed)
    options = settings(seed, graph, monkeypatch)
    reference = oracle(graph.proto)
    engine = glassrt.build(graph.proto, target=target, **options)
    for feed in graph.feeds if graph.dim_names else graph.feeds[:1]:
        got = engine.run(feed)
        for name, expected in reference(feed).items():
            assert_close(got[name], expected, TOLERANCE[options["precision"]], name)


def test_graphs_are_of_the_stated_size():
    counts = [len(RandomGraph(seed).proto.graph.node) for seed in range(400)]
    assert (min(counts), max(counts)) == (5, 30)


def test_graphs_reach_every_rewrite_and_every_way_of_joining_a_group(monkeypatch):
    offered, fired, joins = set(), set(), set()
    apply_rules, index_in = Rewriter._apply_rules, _Grouper._placements_in

    def watched(rule):
        def run(value, rewriter):
            replacement = rule(value, rewriter)
            # A rule with settings is a new partial object in each build.
            (offered if replacement is None else fired).add(getattr(rule, "func", rule))
            return replacement

        return run

    def watch_rules(rewriter, results):
        rules, rewriter.rules = rewriter.rules, tuple(map(watched, rewriter.rules))
        results = apply_rules(rewriter, results)
        rewriter.rules = rules
        return results

    def watch_joins(grouper, group, node):
        outcome = index_in(grouper, group, node)
        if not isinstance(outcome, str):
            joins.add((group.kind, node.op.role))
        return outcome

    monkeypatch.setattr(Rewriter, "_apply_rules", watch_rules)
    monkeypatch.setattr(_Grouper, "_placements_in", watch_joins)
    for seed in range(200):
        graph = RandomGraph(seed)
        glassrt.build(graph.proto, target="cpu", **settings(seed, graph, monkeypatch))

    assert len(fired) > 10 and not [rule.__name__ for rule in offered - fired]
    kinds, roles = [Kind.POINTWISE, Kind.ROWS, Kind.ANCHOR], [Role.VIEW, Role.POINTWISE, Role.ROW]
    moments, concats = (Kind.ANCHOR, Role.OPAQUE), [(kind, Role.PULL) for kind in kinds[1:]]
    assert joins == {*itertools.product(kinds, roles), moments, *concats}
