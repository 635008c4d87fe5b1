"""Compiles the C++ libraries into the cache when they are first needed, so pip never has to."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from glassrt.support.errors import BuildError, notice
from glassrt.support.files import default_folder, explaining, replacing, scratch_folder

_PACKAGE = Path(__file__).absolute().parents[1]
_FROM_PACKAGE = ("version.py", "plugins/include/*.h", "runtime/cuda/*.ptx")
_START = "import sys; sys.path.append(sys.argv.pop(1)); from glassrt.cli import main; main()"
_LAST_LINES = 25


def prefix() -> Path:
    """The folder with include/ and lib/. Each version of the sources has one of its own."""
    sources = _sources()
    folder = _folder_for(sources)
    with explaining(f"cannot compile GlassRT's C++ libraries into {folder}", BuildError):
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.is_dir():
                    _build(sources, folder)
        _leave_command(folder / "lib" / "glassrt-command")
    return folder


def prefix_if_built() -> Path | None:
    if not (default_folder() / "native").is_dir():
        return None
    folder = _folder_for(_sources())
    return folder if folder.is_dir() else None


def _sources() -> dict[Path, Path]:
    """By their places in the repository. A wheel has native/ inside the package."""
    native = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parent / "native"
    patterns = ("CMakeLists.txt", "*.cpp", "*.h")
    found = {"native" / x.relative_to(native): x for p in patterns for x in native.rglob(p)}
    own = (path for pattern in _FROM_PACKAGE for path in _PACKAGE.glob(pattern))
    return found | {"glassrt" / path.relative_to(_PACKAGE): path for path in own}


def _folder_for(sources: dict[Path, Path]) -> Path:
    # Machines may share a home folder.
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())
    for place, path in sorted(sources.items()):
        digest.update(bytes(place) + hashlib.sha256(path.read_bytes()).digest())
    return default_folder().absolute() / "native" / digest.hexdigest()[:16]


def _build(sources: dict[Path, Path], folder: Path) -> None:
    if sys.platform != "linux":
        raise BuildError("GlassRT's C++ libraries are for Linux only")
    # pip puts its CMake beside Python, which need not be on the PATH.
    cmake = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if cmake is None:
        raise BuildError("compiling GlassRT's C++ libraries needs CMake: pip install cmake")
    notice(f"compiling GlassRT's C++ libraries, once, into {folder}")
    jobs = os.environ.get("GLASSRT_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
    with scratch_folder("compiling", folder.parent) as scratch:
        for place, path in sources.items():
            (scratch / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, scratch / place)
        python = f"-DPython3_EXECUTABLE={sys.executable}"  # whose packages may have the headers
        _run([cmake, "-S", "native", "-B", "build", python], scratch)
        _run([cmake, "--build", "build", "--parallel", jobs], scratch)
        _run([cmake, "--install", "build", "--prefix", str(scratch / "prefix")], scratch)
        (scratch / "prefix").rename(folder)


def _run(command: list[str], folder: Path) -> None:
    # `glassrt config` often runs inside the user's own make, whose settings are not for us.
    ignored = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "DESTDIR", "CXXFLAGS", "LDFLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    done = subprocess.run(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        lines = done.stdout.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        start = "compiling GlassRT's C++ libraries failed. It needs make and a C++20 compiler, "
        raise BuildError("\n".join([start + "which CXX may name. CMake said:", *lines]))


def _leave_command(path: Path) -> None:
    """How libnvinfer starts this installation's `glassrt`, whatever a program's PATH is."""
    words = [sys.executable, "-P", "-c", _START, _PACKAGE.parent]
    data = b"".join(os.fsencode(word) + b"\0" for word in words)  # type: ignore[arg-type]
    if not path.exists() or (os.access(path.parent, os.W_OK) and path.read_bytes() != data):
        with replacing(path) as file:
            file.write(data)
