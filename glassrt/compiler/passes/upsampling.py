"""Convolves an image before it is upsampled, with one filter for each phase of the result.

After a nearest-neighbour upsampling, neighbouring taps read the same pixel, so their weights can be
added up. A 3x3 filter after a doubling becomes four 2x2 filters, with 4/9 of the work.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import on_device
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, Conv
from glassrt.ir.ops.views import View
from glassrt.support import dtypes
from glassrt.support.slabs import any_in
from glassrt.symbolic import Dim, Shape, Source

_LARGEST_WEIGHT = 4096  # so that a sum of eight fits FP16
_FEWEST_CHANNELS = 16  # below that, memory takes the time


class _Phases(NamedTuple):
    blocks: Value  # [batch, *blocks, *phases, filters]
    starts: list[Dim]  # of the image, on each axis

    def image(self, shape: Shape) -> Value:
        rank = len(self.starts)
        batch, *sizes, filters = self.blocks.shape
        pairs = [axis for n in range(1, rank + 1) for axis in (n, n + rank)]
        whole = (batch, *map(operator.mul, sizes[:rank], sizes[rank:]), filters)
        result = ops.reshape(ops.transpose(self.blocks, (0, *pairs, -1)), whole)
        for axis, start in enumerate(self.starts, 1):
            result = ops.slice_axis(result, axis, start, shape[axis])
        return result


def convolve_before_upsampling(graph: Graph) -> Graph:
    return rewrite(graph, _by_phases, _bias_by_phases)


def _by_phases(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.op
    if not isinstance(op, Conv) or op.groups != 1 or op.has_filler or on_device(*value.shape):
        return None
    x, w = value.inputs
    if set(op.strides + op.dilations) != {1} or w.array is None or w.dtype not in TENSOR_CORE_TYPES:
        return None
    if sym.hint(w.shape[-1]) < _FEWEST_CHANNELS or sym.symbols_in(*op.before, *op.after):
        return None
    factors = tuple(2 if _is_doubled(x, axis) else 1 for axis in range(1, x.rank - 1))
    if 2 not in factors or min(sym.fixed(op.before + op.after)) < 0:
        return None
    widths = sym.fixed(w.shape[1:-1])
    if any(factor > 1 and (width == 1 or width % 2 == 0) for factor, width in zip(factors, widths)):
        return None
    if any_in(w.array, lambda part: ~(abs(part) < _LARGEST_WEIGHT)):
        return None

    # The first block of phases begins `start` pixels before the result.
    before = tuple(sym.ceildiv(pad, factor) for pad, factor in zip(op.before, factors))
    starts = [n * factor - pad for n, factor, pad in zip(before, factors, op.before)]
    after = tuple(sym.ceildiv(pad, factor) for pad, factor in zip(op.after, factors))
    for axis, factor in enumerate(factors, 1):
        x = ops.slice_axis(x, axis, 0, sym.floordiv(x.shape[axis], factor), factor)
    blocks = apply(Conv(op.strides, op.dilations, before, after), x, _phase_filters(w, factors))
    phases = _Phases(ops.reshape(blocks, (*blocks.shape[:-1], *factors, w.shape[0])), starts)
    result = phases.image(value.shape)
    rewriter.notes[result] = phases
    return result


def _bias_by_phases(value: Value, rewriter: Rewriter) -> Value | None:
    """The convolution's own kernel adds it, so that the result is rounded only once."""
    if not is_function(value, "add"):
        return None
    x, bias = value.inputs
    phases = rewriter.notes.get(x)
    if not isinstance(phases, _Phases) or rewriter.uses(x) > 1 or x.shape != value.shape:
        return None
    if bias.array is None or set(bias.shape[:-1]) - {1}:
        return None
    result = phases._replace(blocks=phases.blocks + ops.reshape(bias, [-1])).image(value.shape)
    # Tensor cores load a cropped image more slowly than a copy of it.
    readers = rewriter.graph.users[rewriter.old.output]
    return ops.copy(result) if any(isinstance(n.op, Conv | Concat) for n in readers) else result


def _is_doubled(x: Value, axis: int) -> bool:
    """Whether views make each two neighbours along the axis the same element."""
    if (half := sym.exact_quotient(x.shape[axis], 2)) is None:
        return False
    sizes = (*ops.with_dim(x.shape, axis, half), 2)
    *at, phase = (sym.symbol(f"at{n}", Source.INDEX, 0, size - 1) for n, size in enumerate(sizes))
    index = ops.with_dim(at, axis, 2 * at[axis] + phase)
    while isinstance(x.op, View):
        index, x = x.op.source_index(x.inputs[0], index), x.inputs[0]
    return sym.symbols_in(phase).isdisjoint(sym.symbols_in(*index))


def _phase_filters(w: Value, factors: tuple[int, ...]) -> Value:
    """[filters, *kernel, C] becomes [phases * filters, *taps, C]."""
    sums = ops.cast(w, dtypes.FLOAT32)
    for axis in reversed(range(1, w.rank - 1)):
        if factors[axis - 1] == 1:
            continue
        taps = [ops.slice_axis(sums, axis, n, 1) for n in range(sym.hint(w.shape[axis]))]
        phases = []
        for phase in range(2):
            runs = (taps[max(0, n) : n + 2] for n in range(-phase, len(taps), 2))
            phases.append(ops.concat([functools.reduce(operator.add, run) for run in runs], axis))
        sums = ops.concat(phases, 0)
    return ops.cast(sums, w.dtype)
