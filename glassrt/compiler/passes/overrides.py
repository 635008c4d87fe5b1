"""Refuses per-node precisions that cannot be obeyed."""

from __future__ import annotations

from glassrt.compiler.passes.quantize import why_not_quantized
from glassrt.compiler.passes.quantize_attention import can_quantize_scores
from glassrt.ir import Graph, Node, Role
from glassrt.plan.precisions import EIGHT_BIT, HALF_TYPES, Precisions, matches
from glassrt.support import dtypes
from glassrt.support.errors import BuildError


def check_overrides(graph: Graph, precisions: Precisions) -> None:
    """A pattern applies where it can, and must somewhere. A node's own name must apply."""
    if not precisions.overrides:
        return
    nodes = [node for node in graph.all_nodes() if node.origins and node.op.role is not Role.VIEW]
    for pattern, wanted in precisions.overrides.items():
        matched = [n for n in nodes if any(matches(name, pattern) for name in n.origins or ())]
        # A node such as Gemm is an anchor and some arithmetic, and the anchor speaks for it.
        matched = [node for node in matched if node.op.role is Role.ANCHOR] or matched
        reasons = [_why_not(node, pattern, wanted, precisions) for node in matched]
        if reasons and all(reasons):
            raise BuildError(f'"{pattern}" cannot run in {wanted}: {reasons[0]}')


def _why_not(node: Node, pattern: str, wanted: str, precisions: Precisions) -> str | None:
    origins = node.origins or ()
    if pattern in origins:
        rivals = [name for name in origins if precisions.overrides.get(name, wanted) != wanted]
        if rivals:
            return f'it is fused with "{rivals[0]}", which is set to another precision'
    if wanted in EIGHT_BIT:
        return None if can_quantize_scores(node) else why_not_quantized(node)
    own = node.inputs[0].dtype if node.op.role is Role.ANCHOR else node.output.dtype
    if own != dtypes.FLOAT32 and own != HALF_TYPES.get(wanted):
        return f"the model itself gives it {own}"
    if own == dtypes.FLOAT32 and HALF_TYPES.get(wanted) not in (None, precisions.half):
        return (
            f"an engine has one 16-bit type, from its precision. Build in {wanted}, and set "
            '"*" to fp32 first'
        )
    return None
