"""Loops, branches and data-dependent sizes run as one graph launch, and replay on other data."""

import collections
import sys
import types
from contextlib import contextmanager

import numpy as np
import pytest

import glassrt
from tests.support.decoding import greedy_decoder
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.template_models import MODELS
from zoo import zoo


def if_in_loop():
    proto = model(
        """(float[3,4] x, float bar) => (y, trips) {
            y, trips = Loop (limit, yes, x, none) <body =
                    b (int64 i, bool go, float[3,4] v, int64 n)
                    => (bool more, float[3,4] next, int64 counted) {
                total = ReduceSum <keepdims = 0> (v)
                low = Less (total, zero)
                next = If (low) <
                    then_branch = t () => (float[3,4] a) { a = Abs (v) },
                    else_branch = e () => (float[3,4] b) { b = MatMul (v, w) }>
                top = ReduceMax <keepdims = 0> (next)
                more = Less (top, bar)
                counted = Add (n, one)
            }> }""",
        w=normal(4, 4) + np.eye(4, dtype=np.float32),
        **{
            "limit": np.int64(40),
            "yes": True,
            "none": np.int64(0),
            "one": np.int64(1),
            "zero": 0.0,
        },
    )
    bars = (1e3, -1.0, 1e6)
    return proto, [{"x": normal(3, 4, seed=i), "bar": np.array(b, "f")} for i, b in enumerate(bars)]


def detector():
    proto = model(
        """(float[1,8,12,12] image) => (kept, boxes) {
            maps = Conv<pads=[1,1,1,1]>(image, w)  rows = Reshape(maps, flat)
            corners, logits = Split<axis=1>(rows, parts)  scores = Sigmoid(logits)
            all = Transpose<perm=[0,2,1]>(corners)
            kept = NonMaxSuppression(all, scores, most, overlap, bar)
            which = Gather<axis=1>(kept, two)  boxes = Gather<axis=1>(all, which) }""",
        w=normal(7, 8, 3, 3, scale=0.1),
        **{"flat": [1, 7, 144], "parts": [4, 3], "most": [20], "two": np.int64(2)},
        **{"overlap": np.float32([0.4]), "bar": np.float32([0.8])},
    )
    return proto, [{"image": normal(1, 8, 12, 12, scale=scale)} for scale in (1, 0.01, 0.7)]


def selection():
    proto, feed = MODELS["nonzero-into-matmul"]()
    return proto, [feed, {"x": -abs(feed["x"])}, {"x": -feed["x"]}]


def token_embedding():
    return zoo.make("token-embedding"), [zoo.inputs("token-embedding", seed) for seed in range(2)]


def decoder():
    proto = greedy_decoder()

    def feed(first, stop):
        return {"first": np.array([[first]]), "stop": np.array(stop)}

    tokens = oracle(proto)(feed(464, -1))["tokens"]
    return proto, [feed(464, -1), feed(464, tokens[9]), feed(13, -1)]


@contextmanager
def driver_calls(monkeypatch):
    """Counts the driver calls that the runtime makes."""
    from cuda.bindings import driver

    calls = collections.Counter()

    class Counting:
        def __getattr__(self, name):
            def counted(*arguments):
                calls[name] += 1
                return getattr(driver, name)(*arguments)

            is_function = name.startswith("cu") and name[2].isupper()
            return counted if is_function else getattr(driver, name)

    with monkeypatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("glassrt.runtime.cuda") and hasattr(module, "cu"):
                patch.setattr(module, "cu", Counting())
        yield calls


@pytest.mark.parametrize("make", [if_in_loop, detector, selection])
def test_replays_on_other_data(make, target):
    proto, feeds = make()
    engine, expected = glassrt.build(proto, target=target, opt_level=0), oracle(proto)
    answers = [expected(feed) for feed in feeds]
    assert len({str([x.shape or x for x in answer.values()]) for answer in answers}) == len(feeds)
    for feed, answer in zip(feeds, answers):
        assert_matches(engine.run(feed), answer)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [if_in_loop, detector, selection, token_embedding, decoder])
def test_a_launch_is_one_graph_and_nothing_else(make, monkeypatch):
    torch = pytest.importorskip("torch")
    proto, feeds = make()
    engine, expected = glassrt.build(proto, target="cuda", opt_level=0), oracle(proto)
    assert engine.describe()["graph_launches"] == 1
    context = engine.context()
    inputs = {name: torch.from_numpy(array).cuda() for name, array in feeds[0].items()}
    shapes = context.output_shapes({name: x.shape for name, x in inputs.items()}, feeds[0])
    outputs = {
        spec.name: torch.zeros(shapes[spec.name], dtype=getattr(torch, spec.dtype.name)).cuda()
        for spec in engine.outputs
    }
    binding = context.bind(inputs, outputs)
    binding.launch(0)
    for feed in feeds:
        for name, array in feed.items():
            inputs[name].copy_(torch.from_numpy(array))
        with driver_calls(monkeypatch) as calls:
            binding.launch(0)
        bookkeeping = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing"}
        bookkeeping |= {"cuCtxGetId", "cuPointerGetAttribute", "cuThreadExchangeStreamCaptureMode"}
        work = {name: count for name, count in calls.items() if name not in bookkeeping}
        assert work == {"cuGraphLaunch": 1, "cuEventRecord": 1}
        results = {
            name: outputs[name].flatten()[: int(np.prod(shape))].reshape(shape).cpu().numpy()
            for name, shape in context.result_shapes().items()
        }
        assert_matches(results, expected(feed))


