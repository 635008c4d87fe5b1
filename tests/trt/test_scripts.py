"""Whole scripts, written as they are for TensorRT."""

import numpy as np
import pytest

from glassrt import trt, trt8
from tests.conftest import CUDA
from tests.support.command_line import PRINT_HEAVY_IMPORTS, python
from tests.support.models import TOLERANCE, assert_matches, normal, oracle
from tests.trt.support import BATCHES, built, convolution

everywhere = pytest.mark.parametrize("where", ["cpu", "emulator", CUDA], indirect=True)


@everywhere
def test_a_script_for_release_10(model_path, tmp_path, memory, where):
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(model_path)), parser.get_error(0)
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    config.builder_optimization_level = 0
    if builder.platform_has_fast_fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    profile = builder.create_optimization_profile()
    profile.set_shape(
        network.get_input(0).name, min=(1, 8, 6, 6), opt=(2, 8, 6, 6), max=(4, 8, 6, 6)
    )
    config.add_optimization_profile(profile)
    with open(tmp_path / "model.engine", "wb") as file:
        file.write(builder.build_serialized_network(network, config))

    with open(tmp_path / "model.engine", "rb") as file, trt.Runtime(logger) as runtime:
        engine = runtime.deserialize_cuda_engine(file.read())
    context = engine.create_execution_context()
    names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    for batch in (3, 1, 3):
        x = normal(batch, 8, 6, 6)
        context.set_input_shape("x", x.shape)
        tensors = {"x": memory.put(x)}
        for name in outputs:
            dtype = trt.nptype(engine.get_tensor_dtype(name))
            tensors[name] = memory.put(np.zeros(tuple(context.get_tensor_shape(name)), dtype))
        for name, tensor in tensors.items():
            context.set_tensor_address(name, memory.address(tensor))
        assert context.execute_async_v3(stream_handle=memory.stream)
        got = {name: memory.get(tensors[name]) for name in outputs}
        assert_matches(got, oracle(convolution())({"x": x}), TOLERANCE["fp16"])
    description = engine.glassrt_engine.describe()
    assert (description["target"], description["precision"]) == (where, "fp16")


@everywhere
def test_a_script_for_release_8(model_path, memory):
    trt = trt8
    logger = trt.Logger(trt.Logger.ERROR)
    explicit_batch = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    with (
        trt.Builder(logger) as builder,
        builder.create_network(explicit_batch) as network,
        builder.create_builder_config() as config,
        trt.OnnxParser(network, logger) as parser,
    ):
        builder.max_batch_size = 1
        config.max_workspace_size = 1 << 28
        config.builder_optimization_level = 0
        assert parser.parse(model_path.read_bytes())
        profile = builder.create_optimization_profile()
        profile.set_shape("x", *BATCHES["x"])
        config.add_optimization_profile(profile)
        engine = builder.build_engine(network, config)

    x = normal(4, 8, 6, 6)
    with engine.create_execution_context() as context:
        context.active_optimization_profile = 0
        shape = engine.get_binding_shape(0)
        shape[0] = engine.get_profile_shape(0, 0)[2][0]
        context.set_binding_shape(engine.get_binding_index("x"), shape)
        assert context.all_binding_shapes_specified
        buffers = {}
        for binding in engine:
            size = trt.volume(context.get_binding_shape(engine[binding])) * engine.max_batch_size
            empty = np.zeros(size, trt.nptype(engine.get_binding_dtype(binding)))
            buffers[binding] = memory.put(x if engine.binding_is_input(binding) else empty)
        bindings = [memory.address(buffer) for buffer in buffers.values()]
        expected = oracle(convolution())({"x": x})

        def results():
            return {
                name: memory.get(buffers[name]).reshape(context.get_binding_shape(i))
                for i, name in enumerate(map(engine.get_binding_name, range(engine.num_bindings)))
                if not engine.binding_is_input(i)
            }

        assert context.execute_v2(bindings)
        assert_matches(results(), expected, TOLERANCE["tf32"])
        buffers["y"] = memory.put(np.zeros(32, np.float32))
        bindings[2] = memory.address(buffers["y"])
        assert context.execute_async_v2(bindings=bindings, stream_handle=memory.stream)
        assert_matches(results(), expected, TOLERANCE["tf32"])


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"], indirect=True)
def test_a_script_captures_its_own_graph(memory, logger):
    torch = memory.torch
    context = built(convolution(), logger, BATCHES).create_execution_context()
    x = torch.zeros(2, 8, 6, 6, device="cuda")
    outputs = {"features": torch.zeros_like(x), "y": torch.zeros(2, 8, device="cuda")}
    context.set_input_shape("x", x.shape)
    for name, tensor in {"x": x, **outputs}.items():
        context.set_tensor_address(name, tensor.data_ptr())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    x.copy_(torch.from_numpy(normal(2, 8, 6, 6)))
    graph.replay()
    got = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
    assert_matches(got, oracle(convolution())({"x": normal(2, 8, 6, 6)}))


# What pycuda.autoinit does: the context is not the GPU's primary one.
OWN_CONTEXT = """
import sys
import numpy as np
from cuda.bindings import driver as cu
from glassrt import trt8 as trt

def check(returned):
    assert not returned[0], returned
    return returned[-1]

check(cu.cuInit(0))
check(getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate)(None, 0, check(cu.cuDeviceGet(0))))
engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(open(sys.argv[1], "rb").read())
context, stream = engine.create_execution_context(), check(cu.cuStreamCreate(0))
assert context.set_binding_shape(0, (2, 8, 6, 6))
arrays = [np.load(sys.argv[2]), np.zeros((2, 8, 6, 6), "f4"), np.zeros((2, 8), "f4")]
bindings = [check(cu.cuMemAlloc(array.nbytes)) for array in arrays]
check(cu.cuMemcpyHtoDAsync(bindings[0], arrays[0].ctypes.data, arrays[0].nbytes, stream))
assert context.execute_async_v2(bindings, stream)
check(cu.cuMemcpyDtoHAsync(arrays[2].ctypes.data, bindings[2], arrays[2].nbytes, stream))
check(cu.cuStreamSynchronize(stream))
np.save(sys.argv[2], arrays[2])
"""


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"], indirect=True)
def test_a_script_with_a_cuda_context_of_its_own(tmp_path, logger, where):
    engine, array, x = tmp_path / "model.engine", tmp_path / "array.npy", normal(2, 8, 6, 6)
    engine.write_bytes(built(convolution(), logger, BATCHES).serialize())
    np.save(array, x)
    done = python("-c", OWN_CONTEXT + PRINT_HEAVY_IMPORTS, engine, array)
    assert (done.status, done.out) == (0, "[]\n"), done.err
    assert_matches({"y": np.load(array)}, {"y": oracle(convolution())({"x": x})["y"]})


def test_importing_the_module_imports_no_compiler():
    assert python("-c", f"from glassrt import trt; {PRINT_HEAVY_IMPORTS}").out == "[]\n"
