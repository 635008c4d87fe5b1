"""Arrays on the engine's GPU, while the thread works on another."""

import numpy as np
import pytest

import glassrt
from tests.runtime.test_dlpack import RELU, VALUES
from tests.support.gpu_arrays import gpu_copy

cu = pytest.importorskip("cuda.bindings.driver")


class Strict:
    """Exports only from the current GPU."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        if int(cu.cuCtxGetDevice()[1]) != 0:
            raise BufferError("another GPU is current")
        return self._array.__dlpack__(**keywords)


def test_they_are_accepted_and_the_other_gpu_stays_current(mock_gpu, monkeypatch):
    card = mock_gpu()
    engine, x = glassrt.build(RELU, target="cuda", opt_level=0), Strict(gpu_copy(VALUES))
    other = int(card.cuCtxCreate(None, 0, 0))
    monkeypatch.setattr(card, "cuCtxGetDevice", lambda: int(card._contexts[-1] == other))
    np.testing.assert_array_equal(engine.run({"x": x})["y"].numpy(), np.maximum(VALUES, 0))
    assert card._contexts == [other]
