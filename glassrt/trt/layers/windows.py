"""Layers that slide a window over the last axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from glassrt.trt.basics import Dims
from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, dims, flat_weights, integer, member, real
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import PaddingMode, PoolingType

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer

_SPATIAL = range(1, 4)
_SAME = (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER)


def _each(number: int) -> Callable[[Any], Dims]:
    return lambda layer: Dims([number] * len(layer._window))


class _Windowed(ILayer):
    stride_nd = Attribute(dims(1, _SPATIAL), _each(1))
    pre_padding = Attribute(dims(None, _SPATIAL), _each(0))
    post_padding = Attribute(dims(None, _SPATIAL), _each(0))
    padding_mode = Attribute(member(PaddingMode), PaddingMode.EXPLICIT_ROUND_DOWN)

    @property
    def padding_nd(self) -> Dims:
        return self.pre_padding

    @padding_nd.setter
    def padding_nd(self, padding: Any) -> None:
        self.pre_padding = self.post_padding = padding

    @property
    def _window(self) -> Dims:
        raise NotImplementedError

    def _slide(self, w: Writer, x: Operand, *weights: Any) -> Operand:
        raise NotImplementedError

    def _write(self, w: Writer, x: Operand, *weights: Any) -> Operand:
        """All axes before the channels are batch axes."""
        count = len(self._window)
        for name in ("stride_nd", "pre_padding", "post_padding", "dilation_nd"):
            given = getattr(self, name, self._window)
            require(len(given) == count, f"{name} is {given}, but the window has {count} axes")
        lead = x.rank - count - 1
        require(lead >= 1, f"{x} needs a batch axis, channels and {count} spatial axes")
        if lead == 1:
            return self._slide(w, x, *weights)
        sizes = x.sizes()
        y = self._slide(w, x.reshape([math.prod(sizes[:lead]), *sizes[lead:]]), *weights)
        return y.reshape([*sizes[:lead], *y.sizes()[1:]])

    def _padding(self) -> dict[str, Any]:
        if self.padding_mode in _SAME:
            return {"auto_pad": self.padding_mode.name}
        return {"pads": [*self.pre_padding, *self.post_padding]}


class _Filtering(_Windowed):
    """Inputs 1 and 2 replace the kernel and the bias."""

    _most_inputs = 3
    num_output_maps = Attribute(integer(1))
    num_groups = Attribute(integer(1), 1)
    kernel_size_nd = Attribute(dims(1, _SPATIAL))
    dilation_nd = Attribute(dims(1, _SPATIAL), _each(1))
    kernel = Attribute(flat_weights, replaces=1)
    bias = Attribute(flat_weights, replaces=2)

    @property
    def _window(self) -> Dims:
        return self.kernel_size_nd

    def _leading_sizes(self, channels: int) -> list[int]:
        """The kernel's first two."""
        raise NotImplementedError

    def _filter(
        self, w: Writer, x: Operand, kernel: Operand, bias: Operand | None, **window: Any
    ) -> Operand:
        raise NotImplementedError

    def _slide(
        self, w: Writer, x: Operand, kernel: Operand | None = None, bias: Operand | None = None
    ) -> Operand:
        maps, groups, channels = self.num_output_maps, self.num_groups, x.shape[1]
        require(kernel or self.kernel.size, "it has no kernel")
        if channels < 0:
            count = math.prod(kernel.shape) if kernel else self.kernel.size
            channels = count * groups // (maps * math.prod(self._window))
        require(
            channels % groups == maps % groups == 0,
            f"{groups} groups do not divide {channels} channels and {maps} output maps",
        )
        shape = [*self._leading_sizes(channels), *self._window]
        kernel = kernel.reshape(shape) if kernel else w.weights("kernel", "KERNEL", shape)
        bias = bias.reshape([maps]) if bias else w.weights("bias", "BIAS", [maps])
        assert kernel is not None
        require(x.is_float and kernel.is_float, f"{x} and its kernel {kernel} must be floats")
        window = {"strides": self.stride_nd, "dilations": self.dilation_nd, "group": groups}
        return self._filter(w, x, kernel.cast(x.dtype), bias and bias.cast(x.dtype), **window)


