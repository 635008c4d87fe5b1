"""Layers that move, pick and make elements, against NumPy written from their definitions."""

import numpy as np
import pytest

from glassrt import trt
from tests.support.models import normal
from tests.trt.layers.support import check, constant, out, run, with_inputs

pytestmark = pytest.mark.usefixtures("each_target")
Op = trt.ElementWiseOperation
BLOCKS = normal(2, 3, 4), normal(5, 3, 4, seed=1)
NUMPY_MODES = {"WRAP": "wrap", "CLAMP": "edge", "FILL": "constant", "REFLECT": "reflect"}


@pytest.mark.parametrize(
    ("attributes", "reference"),
    [
        ({}, lambda x: x),
        ({"first_transpose": trt.Permutation([2, 0, 1])}, lambda x: x.transpose(2, 0, 1)),
        ({"reshape_dims": (0, -1, 2)}, lambda x: x.reshape(len(x), -1, 2)),
        (
            {"first_transpose": (1, 0), "reshape_dims": (0, -1), "second_transpose": (1, 0, 2, 3)},
            lambda x: x.swapaxes(0, 1).reshape(3, -1).T,
        ),
    ],
)
def test_shuffle(attributes, reference):
    check(lambda n, x: out(n.add_shuffle(x), **attributes), reference, *BLOCKS)


def test_shuffle_to_no_axes_and_to_no_elements():
    check(
        lambda n, x, y: (
            out(n.add_shuffle(x), reshape_dims=()),
            out(n.add_shuffle(y), reshape_dims=(0, 7), zero_is_placeholder=False),
        ),
        lambda x, y: (x.reshape(()), y.reshape(0, 7)),
        (normal(1, 1), normal(3, 0)),
    )


def test_sizes_that_shape_layers_compute_stay_known():
    def layers(n, x):
        shape = out(n.add_shape(x))
        batch, width = (out(n.add_slice(shape, [axis], [1], [1])) for axis in (0, 2))
        two = constant(n, [2], np.int32)
        half = out(n.add_elementwise(width, two, Op.FLOOR_DIV))
        rows = out(
            n.add_elementwise(
                out(n.add_elementwise(batch, constant(n, [12]), Op.PROD)), half, Op.FLOOR_DIV
            )
        )
        y = out(with_inputs(n.add_shuffle(x), i1=out(n.add_concatenation([rows, half]))))
        grown = out(n.add_unsqueeze(y, constant(n, [0, -1])))
        return shape, grown, out(n.add_squeeze(grown, constant(n, [0])))

    def reference(x):
        return np.array(x.shape), x.reshape(1, -1, 2, 1), x.reshape(-1, 2, 1)

    assert check(layers, reference, *BLOCKS) == [(3,), (1, -1, 2, 1), (-1, 2, 1)]


def sliced(x, starts, sizes, steps, mode="CLAMP", **fill):
    wide = np.pad(x, 20, NUMPY_MODES[mode], **fill)
    return wide[np.ix_(*(20 + a + np.arange(n) * step for a, n, step in zip(starts, sizes, steps)))]


@pytest.mark.parametrize("mode", trt.SampleMode)
@pytest.mark.parametrize("source", ["attributes", "inputs", "data"])
def test_slice(mode, source):
    cuts = [((1, 2, 0), (1, 3, 2), (1, -1, 3)), ((0, 1, 3), (2, 4, 0), (1, 0, 1))]
    if mode != trt.SampleMode.STRICT_BOUNDS:
        cuts = [((-3, -1, 1), (9, 6, 5), (1, 1, 2)), ((1, 7, -6), (3, 5, 3), (2, -3, 1))]
    name = "CLAMP" if mode == trt.SampleMode.STRICT_BOUNDS else mode.name
    fill = {"constant_values": 7} if name == "FILL" and source != "attributes" else {}

    def layers(n, x, *given):
        if source == "attributes":
            return [out(n.add_slice(x, *cut), mode=mode) for cut in cuts]
        if source == "data":  # only a kernel knows these
            given = [
                out(n.add_cast(out(n.add_unary(v, trt.UnaryOperation.ROUND)), trt.int32))
                for v in given
            ]
        inputs = dict(zip(("i1", "i2", "i3"), given), i4=constant(n, 7, np.float32))
        return out(with_inputs(n.add_slice(x, [], [], []), **inputs), mode=mode)

    if source == "attributes":
        shapes = check(layers, lambda x: [sliced(x, *cut, name) for cut in cuts], *BLOCKS)
        assert shapes == [cut[1] for cut in cuts]
        return
    dtype = np.float32 if source == "data" else np.int64
    feeds = [(x, *np.array(cut, dtype)) for x, cut in zip(BLOCKS, cuts)]
    check(layers, lambda x, *cut: sliced(x, *np.array(cut, int), name, **fill), *feeds)


