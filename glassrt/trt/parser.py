"""Reads an ONNX model into a network."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from glassrt.support.errors import GlassError, ModelError, UnsupportedError
from glassrt.trt.basics import Flagged, Scoped
from glassrt.trt.enums import (
    ErrorCode,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    Severity,
    mask_of,
)
from glassrt.trt.logs import ILogger, fail, notices_logged
from glassrt.trt.network import INetworkDefinition
from glassrt.trt.registry import get_plugin_registry


class ParserError:
    def __init__(self, code: Any, description: str, nodes: Sequence[Any] = ()) -> None:
        from glassrt.compiler.frontend.order import node_name

        self._code, self._description = code, description
        positions = {node_name(node): position for position, node in enumerate(nodes)}
        quoted = (name for name in re.findall(r'"([^"]*)"', description) if name in positions)
        self._name = next(quoted, "")
        self._position = positions.get(self._name, -1)
        self._operator = nodes[self._position].op_type if self._position >= 0 else ""

    def __repr__(self) -> str:
        where = f"In node {self._position}: " if self._position >= 0 else ""
        return f"{where}{self._code.name}: {self._description}"

    def code(self) -> Any:
        return self._code

    def desc(self) -> str:
        return self._description

    def node(self) -> int:
        return self._position

    def node_name(self) -> str:
        return self._name

    def node_operator(self) -> str:
        return self._operator

    def local_function_stack(self) -> list[str]:
        return []

    def local_function_stack_size(self) -> int:
        return 0

    def file(self) -> str:
        return ""

    def func(self) -> str:
        return ""

    def line(self) -> int:
        return 0


class ErrorList(Scoped):
    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._errors: list[ParserError] = []

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < len(self._errors) else None

    def clear_errors(self) -> None:
        self._errors.clear()

    def _refuse(self, code: Any, cause: object, nodes: Sequence[Any] = ()) -> bool:
        self._errors.append(ParserError(code, str(cause), nodes))
        return fail(self._logger, cause)


class OnnxParser(Flagged, ErrorList):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self.flags = mask_of([OnnxParserFlag.NATIVE_INSTANCENORM])  # none of them changes anything
        self._network = network
        jit = network.get_flag(NetworkDefinitionCreationFlag.PREFER_JIT_PYTHON_PLUGINS)
        self._plugins = functools.partial(get_plugin_registry()._plugins, prefers_jit=jit)

    def parse(self, model: Any, path: str | None = None) -> bool:
        return self._parse(bytes(memoryview(model)), path)

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(os.fspath(model), None)

    def supports_operator(self, op_name: str) -> bool:
        from glassrt.trt.onnx_model import knows_operator

        plugins = (getattr(plugin, "op_type", None) for plugin in self._plugins())
        return knows_operator(op_name) or op_name in plugins

    def set_builder_config(self, builder_config: Any) -> bool:
        """No effect: parsing does not depend on the config."""
        return True

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _parse(self, model: bytes | str, path: str | None) -> bool:
        from glassrt.compiler.frontend.model_file import graph_of
        from glassrt.trt import onnx_model

        if self._network._model is not None:
            return self._refuse(ErrorCode.INVALID_VALUE, "the network already holds a model")
        try:
            source = onnx_model.read(model, path)
        except GlassError as error:
            return self._refuse(ErrorCode.MODEL_DESERIALIZE_FAILED, error)
        try:
            with notices_logged(self._logger, Severity.VERBOSE):  # the build gives them again
                self._network._adopt(onnx_model.OnnxModel(source, self._plugins()))
        except UnsupportedError as error:
            return self._refuse(ErrorCode.UNSUPPORTED_NODE, error, graph_of(source).node)
        except GlassError as error:
            invalid = isinstance(error, ModelError)
            code = ErrorCode.INVALID_NODE if invalid else ErrorCode.INTERNAL_ERROR
            return self._refuse(code, error, graph_of(source).node)
        return True
