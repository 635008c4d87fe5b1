"""glassrt plugin new, and glassrt plugin check."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.tools.plugin_check.cases import awkward_sizes
from tests.plugins.attention import attention_inputs, attention_model, attention_plugin
from tests.plugins.support import line_of, model, needs_nvrtc, notices, plugin_file, plugin_steps
from tests.support.command_line import glassrt_command as cli
from tests.support.models import normal

GENERATOR_YAML = """
MSDeformAttentionPlugin:
  attributes:
    im2col_step:
      datatype: int32
  inputs:
    tpg_input_0: # value
      shape: -1x18259x8x32
    tpg_input_1: # value_spatial_shapes
      shape: 4x2
    tpg_input_2: # value_level_start_index
      shape: 4
    tpg_input_3: # sampling_locations
      shape: -1x-1x8x4x4x2
    tpg_input_4: # attention_weights
      shape: -1x-1x8x4x4
  outputs:
    tpg_output_0:
      shape: -1x-1x256
  plugin_type: IPluginV2DynamicExt
  support_format_combination:
    - "float32+int32+int32+float32+float32+float32"
"""
DECODER = """(float[n, 18259, 8, 32] v, int64[4, 2] s, int64[4] t, float[n, q, 8, 4, 4, 2] l,
    float[n, q, 8, 4, 4] w) => (y) {
    y = my.MSDeformAttentionPlugin<im2col_step = 64>(v, s, t, l, w) }"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_generated_test(path, *arguments):
    with notices():
        runpy.run_path(str(Path(path).absolute()))["test_every_format_passes_at_awkward_sizes"](
            *arguments
        )


def test_a_generator_yaml_gives_a_plugin_that_builds_and_passes_its_test(kernel_target):
    Path("plugin.yaml").write_text(GENERATOR_YAML)
    (written,) = cli("plugin", "new", "plugin.yaml", "-o", "new", "--json").json["written"]
    assert '"sampling_locations": "N, D1, 8, 4, 4, 2"' in Path(written["plugin"]).read_text()
    shapes = {"l": (1, 3, 8, 4, 4, 2), "w": (1, 3, 8, 4, 4)}
    engine = glassrt.build(
        model(DECODER),
        shapes=shapes,
        target=kernel_target,
        opt_level=0,
        plugins=[written["plugin"]],
    )
    assert plugin_steps(engine)[0]["plugin"]["checked_on"] == kernel_target
    assert engine.outputs[0].shape[1:] == (3, 256)
    run_generated_test(written["test"])


def unknown_operators():
    proto = model(
        """(float[n, 6, 4] x, int32[n] rows) => (float[n, 4, 3] y, int32[n] z) {
            a = my.Blur<radius = 2, weights = [0.5, 0.5]>(x)
            b = Relu(a)
            y, z = my.Pick<mode = "top">(b, rows)
        }"""
    )
    onnx.save(proto, "model.onnx")
    return proto


@pytest.mark.parametrize("kind", ["triton", "cuda", "library"])
def test_each_unknown_operator_of_a_model_gets_a_working_skeleton(kind, tmp_path):
    if kind == "cuda":
        needs_nvrtc()
    proto = unknown_operators()
    written = cli("plugin", "new", "model.onnx", "--kind", kind, "--json").json["written"]
    assert [entry["op_type"] for entry in written] == ["Blur", "Pick"]
    plugins = [entry["plugin"] for entry in written]
    if kind == "library":
        plugins = [tmp_path / entry["op_type"] / "plugin.so" for entry in written]
        for entry, plugin in zip(written, plugins):
            plugin.parent.mkdir()
            assert '"-arch=native"' in Path(entry["test"]).read_text()
            run_generated_test(entry["test"], plugin.parent)
    else:
        run_generated_test(written[1]["test"])
    outputs = glassrt.build(proto, target="cpu", plugins=plugins).run(
        {"x": normal(5, 6, 4), "rows": [0] * 5}
    )
    assert [(x.shape, x.dtype, x.any()) for x in outputs.values()] == [
        ((5, 4, 3), np.float32, False),
        ((5,), np.int32, False),
    ]


def test_new_overwrites_nothing():
    unknown_operators()
    Path("test_pick_plugin.py").write_text("mine")
    assert "test_pick_plugin.py would be overwritten" in cli("plugin", "new", "model.onnx").error
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "test_pick_plugin.py"]


def test_names_from_a_model_stay_text():
    odd = '../x"""\n\\N{ open("ran", "w") #'
    proto = model("(float[2] x) => (y) { y = my.Op(x) }")
    proto.graph.node[0].op_type = odd
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute(odd, odd))
    onnx.save(proto, "model.onnx")
    (written,) = cli("plugin", "new", "model.onnx", "-o", "new", "--json").json["written"]
    compile(Path(written["test"]).read_text(), "test", "exec")
    assert glassrt.build(proto, target="cpu", plugins=[written["plugin"]]).run({"x": [1, 2]})[
        "y"
    ].shape == (2,)
    assert Path(written["plugin"]).parent == Path("new") and not Path("ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shape: 4x2", "shape: need_user_to_specify", "still has a need_user_to_specify"),
        ("shape: 4x2", "shape: 4y2", "is malformed"),
        ("  outputs:", "  results:", "has no 'outputs'"),
        ("+int32+int32", "+int32", "has 5 entries, for 6 tensors"),
        ("datatype: int32", "datatype: complex", "unknown datatype complex"),
        ("  inputs:", " inputs: [", "is not YAML"),
    ],
)
def test_a_bad_yaml_is_explained(old, new, message):
    Path("plugin.yaml").write_text(GENERATOR_YAML.replace(old, new))
    assert message in cli("plugin", "new", "plugin.yaml").error


