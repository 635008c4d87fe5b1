"""A growing state needs no new CUDA graph and no wait, and is safe in the caller's graphs."""

import numpy as np
import pytest

import glassrt
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import assert_matches, normal
from tests.support.stateful_models import (
    HEADS,
    VOCABULARY,
    WIDTH,
    Reference,
    decoder,
    decoder_reference,
    decoder_shapes,
    scattering_decoder,
    tokens,
)

cu = pytest.importorskip("cuda.bindings.driver")

from glassrt.runtime.cuda import contexts, streams  # noqa: E402
from glassrt.runtime.cuda.driver import check  # noqa: E402

ROOM = 7


def on_gpu(arrays):
    return {name: gpu_copy(array) for name, array in arrays.items()}


@pytest.fixture
def prompted():
    """A context after a prompt of three tokens, its reference, and arrays for one more token."""

    def make():
        proto, shapes = decoder(), decoder_shapes(ROOM)
        engine = glassrt.build(proto, shapes=shapes, state="auto", target="cuda", opt_level=0)
        context, reference = engine.context(), decoder_reference(proto, engine, 2)
        assert_matches(context.run(tokens(2, 3, 3)), reference.run(tokens(2, 3, 3)))
        return context, reference, on_gpu({"logits": np.zeros((2, 1, VOCABULARY), np.float32)})

    return make


def waits(gpu):
    return sum(n for name, n in gpu.calls.items() if "Synchronize" in name or name == "cuMemFree")


@pytest.mark.parametrize("way", ["run", "enqueue"])
def test_a_growing_mask_needs_no_new_graph(mock_gpu, prompted, way):
    gpu = mock_gpu()
    context, reference, outputs = prompted()
    ids = tokens(2, 1, 4)["ids"]
    feeds = [tokens(2, 1, total) | {"ids": ids} for total in range(4, ROOM)]
    arrays = [on_gpu(feed) for feed in feeds]
    graphs, waited = gpu.calls["cuGraphInstantiate"], waits(gpu)
    for feed, given in zip(feeds, arrays):
        wanted = reference.run(feed)
        if way == "run":
            assert_matches(context.run(feed), wanted)
        else:
            context.enqueue(given | {"ids": arrays[0]["ids"]}, outputs)
    assert gpu.calls["cuGraphInstantiate"] == graphs + 1
    if way == "enqueue":
        assert waits(gpu) == waited
        context.result_shapes()
        assert_matches({"logits": outputs["logits"].numpy()}, wanted)
    context._engine.close()


@pytest.mark.parametrize("captured", [False, True])
def test_launches_count_on_the_device_and_stop_at_a_full_cache(any_gpu, prompted, captured):
    context, reference, outputs = prompted()
    feed = tokens(2, 1, ROOM)
    binding = context.bind(on_gpu(feed), outputs)
    with contexts.current(0):
        stream, launch = streams.new_stream(), binding.launch
        if captured:
            check(cu.cuStreamBeginCapture(stream, contexts.THREAD_LOCAL))
            binding.launch(stream)
            graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0))

            def launch(stream):
                check(cu.cuGraphLaunch(graph, stream))

        for _ in range(ROOM):
            launch(stream)
        with pytest.raises(glassrt.InputError, match=f'"past_key" has the length {ROOM}'):
            context.result_shapes()
        for total in range(4, ROOM + 1):
            reference.run(feed | {"mask": feed["mask"][:, :total]})
        assert_matches(context.state, reference.state)

        context.reset_state()
        launch(stream)
        reference = decoder_reference(decoder(), context._engine, 2)
        reference.run(feed | {"mask": feed["mask"][:, :1]})
        assert_matches(context.state, reference.state)
        assert_matches(context.run(tokens(2, 2, 3)), reference.run(tokens(2, 2, 3)))


def test_a_short_mask_serves_only_while_it_is_long_enough(any_gpu, prompted):
    context, _, outputs = prompted()
    binding = context.bind(on_gpu(tokens(2, 1, 4)), outputs)
    with contexts.current(0):
        stream = streams.new_stream()
        check(cu.cuStreamBeginCapture(stream, contexts.THREAD_LOCAL))
        with pytest.raises(glassrt.InputError, match="as long as the state can get"):
            binding.launch(stream)
        check(cu.cuStreamEndCapture(stream))
    binding.launch()
    with pytest.raises(glassrt.InputError, match=r"needs at least \[2, 5\]"):
        binding.launch()


def test_the_callers_own_cache_is_updated_in_place(any_gpu):
    proto = scattering_decoder()
    engine = glassrt.build(proto, state="auto", target="cuda", opt_level=0)
    first = {name: normal(2, HEADS, 8, WIDTH, seed=len(name)) for name in engine.state}
    feed = {"ids": np.array([[1], [2]]), "at": np.array([4, 2]), "lengths": np.array([5, 3])}
    reference, own = Reference(proto, engine.state, **first), on_gpu(first)
    outputs = on_gpu({"logits": np.zeros((2, 1, VOCABULARY), np.float32)})
    context = engine.context()
    context.enqueue(on_gpu(feed) | own, outputs | {engine.state[n]: x for n, x in own.items()})
    context.result_shapes()
    assert_matches({"logits": outputs["logits"].numpy()}, reference.run(feed))
    assert_matches({name: x.numpy() for name, x in own.items()}, reference.state)


def test_closing_frees_the_state(mock_gpu, prompted):
    gpu = mock_gpu()
    context = prompted()[0]
    context._engine.close()
    assert gpu.holdings() == {}
