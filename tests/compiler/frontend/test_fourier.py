"""DFT and STFT against NumPy's FFT."""

import numpy as np
import pytest

import glassrt
from tests.support.models import model, normal, oracle, relative_error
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


def test_an_exported_phase_of_a_real_bin_is_that_of_atan2(target):
    proto = model(
        """(float[3,20,1] x) => (y) { bins = STFT(x, length, , length)
        re = Gather<axis=3>(bins, first)  im = Gather<axis=3>(bins, second)
        ratio = Div(im, re)  angle = Atan(ratio)  above = Add(angle, pi)  below = Sub(angle, pi)
        up = Greater(im, zero)  turned = Where(up, above, below)
        left = Less(re, zero)  y = Where(left, turned, angle) }""",
        length=20,
        first=0,
        second=1,
        zero=0.0,
        pi=np.pi,
    )
    x = normal(3, 20, 1)
    x[1], x[2] = -x[0], 0  # so that each real bin is negative once
    y = glassrt.build(proto, target=target, opt_level=0).run({"x": x})["y"][:, 0]
    np.testing.assert_allclose(y[:2], np.angle(np.fft.rfft(x[:2, :, 0]) + 0), atol=1e-5)
    assert np.isfinite(y[2]).all()


def test_at_a_power_of_two_the_first_bin_is_exactly_real_as_in_onnx_runtime(target):
    proto = model("(float[3,16,1] x) => (y) { y = STFT(x, length, , length) }", length=16)
    feed = {"x": normal(3, 16, 1)}
    y = glassrt.build(proto, target=target, opt_level=0).run(feed)["y"]
    np.testing.assert_array_equal(y[:, :, 0, 1], oracle(proto)(feed)["y"][:, :, 0, 1])
