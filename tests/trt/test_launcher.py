"""glassrt as-tensorrt"""

import importlib.util

from tests.support.command_line import glassrt_command, python

SCRIPT = """
import importlib.metadata, subprocess, sys
import tensorrt
from tensorrt import Builder
from glassrt import trt

assert tensorrt is trt and Builder is trt.Builder
assert importlib.metadata.version("tensorrt") == trt.__version__
import tensorrt.plugin as trtp
from tensorrt.plugin import register

assert trtp is trt.plugin and register is trtp.register
print(trtp.__name__, flush=True)
subprocess.run(["trtexec", *sys.argv[1:]], check=True)
sys.exit(7)
"""


def test_a_script_and_its_children_find_glassrt(on_cpu, model_path, tmp_path):
    script, cache = tmp_path / "script.py", str(tmp_path / "it's a cache")
    script.write_text(SCRIPT)
    command = ("as-tensorrt", script, f"--onnx={model_path}", "--skipInference")
    done = python("-m", "glassrt", *command, GLASSRT_CACHE_DIR=cache)
    assert done.status == 7, done.err
    assert done.out.startswith("glassrt.trt.plugin")
    assert done.out.splitlines()[-1].startswith("&&&& PASSED GlassRT.trtexec")


def test_release_8_can_be_chosen(tmp_path):
    script = (
        "import importlib.metadata, tensorrt;"
        "print(tensorrt.__name__, tensorrt.__version__, importlib.metadata.version('tensorrt'))"
    )
    command = ("as-tensorrt", "--release", "8", "-c", script)
    done = python("-m", "glassrt", *command, GLASSRT_CACHE_DIR=str(tmp_path))
    assert done.out == "glassrt.trt8 8.6.1 8.6.1\n", done.err
    assert "one of [8, 10]" in glassrt_command("as-tensorrt", "--release", "9", "true").error


def test_nothing_stands_in_without_the_launcher():
    found = importlib.util.find_spec("tensorrt")
    assert found is None or "glassrt" not in found.origin


def test_a_missing_program(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRT_CACHE_DIR", str(tmp_path))
    error = glassrt_command("as-tensorrt", tmp_path / "absent", "--help").error
    assert error == f"there is no program {tmp_path / 'absent'}"
