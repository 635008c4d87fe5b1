"""Every ONNX node is computed by steps, folded into a weight, or removed for a true reason."""

import os
import re

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.frontend.order import node_name, with_inner_nodes
from glassrt.tools.describe.nodes import MOVING_OPS
from tests.support.marks import thorough
from tests.support.models import model, normal, oracle
from tests.support.random_graphs import RandomGraph
from zoo import zoo

SEEDS = range(*map(int, os.environ.get("GLASSRT_SEEDS", "0:200").split(":")))
ZOO = [name for name in zoo.manifest() if f"{name}-small" not in zoo.manifest()]
# What the name of a step that computes such a node must have.
SIGNS = {
    "Softmax": "softmax|attention",
    "MatMul": "matmul|attention",
    "Gemm": "matmul",
    "GridSample": "sample",
}


def nodes_of(proto, target="cpu", precision="fp16", **options):
    description = glassrt.build(proto, precision, target=target, opt_level=0, **options).describe()
    return description, {node["name"]: node for node in description["nodes"]}


def check_account(proto, description):
    steps, tensors, nodes = (description[key] for key in ("steps", "tensors", "nodes"))
    real = {node_name(node): node for node in with_inner_nodes(proto.graph.node)}
    assert sorted((x["name"], x["op_type"]) for x in nodes) == sorted(
        (name, node.op_type) for name, node in real.items()
    )
    for step in steps:
        assert set(step["nodes"]) <= real.keys()
        for reason in step.get("fusion_stopped", []):
            assert set(re.findall('"(.*?)"', reason)) <= real.keys(), reason
    for node in nodes:
        holders = [n for n, step in enumerate(steps) if node["name"] in step["nodes"]]
        assert node["steps"] == holders
        assert all(tensors[weight]["place"] == "weight" for weight in node["weights"])
        assert {"computed": holders, "folded": node["weights"], "removed": node["why"]}[
            node["fate"]
        ], node


@pytest.mark.parametrize(
    "name", [thorough(x, unless=x in ("token-embedding", "llama-3.2-1b-small")) for x in ZOO]
)
def test_the_zoo(name):
    proto = zoo.make(name)
    description, _ = nodes_of(proto)
    check_account(proto, description)
    for node in description["nodes"]:
        # Deformable DETR stacks the predictions of six layers, and returns only the last.
        if re.match(r"/model/(class|bbox)_embed\.[0-4]/.*MatMul", node["name"]):
            assert node["reason"] == "bypassed"
        elif node["op_type"] in SIGNS and node["reason"] != "constant" and not node["weights"]:
            (step,) = node["steps"]
            assert re.search(SIGNS[node["op_type"]], description["steps"][step]["name"]), node


