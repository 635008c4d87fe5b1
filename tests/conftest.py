import contextlib
import functools
import signal

import pytest

from glassrt.compiler.autotune import autotuner
from glassrt.compiler.lowering import variants
from glassrt.compiler.templates.convolution import ConvolutionTemplate
from glassrt.runtime.target import gpu_architecture
from glassrt.support.errors import DeviceError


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


@pytest.fixture
def mock_gpu():
    """A function that makes `cuda` a mock card for this test. It takes MockDriver's arguments."""
    pytest.importorskip("cuda.bindings")
    from tests.mock_driver import MockDriver

    with contextlib.ExitStack() as stack:
        yield lambda *args, **card: stack.enter_context(MockDriver(*args, **card).installed())


@pytest.fixture(params=["mock", CUDA])
def any_gpu(request):
    """Makes `cuda` a mock sm_90 card, and then the real one. Gives the architecture."""
    if request.param == "mock":
        request.getfixturevalue("mock_gpu")()
    return gpu_architecture(0)


@pytest.fixture
def hopper():
    if gpu_architecture(0) != 90:
        pytest.skip("these kernels are for sm_90")


@pytest.fixture
def ctrl_c():
    """A background job, such as CI, ignores Ctrl-C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def untimed(monkeypatch):
    """For a rebuild at the level that a file has. Timing takes minutes on a mock card."""
    monkeypatch.setattr(autotuner, "_possible_level", lambda level: 0)


@pytest.fixture
def convolving_with(monkeypatch):
    """Lets a test put any tactic first for convolutions, or a function from template to tactic."""

    def install(choice):
        original = ConvolutionTemplate.tactics

        def tactics(self, sizes):
            first = choice(self) if callable(choice) else choice
            return ([first] if first is not None else []) + original(self, sizes)

        monkeypatch.setattr(ConvolutionTemplate, "tactics", tactics)
        # Hopper's own tactics would go before it.
        monkeypatch.setattr(variants, "with_tactics_of", lambda sources, tactics, sizes: tactics)

    return install


@pytest.fixture
def tactic_order(monkeypatch):
    """Lets a test reorder the tactics that each step chooses from."""

    def install(reorder):
        original = variants._Variants._add

        def add(self, key, choice):
            own = {type(tactic) for tactic in choice.tactics}
            first = [tactic for tactic in reorder(choice.tactics) if type(tactic) in own]
            choice.tactics = first + choice.tactics
            original(self, key, choice)

        monkeypatch.setattr(variants._Variants, "_add", add)

    return install
