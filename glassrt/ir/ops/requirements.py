"""Facts about dims that cannot be proved at build time, and are checked at run time."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.ir.apply import dims_tensor
from glassrt.ir.graph import counted, on_device
from glassrt.ir.scope import current_scope
from glassrt.plan.signature import Requirement
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


def require_equal(a: Dim, b: Dim, what: str) -> Dim:
    """Return the simpler of two dims that must be equal. `what` says what is wrong otherwise."""
    if a == b:
        return a
    if isinstance(a, int) and isinstance(b, int):
        raise ShapeError(f"{what} ({a} and {b})")
    _record(a, b, f"{what} ({a} and {b})")
    return min(a, b, key=lambda dim: (on_device(dim), isinstance(dim, sym.Expr), len(str(dim))))


def require_le(a: Dim, b: Dim, what: str) -> None:
    exceeds = sym.less(b, a)
    if exceeds == 1:
        raise ShapeError(f"{what} ({a} exceeds {b})")
    if exceeds != 0:
        _record(exceeds, 0, f"{what} ({a} exceeds {b})")


def _record(left: Dim, right: Dim, problem: str) -> None:
    scope = current_scope()
    if scope.parent is None and not counted(left, right):
        scope.requirements.append(Requirement(left, right, f"{scope.label}: {problem}"))
        return
    from glassrt.ir.ops.effects import check  # checks are built from ops that have requirements

    check(dims_tensor([sym.equal(left, right)], (), dtypes.BOOL), problem)
