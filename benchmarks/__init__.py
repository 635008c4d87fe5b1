"""Measurements; see docs/performance.md."""

import tests  # noqa: F401  (sets up the oracle)
