"""The built-in plugins for suppression, and those that are ONNX operators under another name."""

import re
from pathlib import Path

import numpy as np
import pytest

import glassrt
from glassrt.compiler.frontend.ops.tensorrt import built_in_op_types, detection
from glassrt.compiler.frontend.ops.tensorrt.retired import REPLACEMENTS
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.sampling_models import plugin_node

DETECTIONS = ("count", "found", "best", "classes")
PAGE = Path(__file__).parents[3] / "docs" / "tensorrt-operators.md"


def run(op, feed, target, precision="fp32", **details):
    proto = plugin_node(op, feed, **details)
    return glassrt.build(proto, precision, target=target, opt_level=0).run(feed)


def crowd(*shape, seed=0, scale=1.0):
    """Corners of boxes that overlap a lot, and that partly stick out of the unit square."""
    rng = np.random.default_rng(seed)
    centres, halves = rng.uniform(0.1, 0.9, (*shape, 2)), rng.uniform(0.1, 0.3, (*shape, 2))
    return np.float32(np.concatenate([centres - halves, centres + halves], -1) * scale)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def overlap(a, b, extra=0, caffe=True):
    (a0, a1), (b0, b1) = (np.sort(np.float64(box).reshape(2, 2), 0) for box in (a, b))
    sides = np.minimum(a1, b1) - np.maximum(a0, b0)
    shared = ((sides if min(sides) >= 0 else np.zeros(2)) + (extra if caffe else 0)).prod()
    return shared / ((a1 - a0 + extra).prod() + (b1 - b0 + extra).prod() - shared)


def greedy(boxes, scores, pairs, drops, limit):
    """The (box, class) pairs of one image that are kept, best first."""
    boxes, kept = np.broadcast_to(boxes.reshape(len(boxes), -1, 4), (*scores.shape, 4)), []
    for pair in sorted(pairs, key=lambda pair: -scores[pair]):
        if len(kept) < limit and not any(drops(boxes, pair, other) for other in kept):
            kept.append(pair)
    return [(boxes[pair], scores[pair], pair[1], pair[0]) for pair in kept]


def efficient(boxes, scores, least, iou, limit, background=-1, agnostic=False, most=5000):
    def drops(boxes, a, b):
        return (agnostic or a[1] == b[1]) and overlap(boxes[a], boxes[b]) >= iou

    for own_boxes, own in zip(boxes, scores):
        pairs = [p for p in np.ndindex(own.shape) if own[p] >= least and p[1] != background]
        yield greedy(own_boxes, own, sorted(pairs, key=lambda p: -own[p])[:most], drops, limit)


def padded(images, limit, classes=np.int32, no_class=0):
    images = list(images)
    results = [np.zeros((len(images), limit, *tail), np.float32) for tail in ([4], [], [])]
    results[2] += no_class
    for image, kept in enumerate(images):
        for place, found in enumerate(kept):
            for result, item in zip(results, found):
                result[image, place] = item
    counts = np.int32([[len(kept)] for kept in images]).reshape(-1, 1)
    return dict(zip(DETECTIONS, [counts, *results[:2], results[2].astype(classes)]))


@pytest.mark.parametrize(
    ("per_class", "agnostic", "background", "limit"), [(0, 0, -1, 40), (1, 0, 1, 8), (0, 1, 0, 30)]
)
def test_efficient_nms(per_class, agnostic, background, limit, target):
    feed = {"boxes": crowd(3, 25, 3) if per_class else crowd(3, 25), "scores": uniform(3, 25, 3)}
    feed["boxes"][:, ::4] = feed["boxes"][:, ::4][..., [2, 1, 0, 3]]  # corners in either order
    feed["scores"][1] *= 0.1  # an image with nothing in it
    settings = {"score_threshold": 0.3, "iou_threshold": 0.3, "max_output_boxes": limit}
    settings |= {"class_agnostic": agnostic, "background_class": [background], "domain": "TRT"}
    dynamic = dict.fromkeys(feed, ("n", "b") if per_class else ())
    got = run("EfficientNMS_TRT", feed, target, outputs=DETECTIONS, dynamic=dynamic, **settings)
    assert_matches(
        got, padded(efficient(*feed.values(), 0.3, 0.3, limit, background, agnostic), limit)
    )


