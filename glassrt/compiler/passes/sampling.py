"""Merges samples that are weighted and summed, and lays images out for sampling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.elementwise import Cast, is_function
from glassrt.ir.ops.reductions import Reduce
from glassrt.ir.ops.sampling import Sample, behind_views, lies_in_planes
from glassrt.ir.ops.views import View
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Shape, Source
from glassrt.symbolic.indexing import Index, ravel

_MOST_POINTS = 256
_LONGEST_CHAIN = 16
# With fewer channels, a pixel is less than a sector and turning the image saves nothing.
_FEWEST_INTERLEAVED = 16


def merge_weighted_samples(graph: Graph) -> Graph:
    """Finds deformable attention as it is spelled with GridSample, through any views."""
    return rewrite(graph, _weighted_sum) if _has_samples(graph) else graph


def interleave_sampled_channels(graph: Graph) -> Graph:
    """Turn an image channels last if each pixel is read several times.

    In planes, every channel costs a warp a load from as many cache lines as its points touch.
    Turned, it costs one more pass, and then the speed no longer depends on where the points lie.
    """
    return rewrite(graph, _interleaved) if _has_samples(graph) else graph


def _has_samples(graph: Graph) -> bool:
    return any(isinstance(node.op, Sample) for node in graph.all_nodes())


@dataclass(frozen=True)
class _Level:
    """A plain sample whose queries are `count` points for each query of the sum."""

    sample: Value
    count: int


def _weighted_sum(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Reduce) or op.kind != "sum" or not dtypes.is_float(value.dtype):
        return None
    (product,) = value.inputs
    length = op.row_length(product)
    if not isinstance(length, int) or length > _MOST_POINTS:
        return None
    if not is_function(product, "mul") or rewriter.uses(product) > 1:
        return None
    for samples, weights in (product.inputs, product.inputs[::-1]):
        found = samples.shape == product.shape and _levels(samples, op.axes, rewriter)
        if found and all(weights.shape[axis] == 1 for axis in found[1][2]):
            return _merged(value, weights, op.axes, *found)
    return None


def _levels(
    samples: Value, summed: Sequence[int], rewriter: Rewriter
) -> tuple[list[_Level], list[list[int]]] | None:
    """What is summed, in order, and the axes that count images, queries and channels."""
    shape = samples.shape
    origin = _any_index(shape)
    choices = [range(sym.hint(d)) if a in summed else [origin[a]] for a, d in enumerate(shape)]
    terms = []
    for index in itertools.product(*choices):
        term = _plain_sample_behind(samples, index, rewriter)
        if term is None:
            return None
        terms.append(term)

    kept = [axis for axis, size in enumerate(shape) if axis not in summed and size != 1]
    first, at = terms[0]
    roles = [
        [axis for axis in kept if sym.symbols_in(origin[axis]) <= sym.symbols_in(at[part])]
        for part in (0, 1, 3)
    ]
    if list(itertools.chain(*sorted(roles))) != kept:
        return None
    image, query, channel = (
        ravel(*zip(*((origin[a], shape[a]) for a in r))) if r else 0 for r in roles
    )
    batch, queries, channels = (sym.product(shape[axis] for axis in axes) for axes in roles)
    levels = []
    for sample, group in itertools.groupby(terms, key=lambda term: term[0]):
        indices = [index for _, index in group]
        count = len(indices)
        if (
            indices != [(image, query * count + point, 0, channel) for point in range(count)]
            or sample.shape != (batch, queries * count, 1, channels)
            or _kind_of(sample) != _kind_of(first)
        ):
            return None
        levels.append(_Level(sample, count))
    return levels, roles


def _kind_of(sample: Value) -> object:
    assert isinstance(sample.op, Sample)
    coordinates = sample.inputs[0]
    return sample.op.interpolation, sample.dtype, coordinates.dtype, coordinates.shape[-1]


def _plain_sample_behind(
    value: Value, index: Index, rewriter: Rewriter
) -> tuple[Value, Index] | None:
    for _ in range(_LONGEST_CHAIN):
        op = value.op
        if rewriter.uses(value) > 1 or not dtypes.is_float(value.dtype):
            return None
        if isinstance(op, Sample):
            weights = behind_views(value.inputs[1], (0,) * 4)[0].array
            unweighted = weights is not None and np.all(weights == 1)
            return (value, index) if unweighted and op.counts == (1,) and op.spaces else None
        if isinstance(op, Concat):
            position = index[op.axis]
            for piece in value.inputs:
                if not sym.provably_le(piece.shape[op.axis], position):
                    break
                position = position - piece.shape[op.axis]
            if not sym.provably_le(position + 1, piece.shape[op.axis]):
                return None
            value, index = piece, ops.with_dim(index, op.axis, position)
        elif isinstance(op, View):
            value, index = value.inputs[0], op.source_index(value.inputs[0], index)
        elif isinstance(op, Cast):
            value = value.inputs[0]
        else:
            return None
    return None


def _merged(
    total: Value,
    weights: Value,
    summed: Sequence[int],
    levels: list[_Level],
    roles: list[list[int]],
) -> Value:
    product, first = total.inputs[0], levels[0].sample
    assert isinstance(first.op, Sample)
    images, queries, channels = (sym.product(product.shape[a] for a in axes) for axes in roles)
    coordinates = _coordinates(levels, images, queries)
    batch, _, heads, points, _ = coordinates.shape

    def by_head(x: Value, *shape: Dim) -> Value:
        return ops.move_axis(ops.reshape(x, (batch, heads, *shape)), 1, 2)

    order = [*roles[0], *roles[1], *summed, *roles[2]]
    order += [axis for axis in range(product.rank) if axis not in order]
    per_point = [1 if axis in roles[2] else size for axis, size in enumerate(product.shape)]
    weights = ops.transpose(ops.broadcast_to(ops.cast(weights, first.dtype), per_point), order)
    sources = [level.sample.inputs[2] for level in levels]
    op = Sample(
        first.op.interpolation,
        tuple(level.count for level in levels),
        tuple(level.sample.op.spaces[0] for level in levels),  # type: ignore[attr-defined]
    )
    found = apply(
        op,
        coordinates,
        by_head(weights, queries, points),
        *(by_head(source, source.shape[1], channels) for source in sources),
    )
    # One transpose and then one reshape, which cancel against those that usually follow.
    blocks = sorted(zip(roles, [(0, 2), (1,), (3,)]))
    turned = ops.transpose(ops.cast(found, total.dtype), [a for _, axes in blocks for a in axes])
    return ops.reshape(turned, total.shape)


def _coordinates(levels: list[_Level], images: Dim, queries: Dim) -> Value:
    """All levels' grids as one operand: if it can be, the very tensor that they were cut from."""
    grids = [level.sample.inputs[0] for level in levels]
    axes, points = grids[0].shape[-1], sum(level.count for level in levels)
    whole = behind_views(grids[0], (0,) * 5)[0]
    for heads in dict.fromkeys([1, *whole.shape]):
        batch = sym.exact_quotient(images, heads)
        if batch is None:
            continue
        shape = (batch, queries, heads, points, axes)
        if whole.size == sym.product(shape) and _are_parts_of(whole, shape, levels):
            return ops.reshape(ops.cast(whole, grids[0].dtype), shape)
    shapes = [(images, queries, 1, level.count, axes) for level in levels]
    return ops.concat(list(map(ops.reshape, grids, shapes)), 3)


