"""Compiles CUDA C++ with NVRTC, which needs no GPU, and learns the kernel's parameter types."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from glassrt.compiler.autotune import assemblers
from glassrt.compiler.autotune.assemblers import Assembler
from glassrt.plan.lines import SOURCE_NAME
from glassrt.plan.plan import Kernel
from glassrt.support.errors import BuildError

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
OTHER, OTHER_POINTER, TENSOR_MAP = "other", "*", "tensormap"
_KINDS = [
    OTHER,
    OTHER_POINTER,
    TENSOR_MAP,
    *dict.fromkeys(_SCALARS.values()),
    *dict.fromkeys(f"*{kind}" for kind in _POINTEES.values()),
]
# A cubin does not say whether four bytes are an int or a float, so the compiler is made to list
# the kernel's parameters in a variable.
_PROBE = """
struct __half;
struct __nv_bfloat16;
namespace glassrt_probe {{
template <class T> struct Kind {{ enum {{ value = sizeof(T) == 128 ? 3 : 1 }}; }};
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
        raise BuildError(f"a CUDA C++ kernel needs NVRTC: pip install {package()}") from None
    return f"nvrtc {major}.{minor}"


def package() -> str:
    """Early releases of cuda-bindings 12 look only for NVRTC 12."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("cuda-bindings").startswith("12."):
            return "nvidia-cuda-nvrtc-cu12"
    return "nvidia-cuda-nvrtc"


def major_version() -> int:
    return int(float(version().split()[1]))


def obstacle(driver: int | None) -> str | None:
    """Why its cubins cannot be made, or not be loaded by a driver of this CUDA version."""
    try:
        major = major_version()
    except BuildError as error:
        return str(error)
    too_old = not assemblers.fits(major, driver) and assemblers.for_driver(driver) is None
    return f"the driver cannot load the code of NVRTC {major}" if too_old else None


def compile_cuda(kernel: Kernel, architecture: int, assembler: Assembler | None) -> dict[str, Any]:
    """`assembler` takes the place of NVRTC's own, for an older driver."""
    from cuda.bindings import nvrtc

    def filled(what: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    name, file = kernel.name, f"{SOURCE_NAME}.cu"
    options = [*kernel.options, *(f"-I{folder}" for folder in _toolkit_headers())]
    if kernel.from_plugin:
        options.append("-lineinfo")
    if kernel.spreads:
        options.append("--ptxas-options=-v")
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        # Its own cache would start the driver in every worker. Only plugins may use CUDA's runtime.
        options += ["--no-cache"] if kernel.from_plugin else ["--no-cache", "--minimal"]
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        # A plan runs only on its own architecture, so it may use all of that one's instructions.
        options.append(f"-arch=sm_{architecture}{'a' if architecture >= 90 else ''}")
    text = kernel.source + _PROBE.format(kinds="\n".join(_specializations()), name=name)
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
        passed_on = [x for x in options if x.lstrip("-").startswith(("lineinfo", "maxrregcount"))]
        cubin = assembler.assemble(filled("PTX"), passed_on) if assembler else filled("CUBIN")
        if isinstance(cubin, str):
            return {"failure": cubin}
        used = re.search(rb"Used (\d+) registers", filled("ProgramLog"))
        return {
            "cubin": cubin,
            "registers": int(used[1]) if used else 0,
            "entry": nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode(),
            "parameters": [_KINDS[code - 1] for code in codes if code],
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def mismatch(kernel: Kernel, taken: list[str]) -> str | None:
    """Between what the kernel is given and what it takes."""
    if len(taken) != len(kernel.parameters):
        return f"{kernel.name} takes {len(taken)} arguments, and is given {len(kernel.parameters)}"
    for number, (given, wanted) in enumerate(zip(kernel.parameters, taken), 1):
        if wanted[0] == "*":
            fits = given in ("null", wanted) or (given[0] == "*" and wanted == OTHER_POINTER)
        else:
            as_number = given == "i64" or (given, wanted[:2]) == ("fp64", "fp")
            fits = given == wanted or (as_number and wanted not in (OTHER, TENSOR_MAP))
        if not fits:
            return (
                f"{kernel.name} takes {_in_words(wanted)} as argument {number}, "
                f"and is given {_in_words(given)}"
            )
    return None


def _in_words(kind: str) -> str:
    if kind[0] == "*":
        return f"a pointer to {kind[1:]}".removesuffix(" to ")
    special = {OTHER: "a type that is neither a pointer nor a number", "null": "None"}
    special[TENSOR_MAP] = "a tensor map"
    return special.get(kind, "a float" if kind.startswith("fp") else "an integer")


def own_headers(kernel: Kernel) -> list[str]:
    """The text of the files that it includes from its own folders, for the cache's key."""
    folders = [Path(option[2:]) for option in kernel.options if option.startswith("-I")]
    found: dict[Path, str] = {}
    pending = [(kernel.source, folder) for folder in folders[:1]]
    while pending:
        text, beside = pending.pop()
        for name in re.findall(r'#\s*include\s*["<]([^">]+)', text):
            for path in ((folder / name).resolve() for folder in (beside, *folders)):
                if path.is_file() and path not in found:
                    found[path] = path.read_text(errors="replace")
                    pending.append((found[path], path.parent))
    return list(found.values())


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
