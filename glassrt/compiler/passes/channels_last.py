"""Moves transposes forward until they cancel, so that data stays in the layout it was made in.

Convolution and pooling are channels last between two transposes. After this pass, so is
everything between them.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.elementwise import Cast, Pointwise
from glassrt.ir.ops.linear import Conv
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.views import Broadcast, Input, Reshape, Transpose, inverse
from glassrt.support import dtypes
from glassrt.symbolic.indexing import matching_runs


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sink, _sink_past_reshape, _group_norm, _shuffle_into_filters)


def _sink(value: Value, rewriter: Rewriter) -> Value | None:
    transposed = [x for x in value.inputs if _innermost_moved(x)]
    if not transposed:
        return None
    lead = max(transposed, key=lambda x: sym.hint(x.size))
    assert isinstance(lead.op, Transpose)
    op = value.op.permuted(lead.op.perm)
    if op is None or not all(_can_follow(x, lead, value) for x in value.inputs):
        return None
    operands = [ops.transpose(x, inverse(lead.op.perm)) for x in value.inputs]
    return ops.transpose(apply(op, *operands), lead.op.perm)


def _sink_past_reshape(value: Value, rewriter: Rewriter) -> Value | None:
    """For a reshape that regroups only axes which were neighbours before the transpose."""
    if not isinstance(value.op, Reshape) or not _innermost_moved(value.inputs[0]):
        return None
    (turned,) = value.inputs
    assert isinstance(turned.op, Transpose)
    (x,) = turned.inputs
    runs = []
    for before, after in matching_runs(turned.shape, value.shape):
        sources = [axis for axis in turned.op.perm[before] if x.shape[axis] != 1]
        sources = sources or [turned.op.perm[before.start]]
        between = range(sources[0], sources[-1] + 1)
        if len(sources) > 1 and sources != [axis for axis in between if x.shape[axis] != 1]:
            return None
        runs.append((sources[0], range(value.rank)[after]))
    order = [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes]
    order = [*range(len(order), value.rank), *order]  # trailing axes of size 1
    reshaped = apply(Reshape(tuple(value.shape[axis] for axis in order)), x)
    return ops.transpose(reshaped, inverse(order))


def _shuffle_into_filters(value: Value, rewriter: Rewriter) -> Value | None:
    """A pixel shuffle reorders the channels of a convolution, whose filters can have that order."""
    if not _innermost_moved(value) or not isinstance(value.inputs[0].op, Reshape):
        return None
    assert isinstance(value.op, Transpose)
    (split,) = value.inputs
    (image,) = split.inputs
    first, perm = image.rank - 1, value.op.perm
    if split.shape[:first] != image.shape[:first] or perm[-1] < first:
        return None
    pieces, order = split.shape[first:], [axis - first for axis in perm if axis >= first]

    def reordered(x: Value, axis: int) -> Value:
        parts = ops.reshape(ops.move_axis(x, axis, 0), (*pieces, -1))
        moved = ops.transpose(parts, (*order, len(order)))
        return ops.move_axis(ops.reshape(moved, ops.move_axis(x, axis, 0).shape), 0, axis)

    def made_in_order(x: Value) -> Value | None:
        if x.array is not None:
            return x if x.shape[-1] == 1 else reordered(x, -1)
        if rewriter.uses(x) > 1:
            return None
        if isinstance(x.op, Conv) and x.op.groups == 1 and x.inputs[1].array is not None:
            # Filler is known by the filters' order.
            return None if x.op.filler else apply(x.op, x.inputs[0], reordered(x.inputs[1], 0))
        if not isinstance(x.op, Pointwise) or any(y.array is None for y in x.inputs[1:]):
            return None
        operands = [y for operand in x.inputs if (y := made_in_order(operand)) is not None]
        return apply(x.op, *operands) if len(operands) == len(x.inputs) else None

    made = made_in_order(image) if rewriter.uses(split) == 1 and image.size != 0 else None
    if made is None:
        return None
    made = ops.reshape(made, (*image.shape[:first], *(pieces[piece] for piece in order)))
    return ops.transpose(made, [a if a < first else first + order.index(a - first) for a in perm])


def _innermost_moved(x: Value) -> bool:
    return isinstance(x.op, Transpose) and x.op.perm[-1] != x.rank - 1


def _can_follow(x: Value, lead: Value, reader: Value) -> bool:
    """False for an equally large operand in another layout: one of the two must be turned."""
    if x.op == lead.op or x.array is not None or isinstance(x.op, Input | Broadcast):
        return True
    return isinstance(reader.op, Concat) or sym.hint(x.size) < sym.hint(lead.size)


def _group_norm(value: Value, rewriter: Rewriter) -> Value | None:
    """PyTorch's spelling: reshape to [N, groups, -1], normalize, scale and shift, reshape back."""
    if not isinstance(value.op, Reshape):
        return None
    normal, after = _before_per_group_steps(value.inputs[0])
    if not isinstance(normal.op, Normalize) or normal.op.axes != (2,) or not normal.op.center:
        return None
    (rows,) = normal.inputs
    source = rows.inputs[0] if isinstance(rows.op, Cast) else rows
    if rows.rank != 3 or not isinstance(source.op, Reshape) or rows.dtype in dtypes.HALVES:
        return None
    (image,) = source.inputs
    if image.op != Transpose((0, image.rank - 1, *range(1, image.rank - 1))):
        return None
    (pixels,) = image.inputs
    batch, groups, _ = rows.shape
    width = sym.exact_quotient(pixels.shape[-1], groups)
    if width is None or pixels.shape[0] != batch:
        return None
    shape = (batch, sym.product(pixels.shape[1:-1]), groups, width)
    x = ops.normalize(ops.reshape(ops.cast(pixels, rows.dtype), shape), [1, 3], normal.op.epsilon)
    for step in after:
        x = apply(step.op, x, *(ops.unsqueeze(parameter, 0) for parameter in step.inputs[1:]))
    return ops.reshape(ops.move_axis(ops.reshape(x, pixels.shape), -1, 1), value.shape)


def _before_per_group_steps(value: Value) -> tuple[Value, list[Value]]:
    """Go back over casts, and arithmetic with constants of shape [1, groups, 1]."""
    steps: list[Value] = []
    while isinstance(value.op, Pointwise) and value.inputs[0].shape == value.shape:
        if any(x.array is None or x.shape[::2] != (1, 1) for x in value.inputs[1:]):
            break
        steps.append(value)
        value = value.inputs[0]
    return value, steps[::-1]
