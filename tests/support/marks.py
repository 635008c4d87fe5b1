import pytest


def thorough(*values, unless=False):
    """Parameters of a test that CI has no time for."""
    return pytest.param(*values, marks=[] if unless else [pytest.mark.thorough])
