"""What has been released keeps working. Additions pass; removals and changes do not."""

import pytest

from tests.public_api import broken_promises
from tests.support.command_line import ROOT, python


def test_everything_that_was_released_is_still_there():
    pytest.importorskip("httptools")
    done = python("-m", "tests.public_api", "--all")
    assert done.status == 0, done.err
    pinned = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert "def glassrt.Engine.run(inputs, debug=False)" in pinned
    assert broken_promises(pinned, set(done.out.splitlines())) == []


PINNED = ["def m.f(a, b=1, *, c='x', d=None)", "GET /v2"]


@pytest.mark.parametrize(
    "parameters",
    ["a, b=1, e=2, *, c='x', d=None", "a, b=1, *, e=2, d=None, c='x'", "a, b=1, *e, c='x', d=None"],
)
def test_an_addition_passes(parameters):
    assert broken_promises(PINNED, {f"def m.f({parameters})", "GET /v2", "GET /v3"}) == []


@pytest.mark.parametrize(
    "parameters",
    [
        "a, b=1, *, c='x'",
        "z, b=1, *, c='x', d=None",
        "a, e=2, b=1, *, c='x', d=None",
        "a, b=2, *, c='x', d=None",
        "a, b, *, c='x', d=None",
        "a, *, b=1, c='x', d=None",
        "a, /, b=1, *, c='x', d=None",
        "a, b=1, *, c='x', d=None, e",
    ],
)
def test_a_change_or_a_removal_fails(parameters):
    assert broken_promises(PINNED, {f"def m.f({parameters})"}) == PINNED
