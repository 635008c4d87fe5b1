"""The flash attention template: a running softmax over blocks of keys."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import (
    Sizes,
    Tactic,
    Template,
    ceil_div,
    power_of_two_above,
    size_at,
)
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.partial_results import PartialResults
from glassrt.compiler.templates.tensor_cores import dot_options, operand_tile, query_tile_bytes
from glassrt.ir.ops.linear import Attention
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, unravel

_LOG2_E = math.log2(math.e)
_MANY_KEYS = 1024
_MOST_SPLITS = 16


@dataclass(frozen=True)
class AttentionTactic(Tactic):
    queries: int
    keys: int
    splits: int = 1  # programs that share the keys

    def __str__(self) -> str:
        tile = f"tile {self.queries}x{self.keys}, {self.warps} warps, {self.stages} stages"
        return tile + (f", split {self.splits}" if self.splits > 1 else "")


class AttentionTemplate(Template):
    name = "attention"

    def work(self) -> Dim:
        return super().work() * sym.upper_bound(self.group.root.inputs[1].shape[-2])

    def tactics(self, sizes: Sizes) -> list[AttentionTactic]:
        q, k, v = self.group.root.inputs[:3]
        batch, queries, keys = (
            size_at(dim, sizes) for dim in (sym.product(q.shape[:-2]), q.shape[-2], k.shape[-2])
        )
        dtype = self.precision.operand_type(self.group.root)
        itemsize, mode = dtype.itemsize, self.precision.mode_of(self.group.root)
        query_bytes = _padded(q.shape[-1]) * query_tile_bytes(mode, dtype, self.hardware)
        row_bytes = (_padded(q.shape[-1]) + _padded(v.shape[-1])) * itemsize
        most_queries, most_keys = (max(16, power_of_two_above(n)) for n in (queries, keys))

        # Queries, keys, warps and stages. Few keys are read too briefly to fill large tiles.
        long = [(64, 64, 4, 3), (64, 128, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2), (128, 64, 4, 3)]
        short = [(64, 32, 4, 3), (64, 64, 4, 2), (128, 32, 8, 3), (64, 32, 4, 2), (128, 32, 4, 3)]
        small = [(16, 128, 4, 2), (32, 128, 4, 2), (16, 64, 4, 3), (16, 64, 2, 2), (16, 32, 1, 3)]
        shapes = short + long if keys <= 256 else long + short
        idle = batch * ceil_div(queries, 64) < self.hardware.multiprocessors // 2
        if queries <= 32:
            shapes = small + shapes
        elif idle and keys <= 256:
            shapes = small[:2] + long[:2] + shapes
        found = []
        for rows, columns, warps, stages in shapes + small:
            rows, columns = min(rows, most_queries), min(columns, most_keys)
            while (
                columns > 16
                and columns * row_bytes * stages * itemsize > self.hardware.shared_bytes
            ):
                columns //= 2
            room = self.hardware.shared_bytes - columns * row_bytes * (stages - 1)
            while rows > 16 and rows * (query_bytes + 8 * columns) > room:
                rows, warps = rows // 2, min(warps, 4)
            found.append(AttentionTactic(rows, columns, warps=warps, stages=stages))
        found = list(dict.fromkeys(found))
        shared = [s for t in found[:3] for s in self._with_shared_keys(t, batch, queries, keys)]
        starved = batch * ceil_div(queries, found[0].queries) < self.hardware.multiprocessors // 2
        lead = 0 if starved and keys >= _MANY_KEYS else 3
        ordered = [*found[:lead], *shared[:2], *found[lead:5], *shared[2:], *found[5:]]
        return [*ordered, AttentionTactic(16, 16, stages=1)]

    def _with_shared_keys(
        self, tactic: AttentionTactic, batch: int, queries: int, keys: int
    ) -> list[AttentionTactic]:
        """Where there are too few queries to fill the GPU."""
        programs = batch * ceil_div(queries, tactic.queries)
        most = min(_MOST_SPLITS, keys // (2 * tactic.keys))
        counts = (min(most, waves * self.hardware.multiprocessors // programs) for waves in (2, 4))
        return [replace(tactic, splits=count) for count in dict.fromkeys(counts) if count > 1]

    def write(self, kernel: TritonWriter, tactic: AttentionTactic) -> None:
        node = self.group.root
        op = node.op
        assert isinstance(op, Attention)
        q, k, v = node.inputs[:3]
        dtype = self.precision.operand_type(node)
        options = dot_options(self.precision.mode_of(self.group.root), dtype)
        count, queries, keys = sym.product(q.shape[:-2]), q.shape[-2], k.shape[-2]
        width, value_width = _padded(q.shape[-1]), _padded(v.shape[-1])

        head, block, split = kernel.programs(
            count, sym.ceildiv(queries, tactic.queries), tactic.splits
        )
        head = kernel.bounded("head", head, count)
        batch = unravel(head, q.shape[:-2])
        query = kernel.tile("query", block, tactic.queries, queries, axis=0)
        across = kernel.tile("across", 0, width, q.shape[-1], axis=1)
        down = kernel.tile("down", 0, width, q.shape[-1], axis=0)
        channel = kernel.tile("channel", 0, value_width, v.shape[-1], axis=1)
        kernel.load_early = False

        def matrix(operand: int, at: Index, shape: tuple[int, int]) -> str:
            x = node.inputs[operand]
            inside = [Within(position, 0, size) for position, size in zip(at, x.shape[-2:])]
            return operand_tile(
                kernel, kernel.read(x, (*batch, *at), *inside), dtype, shape, *inside
            )

        q_tile = matrix(0, (query, across), (tactic.queries, width))
        kernel.line(f'peak = tl.full([{tactic.queries}], float("-inf"), tl.float32)')
        kernel.line(f"mass = tl.zeros([{tactic.queries}], tl.float32)")
        kernel.line(f"total = tl.zeros([{tactic.queries}, {value_width}], tl.float32)")

        def attend(first: Dim, size: int) -> None:
            key = kernel.span(kernel.fresh("key"), first, size, keys, axis=1)
            value_row = kernel.span(kernel.fresh("value_row"), first, size, keys, axis=0)
            k_tile = matrix(1, (key, down), (width, size))
            v_tile = matrix(2, (value_row, channel), (size, value_width))
            kernel.line(f"scores = tl.dot({q_tile}, {k_tile}{options})")
            self._update_softmax(kernel, op, (*batch, query, key), keys)
            weights = f"weights.to({register_type(dtype)})"
            kernel.line(f"total = tl.dot({weights}, {v_tile}, total * decay[:, None]{options})")

        # With a known length, only a last, smaller block needs bounds tests.
        rest = keys % tactic.keys if isinstance(keys, int) and tactic.splits == 1 else 0
        if keys != rest:
            trips = sym.ceildiv(keys - rest, tactic.keys * tactic.splits)
            with kernel.loop("step", trips) as step:
                attend((split * trips + step) * tactic.keys, tactic.keys)
        if rest:
            attend(keys - rest, _padded(rest))

        result = "total * (1 / mass)[:, None]"
        if op.zero_masked_rows:
            result = f"tl.where(mass[:, None] > 0, {result}, 0.0)"
        elif not sym.provably_le(1, keys):
            result = f"tl.where({kernel.as_tensor(keys).text} > 0, {result}, 0.0)"
        with contextlib.ExitStack() as blocks:
            if tactic.splits > 1:
                shapes = dict.fromkeys(("peak", "mass"), (tactic.queries,))
                parts = PartialResults(
                    kernel, tactic.splits, {"total": (tactic.queries, value_width), **shapes}
                )
                blocks.enter_context(parts.as_last_to_arrive())
                self._merge(kernel, op, parts)
            kernel.line(f"result = {result}")
            kernel.position = (*batch, query, channel)
            kernel.providers[node.output] = lambda: Element("result", dtypes.FLOAT32, 0b11)
            kernel.store_members(self.group.stores, head, query, channel)

    def _merge(self, kernel: TritonWriter, op: Attention, parts: PartialResults) -> None:
        for split in range(parts.count):
            kernel.line(f"peak{split} = {parts.load('peak', split)}")
            kernel.line(f"peak = tl.maximum(peak, peak{split})")
        kernel.line('shift = tl.where(peak == float("-inf"), 0.0, peak)')
        for split in range(parts.count):
            assign = "+=" if split else "="
            kernel.line(f"decay = tl.exp2((peak{split} - shift) * {_exponent_factor(op)!r})")
            kernel.line(f"mass {assign} {parts.load('mass', split)} * decay")
            kernel.line(f"total {assign} {parts.load('total', split)} * decay[:, None]")

    def _update_softmax(self, kernel: TritonWriter, op: Attention, at: Index, keys: Dim) -> None:
        masks = [kernel.read(mask, at) for mask in self.group.root.inputs[3:]]
        factor = _exponent_factor(op)
        if not _defers_scale(op):
            kernel.line(f"scores *= {op.scale!r}")
        if op.has_keep:
            kernel.line(f"scores = tl.where({masks[-1].code}, scores, 0.0)")
        if op.has_bias:
            kernel.line(f"scores += {kernel.call('convert', dtypes.FLOAT32, masks[0]).code}")
        inside = kernel.holds(Within(at[-1], 0, keys))
        if inside is not None:
            kernel.line(f'scores = tl.where({inside.code}, scores, float("-inf"))')
        kernel.line("new_peak = tl.maximum(peak, tl.max(scores, 1))")
        kernel.line('shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)')
        kernel.line(f"weights = tl.exp2((scores - shift[:, None]) * {factor!r})")
        kernel.line(f"decay = tl.exp2((peak - shift) * {factor!r})")
        kernel.line("mass = mass * decay + tl.sum(weights, 1)")
        kernel.line("peak = new_peak")


def _defers_scale(op: Attention) -> bool:
    """A mask may hold the lowest float, which must not be scaled before the peak is taken off."""
    return not op.has_bias and not op.has_keep and op.scale > 0


def _exponent_factor(op: Attention) -> float:
    return op.scale * _LOG2_E if _defers_scale(op) else _LOG2_E


def _padded(width: Dim) -> int:
    assert isinstance(width, int)
    return max(16, power_of_two_above(width))
