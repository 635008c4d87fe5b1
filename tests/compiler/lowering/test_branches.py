import random

import numpy as np
import pytest

import glassrt
from glassrt.compiler import pipeline
from glassrt.compiler.lowering import arena, branches, verify
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.plan.order import ancestry
from glassrt.plan.plan import Place
from tests.support import branching_models as models
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, oracle


def build(proto, feed, target="emulator", **options):
    shapes = {name: array.shape for name, array in feed.items()}
    return glassrt.build(proto, "fp32", shapes, target, opt_level=0, **options)


def plan_of(engine):
    return engine._programs.general.plan


def pairs_side_by_side(engine):
    after = ancestry([step.waits for step in plan_of(engine).steps])
    return int(np.tril(~after, -1).sum())


def in_any_order(gpu, engine, feed, orders=4):
    """The mock takes the latest node first, and then seeded orders."""
    context = engine.context()
    for seed in range(orders):
        gpu.shuffler = random.Random(seed) if seed else None
        yield context.run(feed)


@pytest.mark.parametrize("make", ["heads", "selection", thorough("towers"), thorough("inception")])
def test_branches_are_right_in_any_order(mock_gpu, make):
    gpu, (proto, feed) = mock_gpu(), getattr(models, make)()
    engine = glassrt.load(build(proto, feed, "cuda").serialize(), rebuild=False)
    assert pairs_side_by_side(engine) > 8
    for outputs in in_any_order(gpu, engine, feed):
        assert_matches(outputs, oracle(proto)(feed))


@pytest.mark.gpu
@pytest.mark.parametrize("make", ["heads", "selection", "towers", "inception", "lookups"])
def test_branches_give_the_same_bits_as_list_order(make):
    proto, feed = getattr(models, make)()
    engine = build(proto, feed, "cuda")
    # They alternate, so what a missing wait would read is the other's.
    feeds = [feed, {name: x[::-1].copy() if x.ndim else x for name, x in feed.items()}]
    feeds[1] = {name: -x if x.dtype == np.float32 else x for name, x in feeds[1].items()}
    in_order, context = list(map(engine.context(graphs=False).run, feeds)), engine.context()
    assert_matches(in_order[0], oracle(proto)(feed))
    for turn in range(200):
        assert_matches(context.run(feeds[turn % 2]), in_order[turn % 2], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["trunk", "first", "second"])
def test_forks_and_joins_wait_for_the_end_of_a_slow_kernel(slow, monkeypatch):
    """Every kernel starts early, whichever of its predecessors it shares a stream with."""
    monkeypatch.setattr(branches, "_FILLS_THE_CARD", 1e6)
    monkeypatch.setattr(branches, "_CROSSING", 0)
    depths = {name: 8192 if name == slow else 16 for name in ("trunk", "first", "second")}
    proto = model(
        """(float[16, 16] x) => (y) {
            a = MatMul(x, up_trunk)  b = Relu(a)  t = MatMul(b, trunk)
            c = MatMul(t, up_first)  d = Relu(c)  e = MatMul(d, first)  u = Softmax<axis=0>(t)
            f = MatMul(u, up_second)  g = Relu(f)  h = MatMul(g, second)  y = MatMul(e, h) }""",
        **{f"up_{name}": normal(16, n) for name, n in depths.items()},
        **{name: normal(n, 16, scale=n**-0.5) for name, n in depths.items()},
    )
    feeds = [{"x": normal(16, 16, seed=seed, scale=0.25)} for seed in range(2)]
    monkeypatch.setattr(ContractionTemplate, "tactics", lambda *_: [ContractionTactic(16, 16, 16)])
    engine = build(proto, feeds[0], "cuda")
    assert pairs_side_by_side(engine)
    expected, context = list(map(oracle(proto), feeds)), engine.context()
    for turn in range(20):
        assert_matches(context.run(feeds[turn % 2]), expected[turn % 2])


def test_a_shortcut_runs_beside_the_main_path():
    proto = model(
        """(float[8, 16] x) => (y) {
            s = Softmax(x)  p = MatMul(s, w_a)  a = Relu(p)  q = MatMul(a, w_a)  b = Relu(q)
            main = MatMul(b, w_a)  r = Relu(s)  shortcut = MatMul(r, w_b)
            y = Add(main, shortcut) }""",
        **models.weights("a", "b"),
    )
    feed = {"x": normal(8, 16)}
    engine = build(proto, feed)
    assert [step.waits for step in plan_of(engine).steps][-2:] == [[0], None]
    assert_matches(engine.run(feed), oracle(proto)(feed))


def test_the_mock_shows_an_arena_that_ignores_the_branches(mock_gpu, monkeypatch):
    gpu, (proto, feed) = mock_gpu(), models.towers()
    monkeypatch.setattr(arena, "_unordered", lambda plan, lives: False)
    with pytest.raises(glassrt.BuildError, match="neither waits for the other"):
        build(proto, feed, "cuda")
    monkeypatch.setattr(verify, "_check_branches", lambda plan, sizes: None)
    expected, engine = oracle(proto)(feed)["y"], build(proto, feed, "cuda")
    assert not all(
        np.allclose(x["y"], expected, atol=1e-3) for x in in_any_order(gpu, engine, feed)
    )
    assert_matches(engine.context(graphs=False).run(feed), {"y": expected})


