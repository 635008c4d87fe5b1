"""Makes a graph's results from an engine's outputs. Those that share memory in PyTorch still do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from glassrt.api.pytorch.layouts import Layout, Storing, example_of, is_dense
from glassrt.compiler.frontend.pytorch.conditions import Values, formula
from glassrt.support.errors import UnsupportedError

# From the graph's arguments and the engine's outputs.
Maker = Callable[[Sequence[Any], Sequence[torch.Tensor]], Any]


class Results:
    def __init__(self, graph: fx.Graph) -> None:
        self._arguments = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._nodes = list(graph.output_node().args[0])
        self._known = {x for node in self._arguments for x in _symbols(example_of(node))}
        bases = {node: _base_of(node) for node in self._nodes if self._has_known_layout(node)}
        shared = Counter(bases.values())
        self._bases = {
            node: base
            for node, base in bases.items()
            if base in self._arguments or (shared[base] > 1 and self._is_whole(base))
        }
        needed = (self._bases.get(x, x) for x in self._nodes if not self._is_known_number(x))
        self.computed = [node for node in dict.fromkeys(needed) if node not in self._arguments]
        returned = [x for x in self._nodes if getattr(example_of(x), "requires_grad", False)]
        differentiable = {self._bases.get(node, node) for node in returned}
        self.needs_grad = [at for at, node in enumerate(self.computed) if node in differentiable]

    def makers(self, values: Values, storings: Sequence[Storing]) -> list[Maker]:
        return [self._maker(node, values, storings) for node in self._nodes]

    def _maker(self, node: Any, values: Values, storings: Sequence[Storing]) -> Maker:
        example = example_of(node)
        if self._is_known_number(node):
            kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
            kind = kinds.get(type(example))
            number = kind(formula(example).xreplace(values)) if kind else example
            return lambda args, outputs: number
        base = self._bases.get(node, node)
        whole = self._whole(base, storings)
        if example is example_of(base):
            return whole
        shape, strides, offset = Layout.of(example).at(values)
        own = example_of(base)
        skipped = offset * example.itemsize - Layout.of(own).at(values)[2] * own.itemsize
        dtype, detached = example.dtype, not example.requires_grad
        conjugate = example.is_conj() != own.is_conj()

        def view(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
            x = whole(args, outputs)
            start = (x.storage_offset() * x.itemsize + skipped) // dtype.itemsize
            if x.dtype != dtype:
                x = x.new_empty(0, dtype=dtype).set_(x.untyped_storage())
            x = (x.detach() if detached and x.requires_grad else x).as_strided(
                shape, strides, start
            )
            return x.conj() if conjugate else x

        return view

    def _whole(self, node: fx.Node, storings: Sequence[Storing]) -> Maker:
        if node in self._arguments:
            position = self._arguments[node]
            return lambda args, outputs: args[position]
        at, example = self.computed.index(node), example_of(node)
        if not isinstance(example, torch.Tensor):
            return lambda args, outputs: outputs[at].item()
        storing, device = storings[at], example.device
        if storing:
            return lambda args, outputs: storing.restored(outputs[at].to(device))
        on_cpu = device.type == "cpu"  # a graph has only one GPU
        return lambda args, outputs: x if (x := outputs[at]).is_cpu == on_cpu else x.to(device)

    def _is_known_number(self, node: Any) -> bool:
        example = example_of(node)
        return not isinstance(example, torch.Tensor) and _symbols(example) <= self._known

    def _has_known_layout(self, node: Any) -> bool:
        example = example_of(node)
        return isinstance(example, torch.Tensor) and _symbols(example) <= self._known

    def _is_whole(self, node: fx.Node) -> bool:
        """Whether it has all the elements of its memory, so that any view can be made from it."""
        example = example_of(node)
        if not self._has_known_layout(node):
            return False
        shape, strides = (list(map(_hint, part)) for part in (example.shape, example.stride()))
        nbytes = _hint(example.untyped_storage().nbytes())
        return is_dense(shape, strides) and nbytes == _hint(example.numel()) * example.itemsize


def without_gradients(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """They need gradients as in PyTorch, so that `backward` fails and cannot skip the engine."""
    with torch.enable_grad():
        return list(_NoBackward.apply(_ANCHOR, outputs))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, outputs: Sequence[torch.Tensor]) -> Any:
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError(
            "GlassRT computes no gradients. Train without the glassrt backend, or run the "
            "compiled part under torch.no_grad()"
        )


with torch.inference_mode(False), torch._subclasses.fake_tensor.unset_fake_temporarily():
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def _symbols(example: Any) -> set[Any]:
    if isinstance(example, torch.Tensor):
        return Layout.of(example).symbols
    return formula(example).free_symbols if hasattr(example, "node") else set()


def _storages(node: fx.Node) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(example_of(node)) if isinstance(x, torch.Tensor))
    return {x.untyped_storage()._cdata for x in tensors}


def _base_of(node: fx.Node) -> fx.Node:
    """The first tensor in a chain of views and in-place operators."""
    base, memory = node, _storages(node)
    while earlier := [x for x in node.all_input_nodes if memory & _storages(x)]:
        node = earlier[0]
        base = node if isinstance(example_of(node), torch.Tensor) else base
    return base
