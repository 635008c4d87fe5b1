"""Layers that sum, scan or normalize along axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from glassrt.support import dtypes
from glassrt.trt.enums import DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, integer, member, one_axis, real
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import CumulativeOperation, ReduceOperation
from glassrt.trt.layers.shaping import third_from_last

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer


class IReduceLayer(ILayer):
    _kind = LayerType.REDUCE
    op = Attribute(member(ReduceOperation))
    axes = Attribute(integer(1))
    keep_dims = Attribute(bool)

    def _write(self, w: Writer, x: Operand) -> Operand:
        kind = "Mean" if self.op == ReduceOperation.AVG else self.op.name.title()
        return w.op(f"Reduce{kind}", x, w.axes(self.axes, x.rank), keepdims=int(self.keep_dims))


class ICumulativeLayer(ILayer):
    _kind = LayerType.CUMULATIVE
    _shape_inputs, _needs_explicit_batch = (1,), True
    op = Attribute(member(CumulativeOperation))
    exclusive = Attribute(bool)
    reverse = Attribute(bool)

    def _write(self, w: Writer, x: Operand, axis: Operand) -> Operand:
        axes = axis.constant_elements("axis")
        require(len(axes) == 1, f"its axis must be one number, not {axis}")
        settings = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        return w.op("CumSum", x, w.axis(axes[0], x.rank), **settings)


class ISoftMaxLayer(ILayer):
    _kind = LayerType.SOFTMAX
    axes = Attribute(one_axis, lambda layer: 1 << third_from_last(layer))

    def _write(self, w: Writer, x: Operand) -> Operand:
        return w.op("Softmax", x, axis=w.axes(self.axes, x.rank)[0])


class IRaggedSoftMaxLayer(ILayer):
    """Each row has its length in `bounds`, and zeros beyond that."""

    _kind = LayerType.RAGGED_SOFTMAX

    def _write(self, w: Writer, x: Operand, bounds: Operand) -> Operand:
        w.same_rank(x, bounds)
        require(
            x.rank >= 2 and bounds.shape[-1] == 1, f"{bounds} must have one length for each row"
        )
        inside = w.arange(x.size(-1)) < bounds.cast(dtypes.INT64)
        weights = w.op("Softmax", w.op("Where", inside, x, w.constant(-math.inf, x.dtype)), axis=-1)
        return w.op("Where", inside, weights, w.constant(0, x.dtype))


class INormalizationLayer(ILayer):
    _kind = LayerType.NORMALIZATION
    _needs_explicit_batch = True
    _by_channel = False  # whether groups have a scale for each channel, and not for each group
    epsilon = Attribute(real, 1e-5)
    axes = Attribute(integer(1))
    num_groups = Attribute(integer(1), 1)
    compute_precision = Attribute(member(DataType), DataType.FLOAT)  # it is never less than FP32

    @property
    def is_v2(self) -> bool:
        return self._by_channel

    def _write(self, w: Writer, x: Operand, scale: Operand, bias: Operand) -> Operand:
        w.same_rank(x, scale, bias)
        axes, epsilon = w.axes(self.axes, x.rank), self.epsilon
        parameters = [scale.cast(x.dtype), bias.cast(x.dtype)]
        if self.num_groups != 1:
            vectors = [self._for_channels(w, x, parameter) for parameter in parameters]
            return w.op(
                "GroupNormalization", x, *vectors, num_groups=self.num_groups, epsilon=epsilon
            )
        per_channel = [1, *x.shape[1:2], *[1] * (x.rank - 2)]
        if axes == list(range(2, x.rank)) and scale.shape == bias.shape == per_channel:
            vectors = [parameter.reshape([x.size(1)]) for parameter in parameters]
            return w.op("InstanceNormalization", x, *vectors, epsilon=epsilon)
        order = [axis for axis in range(x.rank) if axis not in axes] + axes
        moved = (operand.transpose(order) for operand in (x, *parameters))
        y = w.op("LayerNormalization", *moved, axis=-len(axes), epsilon=epsilon)
        return y.transpose([order.index(axis) for axis in range(x.rank)])

    def _for_channels(self, w: Writer, x: Operand, parameter: Operand) -> Operand:
        require(x.rank >= 2, f"{x} has no channels to group")
        channels, groups = x.size(1), self.num_groups
        if self._by_channel:
            return parameter.reshape([channels])
        problem = f"{parameter} must have one value for each of the {groups} groups"
        require(math.prod(parameter.shape) == groups, problem)
        width = w.vector([channels]) / groups
        return parameter.reshape([groups, 1]).expand([1, width]).reshape([channels])
