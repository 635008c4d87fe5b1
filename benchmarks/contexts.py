"""Whether contexts that run at once on one GPU give the answers of a context that runs alone.

python -m benchmarks.contexts [MODEL ...] [--seconds 60] [--contexts 8]

The models are built for batch 1, and then all run at the same time.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor

import glassrt
from tests.support.contexts import run_together
from tests.support.models import oracle, relative_error
from tests.test_zoo import tolerance
from zoo import zoo

FEEDS = 3


def prepare(name, device, level):
    """The engine, its feeds, and its error against ONNX Runtime on the first."""
    dims = {"batch": 1} if "batch" in zoo.manifest()[name]["dims"] else {}
    model, feeds = zoo.make(name), [zoo.inputs(name, seed, **dims) for seed in range(FEEDS)]
    shapes = {key: array.shape for key, array in feeds[0].items()}
    engine = glassrt.build(model, "fp16", shapes, device, opt_level=level)
    got, expected = engine.run(feeds[0]), oracle(model)(feeds[0])
    return engine, feeds, max(float(relative_error(got[key], expected[key])) for key in expected)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["bert-base", "mobilenet-v2"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--contexts", type=int, default=8, help="for each model")
    parser.add_argument("--opt-level", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    built = {x: prepare(x, arguments.device, arguments.opt_level) for x in arguments.models}

    def measure(name):
        engine, feeds, error = built[name]
        runs, wrong = run_together(engine, feeds, arguments.contexts, arguments.seconds)
        print(json.dumps({"model": name, "runs": runs, "wrong": wrong, "error": error}), flush=True)
        return not wrong and error <= tolerance(name, "fp16")

    with ThreadPoolExecutor(len(built)) as pool:
        if not all(list(pool.map(measure, built))):
            raise SystemExit("some answers were wrong")


if __name__ == "__main__":
    main()
