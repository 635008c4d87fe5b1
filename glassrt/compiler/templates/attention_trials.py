"""The spans that an attention's candidates are timed on."""

from __future__ import annotations

import math

import numpy as np

from glassrt.compiler.codegen.template import Sizes, size_at
from glassrt.compiler.fusion import Group
from glassrt.compiler.templates.attention_tactics import FEW_KEYS
from glassrt.ir import Role, Value
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.attention import Attention, Spans
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.quantized import Quantize
from glassrt.support import dtypes

_STEPS_OF_NOISE = 100  # that its whole range takes


def waits_for_spans(group: Group) -> bool:
    """Whether an earlier kernel computes them, from masks that this one has too."""
    assert isinstance(group.root.op, Attention)
    first = _stored_spans(group).first
    return group.root.op.has_masks and first is not None and first.array is None


def realistic_spans(group: Group, sizes: Sizes) -> dict[Value, np.ndarray]:
    """The masks are noise, so candidates agree only if all rows are plain, or none is."""
    assert isinstance(group.root.op, Attention)
    if not group.root.op.has_spans:
        return {}
    constants = (x for x in group.reads if x.dtype in (dtypes.INT32, dtypes.INT64))
    contents = {x: x.array for x in constants if x.array is not None}
    spans, keys = _stored_spans(group), size_at(group.root.inputs[1].shape[-2], sizes)
    # Among few keys, some candidates ignore the spans.
    skips = keys > FEW_KEYS or not waits_for_spans(group)

    def fill(x: Value, column: np.ndarray | int) -> None:
        shape = [size_at(dim, sizes) for dim in x.shape]
        contents[x] = np.broadcast_to(column, shape).astype(x.dtype, order="C")

    if spans.end is None:  # then the kernel computes it, perhaps from each sequence's length
        for x in lengths_behind_spans(group):
            is_past = is_function(x, "maximum")  # max(0, length - queries)
            fill(x, keys - (size_at(group.root.inputs[0].shape[-2], sizes) if is_past else 1))
    if spans.first is not None and spans.first.array is None:
        fill(spans.first, 0)
    if spans.end is not None and spans.end.array is None:
        rows = size_at(spans.end.shape[-2], sizes)
        causal = np.arange(keys - rows, keys).clip(0)[:, None] + 1
        fill(spans.end, causal if skips else keys)
    if spans.plain is not None:
        known = spans.plain.array
        fill(spans.plain, skips and (known is None or bool(known.mean() >= 0.5)))
    return contents


def realistic_scales(group: Group, sizes: Sizes) -> dict[Value, np.ndarray]:
    """For a result in 8 bits. A mean of noise is tiny, and would round to its last bit or to 0."""
    gain = _STEPS_OF_NOISE * math.sqrt(max(1, size_at(group.root.inputs[1].shape[-2], sizes)))
    contents = {}
    for value in group.members:
        if isinstance(op := value.op, Quantize) and (scale := value.inputs[1]).array is not None:
            contents[scale] = np.full_like(scale.array, gain if op.inverse else 1 / gain)
    return contents


def lengths_behind_spans(group: Group) -> list[Value]:
    assert isinstance(group.root.op, Attention)
    spans = group.root.op.masks(group.root.inputs).spans
    nodes = ancestors([spans.end] if spans else [], stop=lambda node: node.output in group.reads)
    operands = {x for node in nodes for x in node.inputs}
    return [x for x in group.reads if x in operands and x.array is None and x.dtype.kind == "i"]


def _stored_spans(group: Group) -> Spans[Value | None]:
    def stored(x: Value) -> Value | None:
        while x not in group.reads and x.op.role is Role.VIEW:
            x = x.inputs[0]
        return x if x in group.reads else None

    assert isinstance(group.root.op, Attention)
    spans = group.root.op.masks(group.root.inputs).spans
    return Spans(*map(stored, spans.operands())) if spans else Spans(None, None, None)
