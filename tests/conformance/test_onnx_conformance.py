"""ONNX's node tests: all on cpu, a sample on kernels. `python -m tests.conformance` runs all."""

import pytest

from tests.conformance import cases, operators_page
from tests.conformance.judge import judge
from tests.conformance.known_failures import INSTALLED, KNOWN_FAILURES, TEST_COUNTS

SHARDS = 4
ONE_IN = {"cpu": 1, "emulator": 5, "cuda": 9}
# Another onnx has other tests, some for operators that did not exist, so only a rate is asked.
LEAST_PASS_RATE = 0.95


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(target, shard):
    names = cases.names()[:: ONE_IN[target]][shard::SHARDS]
    outcomes = [judge(name, target) for name in names if name not in KNOWN_FAILURES]
    failed = [f"{o.name} {o.verdict}: {o.reason}" for o in outcomes if o.verdict != "passed"]
    allowed = 0 if INSTALLED in TEST_COUNTS else (1 - LEAST_PASS_RATE) * len(names)
    assert len(failed) <= allowed, "\n".join(failed)
    assert not any(outcome.host_steps for outcome in outcomes)


@pytest.mark.skipif(INSTALLED not in TEST_COUNTS, reason="another onnx has other tests")
def test_the_selection():
    assert len(cases.names()) == TEST_COUNTS[INSTALLED]
    assert KNOWN_FAILURES.issubset(cases.names())


def test_the_operators_page_is_current():
    stored, fresh = operators_page.PAGE.read_text(), operators_page.page()
    if INSTALLED != operators_page.ONNX_VERSION:
        stored, fresh = (text.split(operators_page.LAST_HEADING)[0] for text in (stored, fresh))
    assert stored == fresh, "run: python -m tests.conformance.operators_page"
