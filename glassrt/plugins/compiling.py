"""Compiles the kernels of plugins' plans, through the cache."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.autotune.cache import Cache, key_of, toolchain
from glassrt.compiler.autotune.process import Worker, WorkerFailure
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.plan.lines import source_line
from glassrt.plan.plan import BufferArgument, Plan, PluginKernel, PluginLaunch
from glassrt.plugins import nvrtc
from glassrt.plugins.compile_worker import SOURCE_NAME
from glassrt.plugins.use import step_of

_DEADLINE = 120.0


class PluginCompiler:
    def __init__(self, hardware: Hardware, cache_folder: Path) -> None:
        self._hardware = hardware
        self._cache = Cache(cache_folder, "cubins")
        self._worker = Worker("glassrt.plugins.compile_worker", {"TRITON_INTERPRET": "0"})
        self._results: dict[str, dict[str, Any]] = {}  # failures too, which the cache never keeps

    def close(self) -> None:
        self._worker.stop()

    def compile(self, plan: Plan) -> str | None:
        """Fills in the cubins of a one-step plan. Returns why that failed, or None."""
        for kernel, launch in zip(plan.kernels, step_of(plan).launches):
            assert isinstance(kernel, PluginKernel)
            result = self._result(kernel, launch)
            if "failure" in result:
                return f"it does not compile: {_with_own_lines(result['failure'], kernel)}"
            needed = max(result["shared_bytes"], sym.hint(launch.shared_bytes))
            if needed > self._hardware.shared_bytes:
                return f"it needs {needed} bytes of shared memory, more than the GPU has"
            if mismatch := _mismatch(kernel, result["parameters"]):
                return mismatch
            kernel.cubin, kernel.entry = base64.b64decode(result["cubin"]), result["entry"]
            kernel.parameters, kernel.shared_bytes = result["parameters"], result["shared_bytes"]
            kernel.launch_warps = result["warps"]
            kernel.warps = kernel.warps or -(-sym.hint(sym.product(launch.threads)) // 32)
        return None

    def _result(self, kernel: PluginKernel, launch: PluginLaunch) -> dict[str, Any]:
        fields = ["language", "name", "source", "options"]
        request: dict[str, Any] = {"architecture": self._hardware.architecture}
        if kernel.language == "triton":
            fields += ["parameters", "constants", "warps", "stages"]
            request["multiples_of_16"] = _multiples_of_16(kernel, launch)
        request |= {name: getattr(kernel, name) for name in fields}
        tools = (
            toolchain() if kernel.language == "triton" else [nvrtc.version(), _own_headers(kernel)]
        )
        key = key_of("plugin", tools, request)
        if key not in self._results:
            self._results[key] = self._cache.get(key) or self._compile(key, request)
        return self._results[key]

    def _compile(self, key: str, request: dict[str, Any]) -> dict[str, Any]:
        try:
            result = self._worker.ask(request, _DEADLINE)
        except WorkerFailure as failure:
            return {"failure": str(failure)}
        if "failure" not in result:
            self._cache.put(key, result)
        return result


def _multiples_of_16(kernel: PluginKernel, launch: PluginLaunch) -> list[int]:
    """Triton's own launcher tells it the same, and it needs that to load whole vectors."""
    return [
        position
        for position, (kind, x) in enumerate(zip(kernel.parameters, launch.arguments))
        if isinstance(x, BufferArgument)
        or (kind[0] == "i" and not isinstance(x, float) and sym.modulo(x, 16) == 0)
    ]


def _mismatch(kernel: PluginKernel, taken: list[str]) -> str | None:
    if kernel.language == "triton":
        return None
    if len(taken) != len(kernel.parameters):
        return f"{kernel.name} takes {len(taken)} arguments, and is given {len(kernel.parameters)}"
    for number, (given, wanted) in enumerate(zip(kernel.parameters, taken), 1):
        if wanted[0] == "*":
            fits = given in ("null", wanted) or (given[0] == "*" and wanted == nvrtc.OTHER_POINTER)
        else:
            fits = wanted != nvrtc.OTHER and (
                given == "i64" or (given, wanted[:2]) == ("fp64", "fp")
            )
        if not fits:
            return (
                f"{kernel.name} takes {_in_words(wanted)} as argument {number}, "
                f"and is given {_in_words(given)}"
            )
    return None


def _in_words(kind: str) -> str:
    if kind[0] == "*":
        return f"a pointer to {kind[1:]}".removesuffix(" to ")
    special = {nvrtc.OTHER: "a type that is neither a pointer nor a number", "null": "None"}
    return special.get(kind, "a float" if kind.startswith("fp") else "an integer")


def _own_headers(kernel: PluginKernel) -> list[str]:
    """The text of the files that it includes from its own folders, for the cache's key."""
    folders = [Path(option[2:]) for option in kernel.options if option.startswith("-I")]
    found: dict[Path, str] = {}
    pending = [(kernel.source, folders[0])]
    while pending:
        text, beside = pending.pop()
        for name in re.findall(r'#\s*include\s*["<]([^">]+)', text):
            for path in ((folder / name).resolve() for folder in (beside, *folders)):
                if path.is_file() and path not in found:
                    found[path] = path.read_text(errors="replace")
                    pending.append((found[path], path.parent))
    return list(found.values())


def _with_own_lines(message: str, kernel: PluginKernel) -> str:
    def place(match: re.Match[str]) -> str:
        line = source_line(kernel, int(match[1]))
        return f"{line.file}:{line.line}" if line.text else kernel.name

    return re.sub(rf"{SOURCE_NAME}\.\w+\((\d+)\)", place, message.strip())
