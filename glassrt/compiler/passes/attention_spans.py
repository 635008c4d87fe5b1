"""Tells each long attention which keys its queries see, so that its kernel can skip the rest.

The spans come from the mask before it is repeated for each head, and layers share them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.mask_terms import HIDING_GAP, hiding_terms
from glassrt.compiler.passes.position_masks import spans_from_positions
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.attention import NO_LIMITS, Attention, Spans
from glassrt.ir.ops.views import Broadcast, Reshape
from glassrt.support import dtypes
from glassrt.symbolic import Dim

# With fewer queries or keys, the blocks to skip would not pay for the launch that finds them.
_LONG = 256
_NO_CEILING = 1e30


@dataclass(frozen=True)
class _Source:
    """An attention's masks before views repeat their rows, and how to repeat a column likewise."""

    masks: tuple[Value, ...]
    spread: Callable[[Value], Value]

    @property
    def matrices(self) -> int:
        return max(sym.hint(sym.product(mask.shape[:-2])) for mask in self.masks)


def find_spans(graph: Graph) -> Graph:
    return rewrite(graph, _with_spans)


def _with_spans(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Attention) or op.has_spans or op.has_sinks or not op.has_bias:
        return None
    floor, ceiling = op.limits
    if floor > -HIDING_GAP or ceiling < _NO_CEILING:
        return None
    masks = value.inputs[3:]
    source = _source_of(masks)
    # With no profile, a mask that differs by query is taken for a decoder's, unless each layer
    # has its own.
    layers = sum(isinstance(node.op, Attention) for node in rewriter.graph.nodes)
    of_decoder = source.masks[0].shape[-2] != 1 and (layers <= 2 or rewriter.uses(masks[0]) > 1)
    if not all(_may_be_long(size, of_decoder) for size in masks[0].shape[-2:]):
        return None
    notes: dict[Any, Any] = rewriter.notes
    key = (masks, floor)
    if key not in notes:
        notes[key] = _spans_of(source, floor, sym.hint(sym.product(value.shape[:-2])))
    if notes[key] is None:
        return None

    spans, operands = notes[key], value.inputs
    if spans.plain.scalar:
        op = dataclasses.replace(op, has_bias=False, has_keep=False, limits=NO_LIMITS)
        operands = operands[:3]
    columns = [source.spread(x) for x in spans.operands()]
    for node in ancestors(columns, stop=lambda node: node.origins is not None):
        node.origins = ()
    result = apply(dataclasses.replace(op, has_spans=True), *operands, *columns)
    result.node.origins = value.node.origins
    return result


def _may_be_long(size: Dim, if_unbounded: bool) -> bool:
    largest = sym.span(size)[1]
    return sym.hint(size) >= _LONG or (if_unbounded if largest == math.inf else largest >= _LONG)


def _source_of(masks: tuple[Value, ...]) -> _Source:
    """The masks may be 1 on any axis but the last, where the others are not."""
    shape = ops.broadcast_shapes(*(mask.shape for mask in masks))
    column = (*shape[:-1], 1)
    inner = tuple(mask.inputs[0] if isinstance(mask.op, Reshape) else mask for mask in masks)
    reshaped = all(isinstance(mask.op, Reshape) and mask.shape == shape for mask in masks)
    if reshaped and {x.shape for x in inner} == {(*inner[0].shape[:-2], *shape[-2:])}:
        source = _source_of(inner)
        return _Source(source.masks, lambda x: apply(Reshape(column), source.spread(x)))
    inner = tuple(_without_repeated_rows(mask) for mask in masks)
    if all(new.shape == old.shape for new, old in zip(inner, masks)):
        return _Source(masks, lambda x: apply(Broadcast(column), x))
    source = _source_of(inner)
    return _Source(source.masks, lambda x: apply(Broadcast(column), source.spread(x)))


def _without_repeated_rows(mask: Value) -> Value:
    if not isinstance(mask.op, Broadcast):
        return mask
    (x,) = mask.inputs
    rows = [1 if old == 1 else new for old, new in zip(x.shape[:-1], mask.shape)]
    return apply(Broadcast((*rows, mask.shape[-1])), x)


def _spans_of(source: _Source, floor: float, heads: int) -> Spans[Value] | None:
    bias = source.masks[0]
    hiding = hiding_terms(bias)
    if hiding is None:
        return None
    if bias.array is not None or _is_shared(source, heads):
        return _tidied(_of_masks(floor, *source.masks), bias.shape[-1])
    # A bias for each head is added to every score, but a mask within it may be shared.
    term = _source_of((apply(Broadcast(bias.shape), hiding),))
    if not _is_shared(term, heads):
        return None
    spans = _of_masks(floor, *term.masks)
    never = ops.constant(np.zeros((1,) * bias.rank, bool))
    return Spans(term.spread(spans.first), term.spread(spans.end), never)


def _is_shared(source: _Source, heads: int) -> bool:
    return source.matrices == 1 or source.matrices < heads


def _of_masks(floor: float, bias: Value, keep: Value | None = None) -> Spans[Value]:
    """A key is hidden relative to its row, so a row that a finite number fills sees them all."""
    if floor == -math.inf and (known := spans_from_positions(bias, keep)):
        return known
    keys = bias.shape[-1]
    key = ops.cast(ops.iota(keys, -1, bias.rank), dtypes.INT32)
    level = bias if floor == -math.inf else ops.maximum(bias, floor)
    peak = ops.reduce("max", level, [-1])
    hidden = level - ops.where(ops.equal(peak, -math.inf), 0, peak) < -HIDING_GAP
    first = ops.reduce("min", ops.where(hidden, keys, key), [-1])
    end = ops.reduce("max", ops.where(hidden, 0, key + 1), [-1])
    untouched = ~hidden & ops.equal(bias, 0)
    if keep is not None:
        untouched &= keep
    count = ops.reduce("sum", ops.cast(untouched, dtypes.INT32), [-1])
    return Spans(first, end, count >= end - first)


def _tidied(spans: Spans[Value], keys: Dim) -> Spans[Value] | None:
    """Constant spans may show that no row needs the masks, or that they save nothing."""
    first, end, plain = (x.array for x in spans.operands())
    if plain is None:
        return spans
    if plain.all():
        return dataclasses.replace(spans, plain=ops.constant(np.ones((1,) * plain.ndim, bool)))
    whole = first is not None and end is not None and not first.any() and int(end.min()) == keys
    return None if whole and not plain.any() else spans
