"""ONNX Runtime's channels-last operators, and the others that it writes into diffusion models."""

from __future__ import annotations

from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops import convolution
from glassrt.compiler.frontend.ops.activations import swish
from glassrt.compiler.frontend.ops.microsoft import DOMAIN, biased, fused_conv
from glassrt.compiler.frontend.ops.normalization import affine, widened
from glassrt.compiler.frontend.ops.pooling import Pooling
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError, UnsupportedError


@onnx_op("NhwcConv", "NhwcFusedConv", domain=DOMAIN, attributes_of=convolution.geometry)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: tuple[float, ...] = (),
    site: Site,
    **window: Any,
) -> Value:
    """NhwcConv's weights are channels last too, but NhwcFusedConv's are not."""
    first = convolution.channels_first
    result = fused_conv(
        first(x),
        first(w) if site.node.op_type == "NhwcConv" else w,
        bias,
        None if residual is None else first(residual),
        activation=activation,
        activation_params=activation_params,
        **window,
    )
    return convolution.channels_last(result)


@onnx_op("NhwcMaxPool", domain=DOMAIN, attributes_of=Pooling)
def max_pool(x: Value, **window: Any) -> Value:
    pooling = Pooling(convolution.channels_first(x), **window)
    return pooling.reduce("max", pooling.windows(x, dtypes.lowest(x.dtype)))


@onnx_op("GroupNorm", "SkipGroupNorm", domain=DOMAIN)
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """The second output is the sum that was normalized."""
    if activation not in (0, 1):
        raise UnsupportedError(f"activation must be 0 (none) or 1 (SiLU), not {activation}")
    if groups < 1 or x.rank < 3:
        raise ShapeError(f"{x} cannot be normalized in {groups} groups")

    def pixels(image: Value) -> Value:
        return widened(image if channels_last else convolution.channels_last(image))

    def like_x(image: Value) -> Value:
        image = ops.cast(image, x.dtype)
        return image if channels_last else convolution.channels_first(image)

    total = pixels(x)
    if skip is not None:
        term = (
            ops.unsqueeze(widened(skip), *range(1, x.rank - 1)) if skip.rank == 2 else pixels(skip)
        )
        total += ops.broadcast_to(term, total.shape)
    total = biased(total, bias)
    batch, *space, channels = total.shape
    width = sym.floordiv(channels, groups)
    ops.require_equal(width * groups, channels, "the groups do not divide the channels")
    grouped = ops.reshape(total, (batch, sym.product(space), groups, width))
    gamma, beta = (ops.reshape(parameter, (groups, width)) for parameter in (gamma, beta))
    result = ops.reshape(affine(ops.normalize(grouped, [1, 3], epsilon), gamma, beta), total.shape)
    return like_x(swish(result) if activation else result), like_x(total)


@onnx_op("BiasSplitGelu", domain=DOMAIN)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    half = sym.floordiv(x.shape[-1], 2)
    ops.require_equal(2 * half, x.shape[-1], "the last axis must have an even size")
    total = biased(x, bias)
    linear, gate = (ops.slice_axis(total, -1, start, half) for start in (0, half))
    return ops.cast(linear * ops.pointwise("gelu", gate), x.dtype)


@onnx_op("BiasAdd", domain=DOMAIN)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return ops.cast(biased(x, bias) + ops.broadcast_to(widened(skip), x.shape), x.dtype)
