"""Which blocks of keys a tile of queries has to visit, from the spans of its rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.attention_tactics import AttentionTactic
from glassrt.ir.ops.attention import Spans
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within


class VisibleBlocks:
    """Blocks start..stop-1 are this program's. A tile of plain rows takes them as `inner` and
    `edges`, and any other tile as `masked`.
    """

    def __init__(
        self,
        kernel: TritonWriter,
        tactic: AttentionTactic,
        spans: Spans[Element],
        row_exists: Within,
        keys: Dim,
        split: Dim,
    ) -> None:
        self._kernel, self._count = kernel, sym.ceildiv(keys, tactic.keys)
        size, length, line = tactic.keys, kernel.as_tensor(keys).text, kernel.line
        exists = kernel.holds(row_exists)

        def over_rows(function: str, code: str, neutral: str) -> str:
            code = f"tl.where({exists.code}, {code}, {neutral})" if exists else code
            return f"tl.{function}(tl.broadcast_to({code}, [{tactic.queries}, 1]))"

        # Whatever the spans hold, no block lies outside the keys.
        line(f"key_count = {length}.to({kernel.index_type})")
        line(f"first = tl.minimum(tl.maximum({spans.first.code}, 0), key_count)")
        line(f"end = tl.minimum(tl.maximum({spans.end.code}, 0), key_count)")
        self._span_axes = spans.first.axes | spans.end.axes
        line(f"start = {over_rows('min', 'first', 'key_count')} // {size}")
        line(f"stop = tl.maximum(tl.cdiv({over_rows('max', 'end', '0')}, {size}), start)")
        if tactic.splits > 1:
            line(f"share = tl.cdiv(stop - start, {tactic.splits})")
            line(f"start = tl.minimum(start + {kernel.as_tensor(split).text} * share, stop)")
            line("stop = tl.minimum(start + share, stop)")
        plain = over_rows("min", f"{spans.plain.code}.to(tl.int32)", "1")
        line(f"plain_stop = tl.where({plain} != 0, stop, start)")
        line(f"inner_start = tl.cdiv({over_rows('max', 'first', '0')}, {size})")
        line("inner_start = tl.minimum(tl.maximum(inner_start, start), plain_stop)")
        line(f"inner_stop = {over_rows('min', 'end', 'key_count')} // {size}")
        line("inner_count = tl.maximum(tl.minimum(inner_stop, plain_stop) - inner_start, 0)")

    def inner(self) -> AbstractContextManager[Dim]:
        """Those that every row sees whole."""
        return self._loop("inner", "inner_start", "inner_start + inner_count")

    def edges(self) -> AbstractContextManager[Dim]:
        jump = " + tl.where(edge_trip >= inner_start, inner_count, 0)"
        return self._loop("edge", "start", "plain_stop - inner_count", jump)

    def masked(self) -> AbstractContextManager[Dim]:
        return self._loop("masked", "plain_stop", "stop")

    def sees(self, key: Dim) -> Element:
        position = self._kernel.as_tensor(key)
        code = f"({position.text} >= first) & ({position.text} < end)"
        return Element(code, dtypes.BOOL, position.axes | self._span_axes)

    @contextmanager
    def _loop(self, name: str, start: str, stop: str, jump: str = "") -> Iterator[Dim]:
        kernel = self._kernel
        with kernel.block(f"for {name}_trip in range({start}, {stop}):"):
            code = Code(f"tl.cast({name}_trip, {kernel.index_type}){jump}", 0, kernel.depth)
            yield kernel.declare(f"{name}_block", code, self._count)
