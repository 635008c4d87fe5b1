"""tensorrt.plugin, and the creators of the registry."""

import os
import time

import numpy as np
import numpy.typing as npt
import onnx
import pytest

import glassrt
from glassrt import trt
from glassrt.trt import plugin as trtp
from tests.conftest import CUDA
from tests.support.models import model, normal
from tests.trt.conftest import HostMemory, TorchMemory
from tests.trt.support import built, infer, parsed


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(trt.get_plugin_registry(), "_definitions", {})


def changer():
    """Gives a function that sets a tensor from others. A closure reaches the worker by value."""

    def assign(output, function, *inputs, stream):
        if hasattr(output, "__array_interface__"):
            np.asarray(output)[...] = function(*map(np.asarray, inputs))
            return
        import torch

        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            arrays = (torch.as_tensor(x, device="cuda").cpu().numpy() for x in inputs)
            result = torch.from_numpy(np.array(function(*arrays)))
            torch.as_tensor(output, device="cuda").copy_(result)

    return assign


def one_node(node, signature="(float[n, 5] x) => (y)", before="a = Relu(x)", after="y = Neg(b)"):
    return model(f"{signature} {{ {before}\n [node] {node}\n {after} }}")


def register_padding():
    assign = changer()

    @trtp.register("test::pad")
    def _(x: trtp.TensorDesc, pads: npt.NDArray[np.int32], gain: float = 1.0) -> trtp.TensorDesc:
        y = x.like()
        y.shape_expr[1] += pads[0] + pads[1]
        return y

    @trtp.impl("test::pad")
    def _(x, pads, gain, outputs, stream):
        assert pads.dtype == np.int32 and x.dtype == trt.float32 and x.strides == (5, 1)
        assign(outputs[0], lambda x: gain * np.pad(x, [(0, 0), pads], "wrap"), x, stream=stream)


PAD = 'b = pad <pads = [1, 2], gain = 2.0, plugin_namespace = "test"> (a)'


def padded(x):
    return -2 * np.pad(np.maximum(x, 0), [(0, 0), (1, 2)], "wrap")


def test_an_impl_runs_from_an_onnx_node_and_from_a_saved_engine(logger, memory):
    register_padding()
    data = built(one_node(PAD), logger, {"x": [(1, 5), (2, 5), (9, 5)]}).serialize()
    context = trt.Runtime(logger).deserialize_cuda_engine(data).create_execution_context()
    for rows in (1, 9):
        x = normal(rows, 5)
        np.testing.assert_array_equal(infer(context, memory, {"x": x})["y"], padded(x))
    trt.get_plugin_registry()._definitions.clear()
    assert trt.Runtime(logger).deserialize_cuda_engine(data) is None
    assert "plugin for pad" in logger.take()


def test_an_op_is_added_to_a_network(logger, memory):
    register_padding()
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    config.builder_optimization_level = 0
    given = network.add_input("x", trt.float32, (-1, 5))
    layer = network.add_plugin(trtp.op.test.pad(given, pads=np.int32([2, 1]), gain=0.1))
    assert layer.get_output(0).shape == (-1, 8)
    layer.get_output(0).name = "y"
    network.mark_output(layer.get_output(0))
    context, x = (
        builder.build_engine_with_config(network, config).create_execution_context(),
        normal(3, 5),
    )
    expected = 0.1 * np.pad(x, [(0, 0), (2, 1)], "wrap")
    np.testing.assert_array_equal(infer(context, memory, {"x": x})["y"], expected)


