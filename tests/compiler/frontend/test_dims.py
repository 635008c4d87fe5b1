"""Dims that come from data, from counts on the device, and from long chains of nodes."""

import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, check, model, normal, oracle

END = 2**63 - 1


def ints(**items):
    return {name: np.int64(np.atleast_1d(item)) for name, item in items.items()}


def as_position(inputs, nodes, **weights):
    """`nodes` make t. It picks from a table once as a dim, and once as plain data."""
    return model(
        f"""({inputs}) => (int64[?] y) {{ {nodes}
            wide = Cast<to=7>(t)  u = Mod(wide, size)  e = Add(u, one)
            sliced = Slice(table, u, e)  gathered = Gather(table, u)
            y = Concat<axis=0>(sliced, gathered) }}""",
        **ints(size=101, one=1, table=np.arange(101)) | weights,
    )


ARITHMETIC = {
    "mul": "t = Mul(x, a)",
    "square": "t = Mul(x, x)",
    "add": "t = Add(x, a)",
    "sub": "t = Sub(x, a)",
    "neg": "t = Neg(x)",
    "abs": "t = Abs(x)",
    "compare": "s = Add(x, a)  t = Less(s, x)",
    "divide back": "s = Mul(x, a)  t = Div(s, a)",
    "narrow": "t = Cast<to=6>(x)",
    "narrow to a byte": "t = Cast<to=3>(x)",
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_an_input_wraps(name, dtype, target):
    proto = as_position(f"{dtype}[1] x", ARITHMETIC[name], a=np.array([1000003], dtype))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    feeds = [{"x": np.array([x], dtype)} for x in (7, -7, high // 3, high, low, low + 5)]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_other_integer_types_wrap(dtype, target):
    a, x = np.array([77], dtype), np.array([np.iinfo(dtype).max // 3], dtype)
    proto = as_position(f"{dtype}[1] x", "t = Mul(x, a)", a=a)
    got = glassrt.build(proto, target=target, opt_level=0).run({"x": x})
    assert got["y"].tolist() == [(x * a).astype(np.int64).item() % 101] * 2


@pytest.mark.parametrize(("op", "fold"), [("ReduceSum", np.sum), ("ReduceProd", np.prod)])
def test_reductions_of_an_input_wrap(op, fold, target):
    x = np.int64([2**62 + 1, 2**62 + 3, 2**62 + 9])
    got = glassrt.build(as_position("int64[3] x", f"t = {op}(x)"), target=target).run({"x": x})
    assert got["y"].tolist() == [int(fold(x)) % 101] * 2


@pytest.mark.parametrize("op", ["Mul", "Add", "Div"])
@pytest.mark.parametrize("number", [1.0, 0.75, 3.0])
def test_an_input_rounds_as_a_float(op, number, target):
    nodes = f"f = Cast<to=1>(x)  g = {op}(f, a)  t = Floor(g)"
    proto = as_position("int64[1] x", nodes, a=np.float32([number]))
    sizes = (9, -10, 2**24 - 1, 2**24 + 1, 2**24 + 3, -(2**40) - 12345, 3**35)
    check(proto, *(ints(x=x) for x in sizes), target=target)


SIZES = {"shape": "n = Shape(x)", "count": "kept = Compress(x, x)  n = Shape(kept)"}


@pytest.mark.filterwarnings("ignore:specialized the engine")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "factor",
    [np.int64(2**61 + 7), np.int32(2**30 + 7), np.int32(2001), np.float32(2**20 + 1)],
    ids=str,
)
def test_arithmetic_on_a_size_wraps_and_rounds(size, factor, target):
    to = {"int64": 7, "int32": 6, "float32": 1}[factor.dtype.name]
    nodes = f"{SIZES[size]}  m = Cast<to={to}>(n)  t = Mul(m, a)"
    proto = as_position("bool[length] x", nodes, a=factor.reshape(1))
    lengths = [1, 37, *([1_200_000] if target == "cpu" else [])]
    check(proto, *({"x": np.ones(length, bool)} for length in lengths), target=target)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_range_from_an_input_keeps_its_length(dtype):
    proto = model(
        f"({dtype} past) => ({dtype}[?] y) {{ end = Add(past, n)  y = Range(past, end, one) }}",
        n=np.array(3, dtype),
        one=np.array(1, dtype),
    )
    engine = check(proto, {"past": np.array(5, dtype)}, target="cpu")
    assert tuple(engine.outputs[0].shape) == (3,)


@pytest.mark.filterwarnings("ignore:specialized the engine")
@pytest.mark.parametrize("in_if", [False, True])
def test_a_range_whose_limit_wraps_is_empty(in_if, target):
    nodes = "end = Add(past, n)  r = Range(past, end, one)"
    if in_if:
        nodes = f"""c = Less(one, past)  y = If(c) <
            then_branch = a () => (int32[?] r) {{ {nodes} }},
            else_branch = b () => (int32[?] e) {{ e = Range(one, n, one) }}>"""
    proto = model(
        f"(int32 past) => (int32[?] {'y' if in_if else 'r'}) {{ {nodes} }}",
        n=np.int32(3),
        one=np.int32(1),
    )
    pasts = (5, 2**31 - 2, 2**31 - 4, 2**31 - 1)
    check(proto, *({"past": np.array(past, np.int32)} for past in pasts), target=target)


def vocoder(ticks):
    """As in Kokoro, a length that the data decides is enlarged, shrunk and enlarged again."""
    return model(
        f"""(int64[4] durations) => (float[1,1,?] wave) {{
            {ticks}  floats = Cast<to=1>(ticks)  pitch = Unsqueeze(floats, front)
            held = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
                pitch, , up)
            coarse = Resize<mode="linear">(held, , down)
            fine = Resize<mode="linear">(coarse, , again)  wave = Mul(fine, held) }}""",
        zero=np.int64(0),
        one=np.int64(1),
        front=np.int64([0, 1]),
        up=np.float32([1, 1, 600]),
        down=np.float32([1, 1, 1 / 300]),
        again=np.float32([1, 1, 300]),
    )


def test_resizing_a_length_that_the_data_decides(target):
    proto = vocoder("keep = Cast<to=9>(durations)  ticks = Compress<axis=0>(durations, keep)")
    check(proto, ints(durations=[1, 3, 2, 1]), ints(durations=[0, 0, 5, 0]), target=target)


@pytest.mark.parametrize("where", ["cpu", "sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resizing_a_length_that_nothing_bounds(where):
    proto = vocoder("frames = ReduceSum<keepdims=0>(durations)  ticks = Range(zero, frames, one)")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    feeds = [] if where == "sm_90" else [ints(durations=[1, 3, 2, 1]), ints(durations=[1])]
    assert check(proto, *feeds, target=where).describe()["steps"]


@pytest.mark.parametrize("rows", ["c = Compress<axis=0>(x, keep)", "c = Neg(x)"])
def test_a_row_that_is_both_summed_and_taken_as_one_element(rows, target):
    proto = model(
        f"""(float[n] x, bool[n] keep, float[1] u) => (total, square, h) {{
            {rows}  row = Flatten<axis=0>(c)  only = Reshape(c, one)
            total = ReduceSum(c)  square = Mul(only, only)  h = MatMul(u, row) }}""",
        **ints(one=1),
    )
    length = 6 if "Compress" in rows else 1
    feed = {"x": normal(length), "keep": np.arange(length) == length // 2, "u": normal(1)}
    check(proto, feed, target=target)


def after_a_squeeze(nodes):
    return model(
        f"""(bool[5] keep, float[5,4] x) => (y) {{
            found = NonZero(keep)  i = Squeeze(found)  {nodes} }}""",
        **ints(flat=-1, first=0, last=-1, rows=[-1, 4]),
    )


def keeping(count):
    return {"keep": np.arange(5)[::-1] < count, "x": normal(5, 4)}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Reshape(i, flat)",
        "g = Gather(x, i)  r = Relu(g)  s = Mul(r, g)  y = Reshape(s, rows)",
        "g = Gather<axis=1>(x, first)  h = Gather(g, i)  y = ReduceSum<keepdims=0>(h)",
        "y = Add(i, first)",
        "u = Unsqueeze(i, last)  y = Reshape(u, flat)",
    ],
)
def test_a_squeeze_without_axes_of_any_count(nodes, target):
    check(after_a_squeeze(nodes), keeping(3), keeping(1), keeping(0), target=target)


@pytest.mark.parametrize(
    "nodes", ["y = Identity(i)", "y = Gather(x, i)", "c = Compress<axis=0>(x, keep) y = Squeeze(c)"]
)
def test_an_output_loses_the_axis_of_a_count_of_1(nodes, target):
    proto = after_a_squeeze(nodes)
    built = check(proto, keeping(3), keeping(1), keeping(0), target=target)
    engine = glassrt.load(built.serialize(), target, rebuild=False)
    expected = oracle(proto)(keeping(1))
    with engine.context() as context:
        assert_matches(context.run(keeping(1)), expected)
        assert context.result_shapes() == {"y": expected["y"].shape}
    assert glassrt.compare(engine, keeping(1)).passed


@pytest.mark.filterwarnings("ignore:specialized the engine")
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Shape(i)",
        "g = Gather(x, i)  y = Softmax<axis=0>(g)",
        "g = Gather(x, i)  t = Transpose(g)  y = Concat<axis=0>(t, t)",
        "g = Gather(x, i)  h = Gather<axis=0>(g, first)  y = Neg(h)",
        "g = Gather(x, i)  s = ReduceSum(g, first)  f = NonZero(s)  j = Squeeze(f)  y = Shape(j)",
    ],
)
def test_a_rank_that_a_count_changes_specializes_the_engine(nodes, target):
    proto = after_a_squeeze(nodes)
    engine = check(proto, keeping(2), keeping(1), keeping(3), keeping(1), target=target)
    assert glassrt.compare(engine, keeping(1)).passed


@pytest.mark.filterwarnings("ignore:specialized the engine")
def test_a_model_that_is_valid_only_for_a_count_of_1(target):
    proto = after_a_squeeze("u = Unsqueeze(i, first)  y = Concat<axis=0>(u, first)")
    engine = check(proto, keeping(1), target=target)
    with pytest.raises(glassrt.InputError, match="the data decides a rank"):
        engine.run(keeping(2))


@pytest.mark.filterwarnings("ignore:specialized the engine")
def test_a_sample_may_have_a_count_of_1():
    proto = after_a_squeeze("g = Gather(x, i)  y = Softmax<axis=0>(g)")
    feeds = [keeping(1), keeping(2)]
    check(proto, *feeds, target="cpu", precision="fp16", samples=feeds)


@pytest.mark.filterwarnings("ignore:specialized the engine")
@pytest.mark.parametrize("squeezed", ["x", "kept"])
def test_a_squeeze_without_axes_inside_an_if(squeezed, target):
    proto = model(
        f"""(float[n,m] x, bool[n] keep, bool c) => (y) {{
            kept = Compress<axis=0>(x, keep)
            y = If(c) <
                then_branch = a () => (float[] p) {{
                    s = Squeeze({squeezed})  t = Softmax<axis=0>(s)  p = Reshape(t, flat) }},
                else_branch = b () => (float[] q) {{ q = Reshape(x, flat) }}> }}""",
        **ints(flat=-1),
    )
    feeds = [
        {"x": normal(n, 4), "keep": np.ones(n, bool), "c": np.array(c)}
        for n, c in ((3, True), (1, True), (1, False))
    ]
    check(proto, *feeds, target=target)


@pytest.mark.filterwarnings("ignore:specialized the engine")
def test_a_squeeze_without_axes_of_dynamic_dims(target):
    proto = model("(float[n,m] x) => (y) { s = Squeeze(x)  y = Relu(s) }")
    check(proto, *({"x": normal(*s)} for s in ((2, 3), (1, 3), (2, 1), (1, 1))), target=target)


# Each makes x{j} from x{i}.
LINKS = {
    "append": "a{i} = Slice(x{i}, last, end)  b{i} = Tanh(a{i})  x{j} = Concat<axis=0>(x{i}, b{i})",
    "append two": "a{i} = Slice(x{i}, two_back, end)  x{j} = Concat<axis=0>(a{i}, x{i})",
    "append from the middle": """a{i} = Slice(x{i}, two_back, last)
        x{j} = Concat<axis=0>(x{i}, a{i})""",
    "slice by inputs": "a{i} = Slice(x{i}, start, stop)  x{j} = Pad(a{i}, pads)",
    "reverse and pad": "a{i} = Slice(x{i}, two_back, front, axis, last)  x{j} = Pad(a{i}, pads)",
    "pool and double": """a{i} = Reshape(x{i}, image)
        b{i} = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(a{i})
        c{i} = Reshape(b{i}, last)  d{i} = Slice(c{i}, two_back, end)
        x{j} = Concat<axis=0>(c{i}, d{i})""",
}


def chain(link, count, first="x0 = Identity(x)"):
    nodes = " ".join(LINKS[link].format(i=i, j=i + 1) for i in range(count))
    return model(
        f"""(float[n] x, bool[n] keep, int64[1] start, int64[1] stop) => (float[?] x{count}) {{
            {first}  {nodes} }}""",
        **ints(last=-1, two_back=-2, end=END, front=-END, axis=0, pads=[1, 1], image=[1, 1, -1]),
    )


def chain_feed(length):
    return {"x": normal(length), "keep": np.arange(length) % 3 == 0} | ints(start=1, stop=-1)


@pytest.mark.parametrize("link", LINKS)
def test_long_chains_compile_at_build_time(link):
    proto = chain(link, 100)
    assert check(proto, chain_feed(7), chain_feed(1), target="cpu").describe()["steps"]


@pytest.mark.parametrize("first", ["x0 = Identity(x)", "x0 = Compress<axis=0>(x, keep)"])
@pytest.mark.parametrize("link", LINKS)
def test_chains_in_kernels(link, first, kernel_target):
    proto, feed = chain(link, 6 if "append" in link else 12, first), chain_feed(7)
    engine = glassrt.build(proto, target=kernel_target, opt_level=0)
    assert engine.describe()["steps"]
    loaded = glassrt.load(engine.serialize(), kernel_target)
    assert_matches(loaded.run(feed), oracle(proto)(feed))
