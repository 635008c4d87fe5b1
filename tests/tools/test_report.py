"""glassrt inspect --html: the numbers behind the page, and the page in a real browser."""

import json
import re

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.tools.report import ceilings, report_of, report_page
from tests.plugins import support
from tests.support.command_line import glassrt_command
from tests.support.models import model, normal

MARKUP = '</script><img src=x onerror="window.ran=1"><!-- $data &amp;'


def residual_block():
    """Its steps: conv, conv with the shortcut, mean, and matmul."""
    proto = model(
        """(float[n,8,6,6] x) => (y) {
            a = Conv<pads=[1,1,1,1]>(x, first)  r = Relu(a)  b = Conv(r, second)  s = Add(b, r)
            p = ReduceMean<keepdims=0>(s, axes)  y = MatMul(p, last) }""",
        first=normal(16, 8, 3, 3),
        second=normal(16, 16, 1, 1),
        last=normal(16, 24),
        axes=[2, 3],
    )
    for node in proto.graph.node:
        node.name = f"/block/{node.output[0]}"
    return proto


def described(proto, target, precision="fp16", **options):
    return glassrt.build(proto, precision, target=target, opt_level=0, **options).describe()


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])


def edges(tab):
    script = "paths => paths.map(path => [+path.dataset.from, +path.dataset.to])"
    return sorted(map(tuple, tab.eval_on_selector_all("#graph path", script)))


def test_steps_know_their_work(target):
    options = {"shapes": {"x": (2, 8, 6, 6)}, "io_layouts": {"x": "channels_last"}}
    steps = described(residual_block(), target, **options)["steps"]
    first, second, mean, last = steps[-4:]
    assert [step["multiply_adds"] for step in steps[-4:]] == [72 * 16 * 72, 72 * 256, 0, 2 * 384]
    assert (first["operand_type"], mean["operand_type"]) == ("float16", None)
    assert (second["layout"], last["layout"]) == ("channels_last", "linear")
    assert second["inputs"] == first["outputs"]
    assert [(x["dtype"], x["shape"]) for x in first["outputs"]] == [("float16", [2, 6, 6, 16])]
    assert second["moved_bytes"] == 2 * (2 * 72 * 16 + 256)
    assert last["outputs"] == [{"name": "y", "dtype": "float32", "shape": [2, 24]}]
    assert described(residual_block(), target, "fp32")["steps"][-1]["operand_type"] == "tf32x3"


def test_a_lookup_moves_only_the_rows_that_it_takes(target):
    proto = model("(int64[5] ids) => (y) { y = Gather(table, ids) }", table=normal(1000, 16))
    (step,) = described(proto, target, "fp32")["steps"]
    assert step["moved_bytes"] == 5 * 8 + 2 * 5 * 16 * 4


def looping():
    return model(
        """(float[4,8] x, int64 trips) => (y) {
            table = Softmax(x)  start = MatMul(x, w)
            end = Loop(trips, "", start) <
                body = body (int64 i, bool go, float[4,8] h) => (more, next) {
                    more = Identity(go)  mixed = Mul(h, table)  next = MatMul(mixed, w) }>
            y = Softmax(end) }""",
        w=normal(8, 8),
    )


@pytest.mark.parametrize("make", [residual_block, looping])
def test_tensors_that_are_alive_together_lie_apart_in_the_arena(make):
    description = described(make(), "emulator")
    values = [tensor for tensor in description["tensors"] if tensor["place"] == "arena"]
    assert len(values) >= 3
    for i, a in enumerate(values):
        assert a["offset"] + a["bytes"] <= description["arena_bytes"]
        assert all(a["alive"][0] <= step <= a["alive"][1] for step in a["read_by"])
        for b in values[:i]:
            together = a["alive"][0] <= b["alive"][1] and b["alive"][0] <= a["alive"][1]
            overlap = max(a["offset"], b["offset"]) < min(x["offset"] + x["bytes"] for x in (a, b))
            assert not (together and overlap)


def test_a_floor_is_the_longer_of_its_two_limits():
    """An H100's data sheet has 989 TFLOP/s in FP16, half that in TF32, and 3.35 TB/s."""
    step = {"kind": "kernel", "moved_bytes": 335 * 10**4, "multiply_adds": 0, "operand_type": None}
    floor = ceilings.of_architecture(90).floor
    assert floor(step) == {"microseconds": pytest.approx(1), "bound": "memory"}
    step |= {"multiply_adds": 989 * 10**6, "operand_type": "tf32"}
    assert floor(step) == {"microseconds": pytest.approx(4, rel=1e-3), "bound": "arithmetic"}