def test_an_impl_gets_the_gpu_s_addresses_and_the_stream(mock_gpu, logger, monkeypatch):
    mock_gpu()
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "")

    @trtp.register("test::same")
    def _(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    @trtp.impl("test::same")
    def _(x, outputs, stream):
        from cuda.bindings import driver as cu

        source, target = (t.__cuda_array_interface__["data"][0] for t in (x, outputs[0]))
        assert not cu.cuMemcpyDtoDAsync(target, source, 4 * x.numel(), stream)[0]

    proto, x = one_node("b = test.same(a)", "(float[3, 5] x) => (y)"), normal(3, 5)
    data = built(proto, logger).serialize()
    engine = trt.Runtime(logger).deserialize_cuda_engine(data).glassrt_engine
    assert not logger.take(trt.Logger.WARNING)
    (step,) = (step for step in engine._programs.general.plan.steps if step.plugin)
    assert step.plugin.checked_on == "cuda" and step.host_calls[0].capturable
    np.testing.assert_array_equal(engine.run({"x": x})["y"], -np.maximum(x, 0))
    # As in calibration, the rest runs on the CPU.
    on_cpu = glassrt.build(proto, target="cpu", plugins=trt.get_plugin_registry()._plugins())
    np.testing.assert_array_equal(on_cpu.run({"x": x})["y"], -np.maximum(x, 0))


def test_an_aliased_output_leaves_its_input_for_other_readers(logger, memory):
    assign = changer()

    @trtp.register("test::add_")
    def _(x: trtp.TensorDesc, delta: int, tag: bytes) -> trtp.TensorDesc:
        return x.aliased()

    @trtp.impl("test::add_")
    def _(x, delta, tag, outputs, stream):
        assert outputs[0].get_aliased() is x and tag == b"ab"
        assign(x, lambda x: x + delta, x, stream=stream)

    proto = one_node('b = test.add_ <delta = 3, tag = "ab"> (a)', after="y = Mul(a, b)")
    x = np.abs(normal(2, 5))
    got = infer(built(proto, logger).create_execution_context(), memory, {"x": x})
    np.testing.assert_array_equal(got["y"], x * (x + 3))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_data_can_decide_a_size(target, axis, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "" if target == "cuda" else target)
    assign = changer()

    @trtp.register("test::where")
    def _(x: trtp.TensorDesc, extra: int) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
        count = trtp.size_tensor(1, x.shape_expr.numel())
        return trtp.from_shape_expr((count.expr(), 2)[:: 1 - 2 * axis], trt.int32), count

    @trtp.impl("test::where")
    def _(x, extra, outputs, stream):
        def places(x):
            found = np.argwhere(x)
            found = np.ascontiguousarray(found.T) if axis else found
            assign(outputs[0].aliased(found.shape), lambda: found, stream=stream)
            return found.shape[axis] + extra

        assign(outputs[1], places, x, stream=stream)

    def run(extra):
        proto = one_node(f"b, count = test.where <extra = {extra}> (a)")
        plugins = trt.get_plugin_registry()._plugins()
        engine = glassrt.build(proto, target=target, plugins=plugins, check_plugins=False)
        return engine.run({"x": x})["y"]

    x = normal(3, 5)
    expected = -np.argwhere(x > 0)
    np.testing.assert_array_equal(run(0), expected.T if axis else expected)
    with pytest.raises(glassrt.InputError, match="outside its bounds"):
        run(100)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong", "disagrees"),
        ("overrun", "wrote"),
        pytest.param("crash", "crashed", marks=pytest.mark.thorough),
        pytest.param("raise", f"failed at {__file__}:", marks=pytest.mark.thorough),
        pytest.param("hang", "did not finish", marks=pytest.mark.thorough),
    ],
)
def test_a_bad_tactic_is_dropped_and_the_process_lives(logger, monkeypatch, fault, words):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "emulator")
    monkeypatch.setenv("GLASSRT_DEADLINE", "2" if fault == "hang" else "")

    import triton

    @triton.jit
    def kernel(x):
        pass

    @trtp.register("test::twice")
    def _(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    @trtp.autotune("test::twice")
    def _(x, outputs):
        return [trtp.AutoTuneCombination("FP32|FP16, FP32|FP16", "LINEAR*CHW4", [1, 2])]

    @trtp.impl("test::twice")
    def _(x, outputs, stream, tactic):
        assert "def kernel(x)" in kernel.src  # it has reached the worker too
        bad = fault if tactic == 2 else None
        np.asarray(outputs[0])[...] = (3 if bad == "wrong" else 2) * np.asarray(x)
        if bad == "overrun":
            np.lib.stride_tricks.as_strided(np.asarray(outputs[0]), (16,), (4,))[15] = 0
        if bad == "crash":
            os.abort()
        if bad == "raise":
            raise ZeroDivisionError
        while bad == "hang":
            time.sleep(1)

    engine, x = built(one_node("b = test.twice(a)", "(float[3, 5] x) => (y)"), logger), normal(3, 5)
    warning = logger.take(trt.Logger.WARNING)
    assert "dropped the format fp32+fp32#2" in warning and words in warning
    got = infer(engine.create_execution_context(), HostMemory(), {"x": x})
    np.testing.assert_array_equal(got["y"], -2 * np.maximum(x, 0))


def test_combinations():
    def formats(combination, ranks=(4, 4, 4)):
        return [text.replace("float", "") for text in combination._formats(ranks)]

    linked = trtp.AutoTuneCombination("FP32|FP16, INT32, FP32|FP16")
    assert formats(linked) == ["32+int32+32", "16+int32+16"]
    free = trtp.AutoTuneCombination()
    free.pos([0, 1], "FP32|FP16")
    free.pos(2, "FP32*FP8*BF16", "HWC")
    free.tactics([7])
    assert sorted(formats(free)) == [
        f"{a}+{a}+{b}:channels_last#7" for a in (16, 32) for b in (32, "b16")
    ]
    assert not formats(free, (4, 4, 2))


def test_mistakes_name_their_cause(on_cpu, logger):
    with pytest.raises(ValueError, match="namespace::name"):
        trtp.register("alone")
    with pytest.raises(ValueError, match='"x" of <lambda> needs a type hint'):
        trtp.register("test::bad")(lambda x: x)
    with pytest.raises(ValueError, match="has to be registered"):
        trtp.impl("test::bad")(lambda x, outputs, stream: None)
    register_padding()
    with pytest.raises(ValueError, match="must take"):
        trtp.impl("test::pad")(lambda x, size, outputs, stream: None)
    builder, network, _ = parsed(one_node(PAD), logger)
    with pytest.raises(ValueError, match=r"needs the fields \['pads'\]"):
        trtp.op.test.pad(network.get_input(0))
    parser = trt.OnnxParser(builder.create_network(), logger)
    assert not parser.parse(one_node(PAD.replace("gain = 2.0", "aot = 1")).SerializeToString())
    assert "test::pad has no aot_impl" in logger.take()

    trtp.impl("test::pad")(lambda x, outputs, stream: 1 / 0)
    context, x = built(one_node(PAD), logger).create_execution_context(), normal(1, 5)
    context.set_input_shape("x", x.shape)
    assert not context.execute_v2([x.ctypes.data, np.zeros(8, np.float32).ctypes.data])
    assert f'pad "node": its Python code failed at {__file__}' in logger.take()


def register_aot(architecture):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def add_one(x, count, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at, mask=at < count) + 1, mask=at < count)

    @trtp.register("test::add_one")
    def _(x: trtp.TensorDesc, in_place: bool) -> trtp.TensorDesc:
        return x.aliased() if in_place else x.like()

    @trtp.aot_impl("test::add_one")
    def _(x, outputs, tactic):
        types = {"x": "*fp32", "count": "i32", "y": "*fp32", "BLOCK": "constexpr"}
        source = triton.compiler.ASTSource(add_one, types, {"BLOCK": 256})
        kernel = triton.compile(source, GPUTarget("cuda", architecture, 32))
        count = x.shape_expr.numel()
        launch = trtp.KernelLaunchParams(grid_x=trtp.cdiv(count, 256))
        launch.block_x, launch.shared_mem = 32 * kernel.metadata.num_warps, kernel.metadata.shared
        extra = trtp.SymIntExprs(1)
        extra[0] = trtp.SymInt32(count)
        return kernel.metadata.name.encode(), kernel.asm["ptx"], launch, extra


