"""Files that released versions wrote, and the models that they were written from.

They stand for the files that users have. When one stops working, mend the loader, not the file.
A new format version adds files here, and replaces none. write.py makes those named "plan-*".
"""

from pathlib import Path

import numpy as np

from tests.support.models import model

FOLDER = Path(__file__).parent


def ramp(*shape):
    """Between -1 and 1. Unlike random numbers, it is the same in every release of NumPy."""
    return (np.arange(np.prod(shape)) * 37 % 101 / 50 - 1).astype(np.float32).reshape(shape)


# format-1.engine: FP32, sm_90, for 1 to 8 rows.
DENSE = model(
    "(float[n,20] x) => (y) { h = MatMul(x, w)  s = Add(h, b)  y = Relu(s) }",
    w=np.arange(80, dtype=np.float32).reshape(20, 4) / 40 - 1,
    b=np.float32([-1, 0, 1, 2]),
)

# *-steps.engine: FP16, sm_90, with TMA and each kind of step but a plugin's.
STEPS = model(
    """(int64[n] ids, int64 trips) => (y, at) {
        e = Gather(table, ids)
        h = MatMul(e, w)
        r = Loop(trips, "", h) <body = b (int64 i, bool c, float[n,64] v) => (bool go, u) {
            go = Identity(c)  u = Tanh(v) }>
        many = Greater(trips, one)
        y = If(many) <then_branch = t () => (p) { p = Neg(r) },
                      else_branch = f () => (q) { q = Identity(r) }>
        at = NonZero(ids) }""",
    table=ramp(10, 64),
    w=ramp(64, 64) / 8,
    one=np.int64(1),
)

# format-1-plugin.engine and *-triton.engine: FP32, sm_90, with the kernel of
# examples/plugins/snake.py, for x[n, 3, 5] and this alpha. *-cuda.engine has corner_pool.py's.
ALPHA = ramp(3) + 2

# format-1-sm_80.engine: INT8, opt_level 0, calibrated on IMAGES, as calibration-1.json is.
# timings-1.cache and cache/v1 are from a tuned FP16 build, timed on the emulator.
CONV = model(
    "(float[n,32,4,4] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w, b)  y = Relu(c) }",
    w=ramp(32, 32, 3, 3) / 16,
    b=ramp(32),
)
IMAGES = ramp(2, 32, 4, 4)

# format-1-plan-2.engine: FP16, sm_90, for 1 to 96 rows, with a memory_limit of 96 KiB.
TALL = model(
    """(float[1,16,h,32] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  y = InstanceNormalization(c, gain, bias) }""",
    w=ramp(16, 16, 3, 3) / 8,
    gain=ramp(16) + 2,
    bias=ramp(16),
)
