"""Collects an activation's magnitudes, and picks where to clip them."""

from __future__ import annotations

import math

import numpy as np

from glassrt.compiler.calibration.simulation import finite_peak

METHODS = ("max", "percentile", "entropy")
_BINS = 4096
_PERCENTILE = 99.99
_LEVELS = 128


class Histogram:
    """Its range is a power of two, so that growing it merges whole bins."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._top = 0.0
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, array: np.ndarray) -> None:
        self.peak = max(self.peak, finite_peak(array))
        if self.peak == 0:
            return
        top = 2.0 ** math.frexp(self.peak)[1]
        if 0 < self._top < top:
            merged = self._counts.reshape(-1, min(_BINS, int(top / self._top))).sum(1)
            self._counts = np.pad(merged, (0, _BINS - len(merged)))
        self._top = top
        # Zeros are exact at any scale, and after a ReLU would drown the rest.
        magnitudes = np.abs(array[(array != 0) & np.isfinite(array)], dtype=np.float64)
        self._counts += np.bincount((magnitudes * (_BINS / top)).astype(np.int32), minlength=_BINS)

    def reach(self, method: str) -> float:
        if method == "max" or self.peak == 0:
            return self.peak
        bins = self._percentile_bins() if method == "percentile" else self._entropy_bins()
        return min(self.peak, bins * self._top / _BINS)

    def _percentile_bins(self) -> int:
        running = np.cumsum(self._counts)
        return int(np.searchsorted(running, running[-1] * _PERCENTILE / 100)) + 1

    def _entropy_bins(self) -> int:
        """The clip that leaves the distribution most like itself once it has only 128 levels."""
        used = int(np.flatnonzero(self._counts)[-1]) + 1
        # Divergence alone can favour clipping a large share, when a few values are very common.
        least = int(np.searchsorted(np.cumsum(self._counts), 0.99 * self._counts.sum())) + 1
        choices = [*range(max(least, _LEVELS), used, 16), used]
        return min(choices, key=self._divergence)

    def _divergence(self, bins: int) -> float:
        kept = self._counts[:bins].astype(np.float64)
        clipped = kept.copy()
        clipped[-1] += self._counts[bins:].sum()
        level, present = np.arange(bins) * _LEVELS // bins, clipped > 0
        shares = np.bincount(level, kept) / np.maximum(np.bincount(level, present), 1)
        p, q = clipped[present], np.maximum(shares[level][present], 1e-4)
        p, q = p / p.sum(), q / q.sum()
        return float(np.sum(p * np.log(p / q)))
