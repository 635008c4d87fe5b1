"""What libglassrt promises beyond the behaviour that it shares with Python."""

import ctypes
import subprocess
from ctypes import byref, c_int64, c_void_p
from pathlib import Path

import numpy as np
import pytest
import triton
from cuda.bindings import driver as cu

import glassrt
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.target import gpu_architecture
from tests.compiler.templates.test_libraries import forced, small_steps_too  # noqa: F401
from tests.native import binding, building
from tests.native.binding import NeedsPython, NeedsRoom
from tests.native.test_both_runtimes import on_host, room_for
from tests.native.test_same_bits import assert_same_bits, build
from tests.plugins import support as plugins
from tests.runtime.test_cuda_threads import capturing
from tests.runtime.test_launch_faults import BAD, GOOD, lookup, on_gpu
from tests.runtime.test_one_graph import if_in_loop, two_steps
from tests.support.command_line import ROOT
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle


def test_it_needs_only_libc_and_libstdcxx_and_exports_only_its_interface():
    listing = subprocess.check_output(["readelf", "-d", building.library()], text=True)
    needed = {line.split("[")[1].split(".")[0] for line in listing.split("\n") if "NEEDED" in line}
    assert needed <= {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"} | {
        name for name in needed if name.startswith("ld-linux")
    }
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", building.library()], text=True)
    functions = [line.split()[-1] for line in symbols.split("\n") if " T " in line]
    assert functions and all(name.startswith("glassrt_") for name in functions)


def test_the_header_is_c99():
    command = ["gcc", "-x", "c", "-std=c99", "-pedantic-errors", "-fsyntax-only", "-"]
    subprocess.run(
        [*command, *building.INCLUDES], input=b"#include <glassrt/glassrt.h>", check=True
    )


def test_the_example_in_the_docs(native, tmp_path, capfd):
    page = (ROOT / "docs" / "cpp.md").read_text()
    (tmp_path / "first.c").write_text(page.partition("```c\n")[2].partition("```")[0])
    options = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", *building.INCLUDES]
    files = [tmp_path / "first.c", building.library(), "-o", tmp_path / "first.so"]
    subprocess.run(["gcc", *options, *files], check=True)
    build(model("(float[n,4] x) => (y) { y = ReduceSum(x, a) }", a=[1])).save(tmp_path / "engine")
    arguments = (ctypes.c_char_p * 2)(b"first", bytes(tmp_path / "engine"))
    assert ctypes.CDLL(str(tmp_path / "first.so")).main(2, arguments) == 0
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "10 26\n"


def test_the_drivers_declarations_agree_with_cuda_h():
    toolkit = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{toolkit}", *building.INCLUDES]
    subprocess.run([*command, building.HERE / "driver_layouts.cpp"], check=True)


def test_tensors_and_their_profiles(native, tmp_path):
    proto = model("(float[n,4] x, int64[1] k) => (y, z) { y = NonZero(x)  z = Tile(k, k) }")
    engine = build(proto, shapes={"x": "1x4:3x4:9x4"})
    engine.metadata["labels"] = ["cat"]
    engine.save(tmp_path / "engine")
    loaded = native.load(tmp_path / "engine")
    x, k, y, z = loaded.tensors
    assert (loaded.metadata, loaded.notice) == ({"labels": ["cat"]}, None)
    assert [(t.name, t.is_input, t.dtype, t.shape.sizes) for t in loaded.tensors] == [
        (b"x", 1, 1, (-1, 4)),
        (b"k", 1, 7, (1,)),
        (b"y", 0, 7, (2, -1)),
        (b"z", 0, 7, (-1,)),
    ]
    assert (x.min.sizes, x.opt.sizes, x.max.sizes) == ((1, 4), (3, 4), (9, 4))
    assert (x.holds_sizes, k.holds_sizes, y.data_decides_shape, z.data_decides_shape) == (
        0,
        1,
        1,
        0,
    )
    find = native.library.code.glassrt_engine_find_tensor
    assert (find(loaded.handle, b"y"), find(loaded.handle, b"w")) == (2, -1)

    context, graphs = loaded.context(), []
    with pytest.raises(glassrt.InputError, match='"x" has no shape yet'):
        context.shape("shape", 2)
    assert context.output_bytes({"x": (2, 4), "k": (1,)}, {"k": [259]}) == {"y": 128, "z": 2072}
    assert (context.shape("shape", 2), context.shape("shape", 3)) == ((2, -1), (259,))
    with pytest.raises(glassrt.InputError, match='"x" has no address'):
        context.call("enqueue", None)
    arrays = on_gpu(x=np.eye(2, 4, dtype="f"), y=np.zeros(16, int), z=np.zeros(259, int))
    for number, array in zip((0, 2, 3), arrays.values()):
        context.call("set_address", number, c_void_p(array.address))
    with capturing(graphs) as stream:  # "k" has values, and no address
        context.call("enqueue", c_void_p(stream))
    check(cu.cuGraphLaunch(graphs[0], stream))
    assert context.result_shapes() == {"y": (2, 2), "z": (259,)}
    assert arrays["y"].numpy()[:4].tolist() == [0, 1, 0, 1] and set(arrays["z"].numpy()) == {259}


