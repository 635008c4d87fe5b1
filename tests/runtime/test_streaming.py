"""Memory limits. On the emulator, a kernel that touches anything outside its window faults."""

import re

import numpy as np
import pytest

import glassrt
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.plane_tactics import PlaneTactic
from glassrt.compiler.templates.windows import StripTactic
from glassrt.plan.options import parse_memory_limit
from glassrt.runtime.streaming import streamer
from glassrt.support.errors import OutOfMemoryError
from tests.support.command_line import glassrt_command
from tests.support.hopper_models import residual_block
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.support.volume_models import conv_then_norm, filters, image, same, unet

pytestmark = pytest.mark.filterwarnings("ignore:to stay within")
KIB = 1 << 10


def gpu_bytes(context):
    (executor,) = context._executors.values()
    return executor.plan.weight_bytes + sum(arena.reserved_bytes for arena in executor._arenas)


def run_streamed(proto, feed, limit, target, precision="fp16", **options):
    """Checks the result against ONNX Runtime, and the memory against the limit."""
    options.setdefault("shapes", {name: array.shape for name, array in feed.items()})
    engine = glassrt.build(
        proto, precision, target=target, opt_level=0, memory_limit=limit, **options
    )
    context = engine.context()
    with pytest.warns(glassrt.GlassWarning, match="steps run in slabs"):
        results = context.run(feed)
    assert_matches(results, oracle(proto)(feed), TOLERANCE[precision])
    assert gpu_bytes(context) <= limit
    return engine, results


