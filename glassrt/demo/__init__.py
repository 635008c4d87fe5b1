"""A small trained classifier of handwritten digits. `train.py` makes its two files.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (1998), from
the UCI Machine Learning Repository (CC BY 4.0), as scikit-learn bundles it.
"""

from pathlib import Path

import numpy as np

MODEL = Path(__file__).with_name("digits.onnx")
HELD_OUT = Path(__file__).with_name("held_out.npz")


def held_out_digits() -> tuple[np.ndarray, np.ndarray]:
    """Images [n, 1, 8, 8] with pixels from 0 to 16, which training never saw, and their labels."""
    with np.load(HELD_OUT) as arrays:
        return arrays["images"].astype(np.float32), arrays["labels"]
