"""The report as a user meets it: searching, following links, by keyboard, and in a small window."""

import re

import numpy as np
import pytest

import glassrt
from glassrt.tools.report import Times, report_of, report_page
from tests.support import branching_models, stateful_models
from tests.support.marks import thorough
from tests.support.models import model, normal
from tests.tools.test_report import MARKUP, data_of, described, looping, residual_block
from zoo import zoo

ROWS = "#steps tbody tr"


@pytest.fixture
def show(tmp_path, visit):
    """Opens the page of a description, which a test may have given what only a GPU would."""

    def open_page(description, fragment="", times=None):
        page = report_page(report_of(description, "title", times))
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        return visit(tmp_path / "page.html", fragment)

    return open_page


def title(tab):
    return tab.inner_text("#details h2")


def wait_for_title(tab, start):
    tab.locator("#details h2", has_text=re.compile(f"^{re.escape(start)}")).wait_for()


def found(tab, text):
    tab.fill("#search", text)
    return [" ".join(row.split()) for row in tab.locator(ROWS).all_inner_texts()]


def test_searching_bert(show):
    description, layer = described(zoo.make("bert-base"), "cpu"), "/model/encoder/layer.0/attention"
    tab = show(description)
    for text in ("self/Softmax", "self/Softmax_output_0"):
        (row,) = found(tab, f"{layer}/{text}")
        assert "attention #1" in row

    assert found(tab, f"{layer}/self/Transpose_1") == []
    assert re.search("It only moves.*attention #1", tab.inner_text("#found"))
    assert found(tab, "/model/embeddings/Shape_output_0") == []
    assert "made of sizes" in tab.inner_text("#found")
    tab.keyboard.press("Enter")
    wait_for_title(tab, "/model/embeddings/Shape")
    assert found(tab, "nothing like it") == []
    assert "No step, node or tensor matches" in tab.inner_text("#found")

    assert len(found(tab, "layer.0.attention.self.key.bias")) == 1
    tab.keyboard.press("Enter")
    reasons = tab.locator("h3:text('Why fusion stopped') + ul li").all_inner_texts()
    named = [name for reason in reasons for name in re.findall('"(.*?)"', reason)]
    assert len(named) >= 3
    assert set(named) <= {node["name"] for node in description["nodes"]}
    assert all(name.startswith(layer) for name in named)


@pytest.mark.parametrize("name", [thorough("detr-resnet50")])
def test_each_softmax_is_in_one_step(name, show):
    tab = show(described(zoo.make(name), "cpu"))
    rows = found(tab, "/Softmax")
    assert len(rows) == 18
    assert all("attention #" in row for row in rows)


def test_a_node_that_is_folded_into_a_weight(show):
    text = "(float[4,8] x) => (y) { sum = Add(v, w)  y = MatMul(x, sum)  idle = Neg(x) }"
    proto = model(text, v=normal(8, 64), w=normal(8, 64, scale=2))
    proto.graph.node[0].name = MARKUP
    tab = show(described(proto, "emulator"))
    assert found(tab, "sum") == []
    assert 'folded into a weight, from "v", "w" (fp16 [64, 8])' in tab.inner_text("#found")
    tab.click("#found a >> nth=0")
    wait_for_title(tab, MARKUP)
    tab.click("#fate a")
    wait_for_title(tab, "1. matmul")
    assert tab.input_value("#search") == ""

    tab.click("#facts a[href='#nodes']")
    wait_for_title(tab, "What became of 3 ONNX nodes")
    assert "1 No output of the model depends on it." in tab.locator("summary").all_inner_texts()
    assert tab.locator("img").count() == 0


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_the_peak_of_the_memory_chart_lists_what_is_alive(target, show):
    proto = model(
        """(float[4,8] x) => (y) { a = MatMul(x, u)  b = MatMul(a, v)  c = MatMul(b, w)
            d = Add(c, a)  e = MatMul(d, u2)  y = MatMul(e, u) }""",
        u=normal(8, 16),
        v=normal(16, 256),
        w=normal(256, 16),
        u2=normal(16, 8),
    )
    tab = show(described(proto, target, "fp32"))
    width = tab.locator("#memory-chart").bounding_box()["width"]
    tab.click("#memory-chart", position={"x": width / 2, "y": 30})
    assert title(tab).endswith("the peak")
    rows = [" ".join(row.split()) for row in tab.locator("#alive tr").all_inner_texts()]
    values = [row for row in rows if "scratch" not in row]
    assert values[0] == "4 KiB fp32 [4, 256] from the node b; steps 2 to 3"
    assert sorted(values[1:]) == [
        "256 B fp32 [4, 16] from the node a; steps 1 to 3",
        "256 B fp32 [4, 16] from the node d; steps 3 to 4",
    ]
    tab.click(f"{ROWS} >> nth=0")
    tab.click("text=Show the peak")
    tab.wait_for_selector("#alive")


