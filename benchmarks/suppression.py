"""NonMaxSuppression against torchvision's nms. Both sides wait until the count is on the host.

python -m benchmarks.suppression [--boxes 1000 20000] [--steps]

Scattered boxes are mostly kept. Clustered ones lie around a few objects, as a detector's do.
"""

import argparse
import itertools
import json
import statistics
import timeit

import numpy as np
import torch

import glassrt
from tests.support.models import model, oracle

THRESHOLD = 0.5
OBJECTS = 50


def feed_of(count, spread):
    random = np.random.default_rng(0)
    centres, sides = random.uniform(0, 1000, (count, 2)), random.uniform(10, 100, (count, 2))
    if spread == "clustered":
        owners = random.integers(OBJECTS, size=count)
        centres = centres[owners] + sides[owners] * random.normal(0, 0.1, (count, 2))
        sides = sides[owners] * random.uniform(0.8, 1.25, (count, 2))
    boxes = np.hstack([centres - sides / 2, centres + sides / 2]).astype(np.float32)
    scores = random.permutation(count).astype(np.float32) / count
    return {"boxes": boxes[None], "scores": scores[None, None]}


def model_of(count):
    return model(
        f"""(float[1,{count},4] boxes, float[1,1,{count}] scores) => (y) {{
            y = NonMaxSuppression(boxes, scores, most, threshold) }}""",
        most=np.int64([2**63 - 1]),
        threshold=np.float32([THRESHOLD]),
    )


def microseconds(call):
    return round(1e6 * statistics.median(timeit.repeat(call, number=1, repeat=21)), 1)


def on_gpu(engine, feed):
    """The times of both sides, for tensors that are on the GPU already."""
    from torchvision.ops import nms

    inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
    boxes, scores = inputs["boxes"][0], inputs["scores"][0, 0]
    context, room = engine.context(), torch.empty(len(boxes), 3, dtype=torch.int64, device="cuda")
    binding, stream = context.bind(inputs, {"y": room}), torch.cuda.current_stream()

    def ours():
        binding.launch(stream.cuda_stream)
        context.result_shapes()

    def theirs():
        nms(boxes, scores, THRESHOLD)
        stream.synchronize()

    return {"us": microseconds(ours), "torchvision_us": microseconds(theirs)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--boxes", nargs="+", type=int, default=[1000, 20000])
    parser.add_argument("--steps", action="store_true", help="adds each step's time")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    engines = {n: glassrt.build(model_of(n), target=arguments.device) for n in arguments.boxes}
    for count, spread in itertools.product(engines, ("scattered", "clustered")):
        engine, feed = engines[count], feed_of(count, spread)
        got, expected = engine.run(feed)["y"], oracle(model_of(count))(feed)["y"]
        row = {"boxes": count, "spread": spread, "kept": len(got)}
        row["exact"] = np.array_equal(got, expected)
        if arguments.steps:
            row["steps"] = engine.context().time_steps(feed, 3)
        print(
            json.dumps(row | (on_gpu(engine, feed) if arguments.device == "cuda" else {})),
            flush=True,
        )


if __name__ == "__main__":
    main()
