"""Pointwise layers, reductions and products, against NumPy and PyTorch."""

import numpy as np
import pytest

from glassrt import trt
from tests.support.models import normal
from tests.trt.layers.support import check, constant, out

pytestmark = pytest.mark.usefixtures("each_target")
torch = pytest.importorskip("torch")
F, T, Op = torch.nn.functional, torch.from_numpy, trt.ElementWiseOperation
IMAGES = normal(2, 4, 3, 5), normal(3, 4, 3, 5, seed=1)
ACTIVATIONS = {  # with an alpha of 0.3 and a beta of 1.5
    "RELU": F.relu,
    "SIGMOID": F.sigmoid,
    "TANH": F.tanh,
    "LEAKY_RELU": lambda x: F.leaky_relu(x, 0.3),
    "ELU": lambda x: F.elu(x, 0.3),
    "SELU": lambda x: 1.5 * F.elu(x, 0.3),
    "SOFTSIGN": F.softsign,
    "SOFTPLUS": lambda x: 0.3 * torch.log1p(torch.exp(1.5 * x)),
    "CLIP": lambda x: x.clamp(0.3, 1.5),
    "HARD_SIGMOID": lambda x: (0.3 * x + 1.5).clamp(0, 1),
    "SCALED_TANH": lambda x: 0.3 * torch.tanh(1.5 * x),
    "THRESHOLDED_RELU": lambda x: F.threshold(x, 0.3, 0),
    "GELU_ERF": F.gelu,
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
}


def test_activations():
    check(
        lambda n, x: [
            out(n.add_activation(x, kind), alpha=0.3, beta=1.5) for kind in trt.ActivationType
        ],
        lambda x: [ACTIVATIONS[kind.name](T(x)) for kind in trt.ActivationType],
        *(3 * x for x in IMAGES),
    )


def test_unary_operations():
    named = {"RECIP": "reciprocal", "NOT": "logical_not"}
    values = np.array([0.5, 1.5, 2.5, -0.25, 0, np.inf, np.nan], np.float32)

    def operand(op, x, flags):
        return flags if op.name == "NOT" else x

    check(
        lambda n, *xs: [out(n.add_unary(operand(op, *xs), op)) for op in trt.UnaryOperation],
        lambda *xs: [
            np.sign(xs[0])  # PyTorch's gives 0 for a NaN
            if op.name == "SIGN"
            else getattr(torch, named.get(op.name, op.name.lower()))(T(operand(op, *xs)))
            for op in trt.UnaryOperation
        ],
        (values, values > 1),
        (values[:3], values[:3] > 1),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
def test_elementwise_operations(dtype):
    functions = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
    functions |= {"SUB": np.subtract, "FLOOR_DIV": np.floor_divide, "GREATER": np.greater}
    functions |= {"DIV": lambda a, b: (a / b).astype(dtype), "EQUAL": np.equal, "LESS": np.less}
    if dtype == np.float32:
        functions["POW"] = np.power
    a, b = np.array([[7], [-7], [0], [2], [-6]]), np.array([[2, -2, 3]])
    if dtype == np.bool_:
        functions, b = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}, b > 0
    a, b = a.astype(dtype), b.astype(dtype)
    with np.errstate(divide="ignore"):
        check(
            lambda n, x, y: [out(n.add_elementwise(x, y, Op[name])) for name in functions],
            lambda x, y: [function(x, y) for function in functions.values()],
            (a, b),
            (a[:2], b[:, :2]),
        )


def test_a_weakly_typed_network_widens_and_converts():
    def layers(n, half, whole):
        converted = n.add_identity(half)
        converted.set_output_type(0, trt.int32)
        return (
            out(n.add_elementwise(half, constant(n, [0.1], np.float32), Op.SUM)),
            out(n.add_elementwise(out(converted), whole, Op.SUM)),
            out(n.add_cast(whole, trt.bool)),
            out(n.add_identity(half)),
        )

    check(
        layers,
        lambda h, w: (h.astype(np.float32) + np.float32(0.1), h.astype(np.int32) + w, w != 0, h),
        (np.array([1.5, -2.75], np.float16), np.array([0, 1 << 40])),
    )


def test_select_and_parametric_relu():
    slopes = normal(1, 4, 1, 1)

    def layers(n, x):
        positive = out(n.add_elementwise(x, constant(n, slopes), Op.GREATER))
        chosen = n.add_select(positive, x, constant(n, -slopes))
        return out(chosen), out(n.add_parametric_relu(x, constant(n, slopes)))

    check(
        layers,
        lambda x: (np.where(x > slopes, x, -slopes), F.prelu(T(x), T(slopes.ravel()))),
        *IMAGES,
    )