@pytest.mark.gpu
def test_a_saved_engine_is_timed_on_its_gpu(write):
    proto = model("(float[2048,2048] x) => (y) { y = MatMul(x, w) }", w=normal(2048, 2048))
    data = data_of(write(glassrt.build(proto, "fp16", target="cuda", opt_level=1), name="a.engine"))
    assert data["target"] == "cuda"
    assert "peak clocks of this" in data["notes"]["floors"], data["notes"]
    step = data["steps"][-1]
    assert 0 < step["floor"]["microseconds"] < step["microseconds"], (step, data["notes"])
    assert step["tried"]


def test_given_inputs_are_used_and_random_ones_may_be_refused(write, tmp_path):
    proto = model(
        "(float[3] x, int64[40,2] i) => (y) { j = Sub(i, nine)  y = Gather(x, j) }", nine=9
    )
    data = data_of(write(proto, "--target", "cpu"))
    assert "random inputs were refused" in data["notes"]["times"]
    assert {step["microseconds"] for step in data["steps"]} == {None}

    np.save(tmp_path / "i.npy", np.full((40, 2), 10))
    data = data_of(write(proto, "--target", "cpu", "-i", f"i={tmp_path / 'i.npy'}"))
    assert all(step["microseconds"] > 0 for step in data["steps"])

    np.save(tmp_path / "i.npy", np.full((4, 2), 10))
    arguments = [tmp_path / "model.onnx", "--html", tmp_path / "new.html", "--target", "cpu"]
    outcome = glassrt_command("inspect", *arguments, "-i", f"i={tmp_path / 'i.npy'}")
    assert "the report is for the typical shape, [40, 2]" in outcome.error
    assert not (tmp_path / "new.html").exists()


def test_the_page_never_replaces_the_model(tmp_path):
    file = tmp_path / "model.onnx"
    onnx.save(residual_block(), file)
    assert "would replace the file" in glassrt_command("inspect", file, "--html", file).error
    assert "no folder" in glassrt_command("inspect", file, "--html", tmp_path / "a/b.html").error
    assert onnx.load(file) == residual_block()


def test_the_cpu_page_has_times_and_the_graph(write, visit):
    tab = visit(write(residual_block(), "--target", "cpu", "--io-layout", "x=channels_last"))
    assert re.search(r"Time\s+[\d.]+ (µs|ms)", tab.inner_text("#facts"))
    assert edges(tab) == [(0, 1), (1, 2), (2, 3)]
    assert tab.locator("#time-chart rect:not(.cursor, .unmeasured)").count() == 4

    tab.click("#steps tbody tr:nth-child(2)")
    details = tab.inner_text("#details")
    assert all(text in details for text in ("/block/b", "/block/s", "channels last", "its floor"))
    assert 'reduce_mean "/block/p" reads elements that other programs compute' in details
    assert "add --target sm_90" in details
    tab.click("#tensors a >> nth=0")
    tab.wait_for_selector("#details h2:has-text('1. conv')")


def test_a_plan_with_no_gpu_says_what_was_not_measured(write, visit):
    engine = glassrt.build(residual_block(), "fp16", target="sm_86")
    description = engine.describe()
    tab = visit(write(engine, "--no-measure", name="a.engine"), "#2")
    assert re.search(r"Time\s+not measured", tab.inner_text("#facts"))
    assert "typical sm_86 card" in tab.inner_text("#notes")
    assert "the cost model chose" in tab.inner_text("#details")
    kernel = description["kernels"][description["steps"][1]["kernel"]]
    assert tab.text_content("#source") == kernel["source"]
    values = [tensor for tensor in description["tensors"] if tensor["place"] == "arena"]
    assert tab.locator("#memory-chart .tensor").count() == len(values)


