"""TensorRT's C++ plugins, from Python."""

import ctypes
import itertools
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import GlassError, PluginError, trt
from glassrt.trt import registry
from tests.nvinfer.support import (
    PLUGINS,
    SCALES,
    all_three,
    all_three_outputs,
    compiled,
    config,
    run_process,
)
from tests.plugins.support import model, notices, plugin_steps
from tests.support.command_line import glassrt_command, python
from tests.support.models import assert_matches, normal

thorough = pytest.mark.thorough
BATCHES = {"x": [(1, 3, 2, 2), (2, 3, 2, 2), (8, 3, 2, 2)]}


def build(proto, card, *options, release=10, **keywords):
    plugins = [card.plugins(release)]
    return glassrt.build(proto, *options, target="cuda", opt_level=0, plugins=plugins, **keywords)


def stretch(flaw="", nodes=1, size="16"):
    names = ["x", *(f"between_{i}" for i in range(1, nodes)), "y"]
    attributes = f'times=2, offset=1.5, flaw="{flaw}"'
    lines = (f"{y} = my.Stretch<{attributes}>({x})" for x, y in itertools.pairwise(names))
    return model(f"(float[4,{size}] x) => (y) {{ {' '.join(lines)} }}")


def stretched(x):
    return np.repeat(x + 1.5, 2, -1)


@pytest.mark.parametrize("release", [10, pytest.param(8, marks=thorough)])
def test_a_plugin_of_each_interface_is_built_saved_and_run(card, release):
    engine = build(all_three(), card, "fp32", BATCHES, release=release)
    assert [str(dim) for dim in engine.outputs[0].shape] == ["n", "3", "2", "4"]
    steps = plugin_steps(engine)
    assert [step["plugin"]["checked_on"] for step in steps] == ["cuda"] * 3
    tried = [[trial["tactic"].split(",")[0] for trial in step["tried"]] for step in steps]
    assert tried == [
        ["fp32+fp32", "fp32:channels_last+fp32:channels_last"],
        ["fp32+fp32"],
        ["fp32+fp32+int32#3", "fp32+fp32+int32#7"],
    ]
    data = engine.serialize()
    with pytest.raises(PluginError, match=r"built with a plugin for ScaleChannels \(plugins-"):
        glassrt.load(data, target="cuda").run({"x": normal(1, 3, 2, 2)})
    loaded = glassrt.load(data, target="cuda", plugins=[card.plugins(release)])
    for batch in (2, 8, 1):
        x = normal(batch, 3, 2, 2)
        assert_matches(loaded.run({"x": x}), all_three_outputs(x))


def test_the_state_of_a_format_travels_in_the_engine(card):
    """Only `configurePlugin` tells an IPluginV2IOExt its layout, and only while building."""
    proto = model(
        """(float[2,3,4,5] x) => (y) { y = my.ScaleChannels<scales=[2.0, -1.0, 0.5],
            plugin_format="fp32:channels_last">(x) }"""
    )
    data, x = build(proto, card, check_plugins=False).serialize(), normal(2, 3, 4, 5)
    got = glassrt.load(data, target="cuda", plugins=[card.plugins()]).run({"x": x})
    assert_matches(got, {"y": x * SCALES[:, None, None]})


def test_a_size_with_no_profile_gets_the_workspace_that_it_needs(card):
    engine = build(stretch(size="w"), card, check_plugins=False)
    for width in (3, 5000, 7):
        x = normal(4, width)
        assert_matches(engine.run({"x": x}), {"y": stretched(x)})


def test_a_shape_input_decides_a_size(card):
    proto = model(
        """(float[a] x, float[b] like) => (y) { size = Shape(like)
            y = my.PadTo<value=9.0, tensorrt_plugin_shape_input_indices=[1]>(x, size) }"""
    )
    engine, x = build(proto, card, check_plugins=False), normal(3)
    for size, padding in ((7, 4), (2, 0)):
        expected = np.pad(x, (0, padding), constant_values=9)
        assert_matches(engine.run({"x": x, "like": normal(size)}), {"y": expected})


