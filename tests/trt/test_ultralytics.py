"""Unmodified Ultralytics. It is under the AGPL, so it is no dependency: this skips without it."""

import importlib.util

import pytest

from tests.support.command_line import python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs ultralytics"),
]

SCRIPT = """
import sys
import torch
from ultralytics import YOLO, settings
from ultralytics.nn.autobackend import AutoBackend

settings.update(sync=False)
name, dynamic, largest, size = sys.argv[1], sys.argv[2] == "dynamic", int(sys.argv[3]), 160
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
gpu, yolo = torch.device("cuda", 0), YOLO(f"{name}.yaml")
# With the statistics that it starts with, the image would fade out and any engine would match.
for module in yolo.model.modules():
    if isinstance(module, torch.nn.BatchNorm2d):
        module.momentum = 1.0
        module.weight.data.fill_(0.25)
with torch.no_grad():
    yolo.model.train()(torch.rand(8, 3, size, size))
yolo.model.eval()
path = yolo.export(format="engine", dynamic=dynamic, batch=largest, imgsz=size, device=0)

backend, network = AutoBackend(path, device=gpu), yolo.model.to(gpu)
shapes = [(largest, 3, size, size)] * 2
shapes += [(1, 3, size, size), (largest, 3, 2 * size, size + 32)] if dynamic else []
for shape in shapes:
    images = torch.rand(shape, device=gpu)
    with torch.no_grad():
        expected, for_others = network(images)[0], network(torch.rand_like(images))[0]
    got = backend(images)
    for part in (slice(0, 4), slice(4, None)):  # the boxes, and the scores
        error = (got - expected)[:, part].norm() / (for_others - expected)[:, part].norm()
        print(f"{shape}: the error is {error:.2e} of what another image changes")
        assert error < 0.01

results = YOLO(path, task="detect").predict(images[:, :, :size, :size], conf=0, device=0)
assert len(results) == largest and all(len(result.boxes) for result in results)
"""


@pytest.mark.parametrize(("kind", "largest"), [("static", 1), ("static", 4), ("dynamic", 4)])
def test_an_exported_engine_predicts_as_pytorch_does(kind, largest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    # This network makes so much of TF32's rounding that it could hide a fault.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    arguments = "as-tensorrt", "script.py", "yolo11n", kind, largest
    done = python("-m", "glassrt", *arguments, seconds=1200, **offline)  # it tunes a whole model
    print(done.out)
    assert done.status == 0, done.err
