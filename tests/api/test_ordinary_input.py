"""Arrays, shapes, options, paths and text files, in the forms that people really have them."""

import json
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt
from glassrt.serving import protocol
from glassrt.trt.trtexec.flags import Options
from tests.plugins import support as plugins
from tests.support.command_line import glassrt_command as cli
from tests.support.command_line import python
from tests.support.marks import thorough
from tests.support.models import assert_matches, model, normal, oracle

W, TABLE = normal(32, 16), normal(10, 16)
MODEL = model(
    """(float[n, 32] x, int64[n, 2] ids) => (float[n, 16] y) {
        [dense] h = MatMul(x, w)  e = Gather(table, ids)
        s = ReduceSum<keepdims=0>(e, axes)  y = Add(h, s) }""",
    w=W,
    table=TABLE,
    axes=np.array([1]),
)
FEED = {"x": normal(3, 32), "ids": np.array([[1, 9], [0, 4], [7, 2]])}
EXPECTED = oracle(MODEL)(FEED)
CPU = ("--target", "cpu")
BRIEF = ("--duration=0", "--warmUp=0", "--iterations=1")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("feed.npz", **FEED)


def succeeds(*arguments):
    done = cli(*arguments)
    assert done.status == 0, done.out + done.err
    return done


def in_other_width(array):
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int32)


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


ARRAY_FORMS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": big_endian,
    "other-width": in_other_width,
    "all-at-once": lambda x: np.asfortranarray(big_endian(in_other_width(x))),
    "list": np.ndarray.tolist,
    "tuple-of-rows": tuple,
}


def in_form(form, arrays):
    return {name: ARRAY_FORMS[form](array) for name, array in arrays.items()}


def test_every_form_of_an_array_gives_the_clean_result(target):
    engine = glassrt.build(MODEL, target=target, opt_level=0)
    clean = engine.run(FEED)
    assert_matches(clean, EXPECTED)
    for form in ARRAY_FORMS:
        assert engine.run(in_form(form, FEED))["y"].tobytes() == clean["y"].tobytes(), form


@pytest.mark.parametrize("form", ARRAY_FORMS)
def test_weights_samples_and_expected_outputs_take_those_forms_too(form):
    feed = in_form(form, FEED)
    engine = glassrt.build(MODEL, target="cpu")
    assert glassrt.compare(engine, feed, in_form(form, EXPECTED)).passed
    assert_matches(engine.run(feed, debug=True), EXPECTED)
    engine.refit(in_form(form, {"w": -W, "table": -TABLE}))
    assert_matches(engine.run(FEED), {"y": -EXPECTED["y"]})

    glassrt.build(MODEL, "int8", target="cpu", samples=[feed], calibration_cache="ranges")
    assert json.loads(Path("ranges").read_text())["reaches"] == {"dense": abs(FEED["x"]).max()}


@pytest.mark.parametrize("form", ["strided", "fortran", "big-endian", "all-at-once"])
def test_files_and_the_other_interfaces_take_those_forms_too(form):
    feed = in_form(form, FEED)
    np.savez("feed.npz", **feed)
    succeeds("run", "m.onnx", "-i", "feed.npz", "-o", "y.npz", *CPU)
    assert_matches(dict(np.load("y.npz")), EXPECTED)

    (y,) = glassrt.backend.run_model(MODEL, list(feed.values()), "CPU")
    assert_matches({"y": y}, EXPECTED)
    (y,) = glassrt.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [feed["x"]], "CPU")
    np.testing.assert_array_equal(y, -FEED["x"])
    np.testing.assert_array_equal(trt.Weights(feed["x"]).numpy(), FEED["x"].ravel())


def passed_through(given, dtype):
    name = {"float32": "float", "float8_e4m3fn": "float8e4m3fn"}.get(dtype, dtype)
    proto = model(f"({name}[n] x) => (y) {{ y = Identity(x) }}", opset=21)
    return glassrt.build(proto, target="cpu").run({"x": given})["y"]


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.int32([-(1 << 31), 5]), "int64"),
        (np.int64([255, 0]), "uint8"),
        (np.uint64([(1 << 63) - 1]), "int64"),
        ([(1 << 63) + 1, 1], "uint64"),
        ([0, 1], "bool"),
        ([1 << 24, -3], "float32"),
        ([-8, 7], "int4"),
        ([0.5, 448], "float8_e4m3fn"),
        ([], "int32"),
    ],
)
def test_a_conversion_that_changes_no_value_is_made(given, dtype):
    result = passed_through(given, dtype)
    assert result.dtype == np.dtype(getattr(ml_dtypes, dtype, dtype))
    assert result.tolist() == np.array(given, object).tolist()


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.int64([1 << 31]), "int32"),
        (np.array([1 << 31], ">i8"), "int32"),
        (np.int8([-1]), "uint64"),
        (np.uint64([1 << 63]), "int64"),
        ([1 << 63, -1], "int64"),
        ([1 << 70], "int64"),
        ([2], "bool"),
        ([(1 << 24) + 1], "float32"),
        ([70_000], "float16"),
        ([8], "int4"),
    ],
)
def test_a_conversion_that_would_change_an_integer_is_refused(given, dtype):
    with pytest.raises(glassrt.InputError, match=f'"x" .* do not fit its type, {dtype}'):
        passed_through(given, dtype)


