"""How long a refit takes, and whether it gives the outputs of a fresh build.

python -m benchmarks.refit [--target cuda] [--opt-level N]
"""

import argparse
import json
import time

import glassrt
from zoo import zoo


def measure(name, **options):
    feed, new = zoo.inputs(name, batch=1), zoo.make(name, seed=1)
    options |= {"precision": "fp16", "shapes": {key: x.shape for key, x in feed.items()}}
    engine, fresh = glassrt.build(zoo.make(name), **options), glassrt.build(new, **options)
    before, weights = engine.run(feed), fresh.weights
    start = time.perf_counter()
    engine.refit(weights)
    seconds = time.perf_counter() - start
    after, wanted = engine.run(feed), fresh.run(feed)
    return {
        "model": name,
        "refit_s": round(seconds, 2),
        "changed": all(after[key].tobytes() != before[key].tobytes() for key in after),
        "same_as_fresh": all(after[key].tobytes() == wanted[key].tobytes() for key in after),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--opt-level", type=int, default=0)
    options = vars(parser.parse_args())
    for name in ("resnet50", "bert-base"):
        print(json.dumps(measure(name, **options)), flush=True)


if __name__ == "__main__":
    main()