@pytest.mark.parametrize(("coding", "images"), [(0, 2), (1, 1), (1, None)])
def test_efficient_nms_decodes_boxes_and_scores(coding, images, target):
    feed = {"boxes": abs(crowd(2, 20)), "scores": normal(2, 20, 2)}
    boxes = np.float64(feed["boxes"])
    if images:
        feed["anchors"] = anchors = abs(crowd(images, 20, seed=1)) + np.float32([0, 0, 0.5, 0.5])
    if coding == 0:
        boxes += anchors
    else:
        centre, size = boxes[..., :2], boxes[..., 2:]
        if images:
            centre, size = (
                centre * anchors[..., 2:] + anchors[..., :2],
                np.exp(size) * anchors[..., 2:],
            )
        boxes = np.concatenate([centre - size / 2, centre + size / 2], -1)
    settings = {"score_threshold": 0.4, "max_output_boxes": 9, "score_activation": 1}
    got = run("EfficientNMS_TRT", feed, target, outputs=DETECTIONS, box_coding=coding, **settings)
    assert_matches(got, padded(efficient(boxes, 1 / (1 + np.exp(-feed["scores"])), 0.4, 0.5, 9), 9))


def test_efficient_nms_includes_both_thresholds(target):
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [8, 8, 9, 9]]])
    feed = {"boxes": boxes, "scores": np.float32([[[0.9], [0.8], [0.25], [np.nan]]])}
    settings = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_output_boxes": 3}
    got = run("EfficientNMS_TRT", feed, target, outputs=DETECTIONS, **settings)
    np.testing.assert_array_equal(got["best"], np.float32([[0.9, 0.25, 0]]))


def test_efficient_nms_looks_only_at_the_best_candidates(target, monkeypatch):
    """More than one block of the kernel, so classes are also compared across blocks."""
    monkeypatch.setattr(detection, "_CANDIDATES", 300)
    feed = {"boxes": crowd(1, 200), "scores": uniform(1, 200, 2)}
    settings = {"score_threshold": 0.0, "iou_threshold": 0.2, "max_output_boxes": 50}
    got = run("EfficientNMS_TRT", feed, target, outputs=DETECTIONS, **settings)
    assert_matches(got, padded(efficient(*feed.values(), 0, 0.2, 50, most=300), 50))


@pytest.mark.parametrize("boxes", [233, 2])
def test_long_rows_of_equal_scores_are_taken_in_order(boxes, target, monkeypatch):
    monkeypatch.setattr(detection, "_CANDIDATES", 9)
    feed = {"boxes": crowd(2, boxes), "scores": np.round(uniform(2, boxes, 3) * 80) / 80}
    settings = {"score_threshold": 0.0, "iou_threshold": 0.9, "max_output_boxes": 12}
    proto = plugin_node(
        "EfficientNMS_TRT", feed, DETECTIONS, dynamic=dict.fromkeys(feed, (2, "b")), **settings
    )
    shapes = {name: [(2, n, x.shape[2]) for n in (1, 233, 233)] for name, x in feed.items()}
    got = glassrt.build(proto, shapes=shapes, target=target, opt_level=0).run(feed)
    assert_matches(got, padded(efficient(*feed.values(), 0, 0.9, 12, most=9), 12))


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_efficient_nms_at_a_detectors_size(target):
    feed = {"boxes": crowd(2, 8400, scale=640), "scores": uniform(2, 8400, 80) ** 40}
    settings = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_output_boxes": 100}
    got = run("EfficientNMS_TRT", feed, target, "fp16", outputs=DETECTIONS, **settings)
    assert_matches(got, padded(efficient(*feed.values(), 0.25, 0.45, 100), 100))


