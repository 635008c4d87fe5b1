"""Writes this release's engines into the folder. Run it once, as a new plan format is released:

python -m tests.engines.write
"""

import contextlib
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import glassrt
from tests.engines import ALPHA, FOLDER, STEPS
from tests.plugins.support import EXAMPLES, model
from tests.support.stateful_models import decoder


def engines(plugins):
    steps = glassrt.build(STEPS, "fp16", {"ids": "1:4096:4096"}, "sm_90")
    steps.metadata = {"labels": ["café", 2]}
    yield "steps", steps
    options = {"state": "auto", "weight_precision": "int8"}
    shapes = {"ids": "1x1:1x1:1x4", "past_*": "1x2x0x16:1x2x4x16:1x2x8x16"}
    yield "state", glassrt.build(decoder(), "fp16", shapes, "sm_90", **options)
    snake = model("(float[n,3,5] x) => (y) { y = my.Snake(x, alpha) }", alpha=ALPHA)
    yield "triton", glassrt.build(snake, target="sm_90", plugins=[plugins / "snake.py"])
    pool = model("(float[n,2,4,5] x) => (y) { y = my.CornerPool<mode=1>(x) }")
    yield "cuda", glassrt.build(pool, target="sm_90", plugins=[plugins / "corner_pool.py"])


def main():
    # An engine records where its plugins were, and where they were compiled.
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        scratch = Path(shutil.copytree(EXAMPLES, name, dirs_exist_ok=True))
        for kind, engine in engines(scratch):
            engine.save(file := scratch / "engine")
            number = json.loads(zipfile.Path(file, "manifest.json").read_text())["plan_format"]
            print(shutil.copy(file, FOLDER / f"plan-{number}-{kind}.engine"))


if __name__ == "__main__":
    main()
