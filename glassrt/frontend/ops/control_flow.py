"""If, Loop and Scan."""

from __future__ import annotations

import onnx

from glassrt.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops


@onnx_op("If")
def if_(
    condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, site: Site
) -> tuple[Value, ...]:
    return tuple(
        ops.branch(
            condition, lambda: site.call(then_branch, []), lambda: site.call(else_branch, [])
        )
    )
