"""glassrt exec"""

import json
import re

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.trt.trtexec import values
from glassrt.trt.trtexec.flags import IDLE, Options
from tests.conftest import CUDA
from tests.plugins import attention
from tests.support.command_line import glassrt_command
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.trt.support import convolution, embedding, nonzero, reshape, with_ultralytics_prefix

BRIEF = ("--duration=0", "--warmUp=0")
QUICK = (*BRIEF, "--builderOptimizationLevel=0")
RANGE = ("--minShapes=x:1x8x6x6", "--optShapes=x:2x8x6x6", "--maxShapes=x:4x8x6x6")
NUMBER = r"(\d+(?:\.\d+)?)"


@pytest.fixture(autouse=True)
def in_a_folder_of_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for make in (convolution, embedding, nonzero, reshape):
        onnx.save(make(), f"{make.__name__}.onnx")


def trtexec(*arguments, verdict="PASSED"):
    done = glassrt_command("exec", *arguments)
    first, *lines, last = done.out.splitlines()
    ending = rf" GlassRT\.trtexec \[GlassRT v\d+\] # glassrt exec {re.escape(' '.join(arguments))}"
    assert re.fullmatch("&&&& RUNNING" + ending, first)
    assert re.fullmatch(f"&&&& {verdict}" + ending, last), done.out + done.err
    assert done.status == (verdict == "FAILED")
    for line in lines + done.err.splitlines():
        assert re.match(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[[VIWE]\] ", line)
    return done


def read_json(name):
    with open(name) as file:
        return json.load(file)


def exported_outputs(dtype=np.float32):
    return {
        entry["name"]: np.array(entry["values"], dtype).reshape(values.shape(entry["dimensions"]))
        for entry in read_json("outputs.json")
    }


def test_building_with_a_graph_and_refit_then_loading(where):
    """A user's two command lines for release 8.0, with a model that looks up random tokens."""
    timing = BRIEF if where == "cpu" else ()
    flags = ("--verbose", "--useCudaGraph", *timing)
    trtexec("--onnx=embedding.onnx", *flags, "--saveEngine=model.trt", "--refit")
    done = trtexec("--loadEngine=model.trt", *flags)
    assert "[V] Layer: " in done.out
    assert "Using 0 and 1 for tokens" in done.err
    assert ("Running on the CPU" in done.err) == (where == "cpu")
    assert glassrt.load("model.trt", "stored").describe()["precision"] == "tf32"


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--noDataTransfers", "--useSpinWait", "--infStreams=2"),
        ("--noCudaGraph", "--exposeDMA", "--streams=2", "--idleTime=1"),
    ],
)
def test_the_summary_agrees_with_the_exported_times(where, flags):
    done = trtexec(
        *("--onnx=convolution.onnx", "--shapes=x:2x8x6x6", "--exportTimes=times.json", *flags),
        *("--builderOptimizationLevel=0", "--iterations=40", "--duration=0.02", "--warmUp=5"),
        "--percentile=50,97.5",
    )
    runs, summary = read_json("times.json"), done.out.split("=== Performance summary ===")[1]
    assert len(runs) >= 40
    assert min(run["startH2dMs"] for run in runs) >= 5
    for run in runs:
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"])
        assert run["computeMs"] == run["endComputeMs"] - run["startComputeMs"] > 0
        assert run["endH2dMs"] <= run["startComputeMs"] + 0.01
        assert run["endComputeMs"] <= run["startD2hMs"] + 0.01
        run["enqueueMs"] = run["endEnqMs"] - run["startEnqMs"]
    assert any(run["h2dMs"] for run in runs) == ("--noDataTransfers" not in flags)

    def spread(title, key):
        times = sorted(run[key] for run in runs)
        labels = ("min", "max", "mean", "median", r"percentile\(50%\)", r"percentile\(97.5%\)")
        ends = (times[0], times[-1], np.mean(times), np.median(times))
        tails = (times[-1 - len(times) // 2], times[-1 - len(times) // 40])
        return f"{title}: " + ", ".join(f"{x} = {NUMBER} ms" for x in labels), [*ends, *tails]

    seconds = (max(run["endD2hMs"] for run in runs) - runs[0]["startH2dMs"]) / 1e3
    assert seconds >= 0.02
    expected = [
        (f"Throughput: {NUMBER} qps", [len(runs) / seconds]),
        spread("Latency", "latencyMs"),
        spread("Enqueue Time", "enqueueMs"),
        spread("H2D Latency", "h2dMs"),
        spread("GPU Compute Time", "computeMs"),
        spread("D2H Latency", "d2hMs"),
        (f"Total Host Walltime: {NUMBER} s", [seconds]),
        (f"Total GPU Compute Time: {NUMBER} s", [sum(run["computeMs"] for run in runs) / 1e3]),
    ]
    for line, (pattern, numbers) in zip(summary.splitlines()[1:9], expected, strict=True):
        found = re.fullmatch(rf".*? \[I\] {pattern}", line)
        assert found, line
        assert list(map(float, found.groups())) == pytest.approx(numbers, rel=1e-5)


@pytest.mark.parametrize("where", ["cpu", "emulator", CUDA], indirect=True)
def test_inputs_outputs_and_layers(where):
    x = normal(3, 8, 6, 6)
    x.tofile("x.bin")
    done = trtexec(
        *("--onnx=convolution.onnx", *RANGE, "--shapes='x':3x8x6x6", "--loadInputs=x:x.bin"),
        *("--fp16", "--exportOutput=outputs.json", "--dumpOutput", "--iterations=1", *QUICK),
        *("--exportLayerInfo=layers.json", "--dumpLayerInfo", "--profilingVerbosity=detailed"),
        *(("--exportProfile=profile.json", "--dumpProfile") if where != "emulator" else ()),
    )
    assert_matches(exported_outputs(), oracle(convolution())({"x": x}), TOLERANCE["fp16"])
    assert "Precision: FP16" in done.out
    assert "y: (3x8)" in done.out
    layers = read_json("layers.json")
    assert layers["Bindings"] == ["x", "features", "y"]
    if where != "emulator":
        head, *rows = read_json("profile.json")
        assert [row["name"] for row in rows] == [layer["Name"] for layer in layers["Layers"]]
        assert sum(row["percentage"] for row in rows) == pytest.approx(100)
        assert rows[0]["timeMs"] == pytest.approx(rows[0]["averageMs"] * head["count"])
        assert f"=== Profile ({head['count']} iterations ) ===" in done.out


def test_io_formats(where):
    x = normal(1, 8, 6, 6, dtype=np.float16)
    x.transpose(0, 2, 3, 1).tofile("x.bin")
    done = trtexec(
        *("--onnx=convolution.onnx", "--loadInputs=x:x.bin", "--exportOutput=outputs.json", *QUICK),
        *("--inputIOFormats=fp16:chw2+hwc8", "--outputIOFormats=hwc,int8:chw32"),
        "--dumpRawBindingsToFile",
    )
    expected = oracle(convolution())({"x": x.astype(np.float32)})
    assert_matches(exported_outputs(), expected, TOLERANCE["tf32"])
    assert "Automatically overriding shape to: 1x8x6x6" in done.err
    assert 'no effect on the type of "y"' in done.err
    assert 'no effect on the layout of "y"' in done.err
    raw = np.fromfile("features.output.1.8.6.6.fp32.raw", np.float32).reshape(1, 6, 6, 8)
    np.testing.assert_array_equal(raw.transpose(0, 3, 1, 2), exported_outputs()["features"])


def test_a_plugin_library(where, tmp_path):
    """A user's command line, whose random level shapes sent the kernel out of bounds."""
    library = attention.attention_plugin(tmp_path, "library", target=where)[0]
    onnx.save(attention.attention_model(), "attention.onnx")
    flags = [f"--plugins={library}", "--verbose", "--workspace=16000"]
    if where == "cpu":
        flags += BRIEF
    done = trtexec("--onnx=attention.onnx", "--saveEngine=model.plan", *flags)
    assert re.search("MSDeformAttentionPlugin.*Tactic: .*library", done.out), done.out

    feed = attention.attention_inputs()
    for name, array in feed.items():
        array.tofile(name)
    loading = ("--loadInputs=" + ",".join(f"{name}:{name}" for name in feed), *QUICK)
    shapes = "--shapes=" + ",".join(f"{n}:{values.shape_text(x.shape)}" for n, x in feed.items())
    library_flag = f"--dynamicPlugins={library}"
    trtexec("--onnx=attention.onnx", shapes, library_flag, "--saveEngine=model.plan", *loading)
    trtexec("--loadEngine=model.plan", library_flag, "--exportOutput=outputs.json", *loading)
    assert_matches(exported_outputs(), attention.attention_by_onnx_runtime(feed))
    assert library.name in trtexec("--loadEngine=model.plan", verdict="FAILED").err


def test_a_library_of_tensorrt_yields_to_the_built_in_operator(on_cpu, tmp_path):
    (tmp_path / "real.so").write_bytes(b"\x7fELF libnvinfer.so.10 getPluginRegistry")
    onnx.save(attention.attention_model(), "attention.onnx")
    done = trtexec("--onnx=attention.onnx", "--staticPlugins=real.so", *BRIEF)
    assert "has MSDeformAttentionPlugin built in" in done.err


def test_sizes_from_data_and_from_shape_inputs(where):
    np.array([0, 2, 0, 5], np.float32).tofile("x.bin")
    exporting = ("--exportOutput=outputs.json", *QUICK)
    trtexec("--onnx=nonzero.onnx", "--optShapes=*:4", "--loadInputs=x:x.bin", *exporting)
    assert exported_outputs(np.int64)["y"].tolist() == [[1, 3]]
    trtexec("--onnx=reshape.onnx", "--shapes=sizes:3x4", *exporting)
    np.testing.assert_allclose(exported_outputs()["y"].sum(1), np.ones(3), rtol=1e-5)


def test_several_profiles(on_cpu):
    groups = ("--profile=0", *RANGE, "--profile=1", "--optShapes=x:8x8x6x6")
    done = trtexec("--onnx=convolution.onnx", *groups, "--buildOnly", "--saveEngine=model.plan")
    assert "Performance summary" not in done.out
    done = trtexec("--loadEngine=model.plan", "--useProfile=1", "--dumpOptimizationProfile", *BRIEF)
    assert "x (profile 0): min=1x8x6x6, opt=2x8x6x6, max=4x8x6x6" in done.out
    assert "y with dimensions 8x8" in done.out
    done = trtexec("--loadEngine=model.plan", "--shapes=x:8x8x6x6", verdict="FAILED")
    assert "profile 0 takes 1x8x6x6 to 4x8x6x6" in done.err


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"], indirect=True)
def test_a_timing_cache_repeats_a_build(where, tmp_path):
    flags = ("--onnx=convolution.onnx", "--timingCacheFile=timings", "--skipInference")
    flags += ("--builderOptimizationLevel=1",)
    trtexec(*flags, "--saveEngine=first")
    assert len(glassrt.TimingCache((tmp_path / "timings").read_bytes())) > 0
    trtexec(*flags, "--saveEngine=second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_tactic_sources_reach_the_build(on_cpu, tmp_path):
    flags = ("--onnx=embedding.onnx", "--saveEngine=engine", "--skipInference")
    trtexec(*flags, "--tacticSources=-CUDNN,+CUBLAS")
    assert glassrt.load(tmp_path / "engine", "cpu")._programs.options.tactic_sources == (
        "cublaslt",
    )


def test_each_flag_without_effect_is_reported(on_cpu, tmp_path):
    idle = [
        *("--workspace=16000", "--memPoolSize=workspace:1.5G,tacticSharedMem:48K", "--int4"),
        *("--sparsity=enable", "--avgTiming=8", "--threads"),
        *("--hardwareCompatibilityLevel=ampere+", "--maxAuxStreams=2", "--maxBatch=4"),
        *("--calibProfile=0", "--preview=+profileSharing0806", "--allowGPUFallback"),
    ]
    working = ("--explicitBatch", "--vc", "--device=0", "--dumpRefit", "--timingCacheFile=timings")
    done = trtexec("--onnx=embedding.onnx", *idle, *working, "--noTF32", "--skipInference")
    reported = re.findall(r"\[W\] (--\w+) has no effect: ", done.err)
    assert reported == [flag.partition("=")[0] for flag in idle]
    assert "Precision: FP32" in done.out
    assert "table: float32 20x8" in done.out
    assert (tmp_path / "timings").read_bytes().startswith(b"GlassRT timings")
    assert all(f"--{name}" in glassrt_command("exec", "--help").out for name in ("onnx", *IDLE))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fp61", "Unknown option: --fp61 (--fp16?)"),
        ("--shapes x:1", "--shapes needs a value"),
        ("--fp16=no", "--fp16 takes no value"),
        ("--useDLACore=0", "no DLA support"),
        ("--safe", "safety"),
        ("--plugins=absent.so", "absent.so"),
        ("--shapes=x:1xa", "not a shape"),
        ("--shapes=z:1", '--shapes names "z"'),
        ("--shapes=x:1x3x6x6", "the model has"),
        ("--minShapes=x:1x8x6x6 --maxShapes=x:4x8x6x6", "needs all of"),
        ("--minShapes=x:2x8x6x6 --optShapes=x:1x8x6x6 --maxShapes=x:4x8x6x6", "grow from min"),
        ("--profile=1 --optShapes=x:1x8x6x6", "numbered from 0"),
        ("--useProfile=1", "has 1 profiles"),
        ("--percentile=101", "from 0 to 100"),
        ("--sleepTime=1e300", "it must be from 0 to"),
        (f"--onnx=reshape.onnx --shapes=sizes:{1 << 63}x4", '"sizes" is int64, too small for'),
        ("--duration=nan", "--duration=nan"),
        ("--builderOptimizationLevel=6", "from 0 to 5"),
        ("--memPoolSize=heap:1G", "'heap' is not one of"),
        ("--outputIOFormats=chw,chw,chw", "needs one format, or 2"),
        ("--useCudaGraph --noCudaGraph", "contradict"),
        ("--loadInputs=x:nonzero.onnx", "needs 1152"),
        ("--saveEngine=convolution.onnx", "names the same file"),
        ("--exportTimes=absent/times.json", "there is no folder"),
        ("--onnx=absent.onnx", "cannot read absent.onnx"),
        ("--loadEngine=nonzero.onnx", "looks like an ONNX model"),
        ("--loadEngine=real.engine", "a TensorRT engine"),
        ("--onnx=real.engine", "a TensorRT engine"),
    ],
)
def test_a_failure_names_its_cause(on_cpu, tmp_path, flags, cause):
    (tmp_path / "real.engine").write_bytes(with_ultralytics_prefix(b"ftrt" + bytes(100)))
    assert cause in trtexec("--onnx=convolution.onnx", *flags.split(), verdict="FAILED").err
    assert onnx.load("convolution.onnx") == convolution()


def test_values_are_read_as_trtexec_reads_them():
    shapes = Options(["--shapes='a:0':1x3,b:0:4,c:scalar,d:,'e,f':2,past_*:7"])["shapes"]
    assert shapes == {"a:0": (1, 3), "b:0": (4,), "c": (), "d": (), "e,f": (2,), "past_*": (7,)}
    assert [values.for_name(shapes, name) for name in ("past_key", "c", "key")] == [(7,), (), None]
    sizes = [values.memory_size(text) for text in ("2", "1.5G", "4096MiB", "3k", "7B")]
    assert sizes == [2 << 20, 3 << 29, 1 << 32, 3 << 10, 7]


def test_names_from_a_model_stay_text(on_cpu, tmp_path):
    proto = model("(float[2] x) => (float[2] y) { y = Relu(x) }")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "../y\x1b[2J\n&&&& FAILED"
    onnx.save(proto, "odd.onnx")
    done = trtexec("--onnx=odd.onnx", "--dumpOutput", "--dumpRawBindingsToFile", *BRIEF)
    assert "\x1b" not in done.out
    assert len(list(tmp_path.glob("*.output.2.fp32.raw"))) == 1


def test_outputs_are_held_against_references_after_a_refit(on_cpu):
    x, fresh = normal(1, 8, 6, 6), convolution(seed=1)
    onnx.save(fresh, "fresh.onnx")
    x.tofile("x.raw")
    y = oracle(fresh)({"x": x})["y"]
    y.tofile("y.raw")
    trtexec("--onnx=convolution.onnx", "--saveEngine=m.engine", "--skipInference")
    run = ("--loadEngine=m.engine", "--loadInputs=x:x.raw", "--loadRefOutputs=y:y.raw", *BRIEF)
    assert "[FAIL]" in trtexec(*run, verdict="FAILED").out
    assert "tensor y (l0): 0.000000" in trtexec(*run, "--refitFromOnnx=fresh.onnx").out
    trtexec(*run, "--atol=1")
    trtexec(*run, "--atol=0", "--rtol=1")
    gap = np.abs(y - oracle(convolution())({"x": x})["y"]).max()
    done = trtexec(*run, "--accuracyAlgorithm=lInf", "--accuracyThreshold=1")
    assert float(re.search(rf"\(lInf\): {NUMBER}", done.out)[1]) == pytest.approx(gap, abs=2e-6)
    for flag, words in [
        ("--refitFromOnnx=embedding.onnx", "other weights"),
        ("--loadRefOutputs=z:y.raw", "the outputs are"),
        ("--loadRefOutputs=y:x.raw", "needs 32"),
        ("--exportTimes=y.raw", "y.raw"),
    ]:
        assert words in trtexec(*run, flag, verdict="FAILED").err


def test_building_with_no_gpu_and_asking_for_the_version(tmp_path):
    flags = ("--cpuOnly", "--saveEngine=m.engine", "--decomposableAttentions=*,absent")
    done = trtexec("--onnx=convolution.onnx", *flags)
    assert "Skipped inference" in done.out and 'names "absent"' in done.err
    assert glassrt.load("m.engine", "stored").target == "cpu"
    (tmp_path / "y.engine").write_bytes(
        with_ultralytics_prefix((tmp_path / "m.engine").read_bytes())
    )
    done = trtexec("--loadEngine=y.engine", "--getPlanVersionOnly")
    assert f"created with GlassRT version {glassrt.__version__}" in done.out
    assert "loaded" not in done.out
    done = trtexec("--loadEngine=reshape.onnx", "--getPlanVersionOnly", verdict="FAILED")
    assert "not a GlassRT engine" in done.err


def test_a_debug_tensor_is_saved(on_cpu):
    x, proto = normal(1, 8, 6, 6), convolution()
    x.tofile("x.raw")
    flags = ("--markDebug=summed", "--saveDebugTensors=summed:s.raw", "--loadInputs=x:x.raw")
    trtexec("--onnx=convolution.onnx", *flags, "--exportOutput=out.json", "--noTF32", *BRIEF)
    assert [output["name"] for output in read_json("out.json")] == ["features", "y"]
    proto.graph.output.add(name="summed")
    saved = np.fromfile("s.raw", np.float32).reshape(x.shape)
    assert_matches({"summed": saved}, {"summed": oracle(proto)({"x": x})["summed"]})
