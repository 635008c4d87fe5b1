"""Unmodified Polygraphy, through the launcher. With no GPU its CUDA runtime is a mock."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.command_line import python
from tests.support.models import model, normal

pytest.importorskip("polygraphy")
MAIN = "import sys; from polygraphy.tools._main import main; sys.exit(main())"
QUICK = ("--builder-optimization-level", 0)
STRICT, LOOSE = (("--atol", tolerance, "--rtol", tolerance) for tolerance in (1e-3, 1e-2))
RANGE = (
    *("--trt-min-shapes", "x:[1,8,6,6]", "--trt-opt-shapes", "x:[2,8,6,6]"),
    *("--trt-max-shapes", "x:[4,8,6,6]", "--input-shapes", "x:[3,8,6,6]"),
)


@pytest.fixture(scope="module")
def mock_folder(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the mock CUDA runtime needs gcc")
    folder, source = tmp_path_factory.mktemp("cudart"), Path(__file__).with_name("mock_cudart.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / "libcudart.so"], check=True)
    return folder


@pytest.fixture
def polygraphy(request, where):
    if where == "cuda":  # Polygraphy does not look where CUDA 13's wheels keep the runtime
        folders = [lib.parent for p in sys.path for lib in Path(p).glob("nvidia/*/lib/libcudart.*")]
    else:
        folders = [request.getfixturevalue("mock_folder")]
    libraries = os.pathsep.join(filter(None, [*map(str, folders), os.getenv("LD_LIBRARY_PATH")]))

    def run(*arguments, compares=True):
        done = python(
            "-m", "glassrt", "as-tensorrt", "-c", MAIN, *arguments, LD_LIBRARY_PATH=libraries
        )
        log = done.out + done.err
        assert done.status == 0, log
        assert "[E]" not in log, log
        assert arguments[0] != "run" or not compares or "Pass Rate: 100" in log, log
        return log

    return run


def test_run(polygraphy, model_path):
    log = polygraphy("run", model_path, "--trt", "--onnxrt", *STRICT, *QUICK, "-vvv")
    assert "built in fp32" in log


def test_run_in_fp16_with_dynamic_shapes_and_a_timing_cache(polygraphy, model_path, tmp_path):
    caches = ("--load-timing-cache", tmp_path / "cache", "--save-timing-cache", tmp_path / "cache")
    caches += ("--builder-optimization-level", 1)  # the lowest that times anything
    log = polygraphy(
        "run", model_path, "--trt", "--onnxrt", "--fp16", *LOOSE, *RANGE, *caches, "-v"
    )
    assert "built in fp16" in log
    assert "shape=(3, 8)" in log
    assert (tmp_path / "cache").read_bytes().startswith(b"GlassRT timings")


def test_a_saved_engine(polygraphy, model_path, tmp_path):
    engine, inputs, outputs = (tmp_path / name for name in ("m.engine", "in.json", "out.json"))
    saving = ("--save-engine", engine, "--save-inputs", inputs, "--save-outputs", outputs)
    polygraphy("run", model_path, "--onnxrt", "--trt", *STRICT, *RANGE, *QUICK, *saving)
    polygraphy("run", engine, "--trt", "--load-inputs", inputs, "--load-outputs", outputs, *STRICT)
    log = polygraphy("inspect", "model", engine, "--show", "layers", "attrs")
    assert "min=(1, 8, 6, 6), opt=(2, 8, 6, 6), max=(4, 8, 6, 6)" in log
    assert "softmax" in log


def test_every_tensor_as_an_output(polygraphy, tmp_path):
    proto = model(
        """(float[2, 16] x) => (int64[2, found] y) {
            product = MatMul(x, weight)
            positive = Relu(product)
            y = NonZero(positive)
        }""",
        weight=normal(16, 16),
    )
    onnx.save(proto, tmp_path / "model.onnx")
    marks = ("--trt-outputs", "mark", "all", "--onnx-outputs", "mark", "all")
    log = polygraphy("run", tmp_path / "model.onnx", "--trt", "--onnxrt", *STRICT, *QUICK, *marks)
    assert "Output: 'product'" in log


NETWORK_SCRIPT = """
import numpy as np
import tensorrt as trt
from polygraphy import func
from polygraphy.backend.trt import CreateNetwork

@func.extend(CreateNetwork())
def load_network(builder, network):
    x = network.add_input("x", trt.float32, (-1, 8, 6, 6))
    conv = network.add_convolution_nd(x, 8, (3, 3), np.load({kernel!r}), np.load({bias!r}))
    conv.padding_nd = (1, 1)
    relu = network.add_activation(conv.get_output(0), trt.ActivationType.RELU)
    pool = network.add_pooling_nd(relu.get_output(0), trt.PoolingType.AVERAGE, (6, 6))
    flat = network.add_shuffle(pool.get_output(0))
    flat.reshape_dims = (0, 8)
    softmax = network.add_softmax(flat.get_output(0))
    softmax.axes = 1 << 1
    for layer, name in zip(network, ["summed", "features", "pooled", "flat", "y"]):
        layer.get_output(0).name = name
    network.mark_output(softmax.get_output(0))
"""


@pytest.fixture
def network_script(model_path, tmp_path):
    """It builds the model of `model_path` layer by layer."""
    paths = {}
    for tensor in onnx.load(model_path).graph.initializer:
        paths[tensor.name] = str(tmp_path / f"{tensor.name}.npy")
        np.save(paths[tensor.name], onnx.numpy_helper.to_array(tensor))
    (tmp_path / "network.py").write_text(NETWORK_SCRIPT.format(**paths))
    return tmp_path / "network.py"


def test_every_tensor_of_a_network_built_layer_by_layer(polygraphy, model_path, network_script):
    inputs, outputs = (model_path.with_name(name) for name in ("in.json", "out.json"))
    saving = ("--save-inputs", inputs, "--save-outputs", outputs, *RANGE[-2:])
    polygraphy(
        "run", model_path, "--onnxrt", "--onnx-outputs", "mark", "all", *saving, compares=False
    )
    loading = ("--load-inputs", inputs, "--load-outputs", outputs, *RANGE, *STRICT, *QUICK)
    log = polygraphy("run", network_script, "--trt", "--trt-outputs", "mark", "all", *loading)
    assert all(f"Output: '{name}'" in log for name in ("summed", "features", "pooled", "flat", "y"))


@pytest.mark.thorough
def test_the_layers_attributes_are_listed(polygraphy, model_path, network_script):
    shown = ("--show", "layers", "attrs", "weights")
    log = polygraphy("inspect", "model", network_script, *shown)
    assert "padding_nd = (1, 1)" in log and "PoolingType.AVERAGE" in log
    assert "LayerType.CONVOLUTION" in polygraphy(
        "inspect", "model", model_path, "--display-as=trt", *shown
    )
