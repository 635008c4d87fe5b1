"""How much longer a build takes when a plugin's FP16 format hangs. It needs a GPU and NVRTC.

python -m benchmarks.plugin_hang
python -m benchmarks.plugin_hang --tensorrt    # an IPluginV2DynamicExt, which needs nvcc
"""

import json
import sys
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

    return timed(MODEL, plugin, lambda x: x / 2)


def tensorrt_build_seconds(spin_seconds: int) -> tuple[float, str]:
    from tests.nvinfer.support import PLUGINS, compiled

    node = f'Stretch<times=1, offset=1.0, flaw="{"hang" if spin_seconds else ""}">'
    library = compiled(PLUGINS, on_gpu=True, shared=True)
    return timed(MODEL.replace("Halve", node), library, lambda x: x + 1)


def timed(text: str, plugin, reference) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        model = onnx.parser.parse_model(text)
        engine = glassrt.build(model, "fp16", target="cuda", plugins=[plugin], cache_dir=cache)
        seconds = time.perf_counter() - start
    x = np.random.default_rng(0).standard_normal((1, 256, 200, 200), np.float32)
    np.testing.assert_allclose(engine.run({"x": x})["y"], -reference(np.maximum(x, 0)), 2e-3, 1e-4)
    (step,) = (step for step in engine.describe()["steps"] if step["kind"] == "plugin")
    return round(seconds, 1), step["plugin"]["format"]


if __name__ == "__main__":
    measure = tensorrt_build_seconds if "--tensorrt" in sys.argv else build_seconds
    measure(0)  # starts CUDA, and warms the file cache
    hanging, healthy = measure(50), measure(0)
    delay = round(hanging[0] - healthy[0], 1)
    print(json.dumps({"healthy": healthy, "hanging": hanging, "delay_seconds": delay}))