def test_misuse_is_an_error(native_on_mock, tmp_path):
    native, (proto, feed) = native_on_mock(), two_steps()
    engine = build(proto)
    context, shape = native.load(engine).context(), binding.Shape(2, (1 << 62, 64))
    for call, words in [
        (("wait",), "nothing has been run"),
        (("set_shape", 7, byref(shape)), "no tensor 7"),
        (("set_shape", -1, byref(shape)), "no tensor -1"),
        (("set_shape", 1, byref(shape)), "not an input"),
        (("set_shape", 0, None), "NULL"),
        (("set_shape", 0, byref(binding.Shape(99))), "99 axes"),
        (("set_shape", 0, byref(binding.Shape(2, (-1, 64)))), "the engine takes"),
        (("set_values", 0, b""), "holds no sizes"),
        (("read", 1, None, c_int64(0)), "only the outputs of"),
        (("state", 0, byref(binding.StateInfo())), "no state tensor"),
    ]:
        with pytest.raises(glassrt.InputError, match=words):
            context.call(*call)
    with pytest.raises(glassrt.InputError, match="does not fit 64 bits"):
        context.output_bytes({"x": shape.sizes})
    assert_matches(context.run(feed), oracle(proto)(feed))
    with pytest.raises(glassrt.InputError, match="needs 17920 bytes, not 8"):
        context.call("read", 1, ctypes.create_string_buffer(8), c_int64(8))
    for path, words in [(tmp_path / "none", "No such file"), (tmp_path, "not a regular file")]:
        with pytest.raises(glassrt.EngineFileError, match=words):
            native.load(path)
    with pytest.raises(glassrt.DeviceError, match="there is no GPU 1"):
        native.load(engine, device=1)


def test_an_enqueue_is_a_graph_launch_and_destroying_frees_everything(native_on_mock):
    native, (proto, feed) = native_on_mock(), two_steps()
    gpu, data = native.mock, bytes(build(proto).serialize())
    inputs, outputs = on_gpu(x=feed["x"][:1]), on_gpu(y=np.zeros((1, 64), "f"))
    before, loaded = gpu.holdings(), native.load(data)
    context = loaded.context()
    loaded.contexts.clear()
    loaded.close()  # its context goes on
    gpu.cuCtxSetCurrent(gpu.cuDevicePrimaryCtxRetain(0))
    context.call("set_shape", 0, byref(binding.Shape(2, (1, 64))))
    for _ in range(2):
        gpu.calls.clear()
        for number, array in enumerate((inputs["x"], outputs["y"])):
            context.call("set_address", number, c_void_p(array.address))
        context.call("enqueue", None)
    assert gpu.calls == {"cuCtxGetId": 1, "cuStreamIsCapturing": 1, "cuGraphLaunch": 1}
    context.close()
    assert_matches(on_host(outputs), oracle(proto)({"x": feed["x"][:1]}))
    assert all(count <= before[kind] for kind, count in gpu.holdings().items())


def test_addresses_that_never_come_back_get_no_more_graphs(native_on_mock):
    native = native_on_mock()
    context = native.load(build(model("(float[1] x) => (y) { y = Neg(x) }"))).context()
    whole = on_gpu(x=np.zeros(400, "f"))["x"]
    context.call("set_address", 0, c_void_p(whole.address))
    for count, places in [(64, range(1, 70)), (65, [69]), (65, [69, 64])]:
        for place in places:
            context.call("set_address", 1, c_void_p(whole.address + 16 * place))
            context.call("enqueue", None)
        assert native.mock.calls["cuGraphInstantiate"] == count


