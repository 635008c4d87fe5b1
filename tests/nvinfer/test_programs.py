"""C++ programs that are written for TensorRT."""

import shlex
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt8
from glassrt.trt import enums, plugin_fields
from tests.nvinfer.support import (
    HERE,
    PLUGINS,
    all_three,
    all_three_outputs,
    compiled,
    config,
    printed,
    ramp,
    run_process,
)
from tests.plugins.support import model
from tests.support import installing
from tests.support.command_line import ROOT, glassrt_command
from tests.support.models import assert_matches, normal

thorough = pytest.mark.thorough
PROGRAM = HERE / "program.cpp"
EXAMPLE = ROOT / "examples" / "cpp" / "build_and_run.cpp"


def saved(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def with_no_gpu(scenario, proto, folder, *more_sources, **variables):
    """As a process of its own."""
    program = compiled(PROGRAM, *more_sources, on_gpu=False, shared=False)
    paths = saved(proto, folder), folder / "model.engine"
    return run_process(program, scenario, *paths, GLASSRT_TRT_TARGET="sm_90", **variables)


def assert_has_all_three(outcome):
    expected = all_three_outputs(ramp(3, 3, 2, 2))
    assert_matches(printed(outcome), {name: y.ravel()[:32] for name, y in expected.items()})


def test_the_example_runs_a_plugin_of_each_interface(card, tmp_path):
    path = saved(all_three(), tmp_path)
    assert_has_all_three(card.run([EXAMPLE], path, card.engine, card.plugins()))


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git")
def test_the_example_runs_from_an_installed_wheel(card, tmp_path, monkeypatch):
    """The wheel's sources have the checkout's digest, so they need not be compiled again."""
    pytest.importorskip("setuptools", minversion="77")
    installing.commit_sources(sources := tmp_path / "sources")
    installed = installing.Environment(tmp_path / "env")
    installed.pip("wheel", sources, "--wheel-dir", tmp_path)
    installed.pip("install", *tmp_path.glob("*.whl"))
    shutil.rmtree(sources)
    (built,) = map(Path, config("--prefix"))
    copy = tmp_path / "cache" / "native" / built.name
    shutil.copytree(built, copy, symlinks=True)
    monkeypatch.setenv("GLASSRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    found = installed.run("glassrt", "config", "--cflags", "--libs", folder=tmp_path)
    assert (found.status, found.err) == (0, "")
    assert bytes(installed.packages) in (copy / "lib" / "glassrt-command").read_bytes()

    source = Path(shutil.copy(EXAMPLE, tmp_path))
    weights = normal(4, 5)
    path = saved(model("(float[n,4] x) => (y) { y = MatMul(x, w) }", w=weights), tmp_path)
    outcome = card.run([source], path, card.engine, "--fp16", flags=shlex.split(found.out))
    assert_matches(printed(outcome), {"y": (ramp(3, 4) @ weights).ravel()}, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_plugins_run_from_inside_a_program(card, tmp_path):
    assert_has_all_three(card.run([EXAMPLE, PLUGINS], saved(all_three(), tmp_path), card.engine))


@thorough
@pytest.mark.parametrize("card", ["mock"], indirect=True)
def test_a_program_builds_with_the_plugins_inside_it(card, tmp_path):
    """The command cannot load them, so it asks the program."""
    outcome = with_no_gpu("build", all_three(), tmp_path, PLUGINS)
    assert outcome.status == 0, outcome.err
    engine = glassrt.load(tmp_path / "model.engine", target="cuda", plugins=[card.plugins()])
    x = normal(2, 3, 2, 2)
    assert_matches(engine.run({"x": x}), all_three_outputs(x))


@pytest.mark.parametrize("release", [8, pytest.param(10, marks=thorough)])
def test_profiles_and_bindings(card, tmp_path, release):
    proto = model(
        "(float[n,4] x) => (y, top) { y = Sigmoid(x) top = ArgMax<axis=1, keepdims=0>(x) }"
    )
    outcome = card.run([PROGRAM], "profiles", saved(proto, tmp_path), card.engine, release=release)
    assert_matches(printed(outcome), {"y": 1 / (1 + np.exp(-ramp(20)))}, 1e-3)
    assert outcome.err.splitlines()[-3:] == [
        'there is no tensor "nothing"; the engine has "x", "renamed", "top"',
        '"x" cannot have shape [5, 4]: profile 0 takes [1, 4] to [2, 4]',
        'the shape of "x" has not been set',
    ]


def test_shape_inputs_and_an_output_allocator(card):
    """The range outgrows its first room, so the context has to run again."""
    proto = model(
        """(float[12] x, int64[2] sizes) => (y, counted) {
            y = Reshape(x, sizes)
            top = ReduceMax<keepdims=0>(x)
            end = Mul(top, scale)
            counted = Range(zero, end, one) }""",
        scale=4000.0,
        zero=0.0,
        one=1.0,
    )
    glassrt.build(proto, target="cuda", opt_level=0).save(card.engine)
    outcome = card.run([PROGRAM], "sizes", "", card.engine, release=8)
    assert_matches(printed(outcome), {"y": ramp(12), "counted": np.arange(6000, dtype=np.float32)})


def test_plugins_are_captured_into_the_programs_graph(card):
    proto = model(
        """(float[2,3,2,2] x) => (y) { a = Relu(x)
            b = my.ScaleChannels<scales=[2.0, -1.0, 0.5]>(a)
            y = my.Stretch<times=2, offset=0.25>(b) }"""
    )
    plugins = card.plugins()
    glassrt.build(proto, target="cuda", opt_level=0, plugins=[plugins]).save(card.engine)
    outcome = card.run([PROGRAM], "capture", plugins, card.engine, release=8)
    assert_matches(printed(outcome), {"y": all_three_outputs(ramp(2, 3, 2, 2))["y"].ravel()})


def test_no_run_with_a_fault_goes_unreported(card):
    proto = model("(float[4] x, int32[4] indices) => (y) { y = Gather(x, indices) }")
    glassrt.build(proto, target="cuda", opt_level=0).save(card.engine)
    outcome = card.run([PROGRAM], "fault", "", card.engine, release=8)
    assert outcome.status == 0, outcome.err
    lines = outcome.err.splitlines()
    assert ['"y": an index is out of range' in line for line in lines] == [True] * 3
    assert ["queued earlier" in line for line in lines] == [False, True, True]


def test_an_implicit_batch_is_given_to_execute(card, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "cuda")
    builder = trt8.Builder(trt8.Logger())
    network, settings = builder.create_network(), builder.create_builder_config()
    builder.max_batch_size, settings.builder_optimization_level = 4, 0
    x = network.add_input("x", trt8.float32, (3,))
    network.mark_output(network.add_unary(x, trt8.UnaryOperation.NEG).get_output(0))
    card.engine.write_bytes(builder.build_serialized_network(network, settings))
    outcome = card.run([PROGRAM], "implicit", "", card.engine, release=8)
    assert_matches(printed(outcome), {"y": -ramp(6)})


def test_a_failure_is_logged_with_its_cause(tmp_path):
    proto = model("(float[2] x) => (y) { y = my.Mystery(x) }")
    outcome = with_no_gpu("failures", proto, tmp_path)
    assert outcome.status == 0, outcome.err
    for cause in (
        "not a GlassRT engine",
        "cannot load the library /missing.so",
        "missing; $(model).onnx",
        'my.Mystery: "y"',
        "grow from min to opt to max",
        "the network is empty",
        "need one builder",
    ):
        assert cause in outcome.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [("no such; command", "no such; command cannot be started"), ("false", "ended with status 1")],
)
def test_a_builder_needs_the_command(tmp_path, command, cause):
    outcome = with_no_gpu("build", all_three(), tmp_path, GLASSRT_COMMAND=command)
    assert outcome.status == 1 and cause in outcome.err


@thorough
def test_a_calibrator_gives_batches_and_gets_the_cache(tmp_path):
    proto = model("(float[16,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    outcome = with_no_gpu("calibration", proto, tmp_path)
    assert outcome.status == 0, outcome.err
    scale = struct.pack(">f", 1).hex()  # the largest input is 127
    assert outcome.out.splitlines()[:2] == ["TRT-101600-MinMaxCalibration", f"x: {scale}"]


@pytest.mark.parametrize("release", [8, 10])
def test_the_headers_are_cpp_11_and_number_things_as_python_does(release):
    names = "DataType TensorFormat TensorIOMode BuilderFlag NetworkDefinitionCreationFlag LayerType"
    names += " ProfilingVerbosity DeviceType CalibrationAlgoType TacticSource"
    shared = {name: getattr(enums, name) for name in names.split()}
    shared |= {"nvonnxparser::ErrorCode": enums.ErrorCode, "ILogger::Severity": enums.Severity}
    shared |= {"PluginFieldType": plugin_fields.PluginFieldType}
    lines = [f"#include <{path.name}>" for path in (ROOT / "native" / "include").glob("Nv*.h")]
    lines += ["using namespace nvinfer1;"]
    lines += [
        f'static_assert(int({name}::k{member.name}) == {int(member)}, "");'
        for name, members in shared.items()
        for member in members
        if int(member) < 100  # the others are GlassRT's own
    ]
    # From the table of TensorRT's own sizes.
    sizes = {"Dims": (36, 72), "PluginTensorDesc": (48, 88), "PluginField": (24, 24)}
    lines += [f'static_assert(sizeof({x}) == {n[release > 8]}, "");' for x, n in sizes.items()]
    lines += [f'static_assert(NV_TENSORRT_MAJOR == {release}, "");']
    command = ["g++", "-std=c++11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    command += [*config("--cflags", "--release", str(release)), "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_cmake_finds_the_package(tmp_path):
    (tmp_path / "main.cpp").write_text(
        "#include <NvInferPlugin.h>\n#include <glassrt/glassrt.h>\n"
        'int main() { return initLibNvInferPlugins(0, "") ? puts(glassrt_version()) < 0 : 1; }'
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\nfind_package(glassrt REQUIRED)\n"
        "add_executable(app main.cpp)\ntarget_link_libraries(app glassrt::nvinfer)\n"
    )
    folder = f"-Dglassrt_DIR={config('--cmake-dir')[0]}"
    for words in (["-S", tmp_path, "-B", tmp_path / "b", folder], ["--build", tmp_path / "b"]):
        outcome = run_process("cmake", *words)
        assert outcome.status == 0, outcome.out + outcome.err
    assert run_process(tmp_path / "b" / "app").out == f"{glassrt.__version__}\n"


@pytest.mark.parametrize("words", [[], ["--libs", "--cmake-dir"], ["--cflags", "--release", "9"]])
def test_config_refuses_flags_that_make_no_sense(words):
    assert glassrt_command("config", *words).status == 2


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"CXX": "no-compiler"}, "needs make and a C++20 compiler"), ({"PATH": ""}, "needs CMake")],
)
def test_config_says_what_it_lacks(tmp_path, monkeypatch, variables, cause):
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    for name, value in (variables | {"GLASSRT_CACHE_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert cause in glassrt_command("config", "--libs").error
    assert not [path for path in (tmp_path / "native").iterdir() if path.is_dir()]
