"""Release 8's builder, with its network and its config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import glassrt
from glassrt import trt
from glassrt.trt.engine import METADATA_KEY
from glassrt.trt.profiles import Range
from glassrt.trt8.bindings import ICudaEngine
from glassrt.trt8.enumerations import BuilderFlag
from glassrt.trt8.layers import OWN_LAYERS, IFullyConnectedLayer

if TYPE_CHECKING:
    from glassrt.trt.onnx_model import OnnxModel


class INetworkDefinition(trt.INetworkDefinition):
    """Release 8 has no INT64, so scripts give such inputs and outputs buffers of INT32."""

    _own_layers = OWN_LAYERS
    has_explicit_precision = False
    add_convolution = trt.INetworkDefinition.add_convolution_nd
    add_deconvolution = trt.INetworkDefinition.add_deconvolution_nd
    add_pooling = trt.INetworkDefinition.add_pooling_nd
    add_padding = trt.INetworkDefinition.add_padding_nd

    def add_fully_connected(
        self, input: trt.ITensor, num_outputs: int, kernel: Any, bias: Any = None
    ) -> IFullyConnectedLayer | None:
        return self._add(
            IFullyConnectedLayer, [input], num_output_channels=num_outputs, kernel=kernel, bias=bias
        )

    def mark_output(self, tensor: trt.ITensor) -> None:
        super().mark_output(tensor)
        _narrow(tensor)

    @property
    def _batch_axes(self) -> int:
        """A parsed model has its batch among its axes, whatever the flags."""
        is_explicit = self.get_flag(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
        return int(not is_explicit and self._model is None)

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
    max_batch_size = 1  # for a network whose batch is implicit
    max_workspace_size = 0  # has no effect
    _engine_class = ICudaEngine

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self.logger)

    def build_engine(
        self, network: trt.INetworkDefinition, config: trt.IBuilderConfig
    ) -> trt.ICudaEngine | None:
        return self.build_engine_with_config(network, config)

    def build_cuda_engine(self, network: trt.INetworkDefinition) -> trt.ICudaEngine | None:
        """Release 7's, which scripts for 8 still have."""
        return self.build_engine(network, self.create_builder_config())

    def reset(self) -> None:
        super().reset()
        self.max_batch_size = 1

    def _build(self, network: trt.INetworkDefinition, config: trt.IBuilderConfig) -> glassrt.Engine:
        engine = super()._build(network, config)
        engine.metadata[METADATA_KEY]["release"] = 8
        if network.has_implicit_batch_dimension:
            engine.metadata[METADATA_KEY]["max_batch_size"] = self.max_batch_size
        return engine

    def _ranges(self, network: trt.INetworkDefinition, profiles: list[Any]) -> dict[str, Range]:
        if not network.has_implicit_batch_dimension:
            return super()._ranges(network, profiles)
        batches = (1, self.max_batch_size, self.max_batch_size)
        return {x.name: [[batch, *x.shape] for batch in batches] for x in network._inputs}
