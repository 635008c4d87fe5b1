"""Saving and loading engines, and building them from unusual places."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.container import engine_archive, engine_file
from tests.support.command_line import PRINT_HEAVY_IMPORTS, python
from tests.support.models import assert_matches, model, normal, oracle

DENSE = model(
    "(float[n, 20] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Tanh(h) }", w=normal(20, 4)
)
FEED = {"x": normal(3, 20)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def gpu_engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines") / "dense.engine"
    glassrt.build(DENSE, target="sm_90", opt_level=0).save(path)
    return path


def test_an_engine_runs_in_a_new_process_without_its_model(target):
    external = onnx.ModelProto.FromString(DENSE.SerializeToString())
    onnx.save(external, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    glassrt.build("m.onnx", target=target, opt_level=0).save("m.engine")
    for name in ("m.onnx", "m.data"):
        Path(name).unlink()
    np.savez("in.npz", **FEED)
    program = f"""if True:
        import glassrt, numpy
        engine = glassrt.load("m.engine", target="{target}", rebuild=False)
        numpy.savez("out.npz", **engine.run(dict(numpy.load("in.npz"))))
        {PRINT_HEAVY_IMPORTS}
    """
    done = python("-c", program)
    assert done.status == 0, done.err
    assert_matches(dict(np.load("out.npz")), oracle(DENSE)(FEED))
    if target == "cuda":
        assert done.out == "[]\n"


def test_an_engine_for_another_target_is_rebuilt_with_a_notice(gpu_engine):
    with pytest.warns(glassrt.GlassWarning, match="was built for sm_90; rebuilding it for cpu"):
        engine = glassrt.load(gpu_engine, target="cpu")
    assert_matches(engine.run(FEED), oracle(DENSE)(FEED))


def test_rebuilding_can_be_refused(gpu_engine):
    with pytest.raises(glassrt.EngineFileError, match=r"built for sm_90.*rebuild=True"):
        glassrt.load(gpu_engine, target="cpu", rebuild=False)


def test_describing_a_gpu_engine_imports_nothing_of_the_compiler(gpu_engine):
    program = f"""if True:
        import glassrt, sys
        description = glassrt.load(sys.argv[1], target="stored").describe()
        print(description["target"], len(description["steps"]))
        {PRINT_HEAVY_IMPORTS}
    """
    done = python("-c", program, gpu_engine)
    assert (done.out, done.err) == ("sm_90 1\n[]\n", "")


def test_saving_again_gives_the_same_engine(gpu_engine):
    engine = glassrt.load(gpu_engine, target="stored")
    engine.save("copy.engine")
    assert glassrt.load("copy.engine", target="stored").describe() == engine.describe()


def test_a_failed_save_leaves_the_old_file(gpu_engine):
    Path("m.engine").write_bytes(b"old")
    program = """if True:
        import glassrt, resource, sys
        engine = glassrt.load(sys.argv[1], target="stored")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        engine.save("m.engine")
    """
    assert "EngineFileError: cannot write m.engine" in python("-c", program, gpu_engine).err
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"m.engine": b"old"}


@pytest.mark.parametrize("source", ["script", "standard input"])
def test_building_needs_no_main_guard(source):
    onnx.save(DENSE, "m.onnx")
    program = """if True:
        import glassrt
        print("started")
        glassrt.build("m.onnx", target="sm_90", cache_dir="empty").save("m.engine")
    """
    Path("script.py").write_text(program)
    done = python("script.py") if source == "script" else python("-", stdin=program)
    assert (done.status, done.out) == (0, "started\n"), done.err
    assert glassrt.load("m.engine", target="stored").describe()["kernels"]


def test_an_engine_of_file_format_1_still_runs():
    """The file stands for those that users have: when this fails, mend the loader, not the file.

    It is relu(x @ w + b) in FP32, built for sm_90, for 1 to 8 rows.
    """
    w = np.arange(80, dtype=np.float32).reshape(20, 4) / 40 - 1
    b = np.float32([-1, 0, 1, 2])
    with pytest.warns(glassrt.GlassWarning, match="rebuilding it for cpu"):
        engine = glassrt.load(
            Path(__file__).parents[1] / "engines" / "format-1.engine", target="cpu"
        )
    assert_matches(engine.run(FEED), {"y": np.maximum(FEED["x"] @ w + b, 0)})
    with pytest.raises(glassrt.InputError, match="profile"):
        engine.run({"x": normal(9, 20)})


def test_bytes_and_metadata_make_the_round_trip():
    engine = glassrt.build(model("(float[2] x) => (y) { y = Neg(x) }"), target="cpu")
    engine.metadata["labels"] = ["café", 2]
    loaded = glassrt.load(engine.serialize(), "cpu")
    assert loaded.metadata == {"labels": ["café", 2]}
    assert loaded.run({"x": [1, -2]})["y"].tolist() == [-1, 2]
    with pytest.raises(glassrt.EngineFileError, match="truncated"):
        glassrt.load(engine.serialize()[:-30], "cpu")


def test_many_shards_are_read_side_by_side(monkeypatch, tmp_path):
    monkeypatch.setattr(engine_archive, "_SHARD_BYTES", 1)
    weights = {f"w{number}": normal(20_000, seed=number) for number in range(300)}
    proto = model(f"(float[20000] x) => (y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    glassrt.build(proto, target="cpu").save(tmp_path / "e")
    for _ in range(5):
        stored = engine_file.read(tmp_path / "e").source.weights
        assert all(np.array_equal(stored[name], array) for name, array in weights.items())