@pytest.mark.parametrize(
    "given", [[1.5], np.float32([1]), ["1"], [None], np.array(["1"], np.dtypes.StringDType())]
)
def test_what_is_not_an_integer_is_refused_for_one(given):
    with pytest.raises(glassrt.InputError, match="but the model takes int64"):
        passed_through(given, "int64")


@pytest.mark.parametrize("form", ["{}x{}", "{}X{}", "{},{}", "[{}, {}]", "({}, {})", "{} x {}"])
def test_a_shape_may_be_typed_in_several_ways(form):
    x, ids = form.format(3, 32), form.format(3, 2)
    profile = ":".join(form.format(rows, 32) for rows in (1, 3, 5))
    described = glassrt.build(MODEL, shapes={"x": profile}, target="cpu").describe()["inputs"][0]
    assert [described[end] for end in ("min", "opt", "max")] == [[1, 32], [3, 32], [5, 32]]
    built = cli("build", "m.onnx", "-o", "e", "--shape", f"x={profile}", "--json", *CPU)
    assert built.json["inputs"][0] == described
    ran = cli("run", "e", "--random", "--shape", f"x={x}", "--json", *CPU)
    assert ran.json["outputs"][0]["shape"] == [3, 16]
    log = succeeds("exec", "--onnx=m.onnx", "--target=cpu", f"--shapes=x:{x},ids:{ids}", *BRIEF).out
    assert "Output binding for y with dimensions 3x16 " in log


def test_exec_tells_the_commas_of_a_shape_from_those_between_inputs():
    shapes = Options(["--shapes=a:1,3,0:2,-1,'b,4':[5, 6],7:(8,),c:Scalar,"])["shapes"]
    assert shapes == {"a": (1, 3), "0": (2, -1), "b,4": (5, 6), "7": (8,), "c": ()}


@pytest.mark.parametrize("case", [str.upper, str.title])
def test_keywords_take_any_letter_case(case):
    def built(spell):
        engine = glassrt.build(
            MODEL,
            spell("int8"),
            target=spell("cpu"),
            io_dtypes={"y": spell("float16")},
            io_layouts={"x": spell("linear")},
            node_precisions={"dense": spell("int8")},
            calibration=spell("per-token"),
        )
        return glassrt.load(engine.serialize(), spell("stored"), rebuild=False).describe()

    assert built(case) == built(str.lower)
    assert glassrt.backend.prepare(MODEL, case("cpu:0")).engine.target == "cpu"


@pytest.mark.parametrize(
    "command",
    [
        "build m.onnx -o e",
        "run m.onnx -i feed.npz",
        "bench m.onnx --runs 1 --no-steps",
        "inspect m.onnx",
        "compare m.onnx -i feed.npz",
    ],
)
def test_each_command_takes_any_letter_case(command):
    flags = "--target {} --precision {} --io-dtype y={} --io-layout x={} --calibration {}"
    flags += " --node-precision dense={} --samples feed.npz --json"
    values = ["cpu", "int8", "fp16", "linear", "percentile", "int8"]
    lower, upper = (
        cli(*f"{command} {flags}".format(*map(spell, values)).split()).json
        for spell in (str.lower, str.upper)
    )
    timed = {"build_seconds", "latency_us", "with_copies_us", "runs_per_second"}
    assert all(upper[key] == lower[key] for key in lower.keys() - timed)
    assert upper["target"] == "cpu"


def test_demo_plugin_and_serve_take_any_letter_case(monkeypatch):
    report = cli("demo", "--target", "CPU", "--precision", "Fp16", "--json").json
    assert (report["target"], report["precision"]) == ("cpu", "fp16")
    (written,) = cli("plugin", "new", "Op", "--kind", "LIBRARY", "--json").json["written"]
    assert "glassrt_plugin_enqueue" in Path(written["plugin"]).read_text()

    asked = []
    monkeypatch.setattr("glassrt.cli.serve.require", lambda *_: None)
    monkeypatch.setattr("glassrt.serving.server.serve", lambda *given: asked.append(given))
    for address in ("Local", "AUTO", "Head:6379"):
        succeeds("serve", "m.onnx", "--target", "CPU", "--ray-address", address)
    assert [(target, settings.ray_address) for _, target, settings, _ in asked] == [
        ("cpu", None),
        ("cpu", "auto"),
        ("cpu", "Head:6379"),
    ]


