"""What the formulas of RNN, GRU and LSTM are written over: whole tensors, or one hidden unit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from glassrt.compiler.frontend.ops.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    softplus,
    softsign,
    thresholded_relu,
)
from glassrt.ir import Value, ops
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.symbolic import Dim

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (partial(ops.pointwise, "tanh"), ()),
    "sigmoid": (partial(ops.pointwise, "sigmoid"), ()),
    "affine": (lambda a, b, x: x * a + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: leaky_relu(x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda a, x: thresholded_relu(x, alpha=a), (1.0,)),
    "scaledtanh": (lambda a, b, x: ops.pointwise("tanh", x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "elu": (lambda a, x: elu(x, alpha=a), (1.0,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Value]
    settings: tuple[float, ...]

    def __call__(self, x: Value) -> Value:
        return self.function(*self.settings, x)


@dataclass
class Cell:
    recur: Callable[[Value, int, int], list[Value]]  # some gates' products, with their biases
    peepholes: Sequence[Value]
    backwards: Value  # whether an element is of the second direction
    functions: list[list[Activation]]  # for each direction
    clip: float | None

    def activate(self, function: int, x: Value, clipped: bool = True) -> Value:
        if clipped and self.clip is not None:
            x = ops.minimum(ops.maximum(x, -self.clip), self.clip)
        first, last = self.functions[0][function], self.functions[-1][function]
        return first(x) if first == last else ops.where(self.backwards, last(x), first(x))


def gates_of(x: Value, count: int, size: Dim) -> list[Value]:
    return [ops.slice_axis(x, -1, number * size, size) for number in range(count)]


def chosen_activations(
    defaults: list[str], names: list[str] | None, alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Alphas and betas go, in order, to the functions that take them."""
    if names and len(names) < len(defaults):
        raise ModelError(f"it needs {len(defaults)} activations, not {len(names)}")
    given = iter(alphas), iter(betas)
    found: list[Activation] = []
    for name in names or defaults:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"unknown activation {name!r}")
        function, settings = _ACTIVATIONS[name.lower()]
        found.append(Activation(function, tuple(next(it, d) for it, d in zip(given, settings))))
    return found
