import pytest

from tests.trt.layers.support import Script


@pytest.fixture(autouse=True)
def _on_cpu(on_cpu):
    """Layers become nodes, whose kernels are tested elsewhere. `where` overrides this."""


@pytest.fixture
def script():
    return Script()
