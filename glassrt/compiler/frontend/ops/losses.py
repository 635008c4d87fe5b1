"""Classification losses."""

from __future__ import annotations

from typing import Any

from glassrt.compiler.frontend.ops.softmax import log_softmax_over
from glassrt.compiler.frontend.registry import onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.support import dtypes


@onnx_op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    require_known("reduction", reduction, ("none", "sum", "mean"))
    shape, wide = (x.shape[0], *x.shape[2:]), dtypes.compute_type(x.dtype)
    labels = ops.relabel(ops.cast(labels, dtypes.INT64), shape, "the labels do not fit the scores")
    counted = ops.constant(True) if ignore_index is None else ~ops.equal(labels, ignore_index)
    classes = ops.where(counted, labels, 0)
    scores = ops.squeeze(ops.take_along_axis(x, ops.unsqueeze(classes, 1), 1), 1)
    shares = ops.full(shape, 1, wide) if weights is None else ops.gather(weights, classes)
    shares = ops.where(counted, ops.cast(shares, wide), 0)
    loss = ops.where(counted, -ops.cast(scores, wide) * shares, 0)
    if reduction != "none":
        loss = ops.reduce("sum", loss, range(labels.rank), keep=False)
    if reduction == "mean":
        loss = loss / ops.reduce("sum", shares, range(labels.rank), keep=False)
    return ops.cast(loss, x.dtype)


@onnx_op("SoftmaxCrossEntropyLoss", attributes_of=negative_log_likelihood)
def softmax_cross_entropy(
    scores: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> tuple[Value, Value]:
    logs = log_softmax_over(scores, [1])
    return negative_log_likelihood(logs, labels, weights, **attributes), logs
