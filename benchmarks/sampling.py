"""GridSampler and deformable attention in FP16, against compiled PyTorch.

python -m benchmarks.sampling [ROW ...] [--steps] [--no-peer]
"""

import argparse
import functools
import json
import statistics

import numpy as np
import torch
from torch.nn import functional as F

import glassrt
from benchmarks import timing
from benchmarks.peer_deformable import deformable_attention
from tests.support.models import normal, relative_error
from tests.support.sampling_models import (
    REPORTED_LEVELS,
    attention_feed,
    plugin_node,
    rotation,
    spelled_attention,
    spelled_feed,
)

ROUNDS = 3
TOLERANCE = 2e-3


def halves(feed):
    return {name: a.astype(np.float16) if a.dtype == np.float32 else a for name, a in feed.items()}


def sample(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


def attend(value, locations, weights):
    return deformable_attention(value, REPORTED_LEVELS, locations, weights)


def grid_row(op, scattered=False):
    """A rotation by 15 degrees, or points that lie anywhere."""
    anywhere = np.random.default_rng(0).uniform(-1, 1, (1, 200, 200, 2)).astype(np.float32)
    feed = halves({"x": normal(1, 256, 200, 200), "grid": anywhere if scattered else rotation(200)})
    return plugin_node(op, feed), feed, sample, list(feed.values())


def attention_row(spelled):
    """The plugin gets its levels' shapes at run time. Points lie anywhere in the image."""
    feed = halves(attention_feed(REPORTED_LEVELS, 1, 18259, 8, 32, 4, margin=0))
    arguments = [feed[name] for name in ("value", "locations", "weights")]
    if spelled:
        return (
            spelled_attention(REPORTED_LEVELS, (4,) * 4, 8, 32),
            spelled_feed(feed),
            attend,
            arguments,
        )
    return plugin_node("MSDeformAttentionPlugin", feed, im2col_step=64), feed, attend, arguments


# What each row runs, and the least speedup that it should show.
ROWS = {
    "grid-sampler": (functools.partial(grid_row, "GridSampler"), 1.5),
    "grid-sample": (functools.partial(grid_row, "GridSample"), 1.5),
    "grid-sampler-scattered": (functools.partial(grid_row, "GridSampler", scattered=True), 1.5),
    "attention": (functools.partial(attention_row, spelled=False), 5),
    "attention-spelled": (functools.partial(attention_row, spelled=True), 5),
}


def captured(function, tensors):
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    for _ in range(3):
        compiled(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(*tensors)
    return graph


def measure(name, arguments):
    make, wanted = ROWS[name]
    proto, feed, function, arrays = make()
    floats = [key for key, array in feed.items() if array.dtype == np.float16]
    shapes = {key: array.shape for key, array in feed.items()}
    io_dtypes = dict.fromkeys([*floats, "y"], "fp16")
    engine = glassrt.build(proto, "fp16", shapes, "cuda", io_dtypes=io_dtypes)
    launch, outputs = timing.engine_launcher(engine, feed)
    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    launches = [launch] if arguments.no_peer else [launch, captured(function, tensors).replay]
    rounds = [[timing.microseconds(side) for side in launches] for _ in range(ROUNDS)]
    ours, *theirs = (statistics.median(times) for times in zip(*rounds))

    expected = function(*(tensor.float() for tensor in tensors)).cpu().numpy()
    steps = engine.describe()["steps"]
    row = {"row": name, "glassrt_us": round(ours, 1), "launches": len(steps)}
    row["error"] = float(f"{relative_error(outputs['y'].cpu().numpy(), expected):.1e}")
    for peer in theirs:
        row |= {"peer_us": round(peer, 1), "speedup": round(peer / ours, 2), "wanted": wanted}
    if arguments.steps:
        times = engine.context().time_steps(feed, 5)
        row["steps"] = [
            {"us": times.get(step["name"])}
            | {key: step[key] for key in ("name", "tactic", "tried")}
            for step in steps
        ]
    print(json.dumps(row), flush=True)
    return row["error"] <= TOLERANCE and row.get("speedup", wanted) >= wanted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--steps", action="store_true", help="also each step's time and trials")
    parser.add_argument("--no-peer", action="store_true", help="time only GlassRT")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {list(ROWS)}")
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__}))
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        missed = [name for name in arguments.rows or ROWS if not measure(name, arguments)]
    if missed:
        raise SystemExit(f"too slow or wrong: {', '.join(missed)}")


if __name__ == "__main__":
    main()
