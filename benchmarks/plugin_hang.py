"""How much longer a build takes when a plugin's FP16 format hangs. It needs a GPU and NVRTC.

python -m benchmarks.plugin_hang
"""

import json
import tempfile
import time

import numpy as np
import onnx

import glassrt
from glassrt.plugins import Cuda, Plugin, ceildiv

SOURCE = """
#include <cuda_fp16.h>
__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
template <class T> __global__ void halve(const T* x, T* y, int n, long long spin) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  for (long long start = now(); at == 0 && now() - start < spin;) {}
  if (at < n) y[at] = (float)x[at] / 2;
}
"""
MODEL = """<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
graph (float[1, 256, 200, 200] x) => (y) { a = Relu(x)  b = my.Halve(a)  y = Neg(b) }"""


def build_seconds(spin_seconds: int) -> tuple[float, str]:
    plugin = Plugin("Halve", inputs={"x": "..."}, outputs={"y": "..."}, formats=["fp32", "fp16"])
    plugin.reference(lambda x: x / 2)

    @plugin.launch
    def launch(x, y):
        spin = spin_seconds * 10**9 if x.dtype == np.float16 else 0
        return Cuda(SOURCE, f"halve<{x.c_type}>", ceildiv(x.size, 256), 256, x, y, x.size, spin)

    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        model = onnx.parser.parse_model(MODEL)
        engine = glassrt.build(model, "fp16", target="cuda", plugins=[plugin], cache_dir=cache)
        seconds = time.perf_counter() - start
    x = np.random.default_rng(0).standard_normal((1, 256, 200, 200), np.float32)
    np.testing.assert_allclose(engine.run({"x": x})["y"], -np.maximum(x, 0) / 2, 2e-3, 1e-4)
    (step,) = (step for step in engine.describe()["steps"] if step["kind"] == "plugin")
    return round(seconds, 1), step["plugin"]["format"]


if __name__ == "__main__":
    build_seconds(0)  # starts CUDA, and warms the file cache
    hanging, healthy = build_seconds(50), build_seconds(0)
    delay = round(hanging[0] - healthy[0], 1)
    print(json.dumps({"healthy": healthy, "hanging": hanging, "delay_seconds": delay}))
