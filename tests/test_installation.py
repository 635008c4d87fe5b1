"""GlassRT as users get it: from a wheel or a git URL, and outside the checkout."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from glassrt.demo import MODEL, held_out_digits
from tests.conftest import why_no_gpu
from tests.support import installing
from tests.support.command_line import ROOT
from tests.support.models import assert_matches, oracle

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="there is no git")

IMAGES = held_out_digits()[0]
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
DIGITS = oracle(onnx.load(MODEL))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    pytest.importorskip("setuptools", minversion="77")
    installing.commit_sources(folder := tmp_path_factory.mktemp("sources") / "glassrt")
    return folder


def clone(repository, folder):
    done = installing.run("git", "clone", repository, "clone", folder=folder)
    assert done.status == 0, done.err
    return folder / "clone"


def assert_the_demo_runs(environment, folder):
    report = environment.run("glassrt", "demo", "--json", folder=folder).json
    assert report["predictions"] == DIGITS({"image": IMAGES})["probabilities"].argmax(1).tolist()
    return report


def files_in(folder):
    return {path.relative_to(folder.parent) for path in folder.rglob("*") if path.is_file()}


# One test for each environment, so that parallel workers do not each make it again.
def test_a_wheel_runs_on_the_cpu_with_no_triton_and_no_cuda(repository, tmp_path):
    bare = installing.Environment(tmp_path / "mes modèles", without=["triton", "cuda-bindings"])
    bare.pip("wheel", clone(repository, tmp_path), "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {Path(name) for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    native = {"glassrt" / path for path in files_in(repository / "native")}
    assert packed == files_in(repository / "glassrt") | native

    bare.pip("install", wheel)
    assert assert_the_demo_runs(bare, tmp_path)["target"] == "cpu"

    health = bare.run("glassrt", "doctor", "--json", folder=tmp_path).json
    remedies = {library["name"]: library["install"] for library in health["optional"]}
    for name in ("triton", "cuda-bindings"):
        assert health["packages"][name] is None
        assert (f"pip install '{name}" if sys.platform == "linux" else "Linux") in remedies[name]
    assert remedies["httptools"] == "pip install 'glassrt[serve]'"
    assert remedies["ray"] == "pip install 'glassrt[ray]'"
    assert {check["name"]: check["status"] for check in health["checks"]} == {
        **dict.fromkeys(["GPU", "driver", "compile for a GPU"], "absent"),
        **dict.fromkeys(["cache", "run on the CPU"], "ok"),
    }

    np.save(tmp_path / "images.npy", IMAGES)
    done = bare.run("python", "-c", WITHOUT_A_GPU, ROOT / "tests" / "engines", folder=tmp_path)
    assert done.status == 0, done.err
    assert_matches(dict(np.load(tmp_path / "outputs.npz")), DIGITS({"image": IMAGES}))
    assert done.out.splitlines() == [
        str(bare.packages / "glassrt" / "__init__.py"),
        "cpu",
        "cuda: no GPU can be used without the cuda-bindings package",
        "sm_90: building for a GPU needs Triton: pip install triton",
        "emulator: the emulator needs Triton: pip install triton",
    ]


WITHOUT_A_GPU = """
import sys
import numpy as np
import glassrt, glassrt.backend, glassrt.plugins, glassrt.serving
from glassrt import trt
from glassrt.demo import MODEL

print(glassrt.__file__)
print(glassrt.load(sys.argv[1] + "/format-1.engine").target)

builder = trt.Builder(logger := trt.Logger())
network, config = builder.create_network(), builder.create_builder_config()
assert trt.OnnxParser(network, logger).parse_from_file(str(MODEL))
profile = builder.create_optimization_profile()
profile.set_shape("image", (1, 1, 8, 8), (1, 1, 8, 8), (200, 1, 8, 8))
config.add_optimization_profile(profile)
engine = glassrt.load(bytes(builder.build_serialized_network(network, config)))
feed = {"image": np.load("images.npy")}
np.savez("outputs.npz", **engine.run(feed))
assert glassrt.compare(engine, feed).passed

for target in ("cuda", "sm_90", "emulator"):
    try:
        glassrt.build(MODEL, target=target).run(feed)
    except glassrt.GlassError as error:
        print(f"{target}: {error}")
"""


def test_from_a_git_url_the_demo_and_the_readme_run(repository, tmp_path):
    installed = installing.Environment(tmp_path / "env")
    installed.pip("install", f"git+{repository.as_uri()}")
    report = assert_the_demo_runs(installed, tmp_path)
    assert report["target"] == ("cpu" if why_no_gpu() else "cuda")

    folder, ci = clone(repository, tmp_path), (ROOT / ".ci" / "run").read_text().splitlines()
    for language, text in BLOCKS:
        if text.startswith("make "):  # these would run this very test; CI runs them instead
            assert all(line.partition("#")[0].strip() in ci for line in text.splitlines())
            continue
        interpreter = ["sh", "-ec"] if language == "sh" else ["python", "-Pc"]
        done = installed.run(*interpreter, text, folder=folder)
        assert done.status == 0, text + done.err
    assert np.load(folder / "outputs.npz")["probabilities"].sum() == pytest.approx(1, abs=1e-2)
