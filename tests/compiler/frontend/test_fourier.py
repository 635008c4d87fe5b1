"""DFT and STFT against NumPy's FFT."""

import numpy as np
import pytest

import glassrt
from tests.support.models import relative_error
from tests.support.single_node import at_run_time, node_model

SIZES = [{"b": 2, "n": 37}, {"b": 1, "n": 20}]


def as_complex(x):
    return x[..., 0].astype(np.complex128) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_parts(x):
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x[..., None]


def check(op, operands, expected, target, **settings):
    proto, feeds = node_model(op, operands, SIZES, **settings)
    engine = glassrt.build(proto, target=target, opt_level=0)
    for feed in feeds:
        got, wanted = engine.run(feed)["y"], as_parts(expected(as_complex(feed["x0"])))
        assert got.shape == wanted.shape
        assert relative_error(got, wanted) < 1e-5


@pytest.mark.parametrize("length", [None, 16, 45, 1200])
@pytest.mark.parametrize(
    ("parts", "settings", "function"),
    [
        (2, {}, np.fft.fft),
        (2, {"inverse": 1}, np.fft.ifft),
        (1, {"onesided": 1}, lambda x, n, axis: np.fft.rfft(x.real, n, axis)),
        (2, {"inverse": 1, "onesided": 1}, np.fft.irfft),
    ],
)
def test_dft(parts, settings, function, length, target):
    operands = [f"b n 2 {parts}", length and np.int64(length), np.int64(1)]
    check("DFT", operands, lambda x: function(x, length, 1), target, **settings)


def spectrogram(x, window, step):
    frames = np.lib.stride_tricks.sliding_window_view(x.real, len(window), 1)[:, ::step]
    return np.fft.rfft(frames * window)


@pytest.mark.parametrize("late", [False, True])
def test_stft(late, target):
    window, step = np.float32(np.hanning(12)), np.array(5)
    operands = ["b n 1", *(at_run_time(x) if late else x for x in (step, window))]
    check("STFT", operands, lambda x: spectrogram(x, window, 5), target)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_lower_precisions_keep_quiet_bins_beside_loud_ones(precision, target):
    time = np.arange(256) * (2 * np.pi / 64)
    signal = np.float32(30000 * np.sin(5 * time) + np.sin(20 * time))[None, :, None]
    proto, _ = node_model("STFT", ["b n 1", np.int64(32), None, np.int64(64)], SIZES)
    got = glassrt.build(proto, precision, target=target, opt_level=0).run({"x0": signal})["y"]
    expected = as_parts(spectrogram(as_complex(signal), np.ones(64), 32))
    assert abs(got - expected).max() < 1  # the quiet tone's bin is 32
