"""The text of a skeleton's files. Text from a model or a YAML file enters only as a literal."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

from glassrt import dtypes
from glassrt.plugins.attributes import REQUIRED
from glassrt.plugins.skeleton.outline import Outline

LANGUAGES = ("triton", "cuda", "library")
_KIND_TEXT = {
    "ints": "list[int]",
    "floats": "list[float]",
    "strs": "list[str]",
    "tensor": "np.ndarray",
}
_ABOUT = "It builds and runs as it is, and fills its outputs with zeros. Each TODO is yours."
_WIDTH = 100


def files_for(outline: Outline, language: str) -> dict[str, str]:
    """Their names and texts. The first is the plugin."""
    stem = outline.stem
    if language == "library":
        return {
            f"{stem}.cu": _library(outline),
            f"test_{stem}.py": _test(outline, _COMPILE.format(stem=stem)),
        }
    body = _triton(outline) if language == "triton" else _cuda(outline)
    parts = [_declaration(outline, language), body, _reference(outline), _sample(outline)]
    return {
        f"{stem}.py": "\n\n\n".join(filter(None, parts)) + "\n",
        f"test_{stem}.py": _test(outline, f'    plugin = Path(__file__).with_name("{stem}.py")'),
    }


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    plain = isinstance(value, str) and value.isascii() and value.isprintable()
    return json.dumps(value) if plain else ascii(value)


def _listed(start: str, items: Iterable[str], end: str, indent: int = 0) -> str:
    """On one line if that fits, and else with one item on each."""
    items, margin = list(items), " " * indent
    if len(line := f"{margin}{start}{', '.join(items)}{end}") <= _WIDTH:
        return line
    return "\n".join([margin + start, *(f"{margin}    {item}," for item in items), margin + end])


def _input_entries(outline: Outline) -> dict[str, str | None]:
    return {name + "?" * (name in outline.optional): x for name, x in outline.inputs.items()}


def _declaration(outline: Outline, language: str) -> str:
    def entries(items: dict[str, Any]) -> list[str]:
        return [f"{_literal(name)}: {_literal(pattern)}" for name, pattern in items.items()]

    attributes = []
    for name, (kind, default) in outline.attributes.items():
        text = _KIND_TEXT.get(kind, kind)
        text = text if default is REQUIRED else f"Attribute({text}, {_literal(default)})"
        attributes.append(f"{_literal(name)}: {text}")
    names = ["Attribute"] * any("Attribute(" in text for text in attributes)
    names += ["Plugin", language.title(), "ceildiv", *["maximum"] * (len(outline.outputs) > 1)]
    lines = [
        f'"""A GlassRT plugin. {_ABOUT}"""'.replace(" It", "\n\nIt").replace('."""', '.\n"""'),
        "",
    ]
    lines += [
        "import numpy as np",
        *["import triton", "import triton.language as tl"] * (language == "triton"),
    ]
    lines += ["", f"from glassrt.plugins import {', '.join(sorted(names))}", "", "plugin = Plugin("]
    lines += [f"    {_literal(outline.op_type)},"]
    lines += [
        "    # TODO: these shapes are a guess. Sizes with one name must be equal."
    ] * outline.guessed
    lines += [_listed("inputs={", entries(_input_entries(outline)), "},", 4)]
    lines += [_listed("outputs={", entries(outline.outputs), "},", 4)]
    lines += [_listed("attributes={", attributes, "},", 4)] * bool(attributes)
    lines += [_listed("formats=[", (f'"{format}"' for format in outline.formats), "],", 4), ")"]
    return "\n".join(lines)


def _launch(outline: Outline, language: str, first: list[str], last: list[str]) -> str:
    tensors, sizes = (
        [*outline.inputs, *outline.outputs],
        [f"{name}.size" for name in outline.outputs],
    )
    largest = sizes[0]
    for size in sizes[1:]:
        largest = f"maximum({largest}, {size})"
    return "\n".join(
        [
            "@plugin.launch",
            _listed("def launch(", [*tensors, "**attributes"], "):"),
            f"    grid = ceildiv({largest}, {1024 if language == 'Triton' else 256})",
            _listed(f"return {language}(", [*first, *tensors, *sizes, *last], ")", 4),
        ]
    )


def _triton(outline: Outline) -> str:
    sizes = [f"{name}_size" for name in outline.outputs]
    kernel = [
        "@triton.jit",
        _listed(
            "def kernel(", [*outline.inputs, *outline.outputs, *sizes, "BLOCK: tl.constexpr"], "):"
        ),
        "    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)",
        "    # TODO: compute the outputs.",
        *(f"    tl.store({name} + at, 0, mask=at < {name}_size)" for name in outline.outputs),
    ]
    return (
        "\n".join(kernel)
        + "\n\n\n"
        + _launch(outline, "Triton", ["kernel", "grid"], ["BLOCK=1024"])
    )


def _cuda(outline: Outline) -> str:
    tensors = [*outline.inputs, *outline.outputs]
    types = [f"T{number}" for number in range(len(tensors))]
    pointers = [
        f"{'const ' * (name in outline.inputs)}{kind}* {name}" for name, kind in zip(tensors, types)
    ]
    parameters = ",\n    ".join(
        [*pointers, *(f"long long {name}_size" for name in outline.outputs)]
    )
    source = [
        'SOURCE = """',
        "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n",
        f"template <{', '.join(f'class {kind}' for kind in types)}>",
        f"__global__ void kernel(\n    {parameters}) {{",
        "  long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;",
        "  // TODO: compute the outputs.",
        *(f"  if (at < {name}_size) {name}[at] = 0.0f;" for name in outline.outputs),
        '}\n"""',
    ]
    names = _listed(
        "types = [",
        (
            f'{n}.c_type if {n} else "float"' if n in outline.optional else f"{n}.c_type"
            for n in tensors
        ),
        "]",
        4,
    )
    launch = _launch(
        outline, "Cuda", ["SOURCE", "f\"kernel<{', '.join(types)}>\"", "grid", "256"], []
    )
    return "\n".join(source) + "\n\n\n" + launch.replace("    grid =", f"{names}\n    grid =", 1)