def test_slice_along_chosen_axes_with_sizes_from_the_shape():
    def layers(n, x):
        sizes = out(n.add_elementwise(out(n.add_shape(x)), constant(n, [1, 0, 2]), Op.SUB))
        inner = with_inputs(n.add_slice(x, (1, 0, 1), (), (1, 1, 1)), i2=sizes)
        return out(inner), out(n.add_slice(x, [1], [2], [2]), axes=[-1])

    shapes = check(layers, lambda x: (x[1:, :, 1:3], x[..., 1::2]), *BLOCKS)
    assert shapes == [(-1, 3, 2), (-1, 3, 2)]


@pytest.mark.parametrize(("start", "step"), [(1, 1), (1, -1)])
def test_strict_bounds_hold_at_any_size(script, start, step):
    x = script.network.add_input("x", trt.float32, (-1,))
    layer = script.network.add_slice(x, [start + (step < 0)], [3], [step])
    layer.name = "cut"
    engine = script.build(out(layer))
    assert run(engine, normal(4))[0].shape == (3,)
    with pytest.raises(Exception, match="cut"):
        run(engine, normal(2))


def test_gather():
    picks = np.array([[2, 0], [1, -1], [0, 0], [1, 2], [2, 2]], np.int32)

    def layers(n, x, i):
        spread = out(n.add_shuffle(i), reshape_dims=(0, 1, 2))
        return (
            out(n.add_gather(x, i, 1)),
            out(n.add_gather(x, i, 2), num_elementwise_dims=1),
            out(n.add_gather_v2(x, spread, trt.GatherMode.ELEMENT), axis=2),
            out(n.add_gather_v2(x, i, trt.GatherMode.ND), num_elementwise_dims=1),
        )

    def reference(x, i):
        each = np.stack([item[:, own] for item, own in zip(x, i)])
        return x[:, i], each, each[:, :1], x[np.arange(len(x)), i[:, 0], i[:, 1]]

    check(layers, reference, *((x, picks[: len(x)]) for x in BLOCKS))


def test_scatter():
    def layers(n, x):
        ones = constant(n, np.ones((1, 1, 2)), np.float32)
        rows = constant(n, [[1, 2]], np.int32), constant(n, np.full((1, 4), 5), np.float32)
        by_element = n.add_scatter(x, constant(n, [[[3, 1]]]), ones, trt.ScatterMode.ELEMENT)
        return out(by_element, axis=2), out(n.add_scatter(x, *rows, trt.ScatterMode.ND))

    def reference(x):
        a, b = x.copy(), x.copy()
        a[0, 0, [3, 1]], b[1, 2] = 1, 5
        return a, b

    check(layers, reference, *BLOCKS)


@pytest.mark.parametrize("op", trt.TopKOperation)
def test_topk(op):
    def layers(n, x, k):
        fixed, given = n.add_topk(x, op, 2, 0b100), n.add_topk(x, op, 0, 0b10, trt.int64)
        return fixed.get_output(0), fixed.get_output(1), with_inputs(given, i1=k).get_output(1)

    def reference(x, k):
        keys = -x if op == trt.TopKOperation.MAX else x
        order = keys.argsort(2)[..., :2]
        return np.take_along_axis(x, order, 2), order.astype(np.int32), keys.argsort(1)[:, :k]

    check(layers, reference, *((x, np.array(k, np.int32)) for x, k in zip(BLOCKS, (1, 3))))


