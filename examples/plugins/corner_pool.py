"""CornerNet's pooling, a running maximum towards one edge, as a plugin in CUDA C++."""

import numpy as np

from glassrt.plugins import Cuda, Plugin, ceildiv

plugin = Plugin(
    "CornerPool",
    inputs={"x": "N, C, H, W"},
    outputs={"y": "N, C, H, W"},
    attributes={"mode": 0},  # top, bottom, left or right
    formats=["fp32", "fp16"],
)

SOURCE = """
#include <cuda_fp16.h>

template <class T>
__global__ void corner_pool(const T* x, T* y, long long lines, int length, int stride, bool back) {
  long long line = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (line >= lines) return;
  long long first = line / stride * stride * length + line % stride;
  float best = 0;
  for (int step = 0; step < length; step++) {
    long long at = first + (long long)(back ? length - 1 - step : step) * stride;
    best = step ? fmaxf(best, x[at]) : (float)x[at];
    y[at] = best;
  }
}
"""


@plugin.launch
def launch(x, y, *, mode):
    axis = 2 + mode // 2
    lines = x.size // x.shape[axis]
    arguments = x, y, lines, x.shape[axis], x.strides[axis], mode % 2 == 0
    return Cuda(SOURCE, f"corner_pool<{x.c_type}>", ceildiv(lines, 128), 128, *arguments)


@plugin.reference
def reference(x, *, mode):
    axis = 2 + mode // 2
    turned = (lambda a: np.flip(a, axis)) if mode % 2 == 0 else (lambda a: a)
    return turned(np.maximum.accumulate(turned(x), axis))