def test_the_page_follows_back_forward_and_the_address(show):
    tab = show(described(residual_block(), "cpu", io_layouts={"x": "channels_last"}))
    for number in (3, 2, 4):
        tab.click(f"{ROWS} >> nth={number - 1}")
    for move, number in ((tab.go_back, 2), (tab.go_back, 3), (tab.go_back, 1), (tab.go_forward, 3)):
        move()
        wait_for_title(tab, f"{number}. ")
        assert tab.inner_text("[aria-selected=true]").split()[0] == str(number)

    tab.fill("#search", "matmul")
    for fragment, number in (("2", 2), ("99", 1), ("4", 4), ("constructor", 1), ("node-0", 1)):
        tab.goto(f"{tab.url.partition('#')[0]}#{fragment}")
        wait_for_title(tab, f"{number}. ")
        assert tab.locator("[aria-selected=true]").is_visible()


def test_the_keyboard_reaches_everything(show):
    tab = show(described(branching_models.towers()[0], "emulator", "fp32", shapes={"*": (8, 16)}))
    focused = "document.activeElement.id || document.activeElement.getAttribute('href')"
    reached = []
    while "source" not in reached and len(reached) < 60:
        tab.keyboard.press("Tab")
        reached.append(tab.evaluate(focused))
    wanted = ["#nodes", "#weights", "time-chart", "memory-chart", "timeline", "search", "order"]
    assert {*wanted, "steps", "details", "#memory-1", "source"} <= set(reached)

    count = tab.locator(ROWS).count()
    for key, number in (("Escape", 1), ("End", count), ("ArrowUp", count - 1), ("Home", 1)):
        tab.keyboard.press(key)
        assert title(tab).startswith(f"{number}. ")
    tab.keyboard.press("Enter")
    assert tab.evaluate(focused) == "details"
    tab.locator("#tensors a").first.press("Enter")
    wait_for_title(tab, "2. ")
    assert tab.evaluate(focused) == "details"

    tab.press("#memory-chart", "ArrowRight")
    assert "during 3. " in tab.inner_text("#details")
    tab.press("#time-chart", "ArrowRight")
    assert title(tab).startswith("4. ")
    tab.keyboard.press("/")
    tab.keyboard.type("matmul")
    assert tab.input_value("#search") == "matmul"


def overflowing(tab):
    """The parts that stick out of the window, or that hide some of their width."""
    parts = "html, header, figcaption, #controls, #scroller, #details, #summary, footer"
    script = "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.id || x.tagName)"
    return tab.eval_on_selector_all(parts, script)


def decoder_with_state():
    proto, shapes = stateful_models.decoder(), stateful_models.decoder_shapes(16)
    for node in proto.graph.node:
        node.name = f"/{'a_long_name_' * 8}/{node.output[0]}"
    return proto, shapes


def test_a_narrow_window_hides_nothing(show):
    proto, shapes = decoder_with_state()
    tab = show(described(proto, "emulator", shapes=shapes, state="auto"))
    address = tab.url
    for width in (320, 700, 900):
        tab.set_viewport_size({"width": width, "height": 640})
        for fragment in ("2", "3", "memory-3", "node-2", "nodes", "weights", "state"):
            tab.goto(f"{address}#{fragment}")
            tab.evaluate("new Promise(requestAnimationFrame)")
            assert overflowing(tab) == [], (width, fragment)
    tab.set_viewport_size({"width": 320, "height": 640})
    tab.click(f"{ROWS} >> nth=1")
    assert 0 <= tab.locator("#details h2").bounding_box()["y"] < 560
    assert all(fact in tab.inner_text("#details") for fact in ("Precision", "Layout", "Floor"))


def test_a_cpu_page_has_its_own_precision_and_a_floor_for_a_loop(write, visit):
    page = write(looping(), "--target", "cpu")
    steps = data_of(page)["steps"]
    ((number, loop),) = ((n, x) for n, x in enumerate(steps, 1) if x["kind"] == "loop")
    inside = [step["floor"]["microseconds"] for step in steps if step["inside"]]
    assert loop["floor"]["microseconds"] == pytest.approx(sum(inside))
    assert min(inside) > 0

    tab = visit(page, f"#{number}")
    assert re.search(r"Floor\s+<?[\d.]*[1-9].* for each trip", tab.inner_text("#details"))
    tab.click(f"{ROWS}:has-text('matmul') >> nth=0")
    assert "multiply-adds in fp32" in tab.inner_text("#details")
    assert "tf32" not in tab.inner_text("body")