def test_exec_takes_any_letter_case():
    values = {
        "precisionConstraints": "obey",
        "inputIOFormats": "fp16:chw,int64:linear",
        "profilingVerbosity": "detailed",
        "memPoolSize": "workspace:1gib",
        "sparsity": "disable",
        "hardwareCompatibilityLevel": "ampere+",
        "fp16": "true",
    }
    lower, upper = (
        [f"--{flag}={spell(value)}" for flag, value in values.items()]
        + [f"--layerPrecisions=dense:{spell('fp32')}"]
        for spell in (str.lower, str.upper)
    )
    assert Options(upper).given == Options(lower).given
    log = succeeds("exec", "--onnx=m.onnx", "--target=CPU", *upper, *BRIEF).out
    assert "Selected Device: CPU" in log


@pytest.fixture
def odd(tmp_path):
    """A folder, with the model's weights in a file of their own."""
    folder = tmp_path / "Zoë's modèles (copy 2)"
    folder.mkdir()
    copy = onnx.load("m.onnx")
    external = {"save_as_external_data": True, "location": "poids été", "size_threshold": 64}
    onnx.save(copy, folder / "réseau 1.onnx", **external)
    np.savez(folder / "entrées 1.npz", **FEED)
    return folder


def test_commands_take_paths_with_spaces_and_accents(odd):
    proto, engine, feed = odd / "réseau 1.onnx", odd / "réseau 1.engine", odd / "entrées 1.npz"
    caches = ("--timing-cache", odd / "durées 1", "--calibration-cache", odd / "portées 1")
    succeeds("build", proto, "-o", engine, "--precision", "int8", "--samples", odd, *caches, *CPU)
    succeeds("build", proto, "-o", engine, *CPU)
    succeeds("run", engine, "-i", f"x={feed}", "-i", f"ids={feed}", "-o", odd / "ré s.npz", *CPU)
    assert_matches(dict(np.load(odd / "ré s.npz")), EXPECTED)
    succeeds("compare", engine, "-i", feed, "--expect", odd / "ré s.npz", *CPU)
    succeeds("inspect", engine, "--html", odd / "résumé 1.html", "--no-measure")
    assert all((odd / name).stat().st_size for name in ("durées 1", "portées 1", "résumé 1.html"))


def test_exec_takes_paths_with_spaces_and_accents(odd, monkeypatch):
    monkeypatch.setenv("HOME", str(odd))
    for name, array in FEED.items():
        array.tofile(odd / f"{name} brüt")
    shapes = "--shapes=x:3x32,ids:3x2"
    flags = (f"--onnx={odd}/réseau 1.onnx", "--saveEngine=~/ré 1.engine", "--noTF32")
    succeeds("exec", *flags, "--target=cpu", shapes, "--skipInference")
    flags = (f"--loadInputs=x:{odd}/x brüt,ids:~/ids brüt", f"--exportOutput={odd}/ré 1.json")
    succeeds("exec", f"--loadEngine={odd}/ré 1.engine", "--target=cpu", shapes, *flags, *BRIEF)
    (y,) = json.loads((odd / "ré 1.json").read_text())
    assert_matches({"y": np.float32(y["values"]).reshape(3, 16)}, EXPECTED)


@pytest.mark.parametrize("kind", [thorough("triton"), thorough("cuda")])
def test_compilers_work_in_folders_with_spaces_and_accents(kind, odd):
    if kind == "cuda":
        plugins.needs_nvrtc()
    (written,) = cli("plugin", "new", "Op", "--kind", kind, "-o", odd, "--json").json["written"]
    onnx.save(plugins.model("(float[n] x) => (y) { h = my.Op(x)  y = Neg(h) }"), odd / "é 1.onnx")
    flags = ("--plugin", written["plugin"], "--target", "sm_90", "--cache-dir", odd / "caché 1")
    arguments = ("build", odd / "é 1.onnx", "-o", odd / "é 1.engine", "--json", *flags)
    report = python("-m", "glassrt", *arguments, TMPDIR=str(odd), LC_ALL="C").json
    assert "plugin" in [step["kind"] for step in report["steps"]]
    assert list((odd / "caché 1").rglob("*.json"))


@pytest.fixture(params=["utf-8", "utf-8-sig"])
def as_on_windows(request):
    return lambda text: text.replace("\n", "\r\n").encode(request.param)


YAML = """\
Scale:  # écrit à la main
  attributes:
    factor:
      datatype: float32
      default_value: 2.5
  inputs:
    tpg_input_0: # image
      shape: -1x3x8
  outputs:
    tpg_output_0: # scaled
      shape: -1x3x8
  support_format_combination: ["float32+float32"]
"""


