"""Philox 4x32 with 10 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""

from __future__ import annotations

import numpy as np

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW_HALF = np.uint64(0xFFFFFFFF)


def random_bits(key: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The first 64 of the 128 bits that a key gives for a counter in two halves. All are int64."""
    (k0, k1), (c0, c1), (c2, c3) = map(_halves, (key, low, high))
    for _ in range(10):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = (second >> 32) ^ c1 ^ k0, (first >> 32) ^ c3 ^ k1
        c1, c3 = second & _LOW_HALF, first & _LOW_HALF
        k0, k1 = (k0 + _KEY_STEPS[0]) & _LOW_HALF, (k1 + _KEY_STEPS[1]) & _LOW_HALF
    return np.asarray(c1 << 32 | c0).view(np.int64)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = np.asarray(x, np.int64).view(np.uint64)
    return bits & _LOW_HALF, bits >> 32
