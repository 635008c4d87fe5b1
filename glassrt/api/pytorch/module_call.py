"""Calls an engine as its PyTorch model was called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from glassrt.api.pytorch.runner import TensorRunner
from glassrt.compiler.frontend.pytorch.interface import Interface, leaf_names, named_arguments
from glassrt.compiler.frontend.pytorch.tensors import as_real
from glassrt.plan.signature import check_names
from glassrt.support.errors import GlassError, InputError

if TYPE_CHECKING:
    from glassrt.api.engine import Engine


class ModuleCall:
    def __init__(self, engine: Engine, interface: Interface | None) -> None:
        if engine.state:
            raise GlassError("this engine has state, which a context keeps: use context().run")
        self._interface = interface = interface or _saved_interface(engine)
        self._specs = engine.inputs
        self._inputs = [spec.name for spec in engine.inputs]
        self._names = set(self._inputs)
        self._outputs = [spec.name for spec in engine.outputs]
        self._single = interface.structure.is_leaf()
        self._runner = TensorRunner(engine)

    @torch.compiler.disable
    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        interface = self._interface
        given = leaf_names(named_arguments(interface.parameters, args, kwargs))
        for name, fixed in interface.constants.items():
            value = given.pop(name, fixed)
            if isinstance(value, torch.Tensor) or fixed not in (value, repr(value)):  # JSON's form
                shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
                raise InputError(f'the engine was built for "{name}" = {fixed!r}, not {shown}')
        if given.keys() != self._names:
            given = {name: x for name, x in given.items() if x is not None}
            check_names(self._specs, given, "input")
        for name, value in given.items():
            if not isinstance(value, torch.Tensor):
                raise InputError(f'"{name}" must be a tensor here; `run` takes any array')
        inputs = [as_real(given[name]) for name in self._inputs]
        device = inputs[0].device if inputs else self._runner.device
        outputs = self._runner.run(inputs)
        if device != self._runner.device and all(x.device == device for x in inputs):
            outputs = [x.to(device) for x in outputs]
        by_name = dict(zip(self._outputs, outputs))
        leaves = [self._leaf(kind, what, by_name) for kind, what in interface.results]
        return leaves[0] if self._single else pytree.tree_unflatten(leaves, interface.structure)

    def _leaf(self, kind: str, what: Any, outputs: Mapping[str, torch.Tensor]) -> Any:
        if kind != "tensor":
            return what if kind == "constant" else outputs[what].item()
        paired = what in self._interface.complex
        return torch.view_as_complex(outputs[what]) if paired else outputs[what]


def _saved_interface(engine: Engine) -> Interface:
    """An engine from ONNX takes its inputs in order or by name, and gives a tuple or a tensor."""
    if "pytorch" in engine.metadata:
        return Interface.from_json(engine.metadata["pytorch"])
    inputs, outputs = ([spec.name for spec in specs] for specs in (engine.inputs, engine.outputs))
    structure = pytree.tree_structure(tuple(outputs) if len(outputs) > 1 else 0)
    results = [["tensor", name] for name in outputs]
    return Interface(inputs, inputs, {}, outputs, results, [], structure)
