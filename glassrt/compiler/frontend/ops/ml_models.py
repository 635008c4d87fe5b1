"""The linear models and support vector machines of `ai.onnx.ml`.

The standard says little about their scores, so these are what ONNX Runtime gives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from glassrt.compiler.frontend.ops.microsoft import squared_distances
from glassrt.compiler.frontend.ops.ml_features import as_rows, refuse_strings
from glassrt.compiler.frontend.ops.reductions import position_of_extreme
from glassrt.compiler.frontend.registry import ML_DOMAIN, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.ops.loops import Trip
from glassrt.support import dtypes
from glassrt.support.errors import ModelError

Floats = Sequence[float]
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
_TINY = 1e-7
_WINITZKI = 0.147  # the constant in his approximation of the inverse error function
# When libsvm stops refining its probabilities.
_MOST_SWEEPS, _TOLERANCE = 100, 0.005


def _matrix(name: str, numbers: Floats, rows: int) -> np.ndarray:
    if rows < 1 or not numbers or len(numbers) % rows:
        raise ModelError(f"its {len(numbers)} {name} do not make {rows} rows")
    return np.array(numbers, np.float32).reshape(rows, -1)


def _vector(name: str, numbers: Floats, count: int) -> Value:
    if len(numbers) < count:
        raise ModelError(f"{name} must hold {count} numbers, not {len(numbers)}")
    return ops.constant(numbers[:count], dtypes.FLOAT32)


def _dot(x: Value, rows: np.ndarray) -> Value:
    """Exact, since raw features differ widely in size and their terms cancel."""
    return ops.matmul(x, ops.transpose(ops.constant(rows), (1, 0)), exact=True)


def _transformed(scores: Value, transform: str) -> Value:
    require_known("post_transform", transform, _TRANSFORMS)
    if transform == "PROBIT":
        x = scores * 2 - 1
        log = ops.pointwise("log", (1 - x) * (1 + x))
        middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
        root = ops.pointwise("sqrt", middle * middle - log / _WINITZKI)
        size = ops.pointwise("sqrt", ops.maximum(root - middle, 0) * 2)
        return ops.where(x < 0, -size, size)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.pointwise("sigmoid", scores)
    if transform == "SOFTMAX_ZERO":
        scores = ops.where(abs(scores) <= _TINY, -math.inf, scores)
    return ops.softmax(scores, [1])


def _for_two_classes(score: Value, signed: bool, transform: str) -> Value:
    """The first class's score follows from the second's. A softmax is not applied."""
    both = ops.concat([-score if signed or transform == "LOGISTIC" else 1 - score, score], 1)
    return both if transform in ("SOFTMAX", "SOFTMAX_ZERO") else _transformed(both, transform)


def _labels(labels: Sequence[int], chosen: Value) -> Value:
    positions = ops.cast(ops.squeeze(chosen, 1), dtypes.INT64)
    return ops.gather(ops.constant(labels, dtypes.INT64), positions, strict=False)


@onnx_op("LinearRegressor", domain=ML_DOMAIN)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    scores = _dot(as_rows(x), _matrix("coefficients", coefficients, targets))
    if intercepts:
        scores += _vector("intercepts", intercepts, targets)
    return _transformed(scores, post_transform)


@onnx_op("LinearClassifier", domain=ML_DOMAIN)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` only tells how the model was trained."""
    refuse_strings(classlabels_strings)
    count = len(intercepts or classlabels_ints)
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=count)
    if count == 1 and len(classlabels_ints) == 2:
        both = _for_two_classes(scores, False, post_transform)
        return _labels(classlabels_ints, scores > 0), both
    if len(classlabels_ints) != count:
        raise ModelError(f"it has {count} classes, but {len(classlabels_ints)} labels")
    best = position_of_extreme("max", scores, 1)
    return _labels(classlabels_ints, best), _transformed(scores, post_transform)


