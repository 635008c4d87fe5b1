import numpy as np
import onnx
import pytest

from tests.conftest import CUDA
from tests.trt.support import Recorder, convolution


class HostMemory:
    stream = 0

    def put(self, array):
        return np.array(array, order="C")

    def address(self, array):
        return array.ctypes.data

    def get(self, array):
        return array.copy()


class TorchMemory:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self._stream = self.torch.cuda.Stream()
        self.stream = self._stream.cuda_stream

    def put(self, array):
        tensor = self.torch.from_numpy(np.array(array, order="C")).cuda()
        self.torch.cuda.synchronize()
        return tensor

    def address(self, tensor):
        return tensor.data_ptr()

    def get(self, tensor):
        self._stream.synchronize()
        return tensor.cpu().numpy()


@pytest.fixture(params=["cpu", CUDA])
def where(request, monkeypatch):
    """The target. On a GPU it is left to be found, as it is for users."""
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "" if request.param == "cuda" else request.param)
    return request.param


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "cpu")


@pytest.fixture
def memory(where):
    """PyTorch's tensors on a GPU, and NumPy's arrays elsewhere."""
    return TorchMemory() if where == "cuda" else HostMemory()


@pytest.fixture
def logger():
    return Recorder()


@pytest.fixture
def model_path(tmp_path):
    onnx.save(convolution(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"
