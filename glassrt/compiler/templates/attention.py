"""The flash attention template: a running softmax over blocks of keys."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Sizes, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.templates.attention_blocks import VisibleBlocks
from glassrt.compiler.templates.attention_tactics import (
    FEW_KEYS,
    AttentionSizes,
    AttentionTactic,
    attention_tactics,
)
from glassrt.compiler.templates.attention_trials import (
    lengths_behind_spans,
    realistic_scales,
    realistic_spans,
    waits_for_spans,
)
from glassrt.compiler.templates.decoding import (
    SPLIT_PAST,
    cache_symbols,
    long_decoding,
    past_symbols,
    with_decoding,
    with_total,
)
from glassrt.compiler.templates.partial_results import PartialResults
from glassrt.compiler.templates.tensor_cores import (
    EIGHT_BIT_SUFFIXES,
    added_product,
    dot_options,
    operand_tile,
    query_tile_bytes,
)
from glassrt.ir import Value
from glassrt.ir.ops.attention import Attention, Spans, heads_that_share
from glassrt.ir.ops.linear import SUM_TYPES
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Symbol
from glassrt.symbolic.indexing import Index, Within, unravel

_LOG2_E = math.log2(math.e)
_HEADS_IN_CACHE = 16  # whose keys L2 is taken to hold at once
_SHORTEST_DOT_BYTES = 32
_MERGED_PER_THREAD = 64  # registers for the parts of split keys


class AttentionTemplate(Template):
    name = "attention"

    def __init__(self, group: Group, precision: Precision, hardware: Hardware) -> None:
        super().__init__(group, precision, hardware)
        self.score_type = precision.multiplied_as(group.root, group.root.inputs[0])  # of q and k
        self.name += EIGHT_BIT_SUFFIXES.get(self.score_type, "")

    def work(self) -> Dim:
        queries, keys = self._lengths
        # Queries count twice, so that one token after a long past is not taken for a short prompt.
        weight = queries if self.past else 1
        return super().work() * sym.upper_bound(keys * weight)

    def tuning_points(self, points: Mapping[str, Sizes]) -> Mapping[str, Sizes]:
        queries, keys = self._lengths
        longer = long_decoding(points["low"], queries, self.past)
        points = with_decoding(points, queries, self.past, SPLIT_PAST) | longer
        if not self._reads_cache:
            return points
        return {name: with_total(sizes, queries, keys) for name, sizes in points.items()}

    @cached_property
    def _reads_cache(self) -> bool:
        """Whether the data says how many of the keys count."""
        return not self.op.has_masks and bool(lengths_behind_spans(self.group))

    @cached_property
    def past(self) -> frozenset[Symbol]:
        """The symbols for the tokens before the queries, if this is a decoder's attention."""
        return (cache_symbols if self._reads_cache else past_symbols)(*self._lengths)

    @property
    def tokens(self) -> frozenset[Symbol]:
        """Those that are 1 while it decodes."""
        return sym.symbols_in(self._lengths[0]) if self.past else frozenset()

    def trial_contents(self, sizes: Sizes) -> dict[Value, np.ndarray]:
        return realistic_spans(self.group, sizes) | realistic_scales(self.group, sizes)

    @property
    def op(self) -> Attention:
        assert isinstance(self.group.root.op, Attention)
        return self.group.root.op

    @property
    def _lengths(self) -> list[Dim]:
        return [x.shape[-2] for x in self.group.root.inputs[:2]]

    @cached_property
    def sharing(self) -> int:
        return math.gcd(*map(heads_that_share, self.group.root.inputs[1:3]))

    def tactics(self, sizes: Sizes) -> list[AttentionTactic]:
        node = self.group.root
        q, k, v = node.inputs[:3]
        dtype, mode = self.precision.operand_type(node), self.precision.mode_of(node)
        problem = AttentionSizes(
            heads=size_at(sym.product(q.shape[:-2]), sizes),
            sharing=self.sharing,
            queries=size_at(q.shape[-2], sizes),
            keys=size_at(k.shape[-2], sizes),
            itemsize=dtype.itemsize,
            query_bytes=_padded(q.shape[-1]) * query_tile_bytes(mode, dtype, self.hardware),
            key_bytes=(_padded(q.shape[-1]) + _padded(v.shape[-1])) * dtype.itemsize,
        )
        found = attention_tactics(problem, self.hardware)
        if problem.keys <= FEW_KEYS and waits_for_spans(self.group):
            return [replace(tactic, all_keys=True) for tactic in found] + found
        return found

    def write(self, kernel: TritonWriter, tactic: AttentionTactic) -> None:
        _AttentionWriter(self, kernel, tactic).write()


