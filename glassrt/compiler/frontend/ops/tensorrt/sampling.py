"""Grid sampling, deformable attention and deformable convolution."""

from __future__ import annotations

import struct

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import real_type
from glassrt.compiler.frontend.ops.sampling import deform_conv, grid_sample
from glassrt.compiler.frontend.ops.tensorrt.declaring import built_in, require_floats
from glassrt.compiler.frontend.registry import Site, static_size
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.sampling import BAD_LEVEL, Sample
from glassrt.ir.taps import Interpolation
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError, UnsupportedError

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
# Five sizes, which the operands have too; mode, padding and align_corners; and a type.
_SERIALIZED_SAMPLER = struct.Struct("<40xii?4x")


@built_in("GridSampler", "grid_sampler")
def grid_sampler(
    x: Value,
    grid: Value,
    *,
    interpolation_mode: int = 0,
    padding_mode: int = 0,
    align_corners: int = 0,
    interpolationmode: int = 0,
    paddingmode: int = 0,
    aligncorners: int = 0,
) -> Value:
    """The exporter of the original plugin leaves out the underscores."""
    require_floats(x=x, grid=grid)
    return grid_sample(
        x,
        grid,
        mode=_named("interpolation_mode", interpolation_mode or interpolationmode, _MODES),
        padding_mode=_named("padding_mode", padding_mode or paddingmode, _PADDINGS),
        align_corners=align_corners or aligncorners,
    )


@built_in("TRT_PluginV2")
def serialized_plugin(
    *inputs: Value, name: str, data: str, version: str = "1", namespace: str = "", site: Site
) -> Value:
    if (name, version) != ("GridSampler", "1"):
        raise UnsupportedError(
            f"it wraps version {version!r} of the plugin {name!r} in that plugin's own binary "
            "form, and only GridSampler's is known. Export the node under its own op type"
        )
    packed = next(a.s for a in site.node.attribute if a.name == "data")
    if len(packed) != _SERIALIZED_SAMPLER.size or len(inputs) != 2 or None in inputs:
        raise ModelError(
            f"GridSampler takes 2 inputs and {_SERIALIZED_SAMPLER.size} bytes of data, "
            f"not {len(inputs)} and {len(packed)}"
        )
    mode, padding, aligned = _SERIALIZED_SAMPLER.unpack(packed)
    return grid_sampler(
        *inputs, interpolation_mode=mode, padding_mode=padding, align_corners=aligned
    )


def _named(attribute: str, number: int, names: tuple[str, ...]) -> str:
    if number not in range(len(names)):
        choices = ", ".join(f"{i} ({name})" for i, name in enumerate(names))
        raise UnsupportedError(f"{attribute} is {number}; the choices are {choices}")
    return names[number]


@built_in("MultiscaleDeformableAttnPlugin_TRT", versions=("1", "2"))
def deformable_attention(
    value: Value, shapes: Value, starts: Value, locations: Value, weights: Value
) -> Value:
    require_floats(value=value, locations=locations, weights=weights)
    if value.rank != 4 or locations.rank != 6:
        raise ShapeError(
            "the value must be [N, pixels, heads, channels], and the locations "
            "[N, queries, heads, levels, points, 2]"
        )
    if not (dtypes.is_integer(shapes.dtype) and dtypes.is_integer(starts.dtype)):
        raise ModelError("the levels' shapes and starts must be integers")
    (batch, pixels, heads, _), queries = value.shape, locations.shape[1]
    levels, points = map(static_size, locations.shape[3:5])
    if levels * points == 0:
        raise ShapeError("there must be at least one level and one point")
    each = (batch, queries, heads, levels, points)
    locations = ops.relabel(locations, (*each, 2), "the locations do not fit the value")
    weights = ops.relabel(weights, each, "the weights do not fit the locations")
    shapes = ops.relabel(shapes, (levels, 2), "each level needs a height and a width")
    starts = ops.relabel(starts, (levels,), "each level needs a start")

    wide, flat = real_type(value.dtype), (batch, queries, heads, levels * points)
    grid = ops.reshape(ops.cast(locations, real_type(locations.dtype)), (*flat, 2)) * 2 - 1
    sources = [value, shapes, starts]
    spaces: tuple[tuple[int, ...], ...] = ()
    if shapes.array is not None and starts.array is not None:
        sources, spaces = [], tuple(map(tuple, shapes.array.tolist()))
        for start, (height, width) in zip(starts.array.tolist(), spaces):
            ops.require_le(0, min(start, height, width), BAD_LEVEL)
            ops.require_le(start + height * width, pixels, BAD_LEVEL)
            sources.append(ops.slice_axis(value, 1, start, height * width))
    op = Sample(Interpolation(), (points,) * levels, spaces)
    found = apply(op, grid, ops.reshape(ops.cast(weights, wide), flat), *sources)
    return ops.cast(found, value.dtype)


@built_in("MMCVMultiScaleDeformableAttention", "MSDeformAttentionPlugin")
def deformable_attention_joined(
    value: Value,
    shapes: Value,
    starts: Value,
    locations: Value,
    weights: Value,
    *,
    im2col_step: int = 64,
) -> Value:
    """`im2col_step` only split the original's batch into launches."""
    found = deformable_attention(value, shapes, starts, locations, weights)
    return ops.reshape(found, (*found.shape[:2], sym.product(found.shape[2:])))


@built_in("ModulatedDeformConv2d", versions=("1", "2"))
def modulated_deform_conv(
    x: Value,
    offset: Value,
    mask: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    group: int = 1,
    deformable_group: int = 1,
) -> Value:
    require_floats(x=x, offset=offset, mask=mask, weight=weight, bias=bias)
    if x.rank != 4 or weight.rank != 4:
        raise ShapeError("the image and the weight must have 4 axes")
    return deform_conv(
        x,
        weight,
        offset,
        None if bias is None or bias.size == 0 else bias,  # mmcv exports no bias as an empty one
        mask,
        strides=_pair("stride", stride, least=1),
        pads=_pair("padding", padding, least=0) * 2,
        dilations=_pair("dilation", dilation, least=1),
        group=group,
        offset_group=deformable_group,
    )


@built_in("MMCVModulatedDeformConv2d")
def mmcv_modulated_deform_conv(
    x: Value,
    offset: Value,
    mask: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    groups: int = 1,
    deform_groups: int = 1,
) -> Value:
    return modulated_deform_conv(
        *(x, offset, mask, weight, bias),
        stride=stride,
        padding=padding,
        dilation=dilation,
        group=groups,
        deformable_group=deform_groups,
    )


def _pair(name: str, given: list[int] | None, least: int) -> list[int]:
    given = given or [least]
    if len(given) > 2 or min(given) < least:
        raise ModelError(f"{name} must be one or two numbers of at least {least}, not {given}")
    return [given[0], given[-1]]