@pytest.mark.parametrize(
    ("mode", "shape"), [("UNIFORM", ()), ("CHANNEL", (4, 1, 1)), ("ELEMENTWISE", (4, 3, 5))]
)
def test_scale(mode, shape):
    shift, scale = (
        normal(60, seed=seed)[: np.prod(shape, dtype=int)].reshape(shape) for seed in (1, 2)
    )
    power, mode = np.where(shift > 0, 2, 3).astype(np.float32), trt.ScaleMode[mode]
    check(
        lambda n, x: (
            out(n.add_scale(x, mode, shift, scale, power)),
            out(n.add_scale(x, mode, scale=scale, power=trt.Weights())),
            out(n.add_scale(x, mode)),
        ),
        lambda x: ((x * scale + shift) ** power, x * scale, x),
        *IMAGES,
    )


def test_scale_along_another_axis():
    shift = normal(5)
    check(
        lambda n, x: out(n.add_scale_nd(x, trt.ScaleMode.CHANNEL, shift, channel_axis=1)),
        lambda x: x + shift,
        normal(2, 5),
    )


@pytest.mark.parametrize("keep", [False, True])
def test_reduce_takes_a_mask(keep):
    functions = (np.sum, np.prod, np.max, np.min, np.mean)
    check(
        lambda n, x: [out(n.add_reduce(x, op, 0b101, keep)) for op in trt.ReduceOperation],
        lambda x: [function(x, (0, 2), keepdims=keep) for function in functions],
        *IMAGES,
    )


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 4), 0), ((2, 3, 4), 0), ((2, 3, 4, 5), 1), ((2, 2, 3, 2, 2), 2)]
)
def test_softmax_and_concatenation_default_to_the_third_axis_from_the_end(shape, axis):
    check(
        lambda n, x: (
            out(n.add_softmax(x)),
            out(n.add_softmax(x), axes=2),
            out(n.add_concatenation([x, x])),
            out(n.add_concatenation([x, x, x]), axis=1),
        ),
        lambda x: (
            T(x).softmax(axis),
            T(x).softmax(1),
            np.concatenate([x, x], axis),
            np.hstack([x] * 3),
        ),
        normal(*shape),
        normal(5, *shape[1:]),
    )


def test_ragged_softmax_and_cumulative_sums():
    def ragged(x, bounds):
        return T(np.where(np.arange(5) < bounds, x, -np.inf)).softmax(-1).nan_to_num()

    check(
        lambda n, x, bounds: (
            out(n.add_ragged_softmax(x, bounds)),
            out(n.add_cumulative(x, constant(n, -1), trt.CumulativeOperation.SUM, True, True)),
        ),
        lambda x, bounds: (ragged(x, bounds), x[:, ::-1].cumsum(1)[:, ::-1] - x),
        (normal(3, 5), np.array([[2], [5], [0]], np.int32)),
        (normal(1, 5), np.array([[3]], np.int32)),
    )


@pytest.mark.parametrize(
    ("mask", "shape", "groups", "method", "axes"),
    [
        (0b1000, (1, 1, 1, 5), 1, "add_normalization", (3,)),
        (0b1110, (1, 4, 3, 5), 1, "add_normalization", (1, 2, 3)),
        (0b1100, (1, 4, 1, 1), 1, "add_normalization", (2, 3)),
        (0b0010, (1, 4, 1, 1), 1, "add_normalization_v2", (1,)),
        (0b1100, (1, 2, 1, 1), 2, "add_normalization", None),
        (0b1100, (1, 4, 1, 1), 2, "add_normalization_v2", None),
    ],
)
def test_normalization(mask, shape, groups, method, axes):
    scale, bias = normal(*shape, seed=3), normal(*shape, seed=4)

    def layers(n, x):
        layer = getattr(n, method)(x, constant(n, scale), constant(n, bias), mask)
        return out(layer, num_groups=groups, epsilon=0.01)

    def reference(x):
        if axes:
            centered = x - x.mean(axes, keepdims=True)
            return centered / np.sqrt(x.var(axes, keepdims=True) + np.float32(0.01)) * scale + bias
        gain, shift = (T(p.ravel().repeat(4 // p.size)) for p in (scale, bias))
        return F.group_norm(T(x), groups, gain, shift, 0.01)

    check(layers, reference, *IMAGES)


@pytest.mark.parametrize(
    ("ops", "equation", "shapes"),
    [
        ("NONE NONE", "bik,bkj->bij", [(3, 4), (4, 5)]),
        ("TRANSPOSE TRANSPOSE", "bki,bjk->bij", [(4, 3), (5, 4)]),
        ("VECTOR NONE", "bk,bkj->bj", [(4,), (4, 5)]),
        ("TRANSPOSE VECTOR", "bki,bk->bi", [(4, 3), (4,)]),
        ("VECTOR VECTOR", "bk,bk->b", [(4,), (4,)]),
    ],
)
def test_matrix_multiply_and_einsum(ops, equation, shapes):
    first, second = (trt.MatrixOperation[name] for name in ops.split())
    check(
        lambda n, a, b: (
            out(n.add_matrix_multiply(a, first, b, second)),
            out(n.add_einsum([a, b], equation)),
        ),
        lambda a, b: [np.einsum(equation, a, b)] * 2,
        *((normal(batch, *shapes[0]), normal(batch, *shapes[1], seed=1)) for batch in (2, 3)),
    )
