"""An argument of a wrong type gets a GlassError that names it."""

import inspect

import numpy as np
import pytest

import glassrt
from tests.support.models import model, normal

MODEL = model("(float[2, 16] x) => (y) { y = MatMul (x, w) }", w=normal(16, 16))
FEED = {"x": normal(2, 16)}
ODD = [
    None,
    3,
    1.5,
    1j,
    "?",
    "\0",
    b"?",
    [],
    [3],
    [None],
    {3},
    {3: 3},
    {"x": None},
    {"x": [[3], 3]},
]
ODD += [object(), list, np.array(3), np.ones(3), {"x": np.array(3)}, {"x": [np.array(3)]}]


def calls():
    engine = glassrt.build(MODEL, target="cpu")
    build = {"model": MODEL, "precision": "int8", "target": "cpu", "samples": [FEED]}
    return {
        "build": (glassrt.build, build),
        "load": (glassrt.load, {"path": engine.serialize(), "target": "cpu"}),
        "compare": (glassrt.compare, {"engine": engine, "inputs": FEED}),
        "refit": (engine.refit, {"weights": {}}),
        "save": (engine.save, {}),
        "context": (engine.context, {}),
        "TimingCache": (glassrt.TimingCache, {}),
    }


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize("function", calls())
def test_only_our_errors_come_out(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call, good = calls()[function]
    escaped = []
    for name in inspect.signature(call).parameters:
        with pytest.raises(glassrt.GlassError, match=name.rstrip("s")):
            call(**good | {name: object()})
        for odd in ODD:
            try:
                call(**good | {name: odd})
            except glassrt.GlassError:
                pass
            except Exception as error:
                escaped.append(f"{name}={odd!r}: {error!r}")
    assert not escaped, "\n".join(escaped)
