import pytest

import glassrt
from glassrt.compiler.lowering.verify import verify_plan
from tests.support.models import model, normal


@pytest.fixture
def plan():
    proto = model(
        """(float[8,16] x) => (y) {
            a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = MatMul(c, w)
            y = Add(d, a) }""",
        w=normal(16, 16),
    )
    return glassrt.build(proto, target="emulator")._programs.general.plan


def test_overlapping_buffers_are_caught(plan):
    for buffer in plan.buffers:
        buffer.above = []
    with pytest.raises(glassrt.BuildError, match="overwritten"):
        verify_plan(plan, {})


@pytest.mark.parametrize("early", ["tl.load(in0)", "tl.store(out0, 0)", "return"])
def test_acting_before_the_wait_is_caught(plan, early):
    kernel = plan.kernels[0]
    kernel.source = kernel.source.replace("    gdc_wait()", f"    {early}\n    gdc_wait()")
    with pytest.raises(glassrt.BuildError, match="before its wait"):
        verify_plan(plan, {})
