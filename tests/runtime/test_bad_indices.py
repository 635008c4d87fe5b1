"""An index out of range in the user's data is reported, and never used.

The emulator checks each load and store against its own tensor, so there an access outside a buffer
would be another error than the InputError that these tests ask for.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.command_line import glassrt_command as cli
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle

SIZE = 10  # of the axis that is indexed


@dataclass
class Case:
    """Its nodes make `y` from the indices `at`. The node "culprit" uses them."""

    nodes: str
    at: list
    data: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)

    def model(self, dtype="int64"):
        declared = [f"{dtype}[{', '.join(['n', *map(str, np.shape(self.at)[1:])])}] at"]
        declared += [f"float{list(x.shape)} {name}" for name, x in self.data.items()]
        return model(f"({', '.join(declared)}) => (y) {{ {self.nodes} }}", **self.weights)


TABLE, X = {"table": normal(SIZE, 16)}, {"x": normal(SIZE, 4)}
LOOKUP, TOKENS = "[culprit] e = Gather(table, at)", [[3, 0, 9], [-1, 2, 7]]
ROWS, ELEMENTS = [[3], [-1]], [[3, 0, 9, 1], [-2, 2, 7, 5]]
NEW = X | {"new": normal(2, 4)}
# A gather is computed inside whichever kernel reads it, so each template gets a case.
CASES = {
    "token": Case(f"{LOOKUP} y = Identity(e)", TOKENS, weights=TABLE),
    "token-norm": Case(
        f"{LOOKUP} y = LayerNormalization(e, scale)", TOKENS, weights=TABLE | {"scale": normal(16)}
    ),
    "token-matmul": Case(
        f"{LOOKUP} y = MatMul(e, w)", TOKENS, weights=TABLE | {"w": normal(16, 8)}
    ),
    "token-matrix-vector": Case(
        f"{LOOKUP} y = MatMul(e, w)", [[3]], weights=TABLE | {"w": normal(16, 8)}
    ),
    "token-convolution": Case(
        f"{LOOKUP} y = Conv<pads=[1,1]>(e, w)", TOKENS, weights=TABLE | {"w": normal(4, 3, 3)}
    ),
    "token-attention": Case(
        f"""{LOOKUP} k = Transpose<perm=[0,2,1]>(e)  s = MatMul(e, k)  p = Softmax(s)
        y = MatMul(p, e)""",
        TOKENS,
        weights=TABLE,
    ),
    "token-sort": Case(f"{LOOKUP} y, i = TopK(e, k)", TOKENS, weights=TABLE | {"k": np.array([3])}),
    "token-in-a-branch": Case(
        f"""s = ReduceSumSquare<keepdims=0>(x)  go = Cast<to=9>(s)
        y = If(go) <then_branch = a () => (e) {{ {LOOKUP} }},
                    else_branch = b () => (f) {{ f = Identity(x) }}>""",
        [3, 0, 9],
        {"x": normal(2, 16)},
        TABLE,
    ),
    "token-in-a-loop": Case(
        """y = Loop(trips, "", x) <body = b (int64 i, bool go, float[16] s) => (on, t) {
            on = Identity(go)  one = Gather(at, i)
            [culprit] e = Gather(table, one)  t = Add(s, e) }>""",
        [3, 0, 9],
        {"x": normal(16)},
        TABLE | {"trips": np.array(3)},
    ),
    "gather-last-axis": Case(
        "[culprit] y = Gather<axis=1>(x, at)", [3, -1], {"x": normal(4, SIZE)}
    ),
    "gather-of-computed": Case("r = Exp(x)  [culprit] y = Gather(r, at)", [3, -1], X),
    "gather-elements": Case("[culprit] y = GatherElements(x, at)", ELEMENTS, X),
    "gather-nd": Case("[culprit] y = GatherND(x, at)", [[1, 3], [3, -1]], {"x": normal(4, SIZE)}),
    "scatter-nd": Case("[culprit] y = ScatterND(x, at, new)", ROWS, NEW),
    "scatter-nd-one-row": Case(
        "[culprit] y = ScatterND(x, at, new)", [[3]], X | {"new": normal(1, 4)}
    ),
    "scatter-nd-add": Case('[culprit] y = ScatterND<reduction="add">(x, at, new)', ROWS, NEW),
    "scatter-elements": Case("[culprit] y = ScatterElements(x, at, new)", ELEMENTS, NEW),
    "scatter-elements-max": Case(
        '[culprit] y = ScatterElements<reduction="max">(x, at, new)', ELEMENTS, NEW
    ),
    "max-unpool": Case(
        "[culprit] y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, at)",
        [[[0, 3, 4, 6, 9]]],
        {"x": normal(1, 1, 5)},
    ),
    "class-label": Case(
        '[culprit] y = SoftmaxCrossEntropyLoss<reduction="none">(x, at)',
        [3, 9],
        {"x": normal(2, SIZE)},
    ),
}


def check_bad_indices(case, target, dtype="int64", static=False, precision="fp32"):
    proto, feed = case.model(dtype), case.data | {"at": np.array(case.at, dtype)}
    shapes = {"at": feed["at"].shape} if static else None
    engine = glassrt.build(proto, precision, shapes, target, opt_level=0)
    limits = np.iinfo(dtype)
    # The last is in range once it is cut to 32 bits.
    for bad in [SIZE, -SIZE - 1, limits.max, limits.min] + ([1 << 32] if dtype == "int64" else []):
        at = feed["at"].copy()
        at.flat[-1] = bad
        with pytest.raises(glassrt.InputError, match="out of range") as raised:
            engine.run(feed | {"at": at})
        assert "culprit" in str(raised.value)
    assert_matches(engine.run(feed), oracle(proto)(feed), TOLERANCE[precision])


@pytest.mark.parametrize("name", CASES)
def test_an_index_out_of_range_names_its_node_and_the_engine_goes_on(name, target):
    check_bad_indices(CASES[name], target)


@pytest.mark.parametrize("name", [thorough(name, unless=name == "token") for name in CASES])
def test_with_fixed_shapes_and_half_precision(name, target):
    check_bad_indices(CASES[name], target, static=True, precision="fp16")


@pytest.mark.parametrize("name", ["token", "gather-elements", thorough("scatter-elements")])
def test_with_indices_of_32_bits(name, target):
    check_bad_indices(CASES[name], target, "int32")


def test_every_index_into_an_empty_table_is_out_of_range(target):
    proto = model("(float[n, 4] x, int64[m] at) => (y) { y = Gather(x, at) }")
    engine = glassrt.build(proto, target=target, opt_level=0)
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"x": normal(0, 4), "at": [0]})


def test_the_run_command_reports_a_bad_token_and_writes_nothing(target, tmp_path):
    onnx.save(CASES["token"].model(), path := tmp_path / "m.onnx")
    np.save(tokens := tmp_path / "tokens.npy", [[1, SIZE, 2]])
    flags = ("--target", target, "--opt-level", 0, "-o", tmp_path / "out.npy")
    error = cli("run", path, "-i", tokens, *flags).error
    assert "culprit" in error
    assert "out of range" in error
    assert not (tmp_path / "out.npy").exists()
