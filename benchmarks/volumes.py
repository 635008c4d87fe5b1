"""Whole volumes against PyTorch, in FP16: one convolution, and nnU-Net with and without a limit.

python -m benchmarks.volumes [conv] [small] [whole] [-o FOLDER]

It takes 55 GiB of GPU memory, for eager PyTorch, and 24 GiB of host memory.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import glassrt
from benchmarks import peer_unet, timing
from benchmarks.peer import Peer
from tests.support.models import model, normal
from zoo import zoo

SIDE = 512
LIMIT = "14GiB"
TOLERANCE = 1e-2
ORDERS = {"channels_last": torch.channels_last_3d, "linear": torch.contiguous_format}


def milliseconds(launch, runs):
    """The median, after one run that does not count."""
    launch()
    times = []
    for _ in range(runs):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(statistics.median(times), 2)


def error_of(got, expected):
    got, expected = (torch.as_tensor(x).cuda().float() for x in (got, expected))
    return float(f"{(got - expected).norm() / expected.norm():.1e}")


class PeakMemory:
    """The whole card's peak above what it held before, including the autotuner's processes."""

    def __enter__(self):
        self._before = self._least = torch.cuda.mem_get_info()[0]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self):
        while not self._done.wait(0.02):
            self._least = min(self._least, torch.cuda.mem_get_info()[0])

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()
        self.gib = round((self._before - self._least) / 2**30, 2)


def convolution(arguments):
    for layout in ORDERS:
        yield convolution_in(layout, arguments.cache)
        torch.cuda.empty_cache()


def build_convolution(layout, cache):
    text = f"(float[1,32,{SIDE},{SIDE},{SIDE}] x) => (y) {{ y = Conv<pads={[1] * 6}>(x, w, b) }}"
    options = {"io_dtypes": dict.fromkeys("xy", "fp16"), "io_layouts": dict.fromkeys("xy", layout)}
    proto = model(text, w=normal(32, 32, 3, 3, 3, scale=0.03), b=normal(32))
    return glassrt.build(proto, "fp16", None, "cuda", cache_dir=cache, **options)


def convolution_in(layout, cache):
    like = {"device": "cuda", "dtype": torch.half, "memory_format": ORDERS[layout]}
    x, y = (torch.empty(1, 32, *[SIDE] * 3, **like) for _ in range(2))
    x.normal_()
    with build_convolution(layout, cache) as engine:
        w, b = (torch.tensor(engine.weights[name]).cuda() for name in "wb")
        binding = engine.context().bind({"x": x}, {"y": y})
        ours = milliseconds(lambda: binding.launch(torch.cuda.current_stream().cuda_stream), 5)
        steps = engine.describe()["steps"]
    # Whole planes at both ends, which hold the corners and cut every face, and around 2^31.
    errors = []
    for first in (0, SIDE // 2 - 1, SIDE - 2):
        low, high = max(first - 1, 0), min(first + 3, SIDE)
        expected = functional.conv3d(x[:, :, low:high].float(), w, b, padding=1)
        errors.append(error_of(y[:, :, first : first + 2], expected[:, :, first - low :][:, :, :2]))
    w = w.to(**like)
    return {
        "row": f"Conv3d 32->32, {layout}",
        "glassrt_ms": ours,
        "pytorch_without_bias_ms": milliseconds(lambda: functional.conv3d(x, w, padding=1), 3),
        "error": max(errors),
        "steps": steps,
    }


def build_unet(side, arguments, limit=None):
    halves = {"volume": "fp16", "logits": "fp16"}
    options = {"io_dtypes": halves, "cache_dir": arguments.cache, "memory_limit": limit}
    shapes = {"volume": (1, 1, side, side, side)}
    return glassrt.build(zoo.make("nnunet3d"), "fp16", shapes, "cuda", **options)


def volume(side):
    feed = zoo.inputs("nnunet3d", depth=side, height=side, width=side)
    return {"volume": feed["volume"].astype(np.float16)}


def small_unet(arguments):
    peer = Peer("nnunet3d", 1)
    try:
        engine, feed = build_unet(128, arguments), volume(128)
        peer.wait_until_compiled()
        launch, outputs = timing.engine_launcher(engine, feed)
        rounds = [(peer.microseconds(), timing.microseconds(launch)) for _ in range(3)]
    finally:
        peer.close()
    theirs, ours = (round(statistics.median(times) / 1000, 3) for times in zip(*rounds))
    expected = peer_unet.with_zoo_weights().cuda()(torch.from_numpy(feed["volume"]).cuda().float())
    times = engine.context().time_steps(feed, 3)
    yield {
        "row": "nnunet3d at 128³",
        "glassrt_ms": ours,
        "compiled_pytorch_ms": theirs,
        "error": error_of(outputs["logits"], expected),
        "steps": [step | {"us": times.get(step["name"])} for step in engine.describe()["steps"]],
    }


def eager_unet(feed):
    net = peer_unet.with_zoo_weights().cuda().half().to(memory_format=torch.channels_last_3d)
    x, results = torch.from_numpy(feed["volume"]).cuda(), {}
    return milliseconds(lambda: results.update(logits=net(x)), 1), results["logits"].cpu()


def whole_unet(arguments):
    feed, results = volume(SIDE), {}
    torch.cuda.reset_peak_memory_stats()
    eager, results["pytorch"] = eager_unet(feed)
    peak_gib = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    yield {"row": f"nnunet3d at {SIDE}³, eager PyTorch", "pytorch_ms": eager, "peak_gib": peak_gib}
    for limit in (None, LIMIT):
        torch.cuda.empty_cache()
        with PeakMemory() as peak, build_unet(SIDE, arguments, limit) as engine:
            context, walls = engine.context(), []
            for _ in range(2):
                start = time.perf_counter()
                results[limit] = context.run(feed)["logits"]
                walls.append(round(time.perf_counter() - start, 2))
            (microseconds,) = context.time(feed, 1)
            described = engine.describe()
        yield {
            "row": f"nnunet3d at {SIDE}³, limit {limit}",
            "glassrt_ms": round(microseconds / 1000, 1),
            "first_and_second_run_s": walls,
            "peak_gib": peak.gib,
            "pinned_gib": round(described["host_bytes"] / 2**30, 2),
            "error": error_of(results[limit], results["pytorch"]),
            "against_no_limit": error_of(results[limit], results[None]),
            "steps": described["steps"],
        }


PARTS = {"small": small_unet, "conv": convolution, "whole": whole_unet}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--cache", help="a cache folder to keep; by default, an empty one")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.allow_tf32 = False
    report = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    with (
        tempfile.TemporaryDirectory() as empty,
        torch.cuda.stream(torch.cuda.Stream()),
        torch.no_grad(),
    ):
        arguments.cache = arguments.cache or empty
        for row in (row for part in arguments.parts for row in PARTS[part](arguments)):
            print(json.dumps({k: v for k, v in row.items() if k != "steps"}), flush=True)
            report["rows"].append(row)
            (arguments.output / "volumes.json").write_text(json.dumps(report, indent=1) + "\n")
    if not all(row.get("error", 0) <= TOLERANCE for row in report["rows"]):
        raise SystemExit("an engine does not match PyTorch")


if __name__ == "__main__":
    main()
