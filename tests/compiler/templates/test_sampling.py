"""Grid sampling and deformable attention: TensorRT's plugins, ONNX's spelling, and the kernel."""

import struct

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.sampling import SampleTemplate
from tests.support.models import (
    TOLERANCE,
    assert_matches,
    check,
    model,
    normal,
    oracle,
    relative_error,
    step_titles,
)
from tests.support.sampling_models import (
    REPORTED_LEVELS,
    attention_feed,
    attention_formula,
    plugin_node,
    rotation,
    spelled_attention,
    spelled_feed,
)
from zoo import zoo

MODES = ["linear", "nearest", "cubic"]
PADDINGS = ["zeros", "border", "reflection"]
LEVELS = [(7, 9), (4, 5), (1, 3)]
TRT_ATTENTION = "MultiscaleDeformableAttnPlugin_TRT"


def run(proto, feed, target, precision="fp32", **options):
    engine = glassrt.build(proto, precision, target=target, **{"opt_level": 0} | options)
    return engine, engine.run({spec.name: feed[spec.name] for spec in engine.inputs})


def grid_sample_answer(feed, mode, padding, corners):
    settings = {"mode": MODES[mode], "padding_mode": PADDINGS[padding], "align_corners": corners}
    single = {name: array.astype(np.float32) for name, array in feed.items()}
    return oracle(plugin_node("GridSample", single, **settings))(single)


def serialized(mode, padding, corners, **changes):
    data = struct.pack("<5q2i?i", 3, 5, 6, 4, 7, mode, padding, corners, 0)
    return {"name": "GridSampler", "version": "1", "namespace": "", "data": data} | changes


def sampler_node(form, feed, mode, padding, corners):
    settings = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": corners}
    if form == "wrapped":
        return plugin_node("TRT_PluginV2", feed, **serialized(mode, padding, corners))
    if form == "exported":
        settings = {name.replace("_", ""): number for name, number in settings.items()}
    if form == "mmcv":
        return plugin_node("grid_sampler", feed, domain="mmcv", **settings)
    return plugin_node("GridSampler", feed, plugin_version="1", plugin_namespace="", **settings)


@pytest.mark.parametrize(
    ("form", "mode", "padding", "corners"),
    [
        ("plain", 0, 0, 0),
        ("plain", 1, 2, 1),
        ("exported", 1, 1, 1),
        ("exported", 0, 2, 0),
        ("wrapped", 0, 2, 1),
        ("wrapped", 1, 1, 0),
        ("mmcv", 2, 1, 1),
    ],
)
def test_grid_sampler_is_onnx_grid_sample(form, mode, padding, corners, target):
    feed = {"x": normal(2, 3, 5, 6), "grid": normal(2, 4, 7, 2)}
    engine, got = run(sampler_node(form, feed, mode, padding, corners), feed, target)
    assert_matches(got, grid_sample_answer(feed, mode, padding, corners))
    assert len(step_titles(engine)) == 1


