"""The skeleton of a plugin in a Python file, with a kernel in Triton or CUDA C++."""

from __future__ import annotations

from typing import Any

from glassrt.plugins.attributes import REQUIRED
from glassrt.support import dtypes
from glassrt.tools.skeleton.outline import Outline
from glassrt.tools.skeleton.text import ABOUT, GUESS, input_entries, listed, literal

_KIND_TEXT = {
    "ints": "list[int]",
    "floats": "list[float]",
    "strs": "list[str]",
    "tensor": "np.ndarray",
}


def python_source(outline: Outline, language: str) -> str:
    body = _triton(outline) if language == "triton" else _cuda(outline)
    parts = [_declaration(outline, language), body, _reference(outline), _sample(outline)]
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _declaration(outline: Outline, language: str) -> str:
    def entries(items: dict[str, Any]) -> list[str]:
        return [f"{literal(name)}: {literal(pattern)}" for name, pattern in items.items()]

    attributes = []
    for name, (kind, default) in outline.attributes.items():
        text = _KIND_TEXT.get(kind, kind)
        text = text if default is REQUIRED else f"Attribute({text}, {literal(default)})"
        attributes.append(f"{literal(name)}: {text}")
    names = ["Attribute"] if any("Attribute(" in text for text in attributes) else []
    names += ["Plugin", language.title(), "ceildiv"]
    if len(outline.outputs) > 1:
        names.append("maximum")
    lines = ['"""A GlassRT plugin.', "", ABOUT, '"""', "", "import numpy as np"]
    if language == "triton":
        lines += ["import triton", "import triton.language as tl"]
    lines += ["", f"from glassrt.plugins import {', '.join(sorted(names))}", "", "plugin = Plugin("]
    lines += [f"    {literal(outline.op_type)},"]
    if outline.guessed:
        lines.append(f"    # {GUESS}")
    lines += [listed("inputs={", entries(input_entries(outline)), "},", 4)]
    lines += [listed("outputs={", entries(outline.outputs), "},", 4)]
    if attributes:
        lines.append(listed("attributes={", attributes, "},", 4))
    lines += [listed("formats=[", (f'"{format}"' for format in outline.formats), "],", 4), ")"]
    return "\n".join(lines)


def _launch(outline: Outline, language: str, first: list[str], last: list[str]) -> str:
    tensors = [*outline.inputs, *outline.outputs]
    sizes = [f"{name}.size" for name in outline.outputs]
    largest = sizes[0]
    for size in sizes[1:]:
        largest = f"maximum({largest}, {size})"
    return "\n".join(
        [
            "@plugin.launch",
            listed("def launch(", [*tensors, "**attributes"], "):"),
            f"    grid = ceildiv({largest}, {1024 if language == 'Triton' else 256})",
            listed(f"return {language}(", [*first, *tensors, *sizes, *last], ")", 4),
        ]
    )


def _triton(outline: Outline) -> str:
    sizes = [f"{name}_size" for name in outline.outputs]
    kernel = [
        "@triton.jit",
        listed(
            "def kernel(", [*outline.inputs, *outline.outputs, *sizes, "BLOCK: tl.constexpr"], "):"
        ),
        "    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)",
        "    # TODO: compute the outputs.",
        *(f"    tl.store({name} + at, 0, mask=at < {name}_size)" for name in outline.outputs),
    ]
    launch = _launch(outline, "Triton", ["kernel", "grid"], ["BLOCK=1024"])
    return "\n".join([*kernel, "", "", launch])


def _cuda(outline: Outline) -> str:
    tensors = [*outline.inputs, *outline.outputs]
    types = [f"T{number}" for number in range(len(tensors))]
    pointers = [
        f"{'const ' if name in outline.inputs else ''}{kind}* {name}"
        for name, kind in zip(tensors, types)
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
    c_types = (
        f'{n}.c_type if {n} else "float"' if n in outline.optional else f"{n}.c_type"
        for n in tensors
    )
    names = listed("types = [", c_types, "]", 4)
    launch = _launch(
        outline, "Cuda", ["SOURCE", "f\"kernel<{', '.join(types)}>\"", "grid", "256"], []
    )
    return "\n".join(source) + "\n\n\n" + launch.replace("    grid =", f"{names}\n    grid =", 1)


def _reference(outline: Outline) -> str:
    lines = [
        "@plugin.reference",
        listed("def reference(", [*outline.inputs, "**attributes"], "):"),
        "    # TODO: compute the same in NumPy. The cpu target runs it, and builds check by it.",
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
    end = f"    return {results[0]}" if len(results) == 1 else listed("return (", results, ")", 4)
    return "\n".join([*lines, end])


def _size_from_inputs(dim: str, outline: Outline) -> str:
    for name, text in sorted(outline.inputs.items(), key=lambda item: item[0] in outline.optional):
        axes = [axis.strip() for axis in str(text).split(",")]
        if dim in axes and not dim.isdigit():
            return f"*{name}.shape" if dim == "..." else f"{name}.shape[{axes.index(dim)}]"
    return dim


def _sample(outline: Outline) -> str:
    kinds = zip(outline.inputs, outline.formats[0].types)
    if not (integers := [name for name, kind in kinds if dtypes.is_integer(kind)]):
        return ""
    lines = ["@plugin.sample", listed("def sample(", ["random", *outline.inputs], "):")]
    lines += ["    # TODO: make the inputs valid, in place. Floats come standard normal."]
    for name in integers:
        guard = f"if {name} is not None:\n        " if name in outline.optional else ""
        lines.append(f"    {guard}{name}[...] = 0")
    return "\n".join(lines)
