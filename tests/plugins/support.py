"""Models with custom nodes, and plugins from text."""

import contextlib
import shutil
import subprocess
import textwrap

import onnx
import pytest

from glassrt.plugins import INCLUDE_DIR
from glassrt.runtime.target import gpu_architecture
from glassrt.support.errors import notices_to
from tests.support import models as support
from tests.support.command_line import ROOT

EXAMPLES = ROOT / "examples" / "plugins"
HEADER = """\
import numpy as np
import triton
import triton.language as tl
from glassrt.plugins import *
"""


def model(text, **weights):
    """Nodes of the domain "my" are custom."""
    proto = support.model(text, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("my", 1))
    return proto


def plugin_file(folder, text, name="plugin.py"):
    (folder / name).write_text(HEADER + textwrap.dedent(text))
    return folder / name


def changed(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def line_of(path, text):
    (number,) = [n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line]
    return number


def compile_library(source, folder, target, name="plugin"):
    (folder / f"{name}.cu").write_text(source)
    if target != "cuda":
        compiler = ["g++", "-x", "c++", "-fPIC"]
    elif shutil.which("nvcc"):
        compiler = ["nvcc", "-lineinfo", f"-arch=sm_{gpu_architecture(0)}", "-Xcompiler", "-fPIC"]
    else:
        pytest.skip("there is no nvcc")
    files = [folder / f"{name}.cu", "-o", folder / f"lib{name}.so"]
    subprocess.run([*compiler, "-O1", "-shared", f"-I{INCLUDE_DIR}", *files], check=True)
    return files[-1]


def needs_nvrtc():
    from glassrt import BuildError
    from glassrt.compiler.autotune import nvrtc

    try:
        nvrtc.version()
    except BuildError as error:
        pytest.skip(str(error))


def plugin_steps(engine):
    return [step for step in engine.describe()["steps"] if step["kind"] == "plugin"]


@contextlib.contextmanager
def notices():
    heard = []
    with notices_to(heard.append):
        yield heard
