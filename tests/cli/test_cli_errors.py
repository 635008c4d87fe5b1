"""Each mistake gets one message that names it, and no traceback."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from tests.conftest import why_no_gpu
from tests.support.command_line import glassrt_command as cli
from tests.support.command_line import python
from tests.support.models import model, normal

CPU = ("--target", "cpu")
GOOD = model("(float[n, 20] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(20, 4))
UNSUPPORTED = model(
    "(float[2] x) => (float[2] y) { a = Frobnicate(x)  b = Relu(a)  y = com.microsoft.Twiddle(b) }"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(GOOD, "m.onnx")
    glassrt.build(GOOD, shapes={"x": "1x20:2x20:4x20"}, target="cpu").save("m.engine")


@pytest.mark.parametrize("command", ["build -o e", "run --random", "bench", "inspect"])
@pytest.mark.parametrize("file", ["gone.onnx", "gone.engine"])
def test_a_missing_file(command, file):
    error = cli(*command.split(), file, *CPU).error
    assert error == f"cannot read {file}: No such file or directory"


@pytest.mark.parametrize("file", ["m.onnx", "m.engine"])
@pytest.mark.parametrize("share", [0, 0.002, 0.1, 0.5, 0.99])
def test_a_truncated_file(file, share):
    whole = Path(file).read_bytes()
    Path(file).write_bytes(whole[: int(share * len(whole))])
    error = cli("run", file, "--random", *CPU).error
    assert error.startswith((f"{file} is truncated", f"{file} is not a GlassRT engine"))


def test_a_damaged_weight_in_an_engine():
    whole, weight = Path("m.engine").read_bytes(), normal(20, 4).tobytes()
    assert weight in whole
    Path("m.engine").write_bytes(whole.replace(weight, weight[::-1]))
    assert "damaged" in cli("run", "m.engine", "--random", *CPU).error


def test_a_file_of_another_kind():
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in cli("bench", "pointer.onnx", *CPU).error
    assert "not an ONNX model" in cli("build", "m.engine", "-o", "e", *CPU).error


def test_all_unsupported_operators_are_listed_and_the_old_engine_stays():
    onnx.save(UNSUPPORTED, "bad.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = python("-m", "glassrt", "build", "bad.onnx", "-o", "m.engine", *CPU)
    assert "Frobnicate" in done.error
    assert "Twiddle" in done.error
    assert "Traceback" not in done.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("destination", "words"),
    [("m.onnx", "would replace"), (".", "is a folder"), ("no/e", "there is no folder no")],
)
def test_a_destination_that_cannot_be_written(destination, words):
    assert words in cli("build", "m.onnx", "-o", destination, *CPU).error
    assert onnx.load("m.onnx") == GOOD


@pytest.mark.parametrize("file", ["m.onnx", "m.engine"])
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, 'missing input "x"; pass --input NAME=FILE, or --random'),
        ({"z": normal(2, 20)}, "unknown input \"z\"; the model's inputs are ['x']"),
        ({"x": np.ones((2, 20), np.int64)}, 'input "x" is int64, but the model takes float32'),
        ({"x": normal(2, 21)}, 'input "x" has shape [2, 21]'),
        ({"x": normal(20)}, 'input "x" has shape [20]'),
    ],
)
def test_a_wrong_input(file, arrays, words):
    np.savez("in.npz", **arrays)
    inputs = ("-i", "in.npz") if arrays else ()
    assert words in cli("run", file, *inputs, "-o", "out.npz", *CPU).error
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("file", ["m.onnx", "m.engine"])
def test_a_shape_flag_that_fits_neither_the_model_nor_the_array(file):
    assert '"z"' in cli("bench", file, "--shape", "z=2x20", *CPU).error
    np.save("in.npy", normal(3, 20))
    error = cli("run", file, "-i", "in.npy", "--shape", "x=2x20", *CPU).error
    assert "--shape says [2, 20]" in error


def test_a_shape_outside_the_profile():
    error = cli("bench", "m.engine", "--shape", "x=5x20", *CPU).error
    assert "[5, 20], outside the engine's profile ([1, 20] to [4, 20])" in error


class CreatesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_pickles_are_never_loaded():
    objects = np.array([CreatesAFile()])
    np.save("in.npy", objects)
    np.savez("in.npz", x=objects)
    for file in ("in.npy", "in.npz"):
        assert "pickled objects" in cli("run", "m.engine", "-i", file, *CPU).error
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("file", ["in.npy", "in.npz"])
@pytest.mark.parametrize("length", [0, 7, 40, 150])
def test_a_truncated_input_file(file, length):
    np.save("in.npy", normal(2, 20))
    np.savez("in.npz", x=normal(2, 20))
    Path(file).write_bytes(Path(file).read_bytes()[:length])
    assert cli("run", "m.engine", "-i", f"x={file}", *CPU).error.startswith(f"{file} is ")


def test_a_missing_input_file():
    assert "cannot read gone.npy" in cli("run", "m.engine", "-i", "x=gone.npy", *CPU).error


def test_a_random_input_of_unknown_rank_needs_a_shape():
    onnx.save(model("(float[] x) => (float[] y) { y = Relu(x) }"), "any.onnx")
    assert 'rank of "x"; pass --shape' in cli("bench", "any.onnx", *CPU).error
    assert "[2, 3]" in cli("run", "any.onnx", "--random", "--shape", "x=2x3", *CPU).out


def test_an_unknown_step():
    assert "the engine has 1 step" in cli("inspect", "m.engine", "--step", 2).error


def test_cuda_never_falls_back_to_the_cpu():
    device = 0 if why_no_gpu() else 99
    error = cli("bench", "m.onnx", "--target", "cuda", "--device", device).error
    assert "GPU" in error or "NVIDIA" in error


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("build m.onnx", "--output"),
        ("build m.onnx -o e --precision fp17", "fp17"),
        ("build m.onnx -o e --target tpu", "tpu"),
        ("build m.onnx -o e --opt-level 6", "--opt-level"),
        ("build m.onnx -o e --shape 1x20", "NAME=1x3x8x8"),
        ("build m.onnx -o e --shape x=1x[/b]", "1x[/b]"),
        ("build m.onnx -o e --shape x=1x20:4x20", "one shape or three"),
        ("build m.onnx -o e --shape x=4x20:2x20:1x20", "grow from low to high"),
        ("build m.onnx -o e --shape x=1x20 --shape x=2x20", "given twice"),
        ("build m.onnx -o e --io-dtype x=int3", "int3"),
        ("run m.engine --random -o out.txt", ".npz or .npy"),
        ("run m.engine --random --precision fp16", "fixed when the engine was built"),
        ("bench m.engine --opt-level 0", "fixed when the engine was built"),
        ("bench m.engine --runs 0", "--runs"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_usage_errors_exit_with_2(command, words):
    done = cli(*command.split())
    assert (done.status, done.out) == (2, "")
    assert words in done.err


@pytest.mark.parametrize("flag", ["--timing-cache", "--calibration-cache", "--samples"])
def test_an_engine_never_takes_the_place_of_another_flags_file(flag):
    assert "would replace" in cli("build", "m.onnx", "-o", "e", flag, Path("e").absolute()).error
    assert not Path("e").exists()


def test_a_timing_cache_that_cannot_be_written_is_found_before_the_build():
    assert "no folder" in cli("build", "m.onnx", "-o", "e", "--timing-cache", "gone/t", *CPU).error
    assert not Path("e").exists()


def test_compare_writes_its_timing_cache():
    assert cli("compare", "m.onnx", "--timing-cache", "t", *CPU).status == 0
    assert Path("t").read_bytes().startswith(b"GlassRT timings 1\n")


@pytest.mark.parametrize("file", ["m.onnx", "m.engine"])
def test_a_file_from_a_pipe(file):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as pipe:
        pipe.write(Path(file).read_bytes())
        assert "it is a pipe" in cli("run", f"/dev/fd/{reading}", "--random", *CPU).error


@pytest.mark.parametrize("rows", [10**17, 10**30])
def test_an_input_file_that_lies_about_its_size(rows):
    with open("x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 20)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "x.npy" in cli("run", "m.engine", "-i", "x.npy", *CPU).error


def test_a_zip_of_other_files_is_no_input_file():
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x", "text")
    assert 'its "x" is not an array' in cli("run", "m.engine", "-i", "x.npz", *CPU).error


def test_a_damaged_input_file_of_another_compression():
    np.save("x.npy", normal(2, 20))
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.write("x.npy")
    data = bytearray(Path("x.npz").read_bytes())
    data[44:60] = b"\xff" * 16
    Path("x.npz").write_bytes(data)
    assert "x.npz is truncated" in cli("run", "m.engine", "-i", "x.npz", *CPU).error


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_report_that_does_not_fit_the_disk(unbuffered):
    program = """if True:
        import os, glassrt.cli
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
        glassrt.cli.main(["--version"])"""
    done = python("-c", program, PYTHONUNBUFFERED=unbuffered)
    assert done.error == "cannot write the report: No space left on device"


def test_an_engine_does_not_replace_the_models_external_data(tmp_path):
    proto = model("(float[2,40] x) => (y) { y = MatMul(x, w) }", w=normal(40, 40))
    path, data = tmp_path / "model.onnx", tmp_path / "model.bin"
    onnx.save(proto, path, save_as_external_data=True, location=data.name)
    before = data.read_bytes()
    assert "being read" in cli("build", path, "-o", data, *CPU).error
    assert data.read_bytes() == before
