"""Hopper's attention for short sequences. Without such a card it is only compiled."""

import pytest

from glassrt.compiler.lowering import variants
from glassrt.compiler.templates.hopper.short_attention import ShortAttention, ShortAttentionTactic
from tests.compiler.templates.test_hopper import assert_right
from tests.compiler.templates.test_short_matmul import tactics_of
from tests.support.hopper_models import ATTENTIONS, build
from tests.support.marks import thorough

NAMES = [name for name in ATTENTIONS if name not in ("width-160", "width-256", "other-value-width")]
TACTICS = {
    "one-tile": ShortAttentionTactic(1, 2, warps=3),
    "two-tiles": ShortAttentionTactic(2, 1, warps=8),
}


@pytest.fixture
def preferring(monkeypatch):
    def install(tactic):
        def tactics_of(sources, tactics, sizes):
            serves = any(isinstance(x, ShortAttention) and x.applies for x in sources)
            return [TACTICS[tactic], *tactics] if serves else tactics

        monkeypatch.setattr(variants, "with_tactics_of", tactics_of)

    return install


def is_used(engine):
    return any(x.startswith("attention: short tile") for x in tactics_of(engine))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tactic"), list(zip(NAMES, [*TACTICS] * len(NAMES))))
def test_matches_onnx_runtime(name, tactic, hopper, preferring):
    preferring(tactic)
    proto, feeds = ATTENTIONS[name]()
    engine = build(proto, feeds, "cuda")
    assert is_used(engine)
    assert_right(engine, proto, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", TACTICS)
@pytest.mark.parametrize(("name", "precision"), [("bias", "fp16"), ("holes", "bf16")])
def test_keys_that_fit_one_trip(name, precision, tactic, hopper, preferring):
    preferring(tactic)
    proto, (_, *feeds) = ATTENTIONS[name]()
    engine = build(proto, feeds, "cuda", precision)
    assert is_used(engine)
    assert_right(engine, proto, feeds, precision)


@pytest.mark.parametrize("name", [thorough(name, unless=name == "holes") for name in NAMES])
def test_compiles(name, preferring):
    preferring("one-tile")
    assert is_used(build(*ATTENTIONS[name](), "sm_90"))
