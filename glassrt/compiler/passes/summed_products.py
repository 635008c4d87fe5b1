"""Makes one product of two that are added, as where a residual block's shortcut is a convolution.

x W + y V is [x, y] [W; V]. The product reads both pieces where they lie, and the first of the two
results is neither stored nor loaded again.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.elementwise import is_function
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, Conv, MatMul
from glassrt.ir.ops.views import Slice, Transpose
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

    def rows(self) -> Value:
        x = self.product.inputs[0]
        if not self.is_strided:
            return x
        shape = *self.product.shape[:-1], x.shape[-1]
        return ops.copy(apply(Slice((0,) * x.rank, (1, *self.strides, 1), shape), x))


def merge_summed_products(graph: Graph, precisions: Precisions) -> Graph:
    return rewrite(graph, functools.partial(_merge, precisions=precisions))


def _merge(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    if not is_function(value, "add") or sym.hint(value.size) < _LEAST_RESULTS:
        return None
    terms = [term for x in value.inputs if (term := _term(x, rewriter))]
    if len(terms) < 2 or len({_kind(term.product, precisions) for term in terms}) > 1:
        return None
    # The pixels that a stride picks are copied first, which must move less than is saved.
    copied = sum(sym.hint(term.product.inputs[0].shape[-1]) for term in terms if term.is_strided)
    if copied >= sym.hint(value.shape[-1]):
        return None
    op = terms[0].product.op
    if isinstance(op, Conv):
        op = _plain((1,) * len(op.strides))
    rows = ops.concat([term.rows() for term in terms], -1)
    product = apply(op, rows, ops.concat([term.product.inputs[1] for term in terms], -1))
    biases = [term.bias for term in terms if term.bias is not None]
    return product + functools.reduce(operator.add, biases) if biases else product


def _term(value: Value, rewriter: Rewriter) -> _Term | None:
    term = _Term(value, None)
    if is_function(value, "add") and value.inputs[1].array is not None:
        term = _Term(*value.inputs)
    product, op = term.product, term.product.op
    if not isinstance(op, Conv | MatMul) or product.shape != value.shape:
        return None
    x, w = product.inputs
    if w.array is None or any(rewriter.uses(each) > 1 for each in (value, product, w)):
        return None
    if isinstance(op, Conv):
        plain = op == _plain(op.strides) and set(w.shape[1:-1]) == {1}
    else:
        plain = w.rank == 2
    in_rows = not isinstance(x.op, Transpose | Concat)
    whole = x.dtype in TENSOR_CORE_TYPES and sym.modulo(x.shape[-1], _WHOLE_STEP) == 0
    return term if plain and in_rows and whole and x.dtype == value.dtype else None


def _plain(strides: tuple[int, ...]) -> Conv:
    zeros, ones = (0,) * len(strides), (1,) * len(strides)
    return Conv(strides, ones, zeros, zeros)


def _kind(product: Value, precisions: Precisions) -> object:
    """What two products must have in common."""
    op = Conv if isinstance(product.op, Conv) else product.op
    return op, product.type, precisions.of(product.node.origins or ())
