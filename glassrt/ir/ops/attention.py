"""Attention as one op, with its masks and the span of keys that each query sees."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply, evaluate_op
from glassrt.ir.graph import Node, Op, Role, TensorType, Value, ancestors
from glassrt.ir.ops import views
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, unravel

NO_LIMITS = (-math.inf, math.inf)
_WIDEST_HEAD = 256
_LARGEST_GROUP = 128

T = TypeVar("T")


@dataclass(frozen=True)
class Spans(Generic[T]):
    """For each query, as [..., queries, 1]. Keys outside first..end-1 have a score of -inf.

    Where `plain` is true, the masks change no score inside that range, and need not be read.
    """

    first: T  # int32
    end: T  # int32
    plain: T  # bool

    def operands(self) -> tuple[T, T, T]:
        return self.first, self.end, self.plain


@dataclass(frozen=True)
class Masks(Generic[T]):
    bias: T | None
    keep: T | None
    sinks: T | None
    spans: Spans[T] | None


@dataclass(frozen=True)
class Attention(Op):
    """softmax(where(keep, scale * q k^T, 0) + bias) v, over q, k, v of [..., length, width].

    q and k may both be in 8 bits, and `scale` then includes the sizes of their steps.
    Optional operands follow in this order: `bias` and `keep`, of the scores' shape; `sinks`,
    as [..., queries, 1], each a further score whose value is zero; and the Spans.
    """

    role = Role.ANCHOR
    scale: float
    has_bias: bool = False
    has_keep: bool = False
    # Whether a row with no finite score gives zeros, as in PyTorch, or NaN.
    zero_masked_rows: bool = False
    has_spans: bool = False
    softcap: float = 0.0  # if not 0, each scaled product s becomes softcap * tanh(s / softcap)
    limits: tuple[float, float] = NO_LIMITS  # on the scores, as the last step of the masks
    has_sinks: bool = False

    @property
    def has_masks(self) -> bool:
        return self.has_bias or self.has_keep or self.limits != NO_LIMITS

    def masks(self, operands: Sequence[T]) -> Masks[T]:
        """`operands` are all of a node's, or their arrays."""
        rest = iter(operands[3:])
        given = self.has_bias, self.has_keep, self.has_sinks
        bias, keep, sinks = (next(rest) if has else None for has in given)
        return Masks(bias, keep, sinks, Spans(*rest) if self.has_spans else None)

    def infer(self, q: Value, k: Value, v: Value, *masks: Value) -> TensorType:
        return TensorType(v.dtype, (*q.shape[:-1], v.shape[-1]))

    def scratch_elements(self, q: Value, k: Value, *others: Value) -> int:
        return sym.hint(sym.product(q.shape[:-1]) * k.shape[-2])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (q, k, v), masks = arrays[:3], self.masks(arrays)
        scores = q.astype(v.dtype, copy=False) @ k.astype(v.dtype, copy=False).swapaxes(-1, -2)
        scores *= self.scale
        if self.softcap:
            scores = np.tanh(scores / self.softcap) * self.softcap
        masked = np.True_ if masks.spans is None else ~masks.spans.plain
        if masks.keep is not None:
            np.copyto(scores, 0, where=masked & ~masks.keep)
        if masks.bias is not None:
            np.add(scores, masks.bias, out=scores, where=masked)
        if self.limits != NO_LIMITS:
            np.clip(scores, *self.limits, out=scores, where=masked)
        if masks.spans is not None:
            key = np.arange(k.shape[-2])
            np.copyto(scores, -np.inf, where=(key < masks.spans.first) | (key >= masks.spans.end))
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        scores -= peak
        np.exp(scores, out=scores)
        total = scores.sum(-1, keepdims=True)
        sunk = 0 if masks.sinks is None else np.exp(masks.sinks - peak)
        result = (scores @ v) / (total + sunk)
        return np.where(total > 0, result, 0) if self.zero_masked_rows or not k.size else result

    def scaled(self, reader: Reader, product: Element) -> Element:
        """Code for a score before the masks."""

        def times(x: Element, factor: float) -> Element:
            return reader.call("mul", dtypes.FLOAT32, x, reader.literal(factor, dtypes.FLOAT32))

        if not self.softcap:
            return times(product, self.scale)
        capped = reader.call("tanh", dtypes.FLOAT32, times(product, self.scale / self.softcap))
        return times(capped, self.softcap)

    def masked(self, reader: Reader, node: Node, index: Index, score: Element) -> Element:
        """Code for what the masks make of a scaled score. `index` ends in the query and the key."""
        masks, dtype = self.masks(node.inputs), dtypes.FLOAT32
        if masks.keep is not None:
            keep = reader.read(masks.keep, index)
            score = reader.call("where", dtype, keep, score, reader.literal(0, dtype))
        if masks.bias is not None:
            score = reader.call("add", dtype, score, reader.read(masks.bias, index))
        for function, limit in zip(("maximum", "minimum"), self.limits):
            if math.isfinite(limit):
                score = reader.call(function, dtype, score, reader.literal(limit, dtype))
        return score


