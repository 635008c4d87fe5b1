"""What earlier releases wrote still opens, and an engine moves between GPUs."""

import json
import zipfile

import numpy as np
import pytest

import glassrt
from glassrt import trt
from glassrt.compiler.autotune import cache
from glassrt.container import engine_file
from glassrt.plan.plan import Trial
from glassrt.support.errors import notices_to
from tests.engines import ALPHA, CONV, DENSE, FOLDER, IMAGES, STEPS, TALL, ramp
from tests.plugins.support import EXAMPLES, needs_nvrtc
from tests.support.models import TOLERANCE, assert_matches, oracle
from tests.support.stateful_models import decoder, decoder_reference, tokens

pytestmark = pytest.mark.filterwarnings("error::glassrt.GlassWarning")

# Both operands are rounded to 127 steps, each with an error of up to 1/254 of its range.
INT8_TOLERANCE = 2e-2


def check_dense(engine):
    feed = {"x": ramp(3, 20)}
    assert_matches(engine.run(feed), oracle(DENSE)(feed))


def check_steps(engine):
    assert engine.metadata == {"labels": ["café", 2]}
    for count, trips in ((5, 2), (1, 0)):
        feed = {"ids": np.arange(count) % 3, "trips": np.array(trips)}
        assert_matches(engine.run(feed), oracle(STEPS)(feed), TOLERANCE["fp16"])
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"ids": [10], "trips": 0})


def check_plugin(engine):
    x, alpha = ramp(2, 3, 5), ALPHA[:, None]
    assert_matches(engine.run({"x": x}), {"y": x + np.sin(alpha * x) ** 2 / alpha})


def check_corner_pool(engine):
    x = ramp(2, 2, 4, 5)
    assert_matches(engine.run({"x": x}), {"y": np.maximum.accumulate(x, 2)})


def check_conv(engine):
    assert any(step["operand_type"] == "int8" for step in engine.describe()["steps"])
    assert_matches(engine.run({"x": IMAGES}), oracle(CONV)({"x": IMAGES}), INT8_TOLERANCE)


def check_tall(engine):
    feed, notices = {"x": ramp(1, 16, 96, 32)}, []
    with notices_to(notices.append):
        assert_matches(engine.run(feed), oracle(TALL)(feed), TOLERANCE["fp16"])
    assert any("in slabs" in text for text in notices) == (engine.target != "cpu")


def check_state(engine):
    context, reference = engine.context(), decoder_reference(decoder(), engine, 1)
    for feed in (tokens(1, 3, 3), tokens(1, 1, 4)):
        assert_matches(context.run(feed), reference.run(feed), INT8_TOLERANCE)


CHECKS = {
    "steps": check_steps,
    "state": check_state,
    "triton": check_plugin,
    "cuda": check_corner_pool,
}
# Their plans are read. Those of format 1 are made again from the graph, if they have no plugin.
WITH_PLANS = {"format-1-plan-2.engine": check_tall} | {
    path.name: CHECKS[path.stem.split("-")[2]] for path in sorted(FOLDER.glob("plan-*.engine"))
}
PLAN_1 = {
    "format-1.engine": check_dense,
    "format-1-steps.engine": check_steps,
    "format-1-plugin.engine": check_plugin,
    "format-1-sm_80.engine": check_conv,
}
KEPT = WITH_PLANS | PLAN_1
PLUGINS = {check_plugin: [EXAMPLES / "snake.py"], check_corner_pool: [EXAMPLES / "corner_pool.py"]}


def with_old_kernels(file, target="auto"):
    with pytest.warns(glassrt.GlassWarning, match="FP8 products.*NaN.*rebuild=True"):
        return glassrt.load(file, target, rebuild=False)


@pytest.fixture
def check_on_sm_90(any_gpu, request):
    def check(name, engine):
        if KEPT[name] is check_corner_pool and "mock_gpu" in request.fixturenames:
            (kernel,) = engine.describe()["kernels"]  # the mock loads CUDA C++, but cannot run it
            assert "corner_pool" in kernel["source"]
        else:
            KEPT[name](engine)

    if any_gpu != 90:
        pytest.skip("the cubins are for sm_90")
    return check


def test_every_format_version_has_a_kept_file():
    assert {path.name for path in FOLDER.glob("*.engine")} == set(KEPT)
    manifests = [
        json.loads(zipfile.Path(FOLDER / name, "manifest.json").read_text()) for name in KEPT
    ]
    assert {m["format"] for m in manifests} == set(range(1, engine_file.FILE_FORMAT + 1))
    assert {m["plan_format"] for m in manifests} == set(range(1, engine_file.PLAN_FORMAT + 1))
    assert (FOLDER / "cache" / f"v{cache.FORMAT}").is_dir()