@pytest.mark.parametrize("least", [0.8, 2.0])
def test_efficient_nms_in_onnx_form(least, target):
    feed = {"boxes": crowd(3, 12), "scores": uniform(3, 12, 2)}
    feed["scores"][1] *= 0.1
    settings = {"score_threshold": least, "iou_threshold": 0.4, "max_output_boxes_per_class": 6}
    got = run("EfficientNMS_ONNX_TRT", feed, target, **settings)
    found = efficient(*feed.values(), least, 0.4, 6)
    rows = [(image, *item[2:]) for image, kept in enumerate(found) for item in kept] or [(-1,) * 3]
    assert_matches(got, {"y": np.int32(rows + rows[-1:] * (18 - len(rows)))})


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize(
    ("shared", "normalized", "caffe", "scale", "top", "keep"),
    [(1, 1, 1, 1, 9, 7), (0, 0, 1, 8, 6, 20), (1, 0, 0, 16, 9, 20), (1, 0, 1, 2, 9, 20)],
)
def test_batched_nms(op, shared, normalized, caffe, scale, top, keep, target):
    boxes = crowd(2, 15, 1 if shared else 3, scale=scale)
    feed, images = {"boxes": boxes, "scores": uniform(2, 15, 3)}, []

    def drops(boxes, a, b):
        return overlap(boxes[a], boxes[b], 1 - normalized, caffe) > 0.3

    for own_boxes, own in zip(*feed.values()):
        kept = []
        for label in (0, 2):
            pairs = [
                (box, label) for box in np.argsort(-own[:, label])[:top] if own[box, label] > 0.2
            ]
            kept += greedy(own_boxes, own, pairs, drops, top)
        images.append(sorted(kept, key=lambda found: -found[1])[:keep])
    expected = padded(images, keep, np.float32, no_class=-1)
    if normalized:
        expected["found"] = expected["found"].clip(0, 1)
    if op == "BatchedNMS_TRT":
        expected["count"] = expected["count"][:, 0]

    settings = {"shareLocation": shared, "backgroundLabelId": 1, "numClasses": 3, "topK": top}
    settings |= {"keepTopK": keep, "scoreThreshold": 0.2, "iouThreshold": 0.3}
    settings |= {"isNormalized": normalized, "clipBoxes": normalized, "caffeSemantics": caffe}
    dynamic = dict.fromkeys(feed, ("n", "b") if "Dynamic" in op else ())
    assert_matches(run(op, feed, target, outputs=DETECTIONS, dynamic=dynamic, **settings), expected)


@pytest.mark.parametrize(
    ("op", "settings", "no_class"),
    [
        ("EfficientNMS_TRT", {"max_output_boxes": 4}, np.int32(0)),
        ("BatchedNMSDynamic_TRT", {"topK": 5, "keepTopK": 4}, np.float32(-1)),
    ],
)
@pytest.mark.parametrize("dynamic", [(), ("n", "b")])
def test_no_boxes_give_no_detections(op, settings, no_class, dynamic, target):
    feed = {"boxes": crowd(2, 0, 1), "scores": uniform(2, 0, 3)}
    got = run(
        op, feed, target, outputs=DETECTIONS, dynamic=dict.fromkeys(feed, dynamic), **settings
    )
    assert_matches(got, padded([[], []], 4, no_class.dtype, no_class))


@pytest.mark.parametrize(
    ("dtype", "settings", "scores"),
    [(np.float32, {}, [0.5, 0.49]), (np.float16, {"score_threshold": 0.1}, [0.1, 0.09])],
)
def test_efficient_nms_has_the_original_score_threshold(dtype, settings, scores, target):
    boxes = np.array([[[0, 0, 1, 1], [2, 2, 3, 3]]], dtype)
    feed = {"boxes": boxes, "scores": np.array(scores, dtype).reshape(1, 2, 1)}
    assert run("EfficientNMS_TRT", feed, target, outputs=DETECTIONS, **settings)["count"] == 1


def test_suppression_compiles():
    feed = {"boxes": crowd(1, 50), "scores": uniform(1, 50, 3)}
    engine = glassrt.build(plugin_node("EfficientNMS_TRT", feed, DETECTIONS), target="sm_90")
    assert {step["place"] for step in engine.describe()["steps"]} == {"device"}


GAINS, SHIFTS = normal(8), normal(8, seed=1)
RENAMED = {
    "Clip_TRT": ({"clipMin": -0.5, "clipMax": 1}, "y = Clip(x, a, b)", {"a": -0.5, "b": 1.0}),
    "LReLU_TRT": ({"negSlope": 0.2}, "y = LeakyRelu<alpha=0.2>(x)", {}),
    "InstanceNormalization_TRT": (
        {
            "scales": GAINS.tolist(),
            "bias": SHIFTS.tolist(),
            "relu": 1,
            "alpha": 0.1,
            "epsilon": 0.5,
        },
        "n = InstanceNormalization<epsilon=0.5>(x, a, b)  y = LeakyRelu<alpha=0.1>(n)",
        {"a": GAINS, "b": SHIFTS},
    ),
    "Normalize_TRT": (
        {"weights": GAINS.tolist(), "nbWeights": 1, "eps": 1e-10},
        "n = LpNormalization<axis=1>(x)  y = Mul(n, a)",
        {"a": GAINS.reshape(8, 1, 1)},
    ),
    "Normalize_TRT across": (
        {"weights": [3.0], "acrossSpatial": 1, "channelShared": 1},
        "n = ReduceL2(x, axes)  d = Div(x, n)  y = Mul(d, a)",
        {"a": 3.0, "axes": [1, 2, 3]},
    ),
    "ResizeNearest_TRT": (
        {"scale": 2.0},
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", a)',
        {"a": np.float32([1, 1, 2, 2])},
    ),
    "ResizeNearest_TRT smaller": (
        {"scale": 0.75},
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", a)',
        {"a": np.float32([1, 1, 0.75, 0.75])},
    ),
    "SpecialSlice_TRT": ({}, "y = Slice(x, a, b, c)", {"a": [0], "b": [4], "c": [3]}),
}


