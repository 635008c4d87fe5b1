"""What holds for all layers: they stay mutable, keep their names, and say what is wrong."""

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt, trt8
from glassrt.compiler.frontend.nodes import NodeSite
from glassrt.trt import plugin as trtp
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.trt.layers.support import Script, constant, out, run, run_context, with_inputs
from tests.trt.support import convolution

Op, RELU = trt.ElementWiseOperation, trt.ActivationType.RELU
X = normal(2, 4, 5, 5)


def small_network(n, kernel, shift, offset):
    x = n.add_input("x", trt.float32, X.shape)
    conv = n.add_convolution_nd(x, 4, (1, 1), kernel)
    scale = n.add_scale(out(conv), trt.ScaleMode.CHANNEL, shift, np.full(4, 2, np.float32))
    offsets = n.add_constant((1, 1, 5, 5), offset)
    conv.name, scale.name, offsets.name = "conv", "norm", "offsets"
    total = out(n.add_elementwise(out(scale), out(offsets), Op.SUM), name="sum")
    return out(n.add_softmax(total), name="softmax")


def small_reference(kernel, shift, offset):
    y = np.exp(2 * np.einsum("kc,nchw->nkhw", kernel, X) + shift[:, None, None] + offset)
    return y / y.sum(1, keepdims=True)


def weights(seed):
    return normal(4, 4, seed=seed, scale=0.3), normal(4, seed=seed), normal(5, 5, seed=seed)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_saved_engine_runs_and_is_refitted_by_name_and_role(script, memory, precision):
    old, new = weights(0), weights(1)
    y = small_network(script.network, *old)
    assert script.network.set_weights_name(old[2], "offset table")
    if precision == "fp16":
        script.config.set_flag(trt.BuilderFlag.FP16)
    data, expected = script.build(y).serialize(), small_reference(*old)
    old[0][...] = 0  # the engine has its own copy
    engine = trt.Runtime(script.logger).deserialize_cuda_engine(data)
    assert_matches(
        {"y": run_context(engine, X, memory=memory)[0]}, {"y": expected}, TOLERANCE[precision]
    )

    refitter, Role = trt.Refitter(engine, script.logger), trt.WeightsRole
    roles = [
        ("conv", Role.KERNEL),
        ("norm", Role.SCALE),
        ("norm", Role.SHIFT),
        ("offsets", Role.CONSTANT),
    ]
    assert sorted(zip(*refitter.get_all())) == sorted(roles)
    assert refitter.set_weights("conv", Role.KERNEL, new[0]) and refitter.set_weights(
        "norm", Role.SHIFT, new[1]
    )
    assert refitter.set_named_weights("offset table", new[2]) and refitter.refit_cuda_engine()
    got = run_context(engine, X, memory=memory)[0]
    assert_matches({"y": got}, {"y": small_reference(*new)}, TOLERANCE[precision])


def test_reports_precisions_and_rebuilds_know_the_layers_names(script, tmp_path):
    y = small_network(script.network, *weights(0))
    for layer in script.network:
        layer.precision = trt.float32
    script.config.set_flag(trt.BuilderFlag.FP16)
    script.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    (tmp_path / "engine").write_bytes(script.build(y).serialize())
    for target in ("cpu", "emulator"):
        engine = glassrt.load(tmp_path / "engine", target=target)
        steps = engine.describe()["steps"]
        assert {name for step in steps for name in step["nodes"]} == {
            "conv",
            "norm",
            "sum",
            "softmax",
        }
        error = np.abs(engine.run({"x": X})["y0"] - small_reference(*weights(0))).max()
        assert error < 2e-6


def test_the_model_is_valid_onnx(script):
    engine = script.build(small_network(script.network, *weights(0)))
    proto = onnx.load_from_string(engine.glassrt_engine._programs.source.graph)
    onnx.checker.check_model(proto, full_check=True)
    assert_matches(oracle(proto)({"x": X}), {"y0": small_reference(*weights(0))})


def test_dynamic_ranges_quantize_the_layers(script):
    y = small_network(script.network, *weights(0))
    script.network.get_input(0).dynamic_range = -4, 4
    script.config.set_flag(trt.BuilderFlag.INT8)
    np.testing.assert_allclose(run(script.build(y), X)[0], small_reference(*weights(0)), atol=0.03)
    assert "nothing gives the ranges" not in script.logger.take(trt.ILogger.WARNING)