def skeleton_for(data):
    Path("op.yaml").write_bytes(data)
    (written,) = cli("plugin", "new", "op.yaml", "-o", "new", "--json").json["written"]
    text = Path(written["plugin"]).read_text()
    shutil.rmtree("new")
    assert '"image": "N, 3, 8"' in text
    return text


def test_yaml_saved_on_windows(as_on_windows):
    assert skeleton_for(as_on_windows(YAML)) == skeleton_for(YAML.encode())


@pytest.mark.parametrize(
    ("old", "new"), [("-1x3x8", "-1,3,8"), ("-1x3x8", "[-1, 3, 8]"), ("float32", "FLOAT32")]
)
def test_yaml_takes_other_spellings(old, new):
    assert skeleton_for(YAML.replace(old, new).encode()) == skeleton_for(YAML.encode())


def test_a_shape_left_empty_in_yaml_is_not_taken_for_a_scalar():
    Path("op.yaml").write_bytes(YAML.replace("-1x3x8", "").encode())
    assert "a shape is empty" in cli("plugin", "new", "op.yaml").error


def test_calibration_caches_saved_on_windows(as_on_windows):
    def result(cache):
        Path("cache").write_bytes(cache)
        engine = glassrt.build(MODEL, "int8", target="cpu", calibration_cache="cache")
        return engine.run(FEED)

    glassrt.build(MODEL, "int8", target="cpu", samples=[FEED], calibration_cache="ours")
    scale = struct.pack(">f", abs(FEED["x"]).max() / 127).hex()
    for text in (Path("ours").read_text(), f"TRT-8600-EntropyCalibration2\nx: {scale}\n"):
        assert_matches(result(as_on_windows(text)), result(text.encode()), tolerance=0)
        assert_matches(result(as_on_windows(text)), EXPECTED, tolerance=0.02)

    Path("cache").write_bytes(as_on_windows(text))
    flags = ("--int8", "--calib=cache", "--skipInference", "--target=cpu")
    done = succeeds("exec", "--onnx=m.onnx", *flags)
    assert "cache is not used" not in done.out + done.err


def test_a_request_saved_on_windows(as_on_windows):
    engine = glassrt.build(MODEL, target="cpu")
    inputs = [
        {"name": name, "datatype": kind, "shape": x.shape, "data": x.tolist()}
        for (name, x), kind in zip(FEED.items(), ["FP32", "INT64"])
    ]
    body = protocol.Body(as_on_windows(json.dumps({"inputs": inputs}, indent=1)))
    assert_matches(protocol.read_request(body, engine.inputs, engine.outputs).inputs, FEED, 0)


CUDA_PLUGIN = """
    plugin = Plugin("Op", inputs={"x": "N"}, outputs={"y": "N"})  # écrit à la main
    plugin.launch(lambda x, y: Cuda("op.cu", "op", ceildiv(x.size, 64), 64, x, y, x.size))
"""
CUDA_SOURCE = """\
// écrit à la main
__global__ void op(const float* x, float* y, int n) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < n) y[at] = -x[at];
}
"""


@pytest.mark.thorough
def test_a_plugin_saved_on_windows(as_on_windows, tmp_path):
    plugins.needs_nvrtc()
    plugin = plugins.plugin_file(tmp_path, CUDA_PLUGIN)
    plugin.write_bytes(plugin.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    Path("op.cu").write_bytes(as_on_windows(CUDA_SOURCE))
    proto = plugins.model("(float[n] x) => (y) { y = my.Op(x) }")
    engine = glassrt.build(proto, target="sm_90", plugins=[plugin], check_plugins=False)
    assert [kernel["source"] for kernel in engine.describe()["kernels"]] == [CUDA_SOURCE]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_text_in_utf_16_is_named_as_such(encoding, tmp_path):
    Path("op.yaml").write_text(YAML, encoding)
    assert "op.yaml: it has zero bytes, as UTF-16" in cli("plugin", "new", "op.yaml").error

    Path("cache").write_text("TRT-8600-EntropyCalibration2\nx: 3c010204\n", encoding)
    with pytest.raises(glassrt.BuildError, match="save it as UTF-8"):
        glassrt.build(MODEL, "int8", target="cpu", calibration_cache="cache")

    Path("op.cu").write_text(CUDA_SOURCE, encoding)
    proto = plugins.model("(float[n] x) => (y) { y = my.Op(x) }")
    with pytest.raises(glassrt.GlassError, match=r"op\.cu: it has zero bytes, as UTF-16"):
        glassrt.build(proto, target="sm_90", plugins=[plugins.plugin_file(tmp_path, CUDA_PLUGIN)])
