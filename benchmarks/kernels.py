"""Single attentions and matmuls against cuDNN's and cuBLAS's, in FP16 under sustained load.

python -m benchmarks.kernels [NAME ...]

Each is built twice, with NVIDIA's libraries as tactics and without. The peer of a matmul with a
residual adds no bias. `--target cpu --shrink 32` only tries the benchmark out.
"""

import argparse
import functools
import json
import math
import statistics

import numpy as np
import torch
from torch.nn import attention as sdpa
from torch.nn import functional

import glassrt
from benchmarks import timing
from tests.support.models import model, normal, relative_error

IN_A_GRAPH = 10
SECONDS = 0.08  # of warming, and then of timing


def halves(*shape, **keywords):
    return normal(*shape, dtype=np.float16, **keywords)


def attention(heads, tokens, width, causal, shrink):
    shape = 1, heads, tokens // shrink, width
    inputs = ", ".join(f"float16{list(shape)} {name}" for name in "qkv")
    proto = model(f"({inputs}) => (y) {{ y = Attention<is_causal={causal}>(q, k, v) }}", 23)

    def peer(q, k, v):
        with sdpa.sdpa_kernel(
            [sdpa.SDPBackend.CUDNN_ATTENTION if q.is_cuda else sdpa.SDPBackend.MATH]
        ):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=bool(causal))

    return proto, {name: halves(*shape, seed=ord(name)) for name in "qkv"}, {}, peer


def matmul(m, n, k, epilogue, shrink):
    m, n, k = (size // shrink for size in (m, n, k))
    feed, weights = {"x": halves(m, k)}, {"w": halves(n, k, scale=k**-0.5), "b": halves(n)}
    if epilogue == "residual":
        feed["r"] = halves(m, n, seed=1)
        weights["b"] *= 0
    text, peer = {
        "bias": ("y = Identity(p)", lambda x, w, b: functional.linear(x, w, b)),
        "gelu": (
            'y = Gelu<approximate="tanh">(p)',
            lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True),
        ),
        "residual": ("y = Add(p, r)", lambda x, r, w, b: r.addmm_(x, w.T)),
    }[epilogue]
    inputs = ", ".join(f"float16{list(x.shape)} {name}" for name, x in feed.items())
    proto = model(f"({inputs}) => (y) {{ p = Gemm<transB=1>(x, w, b) {text} }}", 20, **weights)
    return proto, feed, weights, peer


CASES = {
    "-".join(map(str, (make.__name__, *sizes))): functools.partial(make, *sizes)
    for make, *sizes in [
        (attention, 24, 4608, 128, 0),
        (attention, 16, 4096, 64, 0),
        (attention, 32, 2048, 64, 1),
        (attention, 32, 4096, 128, 1),
        (matmul, 4096, 2304, 768, "bias"),
        (matmul, 4096, 3072, 768, "gelu"),
        (matmul, 4096, 768, 768, "residual"),
        (matmul, 4096, 768, 3072, "residual"),
        (matmul, 2048, 16384, 2048, "bias"),
        (matmul, 4608, 21504, 3072, "bias"),
        (matmul, 4608, 3072, 15360, "residual"),
    ]
}


def captured(launch):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(IN_A_GRAPH):
            launch()
    return graph


def sustained(graph):
    """Microseconds for one launch, once the card has met its power limit."""
    replays = math.ceil(SECONDS * 1e6 / timing.microseconds(graph.replay, 1))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:
        for _ in range(replays):
            graph.replay()
        event.record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) * 1000 / (replays * IN_A_GRAPH)


def measure(name, target, shrink):
    proto, feed, weights, peer = CASES[name](shrink)
    tensors = [torch.tensor(x, device=target) for x in (*feed.values(), *weights.values())]
    expected = peer(*tensors).cpu().numpy().copy()
    row, launches = {"case": name}, {"library": lambda: peer(*tensors)}
    for side, sources in (("alone", []), ("with_libraries", None)):
        engine = glassrt.build(proto, "fp16", target=target, tactic_sources=sources)
        launches[side], outputs = timing.LAUNCHERS[target](engine, feed)
        launches[side]()
        row[f"{side}_error"] = round(relative_error(outputs["y"].cpu().numpy(), expected), 5)
        row[f"{side}_tactic"] = engine.describe()["steps"][-1]["tactic"]
    if target == "cuda":
        graphs = list(map(captured, launches.values()))
        rounds = [list(map(sustained, graphs)) for _ in range(3)]
        times = dict(zip(launches, map(statistics.median, zip(*rounds))))
        row |= {f"{side}_us": round(us, 1) for side, us in times.items()}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"some of {', '.join(CASES)}")
    parser.add_argument("--target", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", default=1, type=int, help="divides the sizes")
    arguments = parser.parse_args()
    if arguments.target == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    for name in arguments.cases:
        print(json.dumps(measure(name, arguments.target, arguments.shrink)), flush=True)


if __name__ == "__main__":
    main()
