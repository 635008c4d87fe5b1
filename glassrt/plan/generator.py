"""The layout of the random generator's state: int64 words that a context keeps between runs."""

from __future__ import annotations

import numpy as np

# The seed of the nodes that have none of their own, what is added to that of the others, and the
# number of runs so far.
SEED, OFFSET, RUNS = range(3)
GENERATOR_WORDS = 3


def seeded_words(seed: int) -> np.ndarray:
    return np.array([seed, seed, 0], np.uint64).view(np.int64)
