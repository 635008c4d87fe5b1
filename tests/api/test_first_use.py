"""Engines that are compiled at first use still say what they take and give."""

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt
from glassrt.serving.protocol import tensor_metadata
from tests.support.command_line import glassrt_command
from tests.support.models import assert_matches, model, normal, oracle

pytestmark = pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")

X = normal(2, 4)
FEED = {"x": X, "axes": np.array([1])}
EXPECTED = {"y": X.sum(1, keepdims=True), "l": X.sum(1, keepdims=True) < 0}


def by_axis(x="float[n, 4]"):
    """Its nodes are out of order, and its second output has no type."""
    proto = model(
        f"({x} x, int64[1] axes) => (float[a, b] y) {{ l = Less(y, zero) y = ReduceSum(x, axes) }}",
        zero=0.0,
    )
    proto.graph.output.add(name="l")
    return proto


def without_rank():
    return model("(float[] x) => (float[] y) { y = Neg(x) }")


def saved(proto, folder):
    onnx.save(proto, path := folder / "m.onnx")
    return path


@pytest.mark.parametrize("extra", [False, True])
def test_outputs_with_no_declared_type_are_listed(extra):
    proto = by_axis()
    if extra:
        del proto.graph.output[1]
    engine = glassrt.build(proto, target="cpu", extra_outputs=["l"] if extra else [])
    assert list(map(tensor_metadata, engine.outputs)) == [
        {"name": "y", "datatype": "FP32", "shape": [-1, -1]},
        {"name": "l", "datatype": "BOOL", "shape": [-1]},
    ]
    outputs = {name: np.empty_like(array) for name, array in EXPECTED.items()}
    engine.context().enqueue(FEED, outputs)
    assert_matches(outputs, EXPECTED)


def test_a_type_that_onnx_cannot_infer_is_known_after_a_run():
    proto = model("""(float16[2, 4] x, int64[1] axes) => (float16[a, b] y) {
        g = com.microsoft.Gelu(x)  y = ReduceSum(g, axes) }""")
    engine = glassrt.build(proto, target="cpu", extra_outputs=["g"])
    assert [spec.name for spec in engine.outputs] == ["y", "g"]
    engine.run(FEED)
    assert [spec.dtype for spec in engine.outputs] == [np.float16, np.float16]


def test_exec_reports_an_output_with_no_type(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "cpu")
    flags = ["--iterations=1", "--duration=0", "--warmUp=0", "--shapes=x:2x4", "--dumpOutput"]
    done = glassrt_command("exec", f"--onnx={saved(by_axis(), tmp_path)}", *flags)
    assert done.status == 0, done.err
    assert "l: (2x1)" in done.out


def test_an_unknown_rank_is_not_a_scalar(tmp_path):
    engine = glassrt.build(without_rank(), target="cpu")
    assert [tensor_metadata(s)["shape"] for s in engine.inputs + engine.outputs] == [[-1], [-1]]
    assert engine.describe()["inputs"][0]["shape"] == ["..."]
    assert_matches(engine.run({"x": X}), {"y": -X})

    runtime = trt.Runtime(trt.Logger(trt.Logger.INTERNAL_ERROR))
    context = runtime.deserialize_cuda_engine(engine.serialize()).create_execution_context()
    assert context.set_input_shape("x", (2, 3, 4))
    assert context.get_tensor_shape("y") == (2, 3, 4)

    engine.save(path := tmp_path / "m.engine")
    run = ["run", path, "--random", "--target", "cpu", "--json"]
    assert 'does not give the rank of "x"' in glassrt_command(*run).error
    assert glassrt_command(*run, "--shape", "x=2x3").json["outputs"][0]["shape"] == [2, 3]


def test_a_report_times_an_unknown_rank_on_the_given_input(tmp_path):
    np.save(array := tmp_path / "x.npy", X)
    page = tmp_path / "page.html"
    inspect = ["inspect", saved(without_rank(), tmp_path), "--target", "cpu", "--html", page]
    assert "Times were not measured" in glassrt_command(*inspect).err
    assert glassrt_command(*inspect, "-i", array).status == 0
    assert "on the given inputs" in page.read_text()


def test_random_inputs_follow_the_profile(tmp_path):
    engine = glassrt.build(by_axis("float[?, ?]"), target="cpu", shapes={"x": "3x5:4x6:8x8"})
    engine.save(path := tmp_path / "m.engine")
    np.save(axes := tmp_path / "axes.npy", FEED["axes"])
    done = glassrt_command("run", path, "--random", "-i", f"axes={axes}", "--json")
    assert done.json["outputs"][0]["shape"] == [4, 1]


def test_layouts_are_listed():
    layouts = {"x": "channels_last"}
    engine = glassrt.build(by_axis("float[1, 2, 3, 4]"), target="cpu", io_layouts=layouts)
    assert engine.describe()["inputs"][0]["layout"] == "channels_last"


@pytest.mark.parametrize(
    "option",
    [{"shapes": {"z": "1"}}, {"io_dtypes": {"z": "fp16"}}, {"io_layouts": {"z": "channels_last"}}],
)
def test_options_for_unknown_tensors_are_refused_by_the_build(option):
    with pytest.raises(glassrt.BuildError, match='"z"'):
        glassrt.build(without_rank(), target="cpu", **option)


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_dims_that_a_shape_input_decides_are_short(tmp_path, target):
    proto = model(
        "(float[n, 6] x, int64[3] s) => (float[a, b, c] y) { r = Reshape(x, s) y = Neg(r) }"
    )
    done = glassrt_command("inspect", saved(proto, tmp_path), "--target", target, "--details")
    assert "[?, ?, ?]" in done.out and "[n, 6]" in done.out
    assert max(map(len, done.out.splitlines())) < 300
    with pytest.raises(glassrt.InputError) as refusal:
        glassrt.build(proto, target=target).run({"x": normal(2, 6), "s": [5, 1, 1]})
    ending = '[?, ?, ?] (12 and 5), with inputs "x" [2, 6], "s" = [5, 1, 1]'
    assert str(refusal.value).endswith(ending)


def test_a_shape_whose_formula_would_explode_is_compiled_for_the_inputs():
    squares = " ".join(
        f"s{n} = Shape(t{n})  r{n} = Tile(t{n}, s{n})  t{n + 1} = Slice(r{n}, start, end)"
        for n in range(20)
    )
    proto = model(
        f"(float[n] t0) => (float[m] t20) {{ {squares} }}", start=np.int64([1]), end=np.int64([9])
    )
    with pytest.warns(glassrt.GlassWarning, match="first use.*formula .* is too long"):
        engine = glassrt.build(proto, target="cpu")
    feed = {"t0": normal(5)}
    assert_matches(engine.run(feed), oracle(proto)(feed))


def test_a_model_that_onnx_fails_to_infer_is_refused_by_the_import():
    proto = model("(float[] x) => (y) { c = Cast<to=-1>(x)  y = Add(c, x) }")
    with pytest.raises(glassrt.GlassError, match='Cast "c"'):
        glassrt.build(proto, target="cpu").run({"x": X})
