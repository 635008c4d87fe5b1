"""Makes one product of two that are added, as where a residual block's shortcut is a convolution.

x W + y V is [x, y] [W; V]. The product reads both pieces where they lie, and the first of the two
results is neither rounded, stored nor loaded again.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Role, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import MOST_PIECES, WHOLE_TILE, Concat, has_whole_tiles
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import FEW_FILTERS, TENSOR_CORE_TYPES, Conv, MatMul
from glassrt.ir.ops.shortcut import ConvWithShortcut
from glassrt.ir.ops.views import Reshape, Slice
from glassrt.plan.precisions import Precisions

_LEAST_RESULTS = 1 << 20  # fewer stay in L2, and their two kernels can run side by side
_WHOLE_STEP = 64  # channels, of which tensor cores take this many at a time


class _Term(NamedTuple):
    product: Value
    bias: Value | None

    @property
    def strides(self) -> tuple[int, ...]:
        return self.product.op.strides if isinstance(self.product.op, Conv) else ()

    @property
    def is_strided(self) -> bool:
        return any(stride != 1 for stride in self.strides)

    @property
    def has_window(self) -> bool:
        return any(size != 1 for size in self.product.inputs[1].shape[1:-1])

    @property
    def sources(self) -> tuple[Value, ...]:
        x = self.product.inputs[0]
        return x.inputs if has_whole_tiles(x) and not (self.has_window or self.is_strided) else (x,)

    def pieces(self) -> tuple[Value, ...]:
        if not self.is_strided:
            return self.sources
        (x,) = self.sources
        shape = *self.product.shape[:-1], x.shape[-1]
        return (ops.copy(apply(Slice((0,) * x.rank, (1, *self.strides, 1), shape), x)),)


def merge_summed_products(graph: Graph, precisions: Precisions) -> Graph:
    return rewrite(graph, functools.partial(_merge, precisions=precisions))


def _merge(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    if not is_function(value, "add"):
        return None
    terms = [term for x in value.inputs if (term := _term(x, rewriter))]
    if len(terms) < 2 or len({_kind(term.product, precisions) for term in terms}) > 1:
        return None
    first, second = terms = sorted(terms, key=lambda term: not term.has_window)
    if second.has_window or not _pays(terms, value):
        return None
    op, (w, v) = first.product.op, (term.product.inputs[1] for term in terms)
    if isinstance(op, Conv) and first.has_window:
        *window, channels = sym.fixed(w.shape[1:])
        op = ConvWithShortcut(
            op.strides, op.dilations, op.before, op.after, window=tuple(window), channels=channels
        )
        w, v = (ops.reshape(each, (each.shape[0], -1)) for each in (w, v))
    elif isinstance(op, Conv):
        op = _plain((1,) * len(op.strides))
    rows = ops.concat([*first.pieces(), *second.pieces()], -1)
    product = apply(op, rows, ops.concat([w, v], -1))
    biases = [term.bias for term in terms if term.bias is not None]
    return product + functools.reduce(operator.add, biases) if biases else product


def _pays(terms: list[_Term], total: Value) -> bool:
    windowed, filters = terms[0].has_window, sym.hint(total.shape[-1])
    widths = [x.shape[-1] for term in terms for x in term.sources]
    unit = WHOLE_TILE if windowed else _WHOLE_STEP
    if len(widths) > MOST_PIECES or any(sym.modulo(width, unit) != 0 for width in widths):
        return False
    if windowed and filters <= FEW_FILTERS:  # stacks of planes take no shortcut
        return False
    # The pixels that a stride picks are copied first, which must move less than is saved.
    copied = sum(sym.hint(term.sources[0].shape[-1]) for term in terms if term.is_strided)
    if windowed and not copied:
        return True  # a shortcut adds little to a window's long sum
    return sym.hint(total.size) >= _LEAST_RESULTS and copied < filters


def _term(value: Value, rewriter: Rewriter) -> _Term | None:
    term = _Term(value, None)
    if is_function(value, "add") and value.inputs[1].array is not None:
        term = _Term(*value.inputs)
    product, op = term.product, term.product.op
    if type(op) not in (Conv, MatMul) or product.shape != value.shape:
        return None
    x, w = product.inputs
    if w.array is None or any(rewriter.uses(each) > 1 for each in (value, product, w)):
        return None
    if not isinstance(op, Conv):
        plain = w.rank == 2
    elif term.has_window:
        plain = not term.is_strided and _keeps_image(op, product)
    else:
        plain = op == _plain(op.strides)
    multiplied = x.dtype in TENSOR_CORE_TYPES and x.dtype == value.dtype
    return term if plain and multiplied and all(map(_lies_in_rows, term.sources)) else None


def _lies_in_rows(x: Value) -> bool:
    """Any other piece would slow the loads of the whole product."""
    while isinstance(x.op, Reshape):
        x = x.inputs[0]
    return x.op.role is not Role.VIEW and not isinstance(x.op, Concat)


def _keeps_image(op: Conv, product: Value) -> bool:
    """Whether each window lies around the pixel that it makes."""
    pads = op.before + op.after
    if op.groups != 1 or op.has_filler or sym.symbols_in(*pads) or min(sym.fixed(pads)) < 0:
        return False
    return product.shape[:-1] == product.inputs[0].shape[:-1]


def _plain(strides: tuple[int, ...]) -> Conv:
    zeros, ones = (0,) * len(strides), (1,) * len(strides)
    return Conv(strides, ones, zeros, zeros)


def _kind(product: Value, precisions: Precisions) -> object:
    """What two products must have in common."""
    op = Conv if isinstance(product.op, Conv) else product.op
    return op, product.type, precisions.of(product.node.origins or ())