@pytest.mark.parametrize(
    ("shape", "limit"), [((1, 1, 128, 24), 128 * KIB), thorough((2, 1, 40, 8, 8), 200 * KIB)]
)
def test_a_streamed_unet_gives_the_bits_of_the_whole_run(shape, limit, kernel_target):
    proto, feed = unet(len(shape) - 2), {"x": normal(*shape)}
    feed["x"][:, :, : shape[2] // 4] += 3  # statistics of a slab would be far off
    engine, streamed = run_streamed(proto, feed, limit, kernel_target)
    whole = glassrt.load(engine.serialize(), kernel_target, False, memory_limit="1GiB")
    np.testing.assert_array_equal(streamed["y"], whole.run(feed)["y"])
    described = engine.describe()
    assert described["arena_bytes"] <= limit < whole.describe()["arena_bytes"]
    assert described["host_bytes"] and max(s.get("slabs", 0) for s in described["steps"]) > 2


def test_a_convolution_with_its_shortcut_runs_in_slabs(kernel_target):
    proto, (feed,) = residual_block(2, same(2), 16, (16, 32), (1, 96, 12), count=48)
    layouts = dict.fromkeys(feed, "channels_last")
    engine, _ = run_streamed(proto, feed, 192 * KIB, kernel_target, io_layouts=layouts)
    assert len(engine.describe()["steps"]) == 1


@pytest.mark.parametrize("planes", [0, 16])
@pytest.mark.parametrize(("side", "limit"), [(512, "14GiB"), (500, "6GiB")])
def test_a_whole_volume_is_planned_with_few_copies(planes, side, limit, convolving_with):
    """Windows that only just hold a slice would copy its halo, or its stack, thousands of times."""
    stacks = PlaneTactic(256, 32, 32, planes=planes)
    convolving_with(
        lambda conv: stacks if planes and conv.op.strides[0] == 1 < conv.b.shape[1] else None
    )
    shapes = {"x": (1, 1, side, side, side)}
    engine = glassrt.build(unet(3, 32), "fp16", shapes, "emulator", memory_limit=limit)
    program = engine._programs.general
    assert len(program.placement.streamed) > 3
    for step in program.placement.streamed.values():
        for number in step.offsets:
            copied = sum(
                slab.windows[number].end - slab.windows[number].start for slab in step.slabs
            )
            assert copied <= 2.5 * program.plan.buffers[number].nbytes({})


def test_a_streamed_convolution_keeps_a_nan_to_its_own_group(kernel_target):
    proto = model(
        f"({image(16, 2)} x) => (y) {{ y = Conv<group=4, {same(2)}>(x, w) }}", w=normal(16, 4, 3, 3)
    )
    x = normal(1, 16, 23, 70)
    x[0, 5, [0, 11, 22], [0, 30, 69]] = np.nan
    layouts = {"x": "channels_last", "y": "channels_last"}
    run_streamed(proto, {"x": x}, 96 * KIB, kernel_target, io_layouts=layouts)


def test_one_engine_streams_only_the_shapes_that_need_it(kernel_target):
    proto, large, small = conv_then_norm(2, count=16), normal(1, 16, 150, 17), normal(1, 16, 5, 6)
    engine, _ = run_streamed(proto, {"x": large}, 96 * KIB, kernel_target, shapes=None)
    context, expected = engine.context(), oracle(proto)
    for x in (small, normal(2, 16, 70, 20), small):
        assert_matches(context.run({"x": x}), expected({"x": x}), TOLERANCE["fp16"])
        assert gpu_bytes(context) <= 96 * KIB


@pytest.mark.parametrize(
    "tactic",
    [
        PlaneTactic(64, 16, 16, planes=2, stages=2),
        ContractionTactic(64, 16, 16, tma=2, stages=2),
    ],
    ids=str,
)
def test_inputs_and_outputs_larger_than_the_limit(tactic, kernel_target, convolving_with):
    convolving_with(tactic)
    proto = model(
        f"({image(16, 2)} x) => (y) {{ y = Conv<{same(2)}>(x, w) }}", w=filters(16, 16, 2)
    )
    layouts = {"x": "channels_last", "y": "channels_last"}
    run_streamed(proto, {"x": normal(1, 16, 23, 70)}, 96 * KIB, kernel_target, io_layouts=layouts)


def test_strips_of_a_depthwise_convolution_take_slabs(kernel_target, tactic_order):
    tactic_order(lambda _: [StripTactic(8, 64, 4)])
    proto = model(
        f"({image(16, 2)} x) => (y) {{ y = Conv<group=16, {same(2)}>(x, w) }}",
        w=normal(16, 1, 3, 3),
    )
    layouts = {"x": "channels_last", "y": "channels_last"}
    feed = {"x": normal(1, 16, 90, 14)}
    engine, _ = run_streamed(proto, feed, 96 * KIB, kernel_target, io_layouts=layouts)
    assert "strips of 4" in engine.describe()["steps"][0]["tactic"]


def test_with_no_room_for_windows_kernels_use_the_host_directly(kernel_target):
    run_streamed(conv_then_norm(2), {"x": normal(1, 16, 20, 24)}, 16 * KIB, kernel_target)


def test_the_command_line_takes_a_limit(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(unet(2).SerializeToString())
    flags = ["--shape", "x=1x1x128x24", "--precision", "fp16", "--target", "emulator"]
    shown = glassrt_command("inspect", path, *flags, "--memory-limit", "160kib").out
    assert re.search(r"To stay within 160.* it streams \d+ steps", shown)
    assert "need" in glassrt_command("inspect", path, *flags, "--memory-limit", "1k").error
    assert glassrt_command("inspect", path, "--memory-limit", "lots").status == 2


def test_persistent_programs_take_slabs(kernel_target, tactic_order):
    tactic_order(lambda _: [ContractionTactic(64, 64, 64, tma=2, resident=1, stages=3)])
    proto = model(
        "(float[n,64] x) => (y) { r = Relu(x)  h = MatMul(r, w)  y = Softmax(h) }",
        w=normal(64, 64, scale=0.2),
    )
    engine, _ = run_streamed(proto, {"x": normal(1000, 64)}, 128 * KIB, kernel_target)
    (product,) = [step for step in engine.describe()["steps"] if "matmul" in step["name"]]
    assert "persistent" in product["tactic"] and product["slabs"] > 1


def test_pools_resizes_and_depthwise_convolutions(kernel_target):
    proto = model(
        f"""({image(8, 2)} x) => (y, m) {{
            c = Conv<{same(2)}, group=8>(x, w)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
            u = Resize<mode="linear">(p, "", twice)
            y = Add(u, c)  m = GlobalAveragePool(y) }}""",
        w=filters(8, 1, 2),
        twice=np.float32([1, 1, 2, 2]),
    )
    run_streamed(proto, {"x": normal(2, 8, 64, 24)}, 80 * KIB, kernel_target, "fp32")


@pytest.mark.parametrize("graphs", [True, thorough(False)])
def test_by_default_the_limit_is_what_the_gpu_has_free(mock_gpu, graphs, monkeypatch):
    """The mock runs each stream as late as it may, so a missing wait gives a wrong answer."""
    gpu = mock_gpu(80)
    monkeypatch.setattr("glassrt.runtime.cuda.device.free_memory", lambda number: 100 * KIB)
    proto = model(
        f"({image(16, 2)} x) => (y) {{ c = Conv<{same(2)}>(x, w)  y = Conv(c, v) }}",
        w=filters(16, 16, 2),
        v=filters(16, 16, 2, 1),
    )
    feed = {"x": normal(1, 16, 200, 16)}
    engine = glassrt.build(
        proto,
        "fp16",
        {"x": [(1, 16, 1, 1), (1, 16, 200, 16), (64, 16, 512, 512)]},
        "cuda",
        opt_level=0,
    )
    context = engine.context(graphs)
    for gpu.latest_first in (True, False):
        assert_matches(context.run(feed), oracle(proto)(feed), TOLERANCE["fp16"])
    assert gpu.calls["cuGraphAddMemcpyNode" if graphs else "cuStreamWaitEvent"]
    assert gpu_bytes(context) < 110 * KIB
    engine.close()
    assert gpu.holdings() == {}


SQUARE = model("(float[n,32] x) => (y) { t = Transpose(x)  g = MatMul(x, t)  y = MatMul(g, g) }")


def test_what_cannot_fit_is_refused_with_the_limit_that_would_do(kernel_target):
    def build(limit):
        return glassrt.build(
            SQUARE, "fp32", {"x": (1024, 32)}, kernel_target, opt_level=0, memory_limit=limit
        )

    with pytest.raises(OutOfMemoryError) as refusal:
        build("2MiB")
    message = str(refusal.value)
    assert "bytes of pinned host memory" in message and "the memory limit is 2.0 MiB" in message
    assert re.search(r"4.0 MiB: float32\[1024, 1024\], from node .*cannot be streamed", message)
    needed = int(re.search(r"need ([\d,]+) bytes of GPU", message)[1].replace(",", ""))
    assert build(needed).describe()["arena_bytes"] <= needed
    with pytest.raises(OutOfMemoryError):
        build(needed - 8)


def test_too_little_host_memory_is_refused_before_the_run(monkeypatch):
    monkeypatch.setattr(streamer, "available_host_bytes", lambda: 10 * KIB)
    proto = model("(float[n] x) => (y) { y = Relu(x) }")
    engine = glassrt.build(proto, target="emulator", memory_limit="64KiB")
    with pytest.raises(OutOfMemoryError, match=r"(?s)the host has 10.0 KiB available.*input \"x\""):
        engine.run({"x": normal(1 << 16)})


def test_the_limit_is_saved_and_load_can_replace_it():
    proto, shapes = unet(2), {"x": (1, 1, 128, 24)}
    limited = glassrt.build(proto, "fp16", shapes, "sm_90", opt_level=0, memory_limit="1GiB")
    assert glassrt.load(limited.serialize(), "stored", False).describe() == limited.describe()
    smaller = glassrt.load(limited.serialize(), "stored", False, memory_limit=160 * KIB).describe()
    assert smaller["host_bytes"] and smaller["arena_bytes"] <= smaller["memory_limit"] == 160 * KIB

    unlimited = glassrt.build(proto, "fp16", shapes, "sm_90", opt_level=0).serialize()
    with pytest.warns(glassrt.GlassWarning, match="built without a memory limit"):
        assert glassrt.load(unlimited, "stored", memory_limit=160 * KIB).describe() == smaller


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        ("14GiB", 14 << 30),
        (" 14 gib", 14 << 30),
        ("1.5GB", 15 * 10**8),
        ("512M", 512 << 20),
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("100B", 100),
    ],
)
def test_limits_as_people_write_them(given, nbytes):
    assert parse_memory_limit(given) == nbytes


@pytest.mark.parametrize("given", ["", "much", "-1GiB", 0, True, float("nan"), "14 GiBs", [1]])
def test_other_limits_are_refused(given):
    with pytest.raises(glassrt.BuildError, match=r"memory.limit"):
        parse_memory_limit(given)
