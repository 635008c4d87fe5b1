"""GlassRT against compiled PyTorch, in one run on one card.

python -m benchmarks.compare [MODEL:BATCH ...] [--ranges] [-o FOLDER]
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import glassrt
from benchmarks import chart, floor, timing
from benchmarks.peer import Peer
from tests.support import oracle, relative_error
from tests.test_zoo import tolerance
from zoo import zoo

BOTH_BATCHES = ("resnet50", "bert-base", "bert-base-dynamo", "vit-base", "mobilenet-v2", "gpt2")
ROWS = [f"{name}:{batch}" for name in BOTH_BATCHES for batch in (1, 32)]
ROWS += ["whisper-tiny-encoder:1", "detr-resnet50:1", "deformable-detr:1"]
RANGE = (1, 8, 32)
ROUNDS = 3

model_of = functools.cache(zoo.make)


def feed_for(name, batch):
    return zoo.inputs(name, batch=batch, **({"sequence": 1, "past": 127} if name == "gpt2" else {}))


@functools.cache
def answers_for(name, batch):
    return oracle(model_of(name))(feed_for(name, batch))


def build(name, batches, cache, opt_level=3, precision="fp16", samples=None):
    """The engine, and the seconds it took."""
    proto, feeds = model_of(name), [feed_for(name, batch) for batch in batches]
    floats = [key for key, array in feeds[0].items() if array.dtype == np.float32]
    halves = dict.fromkeys([*floats, *zoo.manifest()[name]["outputs"]], "fp16")
    shapes = {key: [feed[key].shape for feed in feeds] for key in feeds[0]}
    start = time.perf_counter()
    options = {"io_dtypes": halves, "cache_dir": cache, "opt_level": opt_level, "samples": samples}
    engine = glassrt.build(proto, precision, shapes, "cuda", **options)
    return engine, time.perf_counter() - start


def largest_error(outputs, answers):
    error = max(relative_error(outputs[key].cpu().numpy(), answers[key]) for key in answers)
    return float(f"{error:.1e}")


def measure_row(name, batch, peer, answers, ceilings, arguments):
    engine, seconds = build(name, [batch], arguments.cache, arguments.opt_level)
    feed = feed_for(name, batch)
    launch, outputs = timing.engine_launcher(engine, feed)
    rounds = [(peer and peer.microseconds(), timing.microseconds(launch)) for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(times) if all(times) else None for times in zip(*rounds))
    work = floor.least_work(model_of(name), {key: array.shape for key, array in feed.items()})
    described = engine.describe()
    row = {
        "model": name,
        "batch": batch,
        "glassrt_us": round(ours, 1),
        "peer_us": theirs and round(theirs, 1),
        "speedup": theirs and round(theirs / ours, 3),
        "floor_us": round(max(work[key] / ceilings[key] for key in work), 1),
        "launches": len(described["steps"]),
        "memory_mib": round((described["weight_bytes"] + described["arena_bytes"]) / 2**20),
        "build_s": round(seconds, 1),
        "error": largest_error(outputs, answers),
    }
    if name in ("resnet50", "bert-base") and batch == 1:
        row |= measure_rebuild(name, engine, arguments)
    print(json.dumps(row), flush=True)
    if arguments.steps:
        row["steps"] = timed_steps(engine, feed)
    return row


def timed_steps(engine, feed):
    times = engine.context().time_steps(feed, 3)
    return [step | {"us": times.get(step["name"])} for step in engine.describe()["steps"]]


def measure_rebuild(name, first, arguments):
    second, seconds = build(name, [1], arguments.cache, arguments.opt_level)
    paths = [Path(arguments.cache, f"{number}.engine") for number in range(2)]
    first.save(paths[0])
    second.save(paths[1])
    start = time.perf_counter()
    glassrt.load(paths[0], "cuda", rebuild=False)
    return {
        "warm_build_s": round(seconds, 1),
        "load_s": round(time.perf_counter() - start, 2),
        "identical": paths[0].read_bytes() == paths[1].read_bytes(),
    }


def measure_range(name, arguments):
    """One engine for a range of batch sizes, against a fixed one at each of its points."""
    ranged, _ = build(name, RANGE, arguments.cache, arguments.opt_level)
    for batch in RANGE:
        fixed, _ = build(name, [batch], arguments.cache, arguments.opt_level)
        sides = [
            timing.engine_launcher(engine, feed_for(name, batch)) for engine in (ranged, fixed)
        ]
        rounds = [[timing.microseconds(launch) for launch, _ in sides] for _ in range(ROUNDS)]
        ranged_us, fixed_us = (round(statistics.median(times), 1) for times in zip(*rounds))
        row = {"model": name, "batch": batch, "range_us": ranged_us, "fixed_us": fixed_us}
        row["error"] = largest_error(sides[0][1], answers_for(name, batch))
        print(json.dumps(row), flush=True)
        yield row


def run(arguments):
    rows = [(name, int(batch)) for name, _, batch in (row.partition(":") for row in arguments.rows)]
    architectures = {row: (row[0].removesuffix("-dynamo"), row[1]) for row in rows}
    peers = {key: Peer(*key) for key in set(architectures.values()) if not arguments.no_peer}
    report = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "rows": [],
        "ranges": [],
    }

    def save():
        (arguments.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")

    try:
        answers = {row: answers_for(*row) for row in rows}  # while the peers compile
        for peer in peers.values():
            peer.wait_until_compiled()
        report["ceilings"] = ceilings = timing.ceilings()
        for row in rows:
            peer = peers.get(architectures[row])
            report["rows"].append(measure_row(*row, peer, answers[row], ceilings, arguments))
            save()
    finally:
        for peer in peers.values():
            peer.close()
    chart.draw(report, arguments.output / "chart.png")
    for name in ("bert-base", "resnet50") if arguments.ranges else ():
        report["ranges"] += measure_range(name, arguments)
        save()
    checked = report["rows"] + report["ranges"]
    if not all(row["error"] <= tolerance(row["model"], "fp16") for row in checked):
        raise SystemExit("an engine does not match ONNX Runtime")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL:BATCH")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--ranges", action="store_true", help="also time engines for batch 1 to 32")
    parser.add_argument(
        "--steps", action="store_true", help="also record each step's time and trials"
    )
    parser.add_argument("--no-peer", action="store_true", help="time only GlassRT")
    parser.add_argument("--opt-level", type=int, default=3)
    parser.add_argument("--cache", help="a cache folder to keep; by default, an empty one")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as empty, torch.cuda.stream(torch.cuda.Stream()):
        arguments.cache = arguments.cache or empty
        run(arguments)


if __name__ == "__main__":
    main()