@pytest.mark.parametrize("case", RENAMED)
def test_onnx_operators_under_other_names(case, target):
    settings, text, weights = RENAMED[case]
    feed = {"x": normal(2, 8, 4, 6)}
    expected = oracle(model(f"(float[2,8,4,6] x) => (y) {{ {text} }}", **weights))(feed)
    assert_matches(run(case.split()[0], feed, target, domain="trt.plugins", **settings), expected)


def test_clip_takes_a_nan_to_its_lower_bound(target):
    got = run("Clip_TRT", {"x": np.float32([np.nan, 0, 9])}, target, clipMin=-1.0, clipMax=2.0)
    assert_matches(got, {"y": np.float32([-1, 0, 2])})


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("InstanceNormalization_TRT", {"scales": [1.0], "bias": [0.0]}),
        ("Normalize_TRT", {"weights": [1.0]}),
    ],
)
def test_an_epsilon_that_is_left_out_is_zero(op, settings, target):
    signs = np.float32([1, -1, -1, 1]).reshape(1, 1, 2, 2)
    assert_matches(run(op, {"x": signs * np.float32(1e-6)}, target, **settings), {"y": signs})


def test_reorg_moves_elements_as_darknet_does(target):
    x = normal(2, 8, 4, 6)
    expected = np.zeros((2, x[0].size), np.float32)
    for channel, row, column in np.ndindex(x.shape[1:]):
        offset, plane = divmod(channel, 2)
        source = (plane * 8 + row * 2 + offset // 2) * 12 + column * 2 + offset % 2
        expected[:, (channel * 4 + row) * 6 + column] = x.reshape(2, -1)[:, source]
    got = run("Reorg_TRT", {"x": x}, target, stride=2)
    assert_matches(got, {"y": expected.reshape(2, 32, 2, 3)})


@pytest.mark.parametrize("axis", [1, 2])
def test_flatten_concat(axis, target):
    feed = {"a": normal(2, 3, 3, 4), "b": normal(2, 3, 3, 4, seed=1)}
    expected = np.concatenate(list(feed.values()), axis).reshape(2, -1, 1, 1).swapaxes(1, axis)
    assert_matches(
        run("FlattenConcat_TRT", feed, target, axis=axis, ignoreBatch=0), {"y": expected}
    )


def test_scatter_nd_in_another_domain(target):
    feed = {"x": normal(4, 3), "places": np.int32([[2], [0]]), "rows": normal(2, 3)}
    expected = feed["x"].copy()
    expected[[2, 0]] = feed["rows"]
    assert_matches(run("ScatterND", feed, target, domain="trt"), {"y": expected})


@pytest.mark.parametrize("op", REPLACEMENTS)
def test_retired_plugins_name_their_replacement(op):
    assert op not in built_in_op_types()
    with pytest.raises(glassrt.GlassError, match=f'{op}: "node" .*in ONNX, use {REPLACEMENTS[op]}'):
        run(op, {"x": normal(2, 3)}, "cpu", domain="trt")


@pytest.mark.parametrize(
    ("op", "settings", "problem"),
    [
        ("EfficientNMS_TRT", {"max_output_boxes": 0}, "max_output_boxes must be at least 1"),
        ("EfficientNMS_TRT", {"box_coding": 2}, "the box coding is 2"),
        ("EfficientNMS_TRT", {"iou_threshold": [0.1, 0.2]}, '"iou_threshold" must be a number'),
        ("BatchedNMS_TRT", {"topK": 4, "keepTopK": 2, "numClasses": 9}, "numClasses is not"),
        ("BatchedNMS_TRT", {"topK": 4}, "keepTopK"),
    ],
)
def test_bad_attributes_are_explained(op, settings, problem):
    feed = {"boxes": crowd(1, 5, 1), "scores": uniform(1, 5, 3)}
    with pytest.raises(glassrt.GlassError, match=f'{op} "node": .*{problem}'):
        run(op, feed, "cpu", outputs=DETECTIONS, **settings)


def test_the_page_names_every_plugin():
    named = set(re.findall(r"`(\w+)`", PAGE.read_text()))
    assert {*built_in_op_types(), *REPLACEMENTS} <= named
