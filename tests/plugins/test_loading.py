"""Plugins from files, libraries and entry points, and libraries that were made for TensorRT."""

import json
import zipfile

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import Plugin, PluginError
from tests.plugins.attention import attention_by_onnx_runtime, attention_inputs, attention_model
from tests.plugins.support import compile_library, model, notices
from tests.support.command_line import PRINT_HEAVY_IMPORTS, glassrt_command, python
from tests.support.models import assert_matches

NEGATE = """from glassrt.plugins import Plugin
plugin = Plugin("Negate", inputs={"x": "..."}, outputs={"y": "..."})
plugin.reference(lambda x: -x)
"""
NEGATE_MODEL = "(float[2] x) => (y) { [flip] y = my.Negate(x) }"


def test_an_installed_plugin_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_operators.py").write_text(NEGATE)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entries = "[glassrt.plugins]\nNegate = my_operators:plugin\nOther = not_installed:plugin\n"
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(entries)
    with pytest.raises(glassrt.UnsupportedError, match="glassrt plugin new"):
        glassrt.build(model(NEGATE_MODEL), target="cpu")
    monkeypatch.syspath_prepend(tmp_path)
    with notices() as heard:
        engine = glassrt.load(glassrt.build(model(NEGATE_MODEL), target="cpu").serialize(), "cpu")
    assert engine.run({"x": [1, 2]})["y"].tolist() == [-1, -2] and not heard


def test_loading_an_engine_never_runs_the_plugin_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "negate.py").write_text(NEGATE + "open('ran', 'w').close()\n")
    onnx.save(model(NEGATE_MODEL), "model.onnx")
    assert (
        glassrt_command(
            "build", "model.onnx", "-o", "a.engine", "--plugin", "negate.py", "--target", "cpu"
        ).status
        == 0
    )
    (tmp_path / "ran").unlink()
    assert (
        "Negate (negate.py)"
        in glassrt_command("run", "a.engine", "--random", "--target", "cpu").error
    )
    assert not (tmp_path / "ran").exists()
    assert (
        glassrt_command(
            "run", "a.engine", "--random", "--target", "cpu", "--plugin", "negate.py"
        ).status
        == 0
    )


def test_an_engine_with_no_plugin_lists_none(tmp_path):
    glassrt.build(model("(float[2] x) => (y) { y = Neg(x) }"), target="cpu").save(
        tmp_path / "a.engine"
    )
    options = json.loads(zipfile.ZipFile(tmp_path / "a.engine").read("manifest.json"))["options"]
    assert not options["plugins"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.py", None, "cannot read the plugin .*absent.py: No such file"),
        ("empty.py", b"", "has no glassrt.plugins.Plugin"),
        ("broken.py", b"\nimport no_such_module", "broken.py:2: ModuleNotFoundError"),
        ("exits.py", b"raise SystemExit(0)", "exits.py:1: SystemExit"),
        ("syntax.py", b"def (", "SyntaxError"),
        ("notes.txt", b"print(1)", "neither a .py file nor a Linux shared library"),
        ("other.so", b"\x7fELF", "does not export glassrt_plugin_describe"),
        ("cut.so", b"\x7fELF glassrt_plugin_describe", "cannot load the library"),
    ],
)
def test_a_bad_plugin_file_is_named(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PluginError, match=message):
        glassrt.build(model(NEGATE_MODEL), target="cpu", plugins=[tmp_path / name])


def test_two_plugins_for_one_operator_are_refused(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text(NEGATE)
    with pytest.raises(PluginError, match=r"both .*a.py and .*b.py have a plugin for Negate"):
        glassrt.build(model(NEGATE_MODEL), target="cpu", plugins=sorted(tmp_path.iterdir()))


# It writes what it was given, as numbers, into its output.
ECHO = r"""
#include <glassrt_plugin.h>
int glassrt_plugin_enqueue(const GlassRTCall* call) { return 0; }
int glassrt_plugin_compute(const GlassRTCall* call) {
  if (glassrt_attribute(call, "refuse")->ints[0]) return glassrt_fail(call, "as asked");
  const GlassRTTensor* x = call->inputs;
  const GlassRTAttribute *pads = glassrt_attribute(call, "pads");
  const GlassRTAttribute *mode = glassrt_attribute(call, "mode");
  memset(call->workspace, 0, call->workspace_bytes);
  double facts[] = {
      (double)x->dtype, (double)x->rank, (double)x->shape[1],
      (double)x->strides[1], (double)x->strides[3],
      (double)((int32_t*)x->data)[1], (double)call->inputs[1].dtype, (double)call->workspace_bytes,
      (double)pads->count, (double)pads->ints[1], glassrt_attribute(call, "gain")->floats[0],
      (double)(mode->count == 3 && !strcmp(mode->text, "max") && !strcmp(call->op_type, "Echo"))};
  memcpy(call->outputs[0].data, facts, sizeof facts);
  return 0;
}
"""


def test_a_library_gets_shapes_strides_types_attributes_and_workspace(tmp_path):
    plugin = Plugin(
        "Echo",
        inputs={"x": "N, C, H, W", "extra?": "C"},
        outputs={"facts": "12"},
        formats=["int32:channels_last + fp32 + fp64"],
        attributes={"pads": [1, 2], "gain": 0.5, "mode": "max", "refuse": False},
        library=compile_library(ECHO, tmp_path, "cpu"),
        workspace="4 * N * C",
    )
    text = """(int64[n, 3, 4, 5] x) => (double[12] y) {{
        [echo] y = my.Echo<pads = [7, 8, 9], refuse = {}>(x) }}"""
    feed = {"x": np.arange(120).reshape(2, 3, 4, 5)}
    engine = glassrt.build(model(text.format(0)), target="cpu", plugins=[plugin])
    assert engine.run(feed)["y"].tolist() == [6, 4, 3, 1, 3, 20, 0, 24, 3, 8, 0.5, 1]
    with pytest.raises(glassrt.DeviceError, match='Echo "echo": its library returned 1: as asked'):
        glassrt.build(model(text.format(1)), target="cpu", plugins=[plugin]).run(feed)


def test_giving_a_library_imports_no_compiler(host_library):
    program = (
        f"import sys, glassrt.plugins.loading as l; l.PluginSet(sys.argv[1]); {PRINT_HEAVY_IMPORTS}"
    )
    assert python("-c", program, host_library).out == "[]\n"


@pytest.fixture(scope="module")
def tensorrt_library(tmp_path_factory):
    """It has what TensorRT's macro for registering a plugin leaves behind, and cannot be loaded."""
    source = """namespace nvinfer1 { struct IPluginRegistry { void registerCreator(); }; }
        extern "C" nvinfer1::IPluginRegistry* getPluginRegistry();
        static int registered = (getPluginRegistry()->registerCreator(), 0);"""
    return compile_library(source, tmp_path_factory.mktemp("tensorrt"), "cpu", "theirs")


def test_a_tensorrt_library_for_a_built_in_operator_gives_way_to_ours(tensorrt_library):
    with pytest.warns(
        glassrt.GlassWarning, match="libtheirs.so.*has MSDeformAttentionPlugin built in"
    ):
        engine = glassrt.build(attention_model(), target="cpu", plugins=[tensorrt_library])
    assert_matches(engine.run(attention_inputs()), attention_by_onnx_runtime(attention_inputs()))


def test_a_tensorrt_library_for_another_operator_points_to_the_guide(tensorrt_library):
    with pytest.raises(glassrt.UnsupportedError, match=r'(?s)Negate: "flip".*Compile it with'):
        glassrt.build(model(NEGATE_MODEL), target="cpu", plugins=[tensorrt_library])
