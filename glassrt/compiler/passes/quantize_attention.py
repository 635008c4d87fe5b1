"""Makes an attention multiply its queries and keys in INT8 or FP8. The rest keeps its type.

A softmax magnifies the error of large scores, so this is never part of an engine's precision. It
takes a pattern of its own: one that is not meant for matmuls or convolutions too.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from glassrt.compiler.passes.quantize import rounded_before_views, why_not_quantized
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Node, Value
from glassrt.ir.apply import apply
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.quantized import LARGEST
from glassrt.plan.precisions import EIGHT_BIT, Precisions, matches
from glassrt.support import dtypes
from glassrt.support.errors import notice

# After the attention's name, they name its first two operands among the measured ranges.
OPERAND_SUFFIXES = (" (queries)", " (keys)")


def can_quantize_scores(node: Node) -> bool:
    return isinstance(node.op, Attention) and node.output.dtype != dtypes.FLOAT64


def quantize_attention(graph: Graph, precisions: Precisions) -> Graph:
    if not precisions.overrides_to_8_bits:
        return graph
    layers = [x for n in graph.all_nodes() if not why_not_quantized(n) for x in n.origins or ()]
    overrides = {
        pattern: "fp16" if any(matches(name, pattern) for name in layers) else wanted
        for pattern, wanted in precisions.overrides.items()
    }
    own = replace(precisions, overrides=overrides)
    return rewrite(graph, functools.partial(_scores_in_8_bits, precisions=own))


def _scores_in_8_bits(value: Value, rewriter: Rewriter, precisions: Precisions) -> Value | None:
    op, origins = value.op, value.node.origins or ()
    if not (isinstance(op, Attention) and can_quantize_scores(value.node)):
        return None
    if (dtype := EIGHT_BIT.get(precisions.override_for(origins) or "")) is None:
        return None
    q_reach, k_reach = (precisions.reach_of([x + end for x in origins]) for end in OPERAND_SUFFIXES)
    if not (q_reach and k_reach):
        notice(f'the attention "{origins[0]}" has no measured ranges, so it is not in 8 bits')
        return None
    q, k, *others = value.inputs
    k_step = k_reach / LARGEST[dtype]
    # The product of the steps is part of a kernel, and few powers of two let layers share theirs.
    both = 2.0 ** math.ceil(math.log2(q_reach / LARGEST[dtype] * k_step))
    q, k = (rounded_before_views(*x) for x in ((q, dtype, k_step / both), (k, dtype, 1 / k_step)))
    return apply(replace(op, scale=op.scale * both), q, k, *others)
