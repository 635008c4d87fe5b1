"""Hopper's matmul for short steps. Without such a card it is only compiled."""

import pytest

import glassrt
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.lowering import variants
from glassrt.compiler.templates.hopper.short_matmul import ShortMatmul
from glassrt.compiler.templates.hopper.short_tactics import ShortTactic
from glassrt.compiler.templates.windowed_operand import WINDOWS_LABEL
from glassrt.plan.plan import Trial
from tests.compiler.calibration.test_eight_bit import LOSS, residual_net
from tests.compiler.templates.test_hopper import assert_right
from tests.support import hopper_models
from tests.support.hopper_models import build, convolution, linear, rounded, separable
from tests.support.marks import thorough
from tests.support.models import oracle, relative_error
from tests.support.volume_models import same

# Each orders a step's short tactics, of which the last is taken.
SCHEDULES = {
    "split": lambda t: (t.splits, t.n, t.m),
    "tall": lambda t: (t.splits == 1, t.m, t.n, -t.stages),
    "low": lambda t: (t.splits == 3, -t.m, -t.n),
}


def residual(depth, width):
    proto, _ = hopper_models.residual(depth, width)
    return proto, [{"x": rounded(n, depth), "r": rounded(n, width, seed=1)} for n in (131, 1, 300)]


MODELS = {
    "residual": lambda: residual(200, 144),
    "ragged-columns": lambda: residual(136, 24),
    "odd-columns": lambda: residual(136, 77),
    "long-sum": lambda: (linear(1736, 48), [{"x": rounded(n, 1736)} for n in (100, 5)]),
    "lookup": hopper_models.lookup,
    "concatenated": hopper_models.concatenated,
    "conv": lambda: convolution(2, 72, 3, same(2), (2, 9, 7), (1, 3, 2)),
    "conv-strided": lambda: convolution(
        2, 40, 3, "strides=[2,3], dilations=[1,2], pads=[0,2,1,0]", (3, 11, 17)
    ),
    "conv-3d": lambda: convolution(3, 32, 3, "strides=[2,1,1], pads=[1,0,1,1,1,0]", (1, 5, 5, 6)),
    "conv-concatenated": hopper_models.skip_connection,
    "conv-shortcut": hopper_models.PRODUCTS["conv-shortcut-uneven"],
}
WINDOWED = {
    "depthwise": lambda: separable(144, 24, 1, (1, 8, 12)),
    "depthwise-strided": lambda: separable(328, 64, 2, (1, 13, 13), (1, 14, 15)),
    "pooled": lambda: separable(64, 32, 2, (2, 9, 11), windows="MaxPool<{at}>(e)"),
}
MODELS |= WINDOWED


@pytest.fixture
def preferring(monkeypatch):
    """Makes a short tactic the first in each step that has one, and the windows worth taking."""
    choose = Autotuner.choose

    def timed(self, choices):
        choose(self, choices)
        for choice in choices:
            choice.trials = [Trial(choice.point, choice.winner.label, 2.0)]

    def install(schedule):
        def tactics_of(sources, tactics, sizes):
            found = [
                tactic for x in sources if isinstance(x, ShortMatmul) for tactic in x.tactics(sizes)
            ]
            return [*sorted(found, key=SCHEDULES[schedule])[-1:], *tactics]

        monkeypatch.setattr(variants, "with_tactics_of", tactics_of)
        monkeypatch.setattr(Autotuner, "choose", timed)

    return install


def tactics_of(engine):
    return [step["tactic"] for step in engine.describe()["steps"]]


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(name, schedule, hopper, preferring):
    preferring(schedule)
    proto, feeds = MODELS[name]()
    engine = build(proto, feeds, "cuda")
    assert any("short tile" in tactic for tactic in tactics_of(engine))
    assert tactics_of(engine)[-1].endswith(WINDOWS_LABEL) == (name in WINDOWED)
    assert_right(engine, proto, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv", "depthwise"])
def test_bf16(name, hopper, preferring):
    preferring("split")
    proto, feeds = MODELS[name]()
    assert_right(build(proto, feeds, "cuda", "bf16"), proto, feeds, "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["split", "tall"])
def test_int8(schedule, hopper, preferring):
    preferring(schedule)
    proto, feeds = residual_net()
    shapes = {"x": feeds[0]["x"].shape}
    engine = glassrt.build(proto, "int8", shapes, "cuda", samples=feeds, opt_level=0)
    assert any("int8: short tile" in tactic for tactic in tactics_of(engine))
    assert relative_error(engine.run(feeds[0])["y"], oracle(proto)(feeds[0])["y"]) < LOSS["int8"]


@pytest.mark.gpu
def test_an_overflow_is_noticed(hopper, preferring):
    preferring("split")
    proto, feed = linear(256, 96, "y = LayerNormalization(p, bias)"), {"x": rounded(200, 256)}
    engine = build(proto, [feed], "cuda")
    feed["x"][131] = 60000
    with pytest.warns(glassrt.GlassWarning, match="FP16"):
        assert_right(engine, proto, [feed])


QUICK = ("odd-columns", "conv-concatenated", "depthwise")


@pytest.mark.parametrize("name", [thorough(name, unless=name in QUICK) for name in MODELS])
def test_compiles(name, preferring):
    preferring("split")
    tactics = tactics_of(build(*MODELS[name](), "sm_90"))
    assert "short tile" in tactics[-1] and tactics[-1].endswith(WINDOWS_LABEL) == (name in WINDOWED)


def test_it_asks_for_the_largest_carveout(mock_gpu, preferring):
    preferring("split")
    gpu = mock_gpu()
    glassrt.load(build(*MODELS["odd-columns"](), "sm_90").serialize(), rebuild=False)
    assert gpu.carveouts and set(gpu.carveouts) == {100}


def test_a_refit_keeps_the_tactics_that_were_timed(monkeypatch):
    choose, (proto, feeds) = Autotuner.choose, separable(32, 16, 1, (1, 4, 4))

    def timed(self, choices):
        for choice in choices:
            choice.tactics.sort(key=lambda tactic: not isinstance(tactic, ShortTactic))
        choose(self, choices)
        for choice in choices:
            choice.trials = [Trial(choice.point, choice.winner.label, 2.0)]

    with monkeypatch.context() as patch:
        patch.setattr(Autotuner, "choose", timed)
        engine = build(proto, feeds, "sm_90")
    before = tactics_of(engine)
    assert "short tile" in before[-1] and before[-1].endswith(WINDOWS_LABEL)
    engine.refit({"b": rounded(32)})
    assert tactics_of(engine) == before


def test_it_is_chosen_only_by_timing():
    assert not any("short" in x for x in tactics_of(build(*MODELS["long-sum"](), "sm_90")))
