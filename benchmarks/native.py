"""libglassrt on a GPU: a process's time to its first result, an enqueue's host time, and its bits.

python -m benchmarks.native [--models resnet50 ...] [--opt-level 3] [--starts 3]

Each engine is in FP16, at batch 1, and calls neither cuBLASLt nor cuDNN, so that both runtimes
launch the same kernels. Times are medians. The file is in the page cache. CUDA's own start is
opening the driver, cuInit and making the primary context.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import glassrt
from tests.native import binding, building
from zoo import zoo


def compiled(folder, library):
    source, program = Path(__file__).with_name("native_start.cpp"), folder / "native_start"
    linked = [library, f"-Wl,-rpath,{library.parent}", "-ldl"]
    subprocess.run(["g++", "-O1", *building.INCLUDES, source, *linked, "-o", program], check=True)
    return program


def timed(program, path, starts):
    runs = [
        json.loads(subprocess.check_output([program, str(time.monotonic()), path]))
        for _ in range(starts)
    ]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def measure(name, folder, program, options):
    batch = {"batch": 1} if "batch" in zoo.manifest()[name]["dims"] else {}
    feed, path = zoo.inputs(name, **batch), folder / "engine"
    with glassrt.build(
        zoo.write(name, folder),
        "fp16",
        {key: array.shape for key, array in feed.items()},
        "cuda",
        opt_level=options.opt_level,
        tactic_sources=[],
    ) as engine:
        engine.save(path)
        wanted = engine.run(feed)
    with binding.Library(building.library()).load(path) as engine:
        got = engine.run(feed)
    same = all(got[key].tobytes() == array.tobytes() for key, array in wanted.items())
    return {"model": name, "same_bits": same} | timed(program, path, options.starts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50"], choices=list(zoo.manifest()))
    parser.add_argument("--opt-level", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            program = compiled(Path(folder), building.library())
            print(json.dumps(measure(name, Path(folder), program, options)), flush=True)


if __name__ == "__main__":
    main()
