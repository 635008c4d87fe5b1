"""Compiles CUDA C++ with NVRTC, which needs no GPU, and learns the kernel's parameter types."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from glassrt.plugins.errors import PluginError

_SCALARS = {
    **{"float": "fp32", "double": "fp64", "bool": "u8", "char": "i8", "signed char": "i8"},
    **{"short": "i16", "int": "i32", "long": "i64", "long long": "i64", "unsigned char": "u8"},
    **{
        "unsigned short": "u16",
        "unsigned": "u32",
        "unsigned long": "u64",
        "unsigned long long": "u64",
    },
}
_POINTEES = {
    **{"float": "fp32", "double": "fp64", "__half": "fp16", "__nv_bfloat16": "bf16"},
    **{"int": "i32", "long": "i64", "long long": "i64"},
}
OTHER, OTHER_POINTER = "other", "*"
_KINDS = [
    OTHER,
    OTHER_POINTER,
    *dict.fromkeys(_SCALARS.values()),
    *dict.fromkeys(f"*{kind}" for kind in _POINTEES.values()),
]
# A cubin does not say whether four bytes are an int or a float, so the compiler is made to list
# the kernel's parameters in a variable.
_PROBE = """
struct __half;
struct __nv_bfloat16;
namespace glassrt_probe {{
template <class T> struct Kind {{ enum {{ value = 1 }}; }};
template <class T> struct Kind<T*> {{ enum {{ value = 2 }}; }};
template <class T> struct Kind<const T*> : Kind<T*> {{}};
{kinds}
struct List {{ unsigned char kinds[512]; }};
template <class F> struct Of;
template <class... A> struct Of<void (*)(A...)> {{
  static constexpr __device__ List list() {{ return List{{{{Kind<A>::value...}}}}; }}
}};
}}
extern "C" {{
__device__ glassrt_probe::List glassrt_parameters = glassrt_probe::Of<decltype(&{name})>::list();
}}
"""
# NVRTC has no C library, and kernels that come from other builds include these out of habit.
_INTEGERS = """#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long uint64_t; typedef unsigned long uintptr_t;
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
"""
_FLOATS = """#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define M_PI 3.14159265358979323846
#define FLT_MAX 3.40282347e+38F
#define FLT_MIN 1.17549435e-38F
#define FLT_EPSILON 1.19209290e-7F
"""
_HEADERS = {
    "stdint.h": _INTEGERS,
    "cstdint": "#include <stdint.h>",
    "math.h": _FLOATS,
    **dict.fromkeys(("cmath", "float.h", "cfloat"), "#include <math.h>"),
    **dict.fromkeys(("stdio.h", "cstdio", "assert.h", "cassert", "cuda_runtime.h", "cuda.h"), "\n"),
}


def version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception:  # cuda-bindings has raised several kinds for a missing library
        raise PluginError("a CUDA C++ plugin needs NVRTC: pip install nvidia-cuda-nvrtc") from None
    return f"nvrtc {major}.{minor}"


def compile_cuda(
    file: str, source: str, name: str, architecture: int, given: list[str]
) -> dict[str, Any]:
    from cuda.bindings import nvrtc

    def filled(what: str) -> bytes:
        data = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    options = [*given, "-lineinfo", *(f"-I{folder}" for folder in _toolkit_headers())]
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in given):
        options.append(f"-arch=sm_{architecture}")
    text = source + _PROBE.format(kinds="\n".join(_specializations()), name=name)
    names, headers = ([x.encode() for x in side] for side in (_HEADERS, _HEADERS.values()))
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), file.encode(), len(names), headers, names)
    try:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = filled("ProgramLog").rstrip(b"\0").decode(errors="replace")
            first = re.search(r".*error.*", log)
            return {"failure": first[0] if first else log or nvrtc.nvrtcResult(status).name}
        listed = re.search(rb"glassrt_parameters\[\d+\](?: = \{([^}]*)\})?;", filled("PTX"))
        assert listed is not None
        codes = [int(code) for code in re.findall(rb"\d+", listed[1] or b"")]
        return {
            "cubin": filled("CUBIN"),
            "entry": nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode(),
            "parameters": [_KINDS[code - 1] for code in codes if code],
            "shared_bytes": 0,
            "warps": 0,
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _specializations() -> list[str]:
    kinds = _SCALARS | {f"{name}*": f"*{kind}" for name, kind in _POINTEES.items()}
    return [
        f"template <> struct Kind<{name}> {{ enum {{ value = {_KINDS.index(kind) + 1} }}; }};"
        for name, kind in kinds.items()
    ]


def _toolkit_headers() -> list[Path]:
    """The folder of cuda_fp16.h. Triton brings a copy, so no toolkit has to be installed."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(home) / "include" for home in homes if home]
    for package, inside in (("nvidia", "cu13/include"), ("triton", "backends/nvidia/include")):
        with contextlib.suppress(ValueError):
            spec = importlib.util.find_spec(package)
            folders += [
                Path(root) / inside for root in (spec and spec.submodule_search_locations) or ()
            ]
    return [folder for folder in folders if (folder / "cuda_fp16.h").exists()][:1]
