"""The skeleton of a plugin that is a shared library."""

from __future__ import annotations

import json

from glassrt.plugins.attributes import REQUIRED
from glassrt.tools.skeleton.outline import Outline
from glassrt.tools.skeleton.text import ABOUT, GUESS, input_entries

_LIBRARY = """\
// A GlassRT plugin. {about}
//
//   nvcc -O2 -lineinfo -arch=native -shared -Xcompiler -fPIC -I"$(glassrt plugin include-dir)"
//        {stem}.cu -o lib{stem}.so

#include <glassrt_plugin.h>

{guess}const char* glassrt_plugin_describe(void) {{
  return R"json({description})json";
}}

static size_t bytes_of(const GlassRTTensor* tensor) {{
  static const int widths[] = {{0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2}};
  return (size_t)glassrt_size(tensor) * widths[tensor->dtype];
}}

int glassrt_plugin_enqueue(const GlassRTCall* call) {{
#ifdef __CUDACC__
  // TODO: launch your kernels on this stream.
  cudaStream_t stream = (cudaStream_t)call->stream;
  for (int i = 0; i < call->output_count; i++)
    cudaMemsetAsync(call->outputs[i].data, 0, bytes_of(&call->outputs[i]), stream);
  cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? 0 : glassrt_fail(call, cudaGetErrorString(status));
#else
  return glassrt_fail(call, "it was built without nvcc, and so has no GPU code");
#endif
}}

int glassrt_plugin_compute(const GlassRTCall* call) {{
  // TODO: compute the same on the host. The cpu target runs this, and builds check against it.
  for (int i = 0; i < call->output_count; i++)
    memset(call->outputs[i].data, 0, bytes_of(&call->outputs[i]));
  return 0;
}}

int glassrt_plugin_sample(const GlassRTCall* call) {{
  // TODO: make call->inputs valid, in place. Floats come standard normal, and integers zero.
  return 0;
}}
"""


def library_source(outline: Outline) -> str:
    fields = {
        "abi": 1,
        "op_type": outline.op_type,
        "inputs": input_entries(outline),
        "outputs": outline.outputs,
        "attributes": {
            name: {"type": kind} | ({} if default is REQUIRED else {"default": default})
            for name, (kind, default) in outline.attributes.items()
        },
        "formats": list(map(str, outline.formats)),
    }
    description = json.dumps(fields, indent=2).replace("\n", "\n  ").replace(")json", "\\u0029json")
    guess = f"// {GUESS}\n" if outline.guessed else ""
    return _LIBRARY.format(about=ABOUT, stem=outline.stem, description=description, guess=guess)