def _kernel(x: Value, vectors: np.ndarray, kind: str, parameters: Floats) -> Value:
    require_known("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        return ops.pointwise("exp", squared_distances(x, ops.constant(vectors)) * -gamma)
    products = _dot(x, vectors)
    if kind == "POLY":
        return ops.pointwise("pow", products * gamma + offset, degree)
    return ops.pointwise("tanh", products * gamma + offset) if kind == "SIGMOID" else products


@onnx_op("SVMRegressor", domain=ML_DOMAIN)
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Value:
    require_known("post_transform", post_transform, _TRANSFORMS)
    x = as_rows(x)
    if n_supports:
        vectors = _matrix("support_vectors", support_vectors, n_supports)
        x = _kernel(x, vectors, kernel_type, kernel_params)
    score = _dot(x, _matrix("coefficients", coefficients, 1)) + _vector("rho", rho, 1)
    return ops.cast(score > 0, dtypes.FLOAT32) * 2 - 1 if one_class else score


@onnx_op("SVMClassifier", domain=ML_DOMAIN)
def svm_classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Value]:
    """With support vectors, each pair of classes has a score, and casts a vote."""
    refuse_strings(classlabels_strings)
    x, classes = as_rows(x), len(classlabels_ints)
    if not any(vectors_per_class):
        scores = _dot(x, _matrix("coefficients", coefficients, classes)) + _vector("rho", rho, 1)
        best = position_of_extreme("max", scores, 1)
        if classes == 2 and not prob_a:  # any high score speaks for the second class
            top = ops.reduce("max", scores, [1])
            best = ops.where(top >= 0.5 if min(coefficients) >= 0 else top > 0, 1, best)
        return _labels(classlabels_ints, best), _transformed(scores, post_transform)
    if len(vectors_per_class) != classes or classes < 2:
        raise ModelError("it needs two classes or more, each with a label and a count of vectors")
    vectors = _matrix("support_vectors", support_vectors, sum(vectors_per_class))
    weights = _by_pair(_matrix("coefficients", coefficients, classes - 1), vectors_per_class)
    pairs = len(weights)
    scores = _dot(_kernel(x, vectors, kernel_type, kernel_params), weights)
    scores += _vector("rho", rho, pairs)
    votes = ops.reduce("sum", _duels(ops.cast(scores > 0, dtypes.INT32), classes), [2], keep=False)
    labels = _labels(classlabels_ints, position_of_extreme("max", votes, 1))
    if prob_a:
        odds = scores * _vector("prob_a", prob_a, pairs) + _vector("prob_b", prob_b, pairs)
        chances = ops.minimum(ops.maximum(ops.pointwise("sigmoid", -odds), _TINY), 1 - _TINY)
        scores = _coupled(_duels(chances, classes), classes)
    elif classes == 2:
        return labels, _for_two_classes(scores, post_transform == "NONE", post_transform)
    return labels, _transformed(scores, post_transform)


def _by_pair(coefficients: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """[pairs, vectors], from libsvm's form, where a vector has a row for each other class."""
    owners = np.repeat(np.arange(len(counts)), counts)
    if len(owners) != coefficients.shape[1]:
        raise ModelError("each support vector needs a coefficient for each other class")
    first, second = np.triu_indices(len(counts), 1)
    of_second = np.where(owners == second[:, None], coefficients[first], np.float32(0))
    return np.where(owners == first[:, None], coefficients[second - 1], of_second)


def _duels(wins: Value, classes: int) -> Value:
    """[samples, i, j]: how far i beats j, from how far the first class of each pair wins."""
    pair = np.zeros((classes, classes), np.int64)
    pair[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    spread = ops.gather(wins, ops.constant(pair + pair.T), axis=1, strict=False)
    i, j = ops.iota(classes, 0, 2), ops.iota(classes, 1, 2)
    return ops.where(i < j, spread, ops.where(i > j, 1 - spread, 0))


def _coupled(duels: Value, classes: int) -> Value:
    """Probabilities of classes from those of pairs, by Wu, Lin and Weng's second method.

    It minimizes p'Qp one class at a time. libsvm stops early, so its steps decide the result.
    """
    losses = ops.move_axis(duels, 1, 2)
    diagonal = ops.reduce("sum", losses * losses, [2], keep=False)
    same = ops.equal(ops.iota(classes, 0, 2), ops.iota(classes, 1, 2))
    q = ops.where(same, ops.unsqueeze(diagonal, 2), -losses * duels)

    def trip(number: Value, carried: list[Value]) -> Trip:
        p, active = carried
        turn = number % classes
        slopes = ops.reduce("sum", q * ops.unsqueeze(p, 1), [2], keep=False)
        gaps = ops.reduce("sum", p * slopes, [1]) - slopes
        unsettled = ops.reduce("max", abs(gaps), [1]) >= _TOLERANCE / classes
        active &= unsettled | (turn > 0)
        change = ops.where(active & ops.equal(ops.iota(classes), turn), gaps / diagonal, 0)
        p = (p + change) / (1 + ops.reduce("sum", change, [1]))
        remaining = ops.reduce("max", ops.cast(active, dtypes.INT32), [0, 1], keep=False)
        return Trip([p, active], go_on=remaining > 0)

    even = ops.full(diagonal.shape, 1 / classes, dtypes.FLOAT32)
    everyone = ops.full((duels.shape[0], 1), True, dtypes.BOOL)
    (p, _), _ = ops.loop(trip, [even, everyone], _MOST_SWEEPS * classes)
    # A NaN settles at once, and must not pass for even chances.
    return ops.where(ops.pointwise("is_nan", diagonal), diagonal, p)
