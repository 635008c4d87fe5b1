"""TensorRT's calibration caches have no checksum."""

import warnings

import numpy as np
import pytest

import glassrt
from tests.support.models import model, normal, relative_error

X, W, V = normal(8, 32), normal(32, 32, seed=1) / 6, normal(32, 32, seed=2) / 6
EXPECTED = np.maximum(X @ W, 0) @ V
HEADER = "TRT-8601-EntropyCalibration2\n"


def error_with(data, folder, hidden="h"):
    text = "(float[8, 32] x) => (y) { a = MatMul (x, w)  h = Relu (a)  y = MatMul (h, v) }"
    proto = model(text, w=W, v=V)
    proto.graph.node[1].output[0] = proto.graph.node[2].input[0] = hidden
    (folder / "cache").write_bytes(data)
    engine = glassrt.build(proto, "int8", target="cpu", calibration_cache=folder / "cache")
    return relative_error(engine.run({"x": X})["y"], EXPECTED)


@pytest.mark.parametrize("hidden", ["h", "123", "x:0"])
def test_a_cut_is_refused_inside_a_line_and_announced_between_lines(hidden, tmp_path):
    whole = f"{HEADER}x: 3d010a14\n{hidden}: 3d010a14\n"
    between = whole.rindex(hidden + ": ")
    for length in range(len(whole) - 1):
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            if length in (between - 1, between):
                assert error_with(whole[:length].encode(), tmp_path, hidden) < 0.03
                assert "no range for 1 of the layers" in str(notices[0].message)
            else:
                with pytest.raises(glassrt.BuildError, match="damaged"):
                    error_with(whole[:length].encode(), tmp_path, hidden)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("newline", "end"), [("\n", ""), ("\r\n", "\r\n"), ("\r\n", "")])
def test_whole_caches_in_other_spellings(encoding, newline, end, tmp_path):
    text = f"{HEADER}unused: 0\nx: 3D010A14\n\nh: 3d010a14".replace("\n", newline) + end
    assert 1e-3 < error_with(text.encode(encoding), tmp_path) < 0.03


def test_a_cache_in_utf_16_is_refused_with_the_cause(tmp_path):
    with pytest.raises(glassrt.BuildError, match="UTF-16 does; save it as UTF-8"):
        error_with(f"{HEADER}x: 3d010a14\nh: 3d010a14\n".encode("utf-16"), tmp_path)
