"""Hopper's attention for a few queries, as in decoding. The kernel is decoding.cu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.hopper.attention import write_span
from glassrt.compiler.templates.hopper.epilogue import VECTOR, has_known_sizes
from glassrt.compiler.templates.hopper.warp_mma import start_kernel
from glassrt.ir import Value
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, unravel

_ROWS = 8  # of a cluster
MOST_ROWS = 16
_WIDEST = 128  # a thread holds its share of 16 keys and values in registers
_FEWEST_KEYS = 64


@dataclass(frozen=True)
class DecodingTactic(Tactic):
    portable = False
    blocks: int  # in a cluster
    chunks: int  # of 16 keys, which a warp loads together
    heads: int = 1  # that share their keys, as the group has it

    def __str__(self) -> str:
        keys = 16 * self.chunks
        text = f"Hopper decoding, cluster {self.blocks}, {self.warps} warps of {keys} keys"
        return f"{text}, {self.heads} heads together" if self.heads > 1 else text


class HopperDecoding:
    """A source of candidates for the group of an attention's template."""

    tactic_type: ClassVar[type[Tactic]] = DecodingTactic

    def __init__(self, template: AttentionTemplate) -> None:
        self.template, self.group, self.op = template, template.group, template.op
        self.node = node = template.group.root
        self.q, self.k, self.v = q, k, v = node.inputs[:3]
        self.dtype = template.precision.operand_type(node)
        self.key_heads = sym.floordiv(sym.product(q.shape[:-2]), template.sharing)
        self.rows, self.keys = q.shape[-2] * template.sharing, k.shape[-2]
        self.width, self.value_width = sym.fixed((q.shape[-1], v.shape[-1]))
        self.clusters = self.key_heads * sym.ceildiv(self.rows, _ROWS)

    @property
    def applies(self) -> bool:
        narrow = max(self.width, self.value_width) <= _WIDEST
        return narrow and self.template.score_type in dtypes.HALVES and has_known_sizes(self.group)

    def tactics(self, sizes: Sizes) -> list[DecodingTactic]:
        rows, keys, clusters = (size_at(n, sizes) for n in (self.rows, self.keys, self.clusters))
        if rows > MOST_ROWS or keys < _FEWEST_KEYS or not self.applies:
            return []
        room = 2 * self.template.hardware.multiprocessors
        # An engine that is tuned on few keys may well be run on more.
        most = next((n for n in (8, 4, 2) if n * clusters <= room and n * 32 <= 2 * keys), 1)
        deep = 2 if self.width + self.value_width <= _WIDEST else 1
        shapes = [
            (most, 8, deep),
            (most, 16, deep),
            (most, 8, deep + 1),
            (most, 8, 1),
            (most, 4, deep),
        ]
        shapes += [(max(1, most // 2), 8, deep), (max(1, most // 4), 8, deep)]
        heads = self.template.sharing
        return [DecodingTactic(n, chunks, heads, warps=w) for n, w, chunks in dict.fromkeys(shapes)]

    def leads(self, sizes: Sizes) -> bool:
        return True

    def candidate(self, tactic: DecodingTactic, state: State) -> Candidate:
        kernel, module = start_kernel("decoding.cu", self.template, self.dtype, state)
        module.constants = {
            "BLOCKS": tactic.blocks,
            "WARPS": tactic.warps,
            "CHUNKS": tactic.chunks,
            "WIDTH": self.width,
            "VALUE_WIDTH": self.value_width,
            "ZERO_MASKED_ROWS": self.op.zero_masked_rows,
        }
        module.sizes = {"rows": self.rows, "keys": self.keys}
        self._write_operands(kernel)
        self._write_scores(kernel)
        self._write_results(kernel)
        kernel.guard.append(self.keys - 1)
        kernel.extents.add(self.keys + 16 * tactic.chunks * tactic.warps * tactic.blocks)
        part_bytes = 256 * ceil_div(self.value_width, 64) + 16
        blocks, shared_bytes = self.clusters * tactic.blocks, _ROWS * tactic.warps * part_bytes
        kernel.extents.add(blocks)
        return module.candidate(kernel, tactic, blocks, shared_bytes)

    def _first_head(self, kernel: CudaWriter) -> Dim:
        head = 0 if self.key_heads == 1 else kernel.variable("key_head", self.key_heads)
        return head * self.template.sharing

    def _query(self, kernel: CudaWriter) -> Index:
        """The rows take each query for all the heads that share their keys."""
        query, member = sym.divide(kernel.variable("row", self.rows), self.template.sharing)
        return (*unravel(self._first_head(kernel) + member, self.q.shape[:-2]), query)

    def _key(self, kernel: CudaWriter) -> Dim:
        return kernel.inside("key", kernel.variable("position", self.keys + 1), self.keys)

    def _write_operands(self, kernel: CudaWriter) -> None:
        def load(array: str, x: Value, row: Index) -> None:
            """Four neighbouring threads take the row's vectors in turn."""
            width = sym.hint(x.shape[-1])
            with kernel.unrolled("i", ceil_div(width, 4 * VECTOR)) as i:
                number = 4 * i + kernel.variable("quad", 4)
                with kernel.vector("column", number, VECTOR, width) as column:
                    inside = Within(row[-1], 0, x.shape[-2]), Within(column, 0, width)
                    element = kernel.masked(kernel.read(x, (*row, column), *inside), 0, *inside)
                    element = kernel.call("convert", self.dtype, element)
                    kernel.line(f"{array}[i][e] = {element.code};")

        with kernel.hole("queries"):
            load("q", self.q, self._query(kernel))
        for hole, array, x in (("keys", "k[j]", self.k), ("values", "v[j]", self.v)):
            with kernel.hole(hole):
                batch = unravel(self._first_head(kernel), self.q.shape[:-2])
                load(array, x, (*batch, self._key(kernel)))

    def _write_scores(self, kernel: CudaWriter) -> None:
        score = Element("scores[j]", dtypes.FLOAT32)
        with kernel.hole("span"):
            write_span(kernel, self.node, self._query(kernel))
        with kernel.hole("scale"):
            kernel.line(f"{score.code} = {self.op.scaled(kernel, score).code};")
        if self.op.has_masks:
            with kernel.hole("masks"):
                index = (*self._query(kernel), self._key(kernel))
                masked = self.op.masked(kernel, self.node, index, score)
                kernel.line(f"{score.code} = {masked.code};")

    def _write_results(self, kernel: CudaWriter) -> None:
        if (sinks := self.op.masks(self.node.inputs).sinks) is not None:
            with kernel.hole("sink"):
                sink = kernel.read(sinks, (*self._query(kernel), 0))
                sink = kernel.call("convert", dtypes.FLOAT32, sink)
                kernel.line(f"sums[8] += quick_exp2(({sink.code} - shift) * LOG2_E);")
        with kernel.hole("epilogue"):
            query, piece = self._query(kernel), kernel.variable("piece", _WIDEST // VECTOR)
            with kernel.vector("column", piece, VECTOR, self.value_width) as column:
                kernel.move_to((*query, column))
                kernel.provide(Element("result[e]", dtypes.FLOAT32))
                kernel.store_members(self.group.stores, column)
