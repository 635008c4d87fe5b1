"""Builds an ONNX graph node by node, tracking each tensor's shape in every run of the model."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper

RUNS = 3
FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)


@dataclass(frozen=True)
class Dynamic:
    """A dim that differs between runs."""

    sizes: tuple


def in_run(dim, run):
    return dim.sizes[run] if isinstance(dim, Dynamic) else dim


def each_run(function, *dims):
    sizes = tuple(function(*(in_run(dim, run) for dim in dims)) for run in range(RUNS))
    return sizes[0] if len(set(sizes)) == 1 else Dynamic(sizes)


def product(dims):
    return each_run(lambda *sizes: int(np.prod(sizes)), *dims)


def least(dim):
    return min(in_run(dim, run) for run in range(RUNS))


def most(dim):
    return max(in_run(dim, run) for run in range(RUNS))


def with_dim(shape, axis, dim):
    return (*shape[:axis], dim, *shape[axis + 1 :])


def broadcast(*shapes):
    """None if they do not broadcast in every run."""
    try:
        runs = [
            np.broadcast_shapes(*([in_run(d, run) for d in shape] for shape in shapes))
            for run in range(RUNS)
        ]
    except ValueError:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else Dynamic(sizes) for sizes in zip(*runs))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple
    # Never rounded, so that comparing or flooring it gives the same answer everywhere.
    exact: bool = True

    @property
    def rank(self):
        return len(self.shape)

    @property
    def may_be_empty(self):
        return least(product(self.shape)) == 0

    def static_axes(self):
        return [axis for axis, dim in enumerate(self.shape) if isinstance(dim, int)]


class GraphBuilder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], [], []
        self.feeds = [{} for _ in range(RUNS)]
        self.dim_names = {}
        self._numbers = itertools.count()

    def fresh_name(self):
        return f"t{next(self._numbers)}"

    def pick(self, items):
        items = list(items)
        return items[self.rng.integers(len(items))]

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def data(self, shape, dtype=FLOAT, scale=1.0):
        if dtype == FLOAT:
            # Half precision holds these exactly.
            return np.asarray(self.rng.standard_normal(shape) * scale, np.float16).astype(FLOAT)
        if dtype == BOOL:
            return np.asarray(self.rng.random(shape) < 0.7)
        return np.asarray(self.rng.integers(-4, 5, shape), dtype)

    def input(self, shape, dtype=FLOAT):
        name = f"in{len(self.inputs)}"
        dims = [
            dim if isinstance(dim, int) else self.dim_names.setdefault(dim, f"{name}_{axis}")
            for axis, dim in enumerate(shape)
        ]
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        for run, feed in enumerate(self.feeds):
            feed[name] = self.data([in_run(dim, run) for dim in shape], dtype)
        return Tensor(name, dtype, tuple(shape))

    def constant(self, data, dtype=None):
        array = np.asarray(data, dtype or (FLOAT if isinstance(data, float) else None))
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return Tensor(self.weights[-1].name, array.dtype, array.shape)

    def weight(self, *shape, scale=1.0):
        return self.constant(self.data(shape, FLOAT, scale))

    def node(self, op, *operands, shape=None, dtype=None, exact=False, **attributes):
        """By default the operands broadcast, and the result has the first one's type."""
        tensors = [
            x if isinstance(x, Tensor) else self.constant(x, INT if type(x) is list else None)
            for x in operands
        ]
        name = self.fresh_name()
        self.nodes.append(helper.make_node(op, [x.name for x in tensors], [name], **attributes))
        shape = broadcast(*(x.shape for x in tensors)) if shape is None else tuple(shape)
        dtype = dtype or tensors[0].dtype
        return Tensor(name, dtype, shape, exact or dtype.kind != "f")

    def view(self, op, x, *operands, shape, **attributes):
        return self.node(op, x, *operands, shape=shape, exact=x.exact, **attributes)

    def cast(self, x, dtype):
        result = self.node("Cast", x, dtype=dtype, to=onnx_type(dtype))
        return replace(result, exact=x.dtype == BOOL or result.exact)

    def transpose(self, x, perm):
        return self.view("Transpose", x, shape=[x.shape[axis] for axis in perm], perm=list(perm))

    def shape_of(self, x, start, end):
        return self.node("Shape", x, shape=[end - start], dtype=INT, start=start, end=end)

    def reshape_tail(self, x, kept, tail):
        """Keep the first axes, by reading their sizes as exporters do."""
        sizes = list(tail)
        if not all(isinstance(dim, int) for dim in x.shape[:kept]):
            sizes = self.node(
                "Concat", self.shape_of(x, 0, kept), sizes, shape=[kept + len(tail)], axis=0
            )
        else:
            sizes = [*x.shape[:kept], *tail]
        return self.view("Reshape", x, sizes, shape=(*x.shape[:kept], *tail), allowzero=1)

    def model(self, outputs):
        results = [helper.make_tensor_value_info(x.name, onnx_type(x.dtype), None) for x in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, results, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)
