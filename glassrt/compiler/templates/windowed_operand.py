"""A product that also does the depthwise convolution or the pooling before it, to save that launch.

The kernel that gains from it is Hopper's short matmul, which computes each element about once.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.compiler.fusion import Group
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.convolution import ConvolutionTemplate
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.compiler.templates.windows import WindowTemplate
from glassrt.ir.ops.reductions import UnrolledReduce

WINDOWS_LABEL = ", with the windows before it"
_MOST_TAPS = 9  # a thread holds the weights of 8 channels for each


def has_small_windows(template: Template) -> bool:
    group = template.group
    if not isinstance(template, WindowTemplate) or len(group.stores) != 1:
        return False
    folds = ((x.op, x.inputs[0]) for x in group.nodes if isinstance(x.op, UnrolledReduce))
    return sum(sym.hint(op.row_length(x)) for op, x in folds) <= _MOST_TAPS


class WindowedOperandTemplate(ConvolutionTemplate):
    @classmethod
    def of(cls, product: Template, windows: Group) -> WindowedOperandTemplate | None:
        """If it is a convolution with one tap, and its epilogue does not read the windows too."""
        if not isinstance(product, ConvolutionTemplate) or product.sizes.k != product.a.shape[-1]:
            return None
        group = product.group
        later = (value for value in group.members if value.node is not group.root)
        if any(windows.stores[0] in value.inputs for value in later):
            return None
        return cls(group.computing(windows), product.precision, product.hardware)

    def tactics(self, sizes: Sizes) -> list[ContractionTactic | VectorTactic]:
        """One that compiles quickly, for the others to be held against."""
        return [ContractionTactic(16, 16, 16, warps=4)]
