"""scaled_dot_product_attention as ONNX.

The exporter's own takes only four axes, and averages the values where all keys are masked.
"""

# The exporter reads the annotations, to tell a translation's inputs from its attributes.
import math
from typing import Any

from onnxscript import ir
from onnxscript import opset20 as op

OPSET = 20


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def number(x: float) -> Any:
        return op.Constant(value=ir.tensor(x, dtype=query.dtype))

    def positions(x: Any) -> Any:
        count = op.Squeeze(op.Shape(x, start=-2, end=-1))
        return op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1))

    rank, width = len(key.shape), query.shape[-1]
    if enable_gqa:
        key, value = (_with_heads_of(query, x) for x in (key, value))
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if scale is None and not isinstance(width, int):
        scores = op.Div(scores, op.Sqrt(op.CastLike(op.Shape(query, start=-1), query)))
    else:
        scores = op.Mul(scores, number(width**-0.5 if scale is None else scale))
    if is_causal:
        seen = op.LessOrEqual(positions(key), op.Unsqueeze(positions(query), [1]))
        scores = op.Where(seen, scores, number(-math.inf))
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        scores = op.Where(attn_mask, scores, number(-math.inf))
    elif attn_mask is not None:
        scores = op.Add(scores, op.CastLike(attn_mask, query))
    weights = op.Softmax(scores, axis=-1)
    if attn_mask is not None:
        weights = op.Where(op.IsNaN(weights), number(0.0), weights)
    if dropout_p:
        weights, _ = op.Dropout(weights, dropout_p, True)
    return op.MatMul(weights, value)


def _with_heads_of(query: Any, x: Any) -> Any:
    heads, own = (op.Shape(each, start=-3, end=-2) for each in (query, x))
    outer, inner = op.Shape(x, end=-3), op.Shape(x, start=-2)
    grouped = op.Concat(outer, own, op.Div(heads, own), inner, axis=0)
    repeated = op.Expand(op.Unsqueeze(x, [-3]), grouped)
    return op.Reshape(repeated, op.Concat(outer, heads, inner, axis=0), allowzero=1)
