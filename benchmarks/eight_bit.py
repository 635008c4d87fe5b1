"""INT8, FP8 and BF16 engines against our own FP16 ones, by default at batch 32.

python -m benchmarks.eight_bit [MODEL:PRECISION[:BATCH] ...] [--cache FOLDER] [--steps FILE]
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

from benchmarks import engines, timing
from benchmarks.rows import feed_for, sample_for
from glassrt.plan.precisions import EIGHT_BIT

MODELS = ("resnet50", "bert-base", "vit-base")
ROWS = [f"{name}:{precision}" for name in MODELS for precision in ("int8", "fp8")]
BATCH = 32


def measure(name, precision, batch=BATCH, *, cache):
    batch = int(batch)
    feed, samples = feed_for(name, batch), [sample_for(name)] if precision in EIGHT_BIT else None
    pair = [
        engines.build(name, [batch], cache, precision=precision, samples=samples)[0],
        engines.build(name, [batch], cache)[0],
    ]
    (ours, outputs), (half, half_outputs) = (timing.engine_launcher(e, feed) for e in pair)
    rounds = [[timing.microseconds(launch) for launch in (ours, half)] for _ in range(3)]
    ours_us, half_us = (round(statistics.median(times), 1) for times in zip(*rounds))
    answers = {key: tensor.float().cpu().numpy() for key, tensor in half_outputs.items()}
    row = {"model": name, "precision": precision, "us": ours_us, "fp16_us": half_us}
    row |= {
        "speedup": round(half_us / ours_us, 3),
        "error": engines.largest_error(outputs, answers),
    }
    print(json.dumps(row), flush=True)
    return row | {"steps": engines.timed_steps(pair[0], feed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL:PRECISION")
    parser.add_argument("--cache", help="a cache folder")
    parser.add_argument("--steps", type=Path, help="a JSON file for each step's time and trials")
    arguments, rows = parser.parse_args(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for row in arguments.rows:
            rows.append(measure(*row.split(":"), cache=arguments.cache))
            if arguments.steps:
                arguments.steps.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
