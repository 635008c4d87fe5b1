"""Patterns in the names of `shapes` and `--shape`."""

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.command_line import glassrt_command as cli
from tests.support.models import model, normal

JOINED = model(
    """(float[a, 2] x, float[b, 2] past_0, float[c, 2] past_1, float[d, 2] past_10) => (y) {
        y = Concat<axis = 0>(x, past_0, past_1, past_10) }"""
)


@pytest.mark.parametrize(
    ("shapes", "rows"),
    [
        ({"past_*": "3x2"}, [None, 3, 3, 3]),
        ({"past_?": "3x2"}, [None, 3, 3, None]),
        ({"past_1": "5x2", "*": "3x2"}, [3, 3, 5, 3]),
        ({"*": "3x2", "*0": "1x2:2x2:4x2"}, [3, 4, 3, 4]),
    ],
)
def test_a_whole_name_wins_and_then_the_last_pattern(shapes, rows):
    engine = glassrt.build(JOINED, shapes=shapes, target="cpu")
    for each in engine, glassrt.load(engine.serialize(), target="cpu"):
        assert [spec.high and spec.high[0] for spec in each.inputs] == rows


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(glassrt.BuildError, match=r'given for "present\*", but the inputs are'):
        glassrt.build(JOINED, shapes={"present*": "3x2"}, target="cpu")


@pytest.mark.parametrize("file", ["model.onnx", "model.engine"])
def test_patterns_give_shapes_to_random_inputs(file, tmp_path):
    onnx.save(JOINED, tmp_path / "model.onnx")
    glassrt.build(JOINED, target="cpu").save(tmp_path / "model.engine")
    np.save(tmp_path / "x.npy", normal(2, 2))
    flags = ["--target", "cpu", "--random", "--shape", "past*=3x2", "-i", f"x={tmp_path}/x.npy"]
    cli("run", tmp_path / file, *flags, "-o", tmp_path / "y.npy")
    assert np.load(tmp_path / "y.npy").shape == (11, 2)
