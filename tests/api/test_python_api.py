"""What engines and contexts take, give and refuse."""

import json
import os
import re

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.command_line import ROOT
from tests.support.models import assert_matches, model, normal

W = normal(6, 4)
DENSE = model("(float[n, 6] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=W)
X = normal(3, 6)


@pytest.fixture(params=["cpu", "emulator"])
def host_target(request):
    """The targets whose device arrays are NumPy's."""
    return request.param


def build(proto, target, **options):
    return glassrt.build(proto, target=target, opt_level=0, **options)


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(DENSE, path := tmp_path / "m.onnx")
    for given in (path, str(path), path.read_bytes(), DENSE):
        assert_matches(build(given, "cpu").run({"x": X}), {"y": X @ W})
    assert onnx.load(path) == DENSE


def test_names_that_are_not_utf8_are_escaped(tmp_path):
    proto = model(
        "(float[n_QQ, 20] x_QQ) => (float[n_QQ, 4] y) { y = MatMul(x_QQ, w_QQ) }",
        w_QQ=normal(20, 4),
    )
    build(proto.SerializeToString().replace(b"_QQ", b"_\xe9\xe8"), "cpu").save(tmp_path / "e")
    outputs = glassrt.load(tmp_path / "e", "cpu").run({r"x_\xe9\xe8": normal(3, 20)})
    assert_matches(outputs, {"y": normal(3, 20) @ normal(20, 4)})


def test_any_layout_or_float_type_is_taken(target):
    engine = build(DENSE, target)
    forms = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        np.broadcast_to(X[0], X.shape),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        X.astype(">f4"),
        X.astype(np.float64),
        X.tolist(),
        [[1, 2, 3, 4, 5, 6]],
    ]
    for form in forms:
        assert_matches(engine.run({"x": form}), {"y": np.asarray(form, np.float32) @ W})


def test_integers_convert_only_if_no_value_changes(target):
    engine = build(model("(int32[2] x) => (int32[2] y) { y = Neg(x) }"), target)
    for form in ([1, -2], np.array([1, -2], ">i8"), np.array([1, -2], ">i4")):
        assert_matches(engine.run({"x": form}), {"y": np.int32([-1, 2])})
    with pytest.raises(glassrt.InputError, match="do not fit"):
        engine.run({"x": [1, 1 << 40]})
    with pytest.raises(glassrt.InputError, match="is float64, but the model takes int32"):
        engine.run({"x": [1.5, 2.0]})


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"z": X}, 'unknown input "z", missing input "x"'),
        ([X], "must be a dict"),
        ({"x": X.astype(np.int32)}, '"x" is int32, but the model takes float32'),
        ({"x": [[1.0], [2.0, 3.0]]}, '"x" is not an array'),
        ({"x": X[0]}, '"x" has shape [6]'),
        ({"x": normal(3, 7)}, '"x" has shape [3, 7]'),
        ({"x": normal(5, 6)}, "outside the engine's profile ([2, 6] to [4, 6])"),
        ({"x": normal(1, 6)}, "outside the engine's profile ([2, 6] to [4, 6])"),
    ],
)
def test_a_wrong_input_is_named_and_the_engine_goes_on(target, inputs, words):
    engine = build(DENSE, target, shapes={"x": ((2, 6), (3, 6), (4, 6))})
    with pytest.raises(glassrt.InputError, match=re.escape(words)):
        engine.run(inputs)
    assert_matches(engine.run({"x": X}), {"y": X @ W})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp64"}, "unknown precision"),
        ({"precision": "int8"}, "needs the ranges"),
        ({"target": "tpu"}, "unknown target"),
        ({"opt_level": 6}, "0 to 5"),
        ({"shapes": (1, 6)}, "must be a dict"),
        ({"shapes": {"z": (1, 6)}}, '"z"'),
        ({"shapes": {"x": (1, 7)}}, "[1, 7]"),
        ({"shapes": {"x": (-1, 6)}}, "negative"),
        ({"shapes": {"x": (1.5, 6)}}, "integers"),
        ({"io_dtypes": {"x": "int8"}}, "int8"),
        ({"io_dtypes": {"z": "fp16"}}, '"z"'),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(glassrt.BuildError, match=re.escape(words)):
        glassrt.build(DENSE, **{"target": "cpu"} | options)


def test_a_profile_may_be_written_in_several_ways():
    low, opt, high = (1, 6), (2, 6), (4, 6)
    forms = [
        (low, opt, high),
        np.array([low, opt, high]),
        {"min": low, "opt": opt, "max": high},
        "1x6:2x6:4x6",
    ]
    for form in forms:
        (x,) = build(DENSE, "cpu", shapes={"x": form}).describe()["inputs"]
        assert (x["min"], x["opt"], x["max"]) == ([1, 6], [2, 6], [4, 6])