def test_shapes_follow_each_change(script):
    n = script.network
    x = n.add_input("x", trt.float32, (-1, 4, 9, 9))
    pool = n.add_pooling_nd(x, trt.PoolingType.MAX, (3, 3))
    y = out(n.add_shuffle(out(pool)), reshape_dims=(0, -1))
    assert y.shape == (-1, 196)
    pool.stride_nd = 2, 2
    assert y.shape == (-1, 64)
    x.shape, x.dtype = (2, 4, 5, 5), trt.float16
    assert (y.shape, y.dtype) == ((2, 16), trt.float16)
    pool.set_input(0, out(n.add_cast(out(n.add_concatenation([x, x])), trt.float32)))
    assert (y.shape, y.dtype) == ((2, 32), trt.float32)
    first = script.build(y)
    pool.type = trt.PoolingType.AVERAGE
    corner = X.astype(np.float16)[0, 0, :3, :3]
    got = [run(engine, X.astype(np.float16))[0][0, 0] for engine in (first, script.build())]
    assert got == pytest.approx([corner.max(), corner.astype(np.float32).mean()])


def test_each_layer_is_imported_once_however_often_shapes_are_asked(script, monkeypatch):
    imported, convert = [], NodeSite.convert
    monkeypatch.setattr(NodeSite, "convert", lambda site: imported.append(convert(site)))
    x = script.network.add_input("x", trt.float32, (-1, 3))
    for _ in range(100):
        x = out(script.network.add_activation(x, RELU), alpha=1)
        assert x.shape == (-1, 3)
    for _ in range(1000):  # deeper than Python recurses
        x = out(script.network.add_activation(x, RELU))
    assert (x.shape, len(imported)) == ((-1, 3), 1100)


def test_a_network_lists_its_layers(script):
    n = script.network
    relu = n.add_activation(n.add_input("x", trt.float32, (3,)), RELU)
    top = n.add_topk(out(relu), trt.TopKOperation.MAX, 1, 1)
    assert [layer.type.name for layer in n] == ["ACTIVATION", "TOPK"]
    assert (relu.type, list(n)) == (RELU, [relu, top])
    assert top.get_output(1).name == "(Unnamed Layer* 1) [TopK]_output_2"
    listed = n.get_layer(0)
    listed.__class__, listed.name = trt.IActivationLayer, "first"
    listed.type = trt.ActivationType.TANH
    assert (relu.name, relu.type.name) == ("first", "TANH")
    with pytest.raises(AttributeError, match="axis"):
        top.axis = 0
    with pytest.raises(AttributeError, match="trt8"):
        n.add_fully_connected()


@pytest.mark.parametrize(
    ("add", "problem"),
    [
        (
            lambda n, x: n.add_activation(None, RELU),
            '[Activation]": its input 0 must be an ITensor',
        ),
        (lambda n, x: n.add_elementwise(x, x, RELU), "not a ElementWiseOperation"),
        (lambda n, x: n.add_convolution_nd(x, 0, (1, 1), X), "num_output_maps is not valid"),
        (lambda n, x: n.add_topk(x, trt.TopKOperation.MAX, 3841, 1), "3841 is above 3840"),
        (lambda n, x: n.add_topk(x, trt.TopKOperation.MAX, 1, 3), "must name one axis"),
        (lambda n, x: n.add_constant((2, 3), X), "has 200 values"),
        (lambda n, x: n.add_scale_nd(x, trt.ScaleMode.UNIFORM), "channel_axis is not valid"),
        (lambda n, x: n.add_concatenation([]), "it needs an input"),
        (lambda n, x: n.add_plugin_v2([x], object()), "neither from"),
        (lambda n, x: Script().network.add_softmax(x), None),
        (lambda n, x: n.add_input("x", trt.float32, (1,)), "a name of its own"),
    ],
)
def test_a_wrong_argument_gives_none(script, add, problem):
    x = script.network.add_input("x", trt.float32, X.shape)
    assert add(script.network, x) is None
    assert problem is None or problem in script.logger.take()
    assert (script.network.num_layers, script.network.num_inputs, x._readers) == (0, 1, [])


