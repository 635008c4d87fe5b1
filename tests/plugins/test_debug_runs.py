"""With nothing wrong, a debug run of any engine gives what a normal run does."""

import json

import numpy as np
import pytest

import glassrt
from tests.support.command_line import ROOT, glassrt_command
from tests.support.models import assert_matches, model, normal, oracle
from tests.test_cases import tensors

CASES = ["nonzero-select-then-compute", "while-loop-outer-captures", "if-branches-differ-in-shape"]


@pytest.mark.parametrize("name", CASES)
def test_control_flow_and_counts_on_the_device(name, kernel_target):
    folder = ROOT / "tests" / "cases" / name
    case = json.loads((folder / "case.json").read_text())
    engine = glassrt.build(
        folder / "model.onnx", case["precision"], target=kernel_target, opt_level=0
    )
    with engine.context(debug=True) as context:
        for data in sorted(folder.glob("test_data_set_*")):
            got = context.run(tensors(data, "input", engine.inputs))
            assert_matches(got, tensors(data, "output", engine.outputs))
            assert context.result_shapes() == {name: x.shape for name, x in got.items()}


def layers():
    return model(
        """(float[n, 8, 6, 6] x, int64[k] rows) => (float[k, 40] y) {
            [conv] features = Conv<pads = [1, 1, 1, 1]>(x, w)
            active = Relu(features)
            flat = Flatten(active)
            scores = MatMul(flat, m)
            soft = Softmax(scores)
            [pick] y = Gather(soft, rows)
        }""",
        w=normal(16, 8, 3, 3, scale=0.1),
        m=normal(576, 40, scale=0.05),
    )


FEED = {"x": normal(3, 8, 6, 6), "rows": np.array([2, 0])}


def test_layers_give_the_same_bits_and_bad_data_the_same_error(kernel_target):
    engine = glassrt.build(
        layers(), "fp16", target=kernel_target, opt_level=0, io_layouts={"x": "channels_last"}
    )
    with engine.context(debug=True) as context:
        np.testing.assert_array_equal(context.run(FEED)["y"], engine.run(FEED)["y"])
        with pytest.raises(glassrt.InputError, match='node "pick"'):
            context.run(FEED | {"rows": np.array([3])})
        with pytest.raises(glassrt.GlassError, match="cannot be timed"):
            context.time_steps(FEED)


@pytest.mark.gpu
def test_gpu_arrays_go_in_and_come_out():
    from glassrt.tools.debugging.gpu_arrays import upload

    engine = glassrt.build(layers(), target="cuda", opt_level=0)
    inputs = dict(zip(FEED, upload(list(FEED.values()), 0)))
    turned = upload([np.zeros((40, 2), np.float32)], 0)[0].transpose((1, 0))
    with engine.context(debug=True) as context:
        assert_matches({"y": context.run(inputs)["y"].numpy()}, oracle(layers())(FEED))
        context.enqueue(inputs, {"y": turned})
        assert_matches({"y": turned.numpy()}, oracle(layers())(FEED))


def test_an_engine_with_an_old_plan_can_be_debugged():
    done = glassrt_command(
        "run", ROOT / "tests" / "engines" / "format-1.engine", "--random", "--debug"
    )
    assert done.status == 0 and "found nothing wrong" in done.out, done.err


def test_any_tensor_can_be_an_extra_output(target, tmp_path):
    names = ["features", "w", "x", "y", "scores"]
    engine = glassrt.build(layers(), target=target, opt_level=0, extra_outputs=names)
    engine.save(tmp_path / "a.engine")
    marked = layers()
    for name in ("features", "w", "x", "scores"):
        marked.graph.output.add(name=name)
    assert_matches(glassrt.load(tmp_path / "a.engine", target).run(FEED), oracle(marked)(FEED))


@pytest.mark.parametrize(
    ("name", "why"),
    [("conv", r"a node; its outputs are \['features'\]"), ("score", "nearest names are .'scores'")],
)
def test_an_extra_output_that_is_no_tensor_is_refused(name, why):
    with pytest.raises(glassrt.BuildError, match=why):
        glassrt.build(layers(), target="cpu", extra_outputs=[name])