@pytest.mark.parametrize("in_place", [0, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("where", ["sm_90", CUDA])
def test_an_aot_kernel_goes_into_the_engine(where, in_place, logger, monkeypatch, tmp_path):
    from glassrt.runtime.target import gpu_architecture

    monkeypatch.setenv("GLASSRT_TRT_TARGET", where)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    register_aot(90 if where == "sm_90" else gpu_architecture(0))
    proto = model(f"(float[n, 5] x) => (y) {{ y = test.add_one <in_place = {in_place}> (x) }}")
    data = built(proto, logger, {"x": [(1, 5), (60, 5), (999, 5)]}).serialize()
    trt.get_plugin_registry()._definitions.clear()
    engine = trt.Runtime(logger).deserialize_cuda_engine(data)
    plan = engine.glassrt_engine._programs.general.plan
    kernel = plan.kernels[plan.steps[0].variants[0].launches[-1].kernel]
    assert kernel.cubin.startswith(b"\x7fELF") and kernel.parameters[:3] == ["*", "i32", "*"]
    assert len(kernel.parameters) == kernel.source.partition(".entry")[2].split(")")[0].count(
        ".param "
    )
    if where == "cuda":
        x = normal(999, 5)
        got = infer(engine.create_execution_context(), TorchMemory(), {"x": x})
        np.testing.assert_array_equal(got["y"], x + 1)


def test_a_file_of_them_is_a_plugin_for_the_rest_of_glassrt(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "emulator")
    (tmp_path / "halve.py").write_text(
        "import numpy as np\nfrom glassrt.trt import plugin as trtp\n"
        "@trtp.register('test::halve')\n"
        "def rule(x: trtp.TensorDesc) -> trtp.TensorDesc: return x.like()\n"
        "@trtp.impl('test::halve')\n"
        "def run(x, outputs, stream): np.asarray(outputs[0])[...] = np.asarray(x) / 2\n"
    )
    proto, x = model("(float[3] x) => (y) { y = test.halve(x) }"), normal(3)
    assert glassrt.plugins.check(tmp_path / "halve.py", proto, target="emulator").passed
    engine = glassrt.build(proto, target="cpu", plugins=[tmp_path / "halve.py"])
    np.testing.assert_array_equal(engine.run({"x": x}, debug=True)["y"], x / 2)


def field(name, value, dtype):
    return trt.PluginField(name, np.array([value], dtype), trt.PluginFieldType[dtype.upper()])


def test_a_creator_makes_the_node_of_a_built_in_plugin(logger):
    registry = trt.get_plugin_registry()
    creator = registry.get_creator("EfficientNMS_TRT", "1", "")
    names = {x.name: x.type for x in creator.field_names}
    assert names["iou_threshold"] == trt.PluginFieldType.FLOAT32
    assert names["max_output_boxes"] == trt.PluginFieldType.INT32
    fields = [field("max_output_boxes", 2, "int32"), field("score_threshold", 0.25, "float32")]
    plugin = creator.create_plugin("nms", trt.PluginFieldCollection(fields))
    op_type, domain, attributes, count = plugin.onnx_node()
    proto = model("(float[1, 3, 4] boxes, float[1, 3, 1] scores) => (n, b, s, c) {}")
    node = onnx.helper.make_node(op_type, ["boxes", "scores"], "nbsc"[:count], domain=domain)
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    proto.graph.node.append(node)
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]]])
    scores = np.float32([[[0.9], [0.8], [0.3]]])
    got = glassrt.build(proto, target="cpu").run({"boxes": boxes, "scores": scores})
    np.testing.assert_array_equal(got["b"], boxes[:, [0, 2]])

    assert registry.get_plugin_creator("InstanceNormalization_TRT", "2").plugin_version == "2"
    for name, wrong, words in [
        ("EfficientNMS_TRT", [field("iou", 0.5, "float32")], 'no field "iou"'),
        ("EfficientNMS_TRT", [field("box_coding", 0.5, "float32")], "must be int"),
        ("LReLU_TRT", [], "negSlope"),
    ]:
        assert registry.get_creator(name).create_plugin("bad", wrong) is None
        assert words in logger.take()