@pytest.mark.parametrize("name", WITH_PLANS)
def test_a_kept_engine_runs_on_its_own_cubins(name, check_on_sm_90):
    if name.startswith(f"plan-{engine_file.PLAN_FORMAT}"):
        check_on_sm_90(name, glassrt.load(FOLDER / name, "cuda", rebuild=False))
    else:
        check_on_sm_90(name, with_old_kernels(FOLDER / name, "cuda"))


@pytest.mark.parametrize("name", ["format-1-plan-2.engine", "plan-2-steps.engine"])
def test_an_old_plan_is_rebuilt_for_its_stored_target(name):
    with pytest.warns(glassrt.GlassWarning, match="so it was rebuilt"):
        engine = glassrt.load(FOLDER / name, "stored")
    assert not engine_file.from_bytes(engine.serialize()).plan.outdated


@pytest.mark.parametrize(
    "name", ["format-1-plugin.engine", "plan-2-triton.engine", "plan-2-cuda.engine"]
)
def test_an_old_plan_keeps_its_plugins_kernels_until_it_can_be_rebuilt(name, check_on_sm_90):
    with pytest.warns(glassrt.GlassWarning, match="cannot be rebuilt here"):
        engine = glassrt.load(FOLDER / name)
    check_on_sm_90(name, engine)
    saved = engine.serialize()
    check_on_sm_90(name, with_old_kernels(saved))
    if "cuda" in name:
        needs_nvrtc()
    with pytest.warns(glassrt.GlassWarning) as notices:
        engine = glassrt.load(saved, plugins=PLUGINS[KEPT[name]])
    assert "so it was rebuilt" in str(notices[-1].message)
    check_on_sm_90(name, glassrt.load(engine.serialize()))


def test_trt_opens_an_old_plan_without_its_plugin(mock_gpu):
    mock_gpu()
    data = (FOLDER / "plan-2-triton.engine").read_bytes()
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(data)
    assert engine.create_execution_context().set_input_shape("x", (2, 3, 5))


def test_an_old_plan_is_rebuilt_with_its_tactics(check_on_sm_90):
    def products(engine):
        return [step["tactic"] for step in engine.describe()["steps"] if "matmul" in step["name"]]

    name = "plan-2-steps.engine"
    with pytest.warns(glassrt.GlassWarning, match="so it was rebuilt"):
        engine = glassrt.load(FOLDER / name)
    check_on_sm_90(name, engine)
    assert products(engine) == products(with_old_kernels(FOLDER / name, "stored"))


def test_a_plan_of_format_1_is_made_again(any_gpu):
    with pytest.raises(glassrt.EngineFileError, match="needs rebuild=True"):
        glassrt.load(FOLDER / "format-1.engine", rebuild=False)
    with pytest.warns(glassrt.GlassWarning, match=f"rebuilding it for sm_{any_gpu}"):
        check_dense(glassrt.load(FOLDER / "format-1.engine"))


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_engine_rebuilds_itself_for_the_cpu(name):
    with pytest.warns(glassrt.GlassWarning) as notices:
        engine = glassrt.load(FOLDER / name, "cpu", plugins=PLUGINS.get(KEPT[name]))
    assert "rebuilding it for cpu" in str(notices[0].message)
    KEPT[name](engine)


def test_an_sm_80_engine_rebuilds_itself_for_another_gpu(any_gpu):
    if any_gpu == 80:
        pytest.skip("this GPU is sm_80")
    with pytest.warns(glassrt.GlassWarning, match=f"rebuilding it for sm_{any_gpu}"):
        engine = glassrt.load(FOLDER / "format-1-sm_80.engine")
    check_conv(engine)
    check_conv(glassrt.load(engine.serialize(), rebuild=False))


def test_a_kept_timing_cache_opens_whole():
    data = (FOLDER / "timings-1.cache").read_bytes()
    timings = glassrt.TimingCache(data)
    assert (len(timings), timings.serialize()) == (2, data)


def test_a_kept_cache_folder_opens_whole():
    def only_entry(kind):
        (path,) = (FOLDER / "cache" / "v1" / kind).iterdir()
        return cache.Cache(FOLDER / "cache", kind).get(path.stem)

    assert [Trial(**trial).microseconds for trial in only_entry("timings")] == [5490.21, 5591.5]
    assert set(only_entry("cubins")) == {"cubin", "shared_bytes", "warps", "descriptors"}


def test_a_kept_calibration_cache_stands_in_for_its_samples():
    kept = FOLDER / "calibration-1.json"
    engine = glassrt.build(CONV, "int8", target="cpu", calibration_cache=kept)
    check_conv(engine)
    calibrated = glassrt.build(CONV, "int8", target="cpu", samples=[{"x": IMAGES}])
    assert_matches(engine.run({"x": IMAGES}), calibrated.run({"x": IMAGES}), 0)