def _reference(outline: Outline) -> str:
    lines = [
        "@plugin.reference",
        _listed("def reference(", [*outline.inputs, "**attributes"], "):"),
    ]
    results = []
    for text in outline.outputs.values():
        twin = next(
            (n for n, x in outline.inputs.items() if x == text and n not in outline.optional), None
        )
        dims = [
            _size_from_inputs(dim.strip(), outline) for dim in str(text).split(",") if dim.strip()
        ]
        results.append(f"np.zeros({twin}.shape)" if twin else f"np.zeros([{', '.join(dims)}])")
    lines += [
        "    # TODO: compute the same in NumPy. The cpu target runs it, and builds check by it."
    ]
    return "\n".join(
        [
            *lines,
            f"    return {results[0]}"
            if len(results) == 1
            else _listed("return (", results, ")", 4),
        ]
    )


def _size_from_inputs(dim: str, outline: Outline) -> str:
    for name, text in sorted(outline.inputs.items(), key=lambda item: item[0] in outline.optional):
        axes = [axis.strip() for axis in str(text).split(",")]
        if dim in axes and not dim.isdigit():
            return f"*{name}.shape" if dim == "..." else f"{name}.shape[{axes.index(dim)}]"
    return dim


def _integer_inputs(outline: Outline) -> list[str]:
    return [
        name
        for name, kind in zip(outline.inputs, outline.formats[0].types)
        if dtypes.is_integer(kind)
    ]


def _sample(outline: Outline) -> str:
    if not (integers := _integer_inputs(outline)):
        return ""
    lines = ["@plugin.sample", _listed("def sample(", ["random", *outline.inputs], "):")]
    lines += ["    # TODO: make the inputs valid, in place. Floats come standard normal."]
    for name in integers:
        lines += [
            f"    if {name} is not None:\n        {name}[...] = 0"
            if name in outline.optional
            else f"    {name}[...] = 0"
        ]
    return "\n".join(lines)


_COMPILE = """\
    source, plugin = Path(__file__).with_name("{stem}.cu"), tmp_path / "plugin.so"
    if shutil.which("nvcc"):
        compiler = ["nvcc", "-lineinfo", "-arch=sm_80", "-Xcompiler", "-fPIC"]
    else:
        compiler = ["g++", "-x", "c++", "-fPIC"]
    subprocess.run([*compiler, "-shared", f"-I{{INCLUDE_DIR}}", source, "-o", plugin], check=True)\
"""


def _test(outline: Outline, find_plugin: str) -> str:
    compiles = "subprocess" in find_plugin
    examples = [f"{_literal(name)}: {_literal(value)}" for name, value in outline.examples.items()]
    lines = [*["import shutil", "import subprocess"] * compiles, "from pathlib import Path", ""]
    lines += [f"from glassrt.plugins import {'INCLUDE_DIR, ' * compiles}check", "", ""]
    lines += [
        f"def test_every_format_passes_at_awkward_sizes({'tmp_path' * compiles}):",
        find_plugin,
    ]
    lines += [_listed("attributes = {", examples, "}", 4)] * bool(examples)
    lines += [f"    report = check(plugin{', attributes=attributes' * bool(examples)})"]
    return "\n".join([*lines, "    assert report.passed, str(report)", ""])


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


def _library(outline: Outline) -> str:
    fields = {
        "abi": 1,
        "op_type": outline.op_type,
        "inputs": _input_entries(outline),
        "outputs": outline.outputs,
        "attributes": {
            name: {"type": kind} | ({} if default is REQUIRED else {"default": default})
            for name, (kind, default) in outline.attributes.items()
        },
        "formats": list(map(str, outline.formats)),
    }
    description = json.dumps(fields, indent=2).replace("\n", "\n  ").replace(")json", "\\u0029json")
    guess = (
        "// TODO: these shapes are a guess. Sizes with one name must be equal.\n" * outline.guessed
    )
    return _LIBRARY.format(about=_ABOUT, stem=outline.stem, description=description, guess=guess)
