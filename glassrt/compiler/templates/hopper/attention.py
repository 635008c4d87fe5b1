"""Hopper's flash attention. The kernel is attention.cu."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen import tensor_maps
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.descriptors import Matrix, operand_matrix
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.tensor_maps import ROW_BYTES
from glassrt.compiler.codegen.writer import State
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.hopper import instructions
from glassrt.compiler.templates.hopper.epilogue import (
    CHUNK,
    Accumulator,
    Epilogue,
    can_write,
    most_sums,
)
from glassrt.compiler.templates.tensor_cores import SHORT_SUM
from glassrt.ir import Node, Value
from glassrt.ir.graph import on_device
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.linear import SUM_TYPES
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, unravel

# Registers for scores, weights and sums, by the number of warpgroups.
_MOST_REGISTERS = {2: 196, 3: 128, 4: 80}
_MOST_STAGES = 8
_MOST_TACTICS = 6
_NARROW_HEADS = 128  # the width of a key and a value together
# The time of a score, by the number of warpgroups. More of them hide more of each other's softmax.
_NARROW_PACE, _WIDE_PACE = {2: 1, 3: 0.8, 4: 0.68}, {2: 1, 3: 0.9, 4: 0.9}
_BARRIER_BYTES = 16  # for each stage
_OTHER_BYTES = 32  # the queries' barriers, and their range of keys
_LEAST_SCORES = 1 << 19
_MANY_SCORES = 1 << 23
_MANY_KEYS = 2048  # from which shared loads tend to repay a cluster's slower start
_CACHED_BYTES = 32 << 20  # of keys and values, for the heads that run together


@dataclass(frozen=True)
class HopperAttentionTactic(Tactic):
    portable = False
    groups: int  # warpgroups, with 64 queries each
    keys: int
    persistent: bool = True
    cluster: tuple[int, int] = (1, 1)  # heads and tiles of queries that share their loads

    @property
    def traffic(self) -> float:
        return 1 / (64 * self.groups * math.prod(self.cluster))

    def __str__(self) -> str:
        tile = f"Hopper tile {64 * self.groups}x{self.keys}, {self.stages} stages"
        if self.cluster != (1, 1):
            tile += ", cluster of 2 heads" if self.cluster[0] > 1 else ", cluster of 2 tiles"
        return f"{tile}, persistent" if self.persistent else tile


def write_span(kernel: CudaWriter, node: Node, query: Index, may_be_plain: bool = True) -> None:
    """Sets the kernel's `span` to the keys that a query sees."""
    assert isinstance(node.op, Attention)
    first, end, plain = "0", "keys", "false" if node.op.has_masks else "true"
    if spans := node.op.masks(node.inputs).spans:
        first, end, plain = (kernel.read(x, (*query, 0)).code for x in spans.operands())
        first, end = f"max({first}, 0)", f"min({end}, keys)"
    kernel.line(f"span = {{{first}, {end}, {plain if may_be_plain else 'false'}}};")


