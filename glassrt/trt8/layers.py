"""Release 8's layers: the fully connected one, and the attributes that have no `_nd`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from glassrt import trt
from glassrt.support import dtypes
from glassrt.trt.layers.attributes import Attribute, flat_weights, integer
from glassrt.trt.layers.base import require
from glassrt.trt8.enumerations import LayerType

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer


def _alias(name: str) -> property:
    return property(
        lambda layer: getattr(layer, name), lambda layer, value: setattr(layer, name, value)
    )


class IConvolutionLayer(trt.IConvolutionLayer):
    kernel_size, stride = _alias("kernel_size_nd"), _alias("stride_nd")
    padding, dilation = _alias("padding_nd"), _alias("dilation_nd")


class IDeconvolutionLayer(trt.IDeconvolutionLayer):
    kernel_size, stride = _alias("kernel_size_nd"), _alias("stride_nd")
    padding = _alias("padding_nd")


class IPoolingLayer(trt.IPoolingLayer):
    window_size, stride = _alias("window_size_nd"), _alias("stride_nd")
    padding = _alias("padding_nd")


class IPaddingLayer(trt.IPaddingLayer):
    pre_padding, post_padding = _alias("pre_padding_nd"), _alias("post_padding_nd")


class IResizeLayer(trt.IResizeLayer):
    @property
    def align_corners(self) -> bool:
        return self.coordinate_transformation == trt.ResizeCoordinateTransformation.ALIGN_CORNERS

    @align_corners.setter
    def align_corners(self, aligned: bool) -> None:
        name = "ALIGN_CORNERS" if aligned else "ASYMMETRIC"
        self.coordinate_transformation = trt.ResizeCoordinateTransformation[name]


class IShapeLayer(trt.IShapeLayer):
    def _write(self, w: Writer, x: Operand) -> Operand:
        return super()._write(w, x).cast(dtypes.INT32)


class IFullyConnectedLayer(trt.ILayer):
    """Flattens the last three axes, and ends in [outputs, 1, 1]."""

    _kind = LayerType.FULLY_CONNECTED
    _most_inputs = 3
    num_output_channels = Attribute(integer(1))
    kernel = Attribute(flat_weights, replaces=1)
    bias = Attribute(flat_weights, replaces=2)

    def _write(self, w: Writer, x: Operand, kernel: Any = None, bias: Any = None) -> Operand:
        require(x.rank - w.batch >= 3, f"{x} needs three axes to flatten")
        require(kernel or self.kernel.size, "it has no kernel")
        outputs, lead = self.num_output_channels, x.sizes()[:-3]
        count = math.prod(kernel.shape) if kernel else self.kernel.size
        shape = [outputs, count // outputs if -1 in x.shape[-3:] else math.prod(x.shape[-3:])]
        kernel = kernel.reshape(shape) if kernel else w.weights("kernel", "KERNEL", shape)
        bias = bias.reshape([outputs]) if bias else w.weights("bias", "BIAS", [outputs])
        rows = x.reshape([math.prod(lead), shape[1]])
        y = w.op("MatMul", rows, kernel.cast(x.dtype).move(0, 1))
        return (y + bias.cast(x.dtype) if bias else y).reshape([*lead, outputs, 1, 1])


OWN_LAYERS = {
    kind.__bases__[0]: kind
    for kind in (
        IConvolutionLayer,
        IDeconvolutionLayer,
        IPoolingLayer,
        IPaddingLayer,
        IResizeLayer,
        IShapeLayer,
    )
}
