"""Python's runtime and libglassrt pass the same tests, on the mock driver and on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

import glassrt
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.streams import new_stream
from tests.runtime.test_cuda_threads import EXPAND, capturing
from tests.runtime.test_launch_faults import BAD, GOOD, LOOKUPS, lookup, on_gpu
from tests.runtime.test_one_graph import detector, if_in_loop, selection, two_steps
from tests.support.gpu_arrays import gpu_copy
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.stateful_models import (
    VOCABULARY,
    decoder,
    decoder_reference,
    decoder_shapes,
    tokens,
)

ROOM = 7


def on_host(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def room_for(arrays):
    return on_gpu(**{name: np.zeros_like(array) for name, array in arrays.items()})


def a_stream():
    with current(0):
        return new_stream()


class Floats:
    """A part of a GPU array of float32."""

    def __init__(self, whole, start, shape):
        self.whole, data = whole, (whole.address + 4 * start, False)
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": "<f4",
            "data": data,
            "version": 3,
        }


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("make", [if_in_loop, selection, thorough(detector)])
def test_the_data_decides_trips_branches_and_sizes(build, make, graphs):
    proto, feeds = make()
    context = build(proto).context(graphs)
    for feed in feeds:
        assert_matches(context.run(feed), oracle(proto)(feed))


def test_shapes_change_from_run_to_run(build):
    proto, _ = two_steps()
    context = build(proto, shapes={"x": "0x64:8x64:70x64"}).context()
    for rows in (3, 70, 0, 3):
        feed = {"x": normal(rows, 64)}
        assert_matches(context.run(feed), oracle(proto)(feed))
    with pytest.raises(glassrt.InputError, match=r"outside the engine's profile \(\[0, 64\] to"):
        context.run({"x": normal(71, 64)})
    with pytest.raises(glassrt.InputError, match=r"\[3\], but the engine takes \[n, 64\]"):
        context.run({"x": normal(3)})


def test_inputs_that_disagree_are_refused(build):
    proto = model("(float[n] a, float[m] b) => (y) { y = Concat<axis=0>(a, b)  }")
    assert build(proto).run({"a": normal(2), "b": normal(3)})["y"].shape == (5,)
    proto = model("(float[n,4] a, float[n,4] b) => (y) { y = Add(a, b) }")
    with pytest.raises(glassrt.GlassError, match=r'"b" has shape \[3, 4\], but axis 0 \(n\)'):
        build(proto).run({"a": normal(2, 4), "b": normal(3, 4)})


def test_a_layout_is_the_order_of_memory(build):
    proto = model("(float[1,8,5,6] x) => (y) { y = Conv(x, w) }", w=normal(4, 8, 3, 3))
    engine = build(proto, io_layouts={"x": "channels_last", "y": "channels_last"})
    feed = {"x": normal(1, 8, 5, 6)}
    assert_matches(engine.run(feed), oracle(proto)(feed))


def test_a_size_is_read_from_an_input_after_the_streams_work(build):
    context, stream = build(EXPAND).context(), a_stream()
    assert context.run({"x": np.float32([7]), "n": np.int64([3])})["y"].tolist() == [7] * 3
    inputs, outputs = on_gpu(x=np.float32([7]), n=[1]), on_gpu(y=np.zeros(5, np.float32))
    with current(0):
        check(cu.cuMemsetD8Async(inputs["n"].address, 5, 1, stream))
    context.enqueue(inputs, outputs, stream)
    assert context.result_shapes() == {"y": (5,)} and outputs["y"].numpy().tolist() == [7] * 5


def test_room_grows_for_a_size_that_nothing_bounds(build):
    proto = model(
        """(float[2] x) => (y, z) { top = ReduceMax<keepdims=0>(x)  y = Range(zero, top, one)
            z = RandomUniformLike(x) }""",
        zero=0.0,
        one=1.0,
    )
    engine = build(proto)
    contexts, draws = [engine.context(), engine.context()], []
    for context, top in zip(contexts, (3, 70_000)):
        context.seed(1)
        results = context.run({"x": np.float32([1, top])})
        assert np.array_equal(results["y"], np.arange(top))
        draws.append(results["z"].tolist())
    assert draws[0] == draws[1]  # the run that was repeated did not count
    contexts[0].enqueue(on_gpu(x=np.float32([1, 70_000])), room_for(results))
    with pytest.raises(glassrt.InputError, match="reached 70000, more than it had room for"):
        contexts[0].result_shapes()


def test_an_output_may_be_its_input_and_arrays_may_be_misaligned(build):
    context = build(model("(float[n,n] x) => (y) { y = Transpose(x) }")).context()
    x = gpu_copy(normal(70, 70))
    context.enqueue({"x": x}, {"y": x})
    context.result_shapes()
    assert np.array_equal(x.numpy(), normal(70, 70).T)
    whole = gpu_copy(np.arange(12, dtype=np.float32))
    context.enqueue({"x": Floats(whole, 1, (2, 2))}, {"y": Floats(whole, 7, (2, 2))})
    context.result_shapes()
    assert whole.numpy().tolist() == [0, 1, 2, 3, 4, 5, 6, 1, 3, 2, 4, 11]


@pytest.mark.parametrize("name", [thorough(x, unless=x != "third step") for x in LOOKUPS])
def test_a_bad_index_names_its_node_and_fails_its_own_launch_only(build, name):
    proto, x = lookup(name), normal(10, 32)
    context, expected = build(proto).context(), oracle(proto)({"i": GOOD, "x": x})
    good, bad, outputs = on_gpu(i=GOOD, x=x), on_gpu(i=BAD, x=x), room_for(expected)
    for inputs in (good, bad):
        context.enqueue(inputs, outputs)
    with pytest.raises(glassrt.InputError, match=r'node "[gy]": .*out of range'):
        context.result_shapes()
    for inputs in (bad, bad, good):
        context.enqueue(inputs, outputs)
    assert context.result_shapes() == {"y": (4, 32)}
    assert_matches(on_host(outputs), expected)


def test_a_stream_may_be_destroyed_after_a_launch(build):
    proto, feed = two_steps()
    context, expected, inputs = build(proto).context(), oracle(proto)(feed), on_gpu(**feed)
    for _ in range(2):
        outputs, stream = room_for(expected), a_stream()
        context.enqueue(inputs, outputs, stream)
        check(cu.cuStreamDestroy(stream))
        context.result_shapes()
        assert_matches(on_host(outputs), expected)


def test_a_loop_joins_the_callers_capture_and_its_replays_are_waited_for(build):
    proto, feeds = if_in_loop()
    context, graphs, expected = build(proto).context(), [], oracle(proto)(feeds[0])
    inputs, outputs = on_gpu(**feeds[0]), room_for(expected)
    with capturing(graphs) as stream:
        context.enqueue(inputs, outputs, stream)
    check(cu.cuGraphLaunch(graphs[0], stream))
    context.result_shapes()
    assert_matches(on_host(outputs), expected)


def test_threads_share_an_engine_and_leave_a_capture_whole(build):
    proto, _ = two_steps()
    engine, expected = build(proto), oracle(proto)
    flag, graphs = gpu_copy(np.uint8([0])), []

    def request(rows):
        feed = {"x": normal(rows, 64)}
        assert_matches(engine.run(feed), expected(feed))

    with capturing(graphs) as stream, ThreadPoolExecutor(3) as pool:
        list(pool.map(request, range(1, 7)))
        check(cu.cuMemsetD8Async(flag.address, 5, 1, stream))
    check(cu.cuGraphLaunch(graphs[0], stream))
    check(cu.cuStreamSynchronize(stream))
    assert flag.numpy().tolist() == [5]


def test_a_request_for_too_much_memory_is_an_error_and_the_engine_goes_on(build):
    context = build(EXPAND).context()
    with pytest.raises(glassrt.OutOfMemoryError):
        context.run({"x": np.float32([7]), "n": np.int64([1 << 42])})
    assert context.run({"x": np.float32([7]), "n": np.int64([2])})["y"].tolist() == [7, 7]


@pytest.fixture
def prompted(build):
    """A context after a prompt of three tokens, its reference, and room for one more token."""
    proto, pairs = decoder(), {"past_key": "present_key", "past_value": "present_value"}
    context = build(proto, shapes=decoder_shapes(ROOM), state=pairs).context()
    reference = decoder_reference(proto, type("Engine", (), {"state": pairs}), 2)
    assert_matches(context.run(tokens(2, 3, 3)), reference.run(tokens(2, 3, 3)))
    return context, reference, on_gpu(logits=np.zeros((2, 1, VOCABULARY), np.float32))


def test_a_growing_mask_is_checked_against_the_state(prompted):
    context, reference, outputs = prompted
    inputs = on_gpu(**tokens(2, 1, 4))
    context.enqueue(inputs, outputs)
    with pytest.raises(glassrt.InputError, match=r"needs at least \[2, 5\]"):
        context.enqueue(inputs, outputs)
    assert_matches(on_host(outputs), reference.run(tokens(2, 1, 4)))
    with pytest.raises(glassrt.InputError, match=r'the state "past_key" has the shape \[2, '):
        context.run(tokens(1, 1, 5))
    context.reset_state()
    assert context.run(tokens(1, 1, 1))["logits"].shape == (1, 1, VOCABULARY)


@pytest.mark.parametrize("captured", [thorough(False), True])
def test_launches_count_on_the_device_and_stop_at_a_full_cache(prompted, captured):
    context, reference, outputs = prompted
    feed, graphs = tokens(2, 1, ROOM), []
    inputs, stream = on_gpu(**feed), a_stream()
    if captured:
        with capturing(graphs) as own:
            context.enqueue(inputs, outputs, own)
    for _ in range(ROOM):
        check(cu.cuGraphLaunch(graphs[0], stream)) if graphs else context.enqueue(inputs, outputs)
    with pytest.raises(glassrt.InputError, match=f'"past_key" has the length {ROOM}'):
        context.result_shapes()
    for total in range(4, ROOM + 1):
        reference.run(feed | {"mask": feed["mask"][:, :total]})
    assert_matches(context.state, reference.state)


def test_state_with_no_profile_keeps_its_contents_when_its_room_doubles(build):
    proto = model(
        """(float[2,past] old, float[2,n] x) => (y, new) {
            new = Concat<axis=1>(old, x)  y = ReduceSum(new, one) }""",
        one=[1],
    )
    context, x = build(proto, state={"old": "new"}).context(), normal(2, 2100)
    for start, end in [(0, 700), (700, 1400), (1400, 2100)]:
        total = x[:, :end].sum(1, keepdims=True)
        assert_matches(context.run({"x": x[:, start:end]}), {"y": total})
    assert np.array_equal(context.state["old"], x)
