"""A convolution whose sum goes on with a shortcut's channels."""

from __future__ import annotations

import itertools
from functools import cached_property

from glassrt import symbolic as sym
from glassrt.compiler.fusion.demand import pieces_of
from glassrt.compiler.templates.contraction import Segment
from glassrt.compiler.templates.convolution import ConvolutionTemplate
from glassrt.ir.ops.shortcut import ConvWithShortcut


class ShortcutTemplate(ConvolutionTemplate):
    op: ConvWithShortcut

    @cached_property
    def segments(self) -> list[Segment]:
        channels, terms = self.op.channels, self.op.window_terms
        widths = (sym.hint(piece.shape[-1]) for piece in pieces_of(self.a, self.group.reads))
        edges = sorted({channels, *itertools.accumulate(widths)})
        shortcuts = (
            Segment(end - at, end - at, terms + at - channels, self.sizes.k, at, is_shortcut=True)
            for at, end in itertools.pairwise(edges)
        )
        return [Segment(terms, channels, 0, channels), *shortcuts]

    def can_stack_planes(self) -> bool:
        return False
