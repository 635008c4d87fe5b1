"""Damaged, mislabelled and oversized models each get an error that names the cause."""

import io
import os
import pickle
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt
from glassrt.compiler.frontend import limits
from glassrt.ir import allowance
from tests.support.marks import thorough
from tests.support.models import allocating_at_most, assert_matches, check, model, normal
from tests.support.template_models import MODELS

ADD = "(float[2] x) => (y) { y = Add(x, w) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")


def assert_refused(source, words):
    with allocating_at_most(32 << 20), pytest.raises(glassrt.ModelError, match=words):
        glassrt.build(source, target="cpu")


def file_of(name, start, size=None):
    """Past `start` it is a hole, which takes no disk space."""
    Path(name).write_bytes(start)
    os.truncate(name, size or len(start))
    return name


def checkpoint():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return data.getvalue()


@pytest.mark.parametrize("size", [None, 3 << 30])
@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n\t<!DOCTYPE html>", "HTML"),
        ("<html>".encode("utf-16"), "HTML"),
        (b'{"error": "Entry not found"}', "JSON"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({}, 2), "PyTorch checkpoint"),
        (pickle.dumps({}, 5), "PyTorch checkpoint"),
        (b'<\0\0\0\0\0\0\0{"w":', "safetensors"),
        (b"\x1f\x8b\x08", "compressed"),
        (b"\0", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file(start, words, size):
    assert_refused(file_of("m.onnx", start, size), words)


def test_a_large_file_is_refused_without_being_read():
    graph_of_2_gib = b"\x08\x08\x3a\xf0\xff\xff\xff\x07"
    assert_refused(file_of("m.onnx", graph_of_2_gib, 1 << 30), "truncated.*1,073,741,824 bytes")
    assert_refused(file_of("m.onnx", graph_of_2_gib, 3 << 30), "2 GiB or more")


def test_a_model_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, model(ADD, w=np.float32([1, 2])).SerializeToString())
    os.close(writer)
    engine = glassrt.build(f"/dev/fd/{reader}", target="cpu")
    os.close(reader)
    assert engine.run({"x": [1, 1]})["y"].tolist() == [2, 3]


def test_a_model_cut_anywhere():
    proto = model(ADD, w=normal(2))
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(glassrt.ModelError, match="truncated"):
            glassrt.build(whole[:length], target="cpu")


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize("flips", [8, thorough(300)])
def test_a_flipped_bit_gives_an_engine_or_a_clear_error(flips):
    """ONNX has no checksum, so many flips give another valid model."""
    rng, refused = random.Random(0), 0
    for make in MODELS.values():
        proto, _ = make()
        whole = proto.SerializeToString()
        structure = whole
        for data in (t.raw_data for t in proto.graph.initializer if len(t.raw_data) > 64):
            structure = structure.replace(data, b"\xff" * len(data))
        for position in rng.choices([i for i, byte in enumerate(structure) if byte < 255], k=flips):
            damaged = bytearray(whole)
            damaged[position] ^= 1 << rng.randrange(8)
            try:
                glassrt.build(damaged, target="cpu")
            except glassrt.GlassError:
                refused += 1
    assert refused > flips * len(MODELS) // 2


def with_weight(dims, data_type=onnx.TensorProto.FLOAT, **fields):
    proto = model(ADD)
    proto.graph.initializer.add(name="w", dims=dims, data_type=data_type, **fields)
    return proto


@pytest.mark.parametrize(
    ("proto", "words"),
    [
        (with_weight([1 << 40], raw_data=bytes(8)), r"does not fit float32\[1099511627776\]"),
        (with_weight([1 << 31], float_data=[1, 2]), "does not fit"),
        (with_weight([1 << 31], onnx.TensorProto.INT4, raw_data=bytes(8)), "does not fit"),
        (with_weight([2], raw_data=bytes(80)), "does not fit"),
        (with_weight([-2], raw_data=bytes(8)), "negative"),
        (with_weight([1 << 62] * 100_000), "100000 axes"),
        (with_weight([0, 1 << 62, 4]), "64-bit indices"),
        (model(f"(float[{1 << 62}, 4] x) => (y) {{ y = Neg(x) }}"), "64-bit indices"),
    ],
)
def test_sizes_that_lie(proto, words):
    assert_refused(proto, words)