def test_grid_sampler_in_a_volume(target):
    feed = {"x": normal(2, 3, 4, 5, 6), "grid": normal(2, 2, 4, 3, 3)}
    _, got = run(sampler_node("mmcv", feed, 0, 1, 0), feed, target)
    assert_matches(got, grid_sample_answer(feed, 0, 1, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_grid_sampler_at_the_reported_size_in_every_mode(mode, precision):
    dtype = np.float32 if precision == "fp32" else np.float16
    # On whole multiples of 2**-10, both sides compute a position without rounding, so ties agree.
    grid = np.round((rotation(200) * 1.1 + normal(1, 200, 200, 2, scale=0.02)) * 1024) / 1024
    feed = {"x": normal(1, 256, 200, 200).astype(dtype), "grid": grid.astype(dtype)}
    for padding, corners in np.ndindex(3, 2):
        proto = sampler_node("plain", feed, mode, padding, corners)
        got = run(proto, feed, "cuda", precision)[1]["y"]
        error = relative_error(got, grid_sample_answer(feed, mode, padding, corners)["y"])
        assert got.dtype == dtype
        assert error < (1e-4 if precision == "fp32" else 1e-3), (padding, corners)


def test_many_channels_are_turned_first_unless_they_lie_last(kernel_target):
    feed = {"x": normal(2, 24, 5, 6), "grid": normal(2, 4, 7, 2)}
    proto = plugin_node("GridSample", feed)
    assert step_titles(check(proto, feed, target=kernel_target)) == ["copy", "sample"]
    engine = check(proto, feed, target=kernel_target, io_layouts={"x": "channels_last"})
    assert step_titles(engine) == ["sample"]

    few = {"x": normal(2, 24, 15, 16), "grid": normal(2, 1, 7, 2)}
    assert step_titles(check(plugin_node("GridSample", few), few, target=kernel_target)) == [
        "sample"
    ]


def test_coordinates_keep_their_digits_in_fp16(target):
    """Rounded to FP16, a position in a row of 4000 pixels would be off by whole pixels."""
    proto = model(
        """(float[1,8,1,4000] x, float[40,2] places, float[40,4] z) => (y) {
            nothing = MatMul(z, w)  moved = Add(places, nothing)  grid = Reshape(moved, shape)
            found = GridSample(x, grid)  y = Relu(found) }""",
        w=np.zeros((4, 2), np.float32),
        shape=[1, 5, 8, 2],
    )
    feed = {"x": normal(1, 8, 1, 4000), "places": normal(40, 2, scale=0.4), "z": normal(40, 4)}
    check(proto, feed, target=target, precision="fp16")


def test_a_row_op_may_follow_in_the_same_kernel(target):
    proto = model(
        """(float[2,5,6,7] x, float[2,9,1,2] grid) => (y) {
            found = GridSample(x, grid)  y = Softmax<axis=1>(found) }"""
    )
    check(proto, {"x": normal(2, 5, 6, 7), "grid": normal(2, 9, 1, 2)}, target=target)


@pytest.mark.parametrize(
    ("op", "constant"),
    [(TRT_ATTENTION, ("shapes", "starts")), ("MMCVMultiScaleDeformableAttention", ())],
)
@pytest.mark.parametrize(("precision", "channels", "points"), [("fp32", 12, 3), ("fp16", 32, 4)])
def test_deformable_attention_is_one_kernel(op, constant, precision, channels, points, target):
    feeds = [attention_feed(LEVELS, n, q, 3, channels, points) for n, q in [(2, 21), (1, 2)]]
    dynamic = {"value": ["n"], "locations": ["n", "q"], "weights": ["n", "q"]}
    settings = {} if op == TRT_ATTENTION else {"im2col_step": 64, "domain": "mmdeploy"}
    proto = plugin_node(op, feeds[0], constant=constant, dynamic=dynamic, **settings)
    engine = glassrt.build(proto, precision, target=target, opt_level=0)
    assert len(step_titles(engine)) == 1
    for feed in feeds:
        expected = attention_formula(**feed).astype(np.float32)
        expected = expected if op == TRT_ATTENTION else expected.reshape(*expected.shape[:2], -1)
        given = {name: array for name, array in feed.items() if name not in constant}
        assert_matches(engine.run(given), {"y": expected})


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "batch"), [("fp32", 1), ("fp16", 2)])
def test_deformable_attention_at_the_reported_size(precision, batch):
    dtype = np.float32 if precision == "fp32" else np.float16
    feed = attention_feed(REPORTED_LEVELS, batch, 18259 // batch, 8, 32, 4)
    feed = {name: a.astype(dtype) if a.dtype == np.float32 else a for name, a in feed.items()}
    proto = plugin_node("MSDeformAttentionPlugin", feed, im2col_step=64)
    engine, got = run(proto, feed, "cuda", precision, opt_level=3)
    (step,) = engine.describe()["steps"]
    assert not [trial for trial in step["tried"] if trial["failure"]]
    expected = attention_formula(**feed).reshape(batch, -1, 256)
    assert relative_error(got["y"], expected) < (1e-4 if precision == "fp32" else 1e-3)


def test_points_that_are_not_finite_count_as_outside(target):
    feed = attention_feed(LEVELS, 1, 5, 2, 8, 2)
    feed["locations"][0, :3, 0, 1, 0, 0] = 1e30
    expected = attention_formula(**feed).astype(np.float32)
    feed["locations"][0, :2, 0, 1, 0, 0] = np.inf, np.nan
    assert_matches(run(plugin_node(TRT_ATTENTION, feed), feed, target)[1], {"y": expected})


@pytest.mark.parametrize(("name", "wrong"), [("shapes", 6), ("shapes", -4), ("starts", 2**31 - 9)])
def test_levels_that_do_not_fit_name_the_node(name, wrong, target):
    good = attention_feed(LEVELS, 1, 5, 2, 8, 2)
    bad = good | {name: good[name].copy()}
    bad[name][1] = wrong
    engine, got = run(plugin_node(TRT_ATTENTION, good), good, target)
    with pytest.raises(glassrt.GlassError, match='"node": a level\'s shape and start do not fit'):
        engine.run(bad)
    assert_matches(engine.run(good), got)
    with pytest.raises(glassrt.GlassError, match='"node": a level\'s shape and start do not fit'):
        run(plugin_node(TRT_ATTENTION, bad, constant=("shapes", "starts")), bad, target)


@pytest.mark.parametrize(
    ("counts", "mode"), [((4, 4, 4), "bilinear"), ((3, 6, 1), "bilinear"), ((2, 2, 2), "nearest")]
)
def test_the_grid_sample_spelling_becomes_one_kernel(counts, mode, target):
    def feed(batch, queries):
        points = (batch, queries, 2, sum(counts))
        locations = np.random.default_rng(0).uniform(-0.1, 1.1, (*points, 2)).astype(np.float32)
        return {
            "value": normal(batch, 86, 2, 16),
            "locations": locations,
            "weights": normal(*points),
        }

    proto = spelled_attention(LEVELS, counts, 2, 16, mode)
    engine = check(proto, feed(2, 9), feed(1, 1), target=target)
    assert step_titles(engine) == ["mul+sub+sample"]


def test_deformable_detr_samples_once_in_each_of_its_layers():
    titles = step_titles(glassrt.build(zoo.make("deformable-detr"), "fp16", target="cpu"))
    assert sum("sample" in title for title in titles) == 12


def test_samples_that_others_read_stay_apart(target):
    feed = spelled_feed(attention_feed(LEVELS, 2, 5, 2, 4, 2))
    proto = spelled_attention(LEVELS, (2, 2, 2), 2, 4, also_output="found1")
    assert sum("sample" in title for title in step_titles(check(proto, feed, target=target))) == 3


@pytest.mark.parametrize(
    ("weights", "axes", "merged"),
    [
        ((2, 1, 5, 4), [3], True),
        ((1, 1, 1, 4), [3], True),
        ((2, 1, 5, 4), [2, 3], True),
        ((2, 3, 5, 4), [3], False),  # a weight for each channel
        ((2, 1, 5, 4), [2], False),  # the points of a query are not neighbours
        ((2, 1, 5, 4), [1], False),
    ],
)
def test_only_sums_over_points_are_merged(weights, axes, merged, target):
    proto = model(
        """(float[2,3,6,7] x, float[2,5,4,2] grid) => (y) {
            found = GridSample(x, grid)  terms = Mul(found, w)  y = ReduceSum(terms, axes) }""",
        w=normal(*weights),
        axes=axes,
    )
    feed = {"x": normal(2, 3, 6, 7), "grid": normal(2, 5, 4, 2)}
    titles = step_titles(check(proto, feed, target=target))
    assert all("reduce_sum" not in title for title in titles) == merged


def tactic_cases():
    attention = attention_feed(LEVELS[:2], 2, 19, 2, 24, 4)
    yield spelled_attention(LEVELS[:2], (4, 4), 2, 24), spelled_feed(attention)
    for channels in (3, 72):
        feed = {"x": normal(2, channels, 5, 6), "grid": normal(2, 11, 13, 2)}
        yield plugin_node("GridSample", feed), feed


@pytest.mark.parametrize("rank", range(1, 7))
def test_every_tactic_is_right(rank, kernel_target, monkeypatch):
    offered = SampleTemplate.tactics

    def one(template, sizes):
        tactics = offered(template, sizes)
        return [tactics[rank % len(tactics)]]

    monkeypatch.setattr(SampleTemplate, "tactics", one)
    for proto, feed in tactic_cases():
        shapes = {name: array.shape for name, array in feed.items()}
        check(proto, feed, target=kernel_target, shapes=shapes, force_64bit_indices=rank == 2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["trt", "mmcv"])
def test_modulated_deformable_convolution(form, precision, target):
    feed = {"x": normal(2, 32, 7, 8), "offset": normal(2, 24, 4, 8), "mask": normal(2, 12, 4, 8)}
    feed |= {"w": normal(6, 16, 3, 2), "bias": normal(6)}
    reordered = {name: feed[name] for name in ("x", "w", "offset", "bias", "mask")}
    standard = {"strides": [2, 1], "pads": [1, 1, 1, 1], "dilations": [1, 2]}
    expected = oracle(plugin_node("DeformConv", reordered, group=2, offset_group=2, **standard))(
        feed
    )

    settings = {"stride": [2, 1], "padding": [1, 1], "dilation": [1, 2], "constant": ("w", "bias")}
    if form == "trt":
        proto = plugin_node("ModulatedDeformConv2d", feed, group=2, deformable_group=2, **settings)
    else:
        settings |= {"groups": 2, "deform_groups": 2, "domain": "mmcv"}
        proto = plugin_node("MMCVModulatedDeformConv2d", feed, **settings)
    assert_matches(run(proto, feed, target, precision)[1], expected, TOLERANCE[precision])


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_the_kernels_compile(architecture):
    feed = attention_feed(LEVELS, 1, 300, 8, 32, 4)
    for proto in [plugin_node(TRT_ATTENTION, feed), list(tactic_cases())[-1][0]]:
        steps = glassrt.build(proto, "fp16", target=architecture).describe()["steps"]
        assert not [trial for step in steps for trial in step["tried"] if trial["failure"]]


@pytest.mark.parametrize(
    ("op", "settings", "problem"),
    [
        ("GridSampler", {"padding_mode": 3}, r"padding_mode is 3; the choices are 0 \(zeros\)"),
        ("GridSampler", {"padding_mode": "zeros"}, '"padding_mode" must be an integer'),
        ("GridSampler", {"plugin_version": "7"}, "plugin_version is '7'"),
        ("GridSampler", {"antialias": 1}, "antialias.* not understood"),
        (
            "TRT_PluginV2",
            serialized(0, 0, 0, name="Other"),
            "wraps version '1' of the plugin 'Other'",
        ),
        ("TRT_PluginV2", serialized(0, 0, 0, data=b"\xff" * 9), "53 bytes of data, not 2 and 9"),
        (TRT_ATTENTION, {}, "inputs or attributes do not fit"),
    ],
)
def test_bad_nodes_are_explained(op, settings, problem):
    proto = plugin_node(op, {"x": normal(1, 3, 5, 6), "grid": normal(1, 4, 7, 2)}, **settings)
    with pytest.raises(glassrt.GlassError, match=f'{op} "node": .*{problem}'):
        glassrt.build(proto, target="cpu")
