"""Nothing that a user keeps is lost: not to a power cut, and not to a command's own output."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.command_line import glassrt_command, python
from tests.support.models import model, normal

MODEL = model("(float[2, 16] x) => (float[2, 16] y) { y = MatMul (x, w) }", w=normal(16, 16))
X = normal(2, 16)
DUMP = "y.output.2.16.fp32.raw"
BRIEFLY = "--duration=0 --warmUp=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    proto = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="w.npz", size_threshold=0)
    Path("samples").mkdir()
    for name in ("data.npz", "expected.npz", "samples/a.npz"):
        np.savez(name, x=X)
    np.save("x.npy", X)
    X.tofile(DUMP)
    Path("zeros").write_bytes(bytes(128))
    Path("plugin.py").write_text("from glassrt.plugins import Plugin\n")
    Path("kernel.cu").write_text("// a plugin's kernel\n")
    os.symlink("data.npz", "link.npz")
    os.symlink(".", "here")
    os.link("data.npz", "hard.npz")
    glassrt.build(MODEL, target="cpu").save("m.engine")


def command(line):
    return glassrt_command(*line.split(), "--target=cpu")


def contents():
    paths = [*Path().iterdir(), *Path("samples").iterdir()]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx -i data.npz -o data.npz",
        "run m.engine -i x=data.npz -o samples/../data.npz",
        "run m.engine -i ~/x.npy -o here/x.npy",
        "run m.engine -i data.npz -o link.npz",
        "run m.engine -i link.npz -o data.npz",
        "run m.engine -i data.npz -o hard.npz",
        "run m.onnx --random -o w.npz",
        "run m.onnx --random --samples samples -o samples/a.npz",
        "build m.onnx --samples ~/samples -o samples/a.npz",
        "build m.onnx --plugin plugin.py -o plugin.py",
        "build m.onnx --plugin plugin.py -o kernel.cu",
        "build m.onnx -o e --timing-cache new --calibration-cache ~/new --samples samples",
        "inspect m.engine -i data.npz --html data.npz",
        "inspect m.onnx --html w.npz",
        "bench m.onnx -i zeros --timing-cache zeros",
        "compare m.onnx --expect zeros --timing-cache zeros",
        "serve m.onnx --timing-cache w.npz",
        "exec --onnx=m.onnx --saveEngine=w.npz",
        "exec --onnx=m.onnx --timingCacheFile=w.npz",
        "exec --onnx=m.onnx --timingCacheFile=m.engine",
        "exec --onnx=m.onnx --saveEngine=new --exportTimes=here/new",
        "exec --loadEngine=m.engine --loadInputs=x:zeros --exportOutput=here/zeros",
        "exec --onnx=m.onnx --plugins=plugin.py --exportLayerInfo=plugin.py",
        f"exec --onnx=m.onnx --loadInputs=x:{DUMP} --dumpRawBindingsToFile {BRIEFLY}",
    ],
)
def test_no_command_writes_over_what_it_reads(line):
    before = contents()
    done = command(line)
    assert done.status == 1
    assert "would replace" in done.out + done.err or "would be overwritten" in done.out + done.err
    assert contents() == before


def test_an_input_may_come_from_its_own_dump():
    X.tofile("x.input.2.16.fp32.raw")
    flags = f"--loadInputs=x:x.input.2.16.fp32.raw --dumpRawBindingsToFile {BRIEFLY}"
    assert command(f"exec --loadEngine=m.engine {flags}").status == 0
    y = np.fromfile(DUMP, np.float32).reshape(2, 16)
    np.testing.assert_allclose(y, X @ normal(16, 16), atol=1e-5)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("build m.onnx -o e --timing-cache t --calibration-cache c --samples samples", 3),
        ("run m.engine -i data.npz -o out.npz", 1),
        ("inspect m.engine --html page.html --no-measure", 1),
        (f"exec --onnx=m.onnx --saveEngine=e --exportTimes=t {BRIEFLY}", 2),
    ],
)
def test_a_file_is_synced_before_its_rename_and_its_folder_after(line, count, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def syncing(descriptor):
        status = os.fstat(descriptor)
        events.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_size)
        fsync(descriptor)

    def renaming(old, new):
        events.append(("rename", os.path.getsize(old)))
        replace(old, new)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    assert command(line).status == 0
    assert len(events) == 3 * count
    assert events == [x for size in events[::3] for x in (size, ("rename", size), "folder")]


@pytest.mark.parametrize("mode", [0o444, 0o640, None])
def test_saving_goes_through_a_link(mode):
    engine, target = glassrt.build(MODEL, target="cpu"), Path("samples/v1.engine")
    if mode:
        target.write_bytes(b"old")
        target.chmod(mode)
    os.symlink(target, "current")
    engine.save("current")
    assert Path("current").readlink() == target
    assert target.read_bytes() == engine.serialize()
    assert mode in (None, stat.S_IMODE(target.stat().st_mode))


def test_a_loop_of_links_is_left_as_it_is():
    os.symlink("loop", "loop")
    with pytest.raises(glassrt.EngineFileError, match="cannot write loop"):
        glassrt.build(MODEL, target="cpu").save("loop")
    assert Path("loop").is_symlink()


def test_the_folder_of_a_killed_server_is_removed_by_the_next():
    script = """
import os, sys
from glassrt.serving.isolation import private_home
with private_home() as home:
    print(home, flush=True)
    if sys.argv[1] == "killed":
        os._exit(1)
"""
    left = Path(python("-c", script, "killed").out.strip())
    assert python("-c", script, "stopped").status == 0
    assert left.name and not left.exists()
