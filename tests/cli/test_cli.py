"""The commands, when they succeed."""

import inspect
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt.cli.build_flags import BuildFlags
from glassrt.demo import MODEL, held_out_digits
from tests.conftest import why_no_gpu
from tests.support.command_line import PRINT_HEAVY_IMPORTS, python
from tests.support.command_line import glassrt_command as cli
from tests.support.models import assert_matches, model, normal, oracle

W = normal(6, 4)
CPU = ("--target", "cpu")


def named(proto):
    for node in proto.graph.node:
        node.name = node.op_type.lower()
    return proto


DENSE = named(
    model(
        """(float[n, 6] x, float[n, 4] bias) => (float[n, 4] y, float[n, 4] p) {
            h = MatMul(x, w)  s = Add(h, bias)  y = Relu(s)  p = Softmax<axis = 0>(y)
        }""",
        w=W,
    )
)
FEED = {"x": normal(3, 6), "bias": normal(3, 4)}


def negation(input_name="x", output_name="y", node_name="neg"):
    proto = model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    (node,) = proto.graph.node
    proto.graph.input[0].name = node.input[0] = input_name
    proto.graph.output[0].name = node.output[0] = output_name
    node.name = node_name
    return proto


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(DENSE, "dense.onnx")
    np.savez("feed.npz", **FEED)


@pytest.fixture(scope="module")
def gpu_engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines") / "dense.engine"
    glassrt.build(DENSE, "fp16", target="sm_90", opt_level=0).save(path)
    return path


def test_build_then_run_matches_onnx_runtime(target):
    shapes = ("--shape", "x=1x6:2x6:8x6", "--shape", "bias=1x4:2x4:8x4")
    built = cli("build", "dense.onnx", "-o", "e", "--target", target, "--opt-level", 0, *shapes)
    assert built.status == 0, built.err
    assert "[1, 6] to [8, 6]" in built.out
    ran = cli("run", "e", "-i", "feed.npz", "-o", "out.npz", "--target", target, "--no-rebuild")
    assert (ran.status, ran.err) == (0, "")
    assert_matches(dict(np.load("out.npz")), oracle(DENSE)(FEED))


def test_every_keyword_of_build_has_a_flag():
    keywords = set(inspect.signature(glassrt.build).parameters) - {"model", "example_inputs"}
    assert set(BuildFlags().build_keywords()) == keywords


def test_flags_reach_the_build_in_any_letter_case():
    flags = "--target Emulator --precision FP16 --io-dtype y=Fp16 --shape x=2X6 --json"
    report = cli("build", "dense.onnx", "-o", "e", "--force-64bit-indices", *flags.split()).json
    assert (report["target"], report["precision"]) == ("emulator", "fp16")
    assert (report["outputs"][0]["dtype"], report["inputs"][0]["shape"]) == ("float16", [2, 6])
    assert all("int64" in kernel["source"] for kernel in report["kernels"])
    assert report["file_bytes"] == Path("e").stat().st_size


def test_a_timing_cache_is_written_and_no_other_file_is_overwritten():
    build = ("build", "dense.onnx", "-o", "dense.engine", *CPU, "--refittable", "--timing-cache")
    for _ in ("made", "read again"):
        done = cli(*build, "timings")
        assert (done.status, done.err) == (0, "")
    assert Path("timings").read_bytes() == glassrt.TimingCache().serialize()

    before = Path("feed.npz").read_bytes()
    assert "feed.npz is not a timing cache" in cli(*build, "feed.npz").error
    assert Path("feed.npz").read_bytes() == before


def test_the_progress_bar_stays_out_of_the_json():
    onnx.save(negation(), "m.onnx")
    flags = "--target sm_90 --progress --cache-dir cache --json"
    done = cli("build", "m.onnx", "-o", "e", *flags.split())
    assert done.json["architecture"] == "sm_90"
    assert "Compiling" in done.err
    assert list(Path("cache").rglob("*.json"))