@pytest.mark.parametrize(
    "call", ["cuMemAlloc", "cuMemCreate", "cuMemSetAccess", "cuModuleLoadData"]
)
def test_any_call_may_run_out_and_nothing_leaks(native_on_mock, call):
    native, (proto, feed) = native_on_mock(), two_steps()
    engine, gpu = build(proto), native.mock
    before, gpu.failing[call] = gpu.holdings(), "OUT_OF_MEMORY"
    with pytest.raises(glassrt.OutOfMemoryError, match="out of memory"), native.load(engine) as x:
        x.run(feed)
    assert gpu.holdings() == before


def test_a_cuda_context_may_be_reset_under_an_engine(native_on_mock):
    native, (proto, feed) = native_on_mock(), two_steps()
    engine = build(proto)
    loaded = native.load(engine)
    context = loaded.context()
    context.run(feed)
    check(cu.cuDevicePrimaryCtxReset(0))
    with pytest.raises(glassrt.DeviceError, match="destroyed or reset"):
        context.run(feed)
    assert_matches(native.load(engine).run(feed), oracle(proto)(feed))
    loaded.close()


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
def test_an_old_driver_has_graphs_between_conditions(native_on_mock):
    native, (proto, feeds) = native_on_mock(version=12020), if_in_loop()
    context, expected = native.load(build(proto)).context(), oracle(proto)(feeds[0])
    assert_matches(context.run(feeds[0]), expected)
    assert native.mock.calls["cuGraphLaunch"] > 2 and not native.mock.calls["cuGraphAddNode"]
    arrays = on_gpu(**feeds[0]), room_for(expected)
    with capturing([]) as stream, pytest.raises(glassrt.DeviceError, match="no conditional nodes"):
        context.enqueue(*arrays, stream)


def test_an_enqueue_can_report_a_fault_that_nobody_waited_for(native):
    context = native.load(build(lookup("first step"))).context(flags=binding.REPORT_EARLIER_FAULTS)
    x, outputs = normal(10, 32), on_gpu(y=np.zeros((4, 32), np.float32))
    bad, good = on_gpu(i=BAD, x=x), on_gpu(i=GOOD, x=x)
    context.enqueue(bad, outputs)
    with current(0):
        check(cu.cuCtxSynchronize())
    with pytest.raises(glassrt.InputError, match=r"queued earlier .*out of range"):
        context.enqueue(good, outputs)
    context.enqueue(good, outputs)
    assert context.result_shapes() == {"y": (4, 32)}


