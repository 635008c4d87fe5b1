"""Where two results differ by more than rounding."""

from __future__ import annotations

import numpy as np

from glassrt.support import dtypes


def differing(got: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """A float may be off by that share of its own size plus that of the typical element."""
    if not dtypes.is_float(got.dtype):
        return got != expected
    wide = np.float64 if got.dtype == dtypes.FLOAT64 else np.float32
    with np.errstate(all="ignore"):
        rounded = expected.astype(got.dtype).astype(wide)
        got, expected = got.astype(wide), expected.astype(wide)
        finite = expected[np.isfinite(expected)]
        typical = np.sqrt(np.square(finite, dtype=np.float64).mean()) if finite.size else 0.0
        close = np.isfinite(expected) & (
            np.abs(got - expected) <= tolerance * (np.abs(expected) + typical)
        )
        same = (got == rounded) & (np.isfinite(got) | ~np.isfinite(expected))
        return ~(close | same | (np.isnan(got) & np.isnan(expected)))


def nans_in(array: np.ndarray) -> np.ndarray:
    return np.isnan(array) if dtypes.is_float(array.dtype) else np.zeros(array.shape, bool)


def first_index(where: np.ndarray, shape: tuple[int, ...]) -> list[int]:
    return [int(i) for i in np.unravel_index(int(where.argmax()), shape)]