def test_one_hot_non_zero_and_reverse_sequence():
    def layers(n, x, lengths):
        return (
            out(n.add_one_hot(lengths, constant(n, [2, 9], np.float32), constant(n, 5), 0)),
            out(n.add_non_zero(out(n.add_activation(x, trt.ActivationType.RELU)))),
            out(n.add_reverse_sequence(x, lengths), sequence_axis=2),
        )

    def reference(x, lengths):
        turned = x.copy()
        for row, length in enumerate(lengths):
            turned[:, row, :length] = x[:, row, :length][..., ::-1]
        hot = np.where(np.arange(5)[:, None] == lengths, 9, 2).astype(np.float32)
        return hot, np.array(np.nonzero(x > 0), np.int32), turned

    check(layers, reference, *((x, np.array([4, 1, 3], np.int32)) for x in BLOCKS))


def test_fill_is_affine_in_the_indices():
    def layers(n, x):
        line = trt.FillOperation.LINSPACE
        inputs = {"i0": out(n.add_shape(x)), "i1": constant(n, 5, np.int32)}
        inputs["i2"] = constant(n, [100, 10, -1], np.int32)
        return (
            out(n.add_fill([4], line)),
            out(n.add_fill([3], line, trt.int64), alpha=(1 << 60) + 1, beta=2),
            out(with_inputs(n.add_fill([], line), **inputs)),
        )

    def reference(x):
        i, j, k = np.indices(x.shape, np.int32)
        return (
            np.arange(4, dtype=np.float32),
            (1 << 60) + np.arange(1, 7, 2),
            5 + 100 * i + 10 * j - k,
        )

    check(layers, reference, *BLOCKS)


def test_random_fills(script):
    fills = [script.network.add_fill([100, 100], op) for op in list(trt.FillOperation)[1:]]
    uniform, gaussian = run(script.build(*(out(layer, alpha=2, beta=5) for layer in fills)))
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((2, 3.5, 5), abs=0.05)
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((2, 5), abs=0.25)


def suppressed(boxes, scores, most, limit):
    def overlap(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    rows = []
    for image, table in enumerate(scores):
        for place in np.argsort(-table.ravel())[:limit]:
            box, label = divmod(place, table.shape[1])
            own = boxes[image, :, label] if boxes.ndim == 4 else boxes[image]
            rivals = [own[other] for i, c, other in rows if (i, c) == (image, label)]
            is_apart = all(overlap(own[box], rival) <= 0.2 for rival in rivals)
            if table[box, label] > 0 and len(rivals) < most and is_apart:
                rows.append((image, label, box))
    return np.array(rows, np.int32), np.array(len(rows), np.int32)


@pytest.mark.parametrize(("classes", "limit", "centered"), [((), 5000, False), ((3,), 7, True)])
def test_nms_sorts_each_image_by_score(classes, limit, centered):
    def layers(n, boxes, scores):
        layer = n.add_nms(boxes, scores, constant(n, 3, np.int32))
        layer.set_input(3, constant(n, 0.2, np.float32))
        form = trt.BoundingBoxFormat(int(centered))
        return out(layer, topk_box_limit=limit, bounding_box_format=form), layer.get_output(1)

    def feed(batch, count):
        corner = normal(batch, count, *classes, 2)
        other = 2 + 0 * corner if centered else corner + 2
        return np.concatenate([corner, other], -1), normal(batch, count, 3, seed=5)

    def reference(boxes, scores):
        corners = np.concatenate(
            [boxes[..., :2], boxes[..., :2] + 2], -1
        )  # moved alike, if centered
        return suppressed(corners, scores, 3, limit)

    check(layers, reference, feed(2, 12), feed(1, 9))
