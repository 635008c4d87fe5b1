"""Drivers for CUDA 12, which load nothing that CUDA 13 has assembled."""

import pytest

import glassrt
from glassrt.compiler.autotune import assemblers, nvrtc
from glassrt.compiler.autotune.compiler import KernelCompiler
from glassrt.compiler.codegen.hardware import Hardware
from tests.compiler.templates.test_hopper import hopper_steps
from tests.support.hopper_models import linear
from tests.support.models import assert_matches, model, normal, oracle

RELU = model("(float[n,4] x) => (y) { y = Relu(x) }")
X = {"x": normal(3, 4)}


def kernels_of(engine):
    return engine._programs.general.plan.kernels


def test_hoppers_kernels_load_on_a_driver_for_cuda_12(mock_gpu):
    if obstacle := nvrtc.obstacle(None):
        pytest.skip(obstacle)
    mock_gpu(version=12040)
    options = {"shapes": {"x": (8192, 1024)}, "io_dtypes": {"x": "fp16"}, "opt_level": 0}
    engine = glassrt.build(linear(1024, 1024), "fp16", target="cuda", **options)
    assert hopper_steps(engine)
    assert {kernel.cubin[8] for kernel in kernels_of(engine)} == {7}  # CUDA 12's ELF


@pytest.mark.filterwarnings("ignore:.*rebuilding it")
def test_an_engine_built_with_cuda_13_runs_on_a_driver_for_cuda_12(mock_gpu):
    saved = glassrt.build(RELU, target="sm_90").serialize()
    mock_gpu(version=12080)
    assert_matches(glassrt.load(saved, "cuda").run(X), oracle(RELU)(X))


def test_the_cache_tells_assemblers_apart(tmp_path, monkeypatch):
    (kernel, *_) = kernels_of(glassrt.build(RELU, target="sm_80"))

    def key():
        return KernelCompiler(Hardware.typical(80), tmp_path).key(kernel)

    keys = {key(), key()}
    for version in "12.4.99", "12.4.131":
        (path := tmp_path / version).write_text(f"#!/bin/sh\necho release 12.4, V{version}\n")
        path.chmod(0o755)
        monkeypatch.setenv("TRITON_PTXAS_PATH", str(path))
        assert str(assemblers.installed()[0]) == f"ptxas {version}"
        keys.add(key())
    assert len(keys) == 3
