"""Batching is on only where rows are independent. ONNX Runtime says where that is."""

import itertools
import os
import pickle

import numpy as np
import pytest

import glassrt
from glassrt.serving.independence import prove_independent
from glassrt.serving.rows import Unproven
from tests.support.graph_builder import Dynamic
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.random_graphs import RandomGraph
from zoo import zoo

WEIGHTS = {"w": normal(4, 4), "table": normal(16, 4), "filters": normal(2, 3, 2), "half": 0.5}
WEIGHTS |= {"lstm_w": normal(1, 8, 4), "lstm_r": normal(1, 8, 2)}
WEIGHTS |= {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "yes": np.True_}
WEIGHTS |= {f"a{n}": np.array([n]) for n in range(4)} | {"last": np.array([-1]), "far": [1 << 62]}
WEIGHTS |= {"by4": [-1, 4], "by6": [-1, 6], "by12": [-1, 12], "lead4": [4, -1]}
WEIGHTS |= {"before": [1, 0, 0, 0, 0, 0], "shift": [1, 0, 0, -1, 0, 0], "twice": [2, 1, 1]}
WEIGHTS |= {"image": [-1, 1, 3, 4], "grid": [-1, 3, 2, 2]}
ROWS = "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) "
FLAT = ROWS + "f = Reshape(x, by4) t = Mul(r, three) "
BRANCHES = "then_branch = a () => (p) {{ p = {} }}, else_branch = b () => (q) {{ q = Neg(x) }}"
BODY = "body = b (int64 i, bool c, float[?,3,4] v) => (bool d, u) {{ d = Identity(c) u = {} }}"

INDEPENDENT = {
    "linear": "h = MatMul(x, w) y = Softmax(h)",
    "convolution": "c = Conv(x, filters) y = MaxPool<kernel_shape=[2]>(c)",
    "reduction": "y = ReduceMean<keepdims=0>(x, a1)",
    "merged and parted": "f = Reshape(x, by4) h = MatMul(f, w) y = Reshape(h, by12)",
    "several lines for a row": "y = Reshape(x, by6)",
    "batch in the middle": "t = Transpose<perm=[1,0,2]>(x) y = CumSum(t, zero)",
    "batch last": "t = Transpose<perm=[1,2,0]>(x) y = MatMul(table, t)",
    "attention": "k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)",
    "lookup": "i = ArgMax<axis=2>(x) y = Gather(table, i)",
    "own elements": "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)",
    "own row, flattened": FLAT + "i = Add(t, one) y = Gather(f, i)",
    "sampling": "i = Reshape(x, image) g = Reshape(x, grid) y = GridSample(i, g)",
    "top k": "y, i = TopK(x, a2)",
    "whole slice": "y = Slice(x, a0, far, a0)",
    "class token": "s = Shape(x) e = Expand(half, s) y = Concat<axis=1>(e, x)",
    "the same for all": "y = Neg(w)",
    "recurrent": "t = Transpose<perm=[1,0,2]>(x) y = LSTM<hidden_size=2>(t, lstm_w, lstm_r)",
    "recurrent for several trips": "c = Concat<axis=1>(x, x, x, x) t = Transpose<perm=[1,0,2]>(c) "
    "y = LSTM<hidden_size=2>(t, lstm_w, lstm_r)",
    "loop": f"y = Loop<{BODY.format('MatMul(v, w)')}>(three, yes, x)",
}
DEPENDENT = {
    "mean": ("m = ReduceMean(x, a0) y = Sub(x, m)", "works across the batch"),
    "maximum of all": ("m = ReduceMax(x) y = Div(x, m)", "works across the batch"),
    "softmax": ("y = Softmax<axis=0>(x)", "works across the batch"),
    "cumsum": ("y = CumSum(x, zero)", "works across the batch"),
    "hidden by a reshape": ("f = Reshape(x, by4) y = Softmax<axis=0>(f)", "works across"),
    "normalization": ("y = MeanVarianceNormalization<axes=[0]>(x)", "works across the batch"),
    "quantization": ("y, s, z = DynamicQuantizeLinear(x)", "works across the batch"),
    "first row": ("g = Gather(x, a0) y = Add(x, g)", "works across the batch"),
    "rows by data": ("i = ArgMax<axis=1>(x) j = Min(i, zero) y = Gather(x, j)", "works across"),
    "reversed": ("e = Neg(far) y = Slice(x, last, e, a0, last)", "batch"),
    "shifted": ("y = Pad(x, shift)", "works across the batch"),
    "padded": ("y = Pad(x, before)", "works across the batch"),
    "concatenated": ("n = Neg(x) y = Concat<axis=0>(x, n)", "works across the batch"),
    "tiled": ("y = Tile(x, twice)", "interleaves the rows"),
    "reshaped": ("y = Reshape(x, lead4)", "reshapes across the batch"),
    "transposed, then flat": ("t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, by12)", "reshapes"),
    "similarities": ("f = Flatten(x) y = Gemm<transB=1>(f, f)", "combines different rows"),
    "covariance": ("f = Flatten(x) y = Gemm<transA=1>(f, f)", "works across the batch"),
    "size as a value": (ROWS + "c = Cast<to=1>(n) y = Div(x, c)", "batch's size as a value"),
    "shape as an output": ("y = Shape(x)", "batch's size as a value"),
    "position as a value": (ROWS + "y = Gather(table, r)", "position in the batch"),
    "weights by position": ("s = Shape<end=1>(x) y = Slice(table, a0, s)", "one slice for each"),
    "wrong stride": (ROWS + "f = Reshape(x, by4) y = Gather(f, r)", "position in the batch"),
    "previous row": (FLAT + "i = Sub(t, one) y = Gather(f, i)", "position in the batch"),
    "sorted": ("y, i = TopK<axis=0>(x, a1)", "batch"),
    "selected": ("c = Greater(x, half) y = NonZero(c)", "batch"),
    "squeezed": ("y = Squeeze(x)", "does not take every batch size"),
    "branch on the size": (
        ROWS + f"c = Greater(n, three) y = If<{BRANCHES.format('Relu(x)')}>(c)",
        "condition that depends on the batch",
    ),
    "inside a loop": (f"y = Loop<{BODY.format('CumSum(v, zero)')}>(three, yes, x)", "works across"),
}