class IConvolutionLayer(_Filtering):
    _kind = LayerType.CONVOLUTION

    def _leading_sizes(self, channels: int) -> list[int]:
        return [self.num_output_maps, channels // self.num_groups]

    def _filter(
        self, w: Writer, x: Operand, kernel: Operand, bias: Operand | None, **window: Any
    ) -> Operand:
        padding = self._padding()
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            after = [amount + step - 1 for amount, step in zip(self.post_padding, self.stride_nd)]
            padding = {"pads": [*self.pre_padding, *after]}
        return w.op("Conv", x, kernel, bias, **window, **padding)


class IDeconvolutionLayer(_Filtering):
    _kind = LayerType.DECONVOLUTION

    def _leading_sizes(self, channels: int) -> list[int]:
        return [channels, self.num_output_maps // self.num_groups]

    def _filter(
        self, w: Writer, x: Operand, kernel: Operand, bias: Operand | None, **window: Any
    ) -> Operand:
        before, after = list(self.pre_padding), list(self.post_padding)
        if self.padding_mode in _SAME:
            axes = zip(self._window, self.dilation_nd, self.stride_nd)
            totals = [max((width - 1) * gap + 1 - step, 0) for width, gap, step in axes]
            lower = self.padding_mode == PaddingMode.SAME_LOWER
            before = [(total + lower) // 2 for total in totals]
            after = [total - amount for total, amount in zip(totals, before)]
        require(min(before) >= 0, f"pre_padding is negative: {before}")
        # Converters write ONNX's output_padding as a negative amount at the end.
        window["output_padding"] = [max(-amount, 0) for amount in after]
        pads = before + [max(amount, 0) for amount in after]
        return w.op("ConvTranspose", x, kernel, bias, pads=pads, **window)


class IPoolingLayer(_Windowed):
    _kind = LayerType.POOLING
    type = Attribute(member(PoolingType))
    window_size_nd = Attribute(dims(1, _SPATIAL))
    blend_factor = Attribute(real, 0.0)
    average_count_excludes_padding = Attribute(bool, True)

    @property
    def _window(self) -> Dims:
        return self.window_size_nd

    def _slide(self, w: Writer, x: Operand) -> Operand:
        window = {"kernel_shape": self._window, "strides": self.stride_nd, **self._padding()}
        window["ceil_mode"] = int(self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP)
        if self.type == PoolingType.MAX:
            return w.op("MaxPool", x, **window)
        if x.shape[2:] == list(self._window) and not any(window.get("pads", [1])):
            mean = w.op("GlobalAveragePool", x)
        else:
            included = int(not self.average_count_excludes_padding)
            mean = w.op("AveragePool", x, count_include_pad=included, **window)
        if self.type == PoolingType.AVERAGE:
            return mean
        return w.op("MaxPool", x, **window) * (1 - self.blend_factor) + mean * self.blend_factor


class IPaddingLayer(ILayer):
    _kind = LayerType.PADDING
    pre_padding_nd = Attribute(dims(None, _SPATIAL))
    post_padding_nd = Attribute(dims(None, _SPATIAL))

    def _write(self, w: Writer, x: Operand) -> Operand:
        before, after = self.pre_padding_nd, self.post_padding_nd
        fits = len(before) == len(after) <= x.rank - w.batch
        require(fits, f"the amounts {before} and {after} do not fit {x}")
        zeros = [0] * (x.rank - len(before))
        return w.op("Pad", x, [*zeros, *before, *zeros, *after])


class ILRNLayer(ILayer):
    _kind = LayerType.LRN
    window_size = Attribute(integer(1))
    alpha = Attribute(real)
    beta = Attribute(real)
    k = Attribute(real)

    def _write(self, w: Writer, x: Operand) -> Operand:
        axis = w.axis(-3, x.rank)
        settings = {"alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return w.op("LRN", x.move(axis, 1), size=self.window_size, **settings).move(1, axis)
