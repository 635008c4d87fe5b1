"""The Snake activation of audio codecs, x + sin(alpha x)^2 / alpha, as a plugin in Triton."""

import numpy as np
import triton
import triton.language as tl

from glassrt.plugins import Plugin, Triton, ceildiv

plugin = Plugin(
    "Snake",
    inputs={"x": "N, C, T", "alpha": "C"},
    outputs={"y": "N, C, T"},
    attributes={"epsilon": 1e-9},
    formats=[
        "fp32",
        "fp16 + fp32 + fp16",
        "fp16:channels_last + fp32 + fp16:channels_last",
    ],
)


@triton.jit
def snake(x, alpha, y, size, channels, channel_stride, epsilon, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    value = tl.load(x + at, mask=inside).to(tl.float32)
    rate = tl.load(alpha + at // channel_stride % channels, mask=inside)
    wave = tl.sin(rate * value)
    tl.store(y + at, value + wave * wave / (rate + epsilon), mask=inside)


@plugin.launch
def launch(x, alpha, y, *, epsilon):
    grid = ceildiv(x.size, 1024)
    return Triton(snake, grid, x, alpha, y, x.size, x.shape[1], x.strides[1], epsilon, BLOCK=1024)


@plugin.reference
def reference(x, alpha, *, epsilon):
    return x + np.sin(alpha[:, None] * x) ** 2 / (alpha[:, None] + epsilon)
