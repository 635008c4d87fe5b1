"""Batches that overlap on a GPU. On the mock card, a missing wait gives a wrong answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glassrt
from glassrt.serving.independence import prove_independent
from glassrt.serving.shared_memory import SharedFile
from tests.conftest import CUDA
from tests.serving.models import LOOKUP, RUNNING_SUM, TABLE
from tests.support.models import model, normal

pipeline = pytest.importorskip("glassrt.serving.standalone.pipeline")

# Two kernels, so that a value passes through the arena that the lanes share.
SPREAD = model(
    """(float[n,m] x, float[1] scale) => (y) {
        sums = CumSum(x, one)  flipped = Slice(sums, last, before, axis, last)
        again = CumSum(flipped, one)  y = Mul(again, scale) }""",
    one=np.array(1),
    last=[-1],
    before=[-(1 << 40)],
    axis=[1],
)


class Shared:
    """Pipelines and inputs, with the inputs in shared memory as a front end leaves them."""

    kept = []  # noqa: RUF012 (a pipeline never unlocks its memory, so that must stay mapped)

    def __init__(self, proto, **options):
        self.engine = glassrt.build(proto, target="cuda", opt_level=0, **options)
        file = SharedFile.create(1 << 21)
        self._memory, self._used = np.frombuffer(file.map(), np.uint8), 0
        file.close()
        self.kept.append(self._memory)
        self.rule = prove_independent(self.engine)
        assert pipeline.suits(self.engine)
        self._pipeline = pipeline.Pipeline(self.engine, self.engine.context(), [self._memory])

    def start(self, *requests):
        placed = [{name: self._place(x) for name, x in one.items()} for one in requests]
        return self._pipeline.start(placed, self.rule)

    def _place(self, x):
        self._used += x.nbytes + 1  # so that most are not aligned
        array = np.ndarray(x.shape, x.dtype, self._memory, self._used - x.nbytes)
        array[...] = x
        return array


def spread(*arrays):
    return np.cumsum(np.cumsum(np.concatenate(arrays), 1)[:, ::-1], 1) * 2


def whole_numbers(rows, width, seed):
    """Sparse, so that their sums are exact in any order."""
    x = np.zeros((rows, width), np.float32)
    x[:, :3] = np.random.default_rng(seed).integers(1, 9, (rows, 3))
    return x


def test_overlapping_batches_get_their_own_answers(any_gpu):
    shared, flights = Shared(SPREAD), []
    sizes = [
        [(1, 5)],
        [(2, 5), (1, 5)],
        [(1, 5)],
        [(1, 5), (2, 5)],
        [(1, 9000), (1, 9000)],
        [(1, 5)],
    ]
    for seed, shapes in enumerate([*sizes, None, None]):
        if len(flights) == 2 or (flights and not shapes):
            lane, arrays = flights.pop(0)
            np.testing.assert_array_equal(lane.finish()["y"], spread(*arrays))
        if shapes:
            arrays = [whole_numbers(*shape, 10 * seed + n) for n, shape in enumerate(shapes)]
            requests = [{"x": x, "scale": np.float32([2])} for x in arrays]
            flights.append((shared.start(*requests), arrays))
    assert not flights


def test_a_batch_is_queued_without_waiting_and_large_inputs_go_from_where_they_are(mock_gpu):
    card = mock_gpu()
    shared = Shared(model("(float[n,8192] x) => (y) { y = Neg(x) }"))
    batch = [{"x": normal(1, 8192, seed=seed)} for seed in range(2)]
    for lane in [shared.start(*batch), shared.start(*batch)]:
        lane.finish()

    sources, copy = [], card.cuMemcpyHtoDAsync
    card.cuMemcpyHtoDAsync = lambda *call: (sources.append(call[1]), copy(*call))[1]
    card.calls.clear()
    first, second = shared.start(*batch), shared.start(*batch[::-1])
    assert not [name for name in card.calls if "Synchronize" in name or "Alloc" in name]
    start = shared.kept[-1].ctypes.data
    assert len(sources) == 4 and all(0 < x - start < 1 << 21 and card._room(x) for x in sources)
    # The second batch's uploads come after none of the first one's work.
    earlier, uploads = card._pending[:4], card._pending[4:6]
    assert not any(work in earlier for upload in uploads for work in upload.after)
    assert [first.is_done(), first.is_done()] == [False, True]
    np.testing.assert_array_equal(first.finish()["y"][0], -batch[0]["x"][0])
    np.testing.assert_array_equal(second.finish()["y"][0], -batch[1]["x"][0])


def test_a_bad_index_fails_only_its_own_batch(any_gpu):
    shared = Shared(LOOKUP)
    good, bad = {"ids": np.array([[1, 2]])}, {"ids": np.array([[1, 5000]])}
    for _ in range(2):
        failing, next_one = shared.start(good, bad), shared.start(good)
        with pytest.raises(glassrt.InputError, match="out of range"):
            failing.finish()
        same_lane = shared.start(good)
        for lane in (next_one, same_lane):
            np.testing.assert_array_equal(lane.finish()["vectors"], TABLE[good["ids"]])


def test_other_layouts_and_types(any_gpu):
    proto = model("(float[n,3,2,2] x) => (y) { y = Neg(x) }")
    options = {"io_layouts": dict.fromkeys("xy", "channels_last"), "io_dtypes": {"y": "bf16"}}
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)
    lane = Shared(proto, **options).start({"x": x[:1]}, {"x": x[1:]})
    np.testing.assert_array_equal(lane.finish()["y"].astype(np.float32), -x)


def test_engines_that_need_the_host_between_runs_are_left_to_run():
    counted = model("(float[n] x) => (y) { y = NonZero(x) }")
    sized = model("(float[n] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    for proto, options in [(counted, {}), (sized, {}), (RUNNING_SUM, {"state": "auto"})]:
        assert not pipeline.suits(glassrt.build(proto, target="cpu", **options))


@pytest.mark.parametrize("card", ["mock", CUDA])
def test_a_server_on_a_gpu(card, tmp_path):
    clients = pytest.importorskip("tests.serving.clients")
    from tests.serving.live import harness

    target, mock = ("sm_90", "1") if card == "mock" else ("cuda", "")
    glassrt.build(LOOKUP, target=target, opt_level=0).save(tmp_path / "lookup.engine")
    options = [tmp_path / "lookup.engine", "--target", "cuda", "--grpc-port", 0, "--frontends", 2]
    variables = {"path": [harness.FAULTS], "MOCK_GPU": "1"} if mock else {}

    def client(number):
        with clients.Client(server, clients.PROTOCOLS[number % 2]) as connection:
            for request in range(4 if mock else 200):
                ids = np.array([[number, request, 5000 if (number, request % 4) == (3, 1) else 0]])
                if ids.max() < 5000:
                    got = connection.run("lookup", {"ids": ids})["vectors"]
                    np.testing.assert_array_equal(got, TABLE[ids])
                else:
                    assert server.look_up(ids.tolist())[0] == 400

    with harness.Server(*options, **variables) as server, ThreadPoolExecutor(8) as pool:
        server.wait_until_ready()
        list(pool.map(client, range(8)))
        assert server.metric("batch_requests_sum") > server.metric("batch_requests_count")
        assert "one more copy" not in server.errors
        if mock:
            status, message = server.look_up([[harness.FAULT]])
            assert status == 500 and "illegal address" in message
            assert server.look_up([[1, 2]]) == (200, None)  # it waits for the new process
