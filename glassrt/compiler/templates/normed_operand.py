"""A matmul of few rows that also does the work of the norm before it, which saves that launch.

Each program sums the statistics of its row first. The matmul's own template then reads its operand
through the norm's index forms, so this serves plain and packed weights alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import KernelWriter
from glassrt.compiler.fusion import Group, Kind
from glassrt.compiler.fusion.group import LONGEST_RESIDENT_ROW
from glassrt.compiler.templates import template_for
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.ir import Role, Value
from glassrt.ir.ops.elementwise import Pointwise
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.views import View
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Source
from glassrt.symbolic.indexing import Index, Within

NORMED_LABEL = ", with the norm"
_MOST_TENSORS = 3  # that the norm reads, constants apart: every program reads them again

Term = Callable[[Dim], Element]  # of a column


@dataclass(frozen=True)
class NormedTactic(Tactic):
    product: Tactic

    def __str__(self) -> str:
        return f"{self.product}{NORMED_LABEL}"


def lone_norm(group: Group) -> Value | None:
    """The Normalize of a group that is one norm along its last axis, and stores only the result."""
    if group.kind is not Kind.ROWS or group.takes_slices or len(group.stores) != 1:
        return None
    norm, *others = (node.output for node in group.nodes if node.op.role is Role.ROW)
    if others or not isinstance(norm.op, Normalize) or norm.op.axes != (norm.rank - 1,):
        return None
    short = isinstance(norm.shape[-1], int) and 1 < norm.shape[-1] <= LONGEST_RESIDENT_ROW
    cheap = sum(x.array is None for x in group.reads) <= _MOST_TENSORS
    return norm if short and cheap and norm.dtype != dtypes.FLOAT64 else None


class NormedOperandTemplate(Template):
    can_be_sliced = True

    def __init__(self, matmul: ContractionTemplate, group: Group, path: list[Value]) -> None:
        """`path` leads from the matmul's left operand back to the Normalize."""
        super().__init__(group, matmul.precision, matmul.hardware)
        self.name, self._matmul, self._path = matmul.name, matmul, path
        self._inlining = template_for(group, matmul.precision, matmul.hardware)

    @classmethod
    def of(cls, matmul: Template, norm_group: Group) -> Self | None:
        """If the matmul reads the norm's result only as the rows of its left operand."""
        norm, own = lone_norm(norm_group), matmul.group
        if (
            norm is None
            or not isinstance(matmul, ContractionTemplate)
            or type(matmul.op) is not MatMul
        ):
            return None
        group = own.computing(norm_group)
        path = _path_to(norm, group)
        if path is None or matmul.sizes.batch != 1 or matmul.sizes.k != norm.shape[-1]:
            return None
        template = cls(matmul, group, path)
        return template if template._keeps_rows() else None

    @property
    def product(self) -> ContractionTemplate:
        """The matmul's template, for the group that includes the norm."""
        assert isinstance(self._inlining, ContractionTemplate)
        return self._inlining

    def takes(self, tactic: Tactic, sizes: Sizes) -> bool:
        """A tile's rows would each need statistics, so tiles serve a single row only.

        Those over plain weights would also lose their direct copies of the operand.
        """
        if isinstance(tactic, ContractionTactic) and isinstance(self._matmul, PackedMatmulTemplate):
            return size_at(self._matmul.sizes.m, sizes) == 1
        return isinstance(tactic, VectorTactic) or tactic.takes_norms

    def tactics(self, sizes: Sizes) -> list[NormedTactic]:
        suitable = (x for x in self._matmul.tactics(sizes) if self.takes(x, sizes))
        return [NormedTactic(x, warps=x.warps, stages=x.stages) for x in suitable]

    def trial_contents(self, sizes: Sizes) -> dict[Value, np.ndarray]:
        return self._matmul.trial_contents(sizes)

    def write(self, kernel: TritonWriter, tactic: Any) -> None:
        if isinstance(tactic.product, VectorTactic):
            kernel.begin_vector = lambda row: self._inline_norm(kernel, row)
        else:
            kernel.guard.append(1 - sym.upper_bound(self._matmul.sizes.m))
            self._inline_norm(kernel, 0)
        self._inlining.write(kernel, tactic.product)

    def inline_norm(
        self, kernel: KernelWriter, row: Dim, mean_of: Callable[[Term], Element], rsqrt: str
    ) -> None:
        """`mean_of` averages a term over the columns of the row."""
        norm, wide, mean = self._path[-1], dtypes.FLOAT32, None
        op, (x,) = norm.op, norm.inputs
        assert isinstance(op, Normalize)

        def centered(index: Index, *when: Within) -> Element:
            element = kernel.call("convert", wide, kernel.read(x, index, *when))
            return element if mean is None else kernel.call("sub", wide, element, mean)

        def term(column: Dim) -> Element:
            inside = Within(row, 0, self._matmul.sizes.m), Within(column, 0, norm.shape[-1])
            return kernel.masked(centered(self._index_in_norm(row, column), *inside), 0, *inside)

        if op.center:
            mean = mean_of(term)
        variance = mean_of(lambda column: kernel.call("mul", wide, term(column), term(column)))
        epsilon = kernel.literal(op.epsilon, wide)
        gain = kernel.compute(rsqrt + "({0} + {1})", wide, variance, epsilon)
        kernel.inlined[norm] = lambda index: kernel.call("mul", wide, centered(index), gain)

    def _inline_norm(self, kernel: TritonWriter, row: Dim) -> None:
        wide, length = dtypes.FLOAT32, sym.hint(self._path[-1].shape[-1])
        width = power_of_two_above(length)
        column = kernel.tile("norm_column", 0, width, length, axis=1)

        def mean_of(term: Term) -> Element:
            tile = kernel.filled(term(column), 1, width)
            return kernel.compute(f"tl.sum({tile}) / {length}", wide)

        self.inline_norm(kernel, row, mean_of, "tl.rsqrt")

    def _index_in_norm(self, row: Dim, column: Dim) -> Index:
        matmul = self._matmul
        index = matmul.op.result_index(matmul.a, matmul.b, (0, row, column))
        for value in self._path:
            if isinstance(value.op, View):
                index = value.op.source_index(value.inputs[0], index)
        return index

    def _keeps_rows(self) -> bool:
        """Whether each row of the operand is one row of the norm, in order."""
        row = sym.symbol("row", Source.INDEX, 0, self._matmul.sizes.m - 1)
        column = sym.symbol("column", Source.INDEX, 0, self._matmul.sizes.k - 1)
        *rows, last = self._index_in_norm(row, column)
        return last == column and sym.symbols_in(column).isdisjoint(sym.symbols_in(*rows))


def _path_to(norm: Value, group: Group) -> list[Value] | None:
    """If a single chain of views and pointwise ops reads the norm, and ends in the left operand."""
    path = [norm]
    while len(readers := [node for node in group.nodes if path[0] in node.inputs]) == 1:
        (reader,) = readers
        if reader is group.root:
            return path if path[0] is not reader.inputs[1] else None
        in_step = isinstance(reader.op, Pointwise) and reader.output.shape == path[0].shape
        if not (in_step or isinstance(reader.op, View)):
            break
        path.insert(0, reader.output)
    return None