def test_sizes_are_awkward_and_keep_to_the_choices():
    sets = awkward_sizes(["N", "D"], {"D": [32, 64]})
    assert {sizes["N"] for sizes in sets} >= {1, 2, 16, 1031}
    assert {sizes["D"] for sizes in sets} == {32, 64}


ONE_BLOCK = """
plugin = Plugin("Copy", inputs={"x": "N"}, outputs={"y": "N"})
plugin.reference(lambda x: x)

@triton.jit
def copy(x, y, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at, mask=at < n), mask=at < n)

plugin.launch(lambda x, y: Triton(copy, maximum(1, x.size // 1024), x, y, x.size))
"""


def test_check_finds_a_mistake_that_only_an_awkward_size_shows(kernel_target, tmp_path):
    plugin = plugin_file(tmp_path, ONE_BLOCK)
    done = cli(
        "plugin", "check", plugin, "--target", kernel_target, "--json", "--reproducer-dir", "found"
    )
    (result,) = json.loads(done.out)["formats"]
    assert done.status == 1 and result["shapes"] == [[[1]], [[2]], [[16]]]
    for fact in (
        "unwritten output",
        "7 of the 1031 elements",
        f"{plugin}:{line_of(plugin, 'tl.store')}",
    ):
        assert fact in done.err
    assert len(list(Path("found").glob("*/model.onnx"))) == 1


def test_check_takes_nodes_and_inputs_from_a_model(tmp_path):
    plugin, _ = attention_plugin(tmp_path, "triton", "out-of-bounds read")
    assert (
        "random integers may not be valid"
        in cli("plugin", "check", plugin, "--target", "cpu").error
    )
    onnx.save(attention_model(), "model.onnx")
    np.savez("inputs.npz", **attention_inputs())
    done = cli(
        "plugin",
        "check",
        plugin,
        "--target",
        "cpu",
        "--model",
        "model.onnx",
        "--samples",
        "inputs.npz",
    )
    assert done.status == 1
    assert 'out-of-bounds read in MSDeformAttentionPlugin "decoder_attention"' in done.err


def test_check_says_what_it_could_not_run(host_library):
    done = cli("plugin", "check", host_library, "--target", "cpu", "--size", "D=1,8")
    assert done.status == 0, done.err
    assert "sizes on cpu" in done.out and "not run: that needs a GPU" in done.out
    assert (Path(cli("plugin", "include-dir").out.strip()) / "glassrt_plugin.h").is_file()


VERSIONS = """
first, second = (Plugin("Op", inputs={"x": "N"}, outputs={"y": "N"}, version=n) for n in (1, 2))

@triton.jit
def scale(x, y, factor):
    tl.store(y + tl.program_id(0), factor * tl.load(x + tl.program_id(0)))

first.launch(lambda x, y: Triton(scale, x.size, x, y, 1.0))
second.launch(lambda x, y: Triton(scale, x.size, x, y, 2.0))
second.reference(lambda x: 2 * x)
"""


def test_only_the_version_that_a_model_has_is_checked(tmp_path):
    file = plugin_file(tmp_path, VERSIONS)
    proto = model('(float[3] x) => (y) { y = my.Op<plugin_version = "2">(x) }')
    engine = glassrt.build(proto, target="emulator", plugins=[file], check_plugins=False)
    np.testing.assert_array_equal(engine.run({"x": normal(3)})["y"], 2 * normal(3))
    (result,) = glassrt.plugins.check(file, proto, target="cpu").results
    assert (result.failure, result.compared_with) == (None, "the reference")


def test_a_model_that_is_compiled_at_first_use_is_refused_for_checking(tmp_path):
    text = "(float[3] x, int64[1] axes) => (y) { sum = ReduceSum(x, axes)  y = my.Op(sum) }"
    onnx.save(model(text), path := tmp_path / "model.onnx")
    done = cli("plugin", "check", plugin_file(tmp_path, VERSIONS), "--model", path, "--target=cpu")
    assert "the model is compiled at first use" in done.error


@pytest.mark.parametrize("sizes", [[], 1.5, [2, -1], "8"])
@pytest.mark.parametrize("proto", [None, model("(float[N] x) => (y) { y = my.Op(x) }")])
def test_sizes_to_check_must_be_whole_numbers(tmp_path, proto, sizes):
    file = plugin_file(tmp_path, VERSIONS)
    with pytest.raises(glassrt.plugins.PluginError, match='"N" must be whole numbers'):
        glassrt.plugins.check(file, proto, target="cpu", sizes={"N": sizes})
