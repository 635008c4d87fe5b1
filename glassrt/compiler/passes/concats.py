"""Rewrites concats so that their pieces can be read where they lie."""

from __future__ import annotations

import dataclasses
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import MOST_PIECES, Concat, has_whole_tiles
from glassrt.ir.ops.elementwise import unwidened
from glassrt.ir.ops.quantized import Quantize
from glassrt.ir.ops.views import Reshape, Slice, Transpose, with_dim


def avoid_concats(graph: Graph) -> Graph:
    graph = rewrite(graph, _rejoined_slices, _growing)
    quantizes = any(isinstance(node.op, Quantize) for node in graph.all_nodes())
    return rewrite(graph, _quantized_by_piece) if quantizes else graph


def _rejoined_slices(value: Value, rewriter: Rewriter) -> Value | None:
    """As between blocks that split their tokens into text and image, and join them again."""
    if not isinstance(value.op, Concat) or not all(isinstance(x.op, Slice) for x in value.inputs):
        return None
    axis, first = value.op.axis, value.inputs[0]
    assert isinstance(first.op, Slice)
    start = first.op.starts[axis]
    for piece in value.inputs:
        starts = with_dim(first.op.starts, axis, start)
        if (piece.op, piece.inputs) != (Slice(starts, first.op.steps, piece.shape), first.inputs):
            return None
        start += piece.shape[axis] * first.op.steps[axis]
    return apply(dataclasses.replace(first.op, shape=value.shape), *first.inputs)


def _growing(value: Value, rewriter: Rewriter) -> Value | None:
    """Each layer of a dense block reads all that the last one read, and one piece more.

    It reads them from a few parts. When those get too many, the newest are copied into one.
    """
    if not has_whole_tiles(value):
        return None
    notes: dict[Any, Any] = rewriter.notes
    pieces = [piece for x in value.inputs for piece in notes.get(("pieces", x), [x])]
    starts = (n for n in range(len(pieces) - 1, 1, -1) if ("parts", *pieces[:n]) in notes)
    known = next(starts, 0)
    result, parts = value, list(value.inputs)
    if known:
        parts = [*notes["parts", *pieces[:known]], *pieces[known:]]
        if len(parts) > MOST_PIECES:
            parts = _with_newest_merged(parts)
        result = ops.concat(parts, -1)
    notes["pieces", result] = pieces
    notes["parts", *pieces] = parts if len(parts) <= MOST_PIECES else [result]
    return None if result is value else result


def _with_newest_merged(parts: list[Value]) -> list[Value]:
    """A part is copied again only once those after it are half its size, so seldom."""
    widths = [sym.hint(part.shape[-1]) for part in parts]
    kept = MOST_PIECES - 1
    while kept and widths[kept - 1] <= 2 * sum(widths[kept:]):
        kept -= 1
    return [*parts[:kept], ops.concat(parts[kept:], -1)]


def _quantized_by_piece(value: Value, rewriter: Rewriter) -> Value | None:
    """The kernels that make the pieces can round them too."""
    if not isinstance(value.op, Quantize) or any(x.scalar is None for x in value.inputs[1:]):
        return None
    whole, *parameters = value.inputs
    whole = unwidened(whole)
    if not has_whole_tiles(whole) or len(whole.inputs) > MOST_PIECES:
        return None
    if not all(map(_is_computed_whole, whole.inputs)):
        return None
    wide = (ops.cast(piece, value.inputs[0].dtype) for piece in whole.inputs)
    return ops.concat([apply(value.op, piece, *parameters) for piece in wide], -1)


def _is_computed_whole(x: Value) -> bool:
    while isinstance(x.op, Reshape | Transpose):
        x = x.inputs[0]
    return x.op.role in (Role.POINTWISE, Role.ROW, Role.ANCHOR)