@pytest.mark.parametrize(
    ("add", "problem"),
    [
        (lambda n, x: n.add_elementwise(x, constant(n, [1], np.float32), Op.SUM), "differ in rank"),
        (lambda n, x: n.add_elementwise(x, constant(n, [[[[1]]]]), Op.SUM), "differ in type"),
        (lambda n, x: n.add_elementwise(x, constant(n, X[:, :3]), Op.SUM), "4 and 3"),
        (lambda n, x: n.add_convolution_nd(x, 2, (3, 3), X), "kernel has 200 values"),
        (lambda n, x: n.add_slice(x, (0, 2, 0, 0), (1, 3, 1, 1), (1,) * 4), "2 to 4 of axis 1"),
        (lambda n, x: n.add_reduce(x, trt.ReduceOperation.SUM, 16, True), "no axis 4"),
        (lambda n, x: n.add_resize(x), "a size or a scale"),
        (lambda n, x: with_inputs(layer := n.add_identity(x), i0=out(layer)), "its own output"),
    ],
)
def test_layers_that_do_not_fit_fail_when_shapes_are_needed(script, add, problem):
    layer = add(script.network, script.network.add_input("x", trt.float32, X.shape))
    y = out(script.network.add_identity(out(layer, name="culprit")))
    assert y.dtype == trt.float32 and not script.logger.take()
    for attempt in (lambda: y.shape, lambda: script.build(y)):
        assert not attempt()
        assert '"culprit"' in (logged := script.logger.take()) and problem in logged


def test_a_wrong_attribute_is_not_taken(script):
    x = script.network.add_input("x", trt.float32, X.shape)
    pool = script.network.add_pooling_nd(x, trt.PoolingType.MAX, (2, 2))
    pool.name, pool.stride_nd = "pool", (0, 1)
    assert 'layer "pool": stride_nd is not valid' in script.logger.take()
    assert pool.stride_nd == (1, 1)
    assert pool.set_input(1, x) is False
    assert 'layer "pool": it has no input 1' in script.logger.take()


def test_a_layer_may_be_placed_on_the_gpu_only(script):
    x = script.network.add_input("x", trt.float32, (2, 3))
    assert script.network.add_scale(x, trt.ScaleMode.UNIFORM) is None
    assert "add_scale_nd" in script.logger.take()
    layer = script.network.add_softmax(x)
    script.config.set_device_type(layer, trt.DeviceType.GPU)
    assert script.build(out(layer))
    script.config.set_device_type(script.network[0], trt.DeviceType.DLA)
    assert script.config.get_device_type(layer) == trt.DeviceType.DLA
    assert script.build() is None and "DLA" in script.logger.take()