@pytest.mark.parametrize(
    ("dims", "index", "words"),
    [([1 << 40, 2], 0, "too large"), ([2], 9, "out of bounds"), ([-2], 0, "negative")],
)
def test_a_sparse_weight_that_lies(dims, index, words):
    proto = model(ADD)
    values = onnx.numpy_helper.from_array(np.float32([1]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([index]))
    proto.graph.sparse_initializer.add(dims=dims, values=values, indices=indices)
    assert_refused(proto, f'sparse tensor "w".*{words}')


def external(dims, *places):
    """The path of a model with one weight in each place."""
    proto = model(ADD)
    for number, place in enumerate(places):
        name = f"w{number or ''}"
        tensor = proto.graph.initializer.add(name=name, dims=dims, data_type=1, data_location=1)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
    return file_of("m.onnx", proto.SerializeToString())


@pytest.mark.parametrize(
    "location",
    ["../secret", "..\\secret", "absolute", "link", "up/secret", "loop/../link", "../model2/w"],
)
def test_external_data_outside_the_folder(location):
    os.mkdir("../model2")
    for name in ("../secret", "../model2/w"):
        file_of(name, bytes(8))
    for name, destination in {"link": "../secret", "up": "..", "loop": "loop"}.items():
        os.symlink(destination, name)
    location = location.replace("absolute", os.path.abspath("../secret"))
    path = external([2], {"location": location})
    assert_refused(path, "outside the model's folder")

    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    parser = trt.OnnxParser(trt.Builder(logger).create_network(), logger)
    assert not parser.parse(Path(path).read_bytes(), path)
    assert "outside the model's folder" in parser.get_error(0).desc()


def test_links_that_stay_in_the_folder_or_in_hugging_faces_cache(monkeypatch):
    os.makedirs("snapshots/1234")
    os.mkdir("blobs")
    file_of("blobs/abcd", np.float32([1, 2]).tobytes())
    monkeypatch.chdir("snapshots/1234")
    os.symlink("../../blobs/abcd", "data")
    engine = glassrt.build(external([2], {"location": "data"}), target="cpu")
    assert engine.run({"x": [1, 1]})["y"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("dims", "place", "words"),
    [
        ([1 << 40], {}, "has 2,147,483,648; the file is truncated"),
        ([2], {"offset": 1 << 70}, "the file is truncated"),
        ([2], {"offset": -4}, "bytes -4 to 4"),
        ([2], {"length": 1 << 40}, "the file is truncated"),
        ([2], {"length": -1}, "takes 8 bytes, not -1"),
        ([2], {"offset": "x"}, "not a number"),
        ([2], {"location": "gone"}, "does not exist"),
        ([2], {"location": "pipe"}, "not a regular file"),
        ([2], {"location": "loop"}, "not a regular file"),
        ([2], {"location": "a\0"}, "null byte"),
    ],
)
def test_external_data_that_lies(dims, place, words):
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    assert_refused(external(dims, {"location": file_of("data", b"", 2 << 30)} | place), words)


def test_external_data_is_not_multiplied():
    data = file_of("data", b"", 8 << 20)
    shifted = ({"location": data, "offset": 4 * number} for number in range(50))
    assert_refused(external([1 << 20, 1], *shifted), "overlap")
    with allocating_at_most(32 << 20):
        engine = glassrt.build(external([1 << 20, 1], *[{"location": data}] * 50), target="cpu")
    assert len(engine.weights) == 50


def test_packed_external_data():
    w = np.arange(-7, 8).astype(ml_dtypes.int4)
    proto = model("(float[15] x) => (y) { f = Cast<to=1>(w)  y = Add(x, f) }", 21, w=w)
    onnx.save(proto, "m.onnx", save_as_external_data=True, size_threshold=0)
    got = glassrt.build("m.onnx", target="cpu").run({"x": np.zeros(15, np.float32)})
    assert got["y"].tolist() == list(range(-7, 8))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, y)",
        "a = Neg(b)  b = Neg(a)  y = Add(x, b)",
        "y = If<then_branch = t() => (p) { p = Neg(y) }, else_branch = e() => (x) {}>(c)",
    ],
)
def test_a_cycle(body):
    assert_refused(model(f"(float[2] x, bool c) => (y) {{ {body} }}"), "cycle")


def with_functions(*bodies):
    opsets = 'opset_import: ["" : 18, "l" : 1]'
    text = f"<ir_version: 10, {opsets}> graph (float[2] x) => (y) {{ y = l.F0(x) }}"
    for number, body in enumerate(bodies):
        text += f'<domain: "l", {opsets}> F{number} (x) => (y) {{ {body} }}'
    return onnx.parser.parse_model(text)