def test_the_floor_of_an_if_is_that_of_its_cheaper_branch(target):
    proto = model(
        """(float[64,64] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (t) { s = MatMul(x, x)  t = MatMul(s, x) },
                       else_branch = b () => (e) { e = Neg(x) }> }"""
    )
    steps = report_of(described(proto, target), "title")["steps"]
    (holder,) = (step for step in steps if step["kind"] == "if")
    (cheap,) = (step for step in steps if step["branch"] == "else")
    assert cheap["nodes"] == ["e"]
    assert holder["floor"]["microseconds"] == cheap["floor"]["microseconds"] > 0


def test_the_timeline_starts_each_step_when_those_it_waits_for_end(show):
    description = described(residual_block(), "emulator", io_layouts={"x": "channels_last"})
    steps = description["steps"] = description["steps"][:4]
    names = [step["name"] for step in steps]
    for step, waits in zip(steps, ([], [0], [0], [1, 2]), strict=True):
        step["waits"] = [names[n] for n in waits]
    tab = show(description, "#2", Times("", dict(zip(names, (10, 20, 50, 5)))))
    script = "all => all.map(x => ['x', 'width', 'y'].map(name => +x.getAttribute(name)))"
    blocks = np.floor(tab.eval_on_selector_all("#timeline rect", script)).tolist()
    assert blocks == [[0, 10, 0], [10, 20, 0], [10, 50, 1], [60, 5, 0]]
    assert "65 µs, against 85 µs" in tab.inner_text("#timeline-caption")
    assert re.search(r"Beside\s+3\. ", tab.inner_text("#details"))
    tab.click("#timeline rect >> nth=3")
    assert re.search(r"Waits for\s+2\. .*, 3\. ", tab.inner_text("#details"))


def test_state_is_shown_and_its_steps_are_timed(write, visit):
    proto, shapes = decoder_with_state()
    engine = glassrt.build(proto, "fp16", shapes, target="cpu", state="auto")
    tab = visit(write(engine, name="a.engine"))
    assert re.search(r"Time\s+[\d.]+ (µs|ms)", tab.inner_text("#facts"))
    tab.click("#facts a[href='#state']")
    tab.wait_for_selector("#state-table")
    rows = tab.locator("#state-table tr").all_inner_texts()
    assert len(rows) == len(engine.state) > 0
    for row, (given, result) in zip(rows, engine.state.items()):
        assert f'"{given}" becomes "{result}". It grows along axis 2. Only its new part' in row
    tab.click("#state-table a >> nth=0")
    tab.wait_for_selector(f"#tensors :text('the state \"{next(iter(engine.state))}\"')")
    assert tab.inner_text("[aria-selected=true] .tag") == "state"


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_packed_weights(target, show):
    proto = model("(float[2,256] x) => (y) { y = MatMul(x, w) }", w=normal(256, 64))
    tab = show(described(proto, target, weight_precision="int4"), "#weights")
    assert re.match(
        r"8 KiB.*int4 codes of a packed weight",
        tab.inner_text("#weight-table tr >> nth=0"),
        re.DOTALL,
    )
    assert "the scales of a packed weight" in tab.inner_text("#weight-table")
    assert re.fullmatch("packed u?int4", tab.inner_text(".tag"))
    row, dot = (tab.locator(what).last.bounding_box() for what in (ROWS, "#graph circle"))
    assert dot["y"] + dot["height"] / 2 == pytest.approx(row["y"] + row["height"] / 2, abs=0.4)


def test_kernels_in_other_languages_and_library_calls(show):
    description = described(residual_block(), "emulator", io_layouts={"x": "channels_last"})
    first, *_, last = description["steps"]
    source = '#include <cuda_fp16.h>\nextern "C" __global__ void conv() {}  // <b>nothing</b>\n'
    description["kernels"][first["kernel"]] |= {"language": "cuda", "source": source}
    last["launches"] = [{"call": "cuBLASLt matmul, algorithm 2"}]
    tab = show(description)
    assert tab.locator(".tag").all_inner_texts() == ["CUDA C++", "cuBLASLt"]
    assert "2 Triton, 1 CUDA C++, 1 library" in tab.inner_text("#facts")
    assert tab.text_content("#source") == source
    assert tab.locator("#source .comment").all_inner_texts() == ["// <b>nothing</b>"]
    assert len(found(tab, "cublas")) == 1
    tab.keyboard.press("Enter")
    assert "a call of cuBLASLt matmul, algorithm 2" in tab.inner_text("#details")
    assert "It does not run at these sizes" in tab.inner_text("#details")
