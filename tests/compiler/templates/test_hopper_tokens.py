"""Hopper's kernels for a few tokens. Without such a card they are only compiled."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.lowering import variants
from glassrt.compiler.templates.hopper.decoding import DecodingTactic
from glassrt.compiler.templates.hopper.few_rows import FewRowsTactic
from tests.compiler.templates.test_hopper import (
    assert_reads_only_its_length,
    assert_right,
    build,
    source_of,
)
from tests.compiler.templates.test_packed_matmul import check_twins, gated_mlp, layer, tactic_of
from tests.support.group_query import HEADS, attention_feed, attention_model
from tests.support.hopper_models import ATTENTIONS, PRODUCTS, rounded
from tests.support.marks import thorough
from tests.support.models import check, model, normal
from tests.support.packed_models import KINDS, OPSET, random_codes
from tests.support.stateful_models import decoder, decoder_shapes

DECODING = [
    DecodingTactic(8, 2, warps=8),
    DecodingTactic(2, 1, warps=4),
    DecodingTactic(1, 1, warps=16),
]
FEW_ROWS = [
    FewRowsTactic(8, 16, 4, warps=8),
    FewRowsTactic(16, 64, 1, warps=2),
    FewRowsTactic(4, 32, 3, warps=1),
    FewRowsTactic(4, 16, 2, resident=1, warps=8),
]
NARROW = [
    name for name in ATTENTIONS if name not in ("width-160", "width-256", "other-value-width")
]


@pytest.fixture
def using(monkeypatch):
    """Makes a tactic the first, at any size, in each step that it suits."""

    def install(tactic):
        def tactics_of(sources, tactics, sizes):
            suits = any(isinstance(tactic, x.tactic_type) and x.applies for x in sources)
            return [tactic, *tactics] if suits else tactics

        monkeypatch.setattr(variants, "with_tactics_of", tactics_of)

    return install


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tactic"), list(zip(NARROW, DECODING * 5)), ids=str)
def test_attention_matches_onnx_runtime(name, tactic, hopper, using):
    using(tactic)
    proto, feeds = ATTENTIONS[name]()
    assert_right(build(proto, feeds, "cuda"), proto, feeds)


@pytest.mark.gpu
def test_attention_in_bf16(hopper, using):
    using(DECODING[0])
    proto, feeds = ATTENTIONS["causal"]()
    assert_right(build(proto, feeds, "cuda", "bf16"), proto, feeds, "bf16")


@pytest.mark.parametrize("target", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sinks_a_window_and_a_cache_that_is_partly_filled(target, using):
    using(DECODING[0])
    feed = attention_feed(1, 3000, [2777, 1], sink=normal(HEADS, scale=2))
    proto = attention_model(feed, local_window_size=2500, softcap=1.5)
    engine = check(proto, *[feed][: target == "cuda"], target=target, precision="fp16")
    assert "barrier.cluster" in source_of(engine)


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", DECODING, ids=str)
def test_attention_reads_a_cache_only_up_to_its_length(hopper, using, tactic):
    using(tactic)
    shapes = decoder_shapes(300) | {"ids": ((1, 1), (2, 1), (3, 150))}
    engine = glassrt.build(decoder(), "fp16", shapes, "cuda", opt_level=0, state="auto")
    assert "barrier.cluster" in source_of(engine)
    assert_reads_only_its_length(engine, 1, 66, 1, 150, 3)


@pytest.mark.parametrize("name", [thorough(x, unless=x in ("width-40", "holes")) for x in NARROW])
def test_attention_compiles(name, using):
    using(DECODING[0])
    assert "mma.sync" in source_of(build(*ATTENTIONS[name](), "sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_packed_code_has_its_exact_value(kind, hopper, using):
    using(FEW_ROWS[0])
    codes = random_codes(kind, 128, 24)
    text = "(float[m,128] x) => (y) { w = DequantizeLinear(codes, one) y = MatMul(x, w) }"
    engine = glassrt.build(model(text, OPSET, codes=codes, one=1.0), "fp16", opt_level=0)
    assert tactic_of(engine).startswith("Hopper few rows")
    got = engine.run({"x": np.eye(128, dtype=np.float32)})["y"]
    np.testing.assert_array_equal(got, codes.astype(np.float32))


PACKED = {
    "zeros": (lambda: layer(4200, 301, "uint4", 32, True), 4200),
    "long-blocks": (lambda: layer(4096, 523, "int4", 128, False), 4096),
    "whole-rows": (lambda: layer(77, 4507, "int8", 0, False), 77),
    "two-bits": (lambda: layer(4160, 264, "uint2", 64, False), 4160),
    "gated": (lambda: gated_mlp(1024, 520), 1024),
}


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", FEW_ROWS, ids=str)
@pytest.mark.parametrize("name", PACKED)
def test_packed_weights_match_onnx_runtime(name, tactic, hopper, using):
    using(tactic)
    twins, depth = PACKED[name]
    engine = check_twins(
        twins(), {"x": rounded(3 if tactic.takes_norms else 19, depth)}, "cuda", "fp16"
    )
    assert tactic_of(engine).startswith("Hopper few rows")


@pytest.mark.parametrize("name", [thorough(x, unless=x == "gated") for x in PACKED])
def test_packed_weights_compile(name, using):
    using(FEW_ROWS[-1])
    twins, depth = PACKED[name]
    engine = glassrt.build(twins()[0], "fp16", {"x": (3, depth)}, "sm_90", opt_level=0)
    assert tactic_of(engine).startswith("Hopper few rows")


def normed_projection(norm):
    return model(
        f"""(float[m,1000] x, float[m,4400] r) => (y) {{ h = {norm}Normalization(x, gain)
            p = MatMul(h, w)  y = Add(p, r) }}""",
        23,
        gain=normal(1000),
        w=normal(1000, 4400, scale=0.03),
    )


@pytest.mark.parametrize("target", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("norm", "precision", "tactic"),
    [("RMS", "fp16", FEW_ROWS[3]), thorough("Layer", "bf16", FEW_ROWS[2])],
)
def test_plain_weights_take_a_norm_along(norm, precision, tactic, target, using):
    using(tactic)
    feeds = [{"x": normal(m, 1000) + 2, "r": normal(m, 4400)} for m in (1, 4, 3, 9)]
    shapes = {name: [(m, x.shape[1]) for m in (1, 1, 9)] for name, x in feeds[0].items()}
    feeds = feeds if target == "cuda" else []
    engine = check(
        normed_projection(norm), *feeds, target=target, precision=precision, shapes=shapes
    )
    first = engine.describe()["steps"][-1]["variants"][0]
    assert "sum_over_block(sum" in engine.describe()["kernels"][first["kernel"]]["source"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["odd-columns", "swiglu", "rotary", "activation-on-a-slice"])
def test_plain_weights_match_onnx_runtime(name, hopper, using):
    using(FEW_ROWS[0])
    proto, feeds = PRODUCTS[name]()
    assert_right(build(proto, feeds, "cuda"), proto, feeds)
