import numpy as np
import pytest

import glassrt
from tests.support.models import check, model, normal


def with_ties(*shape, dtype=np.float32):
    return np.round(normal(*shape, scale=3)).astype(dtype)


@pytest.mark.parametrize("axis", ["", "<axis = 1>"])
def test_compress(target, axis):
    proto = model(f"(float[2,n] x, bool[m] keep) => (y) {{ y = Compress {axis} (x, keep) }}")
    masks = [[True, False, True], [False] * 5, [True] * 5, []]
    check(proto, *({"x": normal(2, 5), "keep": np.array(m, bool)} for m in masks), target=target)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_k_given_at_run_time(target, largest):
    proto = model(f"""(float[n,2] x, int64[1] k) => (best, place) {{
        best, place = TopK <axis = 0, largest = {largest}> (x, k)
    }}""")
    sizes = [(7, 3), (300, 300), (1, 1), (5, 0)]
    feeds = [{"x": with_ties(n, 2), "k": np.array([k])} for n, k in sizes]
    engine = check(proto, *feeds, target=target)
    with pytest.raises(glassrt.GlassError, match="larger than the axis"):
        engine.run({"x": normal(3, 2), "k": np.array([4])})


@pytest.mark.parametrize(("length", "k"), [(4200, 5), (700, 260), (513, 1), (256, 256)])
def test_top_k_over_several_rounds(target, length, k):
    proto = model(
        f"(int64[1,{length}] x) => (best, place) {{ best, place = TopK (x, k) }}", k=np.array([k])
    )
    check(proto, {"x": with_ties(1, length, dtype=np.int64) + 2**60}, target=target)


def test_top_k_takes_nan_as_largest(target):
    proto = model("(float16[6] x) => (best, place) { best, place = TopK (x, k) }", k=np.array([6]))
    x = np.array([0.0, np.nan, -np.inf, -0.0, np.inf, np.nan], np.float16)
    place = glassrt.build(proto, target=target, opt_level=0).run({"x": x})["place"]
    assert place.tolist() == [1, 5, 4, 0, 3, 2]


def test_top_k_of_a_selection_with_k_computed_from_data(target):
    proto = model(
        """(float[n] x) => (best, place, pair) {
            keep = Greater (x, zero)
            kept = Compress (x, keep)
            peak = ReduceMax (x)
            k = Cast <to = 7> (peak)
            best, place = TopK (kept, k)
            pair, _ = TopK (kept, two)
        }""",
        zero=0.0,
        two=np.array([2]),
    )
    check(proto, {"x": with_ties(40)}, {"x": with_ties(270)}, target=target)


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(target, centered):
    proto = model(f"""(float[b,n,4] boxes, float[b,2,n] scores, int64[1] most, float[1] iou,
            float[1] least) => (y) {{
        y = NonMaxSuppression <center_point_box = {centered}> (boxes, scores, most, iou, least)
    }}""")
    feeds = [
        {
            "boxes": np.abs(normal(b, n, 4)),
            "scores": with_ties(b, 2, n),
            "most": np.array([most]),
            "iou": np.float32([iou]),
            "least": np.float32([least]),
        }
        for b, n, most, iou, least in [
            (1, 300, 2**63 - 1, 0.05, -5),
            (2, 20, 3, 0.5, 0),
            (2, 20, 3, 0.5, 100),
            (1, 20, 0, 0.5, 0),
            (1, 0, 5, 0.5, 0),
        ]
    ]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize(
    "attributes", ["sorted = 1", "sorted = 0", "axis = 1, sorted = 0", "axis = -1"]
)
def test_unique(target, attributes):
    proto = model(f"""(float[m,n] x) => (y, first, inverse, counts) {{
        y, first, inverse, counts = Unique <{attributes}> (x)
    }}""")
    feeds = [{"x": np.round(normal(*shape)) + 0} for shape in [(2, 30), (1, 1), (3, 5)]]
    check(proto, *feeds, target=target)


def test_non_zero_of_a_long_tensor(target):
    proto = model("(bool[3,5500] x) => (y) { y = NonZero (x) }")
    check(proto, {"x": normal(3, 5500) > 1}, target=target)
