"""What the runtime itself costs: launches, loops, new shapes and memory under load.

python -m benchmarks.runtime
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import glassrt
from benchmarks import timing
from tests.support.models import TOLERANCE, assert_matches, model, oracle
from zoo import zoo

REQUESTS, THREADS, CHECKED = 10_000, 8, 24


def host_microseconds(launch):
    """Few enough at a time that the stream's queue never fills."""
    times = []
    for _ in range(40):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(4):
            launch()
        times.append((time.perf_counter() - start) * 1e6 / 4)
    return statistics.median(times)


def launch_costs(engine, feed):
    launch, _ = timing.engine_launcher(engine, feed)
    busy = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    launch()
    for _ in range(20):  # so that the launches queue up, and the host's time does not count
        busy.zero_()
    start.record()
    for _ in range(100):
        launch()
    end.record()
    end.synchronize()
    return {"gpu_us": start.elapsed_time(end) * 10, "host_us": host_microseconds(launch)}


def loop_costs(trips=1000):
    proto = model(
        """(float[64] x, int64 trips) => (y) {
            y = Loop (trips, "", x) <body = b (int64 i, bool go, float[64] v)
                => (bool more, float[64] next) { next = Cos (v)  more = Identity (go) }> }"""
    )
    engine = glassrt.build(proto, target="cuda")
    feed = {"x": np.ones(64, np.float32), "trips": np.array(trips)}

    def per_trip(context):
        assert_matches(context.run(feed), oracle(proto)(feed))
        return min(seconds(lambda: context.run(feed)) for _ in range(3)) * 1e6 / trips

    return {
        "in_graph_us": per_trip(engine.context()),
        "from_host_us": per_trip(engine.context(False)),
    }


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def request(number):
    rng = np.random.default_rng(number)
    shape = rng.integers(1, 9), rng.integers(1, 129)
    ones = np.ones(shape, np.int64)
    return {
        "input_ids": rng.integers(1000, 30522, shape),
        "attention_mask": ones,
        "token_type_ids": 0 * ones,
    }


def new_shape_costs(engine):
    extra = []
    with engine.context() as context:
        context.run(request(REQUESTS))  # a context's very first run also allocates its buffers
        for feed in map(request, range(40)):
            first, second = (seconds(lambda: context.run(feed)) for _ in range(2))  # noqa: B023
            extra.append((first - second) * 1e3)
    return {"median_ms": statistics.median(extra), "largest_ms": max(extra)}


def memory_mib():
    free, total = torch.cuda.mem_get_info()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"gpu": (total - free) >> 20, "host": resident_pages >> 8}


def serve(engine, expected):
    def handle(number):
        outputs = engine.run(request(number))
        return (number, outputs) if number % (REQUESTS // CHECKED) == 0 else None

    memory, kept, start = [], [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, REQUESTS, REQUESTS // 5):
            kept += filter(None, pool.map(handle, range(first, first + REQUESTS // 5)))
            memory.append(memory_mib())
    elapsed = time.perf_counter() - start
    errors = [assert_matches(got, expected(request(n)), TOLERANCE["fp16"]) for n, got in kept]
    return {"seconds": elapsed, "memory_mib": memory, "checked": len(kept), "error": max(errors)}


def main():
    def show(title, result):
        print(title, json.dumps(result), flush=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        engine = glassrt.build(zoo.make("token-embedding"), target="cuda")
        show("token-embedding", launch_costs(engine, zoo.inputs("token-embedding")))
        show("loop, per trip", loop_costs())
        bert = zoo.make("bert-base")
        shapes = dict.fromkeys(request(0), ((1, 1), (4, 64), (8, 128)))
        engine = glassrt.build(bert, "fp16", shapes, "cuda", opt_level=0)
        show("bert-base", launch_costs(engine, zoo.inputs("bert-base", batch=1)))
        show("first request at a shape, extra", new_shape_costs(engine))
        show(f"{REQUESTS} requests from {THREADS} threads", serve(engine, oracle(bert)))


if __name__ == "__main__":
    main()
