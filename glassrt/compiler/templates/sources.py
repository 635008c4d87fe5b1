"""The sources of candidates besides a group's Triton template, and the order of their tactics."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from glassrt.compiler.codegen.template import CandidateSource, Sizes, Tactic, Template
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.expansion import ExpandedMatmul
from glassrt.compiler.templates.hopper.attention import HopperAttention
from glassrt.compiler.templates.hopper.decoding import HopperDecoding
from glassrt.compiler.templates.hopper.few_rows import HopperFewRows
from glassrt.compiler.templates.hopper.matmul import HopperMatmul
from glassrt.compiler.templates.hopper.packed import HopperPackedRows
from glassrt.compiler.templates.hopper.recurrence import HopperRecurrence
from glassrt.compiler.templates.hopper.short_attention import ShortAttention
from glassrt.compiler.templates.hopper.short_matmul import ShortMatmul
from glassrt.compiler.templates.libraries.attention import CudnnAttention
from glassrt.compiler.templates.libraries.products import CublasMatmul, CudnnConvolution
from glassrt.compiler.templates.libraries.source import LibrarySource
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.compiler.templates.recurrence import RecurrenceTemplate
from glassrt.compiler.templates.windowed_operand import WindowedOperandTemplate

# Where a source is not expected to win, this many of its tactics are tried, this far apart.
_OUTSIDERS, _OUTSIDER_SPACING = 3, 4
_SHORT_RUN = 3  # short tactics that come before each further one of the template's


def sources_for(template: Template) -> list[CandidateSource]:
    if isinstance(template, PackedMatmulTemplate):
        few_rows = [HopperPackedRows(template)] if template.hardware.hopper_kernels else []
        return [ExpandedMatmul(template), *few_rows]
    if not template.hardware.hopper_kernels:
        return []
    if isinstance(template, RecurrenceTemplate):
        return [HopperRecurrence(template)]
    if isinstance(template, WindowedOperandTemplate):
        return [ShortMatmul(template)]
    if isinstance(template, ContractionTemplate):
        return [HopperMatmul(template), HopperFewRows(template), ShortMatmul(template)]
    if type(template) is NormedOperandTemplate:
        if isinstance(product := template.product, PackedMatmulTemplate):
            return [HopperPackedRows(product, template)]
        return [HopperFewRows(product, template)]
    if isinstance(template, AttentionTemplate):
        return [HopperAttention(template), HopperDecoding(template), ShortAttention(template)]
    return []


def libraries_for(template: Template) -> list[LibrarySource]:
    if isinstance(template, PackedMatmulTemplate):
        return []
    if isinstance(template, ContractionTemplate):
        return [CublasMatmul(template), CudnnConvolution(template)]
    return [CudnnAttention(template)] if isinstance(template, AttentionTemplate) else []


def with_tactics_of(
    sources: Sequence[CandidateSource], tactics: list[Any], sizes: Sizes
) -> list[Tactic]:
    """The template's tactics and the sources', the most promising first."""
    for source in sources:
        if not (others := source.tactics(sizes)):
            continue
        if isinstance(source, ShortMatmul | ShortAttention):
            # They win most trials, but which of them does is too unsure for a build without any.
            short, (first, *rest) = iter(others), tactics
            tactics = [first]
            for tactic in rest:
                tactics += [*itertools.islice(short, _SHORT_RUN), tactic]
            tactics += short
        elif source.leads(sizes):
            pairs = itertools.zip_longest(others, tactics)
            tactics = [tactic for pair in pairs for tactic in pair if tactic is not None]
        else:
            tactics = list(tactics)
            for number, tactic in enumerate(others[:_OUTSIDERS]):
                tactics.insert(2 + number * _OUTSIDER_SPACING, tactic)
    return tactics
