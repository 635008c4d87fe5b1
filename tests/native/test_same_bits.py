"""An engine file gives the same bits from C++ as from Python."""

import random

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.runtime.target import gpu_architecture
from tests.compiler.templates import test_hopper
from tests.compiler.templates.test_descriptors import gram_matrix
from tests.compiler.templates.test_hopper import preferring  # noqa: F401
from tests.runtime.test_one_graph import two_steps
from tests.support import branching_models, hopper_models
from tests.support.marks import thorough
from tests.support.models import model, normal
from tests.support.template_models import MODELS
from tests.test_zoo import HEAVY, SIZES, profile
from zoo import zoo

HOPPER = hopper_models.PRODUCTS | hopper_models.ATTENTIONS
# Between them, these have each kind of tensor map.
SOME_OF_HOPPERS = ["residual", "batched", "conv-1d", "conv-strided", "conv-3d", "shared-keys"]
ZOO = SIZES | {f"{name}-small": sizes for name, sizes in HEAVY.items()}


def assert_same_bits(native, engine, *feeds):
    ours, theirs = native.load(engine).context(), engine.context()
    for feed in feeds:
        for context in (ours, theirs):
            context.seed(7)
        got, wanted = ours.run(feed), theirs.run(feed)
        assert got.keys() == wanted.keys()
        for name, array in wanted.items():
            assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
            assert got[name].tobytes() == array.tobytes(), name


def build(proto, *args, **options):
    """At level 0 no step calls cuBLASLt or cuDNN, so both runtimes launch the same kernels."""
    return glassrt.build(proto, *args, target="cuda", opt_level=0, **options)


@pytest.mark.parametrize("name", [thorough(x, unless=x in ("conv-stem", "scan")) for x in MODELS])
def test_every_template(native, name):
    proto, feed = MODELS[name]()
    assert_same_bits(native, build(proto, "fp16"), feed)


@pytest.mark.parametrize("weights", ["int4", thorough("int8"), thorough("fp8")])
def test_packed_weights(native, weights):
    proto = model("(float[n,128] x) => (y) { y = MatMul(x, w) }", w=normal(128, 32))
    assert_same_bits(native, build(proto, "fp16", weight_precision=weights), {"x": normal(2, 128)})


def test_random_numbers_after_the_same_seed(native):
    engine = build(model("(float[5] x) => (y) { y = RandomNormalLike(x) }"))
    assert_same_bits(native, engine, {"x": normal(5)})
    first, second = (native.load(engine).context() for _ in range(2))
    draws = {x.run({"x": normal(5)})["y"].tobytes() for x in (first, first, second)}
    assert len(draws) == 3


def test_tensor_maps(native, tactic_order):
    tactic_order(lambda _: [ContractionTactic(64, 64, 32, stages=3, tma=2)])
    proto = gram_matrix("float16[160,96] x", start=[8], end=[72], axis=[1], step=[1])
    assert_same_bits(native, build(proto, "fp16"), {"x": normal(160, 96, dtype=np.float16)})


def launches_of(gpu, context, feed, monkeypatch):
    """All that the driver is told of each kernel and tensor map. No kernel runs."""
    told, prepare = [], gpu._kernel

    def plain(x):
        """An address becomes its offset in its block."""
        if isinstance(x, list | tuple):
            return list(map(plain, x))
        blocks = gpu._held["allocation"] | gpu._held["reservation"]
        return int(x) - next((a for a in blocks if 0 <= int(x) - a < len(blocks[a])), 0)

    def kernel(config, function, pointers):
        _, grid, _, *words = prepare(config, function, pointers).args
        told.append(plain([grid, config.blockDimX, config.sharedMemBytes, words]))
        return lambda: None

    def noting(encode):
        return lambda *arguments: told.append(plain(arguments)) or encode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(gpu, "_kernel", kernel)
        patch.setattr(gpu, "_interpret", lambda *_: None)
        for name in ("cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col"):
            patch.setattr(gpu, name, noting(getattr(gpu, name)))
        context.run(feed)
    return {repr(x) for x in told}  # Python encodes equal tensor maps once


@pytest.mark.parametrize("name", [thorough(x, unless=x == "conv-strided") for x in SOME_OF_HOPPERS])
def test_hoppers_kernels_get_the_same_arguments(native_on_mock, name, preferring, monkeypatch):  # noqa: F811
    native, (proto, feeds) = native_on_mock(), HOPPER[name]()
    preferring("cooperative")
    engine = test_hopper.build(proto, feeds, "cuda")
    contexts = native.load(engine).context(), engine.context()
    ours, theirs = (launches_of(native.mock, x, feeds[0], monkeypatch) for x in contexts)
    assert ours == theirs and len(ours) > 2


def test_branches_get_the_same_edges_and_may_run_in_any_order(native_on_mock):
    native, (proto, feed) = native_on_mock(), branching_models.lookups()
    engine, graphs = build(proto), native.mock._held["executable graph"]
    contexts = engine.context(), native.load(engine).context()
    for seed in range(2):
        native.mock.shuffler = random.Random(seed)
        theirs, ours = (context.run(feed) for context in contexts)
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    theirs, ours = (
        [sorted(map(graph.nodes.index, node.after)) for node in graph.nodes]
        for graph in graphs.values()
    )
    assert ours == theirs and any(after != [n] for n, after in enumerate(ours[1:]))


@pytest.mark.parametrize("graphs", [True, False])
def test_launches_are_early_as_in_python(native_on_mock, graphs):
    native, (proto, feed) = native_on_mock(), two_steps()
    engine, gpu = build(proto), native.mock
    native.load(engine).context(graphs).run(feed)
    assert (gpu.early_edges, gpu.early_launches) == ((1, 0) if graphs else (0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", SOME_OF_HOPPERS)
def test_hoppers_kernels(native, name, preferring):  # noqa: F811
    if gpu_architecture(0) != 90:
        pytest.skip("it needs sm_90")
    preferring("cooperative")
    proto, feeds = HOPPER[name]()
    assert_same_bits(native, test_hopper.build(proto, feeds, "cuda"), *feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(native, name):
    feeds = [zoo.inputs(name, **sizes) for sizes in ZOO[name]]
    with build(zoo.make(name), "fp16", profile(name)) as engine:
        assert_same_bits(native, engine, *feeds)
