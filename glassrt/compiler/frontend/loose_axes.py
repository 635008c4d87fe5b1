"""Follows the axes that a Squeeze without axes keeps although, on some runs, they have size 1.

Where a count on the device decides a rank, as after non-maximum suppression, the axis stays. That
changes no result if the operators after it only pass it on, up to one that sets the rank again.
An output drops the axis after the run. Any other use checks that the count is not 1, and a run
that fails this check is repeated with a program in which the Squeeze drops the axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx

from glassrt import symbolic as sym
from glassrt.ir import Value, ops
from glassrt.ir.graph import on_device
from glassrt.symbolic import Dim

_ELEMENTWISE = """Abs Add And Cast Ceil Clip Cos Div Equal Erf Exp Floor Greater GreaterOrEqual
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow
    Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Sum Tanh Where Xor"""


@dataclass(frozen=True)
class LooseAxis:
    axis: int
    size: Dim
    guess: str  # that the size is not 1


LooseAxes: TypeAlias = tuple[LooseAxis, ...]


def require_present(axes: Sequence[LooseAxis]) -> None:
    for loose in axes:
        ops.check(ops.dims_tensor([1 - sym.equal(loose.size, 1)], ()) > 0, loose.guess)


def squeeze_counts(
    x: Value, guess_for: Callable[[int], str], refuted: Callable[[str], bool]
) -> tuple[Value, LooseAxes]:
    """Finishes a Squeeze without axes, whose result still has every size that a kernel counts."""
    dropped: list[int] = []
    loose = []
    for axis, size in enumerate(x.shape):
        if not on_device(size):
            continue
        if refuted(guess := guess_for(axis)):
            ops.check(ops.dims_tensor([sym.equal(size, 1)], ()) > 0, guess)
            dropped.append(axis)
        else:
            loose.append(LooseAxis(axis - len(dropped), size, guess))
    return ops.squeeze(x, *dropped), tuple(loose)


def squeezes_all_axes(node: onnx.NodeProto, inputs: list[Any]) -> bool:
    return node.op_type == "Squeeze" and _has_no_axes(node, inputs)


def passed_on(
    node: onnx.NodeProto, inputs: list[Any], loose: list[LooseAxes], result: Any
) -> LooseAxes:
    """The loose axes of a standard operator's first result, given those of its inputs."""
    if not any(loose):
        return ()
    moved = _moved(node, inputs, loose, result)
    if moved is None:
        require_present([axis for axes in loose for axis in axes])
    return moved or ()


def _moved(
    node: onnx.NodeProto, inputs: list[Any], loose: list[LooseAxes], result: Any
) -> LooseAxes | None:
    """None if the operator could tell whether the axes are there."""
    kind, x, first_only = node.op_type, inputs[0], not any(loose[1:])
    if kind in _ELEMENTWISE.split():
        return _broadcast(inputs, loose, result)
    if kind == "Gather" and not loose[0]:
        axis = _attribute(node, "axis", 0) % x.rank
        return tuple(replace(index, axis=index.axis + axis) for index in loose[1])
    if not first_only:
        return None
    if kind == "Size" or (kind == "Reshape" and _copies_no_axis(node, inputs[-1])):
        return ()
    if kind.startswith("Reduce") and result.rank == 0:
        return () if _has_no_axes(node, inputs) else None
    if kind == "Unsqueeze":
        axes = _attribute(node, "axes", None) or inputs[1].array.ravel().tolist()
        if all(0 <= axis <= loose[0][0].axis for axis in axes):
            return tuple(replace(old, axis=old.axis + len(axes)) for old in loose[0])
        if all(loose[0][-1].axis - x.rank <= axis < 0 for axis in axes):
            return loose[0]
    return None


def _broadcast(inputs: list[Any], loose: list[LooseAxes], result: Value) -> LooseAxes | None:
    """Axes are matched from the last, so a missing one shifts all those before it."""
    given = [(x, axes) for x, axes in zip(inputs, loose) if x is not None]
    kinds = {
        tuple((a.axis - x.rank, a.size) for a in axes): (x.rank, axes) for x, axes in given if axes
    }
    if len(kinds) > 1:
        return None
    ((rank, axes),) = kinds.values()
    firm_rank = max((x.rank for x, own in given if not own), default=0)
    if firm_rank < rank - axes[-1].axis:
        return tuple(replace(a, axis=a.axis + result.rank - rank) for a in axes)
    leading = all(own[-1].axis == len(own) - 1 for _, own in given if own)
    return () if leading and firm_rank >= rank else None


def _has_no_axes(node: onnx.NodeProto, inputs: list[Any]) -> bool:
    return not _attribute(node, "axes", None) and all(x is None or x.size == 0 for x in inputs[1:])


def _copies_no_axis(node: onnx.NodeProto, shape: Value) -> bool:
    if _attribute(node, "allowzero", 0):
        return True
    if len(node.input) < 2 or shape.symbolic is None:
        return False
    return all(
        size != 0 and all(s.source is not sym.Source.VALUE for s in sym.symbols_in(size))
        for size in shape.symbolic.flat
    )


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)
