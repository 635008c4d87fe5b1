"""Suppression across several blocks of boxes, and at the threshold itself."""

import numpy as np
import pytest

import glassrt
from tests.support.models import check, model

PROTO = model(
    """(float[1,n,4] boxes, float[1,c,n] scores, int64[1] most, float[1] iou) => (y) {
        y = NonMaxSuppression(boxes, scores, most, iou) }"""
)


def feed(boxes, scores, most=10**6, iou=0.3):
    arrays = {"boxes": np.float32([boxes]), "scores": np.float32([scores])}
    return arrays | {"most": np.int64([most]), "iou": np.float32([iou])}


def scattered(count, classes, field, **options):
    random = np.random.default_rng(count)
    corners = random.uniform(0, field, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 10, (count, 2))])
    return feed(boxes, [random.permutation(count) for _ in range(classes)], **options)


def test_blocks_hand_on_what_they_keep(target):
    """With a limit that the second block reaches, and with blocks that keep nothing."""
    check(PROTO, scattered(300, 2, 100, most=130), scattered(400, 1, 2), target=target)


def test_each_box_decides_the_next(target):
    """So every other one is kept."""
    left = np.arange(140)
    boxes = np.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    check(PROTO, feed(boxes, [-left]), target=target)


def test_an_overlap_at_the_threshold_is_allowed(target):
    boxes, scores = [[0, 0, 10, 1], [0, 0, 7, 1], [5, 5, 5, 5], [5, 5, 5, 5]], [[4, 3, 2, 1]]
    thresholds = np.float32(0.7), np.nextafter(np.float32(0.7), np.float32(0)), 0, 1
    check(PROTO, *(feed(boxes, scores, iou=iou) for iou in thresholds), target=target)


def test_the_kernel_for_many_boxes_compiles():
    shapes = {"boxes": (1, 5000, 4), "scores": (1, 1, 5000)}
    steps = glassrt.build(PROTO, shapes=shapes, target="sm_90").describe()["steps"]
    assert any("suppress: tile 256" in step["tactic"] for step in steps)


@pytest.mark.gpu
def test_more_blocks_than_the_gpu_runs_at_once():
    shapes = {"boxes": (1, 9000, 4), "scores": (1, 20, 9000)}
    feeds = [scattered(9000, 20, 200), scattered(9000, 20, 400, most=300)]
    check(PROTO, *feeds * 2, target="cuda", shapes=shapes)
