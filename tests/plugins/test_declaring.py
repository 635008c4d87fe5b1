"""Shape rules, attributes and launches, and the errors for getting them wrong."""

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.language.extra import libdevice

import glassrt
from glassrt import Plugin, PluginError
from glassrt.plugins import Attribute, Cuda, Triton, Workspace, ceildiv, require_equal
from tests.plugins.support import line_of, model, needs_nvrtc, notices, plugin_file, plugin_steps
from tests.support.models import assert_matches, normal

SCALE = tl.constexpr(2.0)


def build(text, plugin, target="cpu", **options):
    proto = model(text) if isinstance(text, str) else text
    with notices():
        return glassrt.build(proto, target=target, opt_level=0, plugins=[plugin], **options)


def negation(**keywords):
    plugin = Plugin("Op", **{"inputs": {"x": "..."}, "outputs": {"y": "..."}} | keywords)
    plugin.reference(lambda x: -x)
    return plugin


def test_shapes_stay_symbolic_and_are_checked_before_a_run():
    plugin = Plugin(
        "Op",
        inputs={"x": "N, 2 * K, W", "bias?": "K"},
        outputs={"y": "N, K, ceildiv(W, step)", "total": ""},
        attributes={"step": 1},
    )

    @plugin.reference
    def reference(x, bias, *, step):
        return x[:, ::2, ::step] + (0 if bias is None else bias[:, None]), x.sum()

    engine = build("(float[n, c, w] x) => (y, t) { y, t = my.Op<step = 3>(x) }", plugin)
    assert engine.context().output_shapes({"x": (5, 8, 7)}) == {"y": (5, 4, 3), "t": ()}
    x = normal(2, 4, 10)
    assert_matches(engine.run({"x": x}), {"y": x[:, ::2, ::3], "t": np.array(x.sum())})
    with pytest.raises(glassrt.InputError, match=r'"x" does not have the shape \[N, 2 \* K, W\]'):
        engine.run({"x": normal(2, 3, 10)})


def test_a_shapes_function_can_read_an_input_of_sizes():
    plugin = Plugin("Op", inputs=["x", "sizes"], outputs=["y"], formats=["fp32 + int32 + fp32"])
    plugin.reference(lambda x, sizes: np.resize(x, (len(x), *sizes)))

    @plugin.shapes
    def shapes(x, sizes):
        require_equal(x.shape[1], 4, "rows must have four elements")
        return x.shape[0], *sizes.elements

    engine = build("(float[n, m] x, int64[2] s) => (y) { y = my.Op(x, s) }", plugin)
    assert engine.run({"x": normal(3, 4), "s": [5, 2]})["y"].shape == (3, 5, 2)
    with pytest.raises(glassrt.InputError, match="rows must have four elements"):
        engine.run({"x": normal(3, 5), "s": [5, 2]})


