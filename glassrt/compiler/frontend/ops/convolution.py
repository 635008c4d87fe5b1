"""Convolution. The core op is channels last; the transposes around it cancel later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.ops.linear import Conv
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def padding(
    space: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[list[Dim], list[Dim]]:
    """The amounts before and after each spatial axis."""
    rank = len(space)
    if not len(kernel) == len(strides) == len(dilations) == rank or min(*strides, *dilations) < 1:
        raise ShapeError(f"kernel, strides and dilations must each be {rank} positive numbers")
    if auto_pad in ("NOTSET", "VALID", ""):
        amounts: list[Dim] = list(pads) if pads and auto_pad != "VALID" else [0] * (2 * rank)
        if len(amounts) != 2 * rank:
            raise ShapeError(f"pads must be {2 * rank} numbers, not {amounts}")
        return amounts[:rank], amounts[rank:]
    require_known("auto_pad", auto_pad, ("SAME_UPPER", "SAME_LOWER"))
    totals = [
        sym.maximum((sym.ceildiv(size, stride) - 1) * stride + (width - 1) * gap + 1 - size, 0)
        for size, width, stride, gap in zip(space, kernel, strides, dilations)
    ]
    smaller = [sym.floordiv(total, 2) for total in totals]
    larger = [total - half for total, half in zip(totals, smaller)]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def geometry(
    x: Value,
    w: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> tuple[Conv, Value]:
    """The core op for ONNX's attributes, and the weights in its layout."""
    ones = [1] * (x.rank - 2)
    strides, dilations = strides or ones, dilations or ones
    if kernel_shape:
        w = ops.relabel(w, (*w.shape[:2], *kernel_shape), "kernel_shape is not the weight's")
    before, after = padding(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    op = Conv(tuple(strides), tuple(dilations), tuple(before), tuple(after), group)
    return op, channels_last(w)


@onnx_op("Conv", attributes_of=geometry)
def conv(x: Value, w: Value, bias: Value | None = None, **window: Any) -> Value:
    op, w = geometry(x, w, **window)
    result = ops.conv(channels_last(x), w, op.strides, op.dilations, op.before, op.after, op.groups)
    return channels_first(result if bias is None else result + bias)