def test_run_takes_a_model_and_one_file_for_each_input():
    np.save("a=b.npy", FEED["x"])
    report = cli("run", "dense.onnx", "-i", "x=a=b.npy", "-i", "bias=feed.npz", "--json", *CPU).json
    y = np.maximum(FEED["x"] @ W + FEED["bias"], 0)
    summary = report["outputs"][0]
    assert (summary["name"], summary["shape"]) == ("y", [3, 4])
    np.testing.assert_allclose([summary["mean"], summary["max"]], [y.mean(), y.max()], 1e-5)


@pytest.mark.parametrize("name", ["input:0", "a=b", "x=1x2:3", "file", "models/in put"])
def test_names_may_contain_anything(name):
    onnx.save(negation(name, "allow_pickle"), "m.onnx")
    np.save("in.npy", normal(3, 2))
    flags = ("-i", f"{name}=in.npy", "--shape", f"{name}=1x2:2x2:4x2", "-o", "out.npz")
    assert cli("run", "m.onnx", *flags, *CPU).status == 0
    np.testing.assert_array_equal(np.load("out.npz")["allow_pickle"], -normal(3, 2))


def test_a_sole_input_and_output_need_no_names():
    onnx.save(negation(), "m.onnx")
    np.save("in.npy", np.float32([[1, np.nan], [np.inf, 3]]))
    (summary,) = cli("run", "m.onnx", "-i", "in.npy", "-o", "o.npy", "--json", *CPU).json["outputs"]
    np.testing.assert_array_equal(np.load("o.npy"), -np.load("in.npy"))
    assert (summary["min"], summary["max"], summary["not_finite"]) == (-3, -1, 2)


def test_an_empty_output_is_reported():
    onnx.save(negation(), "m.onnx")
    assert "[0, 2]" in cli("run", "m.onnx", "--random", "--shape", "x=0x2", *CPU).out


def test_bfloat16_comes_in_as_numpy_saves_it_and_goes_out_widened():
    onnx.save(negation(), "m.onnx")
    x = normal(3, 2).astype(ml_dtypes.bfloat16)
    np.save("in.npy", x.view("V2"))
    types = ("--io-dtype", "x=bf16", "--io-dtype", "y=bf16")
    done = cli("run", "m.onnx", "-i", "in.npy", "-o", "out.npy", *types, *CPU)
    assert done.err == 'note: "y" is saved as float32, since NumPy files cannot hold bfloat16\n'
    np.testing.assert_array_equal(np.load("out.npy"), -x.astype(np.float32), strict=True)


def test_random_inputs_follow_the_given_ones_and_the_seed(gpu_engine):
    def run(seed):
        flags = ("-i", "x=feed.npz", "--random", "--seed", seed, "--json")
        done = cli("run", gpu_engine, *flags, *CPU)
        assert done.err.splitlines() == [
            f"note: {gpu_engine} was built for sm_90; rebuilding it for cpu",
            "note: using random values for bias",
        ]
        return done.json["outputs"]

    assert run(1) == run(1) != run(2)
    assert run(1)[0]["shape"] == [3, 4]


