"""A short matmul of many rows that also does the layer norm or the RMS norm before it.

The kernel that gains from it is Hopper's. If later steps read the norm's result too, as a residual
does, the matmul stores that for them.
"""

from __future__ import annotations

import dataclasses
import itertools
from functools import cached_property
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Matrix, operand_matrix
from glassrt.compiler.codegen.template import Sizes, Template, power_of_two_above
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import KernelWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.narrowing import narrowings_of
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate, NormedTactic
from glassrt.ir import Value
from glassrt.ir.ops.elementwise import before_float_casts, is_function, unwidened
from glassrt.ir.ops.views import Reshape
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, project

_LONGEST_ROW = 1536  # of which a thread holds an eighth


class NormedTilesTemplate(NormedOperandTemplate):
    can_be_sliced = False
    kept: Value | None = None  # the norm's result, if the matmul stores it

    @classmethod
    def serving(
        cls, matmul: Template, norm_group: Group, keeps_result: bool
    ) -> NormedTilesTemplate | None:
        template = cls.of(matmul, norm_group)
        if template is None or type(matmul) is not ContractionTemplate:
            return None
        if keeps_result:
            (template.kept,) = norm_group.stores
            stores = [*template.group.stores, template.kept]
            template.group = dataclasses.replace(template.group, stores=stores)
        return template if template._is_plain() else None

    @property
    def norm(self) -> Value:
        return self._path[-1]

    @cached_property
    def rows(self) -> Matrix | None:
        """The norm's operand, if TMA can load it as the tensor cores take it."""

        def read(reader: Any, row: Dim, column: Dim) -> Element:
            return reader.read(self.norm.inputs[0], self._index_in_norm(row, column))

        p = self.product.sizes
        return operand_matrix(self.group, self.precision, read, p.m, p.k)

    def gain_and_bias(self, kernel: KernelWriter, column: Dim) -> dict[str, Element]:
        found = {
            "gain": kernel.literal(1, dtypes.FLOAT32),
            "bias": kernel.literal(0, dtypes.FLOAT32),
        }
        for name, x in (self._constants or {}).items():
            found[name] = kernel.read(x, project((*[0] * (self.norm.rank - 1), column), x.shape))
        return found

    def tactics(self, sizes: Sizes) -> list[NormedTactic]:
        """One that compiles quickly, for the others to be held against."""
        return [NormedTactic(ContractionTactic(16, 32, 32, warps=8), warps=8)]

    def write(self, kernel: TritonWriter, tactic: Any) -> None:
        def begin(row: Dim) -> None:
            self._inline_norm(kernel, row, tactic.product.m)
            if self.kept is not None:
                p = self.product.sizes
                width = power_of_two_above(sym.hint(p.k))
                column = kernel.tile("kept_column", 0, width, p.k, axis=1)
                index, inside = self._index_in_norm(row, column), Within(row, 0, p.m)
                element = kernel.read(self.kept, index, inside, Within(column, 0, p.k))
                kernel.store(self.kept, index, element, row, column)

        kernel.begin_vector = begin
        self.product.write(kernel, tactic.product)

    @cached_property
    def _constants(self) -> dict[str, Value] | None:
        """None unless all that follows the norm is a gain and a bias for each column."""
        found: dict[str, Value] = {}
        for before, value in itertools.pairwise(reversed(self._path)):
            if isinstance(value.op, Reshape) or before_float_casts(value) is not value:
                continue
            name, other = "gain" if is_function(value, "mul") else "bias", value.inputs[0]
            other = value.inputs[-1] if other is before else other
            if not is_function(value, "mul", "add") or name in found or "bias" in found:
                return None
            by_column = sym.product(other.shape[:-1]) == 1 and value.shape == self.norm.shape
            if unwidened(other).array is None or not by_column:
                return None
            found[name] = other
        return found

    def _is_plain(self) -> bool:
        """Whether it multiplies all of a dense matrix of halves, whose norm cannot overflow."""
        p, dtype, kept = self.product.sizes, self.product.dtype, self.kept
        if dtype not in dtypes.HALVES or sym.hint(p.k) > _LONGEST_ROW or self._constants is None:
            return False
        if self.rows is None or (self.rows.offset, self.rows.stride) != (0, p.k):
            return False
        watched = narrowings_of(self.group, self.precision)
        if watched.operands or kept in watched.stores:
            return False
        return kept is None or (
            (kept.shape, kept.size) == (self.norm.shape, p.m * p.k)
            and self.precision.storage(kept) == dtype
        )
