"""What differs most between Triton's releases. CI runs this with the oldest and the newest."""

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.plan.plan import TmaTile
from tests.support.models import model, normal


def test_a_kernel_that_uses_tma_compiles_with_its_tiles(tactic_order):
    choice = {"tma": 2, "m": 64, "n": 64, "k": 64, "warps": 4, "stages": 3}
    tactic_order(lambda tactics: [ContractionTactic(**choice)])
    proto = model("(float[256, 128] x) => (y) { y = MatMul(x, w) }", w=normal(128, 192))
    halves = {"x": "fp16", "y": "fp16"}
    engine = glassrt.build(proto, "fp16", target="sm_90", io_dtypes=halves, opt_level=0)
    kernel = engine._programs.general.plan.kernels[0]
    assert kernel.cubin.startswith(b"\x7fELF")
    # Two bytes an element, a swizzle of 128 bytes, and the tile.
    assert kernel.tma_tiles == [TmaTile(2, 3, (64, 64))] * 3
