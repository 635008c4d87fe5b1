"""Hopper's short matmul with the norm before it. The device code for that is in row_norm.cuh."""

from __future__ import annotations

import dataclasses
from functools import cached_property

from glassrt import symbolic as sym
from glassrt.compiler.codegen.cuda.early_writer import EarlyWriter
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.descriptors import Matrix
from glassrt.compiler.codegen.template import Sizes
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.hopper import instructions
from glassrt.compiler.templates.hopper.short_matmul import ShortMatmul
from glassrt.compiler.templates.hopper.short_tactics import NORM_CLUSTER, ShortProblem, ShortTactic
from glassrt.compiler.templates.normed_tiles import NormedTilesTemplate
from glassrt.ir.ops.reductions import Normalize
from glassrt.support import dtypes
from glassrt.symbolic import Dim


class ShortNormedMatmul(ShortMatmul):
    computes_rows = False

    def __init__(self, template: NormedTilesTemplate) -> None:
        super().__init__(template.product)
        self._normed = template

    @cached_property
    def _lefts(self) -> list[Matrix | None]:
        return [self._normed.rows]

    def _writer(self, state: State) -> EarlyWriter:
        return EarlyWriter(self._normed.group, self.template.precision, state)

    def short_problem(self, sizes: Sizes) -> ShortProblem:
        return dataclasses.replace(super().short_problem(sizes), normalizes=True)

    def _write_rows(
        self, kernel: EarlyWriter, module: CudaModule, tactic: ShortTactic, tile: tuple[Dim, Dim]
    ) -> None:
        super()._write_rows(kernel, module, tactic, tile)
        normed, dtype, length = self._normed, self.template.dtype, sym.hint(self.sizes.k)
        op = normed.norm.op
        assert isinstance(op, Normalize) and normed.rows is not None
        half = kernel.renderer.type_name(dtype)
        module.definitions += [
            source_file(__package__, "row_norm.cuh"),
            instructions.mma("mma", tactic.n, dtype, from_registers=True, rows_along_k=False),
            f"#define NORM RowNorm<{half}, {length}, {int(op.center)}>\n"
            f"constexpr float EPSILON = {kernel.renderer.literal(op.epsilon, dtypes.FLOAT32)};",
        ]
        with kernel.hole("gain_and_bias"):
            column = kernel.variable("column", length)
            for name, element in normed.gain_and_bias(kernel, column).items():
                kernel.line(f"{name} = {kernel.call('convert', dtypes.FLOAT32, element).code};")
        top, rows = (kernel.format(dim).text for dim in (tile[0] * tactic.m, self.sizes.m))
        kernel.holes["own_row"] = [
            f"const bool inside = own_row < TILE_M && {top} + own_row < {rows};",
            f"const int row_start = inside ? ({top} + own_row) * {length} : 0;",
            f"norm.load({kernel.pointer(normed.rows.value)} + row_start, inside, lane);",
        ]
        if normed.kept is not None:
            cluster = kernel.format(sym.floordiv(tile[1], NORM_CLUSTER)).text
            clusters = sym.hint(self._column_tiles(tactic)) // NORM_CLUSTER
            row = f"{kernel.pointer(normed.kept)} + row_start"
            store = f"norm.store({row}, inside, found, {cluster}, {clusters}, lane);"
            kernel.holes["store_row"] = [store]
