"""Gives an engine new weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassrt.support.errors import GlassError, InputError
from glassrt.trt.basics import Scoped, Weights
from glassrt.trt.engine import ICudaEngine
from glassrt.trt.enums import DATA_TYPES, ErrorCode, TensorLocation, WeightsRole
from glassrt.trt.logs import ILogger, fail, notices_logged
from glassrt.trt.parser import ErrorList
from glassrt.trt.recording import Recording

# The roles of an operator's inputs, from its second on.
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), ("KERNEL", "BIAS")),
    **dict.fromkeys(
        ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
        ("SCALE", "SHIFT"),
    ),
}


class Refitter(Recording, Scoped):
    """The engine keeps the weights that are not given, so none is ever missing."""

    _logger_attribute = "logger"

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        self.logger = logger
        self.max_threads = 1  # these two have no effect
        self.weights_validation = True
        self._engine = engine
        self._old = engine.glassrt_engine.weights
        self._new: dict[str, np.ndarray] = {}

    def get_all_weights(self) -> list[str]:
        return list(self._old)

    def get_missing_weights(self) -> list[str]:
        return []

    def get_all(self) -> tuple[list[str], list[Any]]:
        return [layer for layer, _ in self._by_role], [role for _, role in self._by_role]

    def get_missing(self) -> tuple[list[str], list[Any]]:
        return [], []

    def get_weights_prototype(self, weights_name: str) -> Weights | None:
        if not self._has(weights_name):
            return None
        old = self._old[weights_name]
        return Weights(DATA_TYPES[old.dtype], 0, old.size)

    def get_named_weights(self, name: str) -> np.ndarray | None:
        return self._new.get(name, self._old[name]).ravel() if self._has(name) else None

    def get_weights_location(self, name: str) -> Any:
        return TensorLocation.HOST

    def set_named_weights(self, name: str, weights: Any, location: Any = None) -> bool:
        """The weights may be flat. They are copied now, from wherever they are."""
        if not self._has(name):
            return False
        old = self._old[name]
        try:
            size = len(weights) if isinstance(weights, Weights) else np.size(weights)
            if size != old.size:
                raise InputError(f'"{name}" has {old.size} elements, but {size} were given')
            new = np.array(weights.numpy() if isinstance(weights, Weights) else weights)
        except GlassError as error:
            return fail(self.logger, error)
        self._new[name] = new.reshape(old.shape)
        return True

    def unset_named_weights(self, name: str) -> bool:
        return self._new.pop(name, None) is not None

    def set_weights(self, layer_name: str, role: Any, weights: Any) -> bool:
        name = self._by_role.get((layer_name, role))
        if name is None:
            return fail(self.logger, f'there is no layer "{layer_name}" with {role.name} weights')
        return self.set_named_weights(name, weights)

    def refit_cuda_engine(self) -> bool:
        engine = self._engine.glassrt_engine
        try:
            with notices_logged(self.logger):
                engine.refit(self._new)
        except GlassError as error:
            return fail(self.logger, error)
        self._old, self._new = engine.weights, {}
        vars(self._engine).pop("_description", None)
        return True

    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        return self.refit_cuda_engine()

    def _has(self, name: str) -> bool:
        return name in self._old or fail(self.logger, f'the engine has no weights named "{name}"')

    @functools.cached_property
    def _added_weights(self) -> set[str]:
        """Those of layers that were added, and not parsed."""
        return {name for _, _, name in self._engine._stored.get("roles", [])}

    @functools.cached_property
    def _by_role(self) -> dict[tuple[str, Any], str]:
        return {(layer, WeightsRole[role]): name for layer, role, name in self._roles()}

    def _roles(self) -> Iterator[tuple[str, str, str]]:
        from glassrt.trt.onnx_model import weights_by_layer

        source = self._engine.glassrt_engine._programs.source
        yield from self._engine._stored.get("roles", [])
        named = set(self._added_weights)
        for layer, (operator, inputs) in weights_by_layer(source).items():
            for role, name in zip(_ROLES.get(operator, ()), inputs[1:]):
                if name in self._old and name not in self._added_weights:
                    named.add(name)
                    yield layer, role, name
        yield from ((name, "CONSTANT", name) for name in self._old if name not in named)


class OnnxParserRefitter(ErrorList):
    """Takes all weights from another ONNX file of the same graph."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def refit_from_bytes(self, model: Any, path: str | None = None) -> bool:
        return self._take(bytes(memoryview(model)), path)

    def refit_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._take(os.fspath(model), None)

    def _take(self, model: bytes | str, path: str | None) -> bool:
        from glassrt.compiler.frontend.weights import weights_of
        from glassrt.trt import onnx_model

        # By name, since the engine's graph has the script's edits to inputs and outputs.
        try:
            weights = weights_of(onnx_model.read(model, path))
        except GlassError as error:
            return self._refuse(ErrorCode.MODEL_DESERIALIZE_FAILED, error)
        added = self._refitter._added_weights
        old = {name: x for name, x in self._refitter._old.items() if name not in added}
        shapes = {(name, x.shape) for name, x in weights.items()}
        if differing := shapes ^ {(name, x.shape) for name, x in old.items()}:
            names = sorted({name for name, _ in differing})[:5]
            return self._refuse(ErrorCode.INVALID_GRAPH, f"the model has other weights: {names}")
        self._refitter._new |= weights
        return True
