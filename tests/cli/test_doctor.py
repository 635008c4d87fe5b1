"""What `glassrt doctor` says of machines other than this one."""

import re
import tomllib

import pytest

from glassrt.cli import doctor, libraries
from tests.support.command_line import ROOT
from tests.support.command_line import glassrt_command as cli

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def checks_of(report):
    return {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}


@pytest.fixture
def driver(monkeypatch):
    """The driver's module. Nothing is built or run."""
    monkeypatch.setattr(doctor, "_try_running", lambda target, device: target)
    return pytest.importorskip("glassrt.runtime.cuda.driver")


def with_gpu(monkeypatch, driver, name, architecture):
    gpu = type("Gpu", (), {"name": name, "architecture": architecture, "memory_bytes": 16 << 30})
    gpu.driver = 13000
    monkeypatch.setattr(driver, "gpu_properties", lambda number: gpu)
    monkeypatch.setattr(driver.cu, "cuDriverGetVersion", lambda: (0, gpu.driver))


def test_the_gpu_and_its_driver_are_described(monkeypatch, driver, tmp_path):
    with_gpu(monkeypatch, driver, "NVIDIA H100", 90)
    (release := tmp_path / "version").write_text("580.65.06\n")
    monkeypatch.setattr(doctor, "_DRIVER_RELEASE", release)
    checks = checks_of(cli("doctor", "--json").json)
    assert checks["GPU"] == ("ok", "NVIDIA H100, sm_90, 16.0 GiB")
    assert checks["driver"] == ("ok", "580.65.06, for CUDA 13.0")
    assert checks["run on the GPU"] == ("ok", "cuda")


def test_a_triton_that_is_too_old_is_named_with_its_remedy(monkeypatch, driver):
    with_gpu(monkeypatch, driver, "Tesla P100", 60)
    real = libraries.version_of
    monkeypatch.setattr(libraries, "version_of", lambda x: "3.4.0" if x == "triton" else real(x))
    checks = checks_of(cli("doctor", "--json").json)
    assert (checks["GPU"][0], checks["driver"][0]) == ("absent", "ok")
    assert checks["compile for a GPU"][1] == "Triton 3.4.0 is too old: pip install 'triton>=3.6'"


def test_the_doctor_knows_every_dependency():
    wanted = [entry.partition(";")[0] for entry in PROJECT["dependencies"]]
    names = {re.match(r"[\w-]+", entry)[0] for entry in wanted}
    optional = {"triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nlohmann-json"}
    assert names == {*libraries.REQUIRED, *optional}
    assert "triton>={}.{}".format(*libraries.OLDEST_TRITON) in wanted
