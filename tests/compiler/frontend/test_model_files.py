"""Files as exporters and optimizers write them, and the refusals of what cannot run."""

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.models import assert_matches, check, model, normal, oracle

WEIGHT, BIAS = normal(8, 16), normal(16)
FEED = {"x": normal(3, 8)}


def dense(inputs="float[n,8] x"):
    text = f"({inputs}) => (float[n,16] y) {{ p = MatMul(x, w) s = Add(p, b) y = Relu(s) }}"
    return model(text, w=WEIGHT, b=BIAS)


def assert_dense(source, target, feed=FEED, output="y"):
    (x,) = feed.values()
    got = glassrt.build(source, target=target, opt_level=0).run(feed)
    assert_matches(got, {output: np.maximum(x @ WEIGHT + BIAS, 0)})


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0}
    onnx.save(dense(), tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert_dense(tmp_path / "m.onnx", "cpu")


def test_weights_listed_as_inputs():
    assert_dense(dense("float[8,16] w, float[n,8] x, float[16] b"), "cpu")


def test_unsorted_nodes():
    proto = dense()
    proto.graph.node.reverse()
    assert_dense(proto, "cpu")


def test_stale_annotations_are_ignored():
    proto = dense()
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("p", 10, [1, 2, 3]))
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert_dense(proto, "cpu")


def test_absent_annotations(target):
    proto = dense()
    proto.graph.output[0].ClearField("type")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.warns(glassrt.GlassWarning):
        assert_dense(proto, target)


@pytest.mark.parametrize("name", ["", "?", "-1", "a b", "2*n + 1", "n//0", "größe", "lambda", "tl"])
def test_odd_dim_names(target, name):
    proto = dense()
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    assert_dense(proto, target)


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize("dims", [("n", "n"), ("n", "n + 1"), ("n", "n // 0"), ("n", "n - n")])
def test_dim_names_that_are_wrong(dims):
    proto = model("(float[?,?] x) => (float[?,?] y) { y = Transpose(x) }")
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, dims):
        dim.dim_param = name
    check(proto, {"x": normal(2, 5)}, {"x": normal(3, 3)}, target="cpu")


def test_odd_characters_in_names(target):
    def odd(name):
        return f"/{name}:0 \"'\n{{0}} \\ #\u540d\x00"

    proto = dense()
    for node in proto.graph.node:
        node.name = odd(node.op_type)
        node.input[:], node.output[:] = list(map(odd, node.input)), list(map(odd, node.output))
    for item in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        item.name = odd(item.name)
    assert_dense(proto, target, {odd("x"): FEED["x"]}, odd("y"))


def test_nested_local_functions(target):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        graph (float[n,8] x) => (float[n,8] y) {
            t = local.Outer<slope=0.3>(x)
            y = local.Outer(t, x)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope: float = 0.7> (x, top) => (y) {
            t = local.Inner<a=@slope>(x)
            y = Clip(t, , top)
        }
        <domain: "local", opset_import: ["" : 18]>
        Inner <a> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }""")
    x = FEED["x"]
    expected = np.minimum(np.where(x < 0, x * 0.3 * 0.7, x), x)
    assert_matches(glassrt.build(proto, target=target, opt_level=0).run(FEED), {"y": expected})


def test_the_standard_domain_under_its_long_name():
    proto = model("(float[2,3,2,2] x) => (float[2,3,2,2] y) { y = MeanVarianceNormalization(x) }")
    feed = {"x": normal(2, 3, 2, 2)}
    expected = oracle(proto)(feed)
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    assert_matches(glassrt.build(proto, target="cpu").run(feed), expected)


def test_attributes_that_later_became_inputs():
    text = """(float[n,8] x) => (float[?,?] y, float[?,?] mask) {
        a = Clip<min=-0.5>(x)
        b = Pad<pads=[0,1,0,2], value=2.0>(a)
        c = Slice<starts=[1], ends=[-1], axes=[1]>(b)
        d, e = Split<axis=1, split=[4,5]>(c)
        f = Unsqueeze<axes=[0]>(e)
        g = ReduceL1<axes=[0], keepdims=0>(f)
        y, unused = Dropout<ratio=0.3>(g)
        mask = Sign(d) }"""
    check(model(text, opset=9), FEED, target="cpu")


def test_an_opset_from_the_future_gets_a_notice():
    proto = model("(float[n,8] x) => (float[n,8] y) { y = Neg(x) }", opset=999)
    with pytest.warns(glassrt.GlassWarning, match="Neg may have changed"):
        engine = glassrt.build(proto, target="cpu")
    assert_matches(engine.run(FEED), {"y": -FEED["x"]})


def test_refusals_give_their_reasons_together():
    proto = model("""(float[n] x) => (float[n] y) {
        a = StringNormalizer(x)
        b = ImageDecoder(a)
        c = ai.onnx.ml.ZipMap(b)
        y = MadeUp(c) }""")
    with pytest.raises(glassrt.UnsupportedError) as refusal:
        glassrt.build(proto, target="cpu")
    for part in ("StringNormalizer", "ImageDecoder", "decode images", "zipmap", "MadeUp"):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "string"),
        ("(float[n] x) => (string[n] y) { y = Cast<to=8>(x) }", "string"),
        ("(float[n] x) => (float[n] y) { y = Relu<slope=1.0>(x) }", "slope"),
        ("(float[n] x) => (float[n] y) { y = Add(x) }", "do not fit"),
        ("(float[n] x) => (float[n] y) { y = Add(x, z) }", "nothing produces"),
        ("(float[n] x) => (float[n] y) { z = Relu(y) y = Add(x, z) }", "cycle"),
        ('(float[n] x) => (float[n] y) { y = LeakyRelu<alpha="big">(x) }', "alpha"),
        ("(float[n] x) => (float[n] y) { y = Concat<axis=[0]>(x, x) }", "axis"),
        ("(float[n] x) => (float[n] y) { y = Add(, x) }", "required"),
        ("(int32[n] x) => (int32[n] y) { y = Sqrt(x) }", "int32"),
        ("(float[n] x) => (float[n] y) { y = Not(x) }", "float"),
        ("(float[n] x) => (float[n] y) { y = Max() }", "Max"),
        ("(float[n] x) => (float[n] y) { s = SequenceConstruct(x) y = Relu(s) }", "Relu"),
    ],
)
def test_invalid_models_get_a_clear_error(text, message):
    with pytest.raises(glassrt.ModelError, match=message):
        glassrt.build(model(text), target="cpu")
