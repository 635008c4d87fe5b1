import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, check, oracle, step_titles
from tests.support.template_models import MODELS

BOTH = {"x": "channels_last", "y": "Channels-Last"}


def test_shapes_stay_the_models_and_no_step_turns_the_data(target):
    proto, feed = MODELS["conv"]()
    engine = check(proto, feed, target=target, io_layouts=BOTH)
    assert step_titles(engine) == ["conv+add+maximum"]
    assert engine.run(feed)["y"].transpose(0, 2, 3, 1).flags.c_contiguous
    assert engine.describe()["inputs"][0]["layout"] == "channels_last"


def test_layouts_survive_saving_and_binding(tmp_path):
    proto, feed = MODELS["conv-3d"]()
    glassrt.build(proto, target="emulator", io_layouts=BOTH).save(tmp_path / "e")
    context = glassrt.load(tmp_path / "e", target="stored").context()
    outputs = {"y": np.zeros(context.output_shapes({"x": feed["x"].shape})["y"], np.float32)}
    context.enqueue(feed, outputs)
    assert_matches(outputs, oracle(proto)(feed))


@pytest.mark.gpu
def test_pytorchs_channels_last_tensors():
    torch = pytest.importorskip("torch")
    proto, feed = MODELS["conv"]()
    engine = glassrt.build(proto, target="cuda", opt_level=0, io_layouts=BOTH)
    x = torch.from_numpy(feed["x"]).cuda()
    for given in (x, x.to(memory_format=torch.channels_last)):
        y = torch.from_dlpack(engine.run({"x": given})["y"])
        assert y.is_contiguous(memory_format=torch.channels_last)
        assert_matches({"y": y.cpu().numpy()}, oracle(proto)(feed))


@pytest.mark.parametrize(
    ("layouts", "cause"),
    [
        ({"z": "channels_last"}, 'names "z"'),
        ({"x": "chw32"}, "chw32"),
        ({"x": "channels_last"}, "three axes"),
    ],
)
def test_bad_layouts_are_refused(layouts, cause):
    with pytest.raises(glassrt.BuildError, match=cause):
        glassrt.build(MODELS["matmul"]()[0], target="cpu", io_layouts=layouts)