def test_each_context_has_its_own_plugin_and_an_aliased_input_is_copied(card):
    proto = model("(float[2] x) => (y) { a = my.CountRuns<value=10.0>(x) y = Add(a, x) }")
    engine, feed = build(proto, card, check_plugins=False), {"x": np.float32([1, 2])}
    first, second = engine.context(), engine.context()
    got = [context.run(feed)["y"].tolist() for context in (first, first, second)]
    assert got == [[12, 4], [22, 4], [12, 4]]


def test_a_format_that_hangs_is_dropped_and_waited_for_once(card, monkeypatch):
    monkeypatch.setenv("GLASSRT_DEADLINE", "8" if card.is_real else "3")
    with notices() as heard:
        engine = build(stretch("hang", nodes=2), card, "fp16")
    assert len(heard) == 1
    assert "and 1 more: dropped the format fp16+fp16. hang: it did not finish within" in heard[0]
    x = normal(4, 16)
    assert_matches(engine.run({"x": x}), {"y": stretched(stretched(x))}, 1e-2)


def test_a_read_out_of_bounds_names_the_node_and_the_tensor(card):
    with pytest.raises(PluginError) as caught:
        build(stretch("read"), card)
    assert 'Stretch "y": no format of the plugin is left' in str(caught.value)
    assert 'it read "x", which has 64 elements, past its end' in str(caught.value)


def test_a_failed_assertion_costs_only_its_format(card):
    with notices() as heard:
        engine = build(stretch("abort"), card, "fp16", check_plugins=False)
    assert "dropped the format fp16+fp16. the plugin's code aborted: " in heard[0]
    assert "kAbortsInHalf) does not hold" in heard[0]
    x = normal(4, 16)
    assert_matches(engine.run({"x": x}), {"y": stretched(x)}, 1e-2)


@thorough
def test_what_a_plugin_leaves_of_an_output_is_zeros(card):
    with notices() as heard:
        engine = build(stretch("skip"), card)
    assert "outputs cleared before each run: it never wrote 1 of the 128 elements" in heard[0]
    x = normal(4, 16)
    expected = stretched(x)
    expected[-1, -1] = 0
    assert_matches(engine.run({"x": x}), {"y": expected})


def test_a_serialized_node_goes_to_deserialize_plugin(card):
    proto = model('(float[4,16] x) => (y) { y = my.TRT_PluginV2<name="Stretch", version="1">(x) }')
    data = onnx.helper.make_attribute("data", np.float32([2, 1.5, 0]).tobytes())
    proto.graph.node[0].attribute.append(data)
    x = normal(4, 16)
    assert_matches(build(proto, card, check_plugins=False).run({"x": x}), {"y": stretched(x)})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2,3,h,4] x) => (y) { y = my.ScaleChannels<scales=[1.0]>(x) }", "axis 2 of an"),
        (
            "(float[2,3,4] x) => (y) { y = my.ScaleChannels<scales=[1.0]>(x) }",
            "aborted: .*channels",
        ),
        ("(int32[2] x) => (y) { y = my.Stretch<times=1>(x) }", r'no format .* "x" \(int32\)'),
        ("(float[2] x) => (y) { y = my.Stretch<times=4294967296>(x) }", "int32 cannot hold"),
        ("(float[2] x) => (y, z) { y, z = my.Stretch<times=1>(x) }", "the plugin has 1"),
        ("(float[2] x) => (y) { y = my.PadTo(x) }", "getOutputShapes returned 1"),
    ],
)
def test_a_node_that_does_not_fit_its_plugin_is_named(text, cause):
    library = compiled(PLUGINS, on_gpu=False, shared=True)
    with pytest.raises(GlassError, match=f'"y".*{cause}'):
        glassrt.build(model(text), target="sm_90", plugins=[library])


def test_the_cpu_says_that_it_cannot_run_one():
    library = compiled(PLUGINS, on_gpu=False, shared=True)
    with pytest.raises(PluginError, match="runs only on a GPU"):
        glassrt.build(stretch(), target="cpu", plugins=[library]).run({"x": normal(4, 16)})


def test_the_command_line_takes_such_a_library(card, tmp_path):
    onnx.save(stretch(), path := tmp_path / "model.onnx")
    flags = [f"--onnx={path}", f"--saveEngine={card.engine}", f"--plugins={card.plugins()}"]
    built = glassrt_command("exec", *flags, "--skipInference", "--builderOptimizationLevel=0")
    assert built.status == 0, built.err
    np.savez(tmp_path / "in.npz", x=(x := normal(4, 16)))
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    ran = glassrt_command("run", card.engine, "--plugin", card.plugins(), *files)
    assert ran.status == 0, ran.err
    assert_matches(dict(np.load(tmp_path / "out.npz")), {"y": stretched(x)})


