"""Layers that quantize and dequantize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes

from glassrt.support import dtypes
from glassrt.trt.basics import Dims
from glassrt.trt.enums import NUMPY_TYPES, DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, dims, integer, member
from glassrt.trt.layers.base import ILayer, require

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer

_NARROW = (DataType.INT8, DataType.UINT8, DataType.FP8, DataType.INT4, DataType.FP4)
_FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16)


class _Scaling(ILayer):
    """The scale's shape says whether it is for the tensor, along `axis`, or for blocks."""

    _most_inputs = 3
    _converts = _needs_explicit_batch = True
    axis = Attribute(integer(), -1)
    block_shape = Attribute(dims(-1), lambda layer: Dims())

    def _fitted(
        self, w: Writer, x: Operand, table: Operand | None
    ) -> tuple[Operand | None, dict[str, int]]:
        """A scale or a zero point as ONNX takes it, and the attributes that say how."""
        if table is None or all(size == 1 for size in table.shape):
            return table and table.reshape([]), {}
        if table.rank == 1:
            return table, {"axis": w.axis(self.axis, x.rank)}
        require(table.rank == x.rank, f"the scale {table} does not fit {x}")
        axis, *others = [a for a, size in enumerate(table.shape) if size != 1]
        if not others and table.shape[axis] == x.shape[axis]:
            return table.reshape([table.size(axis)]), {"axis": axis}
        blocks = {a: size for a in range(x.rank) if (size := self._block(x, table, a)) != 1}
        axis = max((a for a in blocks if blocks[a] > 0), default=x.rank - 1)
        for other in blocks.keys() - {axis}:  # ONNX has blocks along one axis only
            rows = w.arange(x.size(other))
            table = table.take(rows / blocks[other] if blocks[other] > 0 else rows * 0, other)
        return table, {"axis": axis, "block_size": max(blocks.get(axis, 1), 1)}

    def _block(self, x: Operand, table: Operand, axis: int) -> int:
        """How many elements share a scale along an axis, or -1 if all of a dynamic one do."""
        size, count = x.shape[axis], table.shape[axis]
        if self.block_shape:
            require(len(self.block_shape) == x.rank, f"block_shape does not fit {x}")
            return self.block_shape[axis] if self.block_shape[axis] > 0 else size
        if size == count:
            return 1
        require(count == 1 or min(size, count) > 0, f"the scale {table} needs block_shape for {x}")
        return size if count == 1 else math.ceil(size / count)


class IQuantizeLayer(_Scaling):
    _kind = LayerType.QUANTIZE
    to_type = Attribute(
        member(DataType, *_NARROW),
        lambda layer: layer._converted_to if layer._converted_to in _NARROW else DataType.INT8,
    )

    def _write(self, w: Writer, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
        dtype = NUMPY_TYPES[self.to_type]
        table, layout = self._fitted(w, x, scale)
        zero = self._fitted(w, x, zero and zero.cast(dtype))[0]
        return w.op("QuantizeLinear", x, table, zero, output_dtype=dtype, **layout)


class IDequantizeLayer(_Scaling):
    _kind = LayerType.DEQUANTIZE
    to_type = Attribute(
        member(DataType, *_FLOATS),
        lambda layer: layer._converted_to if layer._converted_to in _FLOATS else DataType.FLOAT,
    )

    def _write(self, w: Writer, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
        is_narrow = x.dtype == dtypes.INT32 or any(x.dtype == NUMPY_TYPES[t] for t in _NARROW)
        require(is_narrow, f"{x} is not quantized")
        table, layout = self._fitted(w, x, scale)
        zero = self._fitted(w, x, zero and zero.cast(x.dtype))[0]
        dtype = NUMPY_TYPES[self.to_type]
        return w.op("DequantizeLinear", x, table, zero, output_dtype=dtype, **layout)


class IDynamicQuantizeLayer(ILayer):
    """Gives the values and each block's scale. FP8 scales are in units of input 1."""

    _kind = LayerType.DYNAMIC_QUANTIZE
    _most_inputs, _output_count = 2, 2
    _converts = _needs_explicit_batch = True
    axis = Attribute(integer(), -1)
    block_size = Attribute(integer(1), 16)
    block_shape = Attribute(dims(-1), lambda layer: Dims())
    to_type = Attribute(member(DataType, DataType.FP8, DataType.FP4))
    scale_type = Attribute(member(DataType, *_FLOATS, DataType.FP8, DataType.E8M0))

    def _write(self, w: Writer, x: Operand, unit: Operand | None = None) -> Sequence[Operand]:
        blocks = list(self.block_shape) or [1] * x.rank
        if not self.block_shape:
            blocks[w.axis(self.axis, x.rank)] = self.block_size
        fits = all(block and (n < 0 or n % block == 0) for n, block in zip(x.shape, blocks))
        require(fits and len(blocks) == x.rank, f"blocks of {blocks} do not divide {x}")
        split: list[Any] = []
        for size, block in zip(x.sizes(), blocks):
            split += [1, size] if block < 0 else [w.vector([size]) / block, block]
        inner, dtype = range(1, 2 * x.rank, 2), NUMPY_TYPES[self.to_type]
        values = x.cast(dtypes.FLOAT32).reshape(split)
        exact = w.op("ReduceMax", w.op("Abs", values), inner) / float(ml_dtypes.finfo(dtype).max)
        factor = unit.cast(dtypes.FLOAT32).reshape([]) if unit else 1
        scales = (exact / factor).cast(self.scale_type)  # a power of two is rounded up
        steps = scales.cast(dtypes.FLOAT32) * factor
        steps = w.op("Where", steps > 0, steps, w.constant(math.inf, steps.dtype))  # gives zeros
        one = w.constant(1, dtypes.FLOAT32)
        narrow = w.op(
            "QuantizeLinear", (values / steps).reshape(x.sizes()), one, output_dtype=dtype
        )
        return narrow, scales.squeeze(*inner)
