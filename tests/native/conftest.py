import contextlib
import functools

import pytest

import glassrt
from tests.conftest import CUDA
from tests.native import binding, building

pytest.importorskip("cuda.bindings")

from tests.native import shim


class Native:
    """Loads engines into libglassrt, and closes them while their driver is still there."""

    def __init__(self, path, stack, mock=None):
        self.library, self.mock, self._stack = binding.Library(path), mock, stack

    def load(self, source, **options):
        """Also takes one of Python's engines."""
        source = bytes(source.serialize()) if isinstance(source, glassrt.Engine) else source
        return self._stack.enter_context(self.library.load(source, **options))


@pytest.fixture
def native_on_mock(mock_gpu, monkeypatch):
    """A function that takes MockDriver's arguments, and gives a Native on that card."""
    with contextlib.ExitStack() as stack:

        def start(*args, **card):
            driver = stack.enter_context(shim.serving(mock := mock_gpu(*args, **card)))
            monkeypatch.setenv("GLASSRT_CUDA_DRIVER", str(driver))
            return Native(building.library(), stack, mock)

        yield start


@pytest.fixture(params=["mock", CUDA])
def native(request):
    """On a mock sm_90 card, and then on the real one."""
    with contextlib.ExitStack() as stack:
        on_mock = request.param == "mock"
        start = functools.partial(Native, building.library(), stack)
        yield (request.getfixturevalue("native_on_mock") if on_mock else start)()


@pytest.fixture(params=["python", "c++"])
def build(request, native):
    """Builds a model, and gives its engine in each of the runtimes."""

    def make(proto, *args, **options):
        engine = glassrt.build(proto, *args, target="cuda", opt_level=0, **options)
        return engine if request.param == "python" else native.load(engine)

    return make
