"""Weights are mapped and never held, and nothing that happens to the user's files reaches them.

The limits are scaled down, so that a few megabytes take the paths that gigabytes do.
"""

import errno
import gc
import io
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import glassrt
from glassrt.compiler.frontend import model_file, parsing
from glassrt.compiler.frontend.model_file import read_model
from glassrt.container import engine_archive, engine_file
from glassrt.support import files, progress, scratch, slabs
from tests.support.marks import thorough
from tests.support.models import allocating_at_most, check, model, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*(rebuilding it|in FP32):glassrt.GlassWarning")


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    monkeypatch.setattr(scratch, "SMALLEST_MAPPED", 4096)
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 1 << 14)
    monkeypatch.setattr(slabs, "_MOST_THREADS", 2)
    monkeypatch.setattr(files, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(engine_archive, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(parsing, "_HEAD_BYTES", 1 << 16)
    monkeypatch.chdir(tmp_path)


def gated(width, dtype=np.float32, seed=0):
    """An embedding that the last layer shares, and two siblings."""
    text = """(int64[2] x) => (y) {
        e = Gather(table, x)  a = MatMul(e, u)  b = MatMul(e, v)  h = Mul(a, b)
        y = Gemm<transB=1>(h, table) }"""
    shapes = {"table": (2 * width, width), "u": (width, width), "v": (width, width)}
    weights = {
        name: (normal(*shape, seed=seed + n) / width**0.5).astype(dtype)
        for n, (name, shape) in enumerate(shapes.items())
    }
    return model(text, **weights), weights


FEED = {"x": np.int64([5, 1])}


def assert_computes(engine, weights, tolerance=1e-5):
    table, u, v = (x.astype(np.float64) for x in weights.values())
    expected = ((table[FEED["x"]] @ u) * (table[FEED["x"]] @ v)) @ table.T
    assert np.abs(engine.run(FEED)["y"] - expected).max() < tolerance * np.abs(expected).max()


def save(proto, external):
    Path("m.data").unlink(missing_ok=True)
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(copy, "m.onnx", save_as_external_data=external, location="m.data")


def mapped_files():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines if line.split()[1] == "rw-s"]


@pytest.mark.parametrize(
    ("target", "dtype", "external"),
    [
        ("sm_90", np.float32, False),
        ("cpu", np.float32, True),
        thorough("sm_90", np.float16, True),
        thorough("cpu", np.float16, False),
    ],
)
def test_building_saving_and_loading_hold_no_weight(target, dtype, external):
    proto, weights = gated(1024 if dtype == np.float32 else 1536, dtype)
    save(proto, external)
    glassrt.build("m.onnx", "fp16", target=target)  # for the imports, and the cache of kernels
    with allocating_at_most(weights["u"].nbytes // 2):
        glassrt.build("m.onnx", "fp16", target=target).save("m.engine")
        loaded = glassrt.load("m.engine", "cpu")
    assert os.path.getsize("m.engine") < 1.05 * proto.ByteSize()
    assert_computes(loaded, weights, 5e-3)


def test_uploading_holds_no_weight(mock_gpu):
    mock_gpu()
    proto, weights = gated(1024)
    glassrt.build(proto, "fp16", target="sm_90").save("m.engine")
    glassrt.load("m.engine", "cuda").close()
    with allocating_at_most(weights["u"].nbytes // 2):
        glassrt.load("m.engine", "cuda").close()


def test_slabs_reach_their_places_on_the_gpu(any_gpu):
    proto, weights = gated(160)
    glassrt.build(proto, "fp16", target="cuda", opt_level=0).save("m.engine")
    assert_computes(glassrt.load("m.engine", "cuda"), weights, 5e-3)


def test_eight_bit_layers_store_their_weights_once():
    proto = model("(float[2, 512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 1024))
    engine = glassrt.build(proto, "int8", target="sm_90", calibration="per-token")
    assert len(engine.serialize()) < 1.15 * proto.ByteSize()


def test_tensors_that_share_their_bytes_are_stored_once():
    w, other = normal(64, 64), normal(64, 64, seed=1)
    save(model("(float[2, 64] x) => (y) { h = MatMul(x, u)  y = MatMul(h, v) }", u=w, v=w), True)
    proto = onnx.load("m.onnx", load_external_data=False)
    first, second = proto.graph.initializer
    second.ClearField("external_data")
    second.external_data.extend(first.external_data)
    onnx.save(proto, "m.onnx")
    data = glassrt.build("m.onnx", target="cpu").serialize()
    assert data.count(w.tobytes()) == 1
    loaded = glassrt.load(data, "cpu")
    assert loaded.serialize() == data
    loaded.refit({"u": other})
    stored = glassrt.load(loaded.serialize(), "cpu").weights
    assert np.array_equal(stored["u"], other) and np.array_equal(stored["v"], w)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\xff" * os.path.getsize(path))


SPOILERS = [overwrite, lambda path: os.truncate(path, 0), os.unlink]


@pytest.mark.parametrize("spoil", SPOILERS, ids=["overwritten", "truncated", "deleted"])
@pytest.mark.parametrize("origin", ["m.onnx", "m.data", "m.engine"])
def test_an_engine_outlives_its_files(origin, spoil):
    proto, weights = gated(160)
    save(proto, external=origin == "m.data")
    engine = glassrt.build("m.onnx", target="cpu")
    if origin == "m.engine":
        engine.save(origin)
        engine = glassrt.load(origin, "cpu")
    spoil(origin)
    assert_computes(engine, weights)
    assert_computes(glassrt.load(engine.serialize(), "cpu"), weights)
    weights["v"] = normal(160, 160, seed=9)
    engine.refit({"v": weights["v"]})
    assert_computes(engine, weights)


@pytest.mark.parametrize("external", [False, True])
def test_exporting_to_the_same_path_and_refitting(external, target):
    (first, old), (second, new) = gated(48), gated(48, seed=7)
    save(first, external)
    engine = glassrt.build("m.onnx", target=target)
    kept = engine.weights
    save(second, external)
    assert_computes(engine, old)
    engine.refit("m.onnx")
    save(first, external)
    assert_computes(engine, new)
    assert all(np.array_equal(kept[name], old[name]) for name in old)


def test_widening_after_the_model_was_overwritten(target):
    text = "(float[2, 64] x) => (y) { h = MatMul(x, u)  r = Relu(h)  y = MatMul(r, v) }"
    u, v, x = normal(64, 64), normal(64, 64, seed=1), 1e4 * normal(2, 64)
    onnx.save(model(text, u=u, v=v), "m.onnx")
    engine = glassrt.build("m.onnx", "fp16", target=target)
    overwrite("m.onnx")
    found, expected = engine.run({"x": x})["y"], np.maximum(x @ u, 0) @ v
    assert engine.describe()["widened"]
    assert np.abs(found - expected).max() < 5e-3 * np.abs(expected).max()


def test_saving_onto_the_file_that_was_loaded():
    proto, weights = gated(160)
    glassrt.build(proto, target="cpu").save("m.engine")
    before, engine = Path("m.engine").read_bytes(), glassrt.load("m.engine", "cpu")
    for _ in range(2):
        engine.save("m.engine")
        assert Path("m.engine").read_bytes() == before
    assert_computes(engine, weights)


@pytest.mark.parametrize("spoil", SPOILERS[:2], ids=["overwritten", "truncated"])
@pytest.mark.parametrize("origin", ["m.onnx", "m.data"])
def test_a_model_that_changes_while_it_is_read(origin, spoil, monkeypatch):
    save(gated(160)[0], external=origin == "m.data")
    os.utime(origin, (0, 0))
    monkeypatch.setattr(model_file.progress, "advance", lambda _: spoil(origin))
    with pytest.raises(glassrt.ModelError, match="changed while it was being read"):
        read_model("m.onnx")


def test_mappings_have_no_name_and_no_descriptor_and_go_with_the_engine():
    gc.collect()
    before, descriptors = mapped_files(), len(os.listdir("/proc/self/fd"))
    engine = glassrt.build(gated(160)[0], "fp16", target="cpu")
    new = set(mapped_files()) - set(before)
    assert new and all(name.endswith("(deleted)") for name in new)
    assert len(os.listdir("/proc/self/fd")) == descriptors
    del engine
    gc.collect()
    assert mapped_files() == before


@pytest.mark.skipif(not scratch._is_in_memory(Path("/dev/shm")), reason="it needs a tmpfs")
def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    before, source = mapped_files(), read_model(gated(160)[0])
    (name,) = set(mapped_files()) - set(before)
    assert source.weights and not name.startswith("/dev/shm")


def no_room(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("cause", ["quota", "full", "missing"])
def test_with_no_disk_the_weights_are_held_with_a_notice(cause, monkeypatch):
    if cause == "quota":
        monkeypatch.setattr(os, "posix_fallocate", no_room)
    elif cause == "full":
        usage = shutil.disk_usage(".")._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    else:
        monkeypatch.setattr(scratch, "folders", lambda: [Path("nowhere")])
    proto, weights = gated(160)
    with pytest.warns(glassrt.GlassWarning, match="held in memory.*Set TMPDIR"):
        assert_computes(glassrt.build(proto, target="cpu"), weights)


def test_a_disk_that_fills_up_is_not_blamed_on_the_engine(monkeypatch):
    data = glassrt.build(gated(160)[0], target="cpu").serialize()
    monkeypatch.setattr(os, "pwrite", no_room)
    with pytest.raises(glassrt.GlassError, match=r"^cannot write the temporary file.*No space"):
        glassrt.load(data, "cpu")


@pytest.mark.parametrize("given", ["path", "bytes", "proto"])
def test_inline_weights_are_found_wherever_they_lie(given):
    arrays = {name: normal(40, 40, seed=n) for n, name in enumerate("abcde")}
    raw = {name: onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()}

    def constant(name):
        return helper.make_node("Constant", [], [name], value=raw[name])

    branch = helper.make_graph(
        [constant("b")], "t", [], [onnx.ValueInfoProto(name="b")], [raw["c"]]
    )
    nodes = [constant("a"), helper.make_node("If", ["x"], ["y"], then_branch=branch)]
    floats = helper.make_tensor("d", TensorProto.FLOAT, (40, 40), arrays["d"])
    doubles = helper.make_tensor("f", TensorProto.DOUBLE, (40, 40), arrays["d"])
    graph = helper.make_graph(nodes, "g", [], [onnx.ValueInfoProto(name="y")], [floats, doubles])
    function = helper.make_function("d", "F", [], ["e"], [constant("e")], [])
    proto = helper.make_model(graph, functions=[function], doc_string="x" * 5000)
    onnx.save(proto, "m.onnx")
    source = read_model(
        {"path": "m.onnx", "bytes": proto.SerializeToString(), "proto": proto}[given]
    )
    assert source.weights.keys() == {*arrays, "f"}
    assert all(
        np.array_equal(source.weights[n], x) for n, x in (arrays | {"f": arrays["d"]}).items()
    )
    assert source.graph == read_model(proto).graph
    assert model_file.proto_of(source).doc_string == proto.doc_string


@pytest.mark.parametrize("elements", [4, 1200])
def test_a_token_never_stands_in_for_data(elements):
    proto = model(f"(float[{elements}] x) => (y) {{ y = Add(x, w) }}", w=normal(elements))
    proto.graph.initializer[0].raw_data = bytes(5000)
    with pytest.raises(glassrt.ModelError, match='"w" does not fit'):
        glassrt.build(proto.SerializeToString(), target="cpu")


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "int2", "uint2"])
@pytest.mark.parametrize("shape", [(128, 256), (199, 101)])
def test_narrow_weights_stay_packed_in_the_engine_file(name, shape):
    bits, rng = 2 if "int2" in name else 4, np.random.default_rng(0)
    old, new = rng.integers(1 << bits, size=(2, *shape), dtype=np.uint8).view(
        getattr(ml_dtypes, name)
    )
    text = "(float[1] x) => (y) { c = Cast<to=1>(w)  t = Transpose(c)  y = Mul(x, t) }"
    engine = glassrt.build(model(text, 25, w=old), target="cpu")
    for weights in (old, new):
        data = engine.serialize()
        assert len(data) < weights.size * bits / 8 + 3000
        loaded = glassrt.load(data, "cpu")
        assert loaded.weights["w"].tobytes() == weights.tobytes()
        assert np.array_equal(loaded.run({"x": [1]})["y"], weights.astype(np.float32).T)
        engine.refit({"w": new})


def test_members_are_aligned_safetensors():
    arrays = {
        "a": np.arange(99, dtype=np.uint8),
        "b": normal(67),
        "c": normal(8, 16),
        "d": normal(65) > 0,
    }
    contents = engine_file.from_bytes(glassrt.build(gated(8)[0], target="cpu").serialize())
    contents.source.weights.clear()
    contents.source.weights.update(arrays)
    data = engine_file.to_bytes(contents)
    member = zipfile.ZipFile(io.BytesIO(data)).read("weights-0.safetensors")
    stored = safetensors.numpy.load(member)
    assert all(np.array_equal(stored[str(n)], x) for n, x in enumerate(arrays.values()))
    assert data.index(member) % 64 == data.index(arrays["c"].tobytes()) % 64 == 0
    assert data.index(arrays["b"].tobytes()) % 4 == 0


@pytest.mark.parametrize(
    "body",
    [
        "e = Tanh(w)  c = Transpose(e)",
        "m = ReduceMax(w, one)  s = Sub(w, m)  c = Transpose(s)",
        "m = ReduceMin(w)  s = Div(w, m)  c = Transpose(s)",
        "q = QuantizeLinear(w, step, zero)  t = Transpose(q)  c = Cast<to=1>(t)",
        "t = Transpose(w)  r = Reshape(t, other)  c = Transpose(r)",
        " ".join(f"w{i + 1} = Neg(w{i or ''})" for i in range(300)) + " c = Transpose(w300)",
    ],
    ids=["inexact", "by rows", "of all", "quantized", "scattered", "deep"],
)
def test_folding_in_slabs(body):
    others = {"one": [1], "other": [300, 250], "step": 0.02, "zero": np.int8(3)}
    proto = model(f"(float[1] x) => (y) {{ {body}  y = Mul(x, c) }}", w=normal(300, 250), **others)
    check(proto, {"x": np.float32([2])}, target="cpu")


def test_long_work_shows_progress(mock_gpu, monkeypatch, capsys):
    mock_gpu()
    monkeypatch.setattr(progress, "LEAST_BYTES_SHOWN", 1 << 16)
    for show in (True, False, None):
        glassrt.build(gated(160)[0], "fp16", opt_level=0, progress=show).save("m.engine")
        glassrt.load("m.engine", progress=show)
        drawn = capsys.readouterr().err
        for work in ("Reading", "Examining", "Uploading", "Saving", "Loading"):
            assert (f"{work} weights" in drawn) == bool(show)