def test_a_strongly_typed_network_widens_nothing():
    script = Script(flags=1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    x, y = (script.network.add_input(t.name, t, (2,)) for t in (trt.float16, trt.float32))
    assert script.build(out(script.network.add_elementwise(x, y, Op.SUM))) is None
    assert "differ in type" in script.logger.take()


def test_dims_with_one_name_have_one_size(script):
    x, y = (script.network.add_input(name, trt.float32, (-1,)) for name in "xy")
    for tensor in (x, y):
        tensor.set_dimension_name(0, "rows")
    assert (y.get_dimension_name(0), y.get_dimension_name(1)) == ("rows", None)
    engine = script.build(out(script.network.add_concatenation([x, y])))
    assert [str(spec.shape[0]) for spec in engine.glassrt_engine.inputs] == ["rows", "rows"]
    assert run(engine, normal(2), normal(2))[0].shape == (4,)
    with pytest.raises(glassrt.GlassError, match="rows"):
        run(engine, normal(2), normal(3))


def test_a_shape_input(script):
    n = script.network
    x, sizes = n.add_input("x", trt.float32, (12,)), n.add_input("sizes", trt.int32, (2,))
    y = out(n.add_softmax(out(with_inputs(n.add_shuffle(x), i1=out(n.add_identity(sizes))))))
    assert (sizes.is_shape_tensor, x.is_shape_tensor, y.shape) == (True, False, (-1, -1))
    engine = script.build(y)
    assert engine.is_shape_inference_io("sizes")
    np.testing.assert_allclose(
        run(engine, np.ones(12, np.float32), np.array([4, 3], np.int32))[0], np.full((4, 3), 0.25)
    )


@pytest.mark.parametrize("opset", [11, 21])
def test_layers_before_and_after_a_parsed_model(script, opset):
    proto, n = convolution(), script.network
    proto.opset_import[0].version = opset
    assert trt.OnnxParser(n, script.logger).parse(proto.SerializeToString())
    old, features, y = n.get_input(0), n.get_output(0), n.get_output(1)
    pixels = n.add_input("pixels", trt.uint8, (-1, 4, 4, 8))
    planes = out(n.add_shuffle(out(n.add_cast(pixels, trt.float32))), first_transpose=(0, 3, 1, 2))
    scaled = n.add_scale(planes, trt.ScaleMode.UNIFORM, scale=np.float32(1 / 255))
    n.remove_tensor(old)
    assert 'the layer "conv" has it' in script.logger.take()
    n.get_layer(0).set_input(0, out(scaled))
    n.remove_tensor(old)
    pixels.name = "x"
    assert features.shape == (-1, 8, 4, 4)
    n.unmark_output(features)
    n.unmark_output(y)
    best = n.add_topk(y, trt.TopKOperation.MAX, 2, 2)
    peaks = n.add_reduce(features, trt.ReduceOperation.MAX, 0b1100, False)
    engine = script.build(best.get_output(1), out(peaks))
    assert list(engine) == ["x", "y0", "y1"]

    image = np.random.default_rng(0).integers(256, size=(3, 4, 4, 8), dtype=np.uint8)
    for info in (*proto.graph.input, *proto.graph.output):
        info.type.tensor_type.ClearField("shape")
    expected = oracle(proto)({"x": image.transpose(0, 3, 1, 2) / np.float32(255)})
    labels, largest = run(engine, image)
    np.testing.assert_array_equal(labels, np.argsort(-expected["y"])[:, :2])
    np.testing.assert_allclose(largest, expected["features"].max((2, 3)), rtol=1e-5)
    refitter = trt.Refitter(engine, script.logger)
    assert ("conv", trt.WeightsRole.KERNEL) in zip(*refitter.get_all())
    assert trt.OnnxParserRefitter(refitter, script.logger).refit_from_bytes(
        proto.SerializeToString()
    )


def test_a_layer_inside_a_parsed_model_with_subgraphs(script):
    proto = model(
        """(float[n] x, bool c) => (y) {
            [first] a = Abs(x)
            b = If(c) <then_branch = t () => (r) { r = Add(a, x) },
                       else_branch = e () => (s) { s = Neg(a) }>
            [last] y = Relu(b) }"""
    )
    n = script.network
    assert trt.OnnxParser(n, script.logger).parse(proto.SerializeToString())
    last = n.get_layer(2)
    last.set_input(0, out(n.add_unary(last.get_input(0), trt.UnaryOperation.NEG)))
    assert run(script.build(), np.array([-2, 3], np.float32), np.array(False))[0].tolist() == [2, 3]


def test_a_registered_plugin_after_a_parsed_model(script):
    proto = model(
        """(float[1, 3, 4] b, float[1, 3, 1] s) => (boxes, scores) {
            boxes = Abs(b)
            scores = Abs(s) }"""
    )
    n = script.network
    assert trt.OnnxParser(n, script.logger).parse(proto.SerializeToString())
    values = {
        "score_threshold": 0.25,
        "iou_threshold": 0.5,
        "max_output_boxes": 3,
        "background_class": -1,
    }
    fields = [
        trt.PluginField(key, np.array([x], np.int32 if isinstance(x, int) else np.float32))
        for key, x in values.items()
    ]
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1")
    found = [n.get_output(0), n.get_output(1)]
    for tensor in found:
        n.unmark_output(tensor)
    nms = n.add_plugin_v2(found, creator.create_plugin("nms", trt.PluginFieldCollection(fields)))
    outputs = list(map(nms.get_output, range(nms.num_outputs)))
    assert [x.shape for x in outputs] == [(1, 1), (1, 3, 4), (1, 3), (1, 3)]
    boxes = np.array([[[0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 6, 6]]], np.float32)
    count, _, scores, _ = run(
        script.build(*outputs), boxes, np.array([[[0.5], [1], [0.75]]], np.float32)
    )
    assert (count.item(), scores.tolist()) == (2, [[1, 0.75, 0]])


def test_a_python_plugin(script, monkeypatch):
    monkeypatch.setattr(trt.get_plugin_registry(), "_definitions", {})

    @trtp.register("layers::twice")
    def _(x: trtp.TensorDesc, gain: float) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
        return x.like(), x.like()

    @trtp.impl("layers::twice")
    def _(x, gain, outputs, stream):
        for number, output in enumerate(outputs):
            np.asarray(output)[...] = np.asarray(x) * gain + number

    x = script.network.add_input("x", trt.float32, (-1, 3))
    first = script.network.add_plugin(trtp.op.layers.twice(x, gain=2.0))
    second = script.network.add_plugin(
        trtp.op.layers.twice(first.get_output(1), gain=3.0), aot=False
    )
    assert out(second).shape == (-1, 3)
    np.testing.assert_allclose(
        run(script.build(out(second)), normal(2, 3))[0], 6 * normal(2, 3) + 3, atol=1e-6
    )


def test_release_8_leaves_out_an_implicit_batch(memory):
    script, matrix, table = Script(trt8, flags=0), normal(3, 20), normal(1, 5, 5)
    n, script.builder.max_batch_size = script.network, 3
    x = n.add_input("x", trt.float32, (4, 5, 5))
    joined = out(n.add_concatenation([x, constant(n, table)]))
    cut = out(n.add_slice(joined, (3, 0, 1), (2, 5, 2), (1, 1, 2)))
    turned = out(n.add_shuffle(cut), first_transpose=(2, 0, 1), reshape_dims=(0, -1, 1))
    scores = out(n.add_softmax(out(n.add_fully_connected(turned, 3, matrix))))
    sums = out(
        n.add_reduce(
            out(n.add_gather(joined, constant(n, [4, 0]), 0)), trt.ReduceOperation.SUM, 2, False
        )
    )
    assert n.add_loop().add_recurrence(x) is None and "EXPLICIT_BATCH" in script.logger.take()
    data = script.build(scores, sums).serialize()
    engine = trt8.Runtime(script.logger).deserialize_cuda_engine(data)
    assert (engine.has_implicit_batch_dimension, engine.max_batch_size) == (True, 3)
    assert list(map(engine.get_binding_shape, range(3))) == [(4, 5, 5), (3, 1, 1), (2, 5)]

    context, images = engine.create_execution_context(), normal(3, 4, 5, 5)
    whole = np.concatenate([images, np.broadcast_to(table, (3, 1, 5, 5))], 1)
    powers = np.exp(whole[:, 3:, :, 1::2].transpose(0, 3, 1, 2).reshape(3, 20) @ matrix.T)
    expected = powers / powers.sum(1, keepdims=True), whole[:, [4, 0]].sum(2)
    for batch in (1, 3):
        buffers = [memory.put(array) for array in (images, *(0 * x for x in expected))]
        assert context.execute(batch, list(map(memory.address, buffers)))
        for buffer, wanted in zip(buffers[1:], expected):
            np.testing.assert_allclose(memory.get(buffer)[:batch], wanted[:batch], atol=1e-5)
            assert not memory.get(buffer)[batch:].any()
    assert not context.execute(4, list(map(memory.address, buffers)))
    assert "batch size 4" in script.logger.take()


def test_the_cache_is_updated_in_place(script, memory):
    n, cache = script.network, normal(2, 2, 6, 4)
    given = (
        n.add_input("cache", trt.float32, cache.shape),
        n.add_input("new", trt.float32, (2, 2, -1, 4)),
    )
    update = n.add_kv_cache_update(
        *given, n.add_input("at", trt.int32, (2,)), trt.KVCacheMode.LINEAR
    )
    context = script.build(out(update)).create_execution_context()
    stored = memory.put(cache)
    for count, starts in ((2, [0, 3]), (1, [2, 5])):
        new = normal(2, 2, count, 4, seed=count)
        buffers = {
            "cache": stored,
            "y0": stored,
            "new": memory.put(new),
            "at": memory.put(np.array(starts, np.int32)),
        }
        assert context.set_input_shape("new", new.shape)
        assert all(
            context.set_tensor_address(name, memory.address(x)) for name, x in buffers.items()
        )
        assert context.execute_async_v3(memory.stream)
        for row, start in enumerate(starts):
            cache[row, :, start : start + count] = new[row]
        np.testing.assert_array_equal(memory.get(stored), cache)