def test_ctypes_registers_it_for_parsers_and_for_layers(card, tmp_path, monkeypatch):
    monkeypatch.setattr(registry._REGISTRY, "_files", {})
    monkeypatch.setattr(registry._REGISTRY, "_looked_at", set())
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "cuda")
    ctypes.CDLL(shutil.copy(card.plugins(), tmp_path / "own.so"))
    creator = trt.get_plugin_registry().get_plugin_creator("Stretch", "1", "")
    assert [field.name for field in creator.field_names] == ["times", "offset", "flaw"]
    times = trt.PluginField("times", np.array([3]), trt.PluginFieldType.INT32)

    builder = trt.Builder(trt.Logger())
    network, settings = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, builder.logger).parse(stretch().SerializeToString())
    layer = network.add_plugin_v2([network.get_output(0)], creator.create_plugin("more", [times]))
    restored = creator.deserialize_plugin("last", np.float32([1, 1.0, 0]).tobytes())
    layer = network.add_plugin_v2([layer.get_output(0)], restored)
    layer.get_output(0).name = "z"
    network.mark_output(layer.get_output(0))
    assert layer.get_output(0).shape == (4, 96)
    settings.builder_optimization_level = 0
    data = builder.build_serialized_network(network, settings)
    engine, x = trt.Runtime(builder.logger).deserialize_cuda_engine(data), normal(4, 16)
    expected = {"y": stretched(x), "z": np.repeat(stretched(x), 3, -1) + 1}
    assert_matches(engine.glassrt_engine.run({"x": x}), expected)


def test_a_library_with_no_path_to_libnvinfer_still_loads():
    """As that of the plugin generator's makefile has none."""
    folder = config("--prefix")[0]
    flags = [*config("--cflags"), f"-L{folder}/lib", "-lnvinfer", "-lnvinfer_plugin"]
    library = compiled(PLUGINS, on_gpu=False, shared=True, flags=flags)
    assert "not found" in run_process("ldd", library).out
    program = f"""import ctypes; from glassrt import trt; ctypes.CDLL({str(library)!r})
print(trt.get_plugin_registry().get_creator("KeepAbove").name)"""
    outcome = python("-c", program)
    assert outcome.out == "KeepAbove\n", outcome.err


@thorough
def test_a_debug_run_names_the_tensor_and_its_reproducer_fails_too(card, tmp_path):
    onnx.save(stretch("read"), path := tmp_path / "model.onnx")
    flags = ["--plugin", card.plugins(), "--random", "--debug", "--opt-level", "0"]
    error = glassrt_command("run", path, *flags, "--target", "cuda").error
    first = r'out-of-bounds read in Stretch "y", as fp32\+fp32: it read .*"x", which has 64'
    assert re.match(first, error), error
    again = glassrt_command(*shlex.split(error.splitlines()[-1])[1:], "--opt-level", "0")
    assert re.match(first, again.error), again.error


@thorough
def test_checking_one_needs_a_model_and_runs_its_formats(card):
    with pytest.raises(PluginError, match="checking it needs a model"):
        glassrt.plugins.check(card.plugins(), target="cuda")
    report = glassrt.plugins.check(card.plugins(), stretch(size="w"), target="cuda")
    assert report.passed
    assert [result.format for result in report.results] == ["fp32+fp32", "fp16+fp16"]


@thorough
def test_an_engine_with_one_is_refitted_and_rebuilt(card):
    proto = model(
        """(float[4,16] x) => (y) { a = Mul(x, w) y = my.Stretch<times=2, offset=1.5>(a) }""",
        w=normal(16),
    )
    x, new = normal(4, 16), normal(16, seed=1)
    with notices():
        data = glassrt.build(proto, target="sm_80", opt_level=0, plugins=[card.plugins()])
        engine = glassrt.load(data.serialize(), target="cuda", plugins=[card.plugins()])
    engine.refit({"w": new})
    assert_matches(engine.run({"x": x}), {"y": stretched(x * new)})
