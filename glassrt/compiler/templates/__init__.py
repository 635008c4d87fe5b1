"""The kernel templates. Each lays out the tiles of one kind of group, and ranks its tactics."""

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Template
from glassrt.compiler.fusion import Group, Kind
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.convolution import ConvolutionTemplate
from glassrt.compiler.templates.generator import NextRunTemplate
from glassrt.compiler.templates.moments import MomentsTemplate
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.compiler.templates.pointwise import PointwiseTemplate
from glassrt.compiler.templates.recurrence import RecurrenceTemplate
from glassrt.compiler.templates.rows import RowTemplate
from glassrt.compiler.templates.sampling import SampleTemplate
from glassrt.compiler.templates.scatter import (
    CompactTemplate,
    ScatterFoldTemplate,
    ScatterTemplate,
    WriteRowTemplate,
)
from glassrt.compiler.templates.shortcut import ShortcutTemplate
from glassrt.compiler.templates.sorting import SortTemplate
from glassrt.compiler.templates.state import CommitTemplate, OpenStateTemplate
from glassrt.compiler.templates.suppression import SuppressTemplate
from glassrt.compiler.templates.windows import WindowTemplate, slides_windows
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.compaction import Compact
from glassrt.ir.ops.effects import Effect
from glassrt.ir.ops.linear import Contraction, Conv, MatMul
from glassrt.ir.ops.loops import WriteRow
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.random import NextRun
from glassrt.ir.ops.recurrence import Recurrence
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.scatter import Scatter, ScatterFold
from glassrt.ir.ops.shortcut import ConvWithShortcut
from glassrt.ir.ops.sorting import MergeRuns
from glassrt.ir.ops.state import Commit, OpenState
from glassrt.ir.ops.suppression import Suppress

# For the ops that own their kernel.
TEMPLATES: dict[type, type[Template]] = {
    Contraction: ContractionTemplate,
    Conv: ConvolutionTemplate,
    ConvWithShortcut: ShortcutTemplate,
    PartialMoments: MomentsTemplate,
    Attention: AttentionTemplate,
    Scatter: ScatterTemplate,
    ScatterFold: ScatterFoldTemplate,
    Compact: CompactTemplate,
    MergeRuns: SortTemplate,
    Suppress: SuppressTemplate,
    Recurrence: RecurrenceTemplate,
    NextRun: NextRunTemplate,
    WriteRow: WriteRowTemplate,
    OpenState: OpenStateTemplate,
    Commit: CommitTemplate,
    Effect: PointwiseTemplate,
}


def template_for(group: Group, precision: Precision, hardware: Hardware) -> Template:
    if group.kind is Kind.POINTWISE and isinstance(group.root.op, Sample):
        return SampleTemplate(group, precision, hardware)
    if group.kind is Kind.POINTWISE and slides_windows(group):
        return WindowTemplate(group, precision, hardware)
    if group.kind in (Kind.POINTWISE, Kind.ROWS):
        kind = RowTemplate if group.kind is Kind.ROWS else PointwiseTemplate
        return kind(group, precision, hardware)
    if isinstance(group.root.op, MatMul) and packed_behind(group.root.inputs[1]):
        return PackedMatmulTemplate(group, precision, hardware)
    owner = next(base for base in type(group.root.op).__mro__ if base in TEMPLATES)
    return TEMPLATES[owner](group, precision, hardware)
