"""TMA is given only matrices that the driver can describe."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from tests.support.models import assert_matches, model, normal

# Start, end, axis and step of a slice of x, and whether a descriptor can read it.
SLICES = {
    "every other row": (0, 160, 0, 2, True),
    "aligned columns": (8, 72, 1, 1, True),
    "reversed rows": (-1, -999, 0, -1, False),
    "every third row, backwards": (150, 2, 0, -3, False),
    "reversed columns": (-1, -999, 1, -1, False),
    "unaligned start": (4, 68, 1, 1, False),
    "unaligned length": (0, 60, 1, 1, False),
}


@pytest.fixture(autouse=True)
def with_the_tma(tactic_order):
    tactic_order(lambda _: [ContractionTactic(64, 64, 32, stages=3, tma=2)])


def gram_matrix(inputs, nodes="a = Slice(x, start, end, axis, step)", **weights):
    return model(
        f"({inputs}) => (float16[?,?] y) {{ {nodes}  b = Transpose(a)  y = MatMul(a, b) }}",
        **{name: np.int64(items) for name, items in weights.items()},
    )


def assert_is_gram_matrix(got, a):
    a = a.astype(np.float32)
    assert_matches(got, {"y": (a @ a.T).astype(np.float16)}, 2e-3)


def loads_by_descriptor(engine):
    return any("matrix0.load(" in kernel["source"] for kernel in engine.describe()["kernels"])


@pytest.mark.parametrize("name", SLICES)
def test_slices(name, kernel_target):
    start, end, axis, step, described = SLICES[name]
    proto = gram_matrix("float16[160,96] x", start=[start], end=[end], axis=[axis], step=[step])
    engine = glassrt.build(proto, "fp16", target=kernel_target, opt_level=0)
    x = normal(160, 96, dtype=np.float16)
    part = x[start:end:step] if axis == 0 else x[:, start:end:step]
    assert_is_gram_matrix(engine.run({"x": x}), part)
    if kernel_target == "emulator":
        assert loads_by_descriptor(engine) == described


def test_a_step_that_is_an_input(kernel_target):
    inputs = "float16[160,96] x, int64[1] start, int64[1] end, int64[1] step"
    engine = glassrt.build(gram_matrix(inputs, axis=[0]), "fp16", target=kernel_target, opt_level=0)
    assert not loads_by_descriptor(engine)
    x = normal(160, 96, dtype=np.float16)
    for start, end, step in [(0, 160, 2), (159, 0, -2), (3, 160, 2**40), (5, 5, 1)]:
        got = engine.run({"x": x, "start": [start], "end": [end], "step": [step]})
        assert_is_gram_matrix(got, x[start:end:step])


def test_a_stride_beyond_the_drivers_limit(kernel_target):
    proto = gram_matrix("float16[n,1024] x", start=[0], end=[2**62], axis=[0], step=[2**30])
    engine = glassrt.build(proto, "fp16", target=kernel_target, opt_level=0)
    assert not loads_by_descriptor(engine)
    x = normal(3, 1024, dtype=np.float16)
    assert_is_gram_matrix(engine.run({"x": x}), x[:1])


def test_no_rows(kernel_target):
    proto = gram_matrix("float16[n,64] x", "a = Identity(x)")
    engine = glassrt.build(proto, "fp16", target=kernel_target, opt_level=0)
    for rows in (70, 0, 1):
        x = normal(rows, 64, dtype=np.float16)
        assert_is_gram_matrix(engine.run({"x": x}), x)


def test_a_residual_whose_rows_are_counted_on_the_device(kernel_target, tactic_order):
    tactic_order(lambda _: [ContractionTactic(64, 64, 32, stages=3, tma=3)])
    w, x = normal(64, 64, dtype=np.float16), normal(100, 64, dtype=np.float16)
    proto = model(
        """(float16[100,64] x, bool[100] keep) => (float16[?,64] y) {
            a = Compress<axis=0>(x, keep)  h = MatMul(a, w)  y = Add(h, a) }""",
        w=w,
    )
    keep = normal(100) > 0
    got = glassrt.build(proto, "fp16", target=kernel_target, opt_level=0).run(
        {"x": x, "keep": keep}
    )
    a = x[keep].astype(np.float32)
    assert_matches(got, {"y": (a @ w + a).astype(np.float16)}, 2e-3)