def test_bench_reports_percentiles_throughput_and_steps(target):
    cli("build", "dense.onnx", "-o", "e", "--target", target, "--opt-level", 0)
    flags = ("--target", target, "--shape", "x=5x6", "--runs", 4, "--warmup", 0)
    report = cli("bench", "e", "--json", *flags).json
    assert (report["runs"], report["shapes"]) == (4, {"x": [5, 6], "bias": [5, 4]})
    latency = report["latency_us"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert report["runs_per_second"] == pytest.approx(1e6 / latency["mean"])
    assert [step["nodes"] for step in report["steps"]] == [["matmul", "add", "relu"], ["softmax"]]
    text = cli("bench", "e", *flags).out
    assert all(word in text for word in ("p99", "runs/s", "matmul, add, relu"))


def test_bench_runs_several_streams_at_once(target):
    flags = ("--target", target, "--shape", "x=5x6", "--shape", "bias=5x4", "--opt-level", 0)
    report = cli("bench", "dense.onnx", "--json", "--runs", 2, "--streams", 3, *flags).json
    assert report["streams"] == 3 and report["concurrent_runs_per_second"] > 0


def test_inspect_shows_a_gpu_engine_without_rebuilding_it(gpu_engine):
    overview = cli("inspect", gpu_engine)
    assert overview.err == ""
    assert "sm_90, fp16: 2 steps" in overview.out
    assert "matmul, add, relu" in overview.out
    assert "1 graph launch and 0 host synchronizations" in overview.out
    assert "fusion stopped" in cli("inspect", gpu_engine, "--details").out
    assert cli("inspect", gpu_engine, "--source").out.count("import triton\n") >= 2
    one = cli("inspect", gpu_engine, "--step", "relu").out
    assert "tl.dot" in one
    assert "softmax #1" not in one.split("fusion stopped")[0]
    assert one == cli("inspect", gpu_engine, "--step", 1).out
    stored = glassrt.load(gpu_engine, target="stored")
    assert cli("inspect", gpu_engine, "--json").json == stored.describe()


@pytest.mark.gpu
def test_inspect_lists_the_tactics_that_were_timed():
    text = cli("inspect", MODEL, "--target", "cuda", "--opt-level", 1, "--step", "conv2").out
    assert len(re.findall(r"^ +opt .* us$", text, re.MULTILINE)) > 1


def test_inspecting_a_gpu_engine_imports_nothing_of_the_compiler(gpu_engine):
    assert heavy_imports_of("inspect", str(gpu_engine), "--source") == "[]"


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["run", "bench"])
def test_running_a_cuda_engine_imports_nothing_of_the_compiler(command):
    cli("build", "dense.onnx", "-o", "e", "--target", "cuda", "--opt-level", 0)
    assert heavy_imports_of(command, "e", "-i", "feed.npz") == "[]"


def heavy_imports_of(*arguments):
    program = (
        f"from glassrt.cli import main\ntry: main({arguments})\nfinally: {PRINT_HEAVY_IMPORTS}"
    )
    done = python("-c", program)
    assert done.status == 0, done.err
    return done.out.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    [
        "build m.onnx -o e",
        "run m.onnx --random",
        "run m.onnx",
        "bench m.onnx --runs 1",
        "inspect m.onnx",
        "inspect m.onnx --details --source",
    ],
)
def test_names_are_never_markup_or_terminal_escapes(command):
    name = "[/bold][red]:smile:\x1b[2J\r\x9b\u202e"
    onnx.save(negation(f"{name}in", f"{name}out", f"{name}node"), "m.onnx")
    done = cli(*command.split(), "--target", "emulator")
    text = done.out + done.err
    assert r"[/bold][red]:smile:\x1b[2J\r\x9b\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_names_print_in_an_ascii_locale():
    onnx.save(negation("画像"), "m.onnx")
    done = python("-m", "glassrt", "inspect", "m.onnx", *CPU, PYTHONIOENCODING="ascii")
    assert (done.status, done.err) == (0, "")
    assert r"\u753b\u50cf" in done.out


def test_the_demo_predicts_what_onnx_runtime_does(target):
    images, labels = held_out_digits()
    expected = oracle(onnx.load(MODEL))({"image": images})["probabilities"].argmax(axis=1)
    report = cli("demo", "--target", target, "--opt-level", 0, "--json").json
    assert report["predictions"] == expected.tolist()
    assert report["correct"] == (expected == labels).sum() >= 0.97 * len(labels)
    assert len(report["steps"]) <= 6


def test_the_demo_says_where_it_ran():
    done = cli("demo")
    assert ("for the CPU" if why_no_gpu() else "for the GPU") in done.out
    assert all(words in done.out for words in ("Predictions", "conv1, relu1", "One image takes"))


def test_doctor_tells_a_healthy_machine_from_a_broken_cache(monkeypatch):
    assert cli("doctor", "--json").json["healthy"]
    monkeypatch.setenv("GLASSRT_CACHE_DIR", "dense.onnx/cache")
    done = cli("doctor")
    assert done.status == 1
    assert re.search("cache +failed +cannot write to dense.onnx/cache", done.out)


def test_version():
    assert cli("--version").out == f"glassrt {glassrt.__version__}\n"
