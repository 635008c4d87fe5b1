"""glassrt inspect A --against B"""

import onnx
import pytest

import glassrt
from glassrt.tools.report import Times, comparison_page, report_of, side_by_side
from tests.support.command_line import glassrt_command
from tests.support.models import model, normal
from tests.support.random_graphs import RandomGraph
from tests.tools.test_report import MARKUP, described, looping
from tests.tools.test_report_browsing import ROWS, overflowing, title, wait_for_title


def layers(last="Tanh"):
    return model(
        f"""(float[4,320] x) => (y) {{ a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)
            d = Softmax(c)  e = MatMul(d, w)  y = {last}(e) }}""",
        u=normal(320, 320),
        v=normal(320, 336),
        w=normal(336, 320),
    )


def timed(description, title, *times):
    names = [step["name"] for step in description["steps"]]
    return report_of(description, title, Times("", dict(zip(names, times, strict=True))))


def test_the_page_says_where_the_time_went(tmp_path, visit):
    old = timed(described(layers(), "emulator"), "old", 10, 10, 4, 10)
    slower = described(layers("Softmax"), "emulator", node_precisions={"a": "fp32"})
    for step in slower["steps"][1:2] + old["steps"][1:2]:
        step["nodes"], step["main_node"] = [MARKUP], MARKUP
    comparison = side_by_side(timed(slower, "<b>new", 30, 10, 3, 9, 5), old)
    assert [(row["nodes"], row["steps"], row["difference"]) for row in comparison["rows"]] == [
        (["a", "b"], [[0], [0]], 20),
        ([MARKUP], [[1], [1]], 0),
        (["d"], [[2], [2]], -1),
        (["e", "y"], [[3, 4], [3]], 4),
    ]
    (tmp_path / "page.html").write_text(comparison_page(comparison), encoding="utf-8")

    tab = visit(tmp_path / "page.html")
    rows = [" ".join(row.split()) for row in tab.locator(ROWS).all_inner_texts()]
    assert tab.inner_text("h1") == "<b>new against old"
    assert rows[0].startswith("a +1 precision")
    assert rows[0].endswith("30 µs 10 µs +20 µs")
    assert rows[1] == "e +1 fusion 14 µs 10 µs +4 µs"
    assert rows[3] == "d 3 µs 4 µs \N{MINUS SIGN}1 µs"
    assert "tf32x3" in tab.inner_text("#side-A")
    assert "tf32x3" not in tab.inner_text("#side-B")

    tab.keyboard.press("ArrowDown")
    assert [tab.locator(f"#side-{x} h4").count() for x in "AB"] == [2, 1]
    tab.keyboard.press("ArrowDown")
    assert title(tab) == MARKUP
    assert tab.locator("img").count() == 0
    tab.go_back()
    wait_for_title(tab, "e")
    tab.set_viewport_size({"width": 320, "height": 640})
    assert overflowing(tab) == []


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_in_one_row_and_an_engine_matches_itself(seed):
    proto = RandomGraph(seed).proto if seed else looping()
    a, b = (report_of(described(proto, "cpu", x), x) for x in ("fp16", "fp32"))
    rows = side_by_side(a, b)["rows"]
    for side, report in enumerate((a, b)):
        positions = sorted(n for row in rows for n in row["steps"][side])
        assert positions == list(range(len(report["steps"])))
    for row in side_by_side(a, a)["rows"]:
        assert (row["steps"][0], row["difference"], row["differs"]) == (row["steps"][1], 0, [])


def test_a_model_against_an_engine(tmp_path, visit):
    files = tmp_path / "model.onnx", tmp_path / "old.engine"
    onnx.save(layers(), files[0])
    glassrt.build(layers(), "fp32", target="cpu").save(files[1])
    command = "inspect", files[0], "--against", files[1], "--target", "cpu", "--precision", "fp16"

    comparison = glassrt_command(*command, "--json").json
    assert [engine["precision"] for engine in comparison["engines"]] == ["fp16", "fp32"]
    assert comparison["basis"] == "time"
    assert all(min(row["microseconds"]) > 0 for row in comparison["rows"])
    assert "The largest differences in floor" in glassrt_command(*command, "--no-measure").out

    assert glassrt_command(*command, "--html", tmp_path / "page.html").status == 0
    tab = visit(tmp_path / "page.html")
    assert tab.inner_text("h1") == "model.onnx against old.engine"
    assert tab.locator(ROWS).count() == 4

    assert "would replace the file" in glassrt_command(*command, "--html", files[1]).error
    assert glassrt_command(*command, "--details").status == 2


def test_a_step_is_found_by_a_tensor_and_a_removed_node_says_why(tmp_path):
    proto = model("(float[4] x) => (y) { same = Identity(x)  sum = Add(same, x)  y = Exp(sum) }")
    proto.graph.node[1].name = "adder"
    onnx.save(proto, tmp_path / "model.onnx")
    command = "inspect", tmp_path / "model.onnx", "--target", "cpu", "--step"
    assert "adder, y" in glassrt_command(*command, "sum").out
    error = " ".join(glassrt_command(*command, "same").error.split())
    assert 'no step computes the node "same". It changes nothing' in error
    assert error.endswith("See step 1.")