def _are_parts_of(whole: Value, shape: Shape, levels: list[_Level]) -> bool:
    first = 0
    for level in levels:
        n, query, head, point, axis = _any_index(ops.with_dim(shape, 3, level.count))
        index = (n * shape[2] + head, query * level.count + point, 0, 0, axis)
        source, at = behind_views(level.sample.inputs[0], index)
        wanted = ravel((n, query, head, first + point, axis), shape)
        if source is not whole or ravel(at, whole.shape) != wanted:
            return False
        first += level.count
    return True


def _any_index(shape: Shape) -> Index:
    return tuple(
        0 if size == 1 else sym.symbol(f"axis{axis}", Source.INDEX, 0, size - 1)
        for axis, size in enumerate(shape)
    )


def _interleaved(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Sample) or sym.hint(value.shape[-1]) < _FEWEST_INTERLEAVED:
        return None
    operands = list(value.inputs)
    for level, image in enumerate(op.images(value.inputs)):
        samples = sym.hint(value.shape[1]) * (op.counts[level] if op.spaces else sum(op.counts))
        if lies_in_planes(image) and 4 * samples >= sym.hint(image.shape[1]):
            stored = behind_views(image, (0,) * 4)[0].dtype
            operands[2 + level] = ops.copy(ops.cast(image, stored))
    return None if all(a is b for a, b in zip(operands, value.inputs)) else apply(op, *operands)
