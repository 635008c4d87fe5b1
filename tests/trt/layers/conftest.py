import pytest

from tests.conftest import CUDA
from tests.support.marks import thorough
from tests.trt.layers.support import Script


@pytest.fixture(params=["cpu", thorough("emulator"), CUDA])
def each_target(request, monkeypatch):
    """Layers become nodes, whose kernels are tested elsewhere, so CI leaves out the emulator."""
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "" if request.param == "cuda" else request.param)


@pytest.fixture(autouse=True)
def _on_cpu(on_cpu):
    """Unless `each_target` or `where` says otherwise."""


@pytest.fixture
def script():
    return Script()
