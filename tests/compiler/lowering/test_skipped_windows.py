"""A pointwise convolution does the work of the windows before it, where that is timed as faster."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.lowering import skipped_steps
from glassrt.compiler.templates.windowed_operand import WINDOWS_LABEL, WindowedOperandTemplate
from glassrt.plan.plan import Trial
from tests.compiler.lowering.test_skipped_norms import skips, variants_for
from tests.support.hopper_models import separable
from tests.support.models import TOLERANCE, assert_matches, oracle


@pytest.fixture
def timing(monkeypatch):
    """Each step takes 2 µs, but one with the windows takes what the test says."""
    choose = Autotuner.choose

    def install(together):
        def timed(self, choices):
            choose(self, choices)
            for choice in choices:
                windowed = isinstance(choice.step.template, WindowedOperandTemplate)
                choice.trials = [
                    Trial(choice.point, choice.winner.label, together if windowed else 2.0)
                ]

        monkeypatch.setattr(Autotuner, "choose", timed)
        monkeypatch.setattr(skipped_steps._Windows, "is_worth_trying", lambda *arguments: True)

    return install


def build(proto, feeds, target="emulator"):
    shapes = {"x": [feeds[0]["x"].shape, feeds[0]["x"].shape, feeds[-1]["x"].shape]}
    return glassrt.build(proto, "fp16", shapes, target, opt_level=0)


def test_small_images_skip_the_windows_and_larger_ones_keep_them(timing, kernel_target):
    timing(3.9)
    proto, feeds = separable(16, 16, 2, (1, 5, 6), (3, 5, 6))
    engine = build(proto, feeds, kernel_target)
    assert [skips(engine, feed) for feed in feeds] == [True, False]
    assert variants_for(engine, feeds[0])[-1].tactic.endswith(WINDOWS_LABEL)
    for feed in feeds:
        assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE["fp16"])
    assert_matches(engine.context(debug=True).run(feeds[0]), engine.run(feeds[0]), 0)


@pytest.mark.parametrize("together", [4.1, None])
def test_they_stay_apart_unless_together_is_faster(timing, together):
    timing(together)
    proto, feeds = separable(16, 16, 1, (1, 4, 4))
    assert not skips(build(proto, feeds), feeds[0])


def test_large_windows_stay_apart(timing):
    timing(1.0)
    proto, feeds = separable(16, 16, 1, (1, 6, 6), windows="MaxPool<kernel_shape=[5, 5]>(e)")
    assert not skips(build(proto, feeds), feeds[0])


def test_an_overflow_of_the_windows_is_still_noticed(timing):
    timing(1.0)
    proto, feeds = separable(16, 16, 1, (1, 4, 4))
    (taps,) = (x for x in proto.graph.initializer if x.name == "taps")
    taps.raw_data = np.full(taps.dims, 200, np.float32).tobytes()
    engine, feed = build(proto, feeds), {"x": feeds[0]["x"] * 300}
    assert skips(engine, feed)
    with pytest.warns(glassrt.GlassWarning, match="FP16"):
        assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE["fp16"])
