"""Attention by cuDNN, where it has no mask or a purely causal one."""

from __future__ import annotations

from functools import partial

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.libraries.layouts import Layouts, Strided
from glassrt.compiler.templates.libraries.source import LibrarySource, Tensors
from glassrt.ir import Role, Value
from glassrt.ir.apply import evaluate_op
from glassrt.ir.graph import ancestors
from glassrt.plan.library_calls import AttentionCall, LibraryCall
from glassrt.support import dtypes
from glassrt.symbolic.indexing import Index, unravel


class CudnnAttention(LibrarySource):
    """Its result has 16 bits, so it serves only groups that store that as it is.

    That needs no watch for an overflow, since it is a weighted mean of values of the same type.
    """

    template: AttentionTemplate
    call_type = AttentionCall
    algorithms = 1

    def call_at(self, layouts: Layouts) -> tuple[LibraryCall, Tensors] | None:
        op, dtype = self.template.op, self.template.score_type
        if dtype not in dtypes.HALVES or op.softcap or op.has_sinks or op.scale <= 0:
            return None
        if not (self._is_causal(layouts) if op.has_spans else not op.has_masks):
            return None
        batch = layouts.fixed(self.group.root.inputs[0].shape[:-2])
        for split in range(len(batch) + 1):  # into the library's batch and its heads
            batches, heads = sym.fixed((sym.product(batch[:split]), sym.product(batch[split:])))
            tensors = self._tensors(layouts, batches, heads)
            if tensors and layouts.dtype_of(tensors[-1]) == dtype:
                return AttentionCall(float(op.scale), op.has_spans), tuple(tensors)
        return None

    def _tensors(self, layouts: Layouts, batches: int, heads: int) -> list[Strided]:
        node, sharing = self.group.root, self.template.sharing
        q, k, v = node.inputs[:3]
        if heads % sharing:
            return []

        def position(step: int, at: Index) -> Index:
            return (*unravel(at[0] * heads + at[1] * step, layouts.fixed(q.shape[:-2])), *at[2:])

        def operand(x: Value, step: int) -> Strided | None:
            shape = (batches, heads // step, *x.shape[-2:])
            return layouts.of_operand(lambda reader, at: reader.read(x, position(step, at)), shape)

        shape = (batches, heads, *node.output.shape[-2:])
        ending = layouts.of_epilogue(partial(position, 1), shape)
        found = [operand(q, 1), operand(k, sharing), operand(v, sharing)]
        if ending is None or ending[1] or not all(found):
            return []
        tensors = [_without_zero_strides(x) for x in (*filter(None, found), ending[0])]
        return tensors if all(all(x.strides) for x in tensors) else []

    def _is_causal(self, layouts: Layouts) -> bool:
        """Whether each query sees the keys up to its own, whatever the inputs are."""
        node = self.group.root
        spans = self.template.op.masks(node.inputs).spans
        assert spans is not None
        queries, keys = layouts.fixed([x.shape[-2] for x in node.inputs[:2]])
        wanted = {spans.first: 0, spans.end: np.arange(1, keys + 1)[:, None]}
        if self.template.op.has_masks:
            wanted[spans.plain] = True
        steps = ancestors(list(wanted))
        if queries != keys or any(not x.op.foldable or x.op.role is Role.ROW for x in steps):
            return False
        if any(not step.symbols <= layouts.values.keys() for step in steps):
            return False
        known: dict[Value, np.ndarray] = {}
        for step in steps:
            op = step.op.map_attributes(sym.Expr, lambda dim: layouts.fixed([dim])[0])
            operands = [known[x] for x in step.inputs]
            known[step.output] = evaluate_op(op, operands, [step.output.dtype])[0]
        return all((known[x] == expected).all() for x, expected in wanted.items())


def _without_zero_strides(x: Strided) -> Strided:
    """On axes of size 1, where they mean nothing."""
    extent = max(size * stride for size, stride in zip(x.shape, x.strides))
    strides = tuple(extent if size == 1 else step for size, step in zip(x.shape, x.strides))
    return Strided(x.value, x.offset, x.shape, strides)
