"""Compiles C++ against GlassRT's headers, and runs it on the mock driver or on the GPU."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from glassrt.support.files import default_folder
from tests.plugins.support import model
from tests.support.command_line import Outcome, glassrt_command

HERE = Path(__file__).parent
PLUGINS = HERE / "plugins.cu"
SCALES = np.array([2, -1, 0.5], np.float32)
ALL_THREE = """(float[n,3,2,2] x) => (float[n,3,2,4] y, float[k] kept) {
    a = Relu(x)
    b = my.ScaleChannels<scales=[2.0, -1.0, 0.5]>(a)
    y = my.Stretch<times=2, offset=0.25>(b)
    c = Reshape(y, flat)
    kept, count = my.KeepAbove<value=0.5>(c) }"""


def all_three():
    """A model with a plugin of each interface."""
    return model(ALL_THREE, flat=np.array([-1]))


def all_three_outputs(x):
    y = np.repeat(np.maximum(x, 0) * SCALES[:, None, None] + 0.25, 2, -1)
    return {"y": y, "kept": y[y > 0.5]}


@functools.cache
def config(*words):
    outcome = glassrt_command("config", *words)
    assert outcome.status == 0, outcome.err
    return shlex.split(outcome.out)


def compiled(*sources, on_gpu, shared, release=10, flags=None):
    """Test processes share the result. For the mock driver, a program is a library too."""
    flags = flags or config("--cflags", "--libs", "--release", str(release))
    if not on_gpu:
        command = ["g++", "-std=c++11", "-Wall", "-Werror", "-fPIC", f"-I{HERE / 'mock_cuda'}"]
        command += ["-x", "c++"]
    elif shutil.which("nvcc"):
        command = ["nvcc", "-arch=native", "--extended-lambda", "-lineinfo", "-Xcompiler", "-fPIC"]
        command += ["-diag-suppress=997"]  # an override hides its interface's older overloads
    else:
        pytest.skip("there is no nvcc")
    command += [*map(str, sources), *flags, *(["-shared"] if shared else [])]
    texts = [path.read_bytes() for path in (*sources, *HERE.glob("mock_cuda/*"))]
    key = hashlib.sha256(repr([command, texts]).encode()).hexdigest()[:16]
    path = default_folder() / "tests" / f"{sources[0].stem}-{key}{'.so' * shared}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:  # another process may have loaded it
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
            path.with_suffix(".part").rename(path)
    return path


def run_process(*words, **variables):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=os.environ | variables
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def run_here(library, *arguments):
    """Calls a library's `main`, since the mock driver is only in this process."""
    words = [os.fsencode(str(word)) for word in (library, *arguments)]
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        old = [os.dup(1), os.dup(2)]
        try:
            os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
            main = ctypes.CDLL(str(library)).main
            status = main(len(words), (ctypes.c_char_p * len(words))(*words))
            ctypes.CDLL(None).fflush(None)
        finally:
            for number, descriptor in enumerate(old, 1):
                os.dup2(descriptor, number), os.close(descriptor)
        out.seek(0), err.seek(0)
        return Outcome(status, out.read(), err.read())


def printed(outcome):
    """The lines that have a name, a colon and numbers."""
    assert outcome.status == 0, outcome.err
    lines = (line.partition(":") for line in outcome.out.splitlines())
    return {name: np.array(numbers.split(), np.float32) for name, _, numbers in lines}


def ramp(*shape):
    """The input that the programs make."""
    return (np.arange(np.prod(shape)) % 7 / 4).astype(np.float32).reshape(shape)