class HopperAttention:
    """A source of candidates for the group of an attention's template."""

    tactic_type: ClassVar[type[Tactic]] = HopperAttentionTactic

    def __init__(self, template: AttentionTemplate) -> None:
        self.template, self.group, self.op = template, template.group, template.op
        self.node = node = template.group.root
        q, k, v = node.inputs[:3]
        self.dtype, self.score_type = template.precision.operand_type(node), template.score_type
        self.heads, self.queries, self.keys = sym.product(q.shape[:-2]), q.shape[-2], k.shape[-2]
        self.width, self.value_width = sym.fixed((q.shape[-1], v.shape[-1]))
        self.key_bytes = self.width * self.score_type.itemsize
        head = 0 if self.heads == 1 else sym.index("head", self.heads)
        self._batch = unravel(head, q.shape[:-2])

    @cached_property
    def applies(self) -> bool:
        if self.op.has_sinks or (self.score_type == dtypes.FLOAT8 and self.width > SHORT_SUM):
            return False
        short = self.value_width // 2 <= most_sums(self.group)
        return (
            self.dtype in dtypes.HALVES and can_write(self.group) and short and all(self._matrices)
        )

    def tactics(self, sizes: Sizes) -> list[HopperAttentionTactic]:
        heads, queries, keys = (size_at(n, sizes) for n in (self.heads, self.queries, self.keys))
        if queries < 64 or heads * queries * keys < _LEAST_SCORES or not self.applies:
            return []
        multiprocessors = self.template.hardware.multiprocessors
        pace = _NARROW_PACE if self.width + self.value_width <= _NARROW_HEADS else _WIDE_PACE

        def cost(tactic: HopperAttentionTactic) -> float:
            rounds = heads * ceil_div(queries, 64 * tactic.groups) / multiprocessors
            steps: float = ceil_div(keys, tactic.keys)
            if self.op.has_spans:  # about half of the keys, and those around the diagonal
                rounds, steps = max(1, rounds), (keys + 64 * tactic.groups) / 2 / tactic.keys + 0.5
            else:
                rounds = math.ceil(rounds)
            return rounds * (steps + 1) * (tactic.keys + 24) * tactic.groups * pace[tactic.groups]

        ranked = sorted(self.possible_tactics(), key=cost)
        best_of_size = sorted({t.groups: t for t in reversed(ranked)}.values(), key=cost)
        # The best tile is tried both ways. The others go as is likely to be faster.
        alone = [*best_of_size, *ranked]
        paired = list(map(self.clustered, alone))
        # With spans, two tiles of queries both take the keys that either of them sees.
        suits = not self.op.has_spans or (pace is _WIDE_PACE and self.template.sharing % 2 == 0)
        likely, other = (paired, alone) if suits and keys >= _MANY_KEYS else (alone, paired)
        first = likely[: len(best_of_size)]
        chosen = [*first, other[0], replace(ranked[0], persistent=False), *likely]
        return list(dict.fromkeys(chosen))[:_MOST_TACTICS]

    def clustered(self, tactic: HopperAttentionTactic) -> HopperAttentionTactic:
        """Heads that share their keys pair best, since they tend to skip the same ones."""
        return replace(tactic, cluster=(1, 2) if self.template.sharing % 2 else (2, 1))

    def leads(self, sizes: Sizes) -> bool:
        return size_at(self.heads * self.queries * self.keys, sizes) >= _MANY_SCORES

    def possible_tactics(self) -> Iterator[HopperAttentionTactic]:
        for groups, registers in _MOST_REGISTERS.items():
            for keys in range(32, 257, 16):
                tactic = HopperAttentionTactic(groups, keys, warps=4 * (groups + 1), stages=0)
                room = self.template.hardware.shared_bytes - self._shared_bytes(tactic)
                stages = min(_MOST_STAGES, room // self._stage_bytes(keys))
                if 3 * keys // 4 + self.value_width // 2 <= registers and stages >= 4:
                    yield replace(tactic, stages=stages)

    def candidate(self, tactic: HopperAttentionTactic, state: State) -> Candidate:
        kernel = CudaWriter(self.group, self.template.precision, state)
        rows, renderer = 64 * tactic.groups, kernel.renderer
        (across, down), cluster = tactic.cluster, math.prod(tactic.cluster)
        query_tiles = sym.ceildiv(self.queries, rows * down) * down

        module = CudaModule(self.template.name, source_file(__package__, "attention.cu"))
        module.definitions = [
            source_file(__package__, "hopper.cuh"),
            instructions.mma("mma_scores", tactic.keys, self.score_type),
            instructions.mma("mma_values", self.value_width, self.dtype, from_registers=True),
            instructions.tma_load("load_queries", 3),
            instructions.tma_load("load_keys", 3, multicast=cluster > 1),
            instructions.cluster_dims(cluster),
            f"using Operand = {renderer.type_name(self.dtype)};\n"
            f"using Sum = {renderer.type_name(SUM_TYPES.get(self.score_type, dtypes.FLOAT32))};\n"
            f"constexpr float SCALE = {self.op.scale!r};",
        ]
        module.constants = {
            "GROUPS": tactic.groups,
            "KEYS": tactic.keys,
            "KEY_BYTES": self.key_bytes,
            "PANEL_WIDTH": ROW_BYTES // self.score_type.itemsize,
            "VALUE_WIDTH": self.value_width,
            "STAGES": tactic.stages,
            "CLUSTER_HEADS": across,
            "CLUSTER_QUERIES": down,
            "ZERO_MASKED_ROWS": self.op.zero_masked_rows,
            "KEYS_GROW": on_device(self.keys),
        }
        module.sizes = {"heads": self.heads, "queries": self.queries, "keys": self.keys}
        module.sizes["heads_together"] = self._heads_together()

        def at_head() -> Dim:
            return 0 if self.heads == 1 else kernel.variable("head", self.heads)

        def first_row() -> Dim:
            query_tile = kernel.variable("query_tile", query_tiles)
            return query_tile * rows + kernel.variable("thread_row", rows - 8)

        with kernel.hole("slabs"):
            at_head()
            keys = tactic.keys // cluster
            for name, matrix, box in zip("qkv", self._matrices, (rows, keys, keys)):
                assert matrix is not None
                itemsize = kernel.precision.storage(matrix.value).itemsize
                module.maps[name] = tensor_maps.boxes_of_rows(matrix, itemsize, box)
                slab = kernel.format(tensor_maps.slab_of(matrix, itemsize)).text
                kernel.line(f"const int {name}_slab = {slab};")
                kernel.guard += matrix.limits
                kernel.extents.add(matrix.value.size)
        with kernel.hole("span"):
            at_head()
            query = *self._batch, kernel.variable("query", self.queries)
            write_span(kernel, self.node, query, may_be_plain=self._scales_late)
        if self.op.has_masks or not self._scales_late:
            with kernel.hole("masks"):
                at_head()
                self._write_masks(kernel, tactic, first_row())
        with kernel.hole("epilogue"):
            at_head()
            tile = Accumulator(
                "result",
                dtypes.FLOAT32,
                blocks=1,
                columns=ceil_div(self.value_width, CHUNK) * CHUNK,
                pairs_apart=False,
                first_row=first_row(),
                column_tile=0,
                rows=self.queries,
                width=self.value_width,
                position=lambda row, column: (*self._batch, row, column),
            )
            Epilogue(kernel, tile).write(self.group.stores)

        kernel.guard.append(self.keys - 1)
        blocks = self.heads * query_tiles
        kernel.extents.add(2 * blocks)
        if tactic.persistent:
            resident = max(1, self.template.hardware.multiprocessors // cluster) * cluster
            blocks = sym.minimum(blocks, resident)
        return module.candidate(kernel, tactic, blocks, self._shared_bytes(tactic))

    @property
    def _scales_late(self) -> bool:
        """Whether a plain row's peak can be found before its scores are scaled."""
        return self.op.scale > 0 and not self.op.softcap

    def _write_masks(
        self, kernel: CudaWriter, tactic: HopperAttentionTactic, first_row: Dim
    ) -> None:
        # Unless the keys grow, steps start at multiples of 8, and a thread has an aligned pair.
        first_key = "first_key + 2 * quad" if on_device(self.keys) else "first_key / 2 + quad"
        kernel.line(f"const int first_pair = {first_key};")
        first_pair = kernel.variable("first_pair", self.keys + tactic.keys)

        @contextlib.contextmanager
        def pair(j: Dim) -> Iterator[Dim]:
            if on_device(self.keys):
                with kernel.unrolled("e", 2) as e:
                    yield kernel.inside("key", first_pair + 8 * j + e, self.keys)
            else:
                with kernel.vector("key", first_pair + 4 * j, 2, self.keys) as key:
                    yield key

        with kernel.unrolled("j", tactic.keys // 8) as j, kernel.unrolled("r", 2) as r:
            query = kernel.inside("query", first_row + 8 * r, self.queries)
            with pair(j) as key:
                score = Element("scores[4 * j + 2 * r + e]", dtypes.FLOAT32)
                scaled = self.op.scaled(kernel, score)
                masked = self.op.masked(kernel, self.node, (*self._batch, query, key), scaled)
                kernel.line(f"{score.code} = {masked.code};")

    def _heads_together(self) -> Dim:
        """With spans, heads take turns, so that the longest tiles of all of them go first."""
        if not self.op.has_spans:
            return 1
        row_bytes = self.key_bytes + self.value_width * self.dtype.itemsize
        fitting = sym.floordiv(
            _CACHED_BYTES // row_bytes, sym.maximum(sym.upper_bound(self.keys), 1)
        )
        return sym.minimum(sym.maximum(fitting, 1) * self.template.sharing, self.heads)

    @cached_property
    def _matrices(self) -> list[Matrix | None]:
        def matrix(x: Value) -> Matrix | None:
            return operand_matrix(
                self.group,
                self.template.precision,
                lambda reader, row, column: reader.read(x, (*self._batch, row, column)),
                sym.upper_bound(x.shape[-2]),
                x.shape[-1],
                self.template.precision.multiplied_as(self.node, x),
            )

        return list(map(matrix, self.node.inputs[:3]))

    def _stage_bytes(self, keys: int) -> int:
        panels = ceil_div(max(self.key_bytes, self.value_width * self.dtype.itemsize), ROW_BYTES)
        return keys * ROW_BYTES * panels + _BARRIER_BYTES

    def _shared_bytes(self, tactic: HopperAttentionTactic) -> int:
        queries = 64 * tactic.groups * ROW_BYTES * ceil_div(self.key_bytes, ROW_BYTES)
        return queries + tactic.stages * self._stage_bytes(tactic.keys) + _OTHER_BYTES