def test_results_are_not_overwritten_by_later_runs(target):
    engine = build(DENSE, target)
    first = engine.run({"x": X})
    engine.run({"x": -X})
    assert_matches(first, {"y": X @ W})


def test_the_description_is_json(target):
    description = build(DENSE, target).describe()
    assert json.loads(json.dumps(description)) == description


def test_enqueue_writes_into_the_callers_arrays(host_target):
    context = build(DENSE, host_target).context()
    for rows in (3, 17, 0):
        x = normal(rows, 6)
        shapes = context.output_shapes({"x": x.shape})
        outputs = {"y": np.full(shapes["y"], np.nan, np.float32)}
        context.enqueue({"x": x}, outputs)
        assert shapes == context.result_shapes() == {"y": (rows, 4)}
        assert_matches(outputs, {"y": x @ W})


def test_a_binding_sees_new_contents_at_each_launch(host_target):
    x, y = np.zeros((3, 6), np.float32), np.zeros((3, 8), np.float32)
    binding = build(DENSE, host_target).context().bind({"x": x}, {"y": y[:, ::2]})
    for seed in (1, 2):
        x[...] = normal(3, 6, seed=seed)
        binding.launch()
        assert_matches({"y": y[:, ::2]}, {"y": x @ W})
    assert not y[:, 1::2].any()


def test_a_size_that_the_data_decides_has_a_bound_and_then_a_value(host_target):
    proto = model("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }")
    context = build(proto, host_target).context()
    assert context.output_shapes({"x": (5,)}) == {"y": (1, 5)}
    y = np.zeros((1, 5), np.int64)
    context.enqueue({"x": np.float32([0, 2, 0, 0, 7])}, {"y": y})
    assert context.result_shapes() == {"y": (1, 2)}
    assert y.ravel()[:2].tolist() == [1, 4]


def test_output_shapes_asks_for_the_inputs_that_are_sizes(target):
    proto = model("(float[1, 1] x, int64[2] shape) => (float[a, b] y) { y = Expand(x, shape) }")
    context, shapes = build(proto, target).context(), {"x": (1, 1), "shape": (2,)}
    with pytest.raises(glassrt.InputError, match='elements of "shape"'):
        context.output_shapes(shapes)
    assert context.output_shapes(shapes, values={"shape": [3, 5]}) == {"y": (3, 5)}


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ({"x": X}, {}, 'missing output "y"'),
        ({"x": X}, {"y": normal(2, 4)}, "needs shape [3, 4]"),
        ({"x": X}, {"y": np.zeros((3, 4))}, '"y" is float64'),
        ({"x": X}, {"y": np.broadcast_to(np.float32(0), (3, 4))}, "read-only"),
        ({"x": X.tolist()}, {"y": normal(3, 4)}, "must be a NumPy array"),
    ],
)
def test_bind_checks_its_arrays(host_target, inputs, outputs, words):
    with pytest.raises(glassrt.InputError, match=re.escape(words)):
        build(DENSE, host_target).context().bind(inputs, outputs)


def test_a_closed_engine_refuses_to_run(host_target):
    with build(DENSE, host_target) as engine:
        context = engine.context()
        with pytest.raises(glassrt.InputError, match="nothing has been run"):
            context.result_shapes()
        binding = context.bind({"x": X}, {"y": normal(3, 4)})
    for use in (binding.launch, lambda: context.run({"x": X}), lambda: engine.run({"x": X})):
        with pytest.raises(glassrt.GlassError, match="closed"):
            use()


@pytest.mark.filterwarnings("ignore:using the CPU")
def test_the_code_in_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["outputs"]["probabilities"].shape == (8, 10)


def test_saving_keeps_a_files_permissions_and_never_replaces_a_pipe(tmp_path):
    engine, path = build(DENSE, "cpu"), tmp_path / "m.engine"
    path.touch(0o600)
    engine.save(path)
    assert (path.stat().st_mode & 0o777, path.read_bytes()[:2]) == (0o600, b"PK")
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(glassrt.EngineFileError, match="not a regular file"):
        engine.save(pipe)
    assert pipe.is_fifo()


def test_output_shapes_takes_what_a_build_takes_for_a_shape():
    context = build(DENSE, "cpu").context()
    for given in ("3x6", np.array([3, 6])):
        assert context.output_shapes({"x": given}) == {"y": (3, 4)}
    for given in ((-1, 6), (2.5, 6), None, X):
        with pytest.raises(glassrt.InputError, match='the shape for "x"'):
            context.output_shapes({"x": given})


def test_the_keys_of_a_profile():
    engine = build(DENSE, "cpu", shapes={"x": {"MAX": "9x6", "Min": "1x6", "opt": "2x6"}})
    assert (engine.inputs[0].low, engine.inputs[0].high) == ((1, 6), (9, 6))
    with pytest.raises(glassrt.BuildError, match="keys min, opt and max"):
        build(DENSE, "cpu", shapes={"x": {"low": "1x6", "opt": "2x6", "high": "9x6"}})
