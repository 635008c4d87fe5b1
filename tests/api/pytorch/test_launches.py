"""Tensors in place and on the current stream: on a mock card, and on a real one."""

import pytest
import torch
from torch import nn

import glassrt
from glassrt.api.pytorch import runner
from tests.api.pytorch.test_compile import Block, compiled, same
from tests.support.models import model

cu = pytest.importorskip("cuda.bindings.driver")
from glassrt.runtime.cuda import contexts, streams  # noqa: E402
from tests.mock_driver.pytorch import tensors_on  # noqa: E402

LOOKUP = model("(float[5,4] table, int64[n] ids) => (y) { y = Gather(table, ids) }")
CHAIN = model("(float[n,8] x) => (y) { a = Softmax<axis=0>(x)  y = Softmax<axis=1>(a) }")


@pytest.fixture
def card(mock_gpu):
    card = mock_gpu()
    with tensors_on(card) as card.current, contexts.current(0):
        yield card


def chain(x):
    return x.softmax(0).softmax(1)


def test_addresses_that_come_back_get_a_graph_and_others_are_copied(card, monkeypatch):
    engine = glassrt.build(CHAIN, target="cuda", opt_level=0)
    inputs = list(torch.randn(12, 3, 8))
    results = list(map(engine, inputs))
    cu.cuCtxSynchronize()
    same(results, list(map(chain, inputs)))
    assert card.calls["cuGraphInstantiate"] == 2  # for the first run, and for all the others

    y = torch.empty(3, 8)
    monkeypatch.setattr(runner, "allocator", lambda device: lambda *layout: y)
    for _ in range(4):
        engine(inputs[0])
    cu.cuCtxSynchronize()
    card.calls.clear()
    inputs[0].mul_(2)
    engine(inputs[0])
    assert card.calls["cuGraphLaunch"] == 1
    assert not [name for name in card.calls if "Mem" in name or "Synchronize" in name]
    cu.cuCtxSynchronize()
    same(y, chain(inputs[0]))


def test_calls_on_two_streams_take_turns_and_can_be_captured(card):
    engine, inputs = glassrt.build(CHAIN, target="cuda", opt_level=0), torch.randn(5, 3, 8)
    engine(inputs[0])
    results = []
    for x in inputs[:4]:
        card.current.stream = streams.new_stream()
        results.append(engine(x))
    cu.cuStreamSynchronize(card.current.stream)
    same(results, list(map(chain, inputs[:4])))

    card.current.stream = stream = streams.new_stream()
    cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    y = engine(inputs[4])
    failed, graph = cu.cuStreamEndCapture(stream)
    assert not failed
    inputs[4].mul_(2)
    cu.cuGraphLaunch(cu.cuGraphInstantiate(graph, 0)[1], stream)
    cu.cuStreamSynchronize(stream)
    same(y, chain(inputs[4]))


def test_a_fault_is_raised_by_the_first_call_or_else_by_the_next(card):
    engine, table = glassrt.build(LOOKUP, target="cuda", opt_level=0), torch.randn(5, 4)
    good, bad = torch.tensor([1, 4]), torch.tensor([1, 5])
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine(table, bad)
    results = [engine(table, good), engine(table, bad)]
    cu.cuCtxSynchronize()
    with pytest.raises(glassrt.InputError, match=r"an earlier call .*out of range"):
        engine(table, good)
    results[1] = engine(table, good)
    cu.cuCtxSynchronize()
    same(results, [table[good]] * 2)


def test_the_weights_of_each_instance_are_read_where_they_lie(card):
    modules, inputs = [Block().eval() for _ in range(2)], torch.randn(8, 3, 8)
    fast = [compiled(x, options={"target": "cuda", "opt_level": 0}) for x in modules]
    for x in inputs:  # at a new address each time
        card.calls.clear()
        results = [call(x) for call in fast]
        cu.cuCtxSynchronize()
        same(results, [module(x) for module in modules])
        modules[0].layers[0].weight.mul_(2)
    assert card.calls["cuMemcpyDtoDAsync"] == 2 * 2  # the input and the output
    assert not card.calls["cuGraphInstantiate"]

    linear, spare = modules[0].layers[0], torch.randn(2, 16, 8)
    for move in (
        lambda: setattr(linear.weight, "data", spare[0]),
        lambda: setattr(linear.weight, "data", spare[1]),
        lambda: spare.untyped_storage().resize_(1 << 20) is None or spare.mul_(2),
        lambda: setattr(linear, "weight", nn.Parameter(torch.randn(16, 8))),
    ):
        move()
        result = fast[0](x)
        cu.cuCtxSynchronize()
        same(result, modules[0](x))


@pytest.mark.thorough
def test_a_frozen_module_follows_its_weights_on_the_card(card):
    module, x = Block().eval(), torch.randn(3, 8)
    fast = compiled(module, options={"target": "cuda", "opt_level": 0, "freeze": True})
    for _ in range(2):
        results = [fast(x) for _ in range(3)]
        cu.cuCtxSynchronize()
        same(results, [module(x)] * 3)
        module.layers[0].weight.data.mul_(2)


@pytest.mark.gpu
def test_side_streams_captures_and_odd_tensors_on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    module = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)).cuda().eval()
    fast, side = compiled(module, options={"opt_level": 0}), torch.cuda.Stream()
    with torch.cuda.stream(side):
        for _ in range(8):
            torch.cuda._sleep(10_000_000)  # a launch on another stream would come too early
            x = torch.randn(25, device="cuda")[1:].view(3, 8)  # misaligned
            same(fast(x), module(x))
        for _ in range(3):
            strided = torch.randn(3, 16, device="cuda")[:, ::2]
            same(fast(strided), module(strided))
    side.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    same(y, module(x))


@pytest.mark.gpu
def test_tensors_on_the_engines_gpu_while_another_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    engine = glassrt.build(CHAIN, target="cuda", device=1, opt_level=0)
    x = torch.randn(3, 8, device="cuda:1")
    with torch.cuda.device(0):
        same(torch.from_dlpack(engine.run({"x": x})["y"]), chain(x))
        same([engine(x) for _ in range(6)], [chain(x)] * 6)
