import pytest

from tests.plugins.support import EXAMPLES, compile_library


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """The deformable attention example, compiled with no CUDA toolkit."""
    source = (EXAMPLES / "deformable_attention.cu").read_text()
    return compile_library(source, tmp_path_factory.mktemp("library"), "cpu")


@pytest.fixture(autouse=True)
def reproducers_stay_in_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