def test_attributes_arrive_typed_and_only_where_they_are_named():
    seen = {}
    attributes = {
        "gain": float,
        "flag": False,
        "mode": "fast",
        "lambda": list[int],
        "pads": Attribute(list[float], []),
        "table": np.ndarray,
    }
    plugin = negation(attributes=attributes)
    plugin.reference(lambda x, **given: seen.update(given) or x)
    text = 'gain = 2, flag = 1, lambda = 7, table = float[2] {1, 2}, plugin_version = "1"'
    build(f"(float[1] x) => (y) {{ y = my.Op<{text}>(x) }}", plugin).run({"x": [0]})
    assert seen.pop("table").tolist() == [1, 2]
    assert repr(seen) == "{'gain': 2.0, 'flag': True, 'mode': 'fast', 'lambda': [7], 'pads': []}"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("my.Op<gain = 1.0, gian = 2.0>(x)", r"attributes \['gian'\] are not among the plugin's"),
        ("my.Op(x)", 'lacks the attribute "gain"'),
        ('my.Op<gain = "a">(x)', "\"gain\" must be float, not 'a'"),
        ("my.Op<gain = 1.0>(x, x)", r"has 2 inputs, and the plugin takes \['x'\]"),
        ("my.Op<gain = 1.0>(flat)", r"does not have the shape \[N, C\]: it has 1 axes"),
        ("my.Op<gain = 1.0>(found)", "a tensor whose size the data decides"),
        ("my.Op<gain = 1.0>(whole)", 'fp32\\+fp32: "x" is int32 in the model'),
        ('my.Op<gain = 1.0, plugin_format = "fp16">(x)', "is not one of the plugin's formats"),
        ('my.Op<gain = 1.0, plugin_version = "2">(x)', "unsupported operators"),
    ],
)
def test_a_node_that_does_not_fit_is_named(node, message):
    plugin = negation(
        inputs={"x": "N, C"}, outputs={"y": "N, C"}, attributes={"gain": float}, version="1"
    )
    text = f"""(float[2, 3] x, float[6] flat, int32[2, 3] whole) => (y) {{
        at = NonZero(x)  found = Cast<to = 1>(at)  [here] y = {node} }}"""
    with pytest.raises(glassrt.GlassError, match=message) as caught:
        build(text, plugin, "emulator")
    assert '"here"' in str(caught.value)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": {"y": "N"}}, '"N", which is neither an axis of an input'),
        ({"inputs": {"x": "__import__('os')"}}, "cannot read .* as a shape"),
        ({"formats": ["fp32 + fp32 + fp32"]}, "has 3 entries, for 2"),
        ({"formats": ["half"]}, "has the type 'half'; choose from"),
        ({"formats": ["fp16:chw4"]}, "has the layout 'chw4'"),
        ({"attributes": {"a": dict}}, 'the attribute "a" must be int, float'),
        ({"attributes": {"a": Attribute(int, "one")}}, "the default does not fit"),
        ({"inputs": "x"}, "a dict or a list of names"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(keywords, message):
    with pytest.raises(PluginError, match=f"the plugin Op: .*{message}"):
        negation(**keywords)


def test_a_half_precision_format_needs_that_precision():
    with pytest.raises(PluginError, match='"x" is float32, and the precision is fp32'):
        build("(float[2] x) => (y) { y = my.Op(x) }", negation(formats=["fp16"]), "emulator")


def test_a_plugin_takes_precedence_also_after_a_rebuild(tmp_path):
    plugin = Plugin("Relu", inputs={"x": "..."}, outputs={"y": "..."})
    plugin.reference(lambda x: -x)
    build("(float[1] x) => (y) { y = Relu(x) }", plugin).save(tmp_path / "a.engine")
    assert glassrt.load(tmp_path / "a.engine", "cpu", plugins=[plugin]).run({"x": [3]})["y"] == -3
    with pytest.raises(PluginError, match=r"built with a plugin for Relu \(test_declaring.py\)"):
        glassrt.load(tmp_path / "a.engine", "cpu")


@triton.jit
def scaled(value):
    return value * SCALE


@triton.jit
def row_sums(x, sums, columns, stride: tl.int64, BLOCK: tl.constexpr):
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    at = tl.arange(0, BLOCK)
    tl.store(sums + row, scaled(tl.sum(tl.load(x + row * stride + at, mask=at < columns, other=0))))


@triton.jit
def shift(x, sums, bias, y, counts, columns, KIND: tl.constexpr, BLOCK: tl.constexpr = 8):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    value = tl.load(x + row * columns + at, mask=at < columns, other=0) - tl.load(sums + row)
    if bias is not None:
        value += tl.load(bias + at, mask=at < columns)
    tl.store(y + row * columns + at, value.to(KIND), mask=at < columns)
    tl.store(counts + row, tl.sum(((value > 0) & (at < columns)).to(tl.int32)))


def two_kernels():
    plugin = Plugin(
        "Op",
        inputs={"x": "A, B, C", "bias?": "C"},
        outputs={"y": "A, B, C", "counts": "A, B"},
        formats=["fp32 + fp32 + fp32 + int32"],
    )

    @plugin.launch
    def launch(x, bias, y, counts):
        sums, columns = Workspace(counts.shape), x.shape[2]
        return [
            Triton(row_sums, x.shape[:2], x, sums, columns, x.strides[1], BLOCK=8, num_warps=1),
            Triton(
                shift, triton.cdiv(x.size, columns), x, sums, bias, y, counts, columns, tl.float32
            ),
        ]

    return plugin


def test_several_kernels_a_workspace_and_an_optional_input_inside_a_loop(target):
    bias = normal(5)
    proto = model(
        """(float[a, 3, 5] x, int64 trips) => (float[a, 3, 5] y, int64[a, 3] counts) {
            first, counts = my.Op(x)
            y = Loop(trips, , first) <body = g (int64 i, bool go, float[a, 3, 5] now)
                    => (bool on, float[a, 3, 5] next) {
                on = Identity(go)
                next, unused = my.Op(now, bias)
            }>
        }""",
        bias=bias,
    )
    engine, x = build(proto, two_kernels(), target), normal(2, 3, 5)
    y = first = x - 2 * x.sum(2, keepdims=True)
    for _ in range(2):
        y = y - 2 * y.sum(2, keepdims=True) + bias
    for _ in range(2):
        assert_matches(engine.run({"x": x, "trips": 2}), {"y": y, "counts": (first > 0).sum(2)})
    assert [step["plugin"]["checked_on"] for step in plugin_steps(engine)] == [
        None if target == "cpu" else target
    ] * 2


def test_a_dynamic_size_as_a_constant_is_explained_at_its_line(tmp_path):
    plugin = plugin_file(
        tmp_path,
        """
        plugin = Plugin("Op", inputs={"x": "N"}, outputs={"y": "N"})
        @plugin.launch
        def launch(x, y):
            block = 64 if x.size < 64 else 1024
        """,
    )
    with pytest.raises(
        PluginError, match=f"{plugin}:{line_of(plugin, '1024')}: .* n is known only at run time"
    ):
        build("(float[n] x) => (y) { y = my.Op(x) }", plugin, "emulator")


def test_integers_that_a_format_cannot_hold_are_an_input_error():
    plugin = negation(formats=["int32"])
    engine = build("(int64[2, 1] x) => (int64[2, 1] y) { y = my.Op(x) }", plugin, "emulator")
    assert engine.run({"x": [[1], [-(2**31) + 1]]})["y"].tolist() == [[-1], [2**31 - 1]]
    with pytest.raises(glassrt.InputError, match="has a value that the plugin's int32 cannot hold"):
        engine.run({"x": [[1], [2**31]]})


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (
            "const double* x, float* y, int n",
            "takes a pointer to fp64 as argument 1, and is given a pointer to fp32",
        ),
        ("const float* x, int64_t n", "takes 2 arguments, and is given 3"),
        (
            "const float* x, flaot* y, int n",
            r'does not compile: .*k.cu:2: error: identifier "flaot"',
        ),
    ],
)
def test_a_cuda_kernel_that_does_not_fit_its_arguments_is_refused(declaration, message, tmp_path):
    needs_nvrtc()
    (tmp_path / "k.cu").write_text(f"#include <cstdint>\n__global__ void k({declaration}) {{}}\n")
    plugin = negation()
    plugin.launch(lambda x, y: Cuda(tmp_path / "k.cu", "k", ceildiv(x.size, 32), 32, x, y, x.size))
    with pytest.raises(PluginError, match=message):
        build("(float[n] x) => (y) { y = my.Op(x) }", plugin, "sm_90")


@triton.jit
def mixed(x, y, n):
    at = tl.arange(0, 32)
    value = tl.load(x + at, mask=at < n, other=0.0)
    shifted = tl.maximum(-value * 2 + tl.sum(value), 0.5).to(tl.float32)
    tl.store(
        y + at, libdevice.exp(-shifted) + tl.extra.cuda.libdevice.pow(shifted, 2.0), mask=at < n
    )


def test_kernels_may_compute_in_bfloat16_and_call_libdevice(kernel_target):
    plugin = Plugin("Op", inputs={"x": "N"}, outputs={"y": "N"}, formats=["bf16"])
    plugin.launch(lambda x, y: Triton(mixed, 1, x, y, x.size))
    engine = build("(float[4] x) => (y) { y = my.Op(x) }", plugin, kernel_target, precision="bf16")
    x = np.float32([1, -2, 0.5, 3])
    shifted = np.maximum(x.sum() - 2 * x, 0.5)
    assert_matches(engine.run({"x": x}), {"y": np.exp(-shifted) + shifted**2}, 2**-8)
