"""Layers that interpolate."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from glassrt.support import dtypes
from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, dims, integer, member, real
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import (
    InterpolationMode,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
)

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer

_ROUNDINGS = {"HALF_UP": "round_prefer_ceil", "HALF_DOWN": "round_prefer_floor"}
_PADDINGS = {SampleMode.FILL: "zeros", SampleMode.CLAMP: "border", SampleMode.REFLECT: "reflection"}


def _scales(given: Any) -> list[float]:
    scales = list(map(real, given))
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"{scales} must be positive")
    return scales


class IResizeLayer(ILayer):
    """Of `shape` and `scales`, the one that was set last counts."""

    _kind = LayerType.RESIZE
    _most_inputs, _shape_inputs = 2, (1,)
    shape = Attribute(dims(0), replaces=1)
    scales = Attribute(_scales, lambda layer: [], replaces=1)
    resize_mode = Attribute(member(InterpolationMode), InterpolationMode.NEAREST)
    coordinate_transformation = Attribute(
        member(ResizeCoordinateTransformation), ResizeCoordinateTransformation.ASYMMETRIC
    )
    selector_for_single_pixel = Attribute(member(ResizeSelector), ResizeSelector.FORMULA)
    nearest_rounding = Attribute(member(ResizeRoundMode), ResizeRoundMode.FLOOR)
    exclude_outside = Attribute(integer(0, 1), 0)
    cubic_coeff = Attribute(real, -0.75)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "scales"):
            self._attributes.pop("scales" if name == "shape" else "shape", None)
        super().__setattr__(name, value)

    def _write(self, w: Writer, x: Operand, shape: Operand | None = None) -> Operand:
        given = shape.elements() if shape else self.shape or self.scales
        require(len(given) == x.rank - w.batch, f"it needs a size or a scale for each axis of {x}")
        if shape or self.shape:
            sizes = [*x.sizes()[: w.batch], *given]
        else:  # coordinates follow the ratio of the sizes, so the scales serve only to find those
            scales = w.constant([*[1] * w.batch, *given], dtypes.FLOAT32)
            sizes = w.op("Resize", x, None, scales).sizes()
        transform = self.coordinate_transformation.name.lower()
        if transform == "half_pixel" and self.selector_for_single_pixel == ResizeSelector.UPPER:
            transform = "pytorch_half_pixel"
        rounding = self.nearest_rounding.name
        method = {
            "mode": self.resize_mode.name.lower(),
            "coordinate_transformation_mode": transform,
            "nearest_mode": _ROUNDINGS.get(rounding, rounding.lower()),
            "exclude_outside": self.exclude_outside,
            "cubic_coeff_a": self.cubic_coeff,
        }
        return w.op("Resize", x, None, None, sizes, **method)


class IGridSampleLayer(ILayer):
    _kind = LayerType.GRID_SAMPLE
    interpolation_mode = Attribute(member(InterpolationMode), InterpolationMode.LINEAR)
    align_corners = Attribute(bool, False)
    sample_mode = Attribute(member(SampleMode, *_PADDINGS), SampleMode.FILL)

    def _write(self, w: Writer, x: Operand, grid: Operand) -> Operand:
        return w.op(
            "GridSample",
            *w.same_type(x, grid),
            mode=self.interpolation_mode.name.lower(),
            padding_mode=_PADDINGS[self.sample_mode],
            align_corners=int(self.align_corners),
        )
