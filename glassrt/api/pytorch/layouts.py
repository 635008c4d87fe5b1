"""Tensors keep PyTorch's strides, because the engine sees their axes in the order of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from glassrt.compiler.frontend.pytorch.conditions import Values, formula


def example_of(node: Any) -> Any:
    """What stood for a node's value in Dynamo's trace."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


@dataclass(frozen=True)
class Layout:
    """A traced tensor's, in formulas."""

    shape: tuple[sympy.Basic, ...]
    strides: tuple[sympy.Basic, ...]
    offset: sympy.Basic

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(formula, part)) for part in (tensor.shape, tensor.stride()))
        return cls(shape, strides, formula(tensor.storage_offset()))

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return {x for dim in (*self.shape, *self.strides, self.offset) for x in dim.free_symbols}

    def at(self, values: Values) -> tuple[list[int], list[int], int]:
        shape, strides = ([int(x.xreplace(values)) for x in p] for p in (self.shape, self.strides))
        return shape, strides, int(self.offset.xreplace(values))


@dataclass(frozen=True)
class Storing:
    """Views between the model's form of a tensor and the engine's. They take proxies too."""

    order: tuple[int, ...] = ()  # of the axes in memory, if not the model's
    is_complex: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], is_complex: bool) -> Storing:
        placed = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
        moves = dict(zip(placed, sorted(placed, key=lambda axis: -strides[axis])))
        order = tuple(moves.get(axis, axis) for axis in range(len(shape)))
        return cls(() if order == tuple(sorted(order)) else order, is_complex)

    def __bool__(self) -> bool:
        return bool(self.order) or self.is_complex

    def stored(self, tensor: Any) -> Any:
        tensor = tensor.permute(self.order) if self.order else tensor
        return torch.view_as_real(tensor) if self.is_complex else tensor

    def restored(self, tensor: Any) -> Any:
        tensor = torch.view_as_complex(tensor) if self.is_complex else tensor
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return tensor.permute(back) if back else tensor


def storing_of(example: Any, values: Values) -> Storing:
    if not isinstance(example, torch.Tensor):
        return Storing()
    layout = Layout.of(example)
    if not layout.symbols <= values.keys():  # the data decides
        return Storing(is_complex=example.is_complex())
    return Storing.of(*layout.at(values)[:2], example.is_complex())


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for stride, size in sorted(x for x in zip(strides, shape) if x[1] > 1):
        if stride != step:
            return False
        step *= size
    return True