def test_the_verifier_finds_a_missing_wait():
    plan = plan_of(build(*models.towers()))
    plan.steps[2].waits = []
    with pytest.raises(glassrt.BuildError, match="neither waits for the other"):
        verify.verify_plan(plan, plan.signature.typical_sizes())


def test_each_tower_waits_only_for_itself():
    steps = build(*models.towers()).describe()["steps"]
    names = [step["name"] for step in steps]
    waits = [list(map(names.index, step["waits"])) for step in steps]
    assert waits == [[], [0], [1], [2], [], [4], [5], [6], [3, 7]]


def test_a_chain_says_what_each_step_waits_for(target):
    proto = model(
        f"(float[8, 16] x) => (a) {{ {models.chain('a', 'x', 2)} }}", **models.weights("a")
    )
    first, second = glassrt.build(proto, target=target, opt_level=0).describe()["steps"]
    assert (first["waits"], second["waits"]) == ([], [first["name"]])


def test_a_branch_has_to_be_worth_its_waits(monkeypatch):
    assert pairs_side_by_side(build(*models.towers(length=1)))
    monkeypatch.setattr(branches, "_CROSSING", 2.0)
    assert not pairs_side_by_side(build(*models.towers(length=1)))


def test_steps_that_fill_the_card_keep_their_order_and_their_arena(monkeypatch):
    proto, feed = models.towers(rows=4096)
    engine = build(proto, feed)
    monkeypatch.setattr(pipeline, "plan_branches", lambda builder: [])
    assert plan_of(engine).buffers == plan_of(build(proto, feed)).buffers
    assert not pairs_side_by_side(engine)


def test_branches_do_not_enlarge_the_arena_of_a_profile_s_large_shapes():
    proto, _ = models.towers()
    for most, expected in ((64, True), (1 << 20, False)):
        shapes = dict.fromkeys("xz", ((1, 16), (8, 16), (most, 16)))
        assert (
            bool(pairs_side_by_side(glassrt.build(proto, "fp32", shapes, "emulator"))) == expected
        )


def test_a_memory_limit_keeps_list_order():
    assert not pairs_side_by_side(build(*models.towers(), memory_limit="64MiB"))


def test_split_sums_on_two_branches_count_in_different_places(monkeypatch):
    split = ContractionTactic(16, 16, 16, splits=2)
    whole = ContractionTactic(16, 16, 16)
    monkeypatch.setattr(ContractionTemplate, "tactics", lambda self, sizes: [split, whole])
    proto, feed = models.towers(width=32)
    engine = build(proto, feed)
    assert_matches(engine.run(feed), oracle(proto)(feed))
    assert [b.position for b in plan_of(engine).buffers if b.place is Place.COUNTERS] == [0, 1]
    monkeypatch.setattr(pipeline, "separate_counters", lambda plan, lanes: None)
    with pytest.raises(glassrt.BuildError, match="neither waits for the other"):
        build(proto, feed)


def test_a_fault_on_either_branch_is_reported_once(mock_gpu):
    gpu, (proto, feed) = mock_gpu(), models.lookups()
    engine = build(proto, feed, "cuda")
    assert plan_of(engine).resets_status and pairs_side_by_side(engine)
    context = engine.context()
    for seed, (name, node) in enumerate(("ix", "jz")):
        gpu.shuffler = random.Random(seed)
        with pytest.raises(glassrt.InputError, match=f'"{node}": an index is out of range'):
            context.run(feed | {name: feed[name] + 1})
        assert_matches(context.run(feed), oracle(proto)(feed))


def test_a_step_without_work_passes_its_waits_on(mock_gpu):
    gpu = mock_gpu()
    proto = model(
        f"""(float[n, 16] x, float[m, 16] z) => (y) {{
            {models.chain("a", "x", 4)}  {models.chain("b", "z", 4)}
            both = Concat<axis=0>(a, b)  y = Softmax<axis=0>(both) }}""",
        **models.weights("a", "b"),
    )
    shapes = dict.fromkeys("xz", ((0, 16), (8, 16), (8, 16)))
    engine, (_, feed) = glassrt.build(proto, "fp32", shapes, "cuda", opt_level=0), models.towers()
    assert pairs_side_by_side(engine)
    for name in "xz":
        given = feed | {name: feed[name][:0]}
        for outputs in in_any_order(gpu, engine, given, orders=2):
            assert_matches(outputs, oracle(proto)(given))


def test_a_plan_whose_waits_point_forward_is_refused():
    engine = build(*models.towers(), "sm_90")
    plan_of(engine).steps[1].waits = [1]
    with pytest.raises(glassrt.GlassError, match="not before it"):
        glassrt.load(engine.serialize(), "sm_90", rebuild=False)


def test_a_debug_run_takes_the_steps_of_branches_one_by_one(kernel_target):
    proto, feed = models.heads()
    engine = build(proto, feed, kernel_target)
    assert any(step.waits for step in plan_of(engine).steps)
    with engine.context(debug=True) as context:
        assert_matches(context.run(feed), oracle(proto)(feed))
