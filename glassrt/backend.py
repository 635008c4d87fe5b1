"""The standard `onnx.backend` interface.

    outputs = glassrt.backend.prepare(model, "CUDA:0").run(inputs)

The device "CPU" means the `cpu` target and "CUDA" the `cuda` one. Other keywords, `target` among
them, go to `glassrt.build`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from glassrt.api.building import build
from glassrt.api.engine import Engine
from glassrt.runtime.host_arrays import in_native_order
from glassrt.support.errors import BuildError, GlassError, InputError
from glassrt.targets import resolve_target

# ONNX's test runner passes its own settings, such as tolerances, along with the caller's.
_BUILD_KEYWORDS = frozenset(inspect.signature(build).parameters)
_RUNNER_KEYWORDS = frozenset({"rtol", "atol"})


class GlassRep(BackendRep):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only input's array."""
        names = [spec.name for spec in self.engine.inputs]
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise InputError(f"the model's inputs are {names}, but {len(arrays)} were given")
            inputs = dict(zip(names, arrays))
        outputs = self.engine.run({name: _as_array(x) for name, x in inputs.items()})
        result: tuple[Any, ...] = namedtupledict("Outputs", list(outputs))(*outputs.values())
        return result


class GlassBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | None = None, **kwargs: Any) -> GlassRep:
        """With neither `device` nor `target`, the GPU is used if there is one."""
        unknown = sorted(kwargs.keys() - _BUILD_KEYWORDS - _RUNNER_KEYWORDS)
        if unknown:
            raise BuildError(f"unknown build options {unknown}")
        target, number = _parse_device(device) if device else ("auto", 0)
        options = {key: value for key, value in kwargs.items() if key in _BUILD_KEYWORDS}
        return GlassRep(build(model, **{"target": target, "device": number, **options}))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str | None = None,
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` chooses the opset; by default it is the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node's inputs are {names}, but {len(inputs)} were given")
            inputs = dict(zip(names, inputs))
        arrays = {name: in_native_order(np.asarray(_as_array(x))) for name, x in inputs.items()}
        helper = onnx.helper
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            resolve_target(*_parse_device(device))
        except GlassError:
            return False
        return True


def _parse_device(device: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", device.lower())
    if not match:
        raise BuildError(f"unknown device {device!r}; choose CPU, CUDA or CUDA:N")
    return match[1], int(match[2] or 0)


def _as_array(given: Any) -> Any:
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


is_compatible = GlassBackend.is_compatible
prepare = GlassBackend.prepare
run_model = GlassBackend.run_model
run_node = GlassBackend.run_node
supports_device = GlassBackend.supports_device
