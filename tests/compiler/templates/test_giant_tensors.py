"""Tensors past 2^31 and 2^32 elements. PyTorch checks them piece by piece, in FP32."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from tests.support.models import model, normal

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = (1 << 21) + 72, 1024
TABLE = f"float16[{ROWS},{COLUMNS}]"
SIDE = 8200
IMAGE = f"float16[1,32,{SIDE},{SIDE}]"
PIECES = 16


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[1] < 30 << 30:
        pytest.skip("needs a GPU with 30 GiB")
    torch.backends.cudnn.allow_tf32 = False
    yield torch
    torch.cuda.empty_cache()


def noise(torch, *shape):
    return torch.empty(shape, device="cuda", dtype=torch.half).normal_()


def run(torch, proto, **inputs):
    with glassrt.build(proto, "fp16", target="cuda", opt_level=0) as engine:
        return [torch.from_dlpack(y) for y in engine.run(inputs).values()]


def assert_pieces_match(y, expected_from, x, axes=(0, 0), tolerance=2e-3):
    """Every element is compared, so that one wrapped offset fails the test."""
    assert max(x.numel(), y.numel()) > 1 << 31
    for got, source in zip(y.tensor_split(PIECES, axes[0]), x.tensor_split(PIECES, axes[1])):
        expected = expected_from(source.float())
        assert got.shape == expected.shape
        assert (got.float() - expected).abs().max() <= tolerance * expected.abs().max()


def test_pointwise_past_2_to_the_32(torch):
    x = noise(torch, 2 * ROWS, COLUMNS)
    proto = model(f"(float16[{2 * ROWS},{COLUMNS}] x) => (y) {{ t = Tanh(x)  y = Add(t, x) }}")
    assert_pieces_match(*run(torch, proto, x=x), lambda x: x.tanh() + x, x)


def test_reduce(torch):
    x = noise(torch, ROWS, COLUMNS)
    x[-64:] += 1000  # only what lies past 2^31 moves the mean
    proto = model(
        f"({TABLE} x) => (y, all) {{ y = ReduceMax(x, one)  all = ReduceMean(x) }}",
        one=np.int64([1]),
    )
    y, mean = run(torch, proto, x=x)
    assert_pieces_match(y, lambda x: x.amax(1, keepdim=True), x, tolerance=0)
    total = sum(piece.sum(dtype=torch.float64) for piece in x.tensor_split(4 * PIECES))
    assert mean.item() == pytest.approx(total.item() / x.numel(), rel=1e-3)


def test_softmax(torch):
    x = noise(torch, ROWS, COLUMNS)
    proto = model(f"({TABLE} x) => (y) {{ y = Softmax(x) }}")
    assert_pieces_match(*run(torch, proto, x=x), lambda x: x.softmax(1), x)


def test_transpose(torch):
    x = noise(torch, ROWS, COLUMNS)
    proto = model(f"({TABLE} x) => (y) {{ y = Transpose(x) }}")
    assert_pieces_match(*run(torch, proto, x=x), lambda x: x.T, x, (1, 0), tolerance=0)


def test_concat(torch):
    x = noise(torch, ROWS, COLUMNS)
    proto = model(f"({TABLE} x) => (y) {{ n = Neg(x)  y = Concat<axis=1>(x, n) }}")
    assert_pieces_match(*run(torch, proto, x=x), lambda x: torch.cat([x, -x], 1), x, tolerance=0)


def test_gather(torch):
    x, rows = noise(torch, ROWS, COLUMNS), torch.randperm(ROWS, device="cuda")
    proto = model(f"({TABLE} x, int64[{ROWS}] rows) => (y) {{ y = Gather(x, rows) }}")
    (y,) = run(torch, proto, x=x, rows=rows)
    assert_pieces_match(y, lambda rows: x[rows.long()].float(), rows, tolerance=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resize(torch, mode):
    x = noise(torch, 1, 32, SIDE // 2, SIDE // 2)
    proto = model(
        f"""(float16[1,32,{SIDE // 2},{SIDE // 2}] x) => (y) {{
            y = Resize<mode="{mode.removeprefix("bi")}">(x, "", twice) }}""",
        twice=np.float32([1, 1, 2, 2]),
    )
    doubled = lambda x: torch.nn.functional.interpolate(x, scale_factor=2, mode=mode)  # noqa: E731
    assert_pieces_match(*run(torch, proto, x=x), doubled, x, (1, 1))


def test_pool(torch):
    x = noise(torch, 1, 32, SIDE, SIDE)
    proto = model(f"({IMAGE} x) => (y) {{ y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }}")
    assert_pieces_match(*run(torch, proto, x=x), torch.nn.MaxPool2d(2), x, (1, 1), tolerance=0)


@pytest.mark.parametrize("tma", [0, 2])
def test_matmul(torch, tma, tactic_order):
    tactic_order(lambda _: [ContractionTactic(128, 128, 64, tma=tma, stages=3)])
    x, w = noise(torch, ROWS, COLUMNS), normal(COLUMNS, COLUMNS, scale=0.03, dtype=np.float16)
    proto = model(f"({TABLE} x) => (y) {{ y = MatMul(x, w) }}", w=w)
    weights = torch.from_numpy(w).cuda().float()
    assert_pieces_match(*run(torch, proto, x=x), lambda x: x @ weights, x)


def test_instance_norm_of_a_convolution_stays_accurate(torch):
    x, w = noise(torch, 1, 32, SIDE, SIDE), np.eye(32, dtype=np.float16)[:, :, None, None]
    x += 8
    proto = model(
        f"({IMAGE} x) => (y) {{ c = Conv(x, w)  y = InstanceNormalization(c, gain, bias) }}",
        w=w,
        gain=np.ones(32, np.float16),
        bias=np.zeros(32, np.float16),
    )

    def normalized(x):
        variance, mean = torch.var_mean(x.double(), (2, 3), correction=0, keepdim=True)
        return ((x - mean) / (variance + 1e-5).sqrt()).float()

    assert_pieces_match(*run(torch, proto, x=x), normalized, x, (1, 1))