def test_functions_that_never_end():
    assert_refused(with_functions("y = l.F1(x)", "y = l.F0(x)"), "recursive: F0 -> F1 -> F0")
    doubling = (f"a = l.F{n}(x)  y = l.F{n}(a)" for n in range(1, 30))
    assert_refused(with_functions(*doubling, "y = Sin(x)"), "expand to 1,610,612,734 nodes")
    chain = (f"y = l.F{n}(x)" for n in range(1, 2000))
    assert_refused(with_functions(*chain, "y = Sin(x)"), "nested more than 32 deep")


def nested_loops(depth, last="Sin"):
    proto = model("(float[2] v0, int64 n) => (y0) {}")
    graph = proto.graph
    for level in range(1, depth + 1):
        loop = graph.node.add(op_type="Loop", input=["n", "", f"v{level - 1}"])
        loop.output.append(f"y{level - 1}")
        graph = loop.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.input.extend(onnx.ValueInfoProto(name=f"{stem}{level}") for stem in "icv")
        graph.output.extend(onnx.ValueInfoProto(name=f"{stem}{level}") for stem in "cy")
    node = graph.node.add(op_type=last, input=[f"v{depth}"], output=[f"y{depth}"])
    if last == "Concat":
        node.input.append("v0")
        node.attribute.append(onnx.helper.make_attribute("axis", 0))
    return proto


def test_the_deepest_nesting_runs_and_deeper_is_refused():
    x = normal(2)
    engine = glassrt.build(nested_loops(31), target="cpu")
    assert_matches(engine.run({"v0": x, "n": np.int64(1)}), {"y0": np.sin(x)})
    steps = glassrt.build(nested_loops(31), target="emulator").describe()["steps"]
    assert [step["kind"] for step in steps].count("loop") == 31
    for source in (nested_loops(32), nested_loops(2000), nested_loops(100).SerializeToString()):
        assert_refused(source, "nested more than 32 deep")


def test_a_type_nested_very_deep():
    proto = model(ADD, w=normal(2))
    kind = proto.graph.value_info.add().type
    for _ in range(2000):
        kind = kind.sequence_type.elem_type
    kind.denotation = "innermost"
    assert_refused(proto, "nested more than 100 deep")


def test_nested_loops_that_multiply_the_importers_work(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LEVELS_IMPORTED_AGAIN", 3)
    monkeypatch.setattr(limits, "MAX_IMPORTS_OF_A_SUBGRAPH", 100)
    assert_refused(nested_loops(30, "Concat"), "whose shapes change, are nested more than 3 deep")
    text = """(float[2] x) => (y) {
        scalar = ReduceSum<keepdims=0>(x)  mixed = SequenceConstruct(scalar)
        all = Loop<body = outer(i, c, s) => (c, t) {
            t = Loop<body = inner(j, d, u) => (d, v) { v = SequenceInsert(u, x) }>(n, , s)
        }>(n, , mixed)
        y = ConcatFromSequence<axis=0>(all) }"""
    assert_refused(model(text, n=40), "unroll its subgraph more than 100 times")


MILLION = 1 << 20
CONSTANTS = {"square": [MILLION] * 2, "pads": [0, 0, MILLION, MILLION], "w": normal(2, 2)}


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(square)",
        "c = Tile(w, square)",
        "c = Pad(w, pads)",
        "c = Resize(w, , , square)",
        "n = ReduceProd<keepdims=0>(square)  c = HannWindow(n)",
    ],
)
def test_a_constant_of_terabytes(body):
    proto = model(f"(float[1] x) => (y) {{ {body}  y = Add(x, c) }}", **CONSTANTS)
    assert_refused(proto, r'"c" would be a constant of \d+.0 TiB')


def test_a_constant_that_doubles_to_terabytes(monkeypatch):
    monkeypatch.setattr(allowance, "BASE_BYTES", 8 << 20)
    steps = " ".join(f"n{i} = Neg(c{i})  c{i + 1} = Concat<axis=0>(c{i}, n{i})" for i in range(40))
    proto = model(f"(float[1] x) => (y) {{ {steps}  y = Add(x, c40) }}", c0=normal(100))
    assert_refused(proto, "would be a constant of 1.6 TiB")


