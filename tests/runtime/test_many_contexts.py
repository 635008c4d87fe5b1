"""Contexts that share a GPU give the answers of one that has it to itself."""

import pytest

import glassrt
from tests.support.branching_models import inception, towers
from tests.support.contexts import run_together
from tests.support.models import TOLERANCE, assert_matches, oracle


def assert_right_together(proto, feed, seconds, **options):
    feeds = [{name: x * sign for name, x in feed.items()} for sign in (1, -1)]
    shapes = {name: x.shape for name, x in feed.items()}
    engine = glassrt.build(proto, "fp16", shapes, "cuda", **options)
    assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE["fp16"])
    runs, wrong = run_together(engine, feeds, contexts=8, seconds=seconds)
    assert runs >= 16 and not wrong


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make", [lambda: towers(128, 1024), lambda: inception(64, 14)], ids=["towers", "inception"]
)
def test_eight_tuned_contexts_at_once(make):
    """These have branches, and sums that are long enough to be split."""
    assert_right_together(*make(), seconds=1, opt_level=1)


def test_eight_contexts_on_the_mock(mock_gpu):
    mock_gpu()
    assert_right_together(*towers(length=3), seconds=0, opt_level=0)
