"""Layers that make tensors, or rearrange their elements."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from glassrt.support import dtypes
from glassrt.trt.basics import Dims
from glassrt.trt.enums import NUMPY_TYPES, DataType, LayerType
from glassrt.trt.layers.attributes import (
    Attribute,
    Permutation,
    dims,
    flat_weights,
    integer,
    member,
    permutation,
    real,
)
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import FillOperation

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer


def third_from_last(layer: ILayer) -> int:
    """The channels of an image, and the default axis of several layers."""
    return max(len(layer._inputs[0].shape) - 3, 0)  # type: ignore[union-attr]


def _number(value: Any) -> float:
    return int(value) if isinstance(value, int | np.integer) else real(value)


class IConstantLayer(ILayer):
    _kind = LayerType.CONSTANT
    _converts = True  # it has no precision to set
    shape = Attribute(dims(0))
    weights = Attribute(flat_weights)

    def _set_up(self, inputs: Any, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            getattr(type(self), name).assign(self, value)
        count, shape = self.weights.size, self.shape
        require(count == math.prod(shape), f"weights has {count} values, but the shape is {shape}")
        super()._set_up(inputs, {})

    def _write(self, w: Writer) -> Operand | None:
        return w.weights("weights", "CONSTANT", [*[1] * w.batch, *self.shape])


class IShapeLayer(ILayer):
    _kind = LayerType.SHAPE
    _converts = _needs_explicit_batch = True

    def _write(self, w: Writer, x: Operand) -> Operand:
        return w.op("Shape", x)


class IShuffleLayer(ILayer):
    _kind = LayerType.SHUFFLE
    _most_inputs, _shape_inputs = 2, (1,)
    first_transpose = Attribute(permutation, lambda layer: Permutation())
    reshape_dims = Attribute(dims(-1), replaces=1)
    second_transpose = Attribute(permutation, lambda layer: Permutation())
    zero_is_placeholder = Attribute(bool, True)

    def _write(self, w: Writer, x: Operand, shape: Operand | None = None) -> Operand:
        x = self._permuted(w, x, "first_transpose")
        literal_zero = int(not self.zero_is_placeholder)
        if shape is not None:
            require(shape.rank == 1 and not shape.is_float, f"{shape} is not a shape")
            x = w.op("Reshape", x, shape.cast(dtypes.INT64), allowzero=literal_zero)
        elif self.reshape_dims is not None:
            batch = [x.size(0)] if w.batch else []
            x = w.op("Reshape", x, [*batch, *self.reshape_dims], allowzero=literal_zero)
        return self._permuted(w, x, "second_transpose")

    def _permuted(self, w: Writer, x: Operand, attribute: str) -> Operand:
        given, rank = getattr(self, attribute), x.rank - w.batch
        order = [*given[:rank], *range(len(given), rank)]
        require(sorted(order) == list(range(rank)), f"{attribute} {given} does not fit {x}")
        return x.transpose([*range(w.batch), *(axis + w.batch for axis in order)])


class ISqueezeLayer(ILayer):
    _kind = LayerType.SQUEEZE
    _shape_inputs, _needs_explicit_batch = (1,), True

    def _write(self, w: Writer, x: Operand, axes: Operand) -> Operand:
        return x.squeeze(*axes.constant_elements("axes"))


class IUnsqueezeLayer(ILayer):
    _kind = LayerType.UNSQUEEZE
    _shape_inputs, _needs_explicit_batch = (1,), True

    def _write(self, w: Writer, x: Operand, axes: Operand) -> Operand:
        return x.unsqueeze(*axes.constant_elements("axes"))


class IConcatenationLayer(ILayer):
    _kind = LayerType.CONCATENATION
    axis = Attribute(integer(), third_from_last)

    def _write(self, w: Writer, *pieces: Operand) -> Operand:
        w.same_rank(*pieces)
        if w.batch and (x := next((x for x in pieces if x.shape[0] != 1), None)):
            batch = [x.size(0), *[1] * (x.rank - 1)]  # constants have none
            pieces = tuple(x.expand(batch) if x.shape[0] == 1 else x for x in pieces)
        return w.op("Concat", *w.same_type(*pieces), axis=w.axis(self.axis, pieces[0].rank))


class IFillLayer(ILayer):
    _kind = LayerType.FILL
    _most_inputs, _shape_inputs = 3, (0,)
    _converts = _needs_explicit_batch = True
    shape = Attribute(dims(), replaces=0)
    operation = Attribute(member(FillOperation))
    alpha = Attribute(_number, 0.0, replaces=1)
    beta = Attribute(_number, 1.0, replaces=2)
    to_type = Attribute(member(DataType), lambda layer: layer._converted_to or layer._alpha_type)

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int) and self.to_type == DataType.INT64

    @property
    def _alpha_type(self) -> DataType:
        alpha = self.get_input(1)
        return alpha._own_dtype if alpha else DataType.FLOAT

    def _write(
        self,
        w: Writer,
        shape: Operand | None = None,
        alpha: Operand | None = None,
        beta: Operand | None = None,
    ) -> Operand:
        sizes = shape.as_sizes() if shape else Dims(self.shape)
        dtype, is_line = NUMPY_TYPES[self.to_type], self.operation == FillOperation.LINSPACE
        wide = dtypes.compute_type(dtype) if dtypes.is_float(dtype) else dtypes.INT64
        start = alpha.cast(wide).reshape([]) if alpha else w.constant(self.alpha, wide)
        step = beta.cast(wide) if beta else w.constant([self.beta], wide)
        if is_line:
            problem = f"beta must have one step for each of the {len(sizes)} axes, but is {step}"
            require(np.prod(step.shape) == len(sizes) or not sizes, problem)
            for axis, size in enumerate(sizes):
                indices = w.arange(size).cast(wide).along(axis, len(sizes))
                start = start + indices * step.reshape([len(sizes)]).take(axis)
            return start.cast(dtype)
        require(dtypes.is_float(dtype), f"random values cannot be {dtype}")
        like, step = w.op("ConstantOfShape", sizes), step.reshape([])
        if self.operation == FillOperation.RANDOM_UNIFORM:
            return (w.op("RandomUniformLike", like).cast(wide) * (step - start) + start).cast(dtype)
        return (w.op("RandomNormalLike", like).cast(wide) * step + start).cast(dtype)
