"""glassrt doctor"""

from __future__ import annotations

import dataclasses
import platform
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import typer

import glassrt
from glassrt.cli import libraries, output
from glassrt.cli.flags import Device, Json
from glassrt.demo import MODEL, held_out_digits
from glassrt.runtime.target import gpu_architecture
from glassrt.support.errors import DeviceError, GlassError
from glassrt.support.files import default_folder
from glassrt.support.units import in_units

_DRIVER_RELEASE = Path("/sys/module/nvidia/version")
_SAMPLES = 16


class _Absent(Exception):
    """Something optional is not here, which is no fault."""


def doctor(device: Device = 0, as_json: Json = False) -> None:
    """Check the packages, the GPU, its driver and the cache, and try a build."""
    versions = {"glassrt": glassrt.__version__, "python": platform.python_version()}
    required = versions | {name: libraries.version_of(name) for name in libraries.REQUIRED}
    optional = libraries.optional_libraries()
    checks = [
        _check("GPU", lambda: _describe_gpu(device)),
        _check("cache", _try_cache),
        _check("run on the CPU", lambda: _try_running("cpu", 0)),
    ]
    if checks[0]["status"] == "ok":
        checks.append(_check("run on the GPU", lambda: _try_running("cuda", device)))
    else:
        checks.append(_check("compile for a GPU", _try_compiling))
    checks.append(_check("driver", _describe_driver))
    healthy = all(check["status"] != "failed" for check in checks)

    if as_json:
        packages = required | {library.name: library.version for library in optional}
        report = {"healthy": healthy, "packages": packages, "checks": checks}
        output.print_json(report | {"optional": list(map(dataclasses.asdict, optional))})
    else:
        _show(required, optional, checks)
    if not healthy:
        raise typer.Exit(1)


def _show(
    required: Mapping[str, str | None],
    optional: list[libraries.Library],
    checks: list[dict[str, str]],
) -> None:
    rows = [(name, version or f"missing: pip install {name}") for name, version in required.items()]
    output.table(["package", "version"], rows)
    output.say()
    output.table(
        ["optional", "version", "needed for", "to install"],
        [(x.name, x.version or "missing", x.needed_for, x.install or "") for x in optional],
    )
    output.say()
    output.table(["check", "status", ""], [list(check.values()) for check in checks])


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
    return f"{gpu.name}, sm_{architecture}, {in_units(gpu.memory_bytes)}"


def _describe_driver() -> str:
    """A check of its own, since a driver may be installed without any usable GPU."""
    try:
        from glassrt.runtime.cuda.driver import driver_version, version_text
    except ImportError:
        raise _Absent("it cannot be looked for without cuda-bindings") from None
    try:
        version = driver_version()
    except Exception:  # cuda-bindings has raised several kinds for a missing libcuda
        raise _Absent("install NVIDIA's driver; start a container with --gpus all") from None
    release = f"{_DRIVER_RELEASE.read_text().strip()}, " if _DRIVER_RELEASE.exists() else ""
    return f"{release}for CUDA {version_text(version)}"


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
    triton = libraries.triton()
    if triton.install:
        problem = f"Triton {triton.version} is too old" if triton.version else "there is no Triton"
        raise _Absent(f"{problem}: {triton.install}")
    with _build("sm_90", 0, (1, 1, 8, 8)) as engine:
        return f"compiled {output.counted(len(engine.describe()['kernels']), 'kernel')} for sm_90"