def graph(nodes, inputs="float[n,3,4] x"):
    used = {name: value for name, value in WEIGHTS.items() if name in nodes}
    return model(f"({inputs}) => (y) {{ {nodes} }}", **used)


def prove(proto, most_rows=None, **options):
    return prove_independent(glassrt.build(proto, target="cpu", **options), most_rows)


def assert_joining_changes_nothing(proto, rule, requests):
    reference = oracle(proto)
    assert rule.groups(requests) == [list(range(len(requests)))]
    for got, request in zip(rule.split(reference(rule.join(requests)), requests), requests):
        assert_matches(got, reference(request))


REQUESTS = [{"x": normal(rows, 3, 4)} for rows in (2, 1, 3)]


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name):
    proto = graph(INDEPENDENT[name])
    assert_joining_changes_nothing(proto, prove(proto), REQUESTS)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_with_the_reason(name):
    nodes, reason = DEPENDENT[name]
    reference = oracle(graph(nodes))
    together = reference({"x": np.concatenate([r["x"] for r in REQUESTS])})["y"]
    alone = [reference(request)["y"] for request in REQUESTS]
    for axis in range(together.ndim):
        with pytest.raises((AssertionError, ValueError)):  # the case is what it claims to be
            np.testing.assert_allclose(np.concatenate(alone, axis), together, 1e-4, strict=True)
    with pytest.raises(Unproven, match=reason):
        prove(graph(nodes))


