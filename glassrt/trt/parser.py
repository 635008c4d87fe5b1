"""Reads an ONNX model into a network."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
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
        self._subgraphs: list[tuple[list[int], bool]] = []
        jit = network.get_flag(NetworkDefinitionCreationFlag.PREFER_JIT_PYTHON_PLUGINS)
        self._plugins: Callable[[], list[Any]] = functools.partial(
            get_plugin_registry()._plugins, prefers_jit=jit
        )

    def parse(self, model: Any, path: str | None = None) -> bool:
        return self._parse(bytes(memoryview(model)), path)

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(os.fspath(model), None)

    def supports_model(
        self, model: Any, path: str | None = None
    ) -> tuple[bool, list[tuple[list[int], bool]]]:
        """With the runs of nodes that are supported. The network stays as it is."""
        return self.supports_model_v2(model, path), list(self._subgraphs)

    def supports_model_v2(self, model: Any, path: str | None = None) -> bool:
        self._subgraphs, errors = [], self.num_errors
        source = self._read(bytes(memoryview(model)), path)
        if source is None:
            return False
        supported = self._imported(source) is not None
        blamed = {error.node() for error in self._errors[errors:]}
        self._subgraphs = [(run, supported) for run in _runs(source, self._plugins(), blamed)]
        return supported

    @property
    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def is_subgraph_supported(self, index: int) -> bool:
        """As in TensorRT, that is certain only if the whole model is."""
        return self._has_subgraph(index) and self._subgraphs[index][1]

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return list(self._subgraphs[index][0]) if self._has_subgraph(index) else []

    def supports_operator(self, op_name: str) -> bool:
        from glassrt.trt.onnx_model import knows_operator

        plugins = (getattr(plugin, "op_type", None) for plugin in self._plugins())
        return knows_operator(op_name) or op_name in plugins

    def get_layer_output_tensor(self, name: str, i: int) -> Any:
        layer = next((layer for layer in self._network if layer.name == name), None)
        if layer is None or not 0 <= i < layer.num_outputs:
            fail(self._logger, f'there is no node "{name}" with an output {i}')
            return None
        return layer.get_output(i)

    def set_builder_config(self, builder_config: Any) -> bool:
        """No effect: parsing does not depend on the config."""
        return True

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _has_subgraph(self, index: int) -> bool:
        return 0 <= index < self.num_subgraphs or fail(
            self._logger, f"there is no subgraph {index}; there are {self.num_subgraphs}"
        )

    def _parse(self, model: bytes | str, path: str | None) -> bool:
        if self._network._model is not None:
            return self._refuse(ErrorCode.INVALID_VALUE, "the network already holds a model")
        source = self._read(model, path)
        imported = source and self._imported(source)
        if imported:
            self._network._adopt(imported)
        return bool(imported)

    def _read(self, model: bytes | str, path: str | None) -> Any:
        from glassrt.trt import onnx_model

        try:
            return onnx_model.read(model, path)
        except GlassError as error:
            self._refuse(ErrorCode.MODEL_DESERIALIZE_FAILED, error)
            return None

    def _imported(self, source: SourceModel) -> Any:
        from glassrt.compiler.frontend.model_file import graph_of
        from glassrt.trt import onnx_model

        try:
            with notices_logged(self._logger, Severity.VERBOSE):  # the build gives them again
                return onnx_model.OnnxModel(source, self._plugins())
        except UnsupportedError as error:
            self._refuse(ErrorCode.UNSUPPORTED_NODE, error, graph_of(source).node)
        except GlassError as error:
            invalid = isinstance(error, ModelError)
            code = ErrorCode.INVALID_NODE if invalid else ErrorCode.INTERNAL_ERROR
            self._refuse(code, error, graph_of(source).node)
        return None


def _runs(source: SourceModel, plugins: list[Any], blamed: Container[int]) -> list[list[int]]:
    """The positions of consecutive nodes that are neither blamed nor of an unknown operator."""
    import onnx

    from glassrt.compiler.frontend.model_file import proto_of
    from glassrt.compiler.frontend.nodes import NodeImporter

    proto = proto_of(source)
    try:
        importer = NodeImporter(proto, source, PluginSet(plugins))
        fine = [
            position not in blamed and not importer.unknown_nodes(onnx.GraphProto(node=[node]))
            for position, node in enumerate(proto.graph.node)
        ]
    except GlassError:  # the fault is the whole model's, and has been reported
        return []
    runs = itertools.groupby(range(len(fine)), fine.__getitem__)
    return [list(run) for is_fine, run in runs if is_fine]
