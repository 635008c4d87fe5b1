import functools

import pytest

from glassrt.errors import DeviceError
from glassrt.runtime.target import gpu_architecture


@functools.cache
def why_no_gpu():
    try:
        gpu_architecture(0)
    except DeviceError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def target(request):
    return request.param


@pytest.fixture(params=["emulator", CUDA])
def kernel_target(request):
    """The targets that run generated kernels."""
    return request.param
