"""A mixture of experts, each of which is a gated MLP."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from glassrt.support import dtypes
from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, member, real
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import MoEActType

if TYPE_CHECKING:
    from glassrt.trt.layers.tensors import ITensor
    from glassrt.trt.layers.writer import Operand, Writer


class IMoELayer(ILayer):
    """Every expert computes every token, and the selected results are then picked."""

    _kind = LayerType.MOE
    _most_inputs, _needs_explicit_batch = 9, True
    activation_type = Attribute(member(MoEActType), MoEActType.NONE)
    swiglu_param_limit = Attribute(real, math.inf)
    swiglu_param_alpha = Attribute(real, 1.0)
    swiglu_param_beta = Attribute(real, 0.0)

    def set_gated_weights(
        self,
        fc_gate_weights: ITensor,
        fc_up_weights: ITensor,
        fc_down_weights: ITensor,
        activation_type: Any,
    ) -> None:
        for index, tensor in enumerate((fc_gate_weights, fc_up_weights, fc_down_weights), 3):
            self.set_input(index, tensor)
        self.activation_type = activation_type

    def set_gated_biases(
        self, fc_gate_biases: ITensor, fc_up_biases: ITensor, fc_down_biases: ITensor
    ) -> None:
        for index, tensor in enumerate((fc_gate_biases, fc_up_biases, fc_down_biases), 6):
            self.set_input(index, tensor)

    def set_swiglu_params(self, limit: float, alpha: float, beta: float) -> None:
        self.swiglu_param_limit = limit
        self.swiglu_param_alpha, self.swiglu_param_beta = alpha, beta

    def _write(
        self, w: Writer, x: Operand, selected: Operand, scores: Operand, *given: Any
    ) -> Operand:
        weights, biases = given[:3], (*given[3:], None, None, None)
        require(len(weights) == 3 and all(weights), "set_gated_weights has not given its weights")
        ranks = {operand.rank for operand in (x, selected, scores, *weights)}
        require(ranks == {3}, "its inputs and weights must have three axes")

        def linear(rows: Operand, number: int) -> Operand:
            y, bias = w.op("MatMul", rows, weights[number].cast(x.dtype)), biases[number]
            return y + bias.cast(x.dtype).unsqueeze(1) if bias else y

        tokens, limit = x.size(0) * x.size(1), self.swiglu_param_limit
        gate, up = (linear(x.reshape([tokens, x.size(2)]), number) for number in (0, 1))
        if limit < math.inf:
            gate, up = gate.at_most(limit), up.at_most(limit).at_least(-limit)
        if self.activation_type == MoEActType.SILU:
            gate = gate * w.op("Sigmoid", gate * self.swiglu_param_alpha)
        results = linear(gate * (up + self.swiglu_param_beta), 2).move(0, 1)
        places = selected.cast(dtypes.INT64).reshape([tokens, selected.size(2), 1])
        picked = w.op("GatherND", results, places, batch_dims=1)
        weighted = picked * scores.cast(x.dtype).reshape(places.sizes())
        return w.op("ReduceSum", weighted, [1], keepdims=0).reshape(x.sizes())
