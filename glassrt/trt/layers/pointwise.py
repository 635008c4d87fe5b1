"""Layers that compute each element from the elements at the same place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from glassrt.trt.enums import DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, flat_weights, integer, member, real
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import ActivationType, ElementWiseOperation, ScaleMode, UnaryOperation
from glassrt.trt.layers.shaping import third_from_last

if TYPE_CHECKING:
    from glassrt.trt.layers.tensors import ITensor
    from glassrt.trt.layers.writer import Operand, Writer

# The operators whose names are not just the members', capitalized.
_OPERATORS = {
    "SUM": "Add",
    "PROD": "Mul",
    "RECIP": "Reciprocal",
    "ISINF": "IsInf",
    "ISNAN": "IsNaN",
}
# The usual alpha and beta, for a script that sets none.
_PARAMETERS = {
    "LEAKY_RELU": (0.01, 0.0),
    "ELU": (1.0, 0.0),
    "SELU": (1.6732632423543772, 1.0507009873554805),
    "SOFTPLUS": (1.0, 1.0),
    "CLIP": (-math.inf, math.inf),
    "HARD_SIGMOID": (0.2, 0.5),
    "SCALED_TANH": (1.0, 1.0),
    "THRESHOLDED_RELU": (1.0, 0.0),
}


def _operator(name: str) -> str:
    return _OPERATORS.get(name) or name.title().replace("_", "")


class IActivationLayer(ILayer):
    _kind = LayerType.ACTIVATION
    type = Attribute(member(ActivationType))
    alpha = Attribute(real, lambda layer: _PARAMETERS.get(layer.type.name, (0.0, 0.0))[0])
    beta = Attribute(real, lambda layer: _PARAMETERS.get(layer.type.name, (0.0, 0.0))[1])

    def _write(self, w: Writer, x: Operand) -> Operand:
        name, alpha, beta = self.type.name, self.alpha, self.beta
        match name:
            case "LEAKY_RELU" | "ELU" | "THRESHOLDED_RELU":
                return w.op(_operator(name), x, alpha=alpha)
            case "SELU":
                return w.op("Selu", x, alpha=alpha, gamma=beta)
            case "HARD_SIGMOID":
                return w.op("HardSigmoid", x, alpha=alpha, beta=beta)
            case "CLIP":
                bounds = (
                    w.constant(n, x.dtype) if math.isfinite(n) else None for n in (alpha, beta)
                )
                return w.op("Clip", x, *bounds)
            case "SOFTPLUS" | "SCALED_TANH":
                y = w.op("Softplus" if name == "SOFTPLUS" else "Tanh", x if beta == 1 else x * beta)
                return y if alpha == 1 else y * alpha
            case "GELU_ERF" | "GELU_TANH":
                return w.op("Gelu", x, approximate="tanh" if name == "GELU_TANH" else "none")
        return w.op(_operator(name), x)


class IUnaryLayer(ILayer):
    _kind = LayerType.UNARY
    op = Attribute(member(UnaryOperation))

    def _write(self, w: Writer, x: Operand) -> Operand:
        return w.op(_operator(self.op.name), x)


class IElementWiseLayer(ILayer):
    _kind = LayerType.ELEMENTWISE
    op = Attribute(member(ElementWiseOperation))

    def _write(self, w: Writer, x: Operand, y: Operand) -> Operand:
        w.same_rank(x, y)
        x, y = w.same_type(x, y)
        if self.op != ElementWiseOperation.FLOOR_DIV:
            return w.op(_operator(self.op.name), x, y)
        if x.is_float:
            return w.op("Floor", x / y)
        # Div rounds toward zero. For sizes, the importer proves that the correction is 0.
        quotient = x / y
        rest = x - quotient * y
        rounded_up = w.op("Or", (x < 0) & (y > 0) & (rest < 0), (y < 0) & (rest > 0))
        return quotient - rounded_up.cast(x.dtype)


class ISelectLayer(ILayer):
    _kind = LayerType.SELECT

    def _write(self, w: Writer, condition: Operand, x: Operand, y: Operand) -> Operand:
        w.same_rank(condition, x, y)
        return w.op("Where", condition, *w.same_type(x, y))


class IParametricReLULayer(ILayer):
    _kind = LayerType.PARAMETRIC_RELU

    def _write(self, w: Writer, x: Operand, slopes: Operand) -> Operand:
        w.same_rank(x, slopes)
        return w.op("PRelu", *w.same_type(x, slopes))


class IScaleLayer(ILayer):
    _kind = LayerType.SCALE
    mode = Attribute(member(ScaleMode))
    shift = Attribute(flat_weights)
    scale = Attribute(flat_weights)
    power = Attribute(flat_weights)
    channel_axis = Attribute(integer(0), third_from_last)

    def _set_up(self, inputs: Sequence[ITensor], attributes: dict[str, Any]) -> None:
        self._check_input(0, inputs[0])
        if "channel_axis" not in attributes:
            x = self._network._inferred(inputs[0])
            require(
                x.rank >= 4, f"its input has {x.rank} axes, and only add_scale_nd takes under 4"
            )
        super()._set_up(inputs, attributes)

    def _write(self, w: Writer, x: Operand) -> Operand:
        shape: list[int] = []
        if self.mode != ScaleMode.UNIFORM:
            shape = x.shape[w.axis(self.channel_axis, x.rank) :]
        if self.mode == ScaleMode.CHANNEL:
            count = max(self.scale.size, self.shift.size, self.power.size)
            shape = [shape[0] if shape[0] >= 0 else count, *[1] * (len(shape) - 1)]
        if scale := w.weights("scale", "SCALE", shape):
            x = x * scale.cast(x.dtype)
        if shift := w.weights("shift", "SHIFT", shape):
            x = x + shift.cast(x.dtype)
        if w.weights("power", "POWER", shape) and (self.power != 1).any():  # it cannot be refitted
            same = (self.power == self.power[0]).all()
            x = w.op(
                "Pow", x, w.constant(self.power[0] if same else self.power.reshape(shape), x.dtype)
            )
        return x


class IIdentityLayer(ILayer):
    _kind = LayerType.IDENTITY
    _converts = True

    def _write(self, w: Writer, x: Operand) -> Operand:
        wanted = self._converted_to
        # With a float, INT8 asks for a precision: it has no scale to convert with.
        return x if wanted is None or (wanted == DataType.INT8 and x.is_float) else x.cast(wanted)


class ICastLayer(ILayer):
    _kind = LayerType.CAST
    _converts = True
    to_type = Attribute(member(DataType))

    def _write(self, w: Writer, x: Operand) -> Operand:
        return x.cast(self.to_type)
