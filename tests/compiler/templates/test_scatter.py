import numpy as np
import pytest

import glassrt
from tests.support.marks import thorough
from tests.support.models import check, model, normal, oracle, step_titles


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_nd_applies_repeated_updates_in_order(target, reduction):
    proto = model(f"""(float[n,3,w] x, int64[m,2] at, float[m,w] new) => (float[n,3,w] y) {{
        y = ScatterND <reduction = "{reduction}"> (x, at, new)
    }}""")
    fold = {"add": np.add, "mul": np.multiply, "max": max, "min": min}.get(reduction)
    engine = glassrt.build(proto, target=target, opt_level=0)
    for n, m, w in [(4, 30, 5), (40, 300, 1), (3, 0, 2), (3, 1, 2)]:
        x, at, new = normal(n, 3, w), integers(-3, 3, m, 2), normal(m, w)
        expected = x.copy()
        for (i, j), row in zip(at, new):
            expected[i, j] = list(map(fold, expected[i, j], row)) if fold else row
        np.testing.assert_array_equal(engine.run({"x": x, "at": at, "new": new})["y"], expected)


@pytest.mark.parametrize(
    ("kind", "reduction"), [("float", "none"), ("int64", "add"), ("int8", "max"), ("bool", "add")]
)
def test_scatter_elements(target, kind, reduction):
    proto = model(f"""({kind}[n,6] x, int32[m,9] at, {kind}[m,9] new) => ({kind}[n,6] y) {{
        y = ScatterElements <axis = -1, reduction = "{reduction}"> (x, at, new)
    }}""")
    dtype = np.float32 if kind == "float" else kind
    feed = {
        "x": integers(0, 2, 4, 6).astype(dtype),
        "at": integers(-6, 6, 3, 9).astype(np.int32),
        "new": integers(-1, 2, 3, 9).astype(dtype),
    }
    check(proto, feed, target=target)


@pytest.mark.parametrize("kind", ["float", "int64", thorough("uint64"), thorough("int8")])
def test_scatter_mean_counts_the_old_value_and_does_not_overflow(target, kind):
    proto = model(
        f"""({kind}[n,3] x, int64[m,1] at, {kind}[m,3] new) => ({kind}[n,3] y) {{
            y = ScatterND <reduction = "mean"> (x, at, new)
        }}""",
        opset=29,
    )
    dtype = np.dtype("float32" if kind == "float" else kind)
    limits = (np.finfo if kind == "float" else np.iinfo)(dtype)
    choices = np.array([limits.min, limits.min + 1, limits.max, 7], dtype)
    x, new, at = choices[integers(0, 4, 4, 3)], choices[integers(0, 4, 6, 3)], [0, -4, 2, 0, 3, -1]
    rows = [np.vstack([x[i], new[np.mod(at, 4) == i]]).astype(object) for i in range(4)]
    expected = [r.sum(0) / len(r) if kind == "float" else r.sum(0) // len(r) for r in rows]
    engine = glassrt.build(proto, target=target, opt_level=0)
    got = engine.run({"x": x, "at": np.array(at)[:, None], "new": new})["y"]
    np.testing.assert_array_equal(got, np.array(expected, dtype), strict=True)


def test_scatter_at_constant_positions_needs_no_sort(target):
    proto = model(
        """(float[5,4] x, float[2,4] new) => (float[5,4] y) {
            y = ScatterND <reduction = "add"> (x, at, new)
        }""",
        at=np.array([[3], [-5]]),
    )
    engine = check(proto, {"x": normal(5, 4), "new": normal(2, 4)}, target=target)
    assert not any("sort" in title for title in step_titles(engine))


def test_scatter_out_of_range_fails_and_the_engine_goes_on(target):
    proto = model("""(float[4] x, int64[m,1] at, float[m] new) => (float[4] y) {
        y = ScatterND (x, at, new)
    }""")
    engine = glassrt.build(proto, target=target, opt_level=0)
    feed = {"x": normal(4), "at": np.array([[1], [3]]), "new": normal(2)}
    with pytest.raises(glassrt.GlassError, match="out of range"):
        engine.run(feed | {"at": np.array([[1], [4]])})
    np.testing.assert_array_equal(engine.run(feed)["y"], oracle(proto)(feed)["y"])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13])])
def test_tensor_scatter(target, mode, starts):
    proto = model(
        f"""(float[b,2,n,3] cache, float[b,2,m,3] new, int64[b] at) => (float[b,2,n,3] y) {{
            y = TensorScatter <mode = "{mode}"> (cache, new, at)
        }}""",
        opset=24,
    )
    feed = {"cache": normal(2, 2, 5, 3), "new": normal(2, 2, 2, 3), "at": np.array(starts)}
    check(proto, feed, target=target)