class _AttentionWriter:
    def __init__(
        self, template: AttentionTemplate, kernel: TritonWriter, tactic: AttentionTactic
    ) -> None:
        self.group, self.kernel, self.tactic = template.group, kernel, tactic
        self.node = node = template.group.root
        assert template.sharing % tactic.heads == 0
        self.op = template.op
        self.skips = self.op.has_spans and not tactic.all_keys
        self.dtype = template.precision.operand_type(node)
        self.score_type, self.hardware = template.score_type, template.hardware
        self.options = dot_options(template.precision.mode_of(node), self.dtype)
        q, k, v = node.inputs[:3]
        self.rows, self.keys = q.shape[-2] * tactic.heads, k.shape[-2]
        self.width = max(_padded(q.shape[-1]), _SHORTEST_DOT_BYTES // self.score_type.itemsize)
        self.value_width = _padded(v.shape[-1])

        count = sym.floordiv(sym.product(q.shape[:-2]), tactic.heads)
        head, block, self.split = self._programs(count, sym.ceildiv(self.rows, tactic.queries))
        self.head = kernel.bounded("head", head, count)
        self.row = kernel.tile("query", block, tactic.queries, self.rows, axis=0)
        query, member = sym.divide(self.row, tactic.heads)
        self.key_batch = unravel(self.head * tactic.heads, q.shape[:-2])
        self.query = (*unravel(self.head * tactic.heads + member, q.shape[:-2]), query)
        across = kernel.tile("across", 0, self.width, q.shape[-1], axis=1)
        self.down = kernel.tile("down", 0, self.width, q.shape[-1], axis=0)
        self.channel = kernel.tile("channel", 0, self.value_width, v.shape[-1], axis=1)
        kernel.load_early = False
        self.q_tile = self._matrix(0, (*self.query, across), tactic.queries, self.width)

    def write(self) -> None:
        kernel, tactic = self.kernel, self.tactic
        kernel.line(f'peak = tl.full([{tactic.queries}], float("-inf"), tl.float32)')
        kernel.line(f"mass = tl.zeros([{tactic.queries}], tl.float32)")
        kernel.line(f"total = tl.zeros([{tactic.queries}, {self.value_width}], tl.float32)")
        if tactic.all_keys:
            kernel.guard.append(FEW_KEYS - self.keys)
        if self.skips:
            self._visit_visible_keys()
        else:
            self._visit_all_keys()

        result = "total * (1 / mass)[:, None]"
        if self.op.zero_masked_rows:
            result = f"tl.where(mass[:, None] > 0, {result}, 0.0)"
        elif not sym.provably_le(1, self.keys):
            result = f"tl.where({kernel.as_tensor(self.keys).text} > 0, {result}, 0.0)"
        with contextlib.ExitStack() as blocks:
            if tactic.splits > 1:
                shapes = dict.fromkeys(("peak", "mass"), (tactic.queries,))
                parts = PartialResults(
                    kernel, tactic.splits, {"total": (tactic.queries, self.value_width), **shapes}
                )
                blocks.enter_context(parts.as_last_to_arrive())
                self._merge(parts)
            self._add_sinks()
            kernel.line(f"result = {result}")
            kernel.position = (*self.query, self.channel)
            kernel.providers[self.node.output] = lambda: Element("result", dtypes.FLOAT32, 0b11)
            kernel.store_members(self.group.stores, self.head, self.row, self.channel)

    def _add_sinks(self) -> None:
        if (sinks := self.op.masks(self.node.inputs).sinks) is None:
            return
        kernel, rows = self.kernel, self.tactic.queries
        sink = kernel.call("convert", dtypes.FLOAT32, kernel.read(sinks, (*self.query, 0)))
        kernel.line(f"sink = tl.reshape({kernel.filled(sink, rows, 1)}, [{rows}])")
        factor = self._exponent_factor(self.op.has_masks)
        kernel.line(f"mass += tl.exp2(sink * {_LOG2_E!r} - peak * {factor!r})")

    def _programs(self, heads: Dim, blocks: Dim) -> Index:
        if not self.skips:
            return self.kernel.programs(heads, blocks, self.tactic.splits)
        # Late queries tend to see the most keys, so they go first, for a few heads at a time.
        divisors = range(1, _HEADS_IN_CACHE + 1)
        together = max(n for n in divisors if sym.exact_quotient(heads, n) is not None)
        section, turn, head, split = self.kernel.programs(
            sym.floordiv(heads, together), blocks, together, self.tactic.splits
        )
        most = sym.upper_bound(blocks)
        return section * together + head, self.kernel.bounded("block", most - 1 - turn, most), split

    def _visit_all_keys(self) -> None:
        keys, size, splits = self.keys, self.tactic.keys, self.tactic.splits
        # With a known length, only a last, smaller block needs bounds tests.
        rest = keys % size if isinstance(keys, int) and splits == 1 else 0
        if keys != rest:
            trips = sym.ceildiv(keys - rest, size * splits)
            with self.kernel.loop("step", trips) as step:
                self._attend((self.split * trips + step) * size, size, self.op.has_masks)
        if rest:
            self._attend(keys - rest, _padded(rest), self.op.has_masks)

    def _visit_visible_keys(self) -> None:
        kernel, tactic, size = self.kernel, self.tactic, self.tactic.keys
        operands = self.op.masks(self.node.inputs).spans
        assert operands is not None
        spans = Spans(*(kernel.read(x, (*self.query, 0)) for x in operands.operands()))
        inside = Within(self.row, 0, self.rows)
        blocks = VisibleBlocks(kernel, tactic, spans, inside, self.keys, self.split)
        with blocks.inner() as block:
            self._attend(block * size, size, masked=False, whole=True)
        with blocks.edges() as block:
            self._attend(block * size, size, masked=False, within=blocks)
        if self.op.has_masks:
            if self._defers_scale(masked=False):
                kernel.line(f"peak *= {self.op.scale!r}")
            with blocks.masked() as block:
                self._attend(block * size, size, masked=True, within=blocks)

    def _attend(
        self,
        first: Dim,
        size: int,
        masked: bool,
        within: VisibleBlocks | None = None,
        whole: bool = False,
    ) -> None:
        """Take in `size` more keys. All those of a `whole` block are known to exist."""
        kernel = self.kernel

        def positions(name: str, axis: int) -> Dim:
            name = kernel.fresh(name)
            if not whole:
                return kernel.span(name, first, size, self.keys, axis)
            lanes = kernel.lanes(f"{name}_lane", size, axis)
            return kernel.bounded(name, first + lanes, self.keys, only_where=first)

        key, value_row = positions("key", axis=1), positions("value_row", axis=0)
        k_tile = self._matrix(1, (*self.key_batch, key, self.down), self.width, size)
        v_at = (*self.key_batch, value_row, self.channel)
        v_tile = self._matrix(2, v_at, size, self.value_width)
        product = kernel.fresh("product")
        kernel.line(f"{product} = {self._product(k_tile, size)}")
        scores = Element(product, dtypes.FLOAT32, 0b11)
        if not self._defers_scale(masked):
            scores = self.op.scaled(kernel, scores)
        if masked:
            scores = self.op.masked(kernel, self.node, (*self.query, key), scores)
        seen = within.sees(key) if within else kernel.holds(Within(key, 0, self.keys))
        code = f'tl.where({seen.code}, {scores.code}, float("-inf"))' if seen else scores.code

        factor = self._exponent_factor(masked)
        kernel.line(f"scores = {code}")
        kernel.line("new_peak = tl.maximum(peak, tl.max(scores, 1))")
        kernel.line('shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)')
        kernel.line(f"weights = tl.exp2((scores - shift[:, None]) * {factor!r})")
        kernel.line(f"decay = tl.exp2((peak - shift) * {factor!r})")
        kernel.line("mass = mass * decay + tl.sum(weights, 1)")
        kernel.line("peak = new_peak")
        weights = f"weights.to({register_type(self.dtype)})"
        kernel.line(f"total = tl.dot({weights}, {v_tile}, total * decay[:, None]{self.options})")

    def _matrix(self, operand: int, at: Index, rows: int, columns: int) -> str:
        kernel, x = self.kernel, self.node.inputs[operand]
        along = Within(at[-2], 0, x.shape[-2]) if operand else Within(self.row, 0, self.rows)
        inside = along, Within(at[-1], 0, x.shape[-1])
        dtype = kernel.precision.multiplied_as(self.node, x)
        with kernel.loading_operands() if dtype in SUM_TYPES else contextlib.nullcontext():
            element = kernel.read(x, at, *inside)
        return operand_tile(kernel, element, dtype, (rows, columns), *inside)

    def _product(self, k_tile: str, size: int) -> str:
        dtype = self.score_type
        if dtype not in SUM_TYPES:
            return f"tl.dot({self.q_tile}, {k_tile}{self.options})"
        zeros = f"tl.zeros([{self.tactic.queries}, {size}], {register_type(SUM_TYPES[dtype])})"
        sums = added_product(zeros, self.q_tile, k_tile, self.width, "", dtype, self.hardware)
        return f"({sums}).to(tl.float32)"

    def _merge(self, parts: PartialResults) -> None:
        """Many parts at a time: each change of layout has barriers, which no load can overtake."""
        kernel, tactic, lowest = self.kernel, self.tactic, 'float("-inf")'
        factor, every = self._exponent_factor(self.op.has_masks), power_of_two_above(parts.count)
        kernel.line(f"peaks = {parts.load_stacked('peak', 0, every, lowest)}")
        kernel.line(f"masses = {parts.load_stacked('mass', 0, every)}")
        kernel.line("peak = tl.max(peaks, 0)")
        kernel.line(f"shift = tl.where(peak == {lowest}, 0.0, peak)[None, :]")
        kernel.line(f"mass = tl.sum(masses * tl.exp2((peaks - shift) * {factor!r}), 0)")
        fitting = _MERGED_PER_THREAD * 32 * tactic.warps // (tactic.queries * self.value_width)
        together = min(max(1, fitting), every)
        for first in range(0, parts.count, together):
            kernel.line(f"totals = {parts.load_stacked('total', first, together)}")
            peaks = parts.load_stacked("peak", first, together, lowest)
            kernel.line(f"decays = tl.exp2(({peaks} - shift) * {factor!r})")
            kernel.line(f"total {'+=' if first else '='} tl.sum(totals * decays[:, :, None], 0)")

    def _defers_scale(self, masked: bool) -> bool:
        """A mask may hold the lowest float, which must not be scaled before the peak is off."""
        return not masked and not self.op.softcap and self.op.scale > 0

    def _exponent_factor(self, masked: bool) -> float:
        return self.op.scale * _LOG2_E if self._defers_scale(masked) else _LOG2_E


def _padded(width: Dim) -> int:
    assert isinstance(width, int)
    return max(16, power_of_two_above(width))
