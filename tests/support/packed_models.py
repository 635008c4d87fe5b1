"""Models with quantized weights, and their twins with the same weights as floats."""

import ml_dtypes
import numpy as np

from tests.support.models import model

KINDS = (
    *("int4", "uint4", "int8", "uint8", "int2", "uint2"),
    *("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"),
)
OPSET = 25


def type_of(kind):
    return np.dtype(getattr(ml_dtypes, kind, kind))


def random_codes(kind, *shape, seed=0):
    """Every finite code is as likely, except for E5M2's largest, which would drown the others."""
    dtype = type_of(kind)
    bits = (ml_dtypes.iinfo if "int" in kind else ml_dtypes.finfo)(dtype).bits
    every = np.arange(1 << bits, dtype=np.uint8).view(dtype)
    return np.random.default_rng([seed, *shape]).choice(
        every[np.abs(every.astype(np.float32)) <= 448], shape
    )


class Weights:
    """A matrix [k, n] behind a DequantizeLinear. A `block` of 0 is a column, and None is all."""

    def __init__(self, name, k, n, kind="int4", block=32, zeros=False):
        seed = sum(name.encode())
        shape = () if block is None else (-(-k // block), n) if block else (n,)
        codes = random_codes(kind, k, n, seed=seed)
        steps = codes.astype(np.float32)
        scales = np.random.default_rng(seed).uniform(0.5, 1.5, shape) / np.abs(steps).max()
        scales = np.asarray(scales * 2 / k**0.5, np.float32)
        self.tensors = {f"{name}_codes": codes, f"{name}_scales": scales}

        def spread(table):
            return np.repeat(table, block, 0)[:k] if block else table

        if zeros:
            self.tensors[f"{name}_zeros"] = points = random_codes(kind, *shape, seed=seed + 1)
            steps = steps - spread(points.astype(np.float32))
        self.name, self.floats = name, steps * spread(scales)
        attributes = f"<axis=0, block_size={block}>" if block else ""
        self.text = f"{name} = DequantizeLinear{attributes}({', '.join(self.tensors)})"


def with_twin(text, *matrices, **constants):
    """The graph's text reads each matrix by its name."""
    head, body = text.split("{", 1)
    nodes = "\n".join(each.text for each in matrices)
    tensors = {name: array for each in matrices for name, array in each.tensors.items()}
    floats = {each.name: each.floats for each in matrices}
    return (
        model(f"{head} {{ {nodes} {body}", OPSET, **tensors, **constants),
        model(text, 23, **floats, **constants),
    )
