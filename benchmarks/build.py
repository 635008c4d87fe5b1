"""The time of a build with empty caches, and the speed of its engine, for each optimization level.

python -m benchmarks.build resnet50:1 sd15-unet:2 [--levels 3 5]

All of a row's engines are built first, and then take turns.
"""

import argparse
import json
import statistics
import tempfile
import time

from benchmarks import engines, timing
from benchmarks.rows import feed_for, model_name, parse
from glassrt.compiler.autotune.compiler import _workers
from glassrt.support.progress import reported_to

ROUNDS = 5


def cold_build(name, batch, level, device):
    """The engine, and what its build took. A stage has the times of its first and last news."""
    engines.model_of(model_name(name))
    _workers.retire_idle()
    stages, start = {}, time.perf_counter()

    def note(title, done, total):
        now = round(time.perf_counter() - start, 1)
        stages.setdefault(title, [now, now])[1] = now

    with tempfile.TemporaryDirectory() as cache, reported_to(note):
        engine, seconds = engines.build(name, [batch], cache, level, device=device)
    steps = engine.describe()["steps"]
    tried = {json.dumps(step["tried"]): len(step["tried"]) for step in steps if "tried" in step}
    return engine, {"build_s": round(seconds, 1), "trials": sum(tried.values()), "stages": stages}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", type=parse)
    parser.add_argument("--levels", nargs="+", type=int, default=[3, 5])
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda")
    arguments = parser.parse_args()
    for name, batch in arguments.rows:
        launches = {}
        for level in arguments.levels:
            engine, row = cold_build(name, batch, level, arguments.device)
            print(json.dumps({"model": name, "batch": batch, "level": level} | row), flush=True)
            launches[level], _ = timing.LAUNCHERS[arguments.device](engine, feed_for(name, batch))
        timer = timing.TIMERS[arguments.device]
        rounds = [list(map(timer, launches.values())) for _ in range(ROUNDS)]
        times = {x: round(statistics.median(own), 1) for x, own in zip(launches, zip(*rounds))}
        print(json.dumps({"model": name, "batch": batch, "us_by_level": times}), flush=True)


if __name__ == "__main__":
    main()
