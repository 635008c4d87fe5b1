"""What GlassRT uses beyond Python, whether it is here, and how to get it."""

from __future__ import annotations

import importlib.metadata
import re
import sys
from dataclasses import dataclass

from glassrt.compiler.autotune import nvrtc
from glassrt.plan.library_calls import LIBRARIES
from glassrt.runtime.libraries import calls
from glassrt.serving.cluster import missing_from
from glassrt.support.errors import BuildError

REQUIRED = ("numpy", "ml-dtypes", "msgspec", "cloudpickle", "onnx", "typer", "rich", "pyyaml")
OLDEST_TRITON = (3, 6)


@dataclass(frozen=True)
class Library:
    """Something that models run on the CPU without."""

    name: str
    version: str | None
    needed_for: str
    install: str | None  # None if it is ready to use


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def optional_libraries() -> list[Library]:
    competing = map(_tactic_source, LIBRARIES)
    others = [_nvtx(), *_serving(), _json_headers(), _sanitizer()]
    return [triton(), cuda_bindings(), _nvrtc(), *competing, *others]


def triton() -> Library:
    # Installing an older PyTorch replaces Triton with an older one.
    version = version_of("triton")
    ready = tuple(map(int, re.findall(r"\d+", version or "")[:2])) >= OLDEST_TRITON
    install = _on_linux("'triton>={}.{}'".format(*OLDEST_TRITON))
    return Library("triton", version, "building for a GPU", None if ready else install)


def cuda_bindings() -> Library:
    version, install = version_of("cuda-bindings"), _on_linux("'cuda-bindings>=12.8'")
    return Library("cuda-bindings", version, "running on a GPU", None if version else install)


def _nvrtc() -> Library:
    """It may come from a toolkit, so it is loaded rather than looked up."""
    try:
        version, install = nvrtc.version().removeprefix("nvrtc "), None
    except BuildError:
        version, install = None, _on_linux(nvrtc.package())
    return Library("nvrtc", version, "kernels in CUDA C++", install)


def _tactic_source(name: str) -> Library:
    if calls.is_installed(name):
        return Library(name, calls.version_of(name), "more tactics", None)
    return Library(name, None, "more tactics", _on_linux("'glassrt[libraries]'"))


def _nvtx() -> Library:
    version = version_of("nvtx")
    return Library("nvtx", version, "NVTX ranges", None if version else "pip install nvtx")


def _serving() -> list[Library]:
    uses = [("httptools", "serve", "glassrt serve"), ("ray", "ray", "serving with replicas")]
    return [
        Library(
            name,
            version_of(name),
            use,
            f"pip install 'glassrt[{extra}]'" if missing_from(extra) else None,
        )
        for name, extra, use in uses
    ]


def _json_headers() -> Library:
    version, install = version_of("nlohmann-json"), _on_linux("nlohmann-json")
    return Library("nlohmann-json", version, "the C++ libraries", None if version else install)


def _sanitizer() -> Library:
    from glassrt.runner.sanitizer import find_sanitizer

    version, install = ("found", None) if find_sanitizer() else (None, "the CUDA toolkit")
    return Library("compute-sanitizer", version, "a bad access's line", install)


def _on_linux(requirement: str) -> str:
    return f"pip install {requirement}" if sys.platform == "linux" else "it needs Linux"
