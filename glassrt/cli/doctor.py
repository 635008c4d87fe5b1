"""glassrt doctor"""

from __future__ import annotations

import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer

import glassrt
from glassrt.cli import output
from glassrt.cli.flags import Device, Json
from glassrt.demo import MODEL, held_out_digits
from glassrt.errors import DeviceError, GlassError
from glassrt.runtime.target import gpu_architecture
from glassrt.tuning.cache import default_folder

_PACKAGES = ("numpy", "ml-dtypes", "safetensors", "onnx", "triton", "cuda-bindings")
_SAMPLES = 16


class _Absent(Exception):
    """Something optional is not here, which is no fault."""


def doctor(device: Device = 0, as_json: Json = False) -> None:
    """Check the packages, the GPU and the cache, and try a build."""
    versions = {"glassrt": glassrt.__version__, "python": platform.python_version()}
    packages = versions | {name: _version(name) for name in _PACKAGES}
    checks = [
        _check("GPU", lambda: _describe_gpu(device)),
        _check("cache", _try_cache),
        _check("run on the CPU", lambda: _try_running("cpu", 0)),
    ]
    if checks[0]["status"] == "ok":
        checks.append(_check("run on the GPU", lambda: _try_running("cuda", device)))
    else:
        checks.append(_check("compile for a GPU", _try_compiling))
    healthy = all(check["status"] != "failed" for check in checks)

    if as_json:
        output.print_json({"healthy": healthy, "packages": packages, "checks": checks})
    else:
        output.table(["package", "version"], [(n, v or "missing") for n, v in packages.items()])
        output.say()
        output.table(["check", "status", ""], [list(check.values()) for check in checks])
    if not healthy:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _check(name: str, attempt: Callable[[], str]) -> dict[str, str]:
    try:
        status, detail = "ok", attempt()
    except _Absent as reason:
        status, detail = "absent", str(reason)
    except Exception as error:  # a broken installation can raise anything
        status, detail = "failed", str(error) if isinstance(error, GlassError) else repr(error)
    return {"name": name, "status": status, "detail": " ".join(detail.split())}


def _describe_gpu(device: int) -> str:
    try:
        architecture = gpu_architecture(device)
    except DeviceError as error:
        if device != 0:
            raise
        raise _Absent(f"{error}; models will run on the CPU") from None
    from glassrt.runtime.cuda.driver import gpu_properties

    gpu = gpu_properties(device)
    driver = f"{gpu.driver // 1000}.{gpu.driver % 1000 // 10}"
    return f"{gpu.name}, sm_{architecture}, {output.size(gpu.memory_bytes)}, CUDA {driver} driver"


def _try_cache() -> str:
    folder = default_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise GlassError(
            f"cannot write to {folder}: {error.strerror}; set GLASSRT_CACHE_DIR"
        ) from None
    return str(folder)


def _build(target: str, device: int, shape: tuple[int, ...]) -> glassrt.Engine:
    # An empty cache, so that the compiler really has to work.
    with tempfile.TemporaryDirectory(prefix="glassrt-") as folder:
        shapes = {"image": shape}
        return glassrt.build(
            MODEL, "fp16", shapes, target, device=device, opt_level=0, cache_dir=Path(folder)
        )


def _try_running(target: str, device: int) -> str:
    images, labels = (array[:_SAMPLES] for array in held_out_digits())
    with _build(target, device, images.shape) as engine:
        predictions = engine.run({"image": images})["probabilities"].argmax(axis=1)
    if not np.array_equal(predictions, labels):
        raise GlassError(f"the demo model read {labels.tolist()} as {predictions.tolist()}")
    return f"the demo model read {_SAMPLES} digits right"


def _try_compiling() -> str:
    if _version("triton") is None:
        raise _Absent("Triton is not installed; it exists for Linux only")
    with _build("sm_90", 0, (1, 1, 8, 8)) as engine:
        return f"compiled {output.counted(len(engine.describe()['kernels']), 'kernel')} for sm_90"
