"""Release 8's builder, with its network and its config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import glassrt
from glassrt import trt
from glassrt.trt.engine import METADATA_KEY
from glassrt.trt8.bindings import ICudaEngine
from glassrt.trt8.enumerations import BuilderFlag

if TYPE_CHECKING:
    from glassrt.trt.onnx_model import OnnxModel


class INetworkDefinition(trt.INetworkDefinition):
    """Release 8 has no INT64, so scripts give such inputs and outputs buffers of INT32."""

    def mark_output(self, tensor: trt.ITensor) -> None:
        super().mark_output(tensor)
        _narrow(tensor)

    def _adopt(self, model: OnnxModel) -> None:
        super()._adopt(model)
        for tensor in (*self._inputs, *self._outputs):
            _narrow(tensor)


def _narrow(tensor: trt.ITensor) -> None:
    if tensor.dtype == trt.int64:
        tensor.dtype = trt.int32


@dataclass(slots=True, eq=False, repr=False)
class IBuilderConfig(trt.IBuilderConfig):
    min_timing_iterations: int = 1  # has no effect

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size)

    @property
    def _prefers_constraints(self) -> bool:
        flags = BuilderFlag.PREFER_PRECISION_CONSTRAINTS, BuilderFlag.STRICT_TYPES
        return any(map(self.get_flag, flags))


class Builder(trt.Builder):
    max_batch_size = 1  # has no effect
    _engine_class = ICudaEngine

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self.logger)

    def build_engine(
        self, network: trt.INetworkDefinition, config: trt.IBuilderConfig
    ) -> trt.ICudaEngine | None:
        return self.build_engine_with_config(network, config)

    def reset(self) -> None:
        super().reset()
        self.max_batch_size = 1

    def _build(self, network: trt.INetworkDefinition, config: trt.IBuilderConfig) -> glassrt.Engine:
        engine = super()._build(network, config)
        engine.metadata[METADATA_KEY]["release"] = 8
        return engine
