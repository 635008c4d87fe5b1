"""Models of one node, with dynamic dims, held against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.support.models import check, normal


class Given:
    """A model input: its declared dims, and a function from a concrete shape to its data."""

    def __init__(self, dims, make=None):
        self.dims = dims.split() if isinstance(dims, str) else dims
        self.make = make or (lambda shape, seed: normal(*shape, seed=seed))

    def array(self, sizes, seed):
        shape = [sum(int(sizes.get(term, term)) for term in dim.split("+")) for dim in self.dims]
        return self.make(shape, seed)


def integers(dims, low, high, dtype=np.int64):
    def make(shape, seed):
        return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)

    return Given(dims, make)


def at_run_time(array):
    return Given([str(size) for size in array.shape], lambda shape, seed: array)


def node_model(op, operands, sizes, outputs=("y",), opset=22, computed=False, **attributes):
    """The model and its feeds. An array is an initializer, a string the dims of a float input.

    With `computed`, the first operand comes out of another node, as it does inside a network.
    """
    domain, _, op = op.rpartition(".")
    operands = [Given(x) if isinstance(x, str) else x for x in operands]
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands) if isinstance(x, Given)}
    feeds = [{name: x.array(s, i) for i, (name, x) in enumerate(given.items())} for s in sizes]
    inputs = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(feeds[0][name].dtype),
            [int(dim) if dim.isdigit() else dim for dim in x.dims],
        )
        for name, x in given.items()
    ]
    weights = [
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names, operands)
        if name and name not in given
    ]
    nodes = [onnx.helper.make_node(op, names, outputs, domain=domain, **attributes)]
    if computed:
        nodes[0].input[0] = "negated"
        nodes.insert(0, onnx.helper.make_node("Neg", ["x0"], ["negated"]))
    results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    if "qk" in outputs:  # ONNX Runtime cannot infer this one's type
        results[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph = onnx.helper.make_graph(nodes, op, inputs, results, weights)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    if domain == "ai.onnx.ml":
        opsets.append(onnx.helper.make_opsetid(domain, 4))
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def check_node(op, operands, sizes, target, precision="fp32", **details):
    proto, feeds = node_model(op, operands, sizes, **details)
    return check(proto, *feeds, target=target, precision=precision)


def seeds(quick, thorough):
    """Parameters for a randomized test: the first `quick` of them always run."""
    slow = [pytest.param(seed, marks=pytest.mark.thorough) for seed in range(quick, thorough)]
    return [*range(quick), *slow]
