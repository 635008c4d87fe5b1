"""Small models of kinds that other engines got wrong. See cases/README.md."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt

CASES = sorted(path.parent for path in (Path(__file__).parent / "cases").glob("*/case.json"))


def tensors(folder, kind, specs):
    return {
        spec.name: onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{number}.pb"))
        for number, spec in enumerate(specs)
    }


def test_all_cases_are_found():
    assert len(CASES) >= 16


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_case(folder, target):
    case = json.loads((folder / "case.json").read_text())
    shapes = {name: (p["min"], p["opt"], p["max"]) for name, p in (case["profile"] or {}).items()}
    engine = glassrt.build(
        folder / "model.onnx", case["precision"], shapes=shapes, target=target, opt_level=0
    )
    data_sets = sorted(folder.glob("test_data_set_*"))
    assert data_sets
    for data in data_sets:
        got = engine.run(tensors(data, "input", engine.inputs))
        assert len(got) == len(list(data.glob("output_*.pb")))
        for name, expected in tensors(data, "output", engine.outputs).items():
            where = f"{data.name}, {name}"
            assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape), where
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(
                    got[name], expected, case["rtol"], case["atol"], True, where
                )
            else:
                np.testing.assert_array_equal(got[name], expected, where)
