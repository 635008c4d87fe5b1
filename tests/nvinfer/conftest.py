import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from glassrt.container import engine_file
from glassrt.runner import runner
from glassrt.runtime.library import open_library
from tests.conftest import CUDA, why_no_gpu
from tests.nvinfer.support import PLUGINS, compiled, run_here, run_process


@pytest.fixture(autouse=True)
def needs_a_compiler(tmp_path, monkeypatch):
    if not (shutil.which("g++") and shutil.which("cmake")):
        pytest.skip("there is no g++, or no cmake")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # for reproducers


@dataclass
class Card:
    is_real: bool
    engine: Path  # where a program has to save an engine before it loads it

    def plugins(self, release=10):
        path = compiled(PLUGINS, on_gpu=self.is_real, shared=True, release=release)
        return open_library(path).path  # which keeps it out of other tests' registry

    def run(self, sources, *arguments, **how):
        program = compiled(*sources, on_gpu=self.is_real, shared=not self.is_real, **how)
        return (run_process if self.is_real else run_here)(program, *arguments)


@pytest.fixture(params=["mock", CUDA])
def card(request, tmp_path, monkeypatch):
    """Makes `cuda` a mock card that C++ can reach too, and then the real one."""
    card = Card(request.param == "cuda", tmp_path / "model.engine")
    if card.is_real:
        yield card
        return
    if not why_no_gpu():
        pytest.skip("libnvinfer keeps the first driver that it opens, and there is a real one")
    mock = request.getfixturevalue("mock_gpu")()
    from tests.native import shim

    load = shim.Bridge.cuModuleLoadData

    def load_from_file(bridge, *arguments):
        """The mock interprets a kernel's source, which only the engine's file has."""
        kernels = engine_file.read(card.engine).plan.kernels if card.engine.exists() else ()
        mock._kernels |= {kernel.cubin: kernel for kernel in kernels}
        load(bridge, *arguments)

    with shim.serving(mock) as path, monkeypatch.context() as patch:
        patch.setattr(shim.Bridge, "cuModuleLoadData", load_from_file)
        patch.setattr(runner, "WORKER", "tests.nvinfer.worker")
        monkeypatch.setenv("GLASSRT_CUDA_DRIVER", str(path))
        monkeypatch.setenv("GLASSRT_TRT_TARGET", "sm_90")  # for the command that a builder starts
        yield card