def test_an_enqueue_that_runs_out_of_room_succeeds_the_second_time(native):
    loaded = native.load(build(model("(float top) => (y) { y = Range(a, top, b) }", a=0.0, b=1.0)))
    assert native.library.code.glassrt_engine_can_run_out_of_room(loaded.handle)
    context, inputs = loaded.context(), on_gpu(top=np.float32(70_000))

    def attempt():
        outputs = on_gpu(y=np.zeros(context.output_bytes({"top": ()})["y"] // 4, np.float32))
        context.enqueue(inputs, outputs)
        return context.result_shapes()["y"], outputs["y"].numpy()[69_999]

    with pytest.raises(NeedsRoom):
        attempt()
    assert attempt() == ((70_000,), 69_999)


def test_what_needs_python_gives_the_command(native_on_mock):
    native, (proto, _) = native_on_mock(), two_steps()
    for target in ("sm_80", "cpu"):
        with pytest.raises(NeedsPython, match=f"built for {target}.*python -c "):
            native.load(glassrt.build(proto, target=target, opt_level=0))
    context = native.load(build(proto, memory_limit="16MiB")).context()
    assert context.run({"x": normal(2, 64)})["y"].shape == (2, 64)
    with pytest.raises(NeedsPython, match=r"Only Python streams .*glassrt run"):
        context.run({"x": np.zeros((70_000, 64), "f")})
    proto = model("(float[4,32] x) => (y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=normal(32, 32))
    with pytest.raises(NeedsPython, match=r"too large for FP16.*glassrt build"):
        native.load(build(proto, "fp16")).run({"x": normal(4, 32, scale=1e6)})


def test_a_step_that_calls_cublaslt_runs_our_own_kernel(native_on_mock, forced):  # noqa: F811
    from tests.mock_driver.libraries import standing_in

    native, weight = native_on_mock(), normal(64, 32, dtype=np.float16)
    proto = model("(float16[48,64] x) => (y) { y = MatMul(x, w) }", w=weight)
    feed = {"x": normal(48, 64, dtype=np.float16)}
    with standing_in(native.mock):
        engine = build(proto, "fp16")
    assert engine._programs.general.plan.steps[0].host_calls
    loaded = native.load(engine)
    got = loaded.run(feed)
    assert b"1 of the steps in a library's place" in loaded.notice
    assert_matches(got, oracle(proto)(feed), TOLERANCE["fp16"])
    with pytest.warns(glassrt.GlassWarning, match="in a library's place"):  # none is installed here
        without = glassrt.load(engine.serialize(), "cuda", rebuild=False)
    assert got["y"].tobytes() == without.run(feed)["y"].tobytes()


COPYING_LIBRARY = r"""
#include <dlfcn.h>
#include <glassrt_plugin.h>
#include <stdlib.h>
const char* glassrt_plugin_describe(void) {
  return R"({"abi": 1, "op_type": "Rows", "inputs": {"x": "N, C"}, "outputs": {"y": "1, C"},
    "attributes": {"row": 0, "gains": {"type": "floats", "default": [0.5, 2]}, "mode": "odd"}})";
}
int glassrt_plugin_enqueue(const GlassRTCall* call) {
  if (glassrt_attribute(call, "gains")->floats[1] != 2) return 7;
  if (strcmp(glassrt_attribute(call, "mode")->text, "odd")) return 8;
  const int64_t row = *glassrt_attribute(call, "row")->ints, bytes = 4 * call->inputs->strides[0];
  if (row >= call->inputs->shape[0]) return glassrt_fail(call, "too few rows");
  const char* mock = getenv("GLASSRT_CUDA_DRIVER");
  void* copy = dlsym(dlopen(mock ? mock : "libcuda.so.1", RTLD_NOW), "cuMemcpyAsync");
  return ((int (*)(void*, char*, size_t, void*))copy)(
      call->outputs->data, (char*)call->inputs->data + row * bytes, bytes, call->stream);
}
"""


@pytest.mark.filterwarnings("ignore:with no GPU")
def test_a_plugin_library_is_called_between_graphs_and_joins_a_capture(native, tmp_path):
    library = plugins.compile_library(COPYING_LIBRARY, tmp_path, "cpu")
    proto = plugins.model(
        "(float[n,8] x) => (float[1,8] y) { a = Neg(x)  b = my.Rows<row=2>(a)  y = Abs(b) }"
    )
    target = f"sm_{gpu_architecture(0)}"
    data = bytes(glassrt.build(proto, target=target, opt_level=0, plugins=[library]).serialize())
    glassrt.load(data, "cuda", plugins=[library]).close()  # so that the mock knows its kernels
    with pytest.raises(glassrt.PluginError, match=r"calls a library for Rows \(libplugin.so\)"):
        native.load(data)
    with pytest.raises(glassrt.PluginError, match="cannot load the library"):
        native.load(data, plugins=[tmp_path / "none.so"])
    context, x, graphs = native.load(data, plugins=[library]).context(), normal(5, 8), []
    for rows in (5, 3, 5):
        assert np.array_equal(context.run({"x": x[:rows]})["y"], abs(x[2:3]))
    with pytest.raises(glassrt.PluginError, match='Rows "b": its library returned 1: too few rows'):
        context.run({"x": x[:2]})
    inputs, outputs = on_gpu(x=x[1:]), on_gpu(y=x[:1])
    with capturing(graphs) as stream:
        context.enqueue(inputs, outputs, stream)
    check(cu.cuGraphLaunch(graphs[0], stream))
    context.result_shapes()
    assert np.array_equal(outputs["y"].numpy(), abs(x[3:4]))


def test_a_plugins_kernel_is_in_the_file(native):
    proto = plugins.model(
        "(float[n,3,5] x) => (float[n,3,5] y) { y = my.Snake(x, a) }", a=normal(3)
    )
    engine = build(proto, plugins=[plugins.EXAMPLES / "snake.py"], check_plugins=False)
    assert_same_bits(native, engine, {"x": normal(2, 3, 5)})