def test_the_tuners_trials_and_the_variants_are_shown(tmp_path, visit):
    description = described(
        residual_block(), "emulator", shapes={"x": [(n, 8, 6, 6) for n in (1, 8, 64)]}
    )
    number, step = next((n, s) for n, s in enumerate(description["steps"], 1) if s["variants"][1:])
    chosen = step["tactic"].partition(": ")[2]
    trials = [("slow", 9.0, None), ("broken", None, "it hung"), (chosen, 2.5, None)]
    step["tried"] = [
        dict(zip(("tactic", "microseconds", "failure"), t), point="opt") for t in trials
    ]
    (tmp_path / "page.html").write_text(
        report_page(report_of(description, "title")), encoding="utf-8"
    )

    tab = visit(tmp_path / "page.html", f"#{number}")
    rows = tab.locator("#trials tr").all_inner_texts()
    wanted = [f"{chosen}\t2.50 µs", "slow\t9 µs", "broken\tit hung"]
    assert all(text in row for text, row in zip(wanted, rows, strict=True))
    assert "the autotuner's, from the build" in tab.inner_text("#notes")
    for position, variant in enumerate(step["variants"]):
        tab.select_option("#variant", index=position)
        assert tab.text_content("#source") == description["kernels"][variant["kernel"]]["source"]


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_names_stay_text(target, write, visit):
    proto = residual_block()
    for node in proto.graph.node:
        node.name = MARKUP + node.name + "\u202e\x07"
    proto.graph.input[0].name = proto.graph.node[0].input[0] = MARKUP
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = MARKUP
    tab = visit(write(proto, "--target", target, name="<b>$title.onnx"))
    assert tab.inner_text("h1") == "<b>$title.onnx"
    assert f'the input "{MARKUP}"' in tab.inner_text("#details")
    assert MARKUP + "/block/a\\u{202e}\\u{7}" in tab.inner_text("#details")
    for row in tab.locator("#steps tbody tr").all():
        row.click()
        assert tab.locator("img").count() == 0
    assert tab.evaluate("window.ran") is None


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_steps_inside_a_loop_are_linked_to_those_outside(target, write, visit):
    page = write(looping(), "--target", target)
    steps = data_of(page)["steps"]
    inside = {position for position, step in enumerate(steps) if step["inside"]}
    tab = visit(page)
    assert any(start == 0 and end in inside for start, end in edges(tab))
    for position, step in enumerate(steps):
        tab.locator("#steps tbody tr").nth(position).click()
        assert tab.inner_text("#details h2") == f"{position + 1}. {step['name']}"


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_a_plugins_step(target, write, visit):
    text = "(float[2,8,9] x) => (float[2,8,9] y) { y = my.Snake(x, alpha) }"
    proto = support.model(text, alpha=np.ones(8, np.float32))
    tab = visit(write(proto, "--target", target, "--plugin", support.EXAMPLES / "snake.py"))
    assert re.search(r"Plugin\s+Snake, from .*snake.py", tab.inner_text("#details"))
    assert "1.16 KiB moved" in tab.inner_text("#details")
    assert (tab.locator("#source").count() > 0) == (target != "cpu")


def test_an_engine_with_no_steps_yet(write, visit):
    proto = model("(float[2,3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    tab = visit(write(proto, "--target", "cpu", "--no-measure"))
    assert "compiled at first use" in tab.inner_text("#details")


def test_five_hundred_steps_can_be_searched_sorted_and_walked(write, visit):
    layers = [f"p{i} = MatMul(h{i}, w)  h{i + 1} = Add(p{i}, h{i // 50 * 50})" for i in range(500)]
    text = f"(float[4,8] h0) => (h500) {{ {' '.join(layers)} }}"
    page = write(model(text, w=normal(8, 8, scale=0.1)), "--target", "cpu")
    times = [step["microseconds"] for step in data_of(page)["steps"]]
    tab, rows = visit(page, "#480"), "#steps tbody tr"
    assert tab.locator(rows).count() == 500
    row, dot = (tab.locator(what).nth(479).bounding_box() for what in (rows, "#graph circle"))
    assert row["y"] < dot["y"] < dot["y"] + dot["height"] < row["y"] + row["height"] < 860

    tab.keyboard.press("ArrowDown")
    assert tab.inner_text("#details h2").startswith("481. ")
    width = tab.locator("#time-chart").bounding_box()["width"]
    tab.click("#time-chart", position={"x": width * 0.2001, "y": 50})
    assert tab.inner_text("#details h2").startswith(("100. ", "101. "))

    tab.fill("#search", "p49")
    assert tab.inner_text("#count") == "11 of 500"
    tab.fill("#search", "")
    tab.select_option("#order", "time")
    assert tab.inner_text(f"{rows} >> nth=0").split()[0] == str(np.argmax(times) + 1)
