"""Compiles the C++ that the tests need, once for each version of its sources."""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from glassrt.plugins import INCLUDE_DIR
from glassrt.support import native_build
from glassrt.support.files import default_folder
from tests.support.command_line import ROOT

NATIVE, HERE = ROOT / "native", Path(__file__).parent
INCLUDES = [f"-I{folder}" for folder in (NATIVE / "include", NATIVE / "src", INCLUDE_DIR)]


def driver_names():
    """Of the functions that the library asks the driver for."""
    declared = re.findall(r"X\((\w+), (\w*),", (NATIVE / "src/cuda/driver.h").read_text())
    return [f"cu{name}{suffix}" for name, suffix in declared]


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _once(make):
    """Test processes share the folder."""
    sources = [*NATIVE.rglob("*"), *HERE.glob("*.cpp"), *INCLUDE_DIR.iterdir(), Path(__file__)]
    contents = b"".join(path.read_bytes() for path in sorted(sources) if path.is_file())
    folder = default_folder() / "native-tests" / hashlib.sha256(contents).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            make(folder)
            (folder / "done").touch()
    return folder


@functools.cache
def library():
    """GLASSRT_TEST_LIBRARY may name one that is built already."""
    if given := os.environ.get("GLASSRT_TEST_LIBRARY"):
        return Path(given).absolute()
    return native_build.prefix() / "lib" / "libglassrt.so"


@functools.cache
def sanitized_loader():
    """load_each.cpp, over the library with AddressSanitizer and UBSan. Gives it and its driver."""

    def make(folder):
        options = "-DCMAKE_BUILD_TYPE=None", f"-DPython3_EXECUTABLE={sys.executable}"
        _run("cmake", "-S", NATIVE, "-B", folder, "-DGLASSRT_SANITIZE=ON", *options)
        _run("cmake", "--build", folder, "--target", "glassrt")
        compiler = ["g++", "-std=c++20", "-fsanitize=address,undefined", *INCLUDES]
        others = (f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in driver_names())
        (folder / "others.cpp").write_text(f'extern "C" {{ {" ".join(others)} }}')
        sources = HERE / "idle_driver.cpp", folder / "others.cpp"
        _run(*compiler, "-shared", "-fPIC", *sources, "-o", folder / "driver.so")
        linked = [f"-L{folder}", "-lglassrt", f"-Wl,-rpath,{folder}"]
        _run(*compiler, HERE / "load_each.cpp", *linked, "-o", folder / "load_each")

    folder = _once(make)
    return folder / "load_each", folder / "driver.so"
