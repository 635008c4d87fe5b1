"""The claims that keep a kernel's blocks on separate multiprocessors."""

import itertools

import pytest

from glassrt import symbolic as sym
from tests.support import hopper_models
from tests.support.hopper_models import rounded
from tests.support.models import model, normal

# Of a multiprocessor of sm_90.
SHARED_BYTES, RESERVED_BYTES, REGISTERS, MULTIPROCESSORS = 228 << 10, 1024, 1 << 16, 132


def footprints(engine, **shapes):
    """Each launch's blocks, and a block's shares of shared memory and of registers."""
    plan = engine._programs.general.plan
    sizes = plan.signature.solve(shapes, None)
    for step in plan.steps:
        (launch,) = step.variant_for(sizes).launches
        kernel = plan.kernels[launch.kernel]
        shared = sym.evaluate(launch.shared_bytes, sizes) or kernel.shared_bytes
        threads = sym.evaluate(launch.threads[0], sizes) if launch.threads else 32 * kernel.warps
        registers = threads * -(-kernel.registers // 8) * 8
        blocks = sym.evaluate(launch.grid[0], sizes)
        yield blocks, (shared + RESERVED_BYTES) / SHARED_BYTES, registers / REGISTERS


@pytest.fixture
def chain(monkeypatch):
    def tactics_of(sources, tactics, sizes):
        short = [x for source in sources for x in source.tactics(sizes) if "short" in str(x)]
        return [*[x for x in short if x.shared_bytes < 110 << 10 and x.splits == 1][:1], *tactics]

    monkeypatch.setattr("glassrt.compiler.lowering.variants.with_tactics_of", tactics_of)
    layers = " ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(p{i})" for i in range(4))
    proto = model(
        f"(float[n, 1024] h0) => (h4) {{ {layers} }}",
        **{f"w{i}": normal(1024, 1024, seed=i, scale=1 / 32) for i in range(4)},
    )
    return hopper_models.build(proto, [{"h0": rounded(n, 1024)} for n in (128, 1024)], "sm_90")


def test_a_block_fits_beside_the_next_kernels_but_not_beside_its_own(chain):
    found = list(footprints(chain, h0=(128, 1024)))
    assert len(found) == 4
    for blocks, shared, registers in found:
        assert blocks <= MULTIPROCESSORS and max(shared, registers) > 0.5
    for (_, *first), (_, *second) in itertools.pairwise(found):
        assert all(a + b <= 1 for a, b in zip(first, second))


def test_with_more_blocks_than_multiprocessors_nothing_is_claimed(chain):
    for blocks, shared, registers in footprints(chain, h0=(200, 1024)):
        assert blocks > MULTIPROCESSORS and max(shared, registers) <= 0.5


def test_a_norm_of_few_long_rows_is_spread_after_a_large_matmul():
    proto = model(
        """(float[4096, 512] x) => (y) {
            p = MatMul(x, w)  rows = Reshape(p, shape)  y = Softmax(rows) }""",
        w=normal(512, 1024, scale=0.05),
        shape=[64, -1],
    )
    engine = hopper_models.build(proto, [{"x": rounded(4096, 512)}], "sm_90")
    *_, (blocks, shared, _) = footprints(engine, x=(4096, 512))
    assert blocks <= MULTIPROCESSORS and shared > 0.5
