"""A plugin step's operands at their addresses, as its host code gets them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from glassrt import symbolic as sym
from glassrt.plan.plan import Plan, PluginStep, strides_of
from glassrt.support.dtypes import DType


class Placed(NamedTuple):
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


# Takes the step, its operands (None for one that was left out) and the stream.
HostCode: TypeAlias = Callable[[PluginStep, Sequence[Placed | None], int], None]


def placed_operands(
    plan: Plan, step: PluginStep, sizes: Mapping[str, int], address_of: Callable[[int], int]
) -> list[Placed | None]:
    placed: list[Placed | None] = []
    for operand in step.operands:
        if operand.buffer is None:
            placed.append(None)
            continue
        shape = tuple(max(0, sym.evaluate(dim, sizes)) for dim in operand.shape)
        strides = sym.fixed(strides_of(shape, operand.layout))
        dtype = plan.buffers[operand.buffer].dtype
        placed.append(Placed(address_of(operand.buffer), dtype, shape, strides))
    return placed