def all_tensors(proto, feeds):
    """From ONNX Runtime, for each feed."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    names = {name for node in proto.graph.node for name in node.output}
    names -= {"", *(x.name for x in proto.graph.output)}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer}
    run = oracle(exposed, threads=1)
    return [weights | feed | run(feed) for feed in feeds]


def check_reason(node, proto_node, first, second):
    """The two runs have equal shapes, and differ in the data of their float inputs."""
    result, others = first[node["outputs"][0]], [first[x] for x in proto_node.input if x]
    if node["fate"] == "folded" or node["reason"] in ("constant", "sizes"):
        np.testing.assert_array_equal(result, second[node["outputs"][0]])
    elif node["reason"] == "view":
        known = np.concatenate([[0], *(x.ravel() for x in others)])
        assert np.isin(result, known).all() or len(np.unique(result)) == 1
    elif node["reason"] in ("unchanged", "duplicate"):
        earlier = (x for name, x in first.items() if name not in node["outputs"])
        alike = [np.sort(x, None) for x in earlier if x.size == result.size]
        assert any(np.allclose(x, np.sort(result, None), 1e-4, 1e-5, True) for x in alike)


@pytest.mark.parametrize("seed", [thorough(seed, unless=seed < 80) for seed in SEEDS])
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    target = "emulator" if seed % 8 == 0 else "cpu"
    description, nodes = nodes_of(graph.proto, target, "fp16" if seed % 2 else "fp32")
    check_account(graph.proto, description)

    feed = graph.feeds[0]
    changed = {name: np.array(0.5 - x) if x.dtype.kind == "f" else x for name, x in feed.items()}
    first, second = all_tensors(graph.proto, [feed, changed])
    # No step is given a node whose operands are not there yet. A view may move past its reader.
    ready = {}
    for proto_node in graph.proto.graph.node:
        node = nodes[node_name(proto_node)]
        start = max((ready.get(name, 0) for name in proto_node.input), default=0)
        if node["steps"] and node["op_type"] in SIGNS:
            assert max(node["steps"]) >= start, node
        if node["op_type"] not in MOVING_OPS:
            ready |= dict.fromkeys(node["outputs"], min(node["steps"], default=0))
        if all(first[name].shape == second[name].shape for name in node["outputs"]):
            check_reason(node, proto_node, first, second)


def test_each_reason(target):
    proto = model(
        """(float[n,4,8] x) => (y) {
            unused = Sin(x)  same = Identity(x)
            there = Transpose<perm=[0,2,1]>(same)  back = Transpose<perm=[0,2,1]>(there)
            first = Exp(back)  second = Exp(x)  both = Add(first, second)
            measured = Cos(x)  sizes = Shape(measured)  shaped = Reshape(both, sizes)
            doubled = Add(w, w)  product = MatMul(shaped, doubled)  scaled = Mul(product, gains)
            never = Not(yes)
            y = If(never) <then_branch = a () => (t) { t = Neg(scaled) },
                           else_branch = b () => (e) { e = Abs(scaled) }> }""",
        w=normal(8, 64),
        gains=1 + normal(64, scale=0.1),
        yes=np.array(True),
    )
    description, nodes = nodes_of(proto, target)
    check_account(proto, description)
    assert {name: x["reason"] for name, x in nodes.items() if x["fate"] == "removed"} == {
        "unused": "unused",
        "same": "unchanged",
        "there": "view",
        "back": "unchanged",
        "second": "duplicate",
        "measured": "only measured",
        "sizes": "sizes",
        "shaped": "unchanged",
        "never": "constant",
        "t": "never run",
        "y": "inlined",
    }
    assert nodes["second"]["same_as"] == "first"
    assert nodes["second"]["near"] == nodes["there"]["near"] == nodes["first"]["steps"]
    (weight,) = nodes["doubled"]["weights"]
    assert nodes["scaled"]["weights"] == [weight]
    assert description["tensors"][weight]["read_by"] == nodes["product"]["steps"]
    assert "w" in description["tensors"][weight]["sources"]


def two_layers():
    layer = """turned{0} = Transpose<perm=[0,1,3,2]>(x{0})  scores{0} = MatMul(x{0}, turned{0})
        masked{0} = Add(scores{0}, mask)  softmax{0} = Softmax(masked{0})
        x{1} = MatMul(softmax{0}, x{0}) """
    inputs = "float[2,4,32,64] x0, float[2,1,1,32] mask"
    return model(f"({inputs}) => (x2) {{ {layer.format(0, 1)} {layer.format(1, 2)} }}")


def test_a_layer_is_not_listed_in_the_next_layers_step(target):
    _, nodes = nodes_of(two_layers(), target)
    found = [nodes[name]["steps"] for name in ("scores0", "softmax0", "x1", "softmax1", "x2")]
    assert found == [[0], [0], [0], [1], [1]]


def test_the_precision_of_a_duplicate_is_obeyed():
    proto = model(
        "(float[4,8] x, float[8,8] w) => (y) { a = MatMul(x, w)  b = MatMul(x, w)  y = Add(a, b) }"
    )
    description, nodes = nodes_of(proto, node_precisions={"b": "fp32"})
    assert nodes["a"]["steps"] == nodes["b"]["steps"] == [0]
    assert description["steps"][0]["operand_type"] == "tf32x3"


def test_a_stored_engine_keeps_its_account():
    engine = glassrt.build(two_layers(), "fp16", target="sm_90", opt_level=0)
    loaded = glassrt.load(engine.serialize(), target="stored", rebuild=False)
    assert loaded.describe()["nodes"] == engine.describe()["nodes"]
    assert len(loaded.describe()["nodes"]) == 10