def why_too_wide(*widths: Dim) -> str | None:
    """What keeps heads of these widths from one kernel, if anything does."""
    for width in widths:
        if not isinstance(width, int) or not 0 < width <= _WIDEST_HEAD:
            return f"has heads of width {width}; only fixed widths of 1 to {_WIDEST_HEAD} are fused"
    return None


def fused_attention(
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    bias: Value | None = None,
    keep: Value | None = None,
    zero_masked_rows: bool = False,
    softcap: float = 0.0,
    limits: tuple[float, float] = NO_LIMITS,
    sinks: Value | None = None,
    spans: Spans[Value] | None = None,
) -> Value:
    """See Attention. The leading axes and the masks broadcast."""
    batch = views.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (views.broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v))
    k = views.relabel(k, (*k.shape[:-1], q.shape[-1]), "queries and keys differ in width")
    v = views.relabel(v, (*k.shape[:-1], v.shape[-1]), "keys and values differ in length")
    scores = (*q.shape[:-1], k.shape[-2])
    masks = [views.broadcast_to(mask, scores) for mask in (bias, keep) if mask is not None]
    columns = [*([] if sinks is None else [sinks]), *(spans.operands() if spans else ())]
    masks += [views.broadcast_to(column, (*scores[:-1], 1)) for column in columns]
    flags = bias is not None, keep is not None, zero_masked_rows, spans is not None
    op = Attention(float(scale), *flags, softcap, limits, has_sinks=sinks is not None)
    return apply(op, q, k, v, *masks)


def seldom_reads_masks(node: Node) -> bool:
    """Whether it is an attention whose rows may be plain."""
    spans = node.op.masks(node.inputs).spans if isinstance(node.op, Attention) else None
    return spans is not None and _behind_views(spans.plain).scalar is not False


def visible_share(node: Node) -> float:
    """The share of an attention's scores that lies in its spans, at typical sizes.

    It is 1 where only the run can tell.
    """
    assert isinstance(node.op, Attention)
    spans, keys = node.op.masks(node.inputs).spans, sym.hint(node.inputs[1].shape[-2])
    if spans is None or keys <= 0 or sym.hint(node.output.size) <= 0:
        return 1
    steps = ancestors([spans.first, spans.end])
    if any(not step.op.foldable or step.op.role is Role.ROW for step in steps):
        return 1
    known: dict[Value, np.ndarray] = {}
    try:
        for step in steps:
            op = step.op.map_attributes(sym.Expr, sym.hint)
            operands = [known[x] for x in step.inputs]
            known[step.output] = evaluate_op(op, operands, [step.output.dtype])[0]
    except ValueError:  # typical sizes that were guessed need not fit each other
        return 1
    return float(np.maximum(known[spans.end] - known[spans.first], 0).mean()) / keys


def heads_that_share(x: Value) -> int:
    """How many matrices in a row are the same one, because views repeat it."""
    count = sym.product(x.shape[:-2])
    if not any(isinstance(view.op, views.Broadcast) for view in _views_behind(x)):
        return 1
    sizes = (n for n in range(_LARGEST_GROUP, 1, -1) if sym.exact_quotient(count, n) is not None)
    return next((n for n in sizes if _repeats_in_runs(x, n)), 1)


def _views_behind(x: Value) -> Iterator[Value]:
    while isinstance(x.op, views.View | Cast):
        yield x
        x = x.inputs[0]


def _behind_views(x: Value) -> Value:
    return [x, *(view.inputs[0] for view in _views_behind(x))][-1]


def _repeats_in_runs(x: Value, length: int) -> bool:
    sizes = sym.floordiv(sym.product(x.shape[:-2]), length), length, *x.shape[-2:]
    run, member, row, column = (
        sym.symbol(f"at{axis}", sym.Source.INDEX, 0, size - 1) for axis, size in enumerate(sizes)
    )
    index = (*unravel(run * length + member, x.shape[:-2]), row, column)
    for view in _views_behind(x):
        if isinstance(view.op, views.View):
            index = view.op.source_index(view.inputs[0], index)
    return sym.symbols_in(member).isdisjoint(sym.symbols_in(*index))