def test_what_folding_cannot_afford_is_computed_at_run_time(monkeypatch):
    monkeypatch.setattr(allowance, "BASE_BYTES", 1 << 20)
    steps = " ".join(f"c{i + 1} = Add(c{i}, one)" for i in range(100))
    text = f"(float[1] x) => (y) {{ c0 = Range(one, end, one)  {steps}  y = Add(x, c100) }}"
    proto = model(text, one=1.0, end=1e5)
    with allocating_at_most(8 << 20):  # all hundred would take 40 MB
        engine = glassrt.build(proto, target="cpu")
    assert engine.run({"x": [0]})["y"].tolist() == list(range(101, 100_100))


def test_weights_fold_with_no_allowance_but_their_own(monkeypatch):
    monkeypatch.setattr(allowance, "BASE_BYTES", 0)
    text = """(float[3, 100] x) => (y) {
        wide = Cast<to=1>(w)  t = Transpose(wide)  scaled = Mul(t, s)  y = MatMul(x, scaled) }"""
    proto = model(text, w=normal(200, 100, dtype=np.float16), s=normal(200))
    engine = check(proto, {"x": normal(3, 100)}, target="cpu")
    assert [step["nodes"] for step in engine.describe()["steps"]] == [["y"]]


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads=[999999,999999,999999,999999], strides=[999999,999999]>(w, w)",
        "Attention(long, long, long)",
    ],
)
def test_a_small_constant_that_takes_terabytes_on_the_way_is_not_folded(node):
    text = f"(float[1] x) => (y) {{ c = {node}  y = Add(x, c) }}"
    proto = model(text, 23, w=normal(1, 1, 2, 2), long=normal(1, 1, 500_000, 2))
    with allocating_at_most(32 << 20):
        steps = glassrt.build(proto, target="cpu").describe()["steps"]
    assert any("c" in step["nodes"] for step in steps)


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, huge)",
        "y = Slice(x, huge, huge)",
        "y = GatherND(x, huge)",
        "s = SplitToSequence(huge)  y = ConcatFromSequence<axis=0>(s)",
        f"y, z = Split<num_outputs={1 << 40}>(huge)",
    ],
)
def test_a_count_too_large_to_unroll(body):
    text = f"(float[1] x, int64[{1 << 40}] huge) => (y) {{ {body} }}"
    assert_refused(model(text), "the limit is 65,536")


@pytest.mark.parametrize("dim", [1 << 33, "n"])
def test_huge_activations_still_build(dim):
    text = f"""(float[{dim}] x) => (y) {{
        s = Shape(x)  zeros = ConstantOfShape(s)  y = Max(x, zeros) }}"""
    engine = glassrt.build(model(text), shapes={"x": [1 << 33]}, target="emulator")
    assert engine.describe()["outputs"][0]["shape"] == [1 << 33]


def test_a_dim_name_that_multiplies_out_to_millions_of_terms_is_only_a_name():
    proto = model("(float[a, b, c, d, e, f, g, h, z] x) => (y) { y = Neg(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[8].dim_param = "*".join(
        ["(a+b+c+d+e+f+g+h)"] * 11
    )
    x = normal(*[1] * 8, 3)
    assert_matches(glassrt.build(proto, target="cpu").run({"x": x}), {"y": -x})


@pytest.mark.parametrize("dims", [[2], [1000]])
@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
    ],
)
def test_external_data_that_was_never_downloaded(dims, start, words):
    assert_refused(external(dims, {"location": file_of("data", start)}), words)


def test_external_data_may_start_like_another_kind_of_file():
    data = b"<h?\x3f\x80\x02\x00\x3f"
    engine = glassrt.build(external([2], {"location": file_of("data", data)}), target="cpu")
    assert engine.run({"x": [0, 0]})["y"].tobytes() == data


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["textproto", "onnxtxt", "json"])
def test_a_model_saved_as_text(form):
    onnx.save(model(ADD, w=normal(2)), "m.onnx", format=form)
    assert_refused("m.onnx", "ONNX as text")


def test_two_inputs_of_one_name():
    same = model("(float[2] x, float[2] x, float[2] w) => (y) { y = Sub(x, w) }")
    assert glassrt.build(same, target="cpu").run({"x": [5, 7], "w": [1, 2]})["y"].tolist() == [4, 5]
    assert_refused(model("(float[2] x, float x) => (y) { y = Neg(x) }"), 'both named "x"')


@pytest.mark.parametrize("operator", ["Neg", "Frobnicate"])
def test_an_opset_with_a_flipped_high_bit(operator):
    proto = model(f"(float[2] x) => (y) {{ y = {operator}(x) }}")
    proto.opset_import[0].version |= 1 << 40
    assert_refused(proto, "ONNX has no opset")