def test_the_reason_names_the_node():
    proto = graph("h = Relu(x) y = Softmax<axis=0>(h)")
    proto.graph.node[1].name = "/head/Softmax"
    with pytest.raises(Unproven, match='node "/head/Softmax"'):
        prove(proto)


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        ("float[2,4] x", {}, "no input has a dynamic first axis"),
        ("float[n,4] x", {"shapes": {"x": "2x4"}}, "no input has a dynamic first axis"),
        ("float[n,4] x", {"shapes": {"x": "3x4:4x4:5x4"}}, "at least 3 rows do not fit in 5"),
        ("float[n,4] x", {"most_rows": 1}, "the largest batch is one row"),
        ("float[n,n] x", {}, 'also another dim of "x"'),
    ],
)
def test_shapes_that_leave_no_batch(inputs, options, reason):
    with pytest.raises(Unproven, match=reason):
        prove(graph("y = Relu(x)", inputs), **options)


def test_an_engine_that_compiles_at_first_use_is_not_batched():
    with pytest.warns(glassrt.GlassWarning), pytest.raises(Unproven, match="at first use"):
        prove(graph("y = ReduceSum<keepdims=0>(x, axes)", "float[n,3,4] x, int64[1] axes"))


def test_first_axes_with_different_names_are_one_batch_only_where_they_agree():
    proto = graph("y = Add(x, b)", "float[?,4] x, float[m,4] b")
    rule = prove(proto)
    requests = [{"x": normal(n, 4), "b": normal(n, 4, seed=1)} for n in (1, 2)]
    assert_joining_changes_nothing(proto, rule, requests)
    broadcasting = {"x": normal(3, 4), "b": normal(1, 4)}
    assert rule.groups([requests[0], broadcasting, broadcasting, requests[1]]) == [[0, 3], [1], [2]]


def test_inputs_without_a_batch_must_be_equal():
    proto = graph(f"y = If<{BRANCHES.format('Relu(x)')}>(c)", "float[n,3,4] x, bool c")
    rule = prove(proto)
    requests = [request | {"c": np.array(c)} for c in (True, False) for request in REQUESTS]
    assert rule.groups(requests) == [[0, 1, 2], [3, 4, 5]]
    assert_joining_changes_nothing(proto, rule, requests[3:])


def test_groups_agree_on_other_dims_and_stay_inside_the_profile(tmp_path):
    proto, path = graph("y = Relu(x)", "float[n,m] x"), tmp_path / "saved.engine"
    glassrt.build(proto, target="cpu", shapes={"x": "1x1:2x4:6x9"}).save(path)
    engine = glassrt.load(path, "cpu")
    assert [prove_independent(engine, most).most_rows for most in (None, 4, 100)] == [6, 4, 6]
    rule = pickle.loads(pickle.dumps(prove_independent(engine)))
    shapes = [(4, 2), (1, 3), (3, 2), (2, 2), (7, 2), (1, 10), (0, 2), (5, 3), (1, 2), (1,)]
    groups = rule.groups([{"x": np.zeros(shape, np.float32)} for shape in shapes])
    assert groups == [[0, 3], [1, 7], [2, 8], [4], [5], [6], [9]]


@pytest.mark.parametrize(
    "name",
    [
        "resnet50",
        "bert-base-dynamo",
        "gpt2",
        *map(thorough, ["mobilenet-v2", "nnunet3d", "bert-base"]),
    ],
)
def test_real_models_are_proved(name):
    rule = prove(zoo.make(name))
    assert set(rule.batched_inputs) == set(zoo.inputs(name))
    assert set(rule.output_axes.values()) == {0}


class BatchedGraph(RandomGraph):
    def new_dim(self):
        if not hasattr(self, "batch"):
            self.batch = Dynamic((6, 1, 2))
            return self.batch
        return super().new_dim()


def test_no_random_graph_is_proved_wrongly():
    proved = 0
    for seed in range(*map(int, os.environ.get("GLASSRT_SEEDS", "0:200").split(":"))):
        random = BatchedGraph(seed)
        try:
            rule = prove(random.proto)
        except Unproven:
            continue
        feed = random.feeds[0]
        if rule.key(feed) is None:
            continue
        requests = [
            feed | {name: feed[name][start:end] for name in rule.batched_inputs}
            for start, end in itertools.pairwise([0, 1, 3, rule.rows(feed)])
        ]
        assert_joining_changes_nothing(random.proto, rule, requests)
        proved += 1
    assert proved >= 20  # most random graphs do mix their rows
