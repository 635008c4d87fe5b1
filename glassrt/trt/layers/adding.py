"""A network's `add_` methods, with TensorRT's names for their parameters.

Each gives the new layer, or logs what is wrong with its arguments and gives None.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

from glassrt.trt.enums import DataType, NetworkDefinitionCreationFlag
from glassrt.trt.layers import (
    attention,
    control,
    experts,
    indexing,
    plugins,
    pointwise,
    products,
    quantization,
    reductions,
    sampling,
    shaping,
    slicing,
    windows,
)
from glassrt.trt.layers.base import ILayer
from glassrt.trt.layers.enums import CausalMaskKind, GatherMode
from glassrt.trt.layers.tensors import ITensor

L = TypeVar("L", bound=ILayer)
Ints = Iterable[int]


class AddsLayers:
    def _add(self, kind: type[L], inputs: Iterable[ITensor], /, **attributes: Any) -> L | None:
        raise NotImplementedError

    def get_flag(self, flag: Any) -> bool:
        raise NotImplementedError

    def add_activation(self, input: ITensor, type: Any) -> Any:
        return self._add(pointwise.IActivationLayer, [input], type=type)

    def add_assertion(self, condition: ITensor, message: str) -> Any:
        return self._add(control.IAssertionLayer, [condition], message=message)

    def add_attention_v2(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: Any, causal_kind: Any
    ) -> Any:
        return self._add(
            attention.IAttention, [query, key, value], norm_op=norm_op, causal_kind=causal_kind
        )

    def add_cast(self, input: ITensor, to_type: DataType) -> Any:
        return self._add(pointwise.ICastLayer, [input], to_type=to_type)

    def add_concatenation(self, inputs: Iterable[ITensor]) -> Any:
        return self._add(shaping.IConcatenationLayer, inputs)

    def add_constant(self, shape: Ints, weights: Any) -> Any:
        return self._add(shaping.IConstantLayer, [], shape=shape, weights=weights)

    def add_convolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Ints,
        kernel: Any,
        bias: Any = None,
    ) -> Any:
        return self._add(
            windows.IConvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: Any, exclusive: bool, reverse: bool
    ) -> Any:
        return self._add(
            reductions.ICumulativeLayer, [input, axis], op=op, exclusive=exclusive, reverse=reverse
        )

    def add_deconvolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Ints,
        kernel: Any,
        bias: Any = None,
    ) -> Any:
        return self._add(
            windows.IDeconvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_dequantize(self, input: ITensor, scale: ITensor, output_type: Any = None) -> Any:
        return self._add(quantization.IDequantizeLayer, [input, scale], **_typed(output_type))

    def add_dynamic_quantize(
        self,
        input: ITensor,
        axis: int,
        block_size: int,
        output_type: DataType,
        scale_type: DataType,
    ) -> Any:
        return self._add(
            quantization.IDynamicQuantizeLayer,
            [input],
            axis=axis,
            block_size=block_size,
            to_type=output_type,
            scale_type=scale_type,
        )

    def add_dynamic_quantize_v2(
        self, input: ITensor, block_shape: Ints, output_type: DataType, scale_type: DataType
    ) -> Any:
        return self._add(
            quantization.IDynamicQuantizeLayer,
            [input],
            block_shape=block_shape,
            to_type=output_type,
            scale_type=scale_type,
        )

    def add_einsum(self, inputs: Iterable[ITensor], equation: str) -> Any:
        return self._add(products.IEinsumLayer, inputs, equation=equation)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: Any) -> Any:
        return self._add(pointwise.IElementWiseLayer, [input1, input2], op=op)

    def add_fill(self, shape: Ints, op: Any, output_type: Any = None) -> Any:
        return self._add(shaping.IFillLayer, [], shape=shape, operation=op, **_typed(output_type))

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        return self._add(indexing.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(
        self, input: ITensor, indices: ITensor, mode: Any = GatherMode.DEFAULT
    ) -> Any:
        return self._add(indexing.IGatherLayer, [input, indices], mode=mode)

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> Any:
        return self._add(sampling.IGridSampleLayer, [input, grid])

    def add_identity(self, input: ITensor) -> Any:
        return self._add(pointwise.IIdentityLayer, [input])

    def add_kv_cache_update(
        self, cache: ITensor, update: ITensor, write_indices: ITensor, cache_mode: Any
    ) -> Any:
        return self._add(
            attention.IKVCacheUpdateLayer, [cache, update, write_indices], cache_mode=cache_mode
        )

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> Any:
        return self._add(
            windows.ILRNLayer, [input], window_size=window, alpha=alpha, beta=beta, k=k
        )

    def add_matrix_multiply(self, input0: ITensor, op0: Any, input1: ITensor, op1: Any) -> Any:
        return self._add(products.IMatrixMultiplyLayer, [input0, input1], op0=op0, op1=op1)

    def add_moe(
        self,
        hidden_states: ITensor,
        selected_experts_for_tokens: ITensor,
        scores_for_selected_experts: ITensor,
    ) -> Any:
        inputs = [hidden_states, selected_experts_for_tokens, scores_for_selected_experts]
        return self._add(experts.IMoELayer, inputs)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType = DataType.INT32,
    ) -> Any:
        return self._add(
            indexing.INMSLayer,
            [boxes, scores, max_output_boxes_per_class],
            indices_type=indices_type,
        )

    def add_non_zero(self, input: ITensor, indices_type: DataType = DataType.INT32) -> Any:
        return self._add(indexing.INonZeroLayer, [input], indices_type=indices_type)

    def add_normalization(
        self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int
    ) -> Any:
        return self._add(reductions.INormalizationLayer, [input, scale, bias], axes=axesMask)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> Any:
        return self._add(indexing.IOneHotLayer, [indices, values, depth], axis=axis)

    def add_padding_nd(self, input: ITensor, pre_padding: Ints, post_padding: Ints) -> Any:
        return self._add(
            windows.IPaddingLayer, [input], pre_padding_nd=pre_padding, post_padding_nd=post_padding
        )

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> Any:
        return self._add(pointwise.IParametricReLULayer, [input, slopes])

    def add_plugin_v2(self, inputs: Iterable[ITensor], plugin: Any) -> Any:
        return self._add(plugins.IPluginV2Layer, inputs, plugin=plugin)

    def add_pooling_nd(self, input: ITensor, type: Any, window_size: Ints) -> Any:
        return self._add(windows.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: Any = None) -> Any:
        return self._add(quantization.IQuantizeLayer, [input, scale], **_typed(output_type))

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> Any:
        return self._add(reductions.IRaggedSoftMaxLayer, [input, bounds])

    def add_reduce(self, input: ITensor, op: Any, axes: int, keep_dims: bool) -> Any:
        return self._add(reductions.IReduceLayer, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_resize(self, input: ITensor) -> Any:
        return self._add(sampling.IResizeLayer, [input])

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> Any:
        return self._add(indexing.IReverseSequenceLayer, [input, sequence_lens])

    def add_rotary_embedding(
        self,
        input: ITensor,
        cos_cache: ITensor,
        sin_cache: ITensor,
        interleaved: bool,
        rotary_embedding_dim: int,
    ) -> Any:
        return self._add(
            attention.IRotaryEmbeddingLayer,
            [input, cos_cache, sin_cache],
            interleaved=interleaved,
            rotary_embedding_dim=rotary_embedding_dim,
        )

    def add_scale(
        self, input: ITensor, mode: Any, shift: Any = None, scale: Any = None, power: Any = None
    ) -> Any:
        return self._add(
            pointwise.IScaleLayer, [input], mode=mode, shift=shift, scale=scale, power=power
        )

    def add_scale_nd(
        self,
        input: ITensor,
        mode: Any,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: Any = None,
    ) -> Any:
        return self._add(
            pointwise.IScaleLayer,
            [input],
            mode=mode,
            shift=shift,
            scale=scale,
            power=power,
            channel_axis=channel_axis,
        )

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: Any) -> Any:
        return self._add(indexing.IScatterLayer, [data, indices, updates], mode=mode)

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> Any:
        return self._add(pointwise.ISelectLayer, [condition, then_input, else_input])

    def add_shape(self, input: ITensor) -> Any:
        return self._add(shaping.IShapeLayer, [input])

    def add_shuffle(self, input: ITensor) -> Any:
        return self._add(shaping.IShuffleLayer, [input])

    def add_slice(self, input: ITensor, start: Ints, shape: Ints, stride: Ints) -> Any:
        return self._add(slicing.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_softmax(self, input: ITensor) -> Any:
        return self._add(reductions.ISoftMaxLayer, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(shaping.ISqueezeLayer, [input, axes])

    def add_topk(
        self, input: ITensor, op: Any, k: int, axes: int, indices_type: DataType = DataType.INT32
    ) -> Any:
        return self._add(
            indexing.ITopKLayer, [input], op=op, k=k, axes=axes, indices_type=indices_type
        )

    def add_unary(self, input: ITensor, op: Any) -> Any:
        return self._add(pointwise.IUnaryLayer, [input], op=op)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(shaping.IUnsqueezeLayer, [input, axes])

    def add_attention(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: Any, causal: bool
    ) -> Any:
        kind = CausalMaskKind.UPPER_LEFT if causal else CausalMaskKind.NONE
        return self.add_attention_v2(query, key, value, norm_op, kind)

    def add_normalization_v2(
        self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int
    ) -> Any:
        if layer := self.add_normalization(input, scale, bias, axesMask):
            layer._by_channel = True
        return layer

    def add_plugin_v3(
        self, inputs: Iterable[ITensor], shape_inputs: Iterable[ITensor], plugin: Any
    ) -> Any:
        """Shape inputs follow the others, as in a node."""
        return self._add(plugins.IPluginV3Layer, chain(inputs, shape_inputs or ()), plugin=plugin)

    def add_plugin(self, func: Any, aot: bool | None = None) -> Any:
        """Takes the result of a `tensorrt.plugin` op, or the arguments of `add_plugin_v3`."""
        if hasattr(func, "choosing"):
            jit = self.get_flag(NetworkDefinitionCreationFlag.PREFER_JIT_PYTHON_PLUGINS)
            func = tuple(func.choosing(aot, jit))
        is_three = isinstance(func, tuple) and len(func) == 3
        return self.add_plugin_v3(*(func if is_three else ([], [], func)))


def _typed(output_type: Any) -> dict[str, Any]:
    return {} if output_type is None else {"to_type": output_type}