@pytest.mark.gpu
def test_a_loop_inside_the_callers_capture_allocates_nothing(monkeypatch):
    torch = pytest.importorskip("torch")
    proto, feeds = if_in_loop()
    context = glassrt.build(proto, target="cuda", opt_level=0).context()
    inputs = {name: torch.from_numpy(array).cuda() for name, array in feeds[0].items()}
    outputs = {"y": torch.zeros(3, 4).cuda(), "trips": torch.tensor(0).cuda()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), driver_calls(monkeypatch) as calls:
        context.enqueue(inputs, outputs, torch.cuda.current_stream().cuda_stream)
    assert not [name for name in calls if "Alloc" in name or "MemCreate" in name or "Sync" in name]
    for feed in feeds:
        for name, array in feed.items():
            inputs[name].copy_(torch.from_numpy(array))
        graph.replay()
        assert_matches({name: x.cpu().numpy() for name, x in outputs.items()}, oracle(proto)(feed))


@pytest.mark.gpu
def test_an_old_driver_has_graphs_between_conditions_and_says_so(monkeypatch):
    from glassrt.runtime.cuda import driver, graphs, streams

    for module in (driver, graphs, streams):
        monkeypatch.setattr(module, "has_conditional_nodes", lambda number: False)
    proto, feeds = if_in_loop()
    with pytest.warns(glassrt.GlassWarning, match="conditional nodes"):
        engine = glassrt.build(proto, target="cuda", opt_level=0)
    assert engine.describe()["graph_launches"] is None
    assert "while" in engine.describe()["extra_launches"][0]
    for feed in feeds:
        assert_matches(engine.run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_huge_bound_gives_way_to_room_that_grows(where):
    proto = model("(bool[5000000] x) => (y) { y = NonZero(x) }")
    with pytest.warns(glassrt.GlassWarning, match="up to 5,000,000 items"):
        context = glassrt.build(proto, target=where, opt_level=0).context()
    assert context.output_shapes({"x": [5_000_000]})["y"][1] < 1_000_000
    for every in (1000, 3):
        feed = {"x": np.arange(5_000_000) % every == 0}
        assert_matches(context.run(feed), oracle(proto)(feed))


def test_a_cache_that_grows_steadily_needs_no_second_run():
    described = glassrt.build(greedy_decoder(), target="emulator").describe()
    assert (described["graph_launches"], described["extra_launches"]) == (1, [])


def two_steps():
    proto = model("(float[n,64] x) => (y) { h = MatMul(x, w)  y = Softmax(h) }", w=normal(64, 64))
    return proto, {"x": normal(70, 64)}


def test_contexts_of_two_engines_share_an_arena(kernel_target):
    cases = [two_steps(), MODELS["conv-stem"]()]
    engines = [glassrt.build(proto, target=kernel_target, opt_level=0) for proto, _ in cases]
    first = engines[0].context()
    contexts = [first, engines[1].context(share_arena_with=first)]
    assert first._settings.slot.arena is contexts[1]._settings.slot.arena
    for context, (proto, feed) in [*zip(contexts, cases)] * 2:
        assert_matches(context.run(feed), oracle(proto)(feed))
    first.close()
    assert_matches(contexts[1].run(cases[1][1]), oracle(cases[1][0])(cases[1][1]))
    with pytest.raises(glassrt.GlassError, match="one device"):
        glassrt.build(cases[0][0], target="cpu").context(share_arena_with=contexts[1])


@pytest.mark.gpu
def test_closing_frees_all_that_was_allocated(monkeypatch):
    proto, feed = two_steps()
    glassrt.build(proto, target="cuda", opt_level=0).close()  # imports the runtime's modules
    from glassrt.runtime.cuda import executor

    with driver_calls(monkeypatch) as calls:
        engine = glassrt.build(proto, target="cuda", opt_level=0)
        context = engine.context()
        for rows in range(1, 2 * executor.MOST_GRAPHS):
            context.run({"x": feed["x"][:1].repeat(rows * 100, 0)})
        assert calls["cuGraphInstantiate"] > executor.MOST_GRAPHS
        assert len(next(iter(context._executors.values()))._runs) == executor.MOST_GRAPHS
        engine.close()
    for made, freed in {
        "cuMemAlloc": "cuMemFree",
        "cuMemHostAlloc": "cuMemFreeHost",
        "cuMemMap": "cuMemUnmap",
        "cuMemAddressReserve": "cuMemAddressFree",
        "cuModuleLoadData": "cuModuleUnload",
        "cuStreamCreate": "cuStreamDestroy",
        "cuEventCreate": "cuEventDestroy",
        "cuGraphCreate": "cuGraphDestroy",
        "cuGraphInstantiate": "cuGraphExecDestroy",
    }.items():
        assert calls[freed] >= calls[made] > 0, made


@pytest.mark.gpu
def test_each_step_gets_an_nvtx_range(monkeypatch):
    ranges = []

    @contextmanager
    def annotate(name, domain):
        ranges.append(name)
        yield

    monkeypatch.setitem(sys.modules, "nvtx", types.SimpleNamespace(annotate=annotate))
    proto, feed = two_steps()
    engine = glassrt.build(proto, target="cuda", opt_level=0)
    assert_matches(engine.context(nvtx=True).run(feed), oracle(proto)(feed))
    assert ranges == [step["name"] for step in engine.describe()["steps"]]
