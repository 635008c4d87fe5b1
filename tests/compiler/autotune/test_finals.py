"""The best candidates of heavy steps meet again under sustained load."""

import contextlib
import types
from dataclasses import replace

import pytest

import glassrt
from glassrt.compiler import pipeline
from glassrt.compiler.autotune.autotuner import Autotuner, Card
from glassrt.compiler.autotune.finals import finalists, ranking
from glassrt.compiler.autotune.tactic_workload import TacticWorkload
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.templates.hopper.matmul_tactics import HopperMatmulTactic
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Trial
from glassrt.plan.work import Work
from glassrt.runner.race import race_seconds
from glassrt.runner.runner import NotRun, Runner
from glassrt.targets import resolve_target
from tests.support.models import model, normal


class Step:
    def __init__(self, *bursts, uses=1, per_byte=300, point="opt"):
        self.trials = [Trial(point, str(i), time) for i, time in enumerate(bursts)]
        self.uses, self.point, self.tactics = uses, point, []
        work = Work(per_byte * 1000, "float16", 1000, "linear")
        self.step = types.SimpleNamespace(step=types.SimpleNamespace(work=work))


def test_only_the_near_candidates_of_heavy_steps_meet_again():
    heavy = Step(105, None, 100, 113, 111, uses=16)
    crowded = Step(*range(206, 200, -1), uses=4)
    left_out = [
        Step(100, 150, uses=4),
        Step(10, 10.1, uses=20),
        Step(100, 101, per_byte=1),
        Step(900, 901, point="high"),
    ]
    found = finalists([crowded, *left_out, heavy], level=3)
    assert list(found.items()) == [(heavy, [2, 0, 4]), (crowded, [5, 4, 3, 2])]


@pytest.mark.parametrize(("shared", "entrants"), [(101, [1]), (104, [0, 1])])
def test_a_tile_that_loads_more_for_no_gain_in_a_burst_is_left_out(shared, entrants):
    step, alone = Step(100, shared, 102, uses=16), HopperMatmulTactic(2, 1, 256)
    step.tactics = [alone, replace(alone, cluster=(2, 1)), replace(alone, n=128)]
    step.trials = [replace(x, tactic=str(y)) for x, y in zip(step.trials, step.tactics)]
    assert finalists([step], level=3) == {step: entrants}


@pytest.mark.parametrize(
    "steps",
    [[Step(25, 26, uses=12)], [Step(100, 101, uses=8), Step(20, 21, uses=100, per_byte=1)]],
    ids=["short", "bound by memory"],
)
def test_a_model_that_leaves_the_card_cool_has_no_races(steps):
    assert not finalists(steps, level=5)


def test_races_keep_to_their_budget():
    steps = [Step(50, 51, 52, uses=200 - n) for n in range(100)]
    found = finalists(steps, level=4)
    assert list(found) == steps[: len(found)]
    assert 29 < len(found) * race_seconds([50, 51, 52]) <= 30


def test_only_higher_levels_race_a_small_share_of_a_run():
    steps = [Step(100, 101, uses=99), Step(100, 101)]
    assert [len(finalists(steps, level)) for level in (3, 4)] == [1, 2]


def test_the_sustained_time_decides():
    times = [(100, 120), (None, None), (102, 112), (101, None)]
    assert ranking([Trial("opt", "", a, sustained=b) for a, b in times]) == [2, 0, 3]


def test_a_narrow_lead_in_a_race_does_not_outweigh_a_far_better_burst():
    times = [(106, 119), (100, 120)]
    assert ranking([Trial("opt", "", a, sustained=b) for a, b in times]) == [1, 0]


def plan_with_races(folder, timings=None):
    """On the emulator, as if it were a card."""
    options = BuildOptions.parse("fp16")
    proto = model("(float[32,32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32))
    imported = import_model(read_model(proto), options)
    target = resolve_target("emulator", cache_dir=folder, timing_cache=timings)
    with contextlib.closing(Autotuner(target, 1)) as autotuner:
        autotuner.card, autotuner.level = Card(0, "a card", 1 << 30), 1
        builder = pipeline.start_plan(imported, options, autotuner.hardware)
        (step,) = pipeline.finish_plan(builder, options, autotuner.choose).steps
    return step


@pytest.fixture
def all_race(monkeypatch):
    monkeypatch.setattr(
        "glassrt.compiler.autotune.autotuner.finalists",
        lambda choices, level: {choice: [1, 2] for choice in choices},
    )


def test_a_race_decides_and_caches_keep_it(all_race, tmp_path, monkeypatch):
    timings = glassrt.TimingCache()
    step = plan_with_races(tmp_path / "first", timings)
    assert [bool(trial.sustained) for trial in step.trials] == [False, True, True, False]
    best = min(step.trials[1:3], key=lambda t: t.sustained * t.microseconds**2)
    assert step.variants[0].tactic == best.tactic
    monkeypatch.setattr(Runner, "_start", None)
    assert plan_with_races(tmp_path / "first").trials == step.trials
    carried = glassrt.TimingCache(timings.serialize())
    assert plan_with_races(tmp_path / "second", carried).trials == step.trials


def test_bursts_decide_if_the_race_fails(all_race, tmp_path, monkeypatch):
    def fail(*arguments):
        raise NotRun("it failed")

    monkeypatch.setattr(TacticWorkload, "race", fail)
    with pytest.warns(glassrt.GlassWarning, match="short trials decide"):
        step = plan_with_races(tmp_path)
    assert step.variants[0].tactic == min(step.trials, key=lambda t: t.microseconds).tactic


@pytest.mark.gpu
def test_a_heavy_model_is_tuned_at_the_power_limit(monkeypatch):
    monkeypatch.setattr("glassrt.compiler.autotune.finals._NEAR", 3)
    monkeypatch.setattr("glassrt.compiler.autotune.finals._LEAST_MODEL_MICROSECONDS", 0)
    proto = model(
        "(float16[4096,2048] x, float16[4096,2048] w) => (y) { y = Gemm<transB=1>(x, w) }"
    )
    (step,) = glassrt.build(proto, "fp16", target="cuda", opt_level=2).describe()["steps"]
    raced = [trial for trial in step["tried"] if "sustained" in trial]
    assert 2 <= len(raced) <= 4, step["tried"]
    assert all(0.5 < x["sustained"] / x["microseconds"] < 2 for x in raced), raced
