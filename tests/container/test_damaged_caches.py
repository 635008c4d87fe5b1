"""Timing caches, cache entries and calibration caches that were cut short or changed."""

import json
import random
from pathlib import Path

import onnx
import pytest

import glassrt
from glassrt.compiler.autotune.cache import Cache
from glassrt.compiler.calibration import measurements
from glassrt.compiler.frontend.model_file import read_model
from glassrt.support.files import default_folder, sealed
from tests.support.command_line import glassrt_command as cli
from tests.support.models import model, normal

DENSE = model("(float[n, 20] x) => (y) { y = MatMul(x, w) }", w=normal(20, 4))
MAGIC = b"GlassRT timings 1\n"
TRIAL = {"point": "opt", "tactic": "a", "microseconds": 1.5, "failure": None}
TIMINGS = MAGIC + sealed(json.dumps({"key": [TRIAL]}).encode())
NONSENSE = [b"[", b"\xff", b"[" * 100_000]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def damaged_copies(data):
    """Cut at each byte, and with a bit of each byte flipped."""
    rng = random.Random(0)
    for position, byte in enumerate(data):
        yield data[:position] or b"\0"
        yield data[:position] + bytes([byte ^ 1 << rng.randrange(8)]) + data[position + 1 :]


def test_a_damaged_timing_cache_is_empty_with_a_warning():
    assert len(glassrt.TimingCache(TIMINGS)) == 1
    wrong = [[], {"key": 1}, {"key": [{}]}, {"key": [TRIAL | {"microseconds": "fast"}]}]
    wrong.append({"key": [TRIAL | {"unknown": 1}]})
    texts = [*NONSENSE, *(json.dumps(entries).encode() for entries in wrong)]
    for data in [*damaged_copies(TIMINGS), *(MAGIC + sealed(text) for text in texts)]:
        with pytest.warns(glassrt.GlassWarning, match="damaged"):
            assert len(glassrt.TimingCache(data)) == 0


@pytest.mark.parametrize("data", [TIMINGS[:-9], TIMINGS[:3], b"F" + TIMINGS[1:], bytes(99)])
def test_the_command_line_makes_a_damaged_timing_cache_again(data):
    onnx.save(DENSE, "m.onnx")
    Path("timings").write_bytes(data)
    done = cli("build", "m.onnx", "-o", "e", "--target", "cpu", "--timing-cache", "timings")
    assert done.status == 0 and "timing cache is damaged" in done.err
    assert Path("timings").read_bytes() == glassrt.TimingCache().serialize()


def test_a_damaged_cache_entry_is_a_miss_with_a_warning():
    Cache(Path(), "timings").put("key", [TRIAL])
    (path,) = Path().rglob("*.json")
    for data in [*damaged_copies(path.read_bytes()), *map(sealed, NONSENSE)]:
        path.write_bytes(data)
        with pytest.warns(glassrt.GlassWarning, match="damaged"):
            assert Cache(Path(), "timings").get("key") is None


@pytest.fixture
def ranges():
    glassrt.build(DENSE, "int8", target="cpu", samples=normal(5, 20), calibration_cache="ranges")
    return Path("ranges")


def test_a_damaged_calibration_cache_never_gives_other_ranges(ranges):
    source, whole = read_model(DENSE), ranges.read_bytes()
    expected, refused = measurements.read_file(ranges, source), 0
    for data in [*damaged_copies(whole), *NONSENSE]:
        ranges.write_bytes(data)
        try:
            assert measurements.read_file(ranges, source) == expected
        except glassrt.BuildError as error:
            refused += "damaged" in str(error)
    assert refused > 1.9 * len(whole)


def test_a_calibration_cache_with_no_checksum_is_taken_as_it_is(ranges):
    fields = json.loads(ranges.read_text()) | {"reaches": {"y": 2}}
    ranges.write_text(json.dumps(fields))
    with pytest.raises(glassrt.BuildError, match='delete "checksum"'):
        glassrt.build(DENSE, "int8", target="cpu", calibration_cache=ranges)
    del fields["checksum"]
    ranges.write_text(json.dumps(fields))
    assert measurements.read_file(ranges, read_model(DENSE)).reaches == {"y": 2}


def test_a_tilde_in_the_cache_folder_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GLASSRT_CACHE_DIR", "~/chosen")
    assert default_folder() == tmp_path / "home/chosen"
    Cache(Path("~/given"), "kernels").put("key", [1])
    assert (tmp_path / "home/given/v1/kernels/key.json").is_file()
