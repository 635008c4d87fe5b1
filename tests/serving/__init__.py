import pytest

pytest.register_assert_rewrite("tests.serving.live.harness", "tests.serving.clients")
